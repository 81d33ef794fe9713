"""Guesses at which rows belong together, as responsibilities [K, n]: fresh ones, and moves from an optimum."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property

import numpy as np
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.optimize import linear_sum_assignment
from scipy.special import softmax

from emserve.numerics import cancellation
from emserve.numerics.arrays import Array
from emserve.search.family import Start

Partition = Callable[[Start], Array]

TREE_ROWS = 400
PROBE_ROWS = 200


def in_batches(partition: Partition, starts: Sequence[Start], size: int) -> Iterator[Array]:
    size = max(size, 1)
    for first in range(0, len(starts), size):
        cancellation.check()
        yield np.stack([partition(start) for start in starts[first : first + size]])


def agree_with_labels(guess: Array, labels: Array) -> Array:
    """Number the guessed groups after the known classes, and put labelled rows where they belong."""
    known = labels == np.arange(len(guess))[:, None]
    order = linear_sum_assignment(known @ guess.T, maximize=True)[1]
    return np.where(labels >= 0, known, guess[order])


def _pick(odds: Array, rng: np.random.Generator, count: int = 1) -> Array:
    cumulative = np.cumsum(odds)
    return np.minimum(np.searchsorted(cumulative, rng.random(count) * cumulative[-1], "right"), len(odds) - 1)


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
        self.weights, self.k = weights, k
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
        rng = start.rng
        if start.number in (1, 2):
            return self._tree(self.plain if start.number == 1 else self.whitened, rng)
        match start.number % 6:
            case 0:
                return self._k_means(self.plain, rng, trials=4, rounds=5)
            case 1:
                return self._k_means(self.plain, rng, trials=1, rounds=0)
            case 2:
                return rng.dirichlet(np.full(self.k, 0.5), len(self.weights)).T
            case 3:
                return self._k_means(self.whitened, rng, trials=2, rounds=2)
            case 4:
                return self._neighbourhoods(rng)
            case _:
                return self._nearest(self.plain, self.plain.points[:, _pick(self.weights, rng, self.k)])

    def _nearest(self, metric: Metric, centres: Array) -> Array:
        distances = metric.distances(centres)
        nearest = distances == distances.min(axis=0)
        return nearest / nearest.sum(axis=0)

    def _seeds(self, metric: Metric, rng: np.random.Generator, trials: int) -> Array:
        """k-means++: each seed is the best of `trials` rows, drawn by squared distance from those before."""
        seeds = [_pick(self.weights, rng)[0]]
        closest = metric.distances(metric.points[:, seeds])[0]
        for _ in range(1, self.k):
            tried = _pick(closest * self.weights, rng, trials)
            closer = np.minimum(metric.distances(metric.points[:, tried]), closest)
            best = np.argmin(closer @ self.weights)
            seeds.append(tried[best])
            closest = closer[best]
        return metric.points[:, seeds]

    def _k_means(self, metric: Metric, rng: np.random.Generator, trials: int, rounds: int) -> Array:
        groups = self._nearest(metric, self._seeds(metric, rng, trials))
        for _ in range(rounds):
            weighted = groups * self.weights
            groups = self._nearest(metric, metric.points @ weighted.T / (weighted.sum(axis=1) + 1e-300))
        return groups

    def _tree(self, metric: Metric, rng: np.random.Generator) -> Array:
        """Ward's clustering of a few rows; the others take no task."""
        rows = rng.permutation(np.flatnonzero(self.weights))[:TREE_ROWS]
        groups = np.zeros((self.k, len(self.weights)))
        if len(rows) > 1:
            groups[fcluster(linkage(metric.points[:, rows].T, "ward"), self.k, "maxclust") - 1, rows] = 1
        return groups

    def _neighbourhoods(self, rng: np.random.Generator) -> Array:
        """A neighbourhood around each seed, so that components begin with the data's local shape."""
        distances = self.whitened.distances(self._seeds(self.whitened, rng, trials=1))
        return self.nearest_rows(distances, int(len(self.weights) / self.k * rng.uniform(0.1, 0.5)))

    def nearest_rows(self, distances: Array, size: int) -> Array:
        size = min(max(size, 2 * len(self.plain.points) + 2), len(self.weights) // 2)
        return (distances <= np.partition(distances, size, axis=-1)[..., size, None]).astype(float)


class SplitAndMerge:
    """Each move frees one component, whose rows go to the others, and uses it where the fit may be poor."""

    def __init__(self, data: WeightedPoints, scores: Array) -> None:
        """`scores` [K, n] are log p(x, k) at the optimum."""
        self.data, self.scores = data, scores
        ordered = np.sort(scores, axis=0)
        self._log_density = ordered[-1]
        owned = (scores == ordered[-1]) * data.weights
        # What the likelihood would lose without each component, and how loosely each holds its rows.
        self._usefulness = owned @ np.minimum(ordered[-1] - ordered[-2], 50)
        self._looseness = -(owned @ ordered[-1]) / (owned.sum(axis=1) + 1e-300) + np.log(
            owned.sum(axis=1) + 1e-300
        )

    def partition(self, start: Start) -> Array:
        rng = start.rng
        freed = self._favouring_first(np.argsort(self._usefulness), rng)
        others = np.delete(np.arange(self.data.k), freed)
        guess = np.zeros_like(self.scores)
        guess[others] = softmax(np.maximum(self.scores[others], -1e300), axis=0)
        if start.number % 3 == 2:
            neighbourhood = self._neighbourhood(rng, dense=start.number % 2 == 0)
            guess *= 1 - neighbourhood
            guess[freed] = neighbourhood
        else:
            split = self._favouring_first(others[np.argsort(-self._looseness[others])], rng)
            side = self._side(guess[split] * self.data.weights, rng)
            guess[freed] = guess[split] * side
            guess[split] *= ~side
        return guess

    @staticmethod
    def _favouring_first(ranked: Array, rng: np.random.Generator) -> int:
        return int(ranked[_pick(1 / np.arange(1, len(ranked) + 1), rng)[0]])

    def _side(self, members: Array, rng: np.random.Generator) -> Array:
        """Cut a group in two: between two of its rows, or into a core and a halo."""
        metric = self.data.plain if rng.random() < 0.5 else self.data.whitened
        if rng.random() < 0.2:
            distances = metric.distances((metric.points @ members / (members.sum() + 1e-300))[:, None])[0]
            return distances < distances[_pick(members, rng)[0]]
        first = metric.distances(metric.points[:, _pick(members, rng)])[0]
        return metric.distances(metric.points[:, _pick(members * first, rng)])[0] < first

    def _neighbourhood(self, rng: np.random.Generator, dense: bool) -> Array:
        """The rows around a spot that is denser than the model says, or around a row that it fits badly."""
        data, metric = self.data, self.data.whitened
        if dense:
            spot = self._favouring_first(self._dense_spots, rng)
        else:
            spot = self._favouring_first(
                np.argsort(np.where(data.weights > 0, self._log_density, np.inf)), rng
            )
        size = int(len(data.weights) / data.k * np.exp(rng.uniform(-5, -1)))
        return data.nearest_rows(metric.distances(metric.points[:, [spot]])[0], size)

    @cached_property
    def _dense_spots(self) -> Array:
        """Rows, best first by how far their nearest-neighbour density exceeds the model's."""
        metric, n = self.data.whitened, len(self.data.weights)
        probes = np.unique(np.linspace(0, n - 1, PROBE_ROWS).astype(int))
        neighbours = min(max(5, n // 200), n - 1)
        radii = np.partition(metric.distances(metric.points[:, probes]), neighbours, axis=1)[:, neighbours]
        excess = -len(metric.points) / 2 * np.log(radii + 1e-300) - self._log_density[probes]
        return probes[np.argsort(-excess)[:10]]
