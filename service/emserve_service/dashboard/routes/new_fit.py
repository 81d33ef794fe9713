"""Starting a fit: the form, and the demo."""

from typing import Any

from fastapi import Request, Response
from starlette.datastructures import QueryParams

from emserve.demo import demo_request
from emserve.errors import EmserveError, InvalidRequest
from emserve.families.registry import DEFAULT_FAMILY, FAMILIES
from emserve.schemas.requests import FitRequest
from emserve.tables.table import Table
from emserve_service.backend import Caller, CurrentCaller
from emserve_service.bodies import read_json, validate
from emserve_service.dashboard import fit_form
from emserve_service.dashboard.commands import request_of
from emserve_service.dashboard.pages import page_router, redirect, render
from emserve_service.data import stored_table
from emserve_service.submission import submit_fit

router = page_router()

DATASETS_OFFERED = 100


@router.get("/fits/new")
def show_form(
    caller: CurrentCaller,
    request: Request,
    dataset_id: str = "",
    family: str = DEFAULT_FAMILY,
    like: str = "",
) -> Response:
    """`like` is a fit whose request fills the form."""
    asked: dict[str, Any] = {}
    if like:
        fit = caller.project.fit(like)
        asked, family, dataset_id = request_of(fit), fit.family, dataset_id or fit.dataset_id
    _check_family(family)
    if not dataset_id:
        if not (newest := caller.project.dataset_names(1)):
            return render(request, "no_data.html")
        dataset_id = newest[0].id
    table = stored_table(caller, dataset_id)
    asked = asked or {
        "name": caller.project.dataset(dataset_id).name or "",
        "model": fit_form.starting_model(family, table, caller.backend.limits),
    }
    return _form(caller, request, dataset_id, table, family, fit_form.values_of(asked, table.names))


@router.post("/fits/new")
async def submit_form(caller: CurrentCaller, request: Request, dataset_id: str, family: str) -> Response:
    _check_family(family)
    body = await read_json(request, caller.backend.limits)

    def submit() -> Response:
        values, table = QueryParams(body), stored_table(caller, dataset_id)
        try:
            asked = fit_form.request_from(values, family, dataset_id, table.names)
            return redirect(f"/fits/{submit_fit(caller, validate(asked, FitRequest))}")
        except EmserveError as error:
            return _form(caller, request, dataset_id, table, family, values, error)

    return await caller.backend.run(submit)


@router.post("/demo")
def run_demo(caller: CurrentCaller) -> Response:
    return redirect(f"/fits/{submit_fit(caller, validate(demo_request(), FitRequest))}")


def _check_family(family: str) -> None:
    if family not in FAMILIES:
        raise InvalidRequest("unknown_family", f"There is no such family. Choose from {', '.join(FAMILIES)}.")


def _form(
    caller: Caller,
    request: Request,
    dataset_id: str,
    table: Table,
    family: str,
    values: QueryParams,
    error: EmserveError | None = None,
) -> Response:
    datasets = list(caller.project.dataset_names(DATASETS_OFFERED))
    if all(dataset.id != dataset_id for dataset in datasets):
        datasets.append(caller.project.dataset(dataset_id))
    return render(
        request,
        "new_fit.html",
        error.status if error else 200,
        datasets=datasets,
        dataset_id=dataset_id,
        families={name: fit_form.family_blurb(name) for name in FAMILIES},
        family=family,
        like=request.query_params.get("like"),
        columns=table.columns if "columns" in FAMILIES[family].model_fields else None,
        names=table.names,
        form=values,
        ticked=set(values.getlist("model.columns")),
        per_column=fit_form.per_column_choices(family),
        model_controls=fit_form.model_controls(family, values),
        option_controls=fit_form.option_controls(values),
        errors={fit_form.place_of_error(error, family, values, table.names): error.detail} if error else {},
    )
