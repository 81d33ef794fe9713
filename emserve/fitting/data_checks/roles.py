"""Weights and labels that do not mean what the request takes them to."""

from collections.abc import Iterator
from math import prod

import numpy as np

from emserve.errors import Notice
from emserve.fitting.data_checks.data import CheckedData, listed, written
from emserve.specs.encoding import NO_LABEL
from emserve.specs.layout import Layout
from emserve.tables.columns import quoted
from emserve.tables.table import Table

HARMLESS_MEAN = 1.5  # with a mean this near to 1, both kinds of weight give much the same fit
# Whole numbers are taken for counts, unless there are many of them and hardly any is small.
FEWEST_ROWS = 30
LEAST_WEIGHT = 5
MOST_SMALL_SHARE = 0.02
LEAST_MEAN = 20


def sampling_weights(data: CheckedData) -> Iterator[Notice]:
    name = data.layout.weight_column
    if name is None or "weight_type" in data.spec.model_fields_set:
        return
    column = data.columns[name]
    weights = data.numbers(column)
    if not len(weights) or 1 / HARMLESS_MEAN < (mean := weights.mean()) < HARMLESS_MEAN:
        return
    if len(fractions := weights[weights != np.round(weights)]):
        example, sign = fractions[0], "which is not a count"
    elif (
        len(weights) >= FEWEST_ROWS
        and np.mean(weights < LEAST_WEIGHT) <= MOST_SMALL_SHARE
        and mean >= LEAST_MEAN
        and not _is_cross_table(data)
    ):
        example, sign = weights.max(), "and hardly any small ones, as there would be among counts"
    else:
        return
    n_rows = data.table.n_rows
    detail = (
        f"Column {quoted(name)} looks like sampling weights: it has {written(example)} in row "
        f"{data.first_row(column, example)}, {sign}. As frequencies, they make {n_rows:,} rows count as "
        f"{(column.mean or 0) * n_rows:,.0f}, which misleads the choice of a model and its standard errors. "
        "Set model.weight_type to 'sampling', or to 'frequency' if they do count rows."
    )
    yield Notice("suspected_sampling_weights", detail)


def _is_cross_table(data: CheckedData) -> bool:
    """Whether the rows list most combinations of the columns' values, about once each."""
    n_rows = data.sample.num_rows
    n_combinations = prod(column.n_distinct or n_rows for column in data.modelled)
    if n_combinations > 2 * data.table.n_rows:
        return False
    names = data.layout.names
    return bool(
        2 * data.sample.select(names).group_by(names, use_threads=False).aggregate([]).num_rows >= n_rows
    )


def all_rows_labelled(data: CheckedData) -> Iterator[Notice]:
    name, classes, sizes = data.layout.label_column, data.layout.classes, data.spec.sizes(data.layout)
    if name and classes and sizes and sizes[-1] > len(classes) and is_fully_labelled(data.layout, data.table):
        outcome = "The others in options.init mean nothing" if data.init else "The fit has no others"
        detail = (
            f"Every row has a label in column {quoted(name)} ({listed(classes)}), so only {len(classes)} "
            f"components can have rows, not {sizes[-1]}. {outcome}. Set n_components to {len(classes)}, or "
            "leave the label empty in rows that may belong to another class."
        )
        yield Notice("all_rows_labelled", detail)


def is_fully_labelled(layout: Layout, table: Table) -> bool:
    return any(
        column.name == layout.label_column and not column.n_missing and NO_LABEL not in (column.levels or ())
        for column in table.columns
    )
