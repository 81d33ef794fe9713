"""One group's own fit: the request, planned and run on that group's rows alone, a round at a time."""

import sys
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

from emserve.errors import EmserveError, FitFailed, InvalidRequest
from emserve.families.registry import parse_model
from emserve.fitting.analyses.calibration import NUMERICAL_ERRORS
from emserve.fitting.fitter import Fitter
from emserve.fitting.groups.context import GroupResult, GroupsContext
from emserve.fitting.groups.planning import FEWEST_ROWS, model_of_one_group
from emserve.fitting.groups.totals import trace_of_run
from emserve.fitting.plan import Plan
from emserve.fitting.planning import plan_model
from emserve.fitting.records import Records
from emserve.fitting.state import FitState
from emserve.fitting.updates.layout import cannot_retain
from emserve.fitting.updates.planning import plan_from
from emserve.limits import Limits
from emserve.model.selection import Candidate
from emserve.numerics import cancellation
from emserve.schemas.requests import FitRequest
from emserve.tables.table import Table

# The whole request has already been held to the limits.
NO_LIMITS = Limits.model_validate(dict.fromkeys(Limits.model_fields, sys.maxsize))


@dataclass(frozen=True)
class InnerFit:
    """How far a fit within the fit has come. It goes into checkpoints."""

    state: FitState
    records: Records  # its runs and their iterations

    def after_round(self, fitter: Fitter, results: Sequence[Any]) -> "InnerFit":
        state, new = fitter.reduce(self.state, results)
        return InnerFit(state, self.records + replace(new, snapshots=[], candidates=[]))


@dataclass(frozen=True)
class FoundStart:
    """A group's optimum, as a batch found it. It goes into checkpoints."""

    candidate: Candidate
    parameters: dict[str, Any]  # as users see them


def advance(fitter: Fitter, progress: InnerFit | None, out_of_time: bool) -> InnerFit:
    """One round."""
    if progress is None:
        return InnerFit(fitter.begin(), Records())
    if out_of_time:
        fitter.end_soon()
    results = [fitter.compute(task, cancellation.current()) for task in fitter.next_tasks(progress.state)]
    return progress.after_round(fitter, results)


def plan_for(model: dict[str, Any], pooled: Plan, init: dict[str, Any], table: Table, **changes: Any) -> Plan:
    """With the pooled plan's options, but for these `changes`."""
    options = pooled.options.model_dump(mode="json") | {"max_seconds": None, "shards": None, **changes}
    options["init"] = {"parameters": init} if init else None
    if not options["calibrate"] and parse_model(model).unit.predicts_units:
        del options["calibrate"]
    if pooled.options.init and pooled.options.init.fit_id is not None:
        options["n_starts"] = None  # a refit inherits it
    request = FitRequest.model_validate({"data": {"rows": []}, "model": model, "options": options})
    assert request.model is not None
    return plan_model(request.model, request.options, table, NO_LIMITS, pooled.layout.chosen_supports)


def _planned(context: GroupsContext, rank: int, table: Table) -> Plan:
    """In a refit, a group starts from its own parameters, and one that had none is searched afresh."""
    pooled, earlier = context.plan, context.earlier
    name = context.groups.names[rank]
    model = model_of_one_group(pooled.model)
    if earlier.has_model(name):
        document = earlier.document(name)
        if document.memory is None:
            raise cannot_retain("It kept no statistics of its earlier rows.")
        options = pooled.options.model_copy(update={"max_seconds": None, "shards": None})
        document = replace(document, class_names=None)
        spec = parse_model(document.model | {field: model[field] for field in earlier.changes(pooled.model)})
        return plan_from(document, spec, options, earlier.weight, table, NO_LIMITS)
    if pooled.group_starts is None:
        return plan_for(model, pooled, pooled.init, table)
    if start := pooled.group_starts.get(name):
        try:
            return plan_for(model | pooled.group_choices | start["model"], pooled, start["parameters"], table)
        except InvalidRequest:  # the request has changed what the parameters must be
            pass
    if pooled.options.fixed:
        return plan_for(model, pooled, pooled.init, table)
    return plan_for(model | pooled.group_choices, pooled, {}, table)


def own_plan(context: GroupsContext, rank: int) -> tuple[Plan, Table]:
    """With the group's table. Raises InvalidRequest."""
    if rank not in context.own_plans:
        table = context.groups.table_of(context.groups.partition.part(rank))
        context.own_plans[rank] = _planned(context, rank, table), table
    return context.own_plans[rank]


def _starting_at(plan: Plan, start: FoundStart) -> Plan:
    candidate = start.candidate
    try:
        plan.build(candidate).parse(start.parameters)
    except InvalidRequest:  # the group alone has other columns or terms, so it is searched afresh
        return plan
    chosen = (candidate.structure,)
    grid = replace(
        plan.grid, sizes=(candidate.k,), structures=chosen, structures_of_one=chosen, auto_sizes=False
    )
    return plan.changed(grid=grid, init=start.parameters)


class OwnFit:
    """It keeps the group's plan and blocks for as long as a worker stays with the group."""

    def __init__(self, context: GroupsContext, rank: int, start: FoundStart | None) -> None:
        self.rank = rank
        self._start = start
        self._context = context
        self._part = context.groups.partition.part(rank)
        self._opened: tuple[Plan, Fitter] | None = None
        self.resources = ExitStack()

    def step(self, progress: InnerFit | None, out_of_time: bool) -> InnerFit | GroupResult:
        context = self._context
        if context.is_too_small(self.rank):
            return self._too_small()
        if out_of_time and progress is None:
            return context.left_unfitted(self.rank, "The fit reached max_seconds before this group's turn.")
        try:
            plan, fitter = self._opened = self._opened or self._open()
            progress = advance(fitter, progress, out_of_time)
        except (InvalidRequest, FitFailed, *NUMERICAL_ERRORS) as error:
            cause = self._part.renumbered(error.detail) if isinstance(error, EmserveError) else f"{error}."
            return context.left_unfitted(self.rank, f"This group could not be fitted alone. {cause}")
        return self._result(plan, progress) if progress.state.stage == "done" else progress

    def _too_small(self) -> GroupResult:
        n_rows = len(self._part.rows)
        return self._context.left_pooled(self.rank, f"With {n_rows:,} rows, this group is too small to fit.")

    def _open(self) -> tuple[Plan, Fitter]:
        context = self._context
        plan, table = own_plan(context, self.rank)
        del context.own_plans[self.rank]
        if self._start:
            plan = _starting_at(plan, self._start)
        constants = plan.profile.constants | context.plan.profile.constants
        profile = replace(plan.profile, constants=constants)
        plan = plan.changed(profile=profile, reference=context.pooled.document.parameters)
        return plan, self.resources.enter_context(Fitter(plan, table, None, context.threads.count))

    def _result(self, plan: Plan, progress: InnerFit) -> GroupResult:
        context = self._context
        best = progress.state.winner
        figures = best.figures
        has_more_parameters_than_values = figures["small_sample_penalty"] > 2 * figures["n_parameters"]
        if has_more_parameters_than_values or plan.profile.n < FEWEST_ROWS:
            return self._too_small()
        assert best.run is not None
        said_of_all = {each.code for each in context.plan.warnings}
        notices = [*(each for each in plan.warnings if each.code not in said_of_all), *best.notices]
        notices = [replace(each, detail=self._part.renumbered(each.detail)) for each in notices]
        trace = trace_of_run(progress.records, best.run)
        return context.fitted(self.rank, best.document, figures, best.n, trace, notices)
