"""Split-and-merge moves, after Ueda et al. (2000), made on an optimum's responsibilities."""

from functools import cached_property

import numpy as np
from scipy.special import softmax

from emserve.numerics.arrays import Array
from emserve.search.family import Start
from emserve.search.partitions import WeightedPoints, pick

PROBE_ROWS = 200
# How the freed component is used, in turn.
STRATEGIES = ("split", "split", "dense spot", "split", "split", "worst row")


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
        if (strategy := STRATEGIES[start.number % len(STRATEGIES)]) != "split":
            neighbourhood = self._neighbourhood(rng, dense=strategy == "dense spot")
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
        return int(ranked[pick(1 / np.arange(1, len(ranked) + 1), rng)[0]])

    def _side(self, members: Array, rng: np.random.Generator) -> Array:
        """Cut a group in two: between two of its rows, or into a core and a halo."""
        metric = self.data.plain if rng.random() < 0.5 else self.data.whitened
        if rng.random() < 0.2:
            distances = metric.distances((metric.points @ members / (members.sum() + 1e-300))[:, None])[0]
            return distances < distances[pick(members, rng)[0]]
        first = metric.distances(metric.points[:, pick(members, rng)])[0]
        return metric.distances(metric.points[:, pick(members * first, rng)])[0] < first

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
