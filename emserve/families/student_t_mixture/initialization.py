"""Starts that outliers cannot spoil."""

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import numpy as np

from emserve.em.data import Rows
from emserve.families.composition import Composition, PartitionInitializer
from emserve.numerics import arrays
from emserve.numerics.arrays import Array, Parameters
from emserve.search.family import Initializer, Start

STARTS_IN_TURN = (
    6  # without the outliers, then as many with them: one whole cycle of the partitions' strategies
)


def is_outlier(cells: Array) -> Array:
    """Which cells lie beyond the middle 90% by more than its width: about 5 standard deviations, if normal."""
    if np.isnan(cells).all():
        return np.zeros(len(cells), dtype=bool)
    low, high = np.nanquantile(cells, [0.05, 0.95])
    return ((cells < 2 * low - high) | (cells > 2 * high - low)) & (low < high)


class RobustInitializer(Initializer):
    """Distant rows would attract the seeds and inflate the scales, unless they are a small cluster. Try both."""

    def __init__(self, family: Composition, rows: Rows) -> None:
        kept = ~np.any([is_outlier(cells) for cells in rows.values], axis=0)
        trims = not kept.all() and rows.weights[kept].sum() >= rows.weights.sum() / 2
        self._each = [
            PartitionInitializer(family, some) for some in [rows.select(kept)] * bool(trims) + [rows]
        ]

    def fresh(self, starts: Sequence[Start], given: Parameters) -> Parameters:
        return self._in_turn(lambda each, some: each.fresh(some, given), starts)

    def moves(self, optimum: Parameters, starts: Sequence[Start]) -> Parameters | None:
        if self._each[0].family.n_components == 1:
            return None
        return self._in_turn(lambda each, some: each.moves(optimum, some), starts)

    def _in_turn(
        self, make: Callable[[Initializer, list[Start]], Any], starts: Sequence[Start]
    ) -> Parameters:
        turns = np.array([start.number // STARTS_IN_TURN % len(self._each) for start in starts])
        made = [make(self._each[turn], list(compress(starts, turns == turn))) for turn in np.unique(turns)]
        return arrays.take(arrays.join(made), np.argsort(np.argsort(turns, kind="stable")))
