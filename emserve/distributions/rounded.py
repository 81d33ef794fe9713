"""Columns whose cells stand for intervals. A cell has the probability F(upper) − F(lower), which is at most 1.

So no class can gain by collapsing onto one value. The parameters are those of the quantity before rounding, which
the variable's `inner` describes. A censored cell says that the duration is at least the cell.
"""

from abc import abstractmethod
from typing import Any

import numpy as np
from scipy.special import log_ndtr

from emserve.distributions.column import ColumnGroup
from emserve.distributions.distinct_cells import DistinctCells
from emserve.distributions.durations import MAX_LOG_HAZARD, CensoredLognormal, LogLocationScale, Weibull
from emserve.distributions.exponential_family import MIN_HAZARD
from emserve.distributions.newton_columns import Derivatives, NewtonColumns
from emserve.em.data import Rows, Variable
from emserve.em.means import in_data_units, normal_means
from emserve.errors import Notice
from emserve.numerics.arrays import LOG_2PI, Array, Parameters, Statistics

# Of a step. A narrower class lies within one interval all the same.
LEAST_SCALE = 0.05


class Rounded(NewtonColumns):
    """Its subclass also inherits the distribution of the quantity before rounding, on that quantity's scale."""

    def __init__(self, group: ColumnGroup) -> None:
        self.inner = [variable.inner or variable for variable in group.variables]
        super().__init__(group._replace(variables=self.inner))
        self.variables = group.variables
        self.prefix = group.prefix
        self.intervals = [variable.interval for variable in group.variables if variable.interval]
        self.widths = np.array([interval.width for interval in self.intervals])
        self.below = np.array([interval.below for interval in self.intervals])
        self.origins_of_steps = np.array([interval.origin for interval in self.intervals])

    def cells(self, rows: Rows) -> Array:
        """A point within each interval, on the inner scale."""
        cells = super().cells(rows)
        lower = cells - self.below[:, None]
        lower = np.where([[_is_positive(inner)] for inner in self.inner], np.maximum(lower, 0), lower)
        middles = (lower + cells + (self.widths - self.below)[:, None]) / 2
        return np.stack([inner.encode(row) for inner, row in zip(self.inner, middles, strict=True)])

    def block_of(self, cells: DistinctCells) -> DistinctCells:
        """With their intervals' ends on the inner scale."""
        lower = np.where(cells.censored, cells.values, cells.values - cells.spread(self.below))
        cells.ends = np.stack([lower, np.where(cells.censored, np.inf, lower + cells.spread(self.widths))])
        columns = np.broadcast_to(cells.spread(np.arange(len(self.inner))), lower.shape)
        for column, inner in enumerate(self.inner):
            cells.ends[:, columns == column] = inner.encode(cells.ends[:, columns == column])
        return cells

    def degenerate(self, statistics: Statistics, parameters: Parameters) -> Array:
        return np.zeros(len(statistics["counts"]), dtype=bool)

    def diagnose(self, statistics: Statistics, parameters: Parameters) -> list[Notice]:
        return self.without_events(statistics["exact_counts"])

    @abstractmethod
    def inner_means(self, parameters: Parameters) -> Array:
        """[K, m] as em/means.py holds them."""

    @abstractmethod
    def inner_cdf(self, parameters: Parameters, column: int, values: Array) -> Array: ...

    @abstractmethod
    def inner_sample(self, parameters: Parameters, components: Array, rng: np.random.Generator) -> Array: ...

    def class_means(self, parameters: Parameters) -> Array:
        """Rounding up adds half a step on average, and rounding down takes it away."""
        means = in_data_units(self.inner, self.inner_means(parameters)) + self.below - self.widths / 2
        return np.where([_is_positive(inner) for inner in self.inner], np.maximum(means, 0), means)

    def component_means(self, parameters: Parameters) -> Array:
        return self.class_means(parameters)

    def cdf(self, parameters: Parameters, column: int, values: Array) -> Array:
        width, below, origin = self.intervals[column]
        last_cell = origin + width * np.floor((values - origin) / width)
        return self.inner_cdf(parameters, column, self.inner[column].encode(last_cell - below + width))

    def sample(self, parameters: Parameters, components: Array, rng: np.random.Generator) -> Array:
        exact = in_data_units(self.inner, self.inner_sample(parameters, components, rng).T)
        steps = np.floor((exact + self.below - self.origins_of_steps) / self.widths)
        return (self.origins_of_steps + self.widths * steps).T


def _is_positive(variable: Variable) -> bool:
    return variable.transform == "log" or variable.domain != "real"


class RoundedLocationScale(Rounded, LogLocationScale):
    @abstractmethod
    def standard_terms(self, z: Array) -> tuple[Array, Array, Array, Array]:
        """log G(z), log (1 − G(z)), log g(z), and the derivative of that."""

    def scale_range(self) -> Array:
        least = LEAST_SCALE * np.sqrt(12 * self.floors / self.standard_variance)
        return np.stack([least, super().scale_range()[1]])

    def evaluate(self, parameters: Parameters, cells: Any) -> tuple[Array, Derivatives]:
        locations, scales = map(cells.spread, self.location_and_scale(parameters))
        ends = cells.ends[:, None, None]
        is_finite = np.isfinite(ends)
        z = np.where(is_finite, (ends - locations) / scales, 0)  # [2, S, K, u]
        log_cdf, log_survival, log_density, slopes = self.standard_terms(z)
        log_cdf = np.where(is_finite, log_cdf, np.where(ends > 0, 0, -np.inf))
        log_survival = np.where(is_finite, log_survival, np.where(ends > 0, -np.inf, 0))
        # In the upper tail the two ends' shares below them are both nearly 1, so the shares above them are used.
        is_high = log_survival[0] < log_cdf[0]
        larger = np.where(is_high, log_survival[0], log_cdf[1])
        smaller = np.where(is_high, log_survival[1], log_cdf[0])
        logs = larger + np.log(np.maximum(-np.expm1(smaller - larger), 1e-300))

        def derivatives() -> tuple[list[Array], list[Array]]:
            ratios = np.where(is_finite, np.exp(np.minimum(log_density - logs, MAX_LOG_HAZARD)), 0)

            def across(terms: Array | float) -> Array:
                lower, upper = ratios * terms
                return upper - lower

            # In μ / σ and log σ.
            of_location, of_scale = -across(1.0), -across(z)
            second = [
                across(slopes) - of_location**2,
                across(z * slopes + 1) - of_location * of_scale,
                across(z * (z * slopes + 1)) - of_scale**2,
            ]
            return self.in_own_coordinates([of_location, of_scale], second)

        return logs, derivatives

    def inner_means(self, parameters: Parameters) -> Array:
        return LogLocationScale.class_means(self, parameters)

    def inner_cdf(self, parameters: Parameters, column: int, values: Array) -> Array:
        return LogLocationScale.cdf(self, parameters, column, values)

    def inner_sample(self, parameters: Parameters, components: Array, rng: np.random.Generator) -> Array:
        return LogLocationScale.sample(self, parameters, components, rng)


class RoundedWeibull(RoundedLocationScale, Weibull):
    def standard_terms(self, z: Array) -> tuple[Array, Array, Array, Array]:
        hazards = np.exp(np.minimum(z, MAX_LOG_HAZARD))
        log_cdf = np.where(z < -30, z, np.log(-np.expm1(-np.maximum(hazards, 1e-300))))
        return log_cdf, -hazards, np.minimum(z, MAX_LOG_HAZARD) - hazards, 1 - hazards


class RoundedLognormal(RoundedLocationScale, CensoredLognormal):
    def standard_terms(self, z: Array) -> tuple[Array, Array, Array, Array]:
        return log_ndtr(z), log_ndtr(-z), -(z * z + LOG_2PI) / 2, -z


class RoundedGaussian(RoundedLognormal):
    fields = ("mean", "variance")
    real_fields = ("mean",)

    def __init__(self, group: ColumnGroup) -> None:
        super().__init__(group)
        self.bounds[1] = np.inf  # the cells are no logarithms, so they may be of any size

    def inner_means(self, parameters: Parameters) -> Array:
        return normal_means(self.inner, parameters["mean"][0], parameters["variance"][0])


class RoundedExponential(Rounded):
    """log P = −λ a + log (1 − exp −λ w),  for an interval from a of width w."""

    fields = ("rate",)

    def __init__(self, group: ColumnGroup) -> None:
        super().__init__(group)
        self.typical = np.maximum(self.means, self.widths)
        self.bounds[..., 0] = np.log([MIN_HAZARD / self.typical, 1 / (LEAST_SCALE * self.widths)])

    def evaluate(self, parameters: Parameters, cells: Any) -> tuple[Array, Derivatives]:
        rates = cells.spread(parameters["rate"])
        lower, upper = np.maximum(cells.ends, 0)
        before = rates * lower
        within = np.minimum(rates * (upper - lower), MAX_LOG_HAZARD)

        def derivatives() -> tuple[list[Array], list[Array]]:
            ratios = within / np.expm1(within)
            return [ratios - before], [ratios * (1 - within - ratios) - before]

        return np.log(-np.expm1(-within)) - before, derivatives

    def pooled_estimate(self) -> Parameters:
        return {"rate": self.for_all(1 / self.typical)}

    def inner_means(self, parameters: Parameters) -> Array:
        return 1 / parameters["rate"][0]

    def inner_cdf(self, parameters: Parameters, column: int, values: Array) -> Array:
        return -np.expm1(-self.fields_of(parameters, column)[0] * np.maximum(values, 0))

    def inner_sample(self, parameters: Parameters, components: Array, rng: np.random.Generator) -> Array:
        return rng.exponential(self.inner_means(parameters)[components].T)
