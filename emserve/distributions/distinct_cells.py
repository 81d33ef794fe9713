"""The distinct values of some columns. A density evaluated once for each makes counts and rounded data cheap."""

import numpy as np
from scipy.sparse import csr_array

from emserve.numerics.arrays import Array

NEGLIGIBLE = 1e-80  # a responsibility this small is only the E-step's floor


class DistinctCells:
    """The u values lie end to end, column by column."""

    ends: Array  # [2, u] of the intervals that the values stand for, in a rounded column

    def __init__(self, cells: Array, censored: Array | None = None) -> None:
        """Both are [m, n]. A censored cell differs from an exact one of the same value."""
        places = np.full(cells.shape, -1, dtype=np.int32)
        values = []
        flags = []
        first = 0
        for j, column in enumerate(cells):
            seen = ~np.isnan(column)
            distinct, codes = np.unique(column[seen], return_inverse=True)
            keys = 2 * np.arange(len(distinct))
            if censored is not None:
                keys, codes = np.unique(2 * codes + censored[j, seen], return_inverse=True)
            places[j, seen] = first + codes
            values.append(distinct[keys // 2])
            flags.append(keys % 2 == 1)
            first += len(values[-1])
        self.values = np.concatenate(values)
        self.censored = np.concatenate(flags)
        self.sizes = np.array([len(each) for each in values])
        self.firsts = np.cumsum(self.sizes) - self.sizes
        seen = places.T >= 0
        edges = np.append(0, np.cumsum(seen.sum(axis=1))).astype(np.int32)
        self.by_row = csr_array((np.ones(edges[-1]), places.T[seen], edges), shape=(len(seen), first))
        self._by_value = self.by_row.T

    @property
    def is_complete(self) -> bool:
        return bool(self.by_row.nnz == self.by_row.shape[0] * len(self.sizes))

    @property
    def spans(self) -> list[slice]:
        """Each column's values."""
        return [slice(first, first + size) for first, size in zip(self.firsts, self.sizes, strict=True)]

    def spread(self, by_column: Array) -> Array:
        """[…, m] → an array that broadcasts to […, u]."""
        return by_column if len(self.sizes) == 1 else by_column.repeat(self.sizes, axis=-1)

    def column_totals(self, weights: Array, terms: Array | float) -> Array:
        """[…, u] → […, m]"""
        totals = np.zeros((*weights.shape[:-1], len(self.sizes)))
        used = self.sizes > 0
        totals[..., used] = np.add.reduceat(weights * terms, self.firsts[used], axis=-1)
        return totals

    def look_up(self, table: Array, offsets: Array) -> Array:
        """[S, K, n] the offsets [S, K], plus the entries of the table [S, K, u] for each row's cells."""
        by_row = self.by_row @ table.reshape(offsets.size, len(self.values)).T
        return np.add(by_row.T.reshape(*offsets.shape, len(by_row)), offsets[..., None], order="C")

    def tally(self, responsibilities: Array) -> Array:
        """[S, K, n] → [S, K, u] each value's weight."""
        by_value = self._by_value @ responsibilities.reshape(-1, responsibilities.shape[-1]).T
        weights = np.ascontiguousarray(by_value.T).reshape(*responsibilities.shape[:2], len(by_value))
        weights[weights < NEGLIGIBLE] = 0
        return weights


class CellsOfRuns(DistinctCells):
    """Where each run has rows of its own. The cells of all the runs are the values of one, so tables are [1, K, u]."""

    def __init__(self, cells: Array, seen: Array, censored: Array) -> None:
        """Each is [S, m, n]. A cell that is not seen holds any valid value."""
        self.values = cells.ravel()
        self.censored = censored.ravel()
        self._seen = seen

    def _by_run(self, table: Array) -> Array:
        """[S, K, m, n]"""
        return table.reshape(-1, *self._seen.shape).swapaxes(0, 1)

    def spread(self, by_column: Array) -> Array:
        n = self._seen.shape[-1]
        if by_column.ndim == 1:
            return np.tile(by_column, len(self._seen)).repeat(n)
        return by_column.swapaxes(0, 1).reshape(1, by_column.shape[1], -1).repeat(n, axis=-1)

    def column_totals(self, weights: Array, terms: Array | float) -> Array:
        return self._by_run(weights * terms).sum(axis=-1)

    def look_up(self, table: Array, offsets: Array) -> Array:
        totals = np.where(self._seen[:, None], self._by_run(table), 0).sum(axis=2)
        return np.add(totals, offsets[..., None], order="C")

    def tally(self, responsibilities: Array) -> Array:
        weights = responsibilities.swapaxes(0, 1)[:, :, None] * self._seen
        weights[weights < NEGLIGIBLE] = 0
        return weights.reshape(1, len(weights), -1)
