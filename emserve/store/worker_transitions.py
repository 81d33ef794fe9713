"""What a worker does to a job, from claiming a task to storing the result. transitions.py has the rules.

A claim is a random token with a lease. A worker's write counts only while the task still bears its token.
"""

import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

from sqlalchemy import ColumnElement, Connection, Engine, Row, delete, insert, select, update

from emserve.errors import Notice
from emserve.store.database import Signal, now, reading, signal_on_commit, writing
from emserve.store.datasets import (
    finish_dataset,
)
from emserve.store.records import Records, delete_records, keep_snapshots_of, write_records
from emserve.store.scheduling import fairest_job, lock_due_task
from emserve.store.schema import (
    fit_details,
    fits,
    jobs,
    subject_of,
    tasks,
)
from emserve.store.transitions import (
    NO_PROGRESS,
    change_fit,
    count_event,
    finish_fit,
)

# Crashes this much work apart are taken for bad luck, and do not add up to a verdict on the fit.
CRASHES_FORGIVEN_SECONDS = 60
STALL_RETRY = timedelta(seconds=2)
STALL_LIMIT = timedelta(hours=1)
STARTING = NO_PROGRESS | {"stage": "starting"}


@dataclass(frozen=True)
class Claim:
    job_id: str
    project: str
    task_id: int
    token: str
    position: int
    work: bytes | None
    log_ids: dict[str, str]

    @property
    def is_of_fit(self) -> bool:
        return subject_of(self.job_id) is fits

    @property
    def fit_id(self) -> str:
        assert self.is_of_fit
        return self.job_id

    @property
    def holds(self) -> ColumnElement[bool]:
        return (tasks.c.id == self.task_id) & (tasks.c.claim == self.token)


@dataclass(frozen=True)
class Advance:
    """Work done since the last checkpoint: the state reached, and the rows that came with it."""

    checkpoint: bytes
    records: Records
    progress: dict[str, Any]
    seconds: float


class ClaimLost(Exception):
    """The job was cancelled or deleted, or another worker has taken the task over."""


def claim_next(
    engine: Engine,
    worker_id: str,
    lease_seconds: float,
    max_attempts: int,
    cached: Mapping[str, Sequence[int]],
) -> Claim | None:
    """Claim a task of the job whose turn it is. Taking over a lapsed lease counts as a crash of its holder.

    `cached` has, for some fits, the positions in a round that this worker has had, latest first.
    """
    while True:
        with writing(engine) as connection:
            time = now(connection)
            job_id = fairest_job(connection, time)
            if job_id is None:
                return None
            _lock(connection, job_id)
            task = lock_due_task(connection, job_id, time, cached.get(job_id, ()))
            if task and (task.claim is None or _survives_crash(connection, task, max_attempts)):
                claim = Claim(
                    job_id,
                    task.project,
                    task.id,
                    secrets.token_hex(8),
                    task.position,
                    task.work,
                    task.log_ids or {},
                )
                lease_end = _after(now(connection), lease_seconds)
                lease = {"claim": claim.token, "worker_id": worker_id, "due_at": lease_end}
                connection.execute(update(tasks).where(tasks.c.id == task.id).values(lease))
                started = {"status": "running", "attempts": 1, "started_at": time, "progress": STARTING}
                if claim.is_of_fit:
                    change_fit(connection, job_id, started, fits.c.status == "queued")
                return claim


def is_held(engine: Engine, claim: Claim) -> bool:
    with reading(engine) as connection:
        return connection.scalar(select(tasks.c.id).where(claim.holds)) is not None


def read_checkpoint(engine: Engine, claim: Claim) -> bytes | None:
    """The state that the claim goes on from, or None before the first checkpoint."""
    with reading(engine) as connection:
        job = connection.execute(select(jobs.c.checkpoint).join(tasks).where(claim.holds)).first()
    if job is None:
        raise ClaimLost
    return job.checkpoint


def renew(engine: Engine, claim: Claim, lease_seconds: float) -> None:
    with writing(engine) as connection:
        connection.execute(
            update(tasks).where(claim.holds).values(due_at=_after(now(connection), lease_seconds))
        )


def complete_task(engine: Engine, claim: Claim, result: bytes, seconds: float) -> list[bytes] | None:
    """The barrier of a round. The last to arrive gets all the results, in order, and goes on with the job.

    Its task stays claimed and unfinished until its next write, so a crash before then costs only that task.
    """
    with _holding(engine, claim) as connection:
        _change_job(connection, claim.job_id, seconds=jobs.c.seconds + seconds, stalled_since=None)
        this_round = tasks.c.job_id == claim.job_id
        unfinished = select(tasks.c.id).where(
            this_round, tasks.c.id != claim.task_id, tasks.c.due_at.is_not(None)
        )
        if connection.scalar(unfinished.limit(1)) is not None:
            _unclaim(connection, claim, None, result=result, work=None)
            return None
        stored = connection.execute(
            select(tasks.c.id, tasks.c.result).where(this_round).order_by(tasks.c.position)
        )
        return [result if task.id == claim.task_id else task.result for task in stored]


def replace_plan(engine: Engine, claim: Claim, plan: dict[str, Any]) -> None:
    """Store the plan in which the columns' forms are chosen. This comes before the first checkpoint."""
    with _holding(engine, claim) as connection:
        connection.execute(update(fit_details).where(fit_details.c.fit_id == claim.fit_id).values(plan=plan))
        change_fit(connection, claim.fit_id, {name: plan[name] for name in ("model", "warnings")})


def save(engine: Engine, claim: Claim, advance: Advance) -> None:
    """Store a checkpoint, and keep the job."""
    with _holding(engine, claim) as connection:
        _advance(connection, claim, advance)


def release(engine: Engine, claim: Claim, advance: Advance | None) -> None:
    """Let any worker go on from here. This is no crash, and `attempts` stays as it is."""
    with _holding(engine, claim) as connection:
        if advance:
            _advance(connection, claim, advance)
        _unclaim(connection, claim, now(connection))


def restart(engine: Engine, claim: Claim) -> None:
    """Drop the checkpoint, any open round and the trace so far. The next claim begins from the plan."""
    with _holding(engine, claim) as connection:
        delete_records(connection, claim.fit_id)
        _change_job(connection, claim.job_id, checkpoint=None)
        change_fit(connection, claim.fit_id, {"progress": STARTING})
        _delete_other_tasks(connection, claim)
        _unclaim(connection, claim, now(connection), work=None)


def open_round(engine: Engine, claim: Claim, advance: Advance, works: Sequence[bytes]) -> None:
    """Store a checkpoint, and give up the job for the tasks that follow from it."""
    with _holding(engine, claim) as connection:
        _advance(connection, claim, advance)
        replace_task(connection, claim, works)


def replace_task(connection: Connection, claim: Claim, works: Sequence[bytes]) -> None:
    connection.execute(delete(tasks).where(claim.holds))
    crashes = connection.scalar(select(jobs.c.crashes).where(jobs.c.id == claim.job_id))
    shared = {"job_id": claim.job_id, "due_at": now(connection), "crashes": crashes}
    connection.execute(
        insert(tasks),
        [shared | {"position": position, "work": work} for position, work in enumerate(works)],
    )
    signal_on_commit(connection, Signal("due", claim.job_id))


def postpone(engine: Engine, claim: Claim, outage: Notice) -> None:
    """Try again shortly, after storage or the database failed. An outage that lasts fails the fit."""
    with _holding(engine, claim) as connection:
        time = now(connection)
        since = connection.scalar(select(jobs.c.stalled_since).where(jobs.c.id == claim.job_id)) or time
        if time - since > STALL_LIMIT:
            _fail(connection, claim.job_id, outage)
        else:
            _change_job(connection, claim.job_id, stalled_since=since)
            _unclaim(connection, claim, time + STALL_RETRY)


def succeed(
    engine: Engine,
    claim: Claim,
    records: Records,
    progress: dict[str, Any],
    *,
    result: dict[str, Any],
    warnings: Sequence[Notice],
    run: int,
    candidate: int,
) -> None:
    with _holding(engine, claim) as connection:
        write_records(connection, claim.fit_id, records)
        keep_snapshots_of(connection, claim.fit_id, run)
        details = update(fit_details).where(fit_details.c.fit_id == claim.fit_id)
        connection.execute(details.values(parameters=result["parameters"]))
        finish_fit(
            connection,
            claim.fit_id,
            "succeeded",
            result={name: value for name, value in result.items() if name != "parameters"},
            warnings=warnings,
            progress=progress | {"fraction": 1.0},
            winning_run=run,
            winning_candidate=candidate,
        )


def fail(engine: Engine, claim: Claim, error: Notice) -> None:
    with _holding(engine, claim) as connection:
        _fail(connection, claim.job_id, error)


# Steps of the above


@contextmanager
def _holding(engine: Engine, claim: Claim) -> Iterator[Connection]:
    with writing(engine) as connection:
        require_claim(connection, claim)
        yield connection


def require_claim(connection: Connection, claim: Claim) -> None:
    """It then holds until the transaction ends."""
    _lock(connection, claim.job_id)
    if connection.scalar(select(tasks.c.id).where(claim.holds)) is None:
        raise ClaimLost


def _survives_crash(connection: Connection, task: Row, max_attempts: int) -> bool:
    """Count a lapsed lease. Each task has its own count: one lost machine may have held many."""
    query = select(jobs.c.seconds, jobs.c.crashes, jobs.c.seconds_at_crash).where(jobs.c.id == task.job_id)
    job = connection.execute(query).one()
    forgiven = job.seconds - job.seconds_at_crash > CRASHES_FORGIVEN_SECONDS
    crashes = 1 if forgiven else task.crashes + 1
    if crashes >= max_attempts:
        detail = (
            f"The worker died or froze {crashes} times in a row on this job, most likely for lack of memory. "
            "Use fewer columns or components, or give the workers more memory."
        )
        _fail(connection, task.job_id, Notice("worker_lost", detail))
        return False
    if forgiven:
        connection.execute(update(tasks).where(tasks.c.job_id == task.job_id).values(crashes=0))
    connection.execute(update(tasks).where(tasks.c.id == task.id).values(crashes=crashes))
    most = crashes if forgiven else max(crashes, job.crashes)
    _change_job(connection, task.job_id, crashes=most, seconds_at_crash=job.seconds)
    if subject_of(task.job_id) is fits:
        change_fit(connection, task.job_id, {"attempts": fits.c.attempts + 1})
    count_event(connection, "takeovers")
    return True


def _advance(connection: Connection, claim: Claim, advance: Advance) -> None:
    write_records(connection, claim.fit_id, advance.records)
    seconds = jobs.c.seconds + advance.seconds
    _change_job(connection, claim.job_id, checkpoint=advance.checkpoint, seconds=seconds, stalled_since=None)
    change_fit(connection, claim.fit_id, {"progress": advance.progress})
    if claim.work is not None:  # the checkpoint now includes the round that this task belonged to
        _delete_other_tasks(connection, claim)
        connection.execute(update(tasks).where(claim.holds).values(work=None))


def _delete_other_tasks(connection: Connection, claim: Claim) -> None:
    connection.execute(delete(tasks).where(tasks.c.job_id == claim.job_id, tasks.c.id != claim.task_id))


def _unclaim(connection: Connection, claim: Claim, due_at: datetime | None, **values: Any) -> None:
    connection.execute(
        update(tasks).where(claim.holds).values(claim=None, worker_id=None, due_at=due_at, **values)
    )
    if due_at is not None:
        signal_on_commit(connection, Signal("due", claim.job_id))


def _fail(connection: Connection, job_id: str, error: Notice) -> None:
    if subject_of(job_id) is fits:
        finish_fit(connection, job_id, "failed", error=error)
    else:
        finish_dataset(connection, job_id, "failed", error=error)


def _lock(connection: Connection, job_id: str) -> None:
    subject = subject_of(job_id)
    connection.execute(select(subject.c.id).where(subject.c.id == job_id).with_for_update())


def _change_job(connection: Connection, job_id: str, **values: Any) -> None:
    connection.execute(update(jobs).where(jobs.c.id == job_id).values(values))


def _after(time: datetime, seconds: float) -> datetime:
    return time + timedelta(seconds=seconds)
