"""Columns in which z = (x − μ) / σ has a standard density g:  log f(x) = log g(z) − log σ."""

from abc import abstractmethod

import numpy as np

from emserve.distributions.collapse import FEWEST_ROWS, Collapsible, fewest_counts
from emserve.distributions.column import ColumnGroup
from emserve.distributions.newton_columns import NewtonColumns
from emserve.distributions.variance_prior import VariancePrior
from emserve.em.prior import log_variance_prior
from emserve.numerics.arrays import Array, Parameters, Statistics

POINT_MASS_VARIANCE = 2.0  # times the least variance that the prior allows
# A minor class that lies inside another, and is so many times narrower, needs so many rows. Some of any rows
# bunch by chance, or on a schedule of visits, and each bunch is a spurious maximum of the likelihood.
MINOR_SHARE, NARROWER, SPIKE_ROWS = 0.1, 10.0, 20


class LocationScale(VariancePrior, NewtonColumns, Collapsible):
    """One coordinate is μ, up to a constant, and another is a multiple of log σ."""

    start_steps = 10
    location_place, scale_place = 0, 1
    scale_power = 1.0  # the field is σ to this power
    standard_variance = 1.0  # of z, so that the floor and the prior are those of a Gaussian column

    def __init__(self, group: ColumnGroup) -> None:
        super().__init__(group)
        self.bounds[:, :, self.scale_place] = np.sort(self.scale_power * np.log(self.scale_range()), axis=0)

    @abstractmethod
    def scale_range(self) -> Array:
        """[2, m] the least σ and the greatest."""

    def scale_at(self, coordinates: Array) -> Array:
        return np.exp(coordinates[..., self.scale_place] / self.scale_power)

    def units(self, coordinates: Array) -> Array:
        units = np.ones(coordinates.shape)
        units[..., self.location_place] = self.scale_at(coordinates)
        units[..., self.scale_place] = abs(self.scale_power)
        return units

    def _variances(self, coordinates: Array) -> Array:
        return self.standard_variance * self.scale_at(coordinates) ** 2

    def log_prior(self, parameters: Parameters) -> Array:
        if self.prior is None:
            return super().log_prior(parameters)
        return log_variance_prior(self._variances(self.coordinates(parameters)), self._prior_scales)

    def prior_derivatives(self, coordinates: Array) -> tuple[Array, Array]:
        gradient, curvature = super().prior_derivatives(coordinates)
        if self.prior is not None:
            ratios = self._prior_scales / self._variances(coordinates)
            gradient[..., self.scale_place] = (ratios - 1) / self.scale_power
            curvature[..., self.scale_place] = 2 * ratios / self.scale_power**2
        return gradient, curvature

    def variance_rows(self, statistics: Statistics) -> Array:
        return fewest_counts(statistics["sizes"], statistics["exact_counts"])

    def rows_needed(self, statistics: Statistics, parameters: Parameters) -> Array:
        coordinates = self.coordinates(parameters)
        sizes = statistics["sizes"]
        locations = coordinates[..., self.location_place]
        scales = self.scale_at(coordinates)
        others = scales[:, None]  # against [S, K, 1, m]
        inside = (abs(locations[:, :, None] - locations[:, None]) < 3 * others).all(axis=-1)
        narrow = (NARROWER * scales[:, :, None] < others).any(axis=-1)
        is_minor = sizes < MINOR_SHARE * sizes.sum(axis=1, keepdims=True)
        return np.where(
            (inside & narrow).any(axis=-1) & is_minor & self.group.is_alone, SPIKE_ROWS, FEWEST_ROWS
        )

    def collapsed(self, statistics: Statistics, parameters: Parameters) -> Array:
        coordinates = self.coordinates(parameters)
        counts = statistics["exact_counts"]
        on_floor = self.on_bounds(coordinates)[self.scale_power < 0][..., self.scale_place]
        if self.prior is None:
            return on_floor & (np.round(counts) > 0)
        # On rows that share one value, all the variance is the pseudo-row's.
        on_one_value = self._variances(coordinates) * (counts + 1) <= POINT_MASS_VARIANCE * self._prior_scales
        return (on_floor | on_one_value) & (np.round(counts) >= FEWEST_ROWS)


def location_scale_derivatives(
    z: Array, slope: Array, bend: Array, exact: Array | float = 1.0
) -> tuple[list[Array], list[Array]]:
    """Of h(z) − exact × log σ, in μ / σ and log σ, from h′ and h″."""
    mixed = bend * z + slope
    return [-slope, -slope * z - exact], [bend, mixed, mixed * z]
