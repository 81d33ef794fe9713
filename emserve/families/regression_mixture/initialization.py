"""Guesses at which rows lie along one line."""

import numpy as np

from emserve.distributions.regression.base import Regression
from emserve.em.data import Rows
from emserve.families.composition import Composition, PartitionInitializer
from emserve.numerics.arrays import Array
from emserve.search.family import Start

CLUSTER_EVERY = 3  # starts; the others are lines through a few random rows


class RegressionInitializer(PartitionInitializer):
    def __init__(self, family: Composition, rows: Rows) -> None:
        super().__init__(family, rows.select(rows.weights > 0))

    def partition(self, start: Start) -> Array:
        if start.number == 0 or self.family.n_components == 1:
            return self._residual_quantile_groups()
        if start.number % CLUSTER_EVERY:
            return self._few_rows(start.rng)
        return super().partition(Start(start.number // CLUSTER_EVERY - 1, start.rng))

    def _residual_quantile_groups(self) -> Array:
        """Equal shares of the rows, from those furthest below the common line to those furthest above."""
        order, weights, k = (
            np.argsort(self.points.plain.points[0]),
            self.rows.weights,
            self.family.n_components,
        )
        ranks = np.empty(len(order))
        ranks[order] = (np.cumsum(weights[order]) - weights[order] / 2) / weights.sum()
        return (np.minimum((ranks * k).astype(int), k - 1) == np.arange(k)[:, None]).astype(float)

    def _few_rows(self, rng: np.random.Generator) -> Array:
        """Large random groups would all give nearly the same line."""
        emission, weights = self.family.emission, self.rows.weights
        assert isinstance(emission, Regression)
        count = int((len(emission.design.terms) + 1) * np.exp(rng.uniform(0, 1.5))) * emission.rows_per_term
        return rng.multinomial(count, weights / weights.sum(), emission.n_components) / weights
