"""Durations whose logarithms have a location and a scale: the Weibull, and the lognormal under censoring.

Cells arrive as centred logarithms. A right-censored one has the survival function S(z) in place of the density.
"""

from abc import abstractmethod

import numpy as np
from scipy.special import erfcx, gammaln, log_ndtr, ndtr

from emserve.distributions.column import ColumnDistribution, ColumnGroup
from emserve.distributions.distinct_cells import DistinctCells
from emserve.distributions.location_scale import LocationScale, location_scale_derivatives
from emserve.distributions.newton_columns import Derivatives
from emserve.distributions.univariate_normal import Lognormal
from emserve.errors import Notice
from emserve.numerics.arrays import LOG_2PI, Array, Parameters, Statistics

# Of σ. Below the first, the rounding of a logarithm could break the bound.
MIN_SCALE, MAX_SCALE = 1e-6, 100.0
FARTHEST = 50.0  # from μ to the mean logarithm, in units of 1 + their deviation: where no event is ever seen
MAX_LOG_HAZARD = 100.0  # the density is 0 long before, and sums stay finite


class LogLocationScale(LocationScale):
    def __init__(self, group: ColumnGroup) -> None:
        super().__init__(group)
        self.origins = self.centres * (self.fields[self.location_place] not in self.real_fields)
        self.bounds[1, :, self.location_place] = self.origins + np.minimum(FARTHEST * (1 + self.scales), 300)

    @abstractmethod
    def standard(self, z: Array, censored: Array) -> Array:
        """log g(z), or log S(z) where censored."""

    @abstractmethod
    def standard_derivatives(self, z: Array, censored: Array) -> tuple[Array, Array]: ...

    @abstractmethod
    def standard_cdf(self, z: Array) -> Array: ...

    @abstractmethod
    def standard_sample(self, shape: tuple[int, ...], rng: np.random.Generator) -> Array: ...

    @abstractmethod
    def log_standard_mean(self, scales: Array) -> Array:
        """log E exp(σ z)"""

    def scale_range(self) -> Array:
        least = np.maximum(np.sqrt(self.floors / self.standard_variance), MIN_SCALE)
        return np.stack([least, np.maximum(least, MAX_SCALE)])

    def location_and_scale(self, parameters: Parameters) -> tuple[Array, Array]:
        """[S, K, m] μ and σ of the centred logarithms."""
        coordinates = self.coordinates(parameters)
        return coordinates[..., self.location_place] - self.origins, self.scale_at(coordinates)

    def in_own_coordinates(self, first: list[Array], second: list[Array]) -> tuple[list[Array], list[Array]]:
        """From derivatives in μ / σ and log σ."""
        if self.scale_power < 0:  # the coordinates are then −log σ and μ
            return [-first[1], first[0]], [second[2], -second[1], second[0]]
        return first, second

    def evaluate(self, parameters: Parameters, cells: DistinctCells) -> tuple[Array, Derivatives]:
        locations, scales = self.location_and_scale(parameters)
        z = (cells.values - cells.spread(locations)) / cells.spread(scales)
        censored = cells.censored

        def derivatives() -> tuple[list[Array], list[Array]]:
            first, second = location_scale_derivatives(z, *self.standard_derivatives(z, censored), ~censored)
            return self.in_own_coordinates(first, second)

        # Every row is given its logarithms' Jacobian. A censored cell has a probability, so that is taken back.
        constants = np.where(
            censored, cells.values + cells.spread(self.centres), -cells.spread(np.log(scales))
        )
        return self.standard(z, censored) + constants, derivatives

    def pooled_estimate(self) -> Parameters:
        coordinates = np.empty((1, *self.shape, 2))
        coordinates[..., self.location_place] = self.origins
        coordinates[..., self.scale_place] = self.scale_power * np.log(self.scales)
        return self.project(self.parameters_at(coordinates))

    def diagnose(self, statistics: Statistics, parameters: Parameters) -> list[Notice]:
        return super().diagnose(statistics, parameters) + self.without_events(statistics["exact_counts"])

    def class_means(self, parameters: Parameters) -> Array:
        locations, scales = self.location_and_scale(parameters)
        return (locations + self.log_standard_mean(scales))[0]

    def component_means(self, parameters: Parameters) -> Array:
        return self.class_means(parameters)

    def cdf(self, parameters: Parameters, column: int, values: Array) -> Array:
        locations, scales = (each[0, :, column, None] for each in self.location_and_scale(parameters))
        return self.standard_cdf((values - locations) / scales)

    def sample(self, parameters: Parameters, components: Array, rng: np.random.Generator) -> Array:
        locations, scales = (each[0, components].T for each in self.location_and_scale(parameters))
        return locations + scales * self.standard_sample(locations.shape, rng)


class Weibull(LogLocationScale):
    """S(t) = exp −(t / scale)^shape.  So μ = log scale, σ = 1 / shape, and log S(z) = −exp z."""

    fields = ("shape", "scale")
    location_place, scale_place, scale_power = 1, 0, -1.0
    standard_variance = np.pi**2 / 6

    def standard(self, z: Array, censored: Array) -> Array:
        return z * (~censored & (z < MAX_LOG_HAZARD)) - np.exp(np.minimum(z, MAX_LOG_HAZARD))

    def standard_derivatives(self, z: Array, censored: Array) -> tuple[Array, Array]:
        hazards = np.exp(np.minimum(z, MAX_LOG_HAZARD))
        return ~censored - hazards, -hazards

    def standard_cdf(self, z: Array) -> Array:
        return -np.expm1(-np.exp(np.minimum(z, MAX_LOG_HAZARD)))

    def standard_sample(self, shape: tuple[int, ...], rng: np.random.Generator) -> Array:
        return -rng.gumbel(size=shape)

    def log_standard_mean(self, scales: Array) -> Array:
        return gammaln(1 + scales)


class CensoredLognormal(LogLocationScale):
    fields = Lognormal.fields
    real_fields = ("log_mean",)
    scale_power = 2.0

    def standard(self, z: Array, censored: Array) -> Array:
        logs = -(z * z + LOG_2PI) / 2
        logs[..., censored] = log_ndtr(-z[..., censored])
        return logs

    def standard_derivatives(self, z: Array, censored: Array) -> tuple[Array, Array]:
        slopes = -z
        bends = np.full(z.shape, -1.0)
        running = z[..., censored]
        hazards = np.sqrt(2 / np.pi) / erfcx(running / np.sqrt(2))
        slopes[..., censored] = -hazards
        bends[..., censored] = -np.clip(hazards * (hazards - running), 0, 1)
        return slopes, bends

    def standard_cdf(self, z: Array) -> Array:
        return ndtr(z)

    def standard_sample(self, shape: tuple[int, ...], rng: np.random.Generator) -> Array:
        return rng.standard_normal(shape)

    def log_standard_mean(self, scales: Array) -> Array:
        return scales**2 / 2

    def component_means(self, parameters: Parameters) -> Array:
        """The logarithms' means, as without censoring."""
        return parameters["log_mean"][0]


def lognormal_columns(group: ColumnGroup) -> ColumnDistribution:
    return Lognormal(group) if group.events is None else CensoredLognormal(group)
