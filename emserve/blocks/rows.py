"""Independent rows, fetched a chunk at a time into a bounded cache."""

import threading
from functools import cached_property
from pathlib import Path

import numpy as np

from emserve.blocks.scratch import room_for_a_cache, scratch_array
from emserve.blocks.source import EXAMPLES_PER_CLASS, Source
from emserve.blocks.unit_source import UnitSource
from emserve.em.data import Rows, Unit
from emserve.limits import Limits
from emserve.numerics.arrays import Array, spread_over
from emserve.row_groups import row_group_rows
from emserve.specs.dummies import with_questions
from emserve.specs.encoding import Encoder
from emserve.specs.layout import Layout
from emserve.tables.samples import sample_rows
from emserve.tables.table import SAMPLE_ROWS, Table

CACHE_BYTES = 16 * 2**30
EXAMPLES_PER_COLUMN = 30
MAX_RARE_EXAMPLES = 2_000
ROWS_SHOWING_USUAL_VALUES = 5_000  # the smallest sample that the search works on


def open_source(
    table: Table,
    layout: Layout,
    unit: Unit,
    training: bool,
    folder: Path | None = None,
    limits: Limits | None = None,
) -> Source:
    table = with_questions(table, layout.dummies, layout.missing_codes)
    encoder = Encoder(layout, training)
    return (
        RowSource(table, encoder, folder)
        if not unit.is_grouped
        else UnitSource(table, encoder, unit, folder, limits)
    )


class RowSource(Source):
    def __init__(self, table: Table, encoder: Encoder, folder: Path | None) -> None:
        self.n_rows = table.n_rows
        self.encoder = encoder
        self.table = table
        self._folder = folder
        self._names = encoder.layout.inputs(encoder.training)
        self._chunk_rows = min(row_group_rows(len(table.names)), table.n_rows)
        self._places: dict[int, int] = {}  # chunk → its place in the cache
        self._overflow: tuple[int, Array] | None = None  # the latest chunk that the cache had no room for
        self._lock = threading.Lock()

    def edges(self, block_rows: int) -> Array:
        # Both sizes are powers of two, so a block never spans two chunks.
        return np.append(np.arange(0, self.n_rows, min(block_rows, self._chunk_rows)), self.n_rows)

    def rows(self, start: int, stop: int) -> Rows:
        chunk, offset = divmod(start, self._chunk_rows)
        with self._lock:
            stacked = self._chunk(chunk)
        return self.unstack(stacked[:, offset : offset + stop - start])

    @cached_property
    def _cache(self) -> Array:
        # Rows of a power-of-two length would all compete for the same sets of the processor's cache.
        shape = (self.n_stacked, self._chunk_rows + 8)
        try:
            room = min(CACHE_BYTES, room_for_a_cache(self._folder))
            count = min(-(-self.n_rows // self._chunk_rows), room // (8 * shape[0] * shape[1]))
            return scratch_array((count, *shape), self._folder)
        except OSError:  # no room on the disk: slower, but every pass can fetch the rows again
            return np.empty((0, *shape))

    def _chunk(self, chunk: int) -> Array:
        if chunk in self._places:
            return self._cache[self._places[chunk]]
        if self._overflow and self._overflow[0] == chunk:
            return self._overflow[1]
        start = chunk * self._chunk_rows
        rows = self.encoder.encode(self.table.read(self._names, start, start + self._chunk_rows), start)
        # Passes go round in order, so evicting an old chunk would only make the next pass miss it.
        has_room = len(self._places) < len(self._cache)
        stacked = self._cache[len(self._places)] if has_room else np.empty(self._cache.shape[1:])
        self.stack(rows, stacked[:, : len(rows)])
        if has_room:
            self._places[chunk] = len(self._places)
        else:
            self._overflow = chunk, stacked
        return stacked

    def _sampled(self, n_rows: int) -> Rows:
        places = spread_over(min(self.n_rows, SAMPLE_ROWS), n_rows)
        return self.encoder.encode(sample_rows(self.table, self._names, places))

    def sample(self, n_rows: int, windows: int) -> Rows:
        if n_rows >= self.n_rows:
            return self._sampled(n_rows)
        examples = [*self._labelled_examples, *self._rare_examples]
        return Rows.joined([self._sampled(n_rows), *examples])

    @cached_property
    def _labelled_examples(self) -> list[Rows]:
        """A few rows of each known class. A uniform sample may have none, and would then name classes by chance."""
        layout = self.encoder.layout
        if layout.label_column is None or layout.classes is None:
            return []
        examples = []
        wanted = np.full(len(layout.classes), EXAMPLES_PER_CLASS)
        for start in range(0, self.n_rows, self._chunk_rows):
            stop = start + self._chunk_rows
            labels = self.encoder.labels_of(self.table.read([layout.label_column], start, stop)[0])
            chosen = [np.flatnonzero(labels == k)[:count] for k, count in enumerate(wanted)]
            wanted -= [len(rows) for rows in chosen]
            if len(rows := np.concatenate(chosen)):
                examples.append(self.encoder.encode(self.table.read(self._names, start, stop).take(rows)))
            if not wanted.any():
                break
        return examples

    @cached_property
    def _rare_examples(self) -> list[Rows]:
        """Rows that vary in the numeric columns that a sample finds all but constant, empty or weightless."""
        sample = self._sampled(ROWS_SHOWING_USUAL_VALUES)
        usual = {}
        has_weight = sample.weights > 0
        for place, variable in enumerate(self.encoder.layout.variables):
            cells = sample.values[place, has_weight & ~np.isnan(sample.values[place])]
            middle = np.median(cells) if len(cells) >= EXAMPLES_PER_COLUMN else np.inf
            if variable.levels is None and (cells != middle).sum() < EXAMPLES_PER_COLUMN:
                usual[place] = middle
        if not usual:
            return []
        examples = []
        wanted = np.full(len(usual), np.clip(MAX_RARE_EXAMPLES // len(usual), 1, EXAMPLES_PER_COLUMN))
        for start in range(0, self.n_rows, self._chunk_rows):
            rows = self.encoder.encode(self.table.read(self._names, start, start + self._chunk_rows), start)
            chosen = [
                np.flatnonzero((abs(rows.values[place] - middle) > 0) & (rows.weights > 0))[:count]
                for (place, middle), count in zip(usual.items(), wanted, strict=True)
            ]
            wanted -= [len(found) for found in chosen]
            examples.append(rows.select(np.unique(np.concatenate(chosen))))
            if not wanted.any():
                break
        return examples
