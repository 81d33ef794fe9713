"""One turn at a data set's job. It has one round: a worker plans it, any compute its tasks, and the last joins them."""

import logging
import time
from contextlib import suppress
from typing import Protocol

from sqlalchemy import Row, select
from threadpoolctl import threadpool_limits

from emserve.broker import Broker
from emserve.errors import Unavailable
from emserve.numerics.cancellation import cancellable_by
from emserve.store import dataset_jobs, scheduling, worker_transitions
from emserve.store.database import reading
from emserve.store.dataset_reader import DatasetReader, is_made_of_parts
from emserve.store.datasets import NewDataset
from emserve.store.schema import datasets
from emserve.store.worker_transitions import Claim, ClaimLost
from emserve.tables.datasets import delete_dataset, mark_recorded
from emserve_worker.lease import Lease
from emserve_worker.parts_job import PartsJob
from emserve_worker.scoring_job import ScoringJob

logger = logging.getLogger(__name__)


class DatasetJob(Protocol):
    """Each step may be done again after a crash, with the same outcome."""

    stage: str

    def plan(self, claim: Claim) -> list[bytes]: ...

    def compute(self, claim: Claim, work: bytes) -> bytes: ...

    def join(self, results: list[bytes]) -> NewDataset: ...


class DatasetJobs:
    """Keeps the latest job open, since its next task is likely to come to this worker too."""

    def __init__(self, reader: DatasetReader, broker: Broker) -> None:
        self._reader = reader
        self._engine = reader.engine
        self._broker = broker
        self._open: dict[str, DatasetJob] = {}

    def take_turn(self, lease: Lease) -> None:
        claim = lease.claim
        with cancellable_by(lease.check), threadpool_limits(1):
            job = self._opened(claim)
            results = self._begin(job, claim) if claim.work is None else self._compute(job, claim, claim.work)
            if results is None:
                return
            made = job.join(results)
        dataset_jobs.succeed(self._engine, claim, made, self._reader.limits)
        logger.info("The data set is ready")
        self.tidy_up(claim)

    def tidy_up(self, claim: Claim) -> None:
        """After the job has ended, or a turn was cut short. What cannot be deleted now is left to the sweep."""
        job = self._open.pop(claim.job_id, None)
        storage = self._reader.storage
        with suppress(Unavailable):
            dataset = self._row(claim.job_id)
            if dataset is None or dataset.status == "failed":
                delete_dataset(storage, claim.job_id)
            if dataset and dataset.status == "failed":
                mark_recorded(storage, claim.job_id)
                dataset_jobs.note_files_deleted(self._engine, claim.job_id)
            if isinstance(job, ScoringJob) and self._row(job.input_id) is None:  # it was inline data
                delete_dataset(storage, job.input_id)

    def close_finished(self) -> None:
        for job_id in list(self._open):
            dataset = self._row(job_id)
            if dataset is None or dataset.status != "preparing":
                del self._open[job_id]

    def _opened(self, claim: Claim) -> DatasetJob:
        if claim.job_id not in self._open:
            self._open = {}
            dataset = self._row(claim.job_id)
            if dataset is None:
                raise ClaimLost
            if is_made_of_parts(dataset):
                self._open[claim.job_id] = PartsJob(self._reader, dataset)
            else:
                self._open[claim.job_id] = ScoringJob(self._reader, dataset, claim)
        return self._open[claim.job_id]

    def _begin(self, job: DatasetJob, claim: Claim) -> list[bytes] | None:
        """The results, unless the work is shared out."""
        works = job.plan(claim)
        if len(works) <= 1:
            dataset_jobs.begin(self._engine, claim, job.stage, [])
            return [job.compute(claim, work) for work in works]
        dataset_jobs.begin(self._engine, claim, job.stage, works)
        self._broker.wake_workers(scheduling.workers_to_wake(self._engine, len(works)))
        return None

    def _compute(self, job: DatasetJob, claim: Claim, work: bytes) -> list[bytes] | None:
        """The results of all tasks, if this is the last."""
        started = time.monotonic()
        result = job.compute(claim, work)
        dataset_jobs.note_task(
            self._engine, claim, self._reader.storage.size(claim.job_id), self._reader.limits
        )
        return worker_transitions.complete_task(self._engine, claim, result, time.monotonic() - started)

    def _row(self, dataset_id: str) -> Row | None:
        with reading(self._engine) as connection:
            return connection.execute(select(datasets).where(datasets.c.id == dataset_id)).first()
