"""Counts that vary more than a Poisson's: the mean is μ, and the variance μ + μ² / r, with r the dispersion."""

import numpy as np

from emserve.distributions.column import ColumnGroup
from emserve.distributions.distinct_cells import DistinctCells
from emserve.distributions.exponential_family import MIN_POISSON_RATE
from emserve.distributions.newton_columns import Derivatives, NewtonColumns
from emserve.em.data import Rows
from emserve.numerics import special
from emserve.numerics.arrays import Array, Parameters, standardized

MIN_DISPERSION = 1e-6
MAX_DISPERSION = 1e6  # times the column's mean, if that is above 1: as good as Poisson


class NegativeBinomial(NewtonColumns):
    fields = ("mean", "dispersion")

    def __init__(self, group: ColumnGroup) -> None:
        super().__init__(group)
        self.bounds[0] = np.log([MIN_POISSON_RATE, MIN_DISPERSION])
        self.bounds[1, :, 1] = np.log(MAX_DISPERSION * np.maximum(self.means, 1))

    def evaluate(self, parameters: Parameters, cells: DistinctCells) -> tuple[Array, Derivatives]:
        arguments = cells.spread(parameters["mean"]), cells.spread(parameters["dispersion"]), cells.values
        return (
            special.negative_binomial_log_density(*arguments),
            lambda: special.negative_binomial_derivatives(*arguments),
        )

    def embed(self, rows: Rows) -> Array:
        return standardized(np.log1p(self.cells(rows)))

    def pooled_estimate(self) -> Parameters:
        means = np.maximum(self.means, 0.01)
        dispersions = np.clip((means / self.scales) ** 2, 0.1, 10)
        return {"mean": self.for_all(means), "dispersion": self.for_all(dispersions)}

    def component_means(self, parameters: Parameters) -> Array:
        return parameters["mean"][0]

    def cdf(self, parameters: Parameters, column: int, values: Array) -> Array:
        means, dispersions = self.fields_of(parameters, column)
        return special.negative_binomial_cdf(means, dispersions, values)

    def sample(self, parameters: Parameters, components: Array, rng: np.random.Generator) -> Array:
        means, dispersions = self.fields_by_row(parameters, components)
        return rng.poisson(rng.gamma(dispersions, means / dispersions)).astype(float)
