"""What a message sets off: claiming tasks until none is due, and seeing each turn to an orderly end."""

import errno
import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from sqlalchemy import Engine

from emserve.broker import Broker
from emserve.errors import EmserveError, Notice, Unavailable
from emserve.logs import log_context
from emserve.settings import Settings
from emserve.store import scheduling, worker_transitions
from emserve.store.worker_transitions import Claim, ClaimLost
from emserve_worker.dataset_turn import DatasetJobs
from emserve_worker.fit_cache import FitCache
from emserve_worker.lease import NEGLECTED_SECONDS, Lease, LeaseKeeper, Stopping
from emserve_worker.turn import Turn

logger = logging.getLogger(__name__)

DATABASE_RETRY_SECONDS = 0.5


class Runner:
    def __init__(
        self,
        settings: Settings,
        engine: Engine,
        broker: Broker,
        fit_cache: FitCache,
        dataset_jobs: DatasetJobs,
        keeper: LeaseKeeper,
        worker_id: str,
    ) -> None:
        self._settings = settings
        self._engine = engine
        self._broker = broker
        self._fit_cache = fit_cache
        self._dataset_jobs = dataset_jobs
        self._worker_id = worker_id
        self._keeper = keeper
        self._busy = threading.Lock()
        self._stopping = threading.Event()

    def work(self) -> None:
        """A message names no job. The database says whose turn it is."""
        with self._busy, suppress(Unavailable):
            while not self._stopping.is_set() and (claim := self._claim_next()):
                started = time.monotonic()
                lease = Lease(self._engine, claim, self._settings.lease_seconds, self._stopping)
                subject = {"fit_id" if claim.is_of_fit else "dataset_id": claim.job_id}
                with self._keeper.keeping(lease), log_context(**subject, **claim.log_ids):
                    self._take_turn(lease)
                scheduling.charge(self._engine, claim.project, time.monotonic() - started)

    def poll_for_work(self) -> None:
        """While idle, take work whose message was lost or whose lease has lapsed. This needs no broker."""
        if not self._busy.acquire(blocking=False):
            return
        try:
            self._fit_cache.close_finished()
            self._dataset_jobs.close_finished()
        finally:
            self._busy.release()
        if scheduling.next_due_job(self._engine, waited_seconds=NEGLECTED_SECONDS):
            self.work()

    def stop(self, timeout: float) -> None:
        """Return once the current turn has been handed back. No other begins."""
        self._stopping.set()
        if not self._busy.acquire(timeout=timeout) and (lease := self._keeper.lease):
            # Stuck in a step that makes no checks: give up the work since the last checkpoint.
            with suppress(ClaimLost, Unavailable):
                worker_transitions.release(self._engine, lease.claim, None)

    def _claim_next(self) -> Claim | None:
        settings = self._settings
        return worker_transitions.claim_next(
            self._engine,
            self._worker_id,
            settings.lease_seconds,
            settings.max_attempts,
            self._fit_cache.cached_positions(),
        )

    def _take_turn(self, lease: Lease) -> None:
        claim = lease.claim
        noun = "fit" if claim.is_of_fit else "data set"
        logger.log(logging.DEBUG if claim.work else logging.INFO, "Claimed the %s", noun)
        try:
            if not claim.is_of_fit:
                self._dataset_jobs.take_turn(lease)
                return
            fit = self._fit_cache.open(claim, lease.check)
            if not Turn(self._engine, self._broker, lease, fit, self._settings.turn_seconds).take():
                return
        except ClaimLost:
            logger.info("Dropped the %s: it was cancelled, deleted or taken over", noun)
        except Stopping:
            with suppress(ClaimLost, Unavailable):
                worker_transitions.release(self._engine, claim, None)
        except Unavailable as outage:
            logger.warning("Postponed the %s", noun, extra={"cause": outage.code})
            self._retry_until_stored(worker_transitions.postpone, claim, Notice(outage.code, outage.detail))
        except Exception as error:
            reason = _reason(error)
            logger.error(
                "The %s failed",
                noun,
                extra={"cause": reason.code},
                exc_info=not isinstance(error, EmserveError),
            )
            self._retry_until_stored(worker_transitions.fail, claim, reason)
        if claim.is_of_fit:
            self._fit_cache.close(claim.fit_id)
        else:
            self._dataset_jobs.tidy_up(claim)

    def _retry_until_stored(
        self, transition: Callable[[Engine, Claim, Notice], None], claim: Claim, why: Notice
    ) -> None:
        """Wait out a database that is down: a lease left to lapse would count as a crash."""
        while True:
            with suppress(Unavailable):
                with suppress(ClaimLost):
                    transition(self._engine, claim, why)
                return
            if self._stopping.wait(DATABASE_RETRY_SECONDS):
                return


def _reason(error: Exception) -> Notice:
    if isinstance(error, EmserveError):
        return Notice(error.code, error.detail)
    if isinstance(error, MemoryError):
        return Notice(
            "out_of_memory",
            "The worker ran out of memory. Use fewer columns or components, or give the workers more memory.",
        )
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return Notice("disk_full", "The worker's disk is full. Free some space, then submit it again.")
    return Notice(
        "internal_error",
        f"The job stopped on an unexpected {type(error).__name__}. The worker's log has more under its id.",
    )
