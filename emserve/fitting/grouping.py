"""Rows gathered into sequences or items, however they are interleaved. Memory grows only with their number."""

from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa

from emserve.em.arrays import Array
from emserve.em.data import Rows
from emserve.errors import InvalidRequest, Notice
from emserve.families.encoding import Encoder
from emserve.fitting.gaps import GapSurvey
from emserve.fitting.scratch import scratch_array
from emserve.fitting.source import Source, spread_over
from emserve.tables.cells import as_levels, as_times, is_time
from emserve.tables.columns import quoted
from emserve.tables.table import Table

SORTED_AT_ONCE = 2**18


class GroupedSource(Source):
    """Units come in order of first appearance, and their rows in order of time."""

    def __init__(self, table: Table, encoder: Encoder, unit: str, folder: Path | None) -> None:
        self.n_rows, self.encoder, self._unit = table.n_rows, encoder, unit
        self._numbers: dict[str | None, int] = {}
        self.lengths = self._count(table)
        self.names = list(self._numbers)
        self._starts = np.append(0, np.cumsum(self.lengths))
        self._layers = scratch_array((self.n_layers, self.n_rows), folder)
        self.input_rows = scratch_array((self.n_rows,), folder, int)  # where each row stood in the table
        self.notices: list[Notice] = []
        times, dated = self._scatter(table, folder)
        if times is not None:
            self._sort(times, dated)
        if encoder.training and encoder.layout.weight_column is not None:
            self._check_weights()

    def _units(self, batch: pa.Table, first_row: int) -> Array:
        name = self.encoder.layout.group_column
        if name is None:
            return np.full(batch.num_rows, self._numbers.setdefault(None, 0))
        keys = as_levels(batch[name]).combine_chunks().dictionary_encode()
        if keys.null_count:
            row = first_row + keys.is_null().index(True).as_py() + 1
            raise InvalidRequest(
                "missing_key",
                f"Column {quoted(name)} names no {self._unit} in row {row}. Fill it in, or remove the row.",
            )
        numbers = [self._numbers.setdefault(key, len(self._numbers)) for key in keys.dictionary.to_pylist()]
        return np.array(numbers)[keys.indices.to_numpy()]

    def _count(self, table: Table) -> Array:
        name = self.encoder.layout.group_column
        if name is None:
            self._numbers[None] = 0
            return np.array([self.n_rows])
        lengths, first_row = np.zeros(0, dtype=int), 0
        for batch in table.batches([name]):
            counts = np.bincount(self._units(batch, first_row), minlength=len(self._numbers))
            counts[: len(lengths)] += lengths
            lengths, first_row = counts, first_row + batch.num_rows
        return lengths

    def _scatter(self, table: Table, folder: Path | None) -> tuple[Array | None, bool]:
        """Put each row in its unit's stretch, in the table's order. Gives their times, and if they are dates."""
        layout = self.encoder.layout
        cursors, first_row, times, dated = self._starts[:-1].copy(), 0, None, False
        for batch in table.batches([*layout.inputs(self.encoder.training), *layout.keys]):
            units = self._units(batch, first_row)
            order = np.argsort(units, kind="stable")
            places = np.empty_like(order)
            places[order] = (
                cursors[units[order]] + np.arange(len(units)) - np.searchsorted(units[order], units[order])
            )
            cursors += np.bincount(units, minlength=len(cursors))
            layers = np.zeros((self.n_layers, len(units)))
            self.stack(self.encoder.encode(batch, first_row), layers)
            self._layers[:, places] = layers
            self.input_rows[places] = first_row + np.arange(len(units))
            if layout.time_column is not None:
                keys = as_times(batch[layout.time_column], layout.time_column, first_row=first_row)
                if times is None:
                    times = scratch_array((self.n_rows,), folder, keys.dtype)
                    dated = is_time(batch[layout.time_column].type) or abs(keys[0]) > 1e13
                times[places] = keys
            first_row += len(units)
        return times, dated

    def _sort(self, times: Array, dated: bool) -> None:
        name = self.encoder.layout.time_column or ""
        survey = GapSurvey(dated)
        edges = self.edges(SORTED_AT_ONCE)
        for start, stop in pairwise(edges):
            units = np.searchsorted(self._starts, np.arange(start, stop), side="right")
            order = start + np.lexsort((times[start:stop], units))
            for layer in (*self._layers, self.input_rows, times):
                layer[start:stop] = layer[order]
            follows = start + np.flatnonzero(units[1:] == units[:-1])
            if len(repeats := follows[times[follows] == times[follows + 1]]):
                first, second = self.input_rows[repeats[0] : repeats[0] + 2] + 1
                raise InvalidRequest(
                    "repeated_time",
                    f"Rows {first} and {second} have the same {quoted(name)} within one sequence, but one row is "
                    "one step. Remove one, or name the sequence_column that tells them apart.",
                )
            survey.add(times[follows], times[follows + 1], self.input_rows[follows + 1])
        self.notices += survey.notices(name)

    def _check_weights(self) -> None:
        weights = self.unstack(self._layers).weights
        uneven = np.minimum.reduceat(weights, self._starts[:-1]) < np.maximum.reduceat(
            weights, self._starts[:-1]
        )
        if uneven.any():
            raise InvalidRequest(
                "uneven_weights",
                f"Weights vary within the {self._unit} that holds row {self.input_rows[self._starts[uneven.argmax()]] + 1}. "
                f"A weight repeats a whole {self._unit}, so give all its rows the same.",
                field="model.weight_column",
            )

    def edges(self, block_rows: int) -> Array:
        firsts = np.searchsorted(self._starts, np.arange(0, self.n_rows, block_rows))
        return np.unique(np.append(self._starts[firsts], self.n_rows))

    def units_of(self, start: int, stop: int) -> slice:
        return slice(*np.searchsorted(self._starts, [start, stop]))

    def first_input_rows(self, units: slice) -> Array:
        return self.input_rows[self._starts[:-1][units]]

    def rows(self, start: int, stop: int) -> Rows:
        return self.unstack(self._layers[:, start:stop], self.lengths[self.units_of(start, stop)])

    def sample(self, n_rows: int, windows: int) -> Rows:
        """Whole units, or from long ones a few windows, the first of which is the unit's beginning."""
        if n_rows >= self.n_rows:
            return self.rows(0, self.n_rows)
        typical = min(self.n_rows / len(self.lengths), n_rows / min(len(self.lengths), 8))
        units = spread_over(len(self.lengths), max(round(n_rows / typical), 1))
        longest = max(n_rows // min(len(units), 8), 1)
        pieces = []
        for start, length in zip(self._starts[units], self.lengths[units], strict=True):
            count = max(windows // len(units), 1) if length > longest else 1
            size = max(min(length, longest) // count, 1)
            pieces += [
                start + int(offset) + np.arange(size) for offset in np.linspace(0, length - size, count)
            ]
        return self.unstack(
            self._layers.take(np.concatenate(pieces), axis=1), np.array([len(p) for p in pieces])
        )
