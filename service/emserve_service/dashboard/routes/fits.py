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
from emserve_service.dashboard.pages import needs_key, page_router, render
from emserve_service.dashboard.parameters import parameter_grids
from emserve_service.dashboard.pictures import draw
from emserve_service.dashboard.pictures.scene import component_names, set_scene
from emserve_service.dashboard.verdict import judge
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
    climbs, asked = traces.read_climbs(project, fit), commands.request_of(fit)
    tried = project.candidates(fit.id, None, caller.backend.limits.max_candidates)
    workers, _ = project.workers()
    return render(
        request,
        "fit.html",
        fit=fit,
        dataset=_dataset_if_kept(project, fit.dataset_id),
        has_workers=bool(workers),
        verdict=judge(fit),
        climb=climbs[0] if climbs else None,
        climb_charts=traces.climb_charts(climbs),
        candidates=candidates.ranked(fit, tried),
        criterion=candidates.criterion_of(fit, tried),
        criterion_chart=candidates.criterion_chart(fit, tried),
        found=_findings(caller, fit) if fit.status == "succeeded" else None,
        curl=commands.as_curl(base_url, asked, needs_key(request)),
        python=commands.as_python(base_url, asked),
    )


@router.get("/fits/{fit_id}/picture")
def show_picture(
    caller: CurrentCaller,
    request: Request,
    fit_id: str,
    iteration: Annotated[int | None, Query(ge=0)] = None,
) -> Response:
    """A part of the fit's page: the model at one iteration. The rest of the query holds the viewer's choices."""
    scene = set_scene(caller, caller.project.fit(fit_id), iteration, request.query_params)
    return render(request, "picture.html", scene=scene, picture=scene and draw(scene))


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
        obstacle=comparison.obstacle(project, fits),
        lowest=comparison.lowest(fits),
        charts=[chart for chart in drawn if chart],
    )


def _dataset_if_kept(project: Project, dataset_id: str) -> Row[Any] | None:
    with suppress(NotFound):
        return project.dataset(dataset_id)
    return None


def _findings(caller: Caller, fit: Row[Any]) -> dict[str, Any]:
    model = find_fitted(caller, fit.id).model
    names = component_names(model.document["model"], model.parameters)
    grids, is_whole = parameter_grids(model.parameters, model.columns, names)
    return {"summary": model.summary(), "grids": grids, "is_whole": is_whole}
