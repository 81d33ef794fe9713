"""An update's plan: the earlier fit's model, with one run from its parameters."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import compress, pairwise
from typing import Any

import numpy as np

from emserve.blocks.dependence import row_dependence
from emserve.blocks.partition import group_names
from emserve.blocks.rows import open_source
from emserve.blocks.source import Source
from emserve.documents.model import ModelDocument, dump
from emserve.documents.profile import Constant
from emserve.fitting.data_checks.repairs import resolve_repaired
from emserve.fitting.groups.planning import FIELD as GROUP_COLUMN
from emserve.fitting.groups.planning import refuse_unstorable
from emserve.fitting.plan import Plan
from emserve.fitting.refit import EarlierFit, Refit
from emserve.fitting.unused_rows import BLOCK_ROWS, require_usable_rows, unused_rows_notices
from emserve.fitting.updates.constants import with_moved_constants
from emserve.fitting.updates.layout import grown_layout
from emserve.fitting.updates.memory import converted_memory, discounted_memory
from emserve.fitting.updates.profile import joined_profile
from emserve.fitting.updates.request import (
    options_of_update,
    refuse_seen_parts,
    require_memory,
    spec_of_update,
)
from emserve.fitting.updates.retained import Retained
from emserve.limits import Limits
from emserve.model.selection import Grid
from emserve.prediction.constants import find_constants
from emserve.prediction.profile import build_profile, cells_of, profiled_rows, variables_of
from emserve.prediction.units import as_fit_reads
from emserve.schemas.requests import Options
from emserve.specs.base import ModelSpec
from emserve.specs.column_selection import SCALES, ColumnSelector, bad_column
from emserve.specs.covariance import Covariances
from emserve.specs.layout import Layout
from emserve.tables.table import Table


def plan_update(
    refit: Refit, earlier: EarlierFit, weight: float, table: Table, limits: Limits, parts: Sequence[str]
) -> Plan:
    """`parts` are the content hashes of the table's parts."""
    document = replace(earlier.document, layout=replace(earlier.document.layout, open_codes=refit.open_codes))
    require_memory(document)
    spec = spec_of_update(refit, document)
    options, decisions = options_of_update(refit, document)
    refuse_seen_parts(document, parts)
    plan = plan_from(document, spec, options, weight, table, limits)
    plan = plan.changed(warnings=[*decisions, *plan.warnings])
    if spec.group_column is None:
        return plan
    ColumnSelector(table, limits, {}).column(spec.group_column, GROUP_COLUMN)
    names = group_names(table, spec.group_column, limits.max_groups)
    refuse_unstorable(names, spec.group_column)
    n_groups = len({*names.to_pylist(), *(group.name for group in earlier.groups)})
    limits.enforce("max_groups", n_groups, "The number of groups so far", "Refit without init.retain")
    assert plan.retained is not None
    return plan.changed(
        n_groups=n_groups,
        group_starts={},
        group_choices=document.group_choices,
        retained=replace(plan.retained, pooled=dump(document), groups=list(earlier.groups)),
    )


@np.errstate(all="ignore")
def plan_from(
    document: ModelDocument, spec: ModelSpec, options: Options, weight: float, table: Table, limits: Limits
) -> Plan:
    """For one model: a fit's, or a group's."""
    assert document.memory is not None
    spec, layout, selector = _resolved(document, spec, table, limits)
    table = selector.table
    fixed = frozenset(options.fixed)
    start = document.parameters
    if not fixed:
        layout, start = with_moved_constants(spec, layout, selector, start)
    source = open_source(table, layout, spec.unit, training=True, limits=limits)
    _refuse_bad_cells(source)
    family = spec.build_constrained(layout, fixed)
    require_usable_rows(family, source)
    dependence = None if spec.unit.is_grouped else row_dependence(source)
    constants = _still_constant(document.profile.constants, table, layout)
    own = build_profile(table, source, spec.weight_type == "frequency", constants, dependence)
    before = replace(document.profile, n=weight * document.profile.n)
    memory = converted_memory(document.memory, family, spec.build(replace(document.layout, fixed=fixed)))
    memory = discounted_memory(memory, weight)
    structures: tuple[Any, ...] = (spec.covariance if isinstance(spec, Covariances) else None,)
    return Plan(
        family=spec.family,
        model=spec.model_dump(mode="json"),
        options=options,
        columns=spec.shown_columns(layout),
        warnings=[*selector.notices, *source.notices(), *unused_rows_notices(family, source)],
        layout=layout,
        grid=Grid(tuple(spec.sizes(layout) or ()), structures, structures, False, False, costly=False),
        profile=joined_profile(before, document.layout, own, layout, profiled_rows(source)),
        dependence=dependence,
        init=start,
        class_names=document.class_names,
        retained=Retained(
            weight=weight,
            memory=memory,
            calibration=document.calibration,
            sequences=document.sequences,
            ratio=before.n / own.n,
        ),
    )


def _resolved(
    document: ModelDocument, spec: ModelSpec, table: Table, limits: Limits
) -> tuple[ModelSpec, Layout, ColumnSelector]:
    """The data is checked as for any fit, since a code taken for a number would stay in the memory."""
    earlier = document.layout
    as_fit_reads(table, earlier)  # which refuses another unit
    spec, layout, selector = resolve_repaired(
        spec,
        table,
        limits.max_levels,
        partial(ColumnSelector, limits=limits, init=document.parameters),
        lambda selector: (spec, grown_layout(spec, earlier, selector)),
        earlier.open_codes,
    )
    codes = {
        name: list(dict.fromkeys([*earlier.missing_codes.get(name, ()), *found]))
        for name, found in layout.missing_codes.items()
    }
    return spec, replace(layout, missing_codes=earlier.missing_codes | codes, units=earlier.units), selector


def _refuse_bad_cells(source: Source) -> None:
    """Encoding checks each cell's type and range."""
    for edges in pairwise(source.edges(BLOCK_ROWS).tolist()):
        is_huge = np.asarray((abs(cells_of(source.rows(*edges))) > SCALES[1]).any(axis=1))
        for variable in compress(variables_of(source.encoder.layout), is_huge):
            raise bad_column(variable.name, "has a value too large to square. Correct it", "data")


def _still_constant(earlier: dict[str, Constant], table: Table, layout: Layout) -> dict[str, Constant]:
    """Those that have no other value in the new rows."""
    has_cells = {column.name for column in table.columns if column.n_missing < table.n_rows}
    values = {name: each.value for name, each in find_constants(table, layout, earlier).items()}
    return {
        name: each
        for name, each in earlier.items()
        if name not in has_cells or values.get(name) == each.value
    }
