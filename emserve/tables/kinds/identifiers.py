"""Columns that say who or what a row is about. They measure nothing, so no model takes them by default."""

import re
from math import isclose, sqrt

import numpy as np

from emserve.tables.columns import Column
from emserve.tables.kinds.names import words_of
from emserve.tables.kinds.row_order import RowOrder
from emserve.tables.kinds.times import YEARS

FEWEST_UNITS = 5
FEWEST_UNNAMED_UNITS = 10
# Answers and categories have few levels, each in many rows, and small codes.
MOST_LEVELS = 12
ROWS_PER_LEVEL = 5
LARGEST_CODE = 99
FEWEST_UNIQUE_CELLS = 30  # before it is telling that no value repeats
LEAST_SERIAL_NUMBER = 100
LEAST_ACCOUNT_NUMBER = 100_000
TELEPHONE = r"^\+[1-9](?:[ ()-]{0,2}[0-9]){9,14}$|^\(?[0-9]{3}\)?[ -][0-9]{3}-[0-9]{4}$"

_IDENTIFIER = re.compile(
    r"(?i:(^|[\W_])(id|identifier|uuid|guid|zip|zipcode|postcode)$|^id[\W_])|[a-z](Id|ID)$"
)
_NUMBERED = r"(?i)({})[\W_]*(id|no|nr|num|number|code)?\.?"
_UNIT = re.compile(
    _NUMBERED.format(
        "subject|subj|participant|patient|respondent|person|individual|user|customer|client|employee|student|"
        "pupil|account|animal|pid|sid|uid|zip|postal"
    )
)
# These may also name a count or a measurement, such as a household's size or years of school.
_POSSIBLE_UNIT = re.compile(
    _NUMBERED.format(
        "household|family|child|school|class|firm|company|store|site|centre|center|clinic|hospital|country|"
        "plot|batch|unit|device|machine|sensor|player|case|cluster|session|rat|mouse|chick|tree"
    )
)
# The last word of the name of a telephone, account or document number.
_LONG_NUMBER = re.compile(
    r".*phone|t[eé]l[eé]?fon.*|tel|mobile?|m[oó]vil|cell|celular|handy|fax|msisdn|whatsapp|contact|телефон|"
    r".*(电话|電話|手机|号码|番号|账号)号?|acct|account|konto|iban|card|ssn|imei|ean|upc|isbn|barcode|sku|"
    r"no|nr|num|.*number|.*nummer|n[uú]m[eé]ro|#|code|ref|reference"
)


def is_identifier(column: Column, n_rows: int, order: RowOrder) -> bool:
    if column.type in ("number", "boolean", "datetime"):
        return False
    n_cells = n_rows - column.n_missing
    n_units = column.n_distinct or n_cells
    if _holds_answers(column, n_cells, order):
        return False
    if _IDENTIFIER.search(column.name) and n_units >= min(FEWEST_UNITS, n_cells):
        return True
    if n_units < FEWEST_UNITS:
        return False
    if column.type == "text":
        # "M01" names a subject, but "history" is one.
        is_numbered = all(any(map(str.isdigit, level)) for level in column.levels or ())
        is_named = _UNIT.fullmatch(column.name) or (_names_long_number(column.name) and n_units > n_cells / 2)
        if column.levels and all(re.match(TELEPHONE, level) for level in column.levels):
            return True
        is_prose = any(" " in level for level in column.levels or ())
        return bool(is_named and is_numbered) or (n_units == n_cells >= FEWEST_UNIQUE_CELLS and not is_prose)
    if _UNIT.fullmatch(column.name) or _counts_rows(column, n_rows):
        return True
    if _names_long_number(column.name) and (column.minimum or 0) >= LEAST_ACCOUNT_NUMBER:
        return True
    if _POSSIBLE_UNIT.fullmatch(column.name):
        return order.is_grouped
    return n_units >= FEWEST_UNNAMED_UNITS and _has_serial_range(column) and order.is_numbered


def names_keys(name: str) -> bool:
    """Whether the name says that the column's numbers only stand for something, as in store_id."""
    return bool(_IDENTIFIER.search(name))


def _holds_answers(column: Column, n_cells: int, order: RowOrder) -> bool:
    """Whether its cells are plainly a few answers or categories, whatever its name.

    A few units have their rows together, or take turns, or have equally many.
    """
    levels = column.levels
    if not levels or len(levels) > MOST_LEVELS or n_cells < ROWS_PER_LEVEL * len(levels):
        return False
    if column.type == "text":
        return not any(character.isdigit() for level in levels for character in level)
    codes = np.array(levels, dtype=float)
    is_balanced = np.allclose([column.mean or 0, column.std or 0], [codes.mean(), codes.std()], rtol=1e-6)
    return abs(codes).max() <= LARGEST_CODE and not (order.is_grouped or order.is_regular or is_balanced)


def _names_long_number(name: str) -> bool:
    return any(map(_LONG_NUMBER.fullmatch, words_of(name)[-1:]))


def _counts_rows(column: Column, n_rows: int) -> bool:
    """Whether it holds each of n consecutive whole numbers once, as serial numbers do."""
    if n_rows < FEWEST_UNIQUE_CELLS or (column.maximum or 0) - (column.minimum or 0) != n_rows - 1:
        return False
    return isclose(column.std or 0, sqrt((n_rows**2 - 1) / 12), rel_tol=1e-9)


def _has_serial_range(column: Column) -> bool:
    low = column.minimum or 0
    high = column.maximum or 0
    return low >= max(LEAST_SERIAL_NUMBER, high - low) and not (YEARS[0] <= low and high <= YEARS[1])
