"""An update's layout. Its statistics are in the earlier fit's centres and scales, so only the levels may grow."""

from dataclasses import replace

from emserve.em.data import Variable
from emserve.errors import InvalidRequest
from emserve.specs.base import ModelSpec
from emserve.specs.column_selection import ColumnSelector
from emserve.specs.distributions import Distributions, ordinal_variable
from emserve.specs.encoding import NO_LABEL
from emserve.specs.layout import Layout
from emserve.specs.times import in_zones_of
from emserve.tables.columns import quoted

FIELD = "options.init.retain"


def cannot_retain(reason: str) -> InvalidRequest:
    return InvalidRequest("cannot_retain", f"{reason} Refit without init.retain.", field=FIELD)


def grown_layout(spec: ModelSpec, layout: Layout, selector: ColumnSelector) -> Layout:
    """A batch may be too small, or too uniform, to plan a fit on. So nothing is chosen from it."""
    selector.apply_repairs(spec.as_is, spec.dummies or {}, spec.named_columns())
    selector.apply_kinds(spec.kinds)
    # A batch without the label column has unknown labels, and a later one may have it again.
    label_column = spec.named_label_column
    layout = in_zones_of(selector.table, layout)
    layout = replace(layout, label_column=label_column if selector.table.has(label_column or "") else None)
    for name in (*layout.inputs(training=True), *layout.keys):
        selector.column(name, "data", may_be_empty=True)
    if layout.weight_column and not selector.column(layout.weight_column, "data").minimum:
        selector.leave_out_weightless(layout.weight_column)
    if layout.label_column:
        labels = _grown(spec, layout, selector, Variable(layout.label_column, layout.classes or ()))
        _refuse_new_levels(labels, (*(layout.classes or ()), NO_LABEL))
    return replace(
        layout,
        variables=tuple(_grown(spec, layout, selector, each) for each in layout.variables),
        covariates=tuple(_grown(spec, layout, selector, each) for each in layout.covariates),
    )


def _grown(spec: ModelSpec, layout: Layout, selector: ColumnSelector, variable: Variable) -> Variable:
    name = variable.name
    column = selector.column(name, "data", may_be_empty=True)
    if variable.has_chosen_support:
        selector.check_cells(variable, column)
    if variable.levels is None or column.n_missing == selector.table.n_rows:
        return variable
    distributions = spec.distributions if isinstance(spec, Distributions) else None
    if isinstance(distributions, dict) and distributions.get(name) == "ordinal":
        levels = ordinal_variable(selector, column, list(variable.levels)).levels or ()
    elif variable.is_key:
        levels = tuple(dict.fromkeys([*variable.levels, *selector.levels(selector.key(name, name))]))
    else:
        levels = selector.levels(column, variable.levels)
    grown = replace(variable, levels=levels)
    is_response = name in layout.optional
    if is_response or not spec.takes_new_levels(name):
        _refuse_new_levels(grown, variable.levels)
    subject = f"The number of levels that {quoted(name)} has had"
    selector.limits.enforce("max_levels", len(levels), subject, "Refit without init.retain")
    return grown


def _refuse_new_levels(variable: Variable, known: tuple[str, ...]) -> None:
    for level in variable.levels or ():
        if level not in known:
            raise cannot_retain(
                f"Column {quoted(variable.name)} has the new level {quoted(level)}, which would make this another "
                "model than the one that saw the earlier rows."
            )
