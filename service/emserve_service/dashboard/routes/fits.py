"""The list of fits, one fit, and several compared."""

from collections.abc import Callable
from contextlib import suppress
from typing import Annotated, Any, get_args

from fastapi import Query, Request, Response
from sqlalchemy import Row

from emserve.errors import NotFound
from emserve.families.registry import FAMILIES
from emserve.schemas.responses import Status
from emserve.store.search import aliases_of, search_fits
from emserve_service.backend import Caller, CurrentCaller
from emserve_service.dashboard import candidates, commands, comparison, traces
from emserve_service.dashboard.decisions import decisions_of
from emserve_service.dashboard.diagnostics import diagnose
from emserve_service.dashboard.figures import draw
from emserve_service.dashboard.figures.context import PlotContext
from emserve_service.dashboard.figures.loading import group_context, load_context, table_if_kept
from emserve_service.dashboard.groups import listed_groups
from emserve_service.dashboard.model_view import view_model
from emserve_service.dashboard.pages import needs_key, page_router, render
from emserve_service.dashboard.viewed import Address, Addressed, Viewed, open_viewed

router = page_router()

PAGE, MOST_COMPARED, ALIASES_OFFERED = 25, 25, 1000
EXAMPLE = {"data": {"dataset_id": "ds_…"}}


@router.get("/")
def list_fits(
    caller: CurrentCaller,
    request: Request,
    status: str = "",
    family: str = "",
    name: Annotated[str, Query(max_length=500)] = "",
    dataset_id: str = "",
    before: int | None = None,
) -> Response:
    project, base_url, keyed = caller.project, str(request.base_url), needs_key(request)
    filters = {"status": status, "family": family, "dataset_id": dataset_id}
    fits = search_fits(project, name, filters, before, PAGE + 1)
    workers, queue = project.workers()
    return render(
        request,
        "fits.html",
        fits=[(fit, traces.sparkline(project, fit)) for fit in fits[:PAGE]],
        before=before,
        older=fits[PAGE - 1].seq if len(fits) > PAGE else None,
        filters=filters | {"name": name},
        statuses=get_args(Status),
        families=FAMILIES,
        workers=workers,
        queue=queue,
        example=f"{commands.upload_as_curl(base_url, keyed)}\n{commands.as_curl(base_url, EXAMPLE, keyed)}",
    )


@router.get("/fits/{fit_id}")
def show_fit(caller: CurrentCaller, request: Request, address: Addressed, whole: bool = False) -> Response:
    """With `candidate`, one of the models that did not win. With `group`, that group's."""
    if address.group is not None:
        return _show_group(caller, request, open_viewed(caller, address), whole)
    project, base_url = caller.project, str(request.base_url)
    fit, candidate = project.fit(address.fit_id), address.candidate
    tried = project.candidates(fit.id, None, caller.backend.limits.max_candidates)
    selection = candidates.select(fit, tried)
    has_model = fit.status == "succeeded" or candidate is not None
    viewed = open_viewed(caller, Address(fit.id, candidate)) if has_model else None
    shared: dict[str, Any] = {
        "fit": fit,
        "dataset": _if_found(project.dataset, fit.dataset_id),
        "viewed": viewed,
        "fitted": viewed and view_model(viewed, table_if_kept(caller, fit), whole),
        "selection": selection,
        "criterion_chart": candidates.criterion_chart(fit, selection),
    }
    for other in selection.candidates:
        if other["candidate"] == candidate != fit.winning_candidate:
            return render(request, "candidate.html", candidate=other, **shared)
    run_traces, asked = traces.read_traces(project, fit), commands.request_of(fit)
    workers, _ = project.workers()
    return render(
        request,
        "fit.html",
        aliases=aliases_of(project, fit.id),
        known_aliases=project.aliases(None, ALIASES_OFFERED) if has_model else [],
        has_workers=bool(workers),
        checks=diagnose(fit),
        decisions=decisions_of(fit, project.plan(fit.id)),
        trace=run_traces[0] if run_traces else None,
        trace_charts=traces.trace_charts(run_traces),
        curl=commands.as_curl(base_url, asked, needs_key(request)),
        python=commands.as_python(base_url, asked),
        without_data=commands.without_data(asked),
        **shared,
    )


def _show_group(caller: Caller, request: Request, viewed: Viewed, whole: bool) -> Response:
    return render(
        request,
        "group.html",
        viewed=viewed,
        dataset=_if_found(caller.project.dataset, viewed.fit.dataset_id),
        fitted=view_model(viewed, None, whole),
        listed=listed_groups(caller.project, viewed.fitted)[viewed.group or ""],
    )


@router.get("/fits/{fit_id}/picture")
def show_figure(
    caller: CurrentCaller,
    request: Request,
    address: Addressed,
    iteration: Annotated[int | None, Query(ge=0)] = None,
) -> Response:
    """A part of the fit's page: the model at one iteration. The rest of the query holds the viewer's choices."""
    context: PlotContext | None
    if address.group is None:
        fit = caller.project.fit(address.fit_id)
        context = load_context(caller, fit, address.candidate, iteration, request.query_params)
    else:
        context = group_context(caller, open_viewed(caller, address), request.query_params)
    return render(request, "figure.html", context=context, figure=context and draw(context))


@router.get("/compare")
def compare_fits(
    caller: CurrentCaller,
    request: Request,
    fit: Annotated[list[str], Query(default_factory=list)],
) -> Response:
    project = caller.project
    found = [_if_found(project.fit, each) for each in fit[:MOST_COMPARED]]
    fits = list({row.id: row for row in found if row}.values())
    groups = comparison.group_fits(caller, fits)
    return render(
        request,
        "compare.html",
        fits=fits,
        n_gone=found.count(None),
        n_over=len(fit[MOST_COMPARED:]),
        groups=[(group, comparison.group_charts(project, group)) for group in groups],
    )


def _if_found(read: Callable[[str], Row[Any]], key: str) -> Row[Any] | None:
    with suppress(NotFound):
        return read(key)
    return None
