"""Guesses at the states: from the rows' values, from their neighbours in time, and from periods of time."""

from functools import cache
from typing import Any

import numpy as np
from scipy.ndimage import uniform_filter1d

from emserve.em.data import Rows
from emserve.families.composition import PartitionInitializer
from emserve.numerics.arrays import Array, Parameters, standardized
from emserve.search.family import Start
from emserve.search.partitions import Partition, WeightedPoints
from emserve.search.split_merge import SplitAndMerge

# How a start looks at the rows. The count shares no factor with the cycles of `WeightedPoints` and `SplitAndMerge`.
FEATURE_SETS = ("values", "values", "values", "short", "long", "neighbours", "short")
WINDOWS = {"short": 5, "long": 25}
TIME_SPLIT_EVERY = 11  # starts
SMOOTHINGS = (0.0, 0.0, 0.1, 0.4)


class HmmInitializer(PartitionInitializer):
    def __init__(self, family: Any, rows: Rows) -> None:
        super().__init__(family, rows)
        assert rows.lengths is not None
        self._smoothed, self._k = family.smoothed, family.n_components
        self._progress = (np.arange(len(rows)) - rows.first_rows.repeat(rows.lengths)) / rows.lengths.repeat(
            rows.lengths
        )
        self._points_of = cache(self._make_points)

    def _make_points(self, features: str) -> WeightedPoints:
        points = self.family.emission.embed(self.rows)
        if features == "neighbours":
            points = np.concatenate([points, np.roll(points, 1, axis=1)])
        elif features != "values":
            # Regimes that overlap row by row come apart in their running level, or their running spread.
            local = np.concatenate([points, abs(points)])
            points = standardized(uniform_filter1d(local, WINDOWS[features], axis=1))
        return WeightedPoints(points, self.rows.weights, self._k)

    def partition(self, start: Start) -> Array:
        """Responsibilities [K, n]."""
        if start.number % TIME_SPLIT_EVERY == TIME_SPLIT_EVERY - 1:
            cuts = np.cumsum(start.rng.dirichlet(np.full(self._k, 3.0)))[:-1]
            guess = (np.searchsorted(cuts, self._progress) == np.arange(self._k)[:, None]).astype(float)
        else:
            guess = self._points_of(FEATURE_SETS[start.number % len(FEATURE_SETS)]).partition(start)
        if start.number % 2 == 0:  # in order of time, which suits given transitions that only go forwards
            guess = guess[np.argsort(guess @ self._progress / (guess.sum(axis=1) + 1e-300), kind="stable")]
        # A state that begins with none of a level is slow to gain it.
        smoothing = SMOOTHINGS[start.rng.integers(len(SMOOTHINGS))] if start.number else 0.0
        return guess + smoothing * (guess.mean(axis=0) - guess)

    def scores(self, optimum: Parameters) -> Array:
        """In the light of the other rows."""
        smoothed = self._smoothed(optimum, self.rows)
        return super().scores(optimum) + np.log(
            0.9 * smoothed + 0.1 * smoothed.mean(axis=1, keepdims=True) + 1e-300
        )

    def fit_to(self, guesses: Array) -> Parameters:
        return _guessed_chain(self.rows, guesses) | super().fit_to(guesses)

    def split_and_merge(self, scores: Array) -> Partition:
        moves_in = cache(lambda features: SplitAndMerge(self._points_of(features), scores))
        return lambda start: moves_in(FEATURE_SETS[start.number % len(FEATURE_SETS)]).partition(start)


def _guessed_chain(rows: Rows, guesses: Array) -> Parameters:
    """The initial distribution [S, K] and transitions [S, K, K] that responsibilities [S, K, n] suggest."""
    k = guesses.shape[1]
    weights = rows.weights / rows.weights.max()
    onward = weights.copy()
    onward[rows.first_rows] = 0
    counts = (guesses[..., :-1] * onward[1:]) @ guesses[..., 1:].mT
    # Nothing begins near 0, from where EM is slow to raise it.
    counts += (1 + 0.05 * counts.sum(axis=-1, keepdims=True)) / k
    firsts = (guesses[..., rows.first_rows] * weights[rows.first_rows]).sum(axis=-1) + 1
    return {
        "initial": firsts / firsts.sum(axis=-1, keepdims=True),
        "transitions": counts / counts.sum(axis=-1, keepdims=True),
    }
