"""The first steps of some sequences, taken from a table of any length without holding the rest of it."""

import numpy as np

from emserve.blocks.unit_source import repeated_time
from emserve.em.data import Rows
from emserve.numerics.arrays import Array
from emserve.row_groups import row_group_rows
from emserve.specs.encoding import Encoder
from emserve.specs.layout import Layout
from emserve.specs.times import times_of
from emserve.tables.table import Table


def first_steps(
    table: Table, layout: Layout, unit_of_row: Array, units: Array, count: int
) -> tuple[Array, Array]:
    """The table's rows that are the first `count` steps of these units, by unit and then by time, and their times."""
    if not layout.keys:
        rows = np.arange(min(count, table.n_rows))
        return rows, rows
    kept_rows = np.empty(0, int)
    kept_times = np.empty(0, int)
    first = 0
    for batch in table.batches(layout.time_columns or layout.keys):
        rows = np.arange(first, first + batch.num_rows)
        times = rows if layout.time_column is None else times_of(batch, table, layout, first)
        is_wanted = np.isin(unit_of_row[rows], units)
        rows = np.append(kept_rows, rows[is_wanted])
        times = np.append(kept_times, times[is_wanted])
        order = np.lexsort((times, unit_of_row[rows]))
        # One more is kept, to see whether it repeats the time of the last.
        order = order[_ranks(unit_of_row[rows[order]]) <= count]
        kept_rows = rows[order]
        kept_times = times[order]
        first += batch.num_rows
    ranks = _ranks(unit_of_row[kept_rows])
    repeats = np.flatnonzero((ranks[1:] > 0) & (np.diff(kept_times) == 0))
    if len(repeats) and not layout.allows_ties:
        twin, row = kept_rows[repeats[0] : repeats[0] + 2] + 1
        raise repeated_time(layout.time_column or "", twin, row)
    return kept_rows[ranks < count], kept_times[ranks < count]


def encode_rows(table: Table, encoder: Encoder, rows: Array) -> Rows:
    """These rows, in this order. Only the batches that hold them are read."""
    names = [name for name in encoder.layout.inputs(training=False) if table.has(name)]
    size = row_group_rows(len(table.names))
    ascending = np.sort(rows)
    pieces = []
    for start in (np.unique(ascending // size) * size).tolist():
        own = ascending[slice(*np.searchsorted(ascending, [start, start + size]))]
        batch = table.read(names, start, own[-1] + 1)
        pieces.append(encoder.encode(batch, start).select(own - start))
    return Rows.joined(pieces).select(np.searchsorted(ascending, rows))


def _ranks(sorted_units: Array) -> Array:
    """Each row's place within its unit."""
    return np.arange(len(sorted_units)) - np.searchsorted(sorted_units, sorted_units)
