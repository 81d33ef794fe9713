"""Columns that say who or what a row is about. They measure nothing, so no model takes them by default."""

import re

import numpy as np

from emserve.tables.cells import as_numbers
from emserve.tables.columns import Column
from emserve.tables.table import Table

FEWEST_UNITS = 5
FEWEST_UNNAMED_UNITS = 10
LEAST_SERIAL_NUMBER = 100
YEARS = (1800, 2100)
LEADING_ROWS = 2_000

_IDENTIFIER = re.compile(r"(?i:(^|[\W_])(id|uuid|guid|zip|zipcode|postcode)$|^id[\W_])|[a-z](Id|ID)$")
_NUMBERED = r"(?i)({})[\W_]*(id|no|nr|num|number|code)?\.?"
_UNIT = re.compile(
    _NUMBERED.format(
        "subject|subj|participant|patient|respondent|person|individual|user|customer|client|employee|student|"
        "pupil|account|animal|pid|sid|uid"
    )
)
# These may also name a count or a measurement, such as a household's size or years of school.
_POSSIBLE_UNIT = re.compile(
    _NUMBERED.format(
        "household|family|child|school|class|firm|company|store|site|centre|center|clinic|hospital|country|"
        "plot|batch|unit|device|machine|sensor|player|case|cluster|session|rat|mouse|chick|tree"
    )
)


def is_identifier(column: Column, table: Table) -> bool:
    if column.type != "number" and _IDENTIFIER.search(column.name):
        return True
    n_units = column.n_distinct or table.n_rows
    if n_units < FEWEST_UNITS:
        return False
    if column.type == "text":  # "M01" names a subject, but "history" is one
        is_numbered = (any(map(str.isdigit, level)) for level in column.levels or ())
        return bool(_UNIT.fullmatch(column.name)) and all(is_numbered)
    if column.type != "integer":
        return False
    if _UNIT.fullmatch(column.name):
        return True
    is_named = bool(_POSSIBLE_UNIT.fullmatch(column.name))
    if not is_named and not (n_units >= FEWEST_UNNAMED_UNITS and _has_serial_range(column)):
        return False
    cells = as_numbers(table.read([column.name], 0, LEADING_ROWS)[0], column.name)
    starts = np.flatnonzero(np.diff(cells, prepend=np.nan) != 0)
    values, lengths = cells[starts], np.diff(starts, append=len(cells))
    if len(starts) < FEWEST_UNITS or len(np.unique(values)) < len(values) or np.median(lengths) < 2:
        return False  # not each value's rows together
    # A table sorted by a measurement has runs too, but of uneven lengths, or in steps other than 1.
    return is_named or bool(
        np.mean(lengths == np.median(lengths)) >= 0.8 and np.diff(np.sort(values)).min() == 1
    )


def _has_serial_range(column: Column) -> bool:
    low, high = column.minimum or 0, column.maximum or 0
    return low >= max(LEAST_SERIAL_NUMBER, high - low) and not (YEARS[0] <= low and high <= YEARS[1])
