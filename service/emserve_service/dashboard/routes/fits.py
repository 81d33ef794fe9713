"""The list of fits, one fit, and several compared."""

from contextlib import suppress
from typing import Annotated, Any, get_args

from fastapi import Query, Request, Response
from sqlalchemy import Row

from emserve.errors import NotFound
from emserve.families.registry import FAMILIES
from emserve.schemas.responses import Status
from emserve.store.queries import Project
from emserve_service.backend import Caller, CurrentCaller
from emserve_service.dashboard import candidates, commands, comparison, traces
from emserve_service.dashboard.diagnostics import diagnose
from emserve_service.dashboard.figures import draw
from emserve_service.dashboard.figures.context import component_names, load_context
from emserve_service.dashboard.pages import needs_key, page_router, render
from emserve_service.dashboard.parameters import parameter_grids
from emserve_service.fitted import find_fitted

router = page_router()

PAGE, MOST_COMPARED = 25, 25
EXAMPLE = {"data": {"dataset_id": "ds_…"}}


@router.get("/")
def list_fits(
    caller: CurrentCaller,
    request: Request,
    status: str = "",
    family: str = "",
    name: str = "",
    dataset_id: str = "",
    before: int | None = None,
) -> Response:
    project, base_url, keyed = caller.project, str(request.base_url), needs_key(request)
    filters = {"status": status, "family": family, "name": name, "dataset_id": dataset_id}
    fits = project.fits({key: value or None for key, value in filters.items()}, before, PAGE + 1)
    workers, queue = project.workers()
    return render(
        request,
        "fits.html",
        fits=[(fit, traces.sparkline(project, fit)) for fit in fits[:PAGE]],
        before=before,
        older=fits[PAGE - 1].seq if len(fits) > PAGE else None,
        filters=filters,
        statuses=get_args(Status),
        families=FAMILIES,
        workers=workers,
        queue=queue,
        example=f"{commands.upload_as_curl(base_url, keyed)}\n{commands.as_curl(base_url, EXAMPLE, keyed)}",
    )


@router.get("/fits/{fit_id}")
def show_fit(caller: CurrentCaller, request: Request, fit_id: str) -> Response:
    project, base_url = caller.project, str(request.base_url)
    fit = project.fit(fit_id)
    run_traces, asked = traces.read_traces(project, fit), commands.request_of(fit)
    tried = project.candidates(fit.id, None, caller.backend.limits.max_candidates)
    workers, _ = project.workers()
    return render(
        request,
        "fit.html",
        fit=fit,
        dataset=_dataset_if_kept(project, fit.dataset_id),
        has_workers=bool(workers),
        diagnostics=diagnose(fit),
        trace=run_traces[0] if run_traces else None,
        trace_charts=traces.trace_charts(run_traces),
        candidates=candidates.ranked(fit, tried),
        criterion=candidates.criterion_of(fit, tried),
        criterion_chart=candidates.criterion_chart(fit, tried),
        fitted=_fitted_tables(caller, fit) if fit.status == "succeeded" else None,
        curl=commands.as_curl(base_url, asked, needs_key(request)),
        python=commands.as_python(base_url, asked),
    )


@router.get("/fits/{fit_id}/picture")
def show_figure(
    caller: CurrentCaller,
    request: Request,
    fit_id: str,
    iteration: Annotated[int | None, Query(ge=0)] = None,
) -> Response:
    """A part of the fit's page: the model at one iteration. The rest of the query holds the viewer's choices."""
    context = load_context(caller, caller.project.fit(fit_id), iteration, request.query_params)
    return render(request, "figure.html", context=context, figure=context and draw(context))


@router.get("/compare")
def compare_fits(
    caller: CurrentCaller,
    request: Request,
    fit: Annotated[list[str], Query(default_factory=list, max_length=MOST_COMPARED)],
) -> Response:
    project = caller.project
    fits = list({row.id: row for row in map(project.fit, fit)}.values())
    drawn = [comparison.criteria_chart(fits), comparison.traces_chart(project, fits)]
    return render(
        request,
        "compare.html",
        fits=fits,
        incomparable=comparison.incomparable_reason(project, fits),
        lowest=comparison.lowest(fits),
        charts=[chart for chart in drawn if chart],
    )


def _dataset_if_kept(project: Project, dataset_id: str) -> Row[Any] | None:
    with suppress(NotFound):
        return project.dataset(dataset_id)
    return None


def _fitted_tables(caller: Caller, fit: Row[Any]) -> dict[str, Any]:
    model = find_fitted(caller, fit.id).model
    names = component_names(model.document["model"], model.parameters)
    grids, is_whole = parameter_grids(model.parameters, model.columns, names)
    return {"summary": model.summary(), "grids": grids, "is_whole": is_whole}
