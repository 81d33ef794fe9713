"""What the API does to a fit: submit, cancel and remove it. transitions.py has the rules."""

from dataclasses import dataclass
from typing import Any

from sqlalchemy import Engine, delete, insert, select

from emserve.errors import Conflict
from emserve.limits import Limits
from emserve.store.database import Signal, erasing, now, signal_on_commit, writing
from emserve.store.datasets import (
    NewDataset,
    insert_dataset,
    remove_if_unused,
    require_dataset,
)
from emserve.store.idempotency import Idempotency, repeated_id
from emserve.store.schema import (
    UNFINISHED,
    aliases,
    fit_details,
    fits,
    jobs,
    new_id,
)
from emserve.store.transitions import (
    NO_PROGRESS,
    count_event,
    finish_fit,
    lock_fit,
    pending_webhook,
    queue_job,
    require_place_in_queue,
)
from emserve.store.usage import lock_project, require_room


@dataclass(frozen=True)
class NewFit:
    name: str | None
    metadata: dict[str, Any]
    plan: dict[str, Any]
    dataset: str | NewDataset  # the id of a stored data set, or inline data whose files are in storage
    webhook_url: str | None = None
    idempotency: Idempotency | None = None
    log_ids: dict[str, str] | None = None  # for the workers' log lines


def submit(engine: Engine, project: str, fit: NewFit, limits: Limits) -> tuple[str, bool]:
    """Queue a fit. Gives its id, and whether it is new: a repeat leaves its inline data unused."""
    with writing(engine) as connection:
        lock_project(connection, project)
        if fit.idempotency and (earlier := repeated_id(connection, fits, project, fit.idempotency)):
            return earlier, False
        require_place_in_queue(connection, project, limits)
        require_room(connection, project, 0 if isinstance(fit.dataset, str) else fit.dataset.n_bytes, limits)
        if isinstance(fit.dataset, str):
            require_dataset(connection, project, fit.dataset)
        else:
            insert_dataset(connection, project, fit.dataset, inline=True)

        fit_id = new_id("fit")
        time = now(connection)
        row = {
            "id": fit_id,
            "project": project,
            "status": "queued",
            "revision": 0,
            "attempts": 0,
            "name": fit.name,
            "metadata": fit.metadata,
            "dataset_id": fit.dataset if isinstance(fit.dataset, str) else fit.dataset.id,
            "idempotency_key": fit.idempotency and fit.idempotency.digest,
            "request_hash": fit.idempotency and fit.idempotency.request_hash,
            "created_at": time,
            "webhook": pending_webhook(fit.webhook_url),
            "progress": NO_PROGRESS | {"seconds_remaining": fit.plan.get("seconds")},
            **{name: fit.plan[name] for name in ("family", "model", "options", "warnings")},
        }
        connection.execute(insert(fits), row)
        connection.execute(insert(fit_details), {"fit_id": fit_id, "plan": fit.plan})
        queue_job(connection, fit_id, project, fit.log_ids)
        count_event(connection, "submitted")
        return fit_id, True


def cancel(engine: Engine, project: str, fit_id: str) -> None:
    with writing(engine) as connection:
        if lock_fit(connection, project, fit_id).status in UNFINISHED:
            finish_fit(connection, fit_id, "cancelled")


def remove_fit(engine: Engine, project: str, fit_id: str) -> str | None:
    """Cancel and delete a fit. Gives the id of the inline data set that went with it, if one did."""
    with erasing(engine) as connection:
        fit = lock_fit(connection, project, fit_id)
        if alias := connection.scalar(select(aliases.c.name).where(aliases.c.fit_id == fit_id).limit(1)):
            raise Conflict(
                "fit_has_alias", f"The alias {alias!r} names this fit. Move or delete the alias first."
            )
        connection.execute(delete(fits).where(fits.c.id == fit_id))
        connection.execute(delete(jobs).where(jobs.c.id == fit_id))
        signal_on_commit(connection, Signal("ended", fit_id))
        data_went = remove_if_unused(connection, project, fit.dataset_id, only_inline=True)
        if fit.status in UNFINISHED:
            count_event(connection, "cancelled")
        return fit.dataset_id if data_went else None
