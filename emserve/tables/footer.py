"""Where a table's body ends. Below it may be empty rows, a row of totals, and notes, which disagree with it."""

import re
from collections.abc import Callable, Iterable, Iterator
from itertools import dropwhile

import numpy as np
import pyarrow as pa

from emserve.errors import Notice
from emserve.row_groups import row_group_rows
from emserve.tables.body import Body, Row, cell_type, is_value, strip_row
from emserve.tables.cells import one_array
from emserve.tables.columns import quoted
from emserve.tables.inference import trimmed
from emserve.tables.numbers import parse_numbers

Reader = Callable[[], Iterable[pa.Table]]  # gives the same rows again

MAX_FOOTER_ROWS = 50

_TOTAL = re.compile(r"(?i)(?:grand )?totals?:?")  # so labelled, a row of rates or means need not add up
# A footnote's mark before text, a ruled line, a label with a colon, four words, or a sentence without spaces.
_PROSE = re.compile(
    r"(?:[#*†‡※©¹²³(\[]|//|\d[.)])(?: |.*[^\W\d]{2})|[-_=]{5}|```|[^:]*\w(?::\s|:$|：)|(?:\S+\s+){3}\S|.*。"
)


def data_rows(tables: Iterable[pa.Table], read: Reader, warnings: list[Notice]) -> Iterator[pa.Table]:
    """Other empty rows stay: in a series, dropping one would shift every later step."""
    held: pa.Table | None = None  # ends with a filled row
    n_empty = n_kept_empty = 0  # since the last filled row; before it
    n_rows = 0
    for table in tables:
        n_rows += table.num_rows
        filled = np.flatnonzero(_filled_rows(table))
        if not len(filled):
            n_empty += table.num_rows
            continue
        empty = _empty_rows(table.schema, n_empty)
        rows = table.slice(0, filled[-1] + 1)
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
    footer = _footer(tail, n_rows - n_empty - len(tail), read, warnings)
    if n_kept_empty := n_kept_empty - footer.count([]):
        kept = f"Empty rows among the data ({n_kept_empty}) are kept as missing values"
        hint = "If they are only spacing, remove them before fitting a sequence."
        warnings.append(Notice("empty_rows", f"{kept}, and in a sequence each is a step. {hint}"))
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


def _footer(tail: pa.Table, n_earlier: int, read: Reader, warnings: list[Notice]) -> list[Row]:
    """The end of these last rows that is not data, with the gap above it. `n_earlier` rows precede them."""
    rows = list(map(strip_row, zip(*(cells.to_pylist() for cells in tail.columns), strict=True)))
    body = Body([row for row in rows if any(map(is_value, row))] or rows)
    filled = [number for number, row in enumerate(rows) if row][-MAX_FOOTER_ROWS - 1 :]
    last = next((n for n in reversed(filled[1:]) if _is_data(rows[n], not rows[n - 1], body)), filled[0])
    totals: list[int] = []
    for number in reversed([n for n in filled[1:] if n <= last]):
        if not _is_total(rows[: number + 1], tail[: number + 1], n_earlier, read):
            break
        totals.insert(0, number)
    body = Body(rows[: last + 1])
    starts = totals or [n for n in filled if n > last and _starts_notes(rows[: n + 1], body)]
    start = filled[filled.index(starts[0]) - 1] + 1 if starts else len(rows)
    notes = [number for number in filled if number >= start and number not in totals]
    for noun, numbers in (("totals", totals), ("notes", notes)):
        if numbers:
            text = quoted(" ".join(rows[numbers[0]]).strip())
            detail = f"Left out under the table as {noun}: {len(numbers)} of the rows, from {text} on."
            warnings.append(
                Notice("rows_skipped", f"{detail} If that is data, move it above the table's last row.")
            )
    return rows[start:]


def _is_data(row: Row, follows_gap: bool, body: Body) -> bool:
    """A note that is out of place may hold one number, such as a year."""
    is_note = (follows_gap or body.strays(row[:1])) and _PROSE.match(row[0])
    return body.n_agreeing(row) > (1 if is_note else 0) if body.types else body.is_wide(row)


def _starts_notes(rows: list[Row], body: Body) -> bool:
    """Whether the last row starts at the left, and follows the only gap or is unlike its columns."""
    *above, row = rows
    place, label = next((place, cell) for place, cell in enumerate(row) if cell)
    is_prose = _PROSE.match(label) and not any(map(_PROSE.match, body.column(place)))
    follows_gap = not above[-1] and all(dropwhile(lambda other: not other, reversed(above)))
    stands_alone = body.n_used > 1 and (follows_gap or (len(row) == place + 1 and body.disagrees(row, 1)))
    is_text = cell_type(label) == "word" and sum(map(str.isalpha, label)) > 1
    is_unlike = is_prose or body.disagrees(row) or (stands_alone and is_text)
    return bool(is_unlike) and not any(body.columns[:place])


def _is_total(rows: list[Row], tail: pa.Table, n_earlier: int, read: Reader) -> bool:
    """Whether the last row equals its columns' sums: all of them or, beside a label, over a quarter."""
    row = rows[-1]
    body = Body(rows[:-1])
    places = [place for place in body.types if place < len(row) and cell_type(row[place]) == "number"]
    labels = [cell for cell in body.new_cells(row) if cell_type(cell) == "word"]
    if not places or (next(filter(None, row)) in filter(_TOTAL.fullmatch, labels)):
        return bool(places)
    lacks_key = body.has_key and not row[0]
    n_needed = len(places) // 4 + 1 if labels or lacks_key else body.n_agreeing(row) - row.count("0")
    # Two numbers add up to a third by chance, so the row must then stand apart in another way.
    least_terms = 2 if lacks_key or not rows[-2] or body.strays(row) else 3

    def numbers(table: pa.Table, mark: str) -> np.ndarray:  # (columns, rows), 0 where there is none
        text = trimmed(pa.concat_arrays([one_array(table.column(place)) for place in places]))
        return np.asarray(parse_numbers(text, mark, units=None).fill_null(0), float).reshape(len(places), -1)

    for mark in ".,":
        near = numbers(tail, mark)
        totals = near[:, -1]
        # The file is read again only for a row that stands out from those near it.
        if n_earlier and 2 * np.sum(abs(totals) > 2 * abs(near[:, :-1]).max(axis=1)) < n_needed:
            continue
        sums, n_terms = np.zeros((2, len(places)))
        n_left = n_earlier + len(tail) - 1
        for table in read() if n_earlier else [tail]:
            terms = numbers(table[: max(n_left, 0)], mark)
            n_left -= len(table)
            sums += terms.sum(axis=1)
            n_terms += np.count_nonzero(terms, axis=1)
        decimals = np.array([len(re.sub(r"\D", "", row[place].partition(mark)[2])) for place in places])
        rounding = np.clip(0.1**decimals * np.sqrt(n_terms), 1e-9 * abs(totals), 0.01 * abs(totals))
        is_sum = (abs(totals - sums) <= rounding) & (n_terms >= least_terms)
        # Terms of both signs may meet one short number by chance.
        is_weak = (near.min(axis=1) < 0) & (abs(totals) < 1000 * 0.1**decimals) & (least_terms > 2)
        if is_sum.sum() >= max(n_needed, 2 if (is_sum & is_weak).any() else 1):
            return True
    return False
