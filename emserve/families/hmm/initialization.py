"""Guesses at the states: from the rows' values, from their neighbours in time, and from periods of time."""

from functools import cache, partial
from typing import Any

import numpy as np
from scipy.ndimage import uniform_filter1d

from emserve.em.data import Rows
from emserve.families.composition import PartitionInitializer
from emserve.model.family import Move, Start
from emserve.model.starts.partitions import Partition, WeightedPoints, pick
from emserve.model.starts.split_merge import SplitAndMerge
from emserve.numerics.arrays import Array, Parameters, standardized

# How a start looks at the rows. The count shares no factor with the cycles of `WeightedPoints` and `SplitAndMerge`.
FEATURE_SETS = ("values", "values", "values", "short", "long", "neighbours", "short")
WINDOWS = {"short": 5, "long": 25}
TIME_SPLIT_EVERY = 11  # starts
STRETCHES_EVERY = 5  # starts
WITHIN_STATES = (0, 1)  # the starts of `WeightedPoints` that heed the rows' weights
SMOOTHINGS = (0.0, 0.0, 0.1, 0.4)


class HmmInitializer(PartitionInitializer):
    def __init__(self, family: Any, rows: Rows) -> None:
        super().__init__(family, rows)
        assert rows.lengths is not None
        self._smoothed = family.smoothed
        self._transitions = family.transitions
        self._k = family.n_components
        self._first_state = family.first_state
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
            points = standardized(uniform_filter1d(self.to_average(points), WINDOWS[features], axis=1))
        return WeightedPoints(points, self.rows.weights, self._k)

    @staticmethod
    def to_average(points: Array) -> Array:
        return np.concatenate([points, abs(points)])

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
        states = guesses.reshape(len(guesses), self._k, -1, len(self.rows)).sum(axis=2)
        initial, transitions = guessed_chain(states, self.rows.weights, self._progress == 0)
        chain = self._first_state.named(self._first_state.constant(initial))
        chain |= self._transitions.named(self._transitions.constant(transitions))
        return chain | super().fit_to(guesses)

    def split_and_merge(self, scores: Array) -> Partition:
        moves_in = cache(lambda features: SplitAndMerge(self._points_of(features), scores))
        return lambda start: moves_in(FEATURE_SETS[start.number % len(FEATURE_SETS)]).partition(start)


class SwitchingInitializer(HmmInitializer):
    """For states that are regressions."""

    @staticmethod
    def to_average(points: Array) -> Array:
        """A regime's slopes show in the running product of the common residual, which comes first, and a predictor."""
        residuals = points[:1]
        return np.concatenate([residuals, abs(residuals), residuals * points[1:]])

    def partition(self, start: Start) -> Array:
        if start.number % STRETCHES_EVERY < STRETCHES_EVERY - 1:
            return super().partition(start)
        # Each state's line goes through a short stretch of time. Large groups would all give nearly the same line.
        emission = self.family.emission
        rng = start.rng
        n = len(self.rows)
        lengths = (emission.rows_to_place * np.exp(rng.uniform(0, 2, (self._k, 1)))).astype(int)
        firsts = pick(self.rows.weights, rng, self._k)[:, None]
        return ((np.arange(n) - firsts) % n < lengths).astype(float)


class NestedInitializer(HmmInitializer):
    """For states that are mixtures. Guesses are [K × M, n]: at the states, and then within each."""

    def __init__(self, family: Any, rows: Rows) -> None:
        super().__init__(family, rows)
        self._m = family.emission.m

    def _within(self, partition: Partition, start: Start) -> Array:
        points = self._points_of("values").plain.points
        rng = start.rng
        guesses = []
        for members in partition(start):
            inner = Start(start.number and int(rng.choice(WITHIN_STATES)), rng)
            weights = (members + 1e-9) * self.rows.weights
            guesses.append(members * WeightedPoints(points, weights, self._m).partition(inner))
        return np.concatenate(guesses)

    def _from_partitions(self, wanted: list[tuple[Partition, Start]]) -> Parameters:
        return super()._from_partitions([(partial(self._within, states), start) for states, start in wanted])

    def _partition_for(self, move: Move) -> Partition:
        """Every other move keeps the states, and only divides them anew."""
        moved = super()._partition_for(move)
        donor = move.donor
        assert isinstance(donor, NestedInitializer)
        kept = cache(lambda: donor._smoothed(move.optimum, self.rows))
        return lambda start: kept() if donor._k == self._k and start.number % 2 else moved(start)


def guessed_chain(guesses: Array, weights: Array, is_first: Array) -> tuple[Array, Array]:
    """The initial distribution [S, K] and transitions [S, K, K] that responsibilities [S, K, n] suggest.

    The rows' weights, and whether each begins a sequence, are [n] or [S, 1, n].
    """
    k = guesses.shape[1]
    weights = weights / weights.max(axis=-1, keepdims=True)
    counts = (guesses[..., :-1] * (weights * ~is_first)[..., 1:]) @ guesses[..., 1:].mT
    # Nothing begins near 0, from where EM is slow to raise it.
    counts += (1 + 0.05 * counts.sum(axis=-1, keepdims=True)) / k
    firsts = np.vecdot(guesses, weights * is_first) + 1
    return firsts / firsts.sum(axis=-1, keepdims=True), counts / counts.sum(axis=-1, keepdims=True)
