"""A row's observed cells, reduced to m = min(d, K) observations of unit noise:  ỹ = Z x + η,  η ~ N(0, I).

With W the whitener of R over the observed cells and W C = U Z, they are ỹ = Uᵀ W y. The rest of W y says
nothing of the state. Matrices of size d are thus needed once for each pattern of missing cells, not for each step.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from emserve.em.data import Rows
from emserve.numerics import linalg
from emserve.numerics.arrays import LOG_2PI, Array
from emserve.numerics.missing import find_patterns

GATHERED_NUMBERS = 2**20


@dataclass(frozen=True)
class Series:
    """Sequences, end to end."""

    cells: Array  # [n, 1, d], 0 where missing
    weights: Array  # [n, 1]
    patterns: Array  # [patterns, 1, d] which cells are observed
    pattern: Array  # [n]
    by_pattern: Array  # [n] the rows, in order of their patterns
    pattern_firsts: Array  # [patterns] where each begins in that order
    firsts: Array  # [sequences]
    lasts: Array
    sequence: Array  # [n]
    follows: Array  # [n, 1, 1, 1], 0 at a sequence's first row and 1 elsewhere
    precedes: Array  # the same for its last row

    def totals_by_pattern(self, values: Array) -> Array:
        return np.add.reduceat(values[self.by_pattern], self.pattern_firsts)

    def at_rows(self, by_pattern: Array, rows: slice = slice(None)) -> Array:
        """[n, S, …] from [patterns, S, …]."""
        return by_pattern[self.pattern[rows]]


class SideBySide(Series):
    """One sequence for each run, so that the arrays' second axis is S. Padding has no weight and follows nothing."""

    def totals_by_pattern(self, values: Array) -> Array:
        totals = np.zeros((len(self.patterns), *values.shape[1:]))
        np.add.at(totals, (self.pattern, np.arange(values.shape[1])), values)
        return totals

    def at_rows(self, by_pattern: Array, rows: slice = slice(None)) -> Array:
        return by_pattern[self.pattern[rows], np.arange(by_pattern.shape[1])]


def side_by_side(sequences: Sequence[Series]) -> SideBySide:
    def joined(name: str) -> Array:
        parts = [getattr(each, name) for each in sequences]
        found = np.zeros((max(map(len, parts)), len(parts), *parts[0].shape[2:]), parts[0].dtype)
        for run, part in enumerate(parts):
            found[: len(part), run] = part.reshape(len(part), *found.shape[2:])
        return found

    names = ("cells", "weights", "patterns", "pattern", "follows", "precedes")
    return SideBySide(**vars(sequences[0]) | {name: joined(name) for name in names})


def series_of(rows: Rows) -> Series:
    assert rows.lengths is not None
    patterns, pattern = find_patterns(~np.isnan(rows.values.T))
    counts = np.bincount(pattern)
    firsts = rows.first_rows
    follows = np.ones((len(rows), 1, 1, 1))
    follows[firsts] = 0
    return Series(
        cells=np.nan_to_num(rows.values.T)[:, None],
        weights=rows.weights[:, None],
        patterns=patterns[:, None],
        pattern=pattern,
        by_pattern=np.argsort(pattern, kind="stable"),
        pattern_firsts=np.cumsum(counts) - counts,
        firsts=firsts,
        lasts=firsts + rows.lengths - 1,
        sequence=np.arange(len(firsts)).repeat(rows.lengths),
        follows=follows,
        precedes=np.roll(follows, -1, axis=0),
    )


class CollapsedObservations:
    """Arrays are [patterns, S, …] or [n, S, …]. Cells are measured from `level` [S, d]."""

    def __init__(self, series: Series, matrix: Array, covariance: Array, level: Array) -> None:
        self._series = series
        both = linalg.outer(series.patterns, series.patterns)
        whiteners, log_determinants = linalg.whitening(np.where(both, covariance, np.eye(level.shape[1])))
        self.whiteners = whiteners * both  # W
        self.bases, self.loadings = np.linalg.qr(self.whiteners @ matrix)  # U, Z
        rounded = level.astype(float)
        whitened = self.apply(self.whiteners, series.cells - rounded - (level - rounded).astype(float))
        self.reduced = self.apply(self.bases.mT, whitened)
        self.residual = whitened - self.apply(self.bases, self.reduced)
        normalizers = log_determinants + LOG_2PI * series.patterns.sum(axis=-1)
        # [n, S] the part of each row's log-density that no state changes
        self.residual_log_density = (
            -(series.at_rows(normalizers) + np.vecdot(self.residual, self.residual)) / 2
        )

    def apply(self, matrices: Array, vectors: Array) -> Array:
        """Each row's vector times its pattern's matrix, without ever holding a d × d matrix for every row."""
        if len(matrices) == 1:
            return (vectors.swapaxes(0, 1) @ matrices[0].mT).swapaxes(0, 1)
        size = max(GATHERED_NUMBERS // matrices[0].size, 1)
        pieces = [slice(first, first + size) for first in range(0, len(vectors), size)]
        return np.concatenate(
            [np.matvec(self._series.at_rows(matrices, each), vectors[each]) for each in pieces]
        )
