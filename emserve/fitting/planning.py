"""From a request to a plan. Whatever can be known to be wrong is refused here, before the fit is accepted."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from emserve.blocks.dependence import row_dependence
from emserve.blocks.rows import open_source
from emserve.blocks.source import Source
from emserve.em.data import Unit
from emserve.errors import InvalidRequest, Notice
from emserve.families.default import OPEN_FAMILY, default_model, leaves_noise_open
from emserve.families.registry import parse_model
from emserve.fitting.analyses.validation import check_analyses
from emserve.fitting.constraint_checks import forms_within_constraints, grid_within_constraints
from emserve.fitting.data_checks.repairs import repaired_table, resolve_repaired
from emserve.fitting.grid import grid_of
from emserve.fitting.groups.planning import count_groups, with_sequences_apart, with_units_nested
from emserve.fitting.init_checks import check_init
from emserve.fitting.joint.planning import joint_groups
from emserve.fitting.limit_checks import enforce_counts, enforce_memory, with_seconds
from emserve.fitting.plan import Plan
from emserve.fitting.refit import EarlierFit, Refit
from emserve.fitting.unused_rows import require_usable_rows, unused_rows_notices
from emserve.fitting.updates.planning import plan_update
from emserve.limits import Limits
from emserve.model.selection import Candidate, Grid
from emserve.prediction.constants import find_constants
from emserve.prediction.profile import build_profile
from emserve.schemas.requests import FitRequest, Options
from emserve.search.budget import MAX_SAMPLE_ROWS
from emserve.specs.base import Components, ModelSpec, bad_model
from emserve.specs.column_selection import ColumnSelector
from emserve.specs.layout import Layout
from emserve.tables.table import Table

MAX_SAMPLE_CELLS = 2**24  # planning runs in the API's process


def plan_fit(
    request: FitRequest,
    table: Table,
    limits: Limits,
    earlier: EarlierFit | None = None,
    part_hashes: Sequence[str] = (),
) -> Plan:
    """`earlier` is the fit that `options.init.fit_id` names. `part_hashes` are the table's, for later updates."""
    plan = _plan_of_request(request, table, limits, earlier, part_hashes)
    is_default = plan.options.tol == Options.model_fields["tol"].default
    has_default_tol = is_default and "tol" not in request.options.model_fields_set
    return plan.changed(part_hashes=list(part_hashes), has_default_tol=has_default_tol)


def _plan_of_request(
    request: FitRequest, table: Table, limits: Limits, earlier: EarlierFit | None, part_hashes: Sequence[str]
) -> Plan:
    if earlier is None:
        init = (request.options.init.parameters if request.options.init else None) or {}
        spec = request.model or parse_model({"family": OPEN_FAMILY})
        if not request.leaves_family_open:
            return _plan(spec, request.options, init, table, limits, None)
        return _default_plan(spec, request.options, init, table, limits)
    refit = Refit(request, earlier)
    with refit.naming_inherited():
        if weight := request.options.init and request.options.init.retain:
            enforce_counts(refit.options, limits)
            plan = plan_update(refit, earlier, weight, table, limits, part_hashes)
            _check_prior(plan.spec, plan.grid)
            return with_seconds(plan, table.n_rows, limits)
        return _plan(refit.spec, refit.options, refit.parameters, table, limits, refit, refit.chosen_supports)


def _default_plan(
    asked: ModelSpec, options: Options, init: dict[str, Any], table: Table, limits: Limits
) -> Plan:
    with np.errstate(all="ignore"):
        repaired = repaired_table(asked, table, limits.max_levels)
        spec, decisions = default_model(asked, _selector(repaired, limits, init, options))
    plan = _plan(spec, options, init, table, limits, None)
    return plan.changed(
        warnings=[*decisions, *plan.warnings],
        has_default_family=True,
        is_noise_open=not init and leaves_noise_open(plan.spec, plan.layout),
    )


def plan_model(
    spec: ModelSpec, options: Options, table: Table, limits: Limits, chosen_supports: Collection[str] = ()
) -> Plan:
    """For a model with its family, and no earlier fit. `chosen_supports` are as in `Layout`."""
    init = (options.init.parameters if options.init else None) or {}
    return _plan(spec, options, init, table, limits, None, chosen_supports)


def _selector(table: Table, limits: Limits, init: dict[str, Any], options: Options) -> ColumnSelector:
    selector = ColumnSelector(table, limits, init, options.fixed)
    if options.cluster_column is not None:
        selector.set_aside(options.cluster_column, "options.cluster_column")
    return selector


def _plan(
    spec: ModelSpec,
    options: Options,
    init: dict[str, Any],
    table: Table,
    limits: Limits,
    refit: Refit | None,
    chosen_supports: Collection[str] = (),
) -> Plan:
    requested_model = None if refit else spec.model_dump(mode="json", exclude_unset=True)
    enforce_counts(options, limits)
    options = _with_calibration_settled(options, spec)
    watched = _watched_columns(spec, table, options, refit)
    open_selector = partial(_selector, limits=limits, init=init, options=options)
    n_groups, group_notices = count_groups(spec, options, open_selector(table))

    def resolve(selector: ColumnSelector) -> tuple[ModelSpec, Layout]:
        selector.chosen_supports = chosen_supports
        if refit:
            return refit.resolve(selector)
        return with_sequences_apart(spec).with_declared_weight(selector).resolve(selector)

    with np.errstate(all="ignore"):
        open_codes = refit.open_codes if refit else ()
        spec, layout, selector = resolve_repaired(
            spec, table, limits.max_levels, open_selector, resolve, open_codes
        )
        layout = with_units_nested(spec, layout)
        table = selector.table
        used = {*layout.inputs(training=True), *layout.keys}
        source = open_source(table, layout, spec.unit, training=True, limits=limits)
        if spec.weight_type == "sampling":
            layout = replace(layout, weight_scale=1 / _mean_weight(source, spec.unit))
            source = open_source(table, layout, spec.unit, training=True, limits=limits)
        selector.notices += [*group_notices, *source.notices()]
        sample = source.sample(min(MAX_SAMPLE_ROWS, MAX_SAMPLE_CELLS // max(len(used), 1)), windows=1)
        layout = spec.resolve_from_sample(layout, sample, selector)
        grid = grid_of(spec, layout, sample, selector)
        grid = grid_within_constraints(spec, layout, grid, frozenset(options.fixed))
        if names := joint_groups(spec, options, source):  # raises now what the joint search would
            grid_within_constraints(spec, layout, grid, frozenset(options.fixed), names)
        _check_prior(spec, grid)
        check_analyses(spec, layout, options, grid, source)
        enforce_memory(spec, layout, grid, options, source, sample, limits)
        if refit:
            family = spec.for_candidate(Candidate(grid.sizes[0], grid.structures[0])).build(layout)
            init = refit.start_of(family, layout)
        if init or options.fixed:
            asks_for_starts = (options.n_starts or 1) > 1 and not (
                refit and "options.n_starts" in refit.inherited
            )
            check_init(spec, layout, grid, options, init, asks_for_starts)
        smallest = spec.for_candidate(Candidate(grid.sizes[0], grid.structures[-1])).build(layout)
        require_usable_rows(smallest, source)
        selector.notices += unused_rows_notices(smallest, source)
        dependence = None if spec.unit.is_grouped else row_dependence(source)
    constants = find_constants(table, layout, {*watched, *layout.names})
    plan = Plan(
        family=spec.family,
        model=spec.model_dump(mode="json"),
        requested_model=requested_model,
        options=options,
        columns=spec.shown_columns(layout),
        warnings=selector.notices,
        layout=layout,
        grid=grid,
        profile=build_profile(table, source, spec.weight_type == "frequency", constants, dependence),
        dependence=dependence,
        init=init,
        open_columns=forms_within_constraints(spec, selector.open_columns),
        n_groups=n_groups,
        group_starts=refit.group_starts() if refit and n_groups else None,
        group_choices=refit.group_choices if refit and n_groups else {},
        class_names=refit.class_names if refit else None,
        causes_for_prior=_certain_degeneracy(spec, layout, grid, options, table.n_rows),
    )
    return with_seconds(plan, table.n_rows, limits)


def _with_calibration_settled(options: Options, spec: ModelSpec) -> Options:
    if not (options.calibrate and spec.unit.predicts_units):
        return options
    if "calibrate" in options.model_fields_set:
        detail = (
            "This family scores items, whose rows have no density to calibrate. Leave out options.calibrate."
        )
        raise InvalidRequest("unsupported", detail, field="options.calibrate")
    return options.model_copy(update={"calibrate": False})


def _watched_columns(spec: ModelSpec, table: Table, options: Options, refit: Refit | None) -> set[str]:
    """Those that count as used if they are constant: what the default choice could take, or an earlier fit kept."""
    if isinstance(spec, Components) and spec.columns is None:
        return {name for name in table.names if name not in (options.cluster_column, spec.group_column)}
    return set(refit.constants) if refit else set()


def _mean_weight(source: Source, unit: Unit) -> float:
    """Over what the criteria count, leaving out what has no weight."""
    total, count = 0.0, 0
    for edges in pairwise(source.edges(2**16)):
        rows = source.rows(*edges)
        weights = rows.weights if unit.is_ordered else rows.weights[rows.first_rows]
        total, count = total + float(weights.sum()), count + int(np.count_nonzero(weights))
    return total / count


def _check_prior(spec: ModelSpec, grid: Grid) -> None:
    if spec.prior == "conjugate" and not spec.has_conjugate_prior(grid.structures):
        detail = "The prior 'conjugate' is for a gaussian_mixture with the covariance 'full'. Otherwise use 'weak'."
        raise bad_model("prior", detail)


def _certain_degeneracy(
    spec: ModelSpec, layout: Layout, grid: Grid, options: Options, n_rows: int
) -> tuple[Notice, ...]:
    """Where the data cannot give every component enough rows, a search without a prior would be wasted."""
    if spec.prior != "auto" or layout.weight_column or options.init or options.tol == 0:
        return ()
    k = grid.sizes[0]
    fixed = frozenset(options.fixed)
    needed = min(
        spec.for_candidate(Candidate(k, s)).build_constrained(layout, fixed).fewest_rows
        for s in grid.structures_of(k)
    )
    detail = (
        f"By maximum likelihood, the components need {needed:,} rows to have their own variances, and the data "
        f"has {n_rows:,}. Fewer components, or a shared or simpler structure, need fewer."
    )
    return (Notice("degenerate_component", detail),) if n_rows < needed else ()
