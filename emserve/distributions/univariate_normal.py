"""Gaussian columns, x | k ~ N(μ_k, σ²_k), and lognormal ones, whose cells arrive as logarithms."""

import numpy as np
from scipy.special import ndtr

from emserve.distributions.collapse import FEWEST_ROWS, Collapsible
from emserve.distributions.column import ColumnGroup
from emserve.distributions.gaussian import e_step
from emserve.distributions.gaussian.covariance_structures import expected_log_density
from emserve.distributions.gaussian.linear_forms import normal_form
from emserve.distributions.variance_prior import VariancePrior
from emserve.em.component import Accumulate
from emserve.em.data import Rows
from emserve.em.many_densities import LinearForm
from emserve.em.means import normal_means
from emserve.em.model import Cost
from emserve.em.parameters import ParameterSpec
from emserve.em.prior import log_variance_prior
from emserve.numerics.arrays import Array, Parameters, Statistics, Sums


class Gaussian(VariancePrior, Collapsible):
    fields: tuple[str, ...] = ("mean", "variance")

    def __init__(self, group: ColumnGroup) -> None:
        super().__init__(group)
        variables, k = group.variables, group.k
        m = len(variables)
        centres = np.array([variable.centre for variable in variables])
        self._mean, self._variance = self.fields[-2:]
        self.specs = {
            self._mean: ParameterSpec(self.shape, "real", k * m, self.scales, centres),
            self._variance: ParameterSpec(self.shape, "positive", k * m, self.scales**2),
        }
        self.variance_specs = [self._variance]
        self.cost = Cost(3 * m, 2 * m * (0.7 + k / 8))

    def pack(self, rows: Rows) -> e_step.NormalBlock:
        return e_step.pack(self.cells(rows), diagonal=True)

    def pooled_estimate(self) -> Parameters:
        variances = np.maximum(self.scales**2, 2 * self.floors)
        return {self._mean: self.for_all(self.means), self._variance: self.for_all(variances)}

    def project(self, parameters: Parameters) -> Parameters:
        return {
            self._mean: parameters[self._mean],
            self._variance: np.maximum(parameters[self._variance], self.floors),
        }

    def prepare(self, parameters: Parameters, offsets: Array) -> e_step.Prepared:
        return e_step.prepare(parameters[self._mean], parameters[self._variance], offsets)

    def log_density(self, prepared: e_step.Prepared, block: e_step.NormalBlock) -> tuple[Array, Accumulate]:
        evaluation = e_step.Evaluation(prepared, block)
        return evaluation.log_densities(), evaluation.moments

    def linear_form(self, rows: Rows, n_sets: int) -> LinearForm | None:
        return normal_form(self.cells(rows), n_sets, True, (self._mean, self._variance))

    def finalize_statistics(self, parameters: Parameters, sums: Sums) -> Statistics:
        return e_step.finalize_statistics(parameters[self._mean], sums)

    def pool_statistics(self, statistics: Statistics, earlier: Statistics) -> Statistics:
        return e_step.pool_statistics(statistics, earlier)

    def log_prior(self, parameters: Parameters) -> Array:
        if self.prior is None:
            return super().log_prior(parameters)
        return log_variance_prior(parameters[self._variance], self._prior_scales)

    def m_step(self, statistics: Statistics, previous: Parameters) -> Parameters:
        return {self._mean: statistics["centres"]} | self._variances(
            statistics, statistics["scatters"], previous
        )

    def _variances(self, statistics: Statistics, scatters: Array, previous: Parameters) -> Parameters:
        counts = statistics["counts"]
        if self.prior:
            counts = counts + 1
            scatters = scatters + self._prior_scales
        variances = np.where(counts > 0, scatters / counts, previous[self._variance])
        return {self._variance: np.maximum(variances, self.floors)}

    def fit_variances(self, statistics: Statistics, parameters: Parameters) -> Parameters:
        return self._variances(
            statistics, e_step.scatters_about(statistics, parameters[self._mean]), parameters
        )

    def q_terms(self) -> dict[str, Array | int]:
        terms = super().q_terms()
        return terms | {self._variance: terms[self._variance] + self.shape[0] * self.shape[1]}

    def expected_log_density(self, statistics: Statistics, parameters: Parameters) -> Array:
        scatters = e_step.scatters_about(statistics, parameters[self._mean])
        return expected_log_density(statistics["counts"], scatters, parameters[self._variance])

    def collapsed(self, statistics: Statistics, parameters: Parameters) -> Array:
        # A prior lifts the variance off the floor, however many rows share one value.
        if self.prior and self._variance not in self.constrained:
            counts = statistics["counts"]
            return (statistics["scatters"] <= counts * self.floors) & (np.round(counts) >= FEWEST_ROWS)
        # A class that never has a cell in the column, as beside a point mass, has no use for its variance.
        return (parameters[self._variance] <= self.floors) & (np.round(statistics["counts"]) > 0)

    def component_means(self, parameters: Parameters) -> Array:
        return parameters[self._mean][0]

    def class_means(self, parameters: Parameters) -> Array:
        return normal_means(self.variables, self.component_means(parameters), parameters[self._variance][0])

    def cdf(self, parameters: Parameters, column: int, values: Array) -> Array:
        means, variances = self.fields_of(parameters, column)
        return ndtr((values - means) / np.sqrt(variances))

    def sample(self, parameters: Parameters, components: Array, rng: np.random.Generator) -> Array:
        means, variances = self.fields_by_row(parameters, components)
        return rng.normal(means, np.sqrt(variances))


class Lognormal(Gaussian):
    fields = ("log_mean", "log_variance")
