"""The rules for every change in the state of a fit, and the steps that several changes share.

    queued -> running -> succeeded, failed or cancelled

Each change is one transaction that first locks the fit's row: see api_transitions.py and worker_transitions.py.
An unfinished fit has a job, which holds its checkpoint, and one or more tasks for workers to claim.

A data set that workers make has a job too, under its own id and its own row's lock: see dataset_jobs.py.

Locks are taken in one order: project or fit, then task or data set, then counter.
"""

from typing import Any

from sqlalchemy import Connection, Row, delete, insert, select, update

from emserve.errors import NotFound, QueueFull
from emserve.limits import Limits
from emserve.store.database import Signal, now, signal_on_commit, upsert
from emserve.store.scheduling import count_waiting
from emserve.store.schema import (
    counters,
    fits,
    jobs,
    tasks,
)
from emserve.store.usage import bytes_of_fit

NO_PROGRESS = {"fraction": 0.0, "stage": "queued"} | dict.fromkeys(
    ("run", "iteration", "elbo", "log_likelihood")
)


def require_place_in_queue(connection: Connection, project: str, limits: Limits) -> None:
    limits.enforce(
        "max_queued_fits",
        count_waiting(connection, project) + 1,
        "The number of this project's queued fits and data sets, with this one,",
        "Wait for some to end, cancel some",
        QueueFull,
    )


def pending_webhook(url: str | None) -> dict[str, Any] | None:
    return {"url": url, "status": "pending", "attempts": 0, "last_error": None} if url else None


def queue_job(
    connection: Connection,
    job_id: str,
    project: str,
    log_ids: dict[str, str] | None,
    checkpoint: bytes | None = None,
) -> None:
    job = {"id": job_id, "project": project, "seconds": 0, "crashes": 0, "seconds_at_crash": 0}
    connection.execute(insert(jobs), job | {"log_ids": log_ids, "checkpoint": checkpoint})
    connection.execute(
        insert(tasks), {"job_id": job_id, "position": 0, "due_at": now(connection), "crashes": 0}
    )
    signal_on_commit(connection, Signal("due", job_id))


def lock_fit(connection: Connection, project: str, fit_id: str) -> Row:
    """The fit's `status` and `dataset_id`, which stay so until the transaction ends."""
    query = select(fits.c.status, fits.c.dataset_id).where(fits.c.project == project, fits.c.id == fit_id)
    if fit := connection.execute(query.with_for_update()).first():
        return fit
    raise NotFound("fit_not_found", "There is no such fit. GET /v1/fits lists yours.")


def change_fit(connection: Connection, fit_id: str, values: dict[str, Any], *conditions: Any) -> None:
    statement = update(fits).where(fits.c.id == fit_id, *conditions)
    connection.execute(statement.values(revision=fits.c.revision + 1, **values))
    signal_on_commit(connection, Signal("changed", fit_id))


def finish_fit(connection: Connection, fit_id: str, status: str, **values: Any) -> None:
    time = now(connection)
    connection.execute(delete(jobs).where(jobs.c.id == fit_id))
    change_fit(
        connection, fit_id, values | {"status": status, "finished_at": time, "n_bytes": bytes_of_fit(fit_id)}
    )
    change_fit(connection, fit_id, {"webhook_due_at": time}, fits.c.webhook.is_not(None))
    count_event(connection, status)
    signal_on_commit(connection, Signal("ended", fit_id))


def count_event(connection: Connection, name: str) -> None:
    statement = upsert(connection, counters).values(name=name, value=1)
    connection.execute(
        statement.on_conflict_do_update(index_elements=["name"], set_={"value": counters.c.value + 1})
    )
