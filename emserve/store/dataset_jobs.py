"""Every change in the state of a data set that workers make. Claims are in worker_transitions.py.

    preparing -> ready or failed

Whatever lists parts or adds to a project's bytes locks the project first.
"""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection, Engine, Row, func, insert, select

from emserve.limits import Limits
from emserve.store.database import now, reading, upsert, writing
from emserve.store.datasets import (
    NewDataset,
    change_dataset,
    finish_dataset,
    insert_dataset,
    require_dataset,
    unlist_parts,
)
from emserve.store.idempotency import Idempotency, repeated_id
from emserve.store.schema import dataset_inputs, dataset_parts, datasets, new_id, parts, tasks
from emserve.store.transitions import pending_webhook, queue_job, require_place_in_queue
from emserve.store.usage import lock_project, require_room
from emserve.store.worker_transitions import Claim, replace_task, require_claim
from emserve.tables.parts.part import Part, PartProfile

TASKS_SHARE = 0.9  # of the progress. The rest is describing and sampling the whole


@dataclass(frozen=True)
class NewJob:
    name: str | None
    recipe: dict[str, Any]
    input_ids: Collection[str]
    webhook_url: str | None
    idempotency: Idempotency | None
    log_ids: dict[str, str] | None
    inline: NewDataset | None = None  # an input whose files are in storage, and which has no row yet
    checkpoint: bytes | None = None


def submit(engine: Engine, project: str, job: NewJob, limits: Limits) -> tuple[str, bool]:
    """Gives the data set's id, and whether it is new: a repeat leaves its inline data unused."""
    with writing(engine) as connection:
        lock_project(connection, project)
        if job.idempotency and (earlier := repeated_id(connection, datasets, project, job.idempotency)):
            return earlier, False
        require_place_in_queue(connection, project, limits)
        require_room(connection, project, job.inline.n_bytes if job.inline else 0, limits)
        if job.inline:
            insert_dataset(connection, project, job.inline, inline=True)
        dataset_id = new_id("ds")
        row = vars(NewDataset(dataset_id, job.name, 0, [], [])) | {
            "project": project,
            "inline": False,
            "created_at": now(connection),
            "status": "preparing",
            "recipe": job.recipe,
            "progress": {"fraction": 0.0, "stage": "queued"},
            "webhook": pending_webhook(job.webhook_url),
            "idempotency_key": job.idempotency and job.idempotency.digest,
            "request_hash": job.idempotency and job.idempotency.request_hash,
        }
        connection.execute(insert(datasets), row)
        for input_id in sorted(set(job.input_ids)):
            require_dataset(connection, project, input_id)
            connection.execute(insert(dataset_inputs), {"dataset_id": dataset_id, "input_id": input_id})
        queue_job(connection, dataset_id, project, job.log_ids, job.checkpoint)
        return dataset_id, True


def list_parts(engine: Engine, claim: Claim, part_ids: Sequence[str]) -> None:
    """From here on, those of them that are known stay so."""
    with _holding_project(engine, claim) as connection:
        unlist_parts(connection, claim.job_id, kept=part_ids)
        rows = [
            {"dataset_id": claim.job_id, "position": n, "part_id": each} for n, each in enumerate(part_ids)
        ]
        connection.execute(insert(dataset_parts), rows)


def listed_parts(engine: Engine, dataset_id: str) -> list[str]:
    query = select(dataset_parts.c.part_id).where(dataset_parts.c.dataset_id == dataset_id)
    with reading(engine) as connection:
        return list(connection.scalars(query.order_by(dataset_parts.c.position)))


def known_parts(engine: Engine, part_ids: Collection[str]) -> set[str]:
    with reading(engine) as connection:
        return set(connection.scalars(select(parts.c.id).where(parts.c.id.in_(part_ids))))


def add_part(engine: Engine, claim: Claim, part: Part, profile: PartProfile, limits: Limits) -> None:
    packed = profile.packed()
    row = {"id": part.id, "project": claim.project, "n_bytes": len(packed), "profile": packed}
    with _holding_project(engine, claim) as connection:
        require_room(connection, claim.project, len(packed), limits)
        statement = upsert(connection, parts).on_conflict_do_nothing()  # another job may have read it too
        connection.execute(statement, row | {"description": part.model_dump(mode="json")})


def longest_with_hash(engine: Engine, project: str, content_hashes: Sequence[str]) -> Row | None:
    query = select(datasets).where(datasets.c.project == project, datasets.c.content_hash.in_(content_hashes))
    with reading(engine) as connection:
        return connection.execute(
            query.order_by(datasets.c.n_rows.desc(), datasets.c.seq.desc()).limit(1)
        ).first()


def begin(engine: Engine, claim: Claim, stage: str, works: Sequence[bytes]) -> None:
    """Give up the job for these tasks, if there are any."""
    with writing(engine) as connection:
        require_claim(connection, claim)
        change_dataset(connection, claim.job_id, progress={"fraction": 0.0, "stage": stage})
        if works:
            replace_task(connection, claim, works)


def note_task(engine: Engine, claim: Claim, n_bytes: int, limits: Limits) -> None:
    """The claim's task is computed, and the data set's files now take this much."""
    with _holding_project(engine, claim) as connection:
        _set_bytes(connection, claim, n_bytes, limits)
        counts = select(func.count(), func.count(tasks.c.due_at)).where(tasks.c.job_id == claim.job_id)
        n_tasks, n_unfinished = connection.execute(counts).one()
        progress = connection.execute(
            select(datasets.c.progress).where(datasets.c.id == claim.job_id)
        ).scalar_one()
        fraction = TASKS_SHARE * (n_tasks - n_unfinished + 1) / n_tasks
        change_dataset(connection, claim.job_id, progress=progress | {"fraction": fraction})


def succeed(engine: Engine, claim: Claim, made: NewDataset, limits: Limits) -> None:
    with _holding_project(engine, claim) as connection:
        _set_bytes(connection, claim, made.n_bytes, limits)
        values = {name: getattr(made, name) for name in ("n_rows", "columns", "warnings", "content_hash")}
        finish_dataset(
            connection, claim.job_id, "ready", progress={"fraction": 1.0, "stage": "done"}, **values
        )


def note_files_deleted(engine: Engine, dataset_id: str) -> None:
    with writing(engine) as connection:
        change_dataset(connection, dataset_id, n_bytes=0)


def _set_bytes(connection: Connection, claim: Claim, n_bytes: int, limits: Limits) -> None:
    change_dataset(connection, claim.job_id, n_bytes=0)
    require_room(connection, claim.project, n_bytes, limits)
    change_dataset(connection, claim.job_id, n_bytes=n_bytes)


@contextmanager
def _holding_project(engine: Engine, claim: Claim) -> Iterator[Connection]:
    with writing(engine) as connection:
        lock_project(connection, claim.project)
        require_claim(connection, claim)
        yield connection
