"""Rows of JSON values to columns."""

import math
from collections.abc import Sequence
from itertools import chain
from typing import Any

import pyarrow as pa

from emserve.errors import InvalidRequest
from emserve.limits import Limits
from emserve.tables.columns import quoted, refuse_repeated_names
from emserve.tables.source import MIXED, enforce_columns, no_rows, position_names
from emserve.tables.table import MemoryTable

DEFAULT_LIMITS = Limits()

_NULL = type(None)
_ARROW_TYPES = {
    frozenset(): pa.null(),
    frozenset({float}): pa.float64(),
    frozenset({float, int}): pa.float64(),
    frozenset({int}): pa.int64(),
    frozenset({bool}): pa.bool_(),
    frozenset({str}): pa.string(),
}


def inline_table(
    columns: list[str] | None,
    rows: list[Any],
    *,
    default_names: list[str] | None = None,
    limits: Limits = DEFAULT_LIMITS,
) -> MemoryTable:
    """Rows as lists (named by `columns`, else by `default_names`, else x0, x1, …) or as objects."""
    if not rows:
        raise no_rows()
    names = row_names(rows, default_names) if columns is None else columns
    enforce_columns(len(names), limits)
    labels = [name or f"Unnamed: {place}" for place, name in enumerate(names)]  # as pandas calls them
    refuse_repeated_names(labels)
    if isinstance(rows[0], dict):
        if columns is not None:
            raise InvalidRequest(
                "bad_row", "Rows that are objects name their own columns. Leave out `columns`."
            )
        # A few bytes of JSON a row can name a new column each.
        limits.enforce("max_json_bytes", len(rows) * len(names), "The number of cells", "Upload a file")
    cells = rows_to_table(names, rows, finite_only=True)
    return MemoryTable(cells.rename_columns(labels) if "" in names else cells, limits=limits)


def row_names(rows: list[Any], default_names: list[str] | None = None) -> list[str]:
    if isinstance(rows[0], dict):
        return list(dict.fromkeys(chain.from_iterable(row for row in rows if isinstance(row, dict))))
    return default_names or position_names(len(rows[0]) if isinstance(rows[0], list | tuple) else 1)


def rows_to_table(
    names: list[str], rows: list[Any], first_row: int = 0, *, finite_only: bool = False
) -> pa.Table:
    _check_shape(names, rows, first_row)
    if not names:
        raise InvalidRequest("no_columns", "The data has no columns. Give each row at least one value.")
    if isinstance(rows[0], dict):
        by_column: Any = ([row.get(name) for row in rows] for name in names)
    else:
        by_column = zip(*rows, strict=True)
    fields, arrays = [], []
    for name, values in zip(names, by_column, strict=True):
        kinds = frozenset(map(type, values)) - {_NULL}
        if finite_only and float in kinds:
            _refuse_infinite(name, values, first_row)
        try:
            array = _uniform_array(values, kinds)
            is_mixed = array is None
            if array is None:
                array = pa.array(_spelled(name, values, first_row), pa.string())
            arrays.append(array)
            fields.append(pa.field(name, array.type, metadata=MIXED if is_mixed else None))
        except UnicodeError:
            raise InvalidRequest(
                "bad_cell", f"Column {quoted(name)} has half of a Unicode surrogate pair. Send valid text."
            ) from None
    return pa.Table.from_arrays(arrays, schema=pa.schema(fields))


def _check_shape(names: list[str], rows: list[Any], first_row: int) -> None:
    form = dict if isinstance(rows[0], dict) else list | tuple
    for number, row in enumerate(rows, first_row + 1):
        if not isinstance(row, form):
            raise InvalidRequest(
                "bad_row",
                f"Row {number} is not {'an object' if form is dict else 'a list'}. "
                "Send every row as a list of values, or every row as an object.",
            )
        if form is not dict and len(row) != len(names):
            shown = ", ".join(map(quoted, names[:8])) + (", …" if len(names) > 8 else "")
            raise InvalidRequest(
                "ragged_row",
                f"Row {number} has {len(row)} values for {len(names)} columns ({shown}). "
                "Give one value for each column, with null for a missing one.",
            )


def _uniform_array(values: Sequence[Any], kinds: frozenset[type]) -> pa.Array | None:
    if kinds not in _ARROW_TYPES:
        return None
    try:
        return pa.array(values, _ARROW_TYPES[kinds])
    except (OverflowError, pa.ArrowInvalid):  # an integer that would lose digits
        return None


def _refuse_infinite(name: str, values: Sequence[Any], first_row: int) -> None:
    for number, value in enumerate(values, first_row + 1):
        if type(value) is float and not math.isfinite(value):
            raise InvalidRequest(
                "bad_cell",
                f"Column {quoted(name)} has {'NaN' if math.isnan(value) else 'infinity'} in row {number}. "
                "Send a finite number, or null for a missing value.",
            )


def _spelled(name: str, values: Sequence[Any], first_row: int) -> list[str | None]:
    cells: list[str | None] = []
    for number, value in enumerate(values, first_row + 1):
        if not isinstance(value, str | int | float | None):
            raise InvalidRequest(
                "nested_value",
                f"Column {quoted(name)} has a list or an object in row {number}. "
                "A cell is a number, text, true, false or null: give nested values columns of their own.",
            )
        if value is None or (isinstance(value, float) and math.isnan(value)):
            cells.append(None)
        else:
            cells.append(value if isinstance(value, str) else str(value).lower())
    return cells
