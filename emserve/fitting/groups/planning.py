"""What a request with a `group_column` adds to a plan. The rest of the plan is the pooled model's."""

from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from emserve.blocks.partition import NO_GROUP, group_names, groups_of_rows
from emserve.errors import InvalidRequest, Notice
from emserve.schemas.requests import Options
from emserve.specs.base import ModelSpec
from emserve.specs.column_selection import ColumnSelector, bad_column
from emserve.specs.constraints import ConstraintSpec
from emserve.specs.layout import Layout
from emserve.specs.sequences import Sequences
from emserve.tables.columns import quoted

FIELD = "model.group_column"
FEW_GROUPS = 16  # so few can each have the whole search
LARGEST_GROUP = 5_000  # rows of one that runs in a batch
STARTS = 8  # of a group's candidate in a batch
POOLED_SIZES = 7  # that "auto" tries for a large fleet's pooled model
POOLED_TOL = 1e-3  # of a slow run: it ends once 90 more passes would raise a typical row's density by 0.1%
FEWEST_ROWS = 10  # of a group with a model of its own. With fewer, not even a p-value can be calibrated


def count_groups(spec: ModelSpec, options: Options, selector: ColumnSelector) -> tuple[int, list[Notice]]:
    """0 without a group column."""
    if (column := spec.group_column) is None:
        return 0, []
    if options.likelihood_ratio_test:
        detail = "The test of one component fewer is for one population. Leave it out, or fit a group alone."
        raise InvalidRequest("unsupported", detail, field="options.likelihood_ratio_test")
    table, limits = selector.table, selector.limits
    selector.column(column, FIELD)
    names = group_names(table, column, limits.max_groups)
    refuse_unstorable(names, column)
    hint = "Fit fewer groups at a time"
    limits.enforce("max_groups", len(names), "The number of groups found so far", hint)
    n_without = int(np.count_nonzero(groups_of_rows(table, column, names) == NO_GROUP))
    if len(names) == table.n_rows - n_without and spec.weight_column is None:
        raise bad_column(column, "has another value in every row, so no group could be fitted", FIELD)
    detail = (
        f"{n_without:,} of the rows have no value in {quoted(column)}. They are in the pooled model, but in no "
        "group, and so not in the result's figures."
    )
    return len(names), [Notice("rows_without_group", detail)] if n_without else []


def refuse_unstorable(names: pa.Array, column: str) -> None:
    """The databases keep no NUL in text, and a group under another name would never get its rows."""
    if len(found := names.filter(pc.match_substring(names, "\0"))):
        problem = f"has a NUL character in the group {quoted(found[0].as_py())}. Remove it from the names"
        raise bad_column(column, problem, FIELD)


def with_sequences_apart(spec: ModelSpec) -> ModelSpec:
    """Unless the request names its sequences, each group is one."""
    if isinstance(spec, Sequences) and spec.group_column is not None and spec.sequence_column is None:
        return spec.model_copy(update={"sequence_column": spec.group_column})
    return spec


def with_units_nested(spec: ModelSpec, layout: Layout) -> Layout:
    """Two groups may each have a sequence, a subject or an item of one name, and the pooled model keeps them apart."""
    if (column := spec.group_column) is None or (spec.unit.is_ordered and layout.unit_column == column):
        return layout
    if column in (*layout.inputs(training=True), layout.unit_column, *layout.time_columns):
        raise bad_column(column, "names the groups, so it can play no other part. Leave it out there", FIELD)
    return layout if layout.unit_column is None else replace(layout, nested_in=column, single_sequence=False)


def model_of_one_group(model: dict[str, Any], group: str | None = None) -> dict[str, Any]:
    """A grouped request's model, as it would be for one group's rows alone."""
    constraints = (ConstraintSpec.model_validate(each).within(group) for each in model.get("constraints", ()))
    changes: dict[str, Any] = {
        "group_column": None,
        "constraints": [each.model_dump() for each in constraints if each],
    }
    if model.get("sequence_column") == model["group_column"]:
        changes["sequence_column"] = None
    return model | changes
