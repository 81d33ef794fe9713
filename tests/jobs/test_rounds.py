"""One fit across several workers: shards, candidates and replicates."""

import psutil
import pytest
from sqlalchemy import func, select

from emserve.demo import demo_request
from emserve.store import schema
from emserve.store.database import reading
from tests.conftest import BACKENDS
from tests.jobs import fits
from tests.servers import wait_until


@pytest.fixture(scope="module", params=BACKENDS)
def stack(request, make_module_stack):
    stack = make_module_stack(request.param, **fits.QUICK).start(workers=2)
    stack.dataset = stack.upload(fits.clusters_csv(150_000))["id"]
    yield stack
    stack.kill_all()


def submit(stack, **options):
    return stack.submit(fits.request_on(stack.dataset, **{"max_iter": 8} | options))


def was_shared(stack, fit_id):
    return all(fits.logged(stack, fit_id, f'"pid": {worker.pid},') for worker in stack.workers)


def count_parts(stack, *conditions):
    with reading(stack.engine) as connection:
        return connection.scalar(select(func.count()).select_from(schema.tasks).where(*conditions))


@pytest.mark.parametrize("accelerate", [False, True])
def test_shards_and_threads_change_no_bit(stack, accelerate):
    alone = fits.evidence(stack, submit(stack, shards=1, threads=1, accelerate=accelerate))
    for shards, threads in [(2, 1), (5, 2)]:
        fit_id = submit(stack, shards=shards, threads=threads, accelerate=accelerate)
        assert fits.differences(fits.evidence(stack, fit_id), alone) == []
    assert was_shared(stack, fit_id)


def test_a_worker_killed_in_mid_round_changes_no_bit(stack):
    alone = fits.evidence(stack, submit(stack, shards=1, max_iter=25))
    fit_id = submit(stack, shards=4, max_iter=25)
    fits.wait_for_progress(stack, fit_id)

    def is_killed_with_a_part():
        victim = fits.holder(stack, fit_id)
        with fits.frozen(stack, victim):
            if victim in fits.holders(stack, fit_id) and count_parts(stack) > 1:
                stack.kill(victim)
                return True
        return False

    wait_until(is_killed_with_a_part, interval=0.01)
    assert fits.differences(fits.evidence(stack, fit_id), alone) == []
    assert stack.wait(fit_id)["attempts"] == 2


def test_candidates_and_replicates_spread_with_the_result_of_one_worker(stack):
    dataset_id = stack.upload(fits.clusters_csv(5_000))["id"]
    request = {"data": {"dataset_id": dataset_id}, "model": {"n_components": [2, 3], "covariance": "full"}}
    request["options"] = {"n_starts": 4, "tol": 1e-6, "bootstrap": 20}
    fits.keep_workers(stack, 1)
    request, alone = fits.lengthened(stack, request, "bootstrap")  # a quick fit is not shared
    fits.keep_workers(stack, 2)
    fit_id = stack.submit(request)
    assert fits.differences(fits.evidence(stack, fit_id), alone) == []
    assert was_shared(stack, fit_id)


def test_a_sharded_fit_takes_turns_and_cancelling_it_leaves_nothing(stack):
    fit_id = stack.submit(fits.endless_on(stack.dataset, shards=4))
    fits.wait_for_progress(stack, fit_id)
    assert stack.wait(stack.submit(demo_request()), seconds=15)["status"] == "succeeded"
    stack.http.post(f"/v1/fits/{fit_id}/cancel").raise_for_status()
    assert count_parts(stack) == 0
    wait_until(lambda: all(psutil.Process(one.pid).cpu_percent(0.2) < 30 for one in stack.workers), 10)
