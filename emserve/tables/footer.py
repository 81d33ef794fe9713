"""The rows under a header that are data: not the empty ones at the end, nor a last row of totals."""

import re
from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from emserve.errors import Notice
from emserve.tables.cells import one_array
from emserve.tables.columns import quoted
from emserve.tables.header import is_value, strip_row
from emserve.tables.inference import trimmed
from emserve.tables.source import row_group_rows

_TOTAL = re.compile(r"(?i)(?:grand )?totals?:?")


def data_rows(tables: Iterable[pa.Table], warnings: list[Notice]) -> Iterator[pa.Table]:
    """Other empty rows stay: in a series, dropping one would shift every later step."""
    held: pa.Table | None = None  # ends with a filled row
    n_empty = n_kept_empty = 0  # since the last filled row; before it
    for table in tables:
        filled = np.flatnonzero(_filled_rows(table))
        if not len(filled):
            n_empty += table.num_rows
            continue
        if held is not None:
            yield held
        yield from _empty_rows(table.schema, n_empty)
        held = table.slice(0, filled[-1] + 1)
        n_kept_empty += n_empty + held.num_rows - len(filled)
        n_empty = table.num_rows - 1 - filled[-1]
    if held is None:
        return
    body = _without_total(held, warnings)
    n_kept_empty -= max(held.num_rows - body.num_rows - 1, 0)
    if n_kept_empty:
        detail = (
            f"Empty rows among the data ({n_kept_empty}) are kept as missing values, and in a sequence "
            "each is a step. If they are only spacing, remove them before fitting a sequence."
        )
        warnings.append(Notice("empty_rows", detail))
    yield body


def _filled_rows(table: pa.Table) -> np.ndarray:
    filled = np.zeros(table.num_rows, bool)
    for column in table.columns:
        filled |= trimmed(one_array(column)).is_valid().to_numpy(zero_copy_only=False)
        if filled.all():
            break
    return filled


def _empty_rows(schema: pa.Schema, n_rows: int) -> Iterator[pa.Table]:
    size = row_group_rows(len(schema))
    for start in range(0, n_rows, size):
        yield pa.table([pa.nulls(min(size, n_rows - start), pa.string())] * len(schema), schema=schema)


def _without_total(table: pa.Table, warnings: list[Notice]) -> pa.Table:
    last = strip_row(column[-1].as_py() for column in table.columns)
    place, label = next((place, cell) for place, cell in enumerate(last) if cell)
    rest = table.slice(0, table.num_rows - 1)
    if (
        _TOTAL.fullmatch(label)
        and any(map(is_value, last))
        and pc.index(rest.column(place), label).as_py() < 0
    ):
        detail = f"The last row, {quoted(label)}, is left out as a row of totals. To keep it, relabel it."
        warnings.append(Notice("total_row", detail))
        filled = np.flatnonzero(_filled_rows(rest))
        table = rest.slice(0, filled[-1] + 1 if len(filled) else 0)
    return table
