"""Reading a figure's context from the store: the model at the iteration asked for, and its data."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from sqlalchemy import Row

from emserve.errors import NotFound
from emserve.fitting.plan import Plan
from emserve.fitting.snapshots import snapshot_candidate, snapshot_parameters
from emserve.prediction.groups.model import GroupedModel
from emserve.specs.dummies import with_questions
from emserve.store.queries import Project, leading_run
from emserve.tables.table import Table
from emserve_service.backend import Caller
from emserve_service.dashboard.figures.context import PlotContext
from emserve_service.dashboard.viewed import Viewed
from emserve_service.data import stored_table
from emserve_service.fitted import find_fitted


def table_if_kept(caller: Caller, fit: Row[Any]) -> Table | None:
    with suppress(NotFound):
        return stored_table(caller, fit.dataset_id)
    return None


def load_context(
    caller: Caller, fit: Row[Any], candidate: int | None, iteration: int | None, query: Mapping[str, str]
) -> PlotContext | None:
    """A candidate's model, or else the leading run at its last snapshot up to `iteration`, if it has one yet."""
    project, run = caller.project, leading_run(fit)
    model = None
    if fit.status == "succeeded" or candidate is not None:
        model = find_fitted(caller, fit.id, candidate).model
    last = fit.result["n_iterations"] if fit.result else 0
    is_final = model is not None and (candidate is not None or iteration is None or iteration >= last)
    snapshot = None if is_final or run is None else project.snapshot(fit.id, run, iteration)
    plan = Plan.model_validate(project.plan(fit.id))
    if snapshot is not None:
        spec = plan.spec.for_candidate(snapshot_candidate(plan, snapshot.parameters))
        shown, parameters = snapshot.iteration, snapshot_parameters(plan, snapshot.parameters, model)
    elif model is not None:
        spec = model.document.spec
        shown, parameters = last, model.parameters
    else:
        return None
    family = spec.build(plan.layout)
    table = table_if_kept(caller, fit)
    return PlotContext(
        plan,
        spec.model_dump(mode="json"),
        family,
        shown,
        parameters,
        latest=lambda: model.parameters if model else _latest(project, fit, plan) or parameters,
        palette=model.document.order if model else range(family.n_components),
        classes=model.document.classes if model else parameters.get("classes"),
        intervals=fit.result.get("intervals") if snapshot is None and candidate is None else None,
        table=table and with_questions(table, plan.layout.dummies, plan.layout.missing_codes),
        query=query,
    )


def group_context(caller: Caller, viewed: Viewed, query: Mapping[str, str]) -> PlotContext:
    """One group's model over its own rows. It keeps only its last parameters."""
    model, whole = viewed.model, viewed.fitted.model
    assert isinstance(whole, GroupedModel) and viewed.group is not None
    plan = Plan.model_validate(caller.project.plan(viewed.fit.id)).model_copy(update={"layout": model.layout})
    if table := table_if_kept(caller, viewed.fit):
        own = whole.training_table(table, viewed.group)
        table = with_questions(own, model.layout.dummies, model.layout.missing_codes)
    uncertainty = model.document.uncertainty
    return PlotContext(
        plan,
        model.document.spec.model_dump(mode="json"),
        model.predictor.family,
        viewed.fit.result["n_iterations"],
        model.parameters,
        latest=lambda: model.parameters,
        palette=viewed.palette,
        classes=model.document.classes,
        intervals=uncertainty.intervals if uncertainty else None,
        table=table,
        query=query,
    )


def _latest(project: Project, fit: Row[Any], plan: Plan) -> dict[str, Any] | None:
    snapshot = project.snapshot(fit.id, fit.progress["run"], None)
    return None if snapshot is None else snapshot_parameters(plan, snapshot.parameters, None)
