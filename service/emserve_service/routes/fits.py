"""Fits: submit, list, wait, rename, cancel and delete."""

import asyncio
from collections.abc import Sequence
from operator import attrgetter
from typing import Annotated, Any

from fastapi import Header, Query, Request, Response
from sqlalchemy import Row

from emserve.documents.class_names import with_class_names
from emserve.errors import InvalidRequest, NotFound, Unavailable
from emserve.families.registry import FAMILIES
from emserve.schemas.requests import FitRequest, FitUpdate
from emserve.schemas.responses import Fit, Page, Status
from emserve.store import api_transitions, fit_changes
from emserve.store.schema import UNFINISHED
from emserve_service.backend import Caller, CurrentCaller
from emserve_service.bodies import reply
from emserve_service.data import discard_files
from emserve_service.fitted import find_fitted
from emserve_service.openapi import json_body, problems
from emserve_service.paging import Cursor, Limit, Pager
from emserve_service.routes import examples
from emserve_service.routing import FitId, api_router, with_json
from emserve_service.submission import submit_fit
from emserve_service.views import fit_view, whole_fit_view

router = api_router("Fits")
pager: Pager[int] = Pager(int, attrgetter("seq"))

Wait = Annotated[
    float, Query(ge=0, le=60, description="Hold the reply until the fit ends, up to these seconds.")
]
Metadata = Annotated[
    Sequence[str], Query(max_length=50, description="key:value. A fit must have every pair given.")
]
IdempotencyKey = Annotated[str | None, Header(description="A repeat with the same key gives the same fit.")]
EXAMPLES = {"geyser": examples.FIT} | {name: spec.example_request() for name, spec in FAMILIES.items()}


@router.post(
    "/v1/fits",
    status_code=202,
    response_model=Fit,
    responses=problems(404, 409, 413, 429),
    openapi_extra=json_body(FitRequest, EXAMPLES),
)
async def create_fit(
    caller: CurrentCaller, request: Request, wait: Wait = 0, idempotency_key: IdempotencyKey = None
) -> Response:
    """Check the request against its data, and queue it."""

    def submit(body: FitRequest) -> Row[Any]:
        return caller.project.whole_fit(submit_fit(caller, body, idempotency_key))

    fit = await with_json(caller, request, FitRequest, submit)
    try:
        view = whole_fit_view(await _after_waiting(caller, fit, wait))
    except Unavailable:  # the fit was accepted all the same, and the client needs its id
        view = whole_fit_view(fit)
    except NotFound:  # deleting a fit cancels it
        view = whole_fit_view(fit) | {"status": "cancelled"}
    return reply(view, 202, {"Location": f"/v1/fits/{fit.id}"})


@router.get("/v1/fits", response_model=Page[Fit])
def list_fits(
    caller: CurrentCaller,
    status: Status | None = None,
    family: str | None = None,
    name: str | None = None,
    dataset_id: str | None = None,
    metadata: Metadata = (),
    limit: Limit = 100,
    cursor: Cursor = None,
) -> Response:
    """Newest first, without `result.parameters`."""
    filters = {"status": status, "family": family, "name": name, "dataset_id": dataset_id}
    if not all(":" in pair for pair in metadata):
        raise InvalidRequest("invalid_request", "Write `metadata` as key:value.", field="metadata")
    found = caller.project.fits(filters, pager.key(cursor), limit + 1, metadata)
    return reply(pager.page(found, limit, fit_view))


@router.get("/v1/fits/{fit_id}", response_model=Fit)
async def get_fit(caller: CurrentCaller, fit_id: FitId, wait: Wait = 0) -> Response:
    fit = await caller.backend.run(caller.project.whole_fit, fit_id)
    return reply(whole_fit_view(await _after_waiting(caller, fit, wait)))


@router.patch(
    "/v1/fits/{fit_id}",
    response_model=Fit,
    responses=problems(409, 413),
    openapi_extra=json_body(FitUpdate, {"names": {"name": "Eruptions", "class_names": ["long", "short"]}}),
)
async def update_fit(caller: CurrentCaller, request: Request, fit_id: FitId) -> Response:
    """Set its name or metadata or, once it has succeeded, the names of its classes."""

    def update(body: FitUpdate) -> Row[Any]:
        project = caller.project
        stored_id = project.fit_state(fit_id).id
        values = body.model_dump(include=body.model_fields_set - {"class_names"})
        if "metadata" in values:
            values["metadata"] = body.metadata or {}
        of_document = None
        if "class_names" in body.model_fields_set:
            named = with_class_names(find_fitted(caller, stored_id).model.document, body.class_names)
            of_document = {"class_names": named.class_names, "summary": named.summary}
        fit_changes.update_fit(project.engine, project.name, stored_id, values, of_document)
        return project.whole_fit(stored_id)

    return reply(whole_fit_view(await with_json(caller, request, FitUpdate, update)))


@router.post("/v1/fits/{fit_id}/cancel", response_model=Fit)
def cancel_fit(caller: CurrentCaller, fit_id: FitId) -> Response:
    """Does nothing to a finished fit. The trace and the snapshots so far stay readable."""
    project = caller.project
    fit_id = project.fit_state(fit_id).id
    api_transitions.cancel(project.engine, project.name, fit_id)
    return reply(whole_fit_view(project.whole_fit(fit_id)))


@router.delete("/v1/fits/{fit_id}", status_code=204, responses=problems(409))
def delete_fit(caller: CurrentCaller, fit_id: FitId) -> None:
    """Cancels it first. Inline data goes with it. Refused while an alias names it."""
    project = caller.project
    if inline_dataset_id := api_transitions.remove_fit(
        project.engine, project.name, project.fit_state(fit_id).id
    ):
        discard_files(caller, inline_dataset_id)


async def _after_waiting(caller: Caller, fit: Row[Any], seconds: float) -> Row[Any]:
    if not seconds or fit.status not in UNFINISHED:
        return fit
    try:
        await caller.backend.watcher.wait_for_end(fit.id, seconds)
    except asyncio.CancelledError:  # the server is stopping: this is the last chance to give the fit's id
        return fit
    return await caller.backend.run(caller.project.whole_fit, fit.id)
