"""Columns that are exactly 0 with the probability π, and otherwise Poisson or lognormal.

Given the class, both have sufficient statistics, so the M-step is exact and needs no second latent variable.
"""

from dataclasses import replace
from typing import Any

import numpy as np
from scipy.special import ndtr, pdtr

from emserve.distributions.collapse import fewest_counts
from emserve.distributions.column import ColumnGroup
from emserve.distributions.exponential_family import MIN_POISSON_RATE, ExponentialFamily
from emserve.distributions.univariate_normal import Gaussian
from emserve.em.component import Accumulate
from emserve.em.data import Rows, Variable
from emserve.em.many_densities import LinearForm, Terms, by_set
from emserve.em.parameters import ParameterSpec
from emserve.numerics import special
from emserve.numerics.arrays import Array, Parameters, Statistics, Sums, standardized, weigh_rows
from emserve.numerics.simplex import PROBABILITY_FLOOR

ZERO = "zero_probability"
NEWTON_STEPS = 6


def _within_floors(probabilities: Array) -> Array:
    return np.clip(probabilities, PROBABILITY_FLOOR, 1 - PROBABILITY_FLOOR)


def _positive_quantiles(variable: Variable) -> Array:
    return np.array([value for value in variable.quantiles if value > 0] or [1.0])


class ZeroInflatedPoisson(ExponentialFamily):
    """P(0) = π + (1 − π) exp −λ.  The features are 1 and x, both only where x > 0."""

    fields = (ZERO, "rate")

    def __init__(self, group: ColumnGroup) -> None:
        super().__init__(group)
        self.units = np.array([np.median(_positive_quantiles(variable)) for variable in self.variables])
        self.specs[ZERO] = replace(self.specs[ZERO], constraint="probability")

    def _features(self, x: Array) -> tuple[list[Array], Array]:
        units = self.units[:, None]
        positive = x > 0
        return [positive, positive * (x - units)], positive * special.poisson_log_density(np.log(units), x)

    def _coefficients(self, parameters: Parameters) -> list[Array]:
        zero = parameters[ZERO]
        ratios = parameters["rate"] / self.units
        of_zero, logs = np.log(zero + (1 - zero) * np.exp(-parameters["rate"])), np.log(ratios)
        return [of_zero, np.log1p(-zero) + self.units * (logs - (ratios - 1)) - of_zero, logs]

    def convert_statistics(self, statistics: Statistics, source: Any) -> Statistics:
        """The units come from the quantiles."""
        sums = statistics["sums"].copy()
        m = self.shape[1]
        positive, excesses = sums[..., m : 2 * m], sums[..., 2 * m : 3 * m]
        totals = excesses + positive * source.units
        changes = positive * (self.units - source.units)
        sums[..., -2] += (totals * np.log(self.units / source.units) - changes).sum(axis=-1)
        excesses -= changes
        return {"sums": sums}

    def _estimate(self, averages: Array, previous: Parameters) -> Parameters:
        positive = averages[0]
        means = averages[1] + self.units * averages[0]
        # The positive cells' mean is λ / (1 − exp −λ). From above the root, Newton's method cannot overshoot.
        positive_means = np.fmax(means / positive, 1 + MIN_POISSON_RATE)
        rates = np.minimum(positive_means, 2 * (positive_means - 1))
        for _ in range(NEWTON_STEPS):
            rates -= (rates + positive_means * np.expm1(-rates)) / (1 - positive_means * np.exp(-rates))
        zero = 1 + positive / np.expm1(-rates)
        # With no more zeros than a Poisson has, the best is that Poisson.
        estimate = self.project({ZERO: zero, "rate": np.where(zero > 0, rates, means)})
        return self._better(estimate, previous, averages, estimate[ZERO] != zero)

    def embed(self, rows: Rows) -> Array:
        return standardized(np.sqrt(self.cells(rows)))

    def pooled_estimate(self) -> Parameters:
        return {ZERO: self.for_all(np.array(0.5)), "rate": self.for_all(self.units)}

    def project(self, parameters: Parameters) -> Parameters:
        return {
            ZERO: _within_floors(parameters[ZERO]),
            "rate": np.maximum(parameters["rate"], MIN_POISSON_RATE),
        }

    def component_means(self, parameters: Parameters) -> Array:
        return (1 - parameters[ZERO][0]) * parameters["rate"][0]

    def cdf(self, parameters: Parameters, column: int, values: Array) -> Array:
        zero, rates = self.fields_of(parameters, column)
        return np.where(values < 0, 0, zero + (1 - zero) * pdtr(np.floor(values), rates))

    def sample(self, parameters: Parameters, components: Array, rng: np.random.Generator) -> Array:
        zero, rates = self.fields_by_row(parameters, components)
        return np.where(rng.random(zero.shape) < zero, 0.0, rng.poisson(rates))


def _on_log_scale(variable: Variable) -> Variable:
    """The column of the positive cells' logarithms, whose step is smallest at the largest cell."""
    values = _positive_quantiles(variable)
    logs = np.log(values)
    step = np.log1p(variable.step / values.max())
    return replace(variable, centre=logs.mean(), mean=0.0, scale=max(logs.std(), 0.1), step=step)


class ZeroInflatedLognormal(Gaussian):
    """A Gaussian column of logarithms, in which a 0 is missing, times a yes or no: whether the cell is 0."""

    fields = (ZERO, "log_mean", "log_variance")

    def __init__(self, group: ColumnGroup) -> None:
        super().__init__(group._replace(variables=[_on_log_scale(variable) for variable in group.variables]))
        self.centres = np.array([variable.centre for variable in self.variables])
        self.specs = {ZERO: ParameterSpec(self.shape, "probability", int(np.prod(self.shape))), **self.specs}
        self.cost = self.cost.plus(self.cost.width, self.cost.row)

    def cells(self, rows: Rows) -> Array:
        values = super().cells(rows)
        return np.log(np.where(values > 0, values, np.nan)) - self.centres[:, None]

    def embed(self, rows: Rows) -> Array:
        values = super().cells(rows)
        return standardized(np.concatenate([np.sign(values), self.cells(rows)]))

    def pack(self, rows: Rows) -> Any:
        """With features: 1 where a cell is 0, 1 where it is positive, and the row's log-Jacobian."""
        values = super().cells(rows)
        log_jacobian = -np.log(np.where(values > 0, values, 1)).sum(axis=0, keepdims=True)
        return super().pack(rows), np.concatenate([values == 0, values > 0, log_jacobian])

    def _coefficients(self, parameters: Parameters) -> Array:
        zero = parameters[ZERO]
        return np.concatenate([np.log(zero), np.log1p(-zero), np.ones_like(zero[..., :1])], axis=-1)

    def prepare(self, parameters: Parameters, offsets: Array) -> Any:
        return super().prepare(parameters, offsets), self._coefficients(parameters)

    def log_density(self, prepared: Any, block: Any) -> tuple[Array, Accumulate]:
        normal, moments = super().log_density(prepared[0], block[0])
        return normal + prepared[1] @ block[1], lambda responsibilities: {
            **moments(responsibilities),
            "features": weigh_rows(responsibilities, block[1]),
        }

    def linear_form(self, rows: Rows, n_sets: int) -> LinearForm | None:
        def terms(parameters: Parameters, sets: Array) -> Terms:
            return self._coefficients(parameters), lambda totals: {"features": totals}

        normal = super().linear_form(rows, n_sets)
        return normal and LinearForm.joined([normal, LinearForm(by_set(self.pack(rows)[1], n_sets), terms)])

    def finalize_statistics(self, parameters: Parameters, sums: Sums) -> Statistics:
        return super().finalize_statistics(parameters, sums) | {"features": sums["features"]}

    def convert_statistics(self, statistics: Statistics, source: Any) -> Statistics:
        """The centres come from the quantiles."""
        return {"centres": statistics["centres"] + (source.centres - self.centres)}

    def m_step(self, statistics: Statistics, previous: Parameters) -> Parameters:
        zeros, others = np.split(statistics["features"][..., :-1] + 0.5 * bool(self.prior), 2, axis=-1)
        zero = np.where(zeros + others > 0, _within_floors(zeros / (zeros + others)), previous[ZERO])
        return {ZERO: zero, **super().m_step(statistics, previous)}

    def expected_log_density(self, statistics: Statistics, parameters: Parameters) -> Array:
        of_zeros = (statistics["features"] * self._coefficients(parameters)).sum(axis=(1, 2))
        return super().expected_log_density(statistics, parameters) + of_zeros

    def log_prior(self, parameters: Parameters) -> Array:
        """The pseudo-row is half 0."""
        of_zeros = self._coefficients(parameters)[..., :-1].sum(axis=(1, 2)) / 2
        return super().log_prior(parameters) + of_zeros * bool(self.prior)

    def pooled_estimate(self) -> Parameters:
        return {ZERO: self.for_all(np.array(0.5)), **super().pooled_estimate()}

    def project(self, parameters: Parameters) -> Parameters:
        return {ZERO: _within_floors(parameters[ZERO]), **super().project(parameters)}

    def variance_rows(self, statistics: Statistics) -> Array:
        return fewest_counts(statistics["sizes"], statistics["counts"])

    def component_means(self, parameters: Parameters) -> Array:
        zero, means, variances = (parameters[field][0] for field in self.fields)
        return (1 - zero) * np.exp(means + self.centres + variances / 2)

    def cdf(self, parameters: Parameters, column: int, values: Array) -> Array:
        zero, means, variances = self.fields_of(parameters, column)
        z = (np.log(np.maximum(values, 0)) - self.centres[column] - means) / np.sqrt(variances)
        return np.where(values < 0, 0, zero + (1 - zero) * ndtr(z))

    def sample(self, parameters: Parameters, components: Array, rng: np.random.Generator) -> Array:
        zero, means, variances = self.fields_by_row(parameters, components)
        positive = rng.lognormal(means + self.centres[:, None], np.sqrt(variances))
        return np.where(rng.random(zero.shape) < zero, 0.0, positive)
