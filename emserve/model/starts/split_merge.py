"""Split-and-merge moves, after Ueda et al. (2000), made on an optimum's responsibilities."""

from functools import cached_property

import numpy as np

from emserve.model.family import Start
from emserve.model.starts.partitions import WeightedPoints, pick
from emserve.numerics.arrays import Array, normalize

PROBE_ROWS = 200
# Every third move thins the optimum's rows, and every fourth new component goes to a dense spot.
THINNED_EVERY, DENSE_EVERY = 3, 4
FEW_ROWS = 30  # for each component and feature. With more, no row can hold itself in a component


def posterior(log_joints: Array) -> Array:
    shares = np.fmax(log_joints, -1e300)[None]
    totals, _ = normalize(shares)
    return shares[0] / totals


def thinned(responsibilities: Array, rng: np.random.Generator) -> Array:
    """An optimum's own groups […, K, n], with most rows left out.

    In many dimensions a row stays in whichever component it has helped to shape. One that is left out can leave.
    """
    return responsibilities * (rng.random(responsibilities.shape[-1]) < rng.uniform(0.25, 0.6))


class SplitAndMerge:
    """Merges away components that the likelihood can spare, and puts new ones where the fit may be poor.

    From another size, that is as many of either as it takes. From the same size it is one of each, or a thinning.
    """

    def __init__(self, data: WeightedPoints, log_joints: Array) -> None:
        """`log_joints` [K, n] are log p(x, k) at the optimum."""
        self.data = data
        self.log_joints = np.fmax(log_joints, -1e300)
        self._log_density = self.log_joints.max(axis=0)
        owned = (self.log_joints == self._log_density) * data.weights
        sizes = owned.sum(axis=1) + 1e-300
        self._entropies = np.log(sizes) - (owned @ self._log_density) / sizes  # [K] of the components

    def partition(self, start: Start) -> Array:
        rng = start.rng
        k = self.data.k
        n_features, n_rows = self.data.plain.points.shape
        has_few_rows = n_rows < FEW_ROWS * k * n_features
        if len(self.log_joints) == k and has_few_rows and start.number % THINNED_EVERY == 0:
            return thinned(posterior(self.log_joints), rng)
        kept = np.arange(len(self.log_joints))
        while len(kept) > (k - 1 if len(self.log_joints) == k else k):
            is_first = len(kept) == len(self.log_joints)
            order = self._by_usefulness if is_first else self._least_useful_first(kept)
            kept = np.delete(kept, self._favouring_first(order, rng))
        guess = np.zeros((k, self.log_joints.shape[1]))
        guess[: len(kept)] = posterior(self.log_joints[kept])
        widest_first = np.argsort(-self._entropies[kept])
        for new in range(len(kept), k):
            if (start.number + new - len(kept)) % DENSE_EVERY == 2:
                neighbourhood = self.dense_spot(rng)
                guess *= 1 - neighbourhood
                guess[new] = neighbourhood
            else:
                split = self._favouring_first(widest_first, rng)
                widest_first = np.append(widest_first[widest_first != split], split)
                side = self._side(guess[split] * self.data.weights, rng)
                guess[new] = guess[split] * side
                guess[split] *= ~side
        return guess

    @cached_property
    def _by_usefulness(self) -> Array:
        return self._least_useful_first(np.arange(len(self.log_joints)))

    def _least_useful_first(self, kept: Array) -> Array:
        """By what the likelihood would lose without each."""
        log_joints = self.log_joints[kept]
        rows = np.arange(self.log_joints.shape[1])
        owners = log_joints.argmax(axis=0)
        best = log_joints.max(axis=0)
        log_joints[owners, rows] = -np.inf
        losses = np.minimum(best - log_joints.max(axis=0), 50) * self.data.weights
        return np.argsort(np.bincount(owners, losses, len(kept)))

    @staticmethod
    def _favouring_first(ranked: Array, rng: np.random.Generator) -> int:
        return int(ranked[pick(1 / np.arange(1, len(ranked) + 1), rng)[0]])

    def _side(self, members: Array, rng: np.random.Generator) -> Array:
        """Cut a group in two, halfway between two of its rows that tend to lie far apart."""
        metric = self.data.plain if rng.random() < 0.5 else self.data.whitened
        first = metric.distances(metric.points[:, pick(members, rng)])[0]
        return metric.distances(metric.points[:, pick(members * first, rng)])[0] < first

    def dense_spot(self, rng: np.random.Generator) -> Array:
        """The rows around a spot that is denser than the model says."""
        data = self.data
        metric = data.whitened
        spot = self._favouring_first(self._dense_spots, rng)
        size = int(len(data.weights) / data.k * np.exp(rng.uniform(-5, -1)))
        return data.nearest_rows(metric.distances(metric.points[:, [spot]])[0], size)

    @cached_property
    def _dense_spots(self) -> Array:
        """Rows, best first by how far their nearest-neighbour density exceeds the model's."""
        metric = self.data.whitened
        n = len(self.data.weights)
        probes = np.unique(np.linspace(0, n - 1, PROBE_ROWS).astype(int))
        neighbours = min(max(5, n // 200), n - 1)
        radii = np.partition(metric.distances(metric.points[:, probes]), neighbours, axis=1)[:, neighbours]
        excess = -len(metric.points) / 2 * np.log(radii + 1e-300) - self._log_density[probes]
        return probes[np.argsort(-excess)[:10]]
