"""A fit as server-sent events: `iteration` for each row of the leading run, `status` for each change."""

import asyncio
import re
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from fastapi.sse import KEEPALIVE_COMMENT, EventSourceResponse, format_sse_event
from sqlalchemy import Row

from emserve.errors import InvalidRequest, NotFound, Unavailable
from emserve.store.queries import Project, leading_run
from emserve.store.schema import FINISHED
from emserve_service.access import is_still_allowed
from emserve_service.backend import Caller
from emserve_service.bodies import encode
from emserve_service.views import fit_view
from emserve_service.watcher import OUTAGE_SECONDS, wait_for

ROWS_AT_ONCE = 1000
KEEPALIVE_SECONDS = 15
EVENT_ID = re.compile(r"([0-9]{1,18}):([0-9]{1,18})")


class Position(NamedTuple):
    """The last iteration that a client has."""

    run: int | None = None
    iteration: int = 0


@dataclass(frozen=True)
class Update:
    fit: Row[Any]
    iterations: bytes
    position: Position
    status: bytes | None  # None while more iterations are waiting


async def event_stream(caller: Caller, id_or_alias: str, last_event_id: str | None) -> EventSourceResponse:
    position = _position(last_event_id)
    fit = await caller.backend.run(caller.project.fit, id_or_alias)
    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    return EventSourceResponse(_events(caller, fit, position), headers=headers)


def _position(last_event_id: str | None) -> Position:
    if not last_event_id:
        return Position()
    if match := EVENT_ID.fullmatch(last_event_id):
        return Position(int(match[1]), int(match[2]))
    detail = "Last-Event-ID must be the `id` of an event of this stream, such as 0:12."
    raise InvalidRequest("invalid_event_id", detail, field="Last-Event-ID")


async def _events(caller: Caller, fit: Row[Any], position: Position) -> AsyncIterator[bytes]:
    status_sent, key_checked = None, time.monotonic()
    with caller.backend.watcher.watching(fit.id) as watch:
        while True:
            change = watch.next_change
            try:
                if time.monotonic() - key_checked >= KEEPALIVE_SECONDS:
                    if not await is_still_allowed(caller):
                        return
                    key_checked = time.monotonic()
                    yield KEEPALIVE_COMMENT
                read = partial(caller.backend.run, _read_update, caller.project, fit.id, position)
                update = await watch.read_together(position, read)
            except NotFound:  # deleting a fit cancels it
                yield _event("status", fit_view(fit) | {"status": "cancelled"})
                return
            except Unavailable:
                await asyncio.sleep(OUTAGE_SECONDS)
                yield KEEPALIVE_COMMENT
                continue
            fit, position = update.fit, update.position
            if update.iterations:
                yield update.iterations
            if update.status is None:
                continue
            if update.status != status_sent:
                yield (status_sent := update.status)
            if fit.status in FINISHED:
                return
            await wait_for(change, KEEPALIVE_SECONDS)


def _read_update(project: Project, fit_id: str, position: Position) -> Update:
    fit = project.fit(fit_id)  # first: the trace read after it is at least as new
    run = leading_run(fit)
    after = position.iteration if run == position.run else 0
    rows = [] if run is None else project.iterations(fit_id, run, after, ROWS_AT_ONCE)
    return Update(
        fit,
        b"".join(_event("iteration", row._asdict(), f"{run}:{row.iteration}") for row in rows),
        Position(run, rows[-1].iteration) if rows else position,
        _event("status", fit_view(fit)) if len(rows) < ROWS_AT_ONCE else None,
    )


def _event(name: str, document: Any, event_id: str | None = None) -> bytes:
    return format_sse_event(event=name, data_str=encode(document).decode(), id=event_id)
