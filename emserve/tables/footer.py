"""Where a grid's data ends. Empty rows at the end are left out, and so is a footer. It begins with one of:

1. A row labelled Total.
2. A note: text at the left of a row without values, which follows the only gap or reads unlike its column.

No data may follow that row.
"""

import re
from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa

from emserve.errors import Notice
from emserve.tables.cells import one_array
from emserve.tables.columns import quoted
from emserve.tables.header import Head, Row, is_value, is_word, strip_row
from emserve.tables.inference import trimmed
from emserve.tables.source import row_group_rows

MAX_FOOTER_ROWS = 50

_TOTAL = re.compile(r"(?i)(?:grand )?totals?:?")
# A footnote's mark before text (which #DIV/0! is not), a ruled line, a label such as "Source:", or four words.
_NOTE = re.compile(
    r"(?:[#*†‡©¹²³(\[]|//|\d[.)])(?: |.*[a-z]{2})|[-_=]{5}|```|[^:]*\w:(?:\s|$)|(?:\S+\s+){3}\S"
)


def data_rows(tables: Iterable[pa.Table], warnings: list[Notice]) -> Iterator[pa.Table]:
    """Other empty rows stay: in a series, dropping one would shift every later step."""
    held: pa.Table | None = None  # ends with a filled row
    n_empty = n_kept_empty = 0  # since the last filled row; before it
    for table in tables:
        filled = np.flatnonzero(_filled_rows(table))
        if not len(filled):
            n_empty += table.num_rows
            continue
        empty, rows = _empty_rows(table.schema, n_empty), table.slice(0, filled[-1] + 1)
        if held is not None and n_empty + rows.num_rows < 2 * MAX_FOOTER_ROWS:  # a footer may span both
            held = pa.concat_tables([held, *empty, rows])
        else:
            yield from [] if held is None else [held]
            yield from empty
            held = rows
        n_kept_empty += n_empty + rows.num_rows - len(filled)
        n_empty = table.num_rows - rows.num_rows
    if held is None:
        return
    tail = held.slice(max(held.num_rows - 2 * MAX_FOOTER_ROWS, 0))
    footer = _footer(list(map(strip_row, zip(*(cells.to_pylist() for cells in tail.columns), strict=True))))
    warnings += _left_out(footer)
    if n_kept_empty := n_kept_empty - footer.count([]):
        detail = (
            f"Empty rows among the data ({n_kept_empty}) are kept as missing values, and in a sequence "
            "each is a step. If they are only spacing, remove them before fitting a sequence."
        )
        warnings.append(Notice("empty_rows", detail))
    yield held.slice(0, held.num_rows - len(footer))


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


def _label(row: Row) -> tuple[int, str]:
    """The first filled cell and its place."""
    return next(((place, cell) for place, cell in enumerate(row) if cell), (0, ""))


def _is_total(row: Row) -> bool:
    return bool(_TOTAL.fullmatch(_label(row)[1])) and any(map(is_value, row))


def _footer(rows: list[Row]) -> list[Row]:
    """The end of these last rows that is not data, with the gap above it."""
    start, table = len(rows), Head([row for row in rows if any(map(is_value, row))] or rows, 0)
    for number in range(len(rows) - 1, max(len(rows) - 1 - MAX_FOOTER_ROWS, 0), -1):
        if not (row := rows[number]):
            continue
        above = rows[:number]
        while above and not above[-1]:
            above.pop()
        if not above:
            break
        place, label = _label(row)
        column = [other[place] for other in above if place < len(other)]
        if _is_total(row) and label not in column:
            start = len(above)
            continue
        if table.could_hold(row):
            break
        follows_gap = len(above) < number and all(above) and table.n_used > 1 and is_word(label)
        is_unlike = bool(_NOTE.match(label)) and not any(map(_NOTE.match, column))
        if place <= min(_label(other)[0] for other in above if other) and (follows_gap or is_unlike):
            start = len(above)
    return rows[start:]


def _left_out(footer: list[Row]) -> Iterator[Notice]:
    if totals := list(filter(_is_total, footer)):
        label = quoted(_label(totals[0])[1])
        yield Notice(
            "total_row", f"The last row, {label}, is left out as a row of totals. To keep it, relabel it."
        )
    if notes := [row for row in footer if row and not _is_total(row)]:
        yield Notice(
            "notes_skipped",
            f"The text under the table, from {quoted(' '.join(notes[0]).strip())} on, is left out as notes. "
            "If it is data, move it above the table's last row.",
        )
