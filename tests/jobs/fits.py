"""Fits that last long enough to be disturbed, and all that two runs of one must agree on."""

import signal
from contextlib import contextmanager
from datetime import datetime
from math import ceil

import numpy as np
import psutil
from sqlalchemy import select

from emserve.store import schema
from emserve.store.database import reading, writing
from tests.servers import wait_until

# Short enough to keep the tests quick, long enough for a busy machine.
QUICK = {"lease_seconds": 3, "turn_seconds": 0.5, "threads": 1}


def clusters_csv(n_rows, seed=0):
    """Three overlapping clusters in four columns, on which EM is slow to settle."""
    rng = np.random.default_rng(seed)
    cells = rng.normal(size=(n_rows, 4)) + rng.normal(size=(3, 4))[rng.integers(3, size=n_rows)]
    return "\n".join(["a,b,c,d", *(",".join(f"{cell:.4f}" for cell in row) for row in cells)]).encode()


def request_on(dataset_id, n_components=4, **options):
    return {
        "data": {"dataset_id": dataset_id},
        "model": {"n_components": n_components, "covariance": "full"},
        "options": {"n_starts": 1, "tol": 0} | options,
    }


def sweep_on(dataset_id):
    return request_on(dataset_id, [3, 4, 5], max_iter=60)


def endless_on(dataset_id, **options):
    return request_on(dataset_id, max_iter=200_000, accelerate=False, **options)


def evidence(stack, fit_id):
    """The result of a fit that must succeed, with its runs, candidates, trace and snapshots."""
    fit = stack.wait(fit_id)
    assert fit["status"] == "succeeded", f"{fit['error']}\n{stack.log()[-4000:]}"
    found = {"result": fit["result"], "warnings": fit["warnings"]}
    with reading(stack.engine) as connection:
        for table in (schema.runs, schema.candidates, schema.iterations, schema.snapshots):
            columns = [column for column in table.c if column.name not in ("fit_id", "elapsed_seconds")]
            query = select(*columns).where(table.c.fit_id == fit_id).order_by(*table.primary_key)
            found[table.name] = [tuple(row) for row in connection.execute(query)]
    return found


def lengthened(stack, request, option, seconds=1.5):
    """The request with an option raised until its fit lasts this long here, and that calm fit's evidence.

    A worker needs up to 0.75 s to notice a waiting fit, and machines differ severalfold in speed.
    """
    while True:
        fit_id = stack.submit(request)
        calm, fit = evidence(stack, fit_id), stack.wait(fit_id)
        started, finished = (datetime.fromisoformat(fit[name]) for name in ("started_at", "finished_at"))
        shortfall = seconds / (finished - started).total_seconds()
        if shortfall <= 1:
            return request, calm
        options = request["options"]
        request = request | {"options": options | {option: ceil(1.3 * shortfall * options[option])}}


def differences(one, other):
    """The names of the parts of two fits' evidence that differ in any bit."""
    return [name for name in one if one[name] != other[name]]


def wait_for_progress(stack, fit_id):
    """Return once a running fit has stored a checkpoint with part of its trace."""

    def has_trace():
        fit = stack.get(f"/v1/fits/{fit_id}")
        assert fit["finished_at"] is None, f"it ended too soon to be disturbed: {fit['error']}"
        return fit["progress"]["iteration"]

    wait_until(has_trace, interval=0.02)


def holders(stack, fit_id):
    """The worker processes that hold a part of the fit."""
    pids = {worker.pid for worker in stack.live_workers() if worker.fit_id == fit_id}
    return [process for process in stack.workers if process.pid in pids]


def holder(stack, fit_id):
    return wait_until(lambda: holders(stack, fit_id), interval=0.01)[0]


def keep_workers(stack, count):
    """Leave exactly this many workers running."""
    for worker in stack.workers[count:]:
        worker.terminate()
        worker.wait(30)
        stack.kill(worker)
    for worker in [stack.start_worker(wait=False) for _ in range(count - len(stack.workers))]:
        stack.wait_for_worker(worker)


@contextmanager
def frozen(stack, process):
    # Frozen while it held SQLite's one write lock, it would stop everyone. On PostgreSQL, a commit
    # that it had already sent would change a fit after the freeze.
    with writing(stack.engine) as connection:
        connection.execute(select(schema.fits.c.id).with_for_update())
        process.send_signal(signal.SIGSTOP)
        wait_until(lambda: psutil.Process(process.pid).status() == psutil.STATUS_STOPPED, interval=0.001)
    try:
        yield
    finally:
        process.send_signal(signal.SIGCONT)


def logged(stack, *words):
    return any(all(word in line for word in words) for line in stack.log().splitlines())
