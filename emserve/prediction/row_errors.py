"""`on_error=null`: a view of a table without the cells that would fail it, and what was wrong with each row.

Faults are found again for each piece of the result, so memory does not grow with their number.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import isfinite
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from emserve.blocks.faults import RowFaults
from emserve.blocks.scratch import scratch_array
from emserve.errors import Notice
from emserve.numerics.arrays import Array
from emserve.row_groups import row_group_rows
from emserve.specs.encoding import Encoder
from emserve.specs.layout import Layout
from emserve.specs.support import outside_domain
from emserve.tables.cells import as_levels, is_numeric, is_time, one_array, to_string, without_codes
from emserve.tables.columns import Column, quoted
from emserve.tables.dates import parse_dates, parse_times_of_day
from emserve.tables.levels import labels_to_codes
from emserve.tables.numbers import PLAIN_NUMBER, keep_where, matches
from emserve.tables.table import Table

LARGEST_SCORE = 1e140  # in standard deviations: the square of a larger value may overflow


@dataclass(frozen=True)
class Fault:
    rows: Array  # [n] whether each has it
    code: str
    problem: str  # it ends the sentence "Column 'x' has 'abc' in row 3, which …"


class CheckedTable(Table):
    """A faulty cell reads as missing. A row that has no place in a sequence is left out."""

    def __init__(
        self, table: Table, layout: Layout, kept: Sequence[str], unreadable: Mapping[int, Notice]
    ) -> None:
        """`unreadable` are rows whose faults were taken out before the table was made."""
        self._table = table
        self._layout = layout
        self._unreadable = unreadable
        self._variables = {v.name: v for v in (*layout.covariates, *layout.variables) if table.has(v.name)}
        self._keys = [name for name in layout.keys if table.has(name)]
        self._stored = table.converted([*self._variables, *self._keys, *kept])
        self._places = self._rows_with_keys()
        self.unit_faults = RowFaults(collect=True)  # which show only once the rows are gathered
        self.names, self.n_rows = table.names, table.n_rows if self._places is None else len(self._places)

    def _rows_with_keys(self) -> Array | None:
        """None if all have them, or none: the usual refusal then says why."""
        if not self._keys:
            return None
        places = scratch_array((self._table.n_rows,), None, int)
        count = 0
        first = 0
        for batch in self._table.batches(self._keys):
            faults = [fault.rows for name in self._keys for fault in self._faults(name, batch[name], first)]
            good = first + np.flatnonzero(~np.any(faults, axis=0))
            places[count : count + len(good)] = good
            count = count + len(good)
            first = first + batch.num_rows
        return places[:count] if 0 < count < first else None

    @property
    def columns(self) -> list[Column]:
        return self._table.columns

    def has(self, name: str) -> bool:
        return self._table.has(name)

    def places(self, names: Sequence[str]) -> list[int]:
        return self._table.places(names)

    def converted(self, names: Sequence[str]) -> dict[str, Column]:
        return self._table.converted(names)

    def refuse_strays(self, names: Sequence[str], codes: Mapping[str, Sequence[str]] | None = None) -> None:
        """They are among the faults."""

    def sample(self, names: Sequence[str]) -> pa.Table:
        return self._table.sample(names)

    def read(self, names: Sequence[str], start: int = 0, stop: int | None = None) -> pa.Table:
        span = slice(*slice(start, stop).indices(self.n_rows)[:2])
        given, rows = self.given_rows(span)
        cells = self._table.read(names, given.start, given.stop)
        for place, name in enumerate(names):
            faults = self._faults(name, cells[name], given.start) if name in self._variables else ()
            if np.any(bad := np.any([fault.rows for fault in faults], axis=0)):
                cells = cells.set_column(place, name, keep_where(pa.array(~bad), one_array(cells[name])))
        return cells if self._places is None else cells.take(rows)

    def given_places(self, rows: Array) -> Array:
        return rows if self._places is None else self._places[rows]

    def given_rows(self, span: slice) -> tuple[slice, Array]:
        """The given table's rows that a span of this one stands for, and where its own rows are among those."""
        if self._places is None:
            return span, np.arange(span.stop - span.start)
        start = int(self._places[span.start]) if span.start else 0
        stop = int(self._places[span.stop]) if span.stop < self.n_rows else self._table.n_rows
        return slice(start, stop), self._places[span] - start

    def errors(self, given: slice) -> dict[int, Notice]:
        """The first fault of each of the given table's rows in this span, by the row's place in the span."""
        numbers = self._unreadable_rows
        numbers = numbers[slice(*np.searchsorted(numbers, [given.start, given.stop]))].tolist()
        found = {row - given.start: self._unreadable[row] for row in numbers}
        names = list(dict.fromkeys([*self._keys, *self._variables, *self._stored]))
        cells = self._table.read(names, given.start, given.stop)
        is_new = np.ones(cells.num_rows, dtype=bool)
        is_new[list(found)] = False
        for name, column in zip(names, cells.columns, strict=True):
            for fault in self._faults(name, column, given.start):
                rows = np.flatnonzero(fault.rows & is_new)
                is_new[rows] = False
                for row, cell in zip(rows.tolist(), column.take(rows).to_pylist(), strict=True):
                    shown = "no usable value" if cell is None else quoted(str(cell))
                    where = f"Column {quoted(name)} has {shown} in row {given.start + row + 1}"
                    found[row] = Notice(fault.code, f"{where}, {fault.problem}.")
        return self.unit_faults.within(given) | found

    def all_errors(self) -> Iterator[tuple[slice, Array, dict[int, Notice]]]:
        """Piece by piece: a span of the given table, each of its rows' place in this one or −1, and `errors`."""
        size = row_group_rows(len(self.names))
        for start in range(0, self.n_rows, size):
            given, rows = self.given_rows(slice(start, min(start + size, self.n_rows)))
            places = np.full(given.stop - given.start, -1)
            places[rows] = start + np.arange(len(rows))
            yield given, places, self.errors(given)

    @cached_property
    def _unreadable_rows(self) -> Array:
        return np.array(sorted(self._unreadable), dtype=int)

    def _faults(self, name: str, column: pa.ChunkedArray, first_row: int) -> Iterator[Fault]:
        codes = self._layout.missing_codes.get(name, ())
        if name in self._stored:
            yield from _strays(self._stored[name], column, first_row, codes)
        cells = without_codes(one_array(column), codes)
        if name == self._layout.unit_column:
            yield Fault(_mask(as_levels(cells).is_null()), "missing_key", "which must name the row's group")
        elif name in self._keys:
            yield Fault(_mask(cells.is_null(nan_is_null=True)), "missing_time", "which must order the rows")
            yield Fault(_not_times(cells), "bad_cell", "which is not a date or a number")
        elif (variable := self._variables.get(name)) and variable.date_format:
            is_given = ~_mask(cells.is_null(nan_is_null=True))
            yield Fault(_not_times(cells) & is_given, "bad_cell", "which is not a date")
        elif variable and variable.levels is None:
            cells = labels_to_codes(cells, dict(variable.labels))
            if name in self._stored and self._stored[name].declared.holds_labels:
                cells = labels_to_codes(cells, self._stored[name].declared.value_labels)
            values = readable_numbers(cells)
            bad = _mask(cells.is_valid()) & np.isnan(values) & ~pa.types.is_floating(cells.type)
            yield Fault(bad | np.isinf(values), "bad_cell", "which is not a finite number")
            for outside, expected in () if variable.has_chosen_support else outside_domain(variable, values):
                yield Fault(outside, "value_out_of_range", f"where the model needs {expected}")
            if variable.domain == "positive" and name in self._layout.events and (values == 0).any():
                at_zero = (values == 0) & self._are_events(name, first_row, len(values))
                yield Fault(at_zero, "value_out_of_range", "where an event needs a number above 0")
            if not variable.transform:
                too_large = abs(values - variable.centre) > LARGEST_SCORE * min(variable.scale, 1)
                yield Fault(too_large, "value_out_of_range", "which is so large that its square may overflow")

    def _are_events(self, duration: str, first_row: int, n_rows: int) -> Array:
        place, marker = self._layout.events[duration]
        event = self._layout.covariates[place]
        if not self._table.has(event.name):
            return np.zeros(n_rows, dtype=bool)
        cells = self._table.read([event.name], first_row, first_row + n_rows)
        if event.levels is None:
            return np.asarray(readable_numbers(one_array(cells[0])) == marker)
        encoder = Encoder(Layout((event,)), training=False)
        encoder.recover_levels(self._table.converted([event.name]))
        return np.asarray(encoder.encode(cells).values[0] == marker)


def _mask(flags: pa.Array | pa.ChunkedArray) -> Array:
    return np.asarray(flags, dtype=bool)


def readable_numbers(cells: pa.Array) -> Array:
    """NaN where a cell is missing, or is no number."""
    if not (is_numeric(cells.type) or cells.type == pa.bool_()):
        text = pc.utf8_trim_whitespace(to_string(cells))
        cells = keep_where(matches(text, PLAIN_NUMBER), text)
    return cells.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)


def _not_times(cells: pa.Array) -> Array:
    """The cells that the reading which suits most of them cannot read."""
    if is_time(cells.type):
        return np.zeros(len(cells), dtype=bool)
    unread = [~np.isfinite(readable_numbers(cells))]
    if not is_numeric(cells.type):
        text = pc.utf8_trim_whitespace(to_string(cells))
        readings = parse_dates(text, True), parse_dates(text, False), parse_times_of_day(text)
        unread += [_mask(reading.is_null()) for reading in readings]
    return min(unread, key=np.count_nonzero)


def _strays(column: Column, cells: pa.ChunkedArray, first_row: int, codes: Sequence[str]) -> Iterator[Fault]:
    """A file's stray words are stored as null. Past those that it lists, a null may be one or be missing."""
    stray = column.stray
    if not stray or (stray.is_only_word and stray.value in codes):
        return
    rows = first_row + 1 + np.arange(len(cells))
    listed = stray.rows
    example = f"where the data had {'' if stray.is_only_word else 'a word such as '}{quoted(stray.value)}"
    yield Fault(np.isin(rows, listed), "stray_value", example)
    if stray.count != len(listed):
        problem = (
            f"which may be missing or one of the file's many words such as {quoted(stray.value)}. "
            "Correct those, or upload the file with missing= for them"
        )
        yield Fault(_mask(cells.is_null()) & (rows > listed[-1]), "stray_value", problem)


def readable_rows(
    batches: Iterable[list[Any]],
    names: list[str],
    used: Collection[str],
    unreadable: dict[int, Notice],
    most: int,
) -> Iterator[list[Any]]:
    """Inline rows, with null for whatever no table can hold. Up to `most` such rows go into `unreadable`."""
    widths = Counter(stem for name in used if (stem := name.rpartition("[")[0]) and stem not in used)
    number = 0
    form = None
    for rows in batches:
        form = form or (dict if rows and isinstance(rows[0], dict) else list)
        for place, row in enumerate(rows):
            if len(unreadable) >= most:
                break
            if fault := _shape_fault(row, form, names):
                rows[place] = {} if form is dict else [None] * len(names)
            else:
                for key, name in zip(row, row, strict=True) if form is dict else enumerate(names):
                    if (name in used or name in widths) and (
                        found := _cell_fault(row[key], name, widths[name])
                    ):
                        row[key], fault = None, fault or found
            if fault:
                unreadable[number + place] = Notice(fault[0], f"Row {number + place + 1} {fault[1]}.")
        number += len(rows)
        yield rows


def _shape_fault(row: Any, form: type, names: list[str]) -> tuple[str, str] | None:
    if type(row) is not form:
        return "bad_row", f"is not {'an object' if form is dict else 'a list'}, as the first row is"
    if isinstance(row, list) and len(row) != len(names):
        return "ragged_row", f"has {len(row)} values for {len(names)} columns"
    return None


def _cell_fault(cell: Any, name: str, width: int) -> tuple[str, str] | None:
    """`width` is the length of the column's lists, or 0."""
    if width and cell is not None and not (isinstance(cell, list) and len(cell) == width):
        return "nested_value", f"has no list of {width} values in column {quoted(name)}"
    for value in cell if width and cell else [cell]:
        if isinstance(value, list | dict):
            return "nested_value", f"has a list or an object in column {quoted(name)}"
        if isinstance(value, float) and not isfinite(value):
            return "bad_cell", f"has {value} in column {quoted(name)}, which is not a finite number"
    return None
