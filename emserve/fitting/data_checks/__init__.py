"""The check of the data before a fit, for data that is not what it seems and would give a wrong answer quietly.

A rule reads the columns' profiles and the table's sample, and yields warnings. It reads more of the table only to
name a row. To add one, write a function of `CheckedData`, and list it here.
"""

from collections.abc import Callable, Iterator

from emserve.errors import Notice
from emserve.fitting.data_checks import cells, roles, structure
from emserve.fitting.data_checks.data import CheckedData
from emserve.specs.base import ModelSpec
from emserve.specs.column_selection import ColumnSelector
from emserve.specs.layout import Layout

RULES: list[Callable[[CheckedData], Iterator[Notice]]] = [
    cells.missing_codes,
    cells.far_cells,
    cells.skewed_columns,
    structure.matrix_as_rows,
    structure.dummy_coding,
    structure.binary_items,
    roles.sampling_weights,
    roles.all_rows_labelled,
]


def check_data(spec: ModelSpec, layout: Layout, selector: ColumnSelector) -> list[Notice]:
    """For a resolved model."""
    data = CheckedData(spec, layout, selector)
    return [notice for rule in RULES for notice in rule(data)]
