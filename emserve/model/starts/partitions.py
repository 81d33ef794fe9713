"""Guesses at which rows belong together, as responsibilities [K, n]: by k-means++, or by neighbourhoods."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.optimize import linear_sum_assignment

from emserve.model.family import Start
from emserve.numerics.arrays import Array

Partition = Callable[[Start], Array]

K_MEANS_STARTS = 12  # after so many, k-means only repeats itself, while its seeds alone still vary
CAREFUL_TREE_ROWS, CAREFUL_SEEDINGS, CAREFUL_ROUNDS = 2000, 6, 15


def agree_with_labels(guess: Array, labels: Array) -> Array:
    """Number the guessed groups after the known classes, and put labelled rows where they belong."""
    known = labels == np.arange(len(guess))[:, None]
    order = linear_sum_assignment(known @ guess.T, maximize=True)[1]
    return np.where(labels >= 0, known, guess[order])


def pick(odds: Array, rng: np.random.Generator, count: int = 1) -> Array:
    """Indices drawn in proportion to their odds."""
    cumulative = odds.cumsum()
    return cumulative[:-1].searchsorted(rng.random(count) * cumulative[-1], "right")


class Metric:
    """Points [features, n] under one metric."""

    def __init__(self, points: Array) -> None:
        self.points = points
        self._norms = (points**2).sum(axis=0)

    def distances(self, centres: Array) -> Array:
        """Squared, [centres, n], from centres [features, count]."""
        distances = (-2 * centres.T) @ self.points
        distances += self._norms
        distances += (centres**2).sum(axis=0)[:, None]
        return np.maximum(distances, 0, out=distances)


class WeightedPoints:
    """Weighted rows to be split into K groups."""

    def __init__(self, points: Array, weights: Array, k: int) -> None:
        self.weights = weights
        self.k = k
        self.plain = Metric(points - (points @ weights / weights.sum())[:, None])

    @cached_property
    def whitened(self) -> Metric:
        """Correlations removed, which brings out groups that differ across the data's long axis."""
        points = self.plain.points
        _, spreads, axes = np.linalg.svd(points, full_matrices=False)
        return Metric(axes[spreads >= 1e-6 * spreads[0]])

    def partition(self, start: Start) -> Array:
        if self.k == 1:
            return np.ones((1, len(self.weights)))
        if start.number < K_MEANS_STARTS and start.number % 2 == 0:
            return self.k_means(start.rng)
        return (self.bare_seeds, self.neighbourhoods)[start.number // 2 % 2](start.rng)

    def k_means(self, rng: np.random.Generator) -> Array:
        return self._k_means(self.plain, rng, trials=4, rounds=5)

    def bare_seeds(self, rng: np.random.Generator) -> Array:
        return self._k_means(self.plain, rng, trials=1, rounds=0)

    def tightest_partition(self, start: Start) -> Array:
        """The best of several runs of k-means, one from Ward's tree."""
        # Scaling by the range keeps a rarely varying column from leading.
        metric = Metric(
            self.plain.points / np.maximum(np.ptp(self.plain.points, axis=1, keepdims=True), 1e-300)
        )
        guesses = [self._k_means(metric, start.rng, trials=4, rounds=0) for _ in range(CAREFUL_SEEDINGS)]
        guesses.append(self.ward(metric, start.rng, CAREFUL_TREE_ROWS))
        refined = [self._lloyd(metric, guess, CAREFUL_ROUNDS) for guess in guesses]
        return min(
            refined,
            key=lambda groups: metric.distances(self._centres(metric, groups)).min(axis=0) @ self.weights,
        )

    def _nearest(self, metric: Metric, centres: Array) -> Array:
        distances = metric.distances(centres)
        nearest = distances == distances.min(axis=0)
        return nearest / nearest.sum(axis=0)

    def _seeds(self, metric: Metric, rng: np.random.Generator, trials: int) -> Array:
        """k-means++: each seed is the best of `trials` rows, drawn by squared distance from those before."""
        seeds = [pick(self.weights, rng)[0]]
        closest = metric.distances(metric.points[:, seeds])[0]
        for _ in range(1, self.k):
            tried = pick(closest * self.weights, rng, trials)
            closer = np.minimum(metric.distances(metric.points[:, tried]), closest)
            best = (closer @ self.weights).argmin()
            seeds.append(tried[best])
            closest = closer[best]
        return metric.points[:, seeds]

    def _k_means(self, metric: Metric, rng: np.random.Generator, trials: int, rounds: int) -> Array:
        return self._lloyd(metric, self._nearest(metric, self._seeds(metric, rng, trials)), rounds)

    def _lloyd(self, metric: Metric, groups: Array, rounds: int) -> Array:
        for _ in range(rounds):
            groups = self._nearest(metric, self._centres(metric, groups))
        return groups

    def _centres(self, metric: Metric, groups: Array) -> Array:
        weighted = groups * self.weights
        return metric.points @ weighted.T / (weighted.sum(axis=1) + 1e-300)

    def ward(self, metric: Metric, rng: np.random.Generator, n_rows: int) -> Array:
        """Ward's clustering of a few rows. The others are in no group."""
        rows = rng.permutation(np.flatnonzero(self.weights))[:n_rows]
        groups = np.zeros((self.k, len(self.weights)))
        if len(rows) > 1:
            groups[fcluster(linkage(metric.points[:, rows].T, "ward"), self.k, "maxclust") - 1, rows] = 1
        return groups

    def neighbourhoods(self, rng: np.random.Generator) -> Array:
        """A neighbourhood around each seed, so that components begin with the data's local shape."""
        distances = self.whitened.distances(self._seeds(self.whitened, rng, trials=1))
        return self.nearest_rows(distances, int(len(self.weights) / self.k * rng.uniform(0.1, 0.5)))

    def nearest_rows(self, distances: Array, size: int) -> Array:
        size = min(max(size, 2 * len(self.plain.points) + 2), len(self.weights) // 2)
        return (distances <= np.partition(distances, size, axis=-1)[..., size, None]).astype(float)
