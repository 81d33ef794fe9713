"""Runs a function of a fitted model over any table, block by block, and gives its results in the table's order."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from emserve.blocks.faults import RowFaults
from emserve.blocks.scratch import scratch_array
from emserve.blocks.unit_source import UnitSource
from emserve.em.data import Rows
from emserve.errors import Notice
from emserve.limits import Limits
from emserve.numerics import arrays
from emserve.numerics.arrays import Array, Fields
from emserve.prediction.columns import struct_of
from emserve.prediction.continuation import Continuation
from emserve.prediction.few_rows import FewRows
from emserve.prediction.gaps import across_gaps, after_gaps
from emserve.prediction.outside_support import OutsideSupport
from emserve.prediction.predictor import Predictor
from emserve.specs.encoding import Encoder
from emserve.specs.layout import Layout
from emserve.specs.times import in_zones_of
from emserve.tables.columns import quoted
from emserve.tables.table import Table

NUMBERS_PER_PIECE = 2**20

_limits = cache(Limits)  # reading the environment would cost as much as scoring a row


class BlockResult(NamedTuple):
    by_row: Fields
    carried: Fields  # [sequences, …] as in `RowResults`


BlockFunction = Callable[[Rows], BlockResult]


class Scoring:
    def __init__(
        self,
        predictor: Predictor,
        layout: Layout,
        table: Table,
        training: bool = False,
        continuation: Continuation | None = None,
        faults: RowFaults | None = None,
    ) -> None:
        family = predictor.family
        self._predictor = predictor
        self._family = family
        self._table = table
        self._notices: list[Notice] = []
        layout = in_zones_of(table, continuation.in_known_zones(layout) if continuation else layout)
        if family.unit.is_ordered:
            layout = self._without_absent_keys(layout, bool(continuation and continuation.needs_names))
        self._names = [
            name for name in layout.inputs(training) if table.has(name) or name not in layout.optional
        ]
        table.places([*self._names, *layout.keys])
        table.refuse_strays([*self._names, *layout.keys], layout.missing_codes)
        self._encoder = Encoder(layout, training, marks_unseen=True)
        self._encoder.recover_levels(table.converted(self._names))
        self.outside_support = OutsideSupport(self._encoder, table)
        self.unit_source: UnitSource | None = None
        self._carried: Fields = {}
        self.final_states: Fields = {}  # [sequences, …] once `apply` has given its first piece
        if family.unit.is_grouped:
            self.unit_source = UnitSource(
                table, self._encoder, family.unit, None, _limits(), faults, can_jump=True
            )
            self._notices += self.unit_source.repeats()
            if continuation:
                carried, notices = continuation.carried_into(self.unit_source)
                self._carried = after_gaps(predictor, carried, self.unit_source.absent_before)
                self._notices += notices

    def _without_absent_keys(self, layout: Layout, needs_names: bool) -> Layout:
        """Keys may be absent from one row, or where the table has no other column that could be a misspelt key."""
        names = self._table.names
        several = self._table.n_rows > 1
        inputs = layout.inputs(training=False)
        bare = set(names) <= {*inputs, *layout.source_names(inputs)}
        absent = []
        if layout.unit_column and not self._table.has(layout.unit_column):
            if layout.single_sequence:
                layout = replace(layout, unit_column=None)
            elif not needs_names and (bare or not several):
                absent.append(layout.unit_column)
                layout = replace(layout, unit_column=None)
        if layout.time_column and not self._table.has(layout.time_column) and (bare or not several):
            absent.append(layout.time_column)
            layout = layout.without_time()
        elif not several and not all(map(self._table.has, layout.time_columns)):
            layout = layout.without_time()
        if absent and several:
            lacking = " or ".join(quoted(str(name)) for name in absent)
            detail = f"The data has no {lacking}, so its rows are taken as they come."
            self._notices.append(Notice("file_order", detail))
        return layout

    def notices(self) -> list[Notice]:
        """Complete once every block has been through."""
        return [*self._notices, *self._encoder.notices(), *self.outside_support.notices()]

    def apply(self, function: BlockFunction, per_unit: bool = False) -> Iterator[tuple[slice, Fields]]:
        """Pieces of the result, each with its span of the table's rows, or with `per_unit` of its units."""
        quiet = np.errstate(all="ignore")(function)
        return (
            self._over_units(self.unit_source, quiet, per_unit)
            if self.unit_source
            else self._over_rows(quiet)
        )

    def encoded(self) -> Rows:
        """All at once, for a table that fits in memory. Units come in order of first appearance."""
        if self.unit_source:
            return self.unit_source.rows(0, self.unit_source.n_rows)
        return self._encoder.encode(self._table.read(self._names or self._table.names[:1]))

    def _over_rows(self, function: BlockFunction) -> Iterator[tuple[slice, Fields]]:
        numbers = self._table.numbers(self._names) if isinstance(self._table, FewRows) else None
        if numbers is not None and (rows := self._encoder.encode_numbers(self._names, numbers)):
            yield slice(0, len(rows)), function(rows).by_row
            return
        first = 0
        size = self._family.block_rows
        for batch in self._table.batches(self._names or self._table.names[:1]):
            done = 0
            blocks = []
            n_numbers = 0
            for start in range(0, batch.num_rows, size):
                blocks.append(function(self._encoder.encode(batch.slice(start, size), first + start)).by_row)
                n_numbers += sum(value.size for value in blocks[-1].values())
                stop = min(start + size, batch.num_rows)
                if n_numbers >= NUMBERS_PER_PIECE or stop == batch.num_rows:
                    yield slice(first + done, first + stop), arrays.join(blocks)
                    done = stop
                    blocks = []
                    n_numbers = 0
            first += batch.num_rows

    def _over_units(
        self, unit_source: UnitSource, function: BlockFunction, per_unit: bool
    ) -> Iterator[tuple[slice, Fields]]:
        count = len(unit_source.names) if per_unit else self._table.n_rows
        fields: Fields = {}
        for start, stop in pairwise(unit_source.edges(self._family.block_rows)):
            units = unit_source.units_of(start, stop)
            rows = replace(unit_source.rows(start, stop), carried=arrays.take(self._carried, units))
            places, sizes = unit_source.jumps
            own = slice(*np.searchsorted(places, [start, stop]))
            by_row, carried = across_gaps(self._predictor, function, rows, places[own] - start, sizes[own])
            targets = units if per_unit else unit_source.input_rows[start:stop]
            if unit_source.is_absent is not None:
                present = np.flatnonzero(~unit_source.is_absent[start:stop])
                by_row = arrays.take(by_row, present)
                targets = unit_source.input_rows[start + present]
            lacks_rows = unit_source.n_left_out > 0
            _scatter(by_row, fields, targets, count, lacks_rows)
            _scatter(carried, self.final_states, units, len(unit_source.names), lacks_rows)
        size = max(NUMBERS_PER_PIECE // max(sum(value[0].size for value in fields.values()), 1), 1)
        for first in range(0, count, size):
            span = slice(first, min(first + size, count))
            yield span, arrays.take(fields, span)

    def kept(self, table: Table, names: Sequence[str], span: slice) -> pa.StructArray:
        """Input columns beside a piece of the result. An item takes the cells of its first row."""
        if self.unit_source and self._family.unit.predicts_units:
            rows = self._table.given_places(self.unit_source.first_input_rows(span))
            cells = table.read(names, rows[0], rows[-1] + 1).take(rows - rows[0])
        else:
            cells = table.read(names, span.start, span.stop)
        return struct_of(cells)


def _scatter(block: Fields, whole: Fields, places: Array | slice, length: int, lacks_rows: bool) -> None:
    """Write a block's arrays into their places. No block writes the rows that were left out."""
    for name, value in block.items():
        if name not in whole:
            whole[name] = scratch_array((length, *value.shape[1:]), None, value.dtype)
            if lacks_rows:
                whole[name].fill(0)
        whole[name][places] = value
