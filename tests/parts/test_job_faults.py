"""Scoring jobs through crashes, backups, deletion and a full project. The test takes a worker's turns itself."""

import threading

import pytest

from emserve.broker import Broker
from emserve.errors import EmserveError
from emserve.limits import Limits
from emserve.store import backup, worker_transitions
from emserve.store.database import connect
from emserve.store.dataset_reader import DatasetReader
from emserve.store.queries import Project
from emserve.store.worker_transitions import ClaimLost
from emserve.tables.storage import Storage
from emserve_worker.dataset_turn import DatasetJobs
from emserve_worker.lease import Lease
from tests.parts.conftest import Site
from tests.parts.test_scoring_jobs import N_ROWS, readings
from tests.service.helpers import problem


class Worker:
    def __init__(self, settings, **limits):
        self.engine = connect(settings)
        self.reader = DatasetReader(self.engine, Storage(settings.storage), settings, Limits(**limits))
        self.jobs = DatasetJobs(self.reader, Broker(settings))

    def claim(self, lease_seconds=60):
        return worker_transitions.claim_next(self.engine, "worker", lease_seconds, 3, {})

    def take_turn(self, claim=None):
        self.jobs.take_turn(Lease(self.engine, claim or self.claim(), 60, threading.Event()))

    def rows(self, dataset_id):
        table = self.reader.open(Project(self.engine, "default").dataset(dataset_id))
        return table.read(table.names)


@pytest.fixture(scope="module")
def site(make_module_stack):
    """With no worker. `calm` is the result of scoring `input_id` with `fit_id`."""
    site = Site(make_module_stack().start())
    model = {"family": "gaussian_mixture", "n_components": 2, "columns": ["x"]}
    site.fit_id = site.fit(site.upload(readings(300)), **model)["id"]
    site.input_id = site.upload(readings(N_ROWS))
    site.calm = site.rows(site.score(site.fit_id, site.input_id)["id"])
    site.stack.kill(site.stack.workers[0])
    return site


@pytest.fixture
def half_done(site):
    """A job with one of its two tasks done, and the file that this wrote."""
    job_id = site.post_score(site.fit_id, site.input_id, wait=0).json()["id"]
    worker = Worker(site.stack.settings)
    worker.take_turn()
    worker.take_turn()
    yield job_id, site.stack.settings.data_dir / "datasets" / job_id / "data.parquet"
    site.delete(job_id)


def test_another_worker_does_only_what_a_dead_one_left(site, half_done):
    job_id, first_file = half_done
    written = first_file.stat().st_mtime_ns
    job = site.stack.get(f"/v1/datasets/{job_id}", wait=0.05)
    assert (job["status"], job["n_rows"], job["progress"]["fraction"]) == ("preparing", None, 0.45)
    assert site.http.get(f"/datasets/{job_id}").status_code == 200
    problem(site.get_rows(job_id), 409, "dataset_not_ready")
    problem(site.delete(site.input_id), 409, "dataset_in_use")

    Worker(site.stack.settings).claim(lease_seconds=-1)
    Worker(site.stack.settings).take_turn()
    assert site.rows(job_id) == site.calm
    assert first_file.stat().st_mtime_ns == written


def test_a_job_goes_on_from_a_backup(site, half_done, tmp_path):
    backup.back_up(site.stack.settings, tmp_path / "backup")
    restored = site.stack.settings.model_copy(update={"data_dir": tmp_path / "restored"})
    backup.restore(restored, tmp_path / "backup")
    worker = Worker(restored)
    worker.take_turn()
    assert worker.rows(half_done[0]) == site.calm


def test_deleting_the_result_ends_its_job_and_leaves_no_file(site, half_done):
    job_id, first_file = half_done
    worker = Worker(site.stack.settings)
    claim = worker.claim()
    assert site.delete(job_id).status_code == 204
    with pytest.raises(ClaimLost):
        worker.take_turn(claim)
    worker.jobs.tidy_up(claim)
    assert worker.claim() is None
    assert not first_file.parent.exists()


def test_a_result_counts_towards_the_projects_storage(site, half_done):
    with pytest.raises(EmserveError) as refusal:
        Worker(site.stack.settings, max_project_bytes=half_done[1].stat().st_size).take_turn()
    assert refusal.value.code == "max_project_bytes"
