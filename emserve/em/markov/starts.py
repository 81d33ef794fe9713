"""Guesses at the states: from the rows' values, from their neighbours in time, and from stretches of time."""

from functools import cache

import numpy as np
from scipy.ndimage import uniform_filter1d

from emserve.em.arrays import Array
from emserve.em.columns.part import standardized
from emserve.em.data import Rows
from emserve.em.family import Start
from emserve.em.partitions import Cloud, Moves, Partition

# How a start looks at the rows. The count shares no factor with the cycles of `Cloud` and `Moves`.
VIEWS = ("values", "values", "values", "short", "long", "neighbours", "short")
WINDOWS = {"short": 5, "long": 25}
STRETCH_EVERY = 11  # starts
BLURS = (0.0, 0.0, 0.1, 0.4)


class Guesser:
    def __init__(self, points: Array, rows: Rows, k: int) -> None:
        assert rows.lengths is not None
        self._points, self._rows, self._k = points, rows, k
        self._progress = (np.arange(len(rows)) - rows.first_rows.repeat(rows.lengths)) / rows.lengths.repeat(
            rows.lengths
        )
        self._cloud = cache(self._make_cloud)

    def _make_cloud(self, view: str) -> Cloud:
        points = self._points
        if view == "neighbours":
            points = np.concatenate([points, np.roll(points, 1, axis=1)])
        elif view != "values":
            # Regimes that overlap row by row come apart in their running level, or their running spread.
            local = np.concatenate([points, abs(points)])
            points = standardized(uniform_filter1d(local, WINDOWS[view], axis=1))
        return Cloud(points, self._rows.weights, self._k)

    def partition(self, start: Start) -> Array:
        """Responsibilities [K, n]."""
        if start.number % STRETCH_EVERY == STRETCH_EVERY - 1:
            cuts = np.cumsum(start.rng.dirichlet(np.full(self._k, 3.0)))[:-1]
            guess = (np.searchsorted(cuts, self._progress) == np.arange(self._k)[:, None]).astype(float)
        else:
            guess = self._cloud(VIEWS[start.number % len(VIEWS)]).partition(start)
        if start.number % 2 == 0:  # in order of time, which suits given transitions that only go forwards
            guess = guess[np.argsort(guess @ self._progress / (guess.sum(axis=1) + 1e-300), kind="stable")]
        # A state that begins with none of a level is slow to gain it.
        blur = BLURS[start.rng.integers(len(BLURS))] if start.number else 0.0
        return guess + blur * (guess.mean(axis=0) - guess)

    def moves(self, scores: Array) -> Partition:
        """From an optimum, at which `scores` [K, n] are log p(x, k) in the light of the other rows."""
        moves_in = cache(lambda view: Moves(self._cloud(view), scores))
        return lambda start: moves_in(VIEWS[start.number % len(VIEWS)]).partition(start)


def guessed_chain(rows: Rows, guesses: Array) -> tuple[Array, Array]:
    """The initial distribution [S, K] and transitions [S, K, K] that responsibilities [S, K, n] suggest."""
    k = guesses.shape[1]
    weights = rows.weights / rows.weights.max()
    onward = weights.copy()
    onward[rows.first_rows] = 0
    moves = (guesses[..., :-1] * onward[1:]) @ guesses[..., 1:].mT
    # Nothing begins near 0, from where EM is slow to raise it.
    moves += (1 + 0.05 * moves.sum(axis=-1, keepdims=True)) / k
    firsts = (guesses[..., rows.first_rows] * weights[rows.first_rows]).sum(axis=-1) + 1
    return firsts / firsts.sum(axis=-1, keepdims=True), moves / moves.sum(axis=-1, keepdims=True)
