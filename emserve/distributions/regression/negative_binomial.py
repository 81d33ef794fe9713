"""Negative binomial regression:  E y = μ = exp η,  and  Var y = μ + μ² / a,  with a dispersion a in each class.

β and log a are orthogonal in the Fisher information, so the Newton step takes each alone.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import digamma, zeta

from emserve.distributions.regression.base import RegressionBlock
from emserve.distributions.regression.glm import CountRegression
from emserve.em.data import Rows, Variable
from emserve.em.generalized import LEAST_RETAINED_CURVATURE
from emserve.em.parameters import ParameterSpec
from emserve.numerics import special
from emserve.numerics.arrays import Array, Parameters, Statistics, Sums

MIN_DISPERSION, MAX_DISPERSION = 1e-6, 1e6  # the most is as good as Poisson
LONGEST_STEP = 2.0  # in log a


@dataclass(frozen=True)
class CountBlock(RegressionBlock):
    """Gamma functions are costly, and counts repeat."""

    distinct: Array
    places: Array  # [n] of each row's count among them

    def of_responses(self, function: Callable[[Array], Array]) -> Array:
        return function(self.distinct).take(self.places, axis=-1)


class NegativeBinomialRegression(CountRegression):
    generalized = frozenset({"coefficients", "dispersions"})
    quadratic_spec = None  # the dispersion is in the same term

    def __init__(self, variables: Sequence[Variable], k: int) -> None:
        super().__init__(variables, k)
        self.specs["dispersions"] = ParameterSpec((k,), "positive", k, identifies=False)
        self.cost = self.cost.plus(3 * k, 60 * k)

    def pack(self, rows: Rows) -> CountBlock:
        block = super().pack(rows)
        distinct, places = np.unique(block.y, return_inverse=True)
        return CountBlock(**vars(block), distinct=distinct, places=places)

    def pooled_estimate(self) -> Parameters:
        return super().pooled_estimate() | {"dispersions": np.full((1, self.n_components), 3.0)}

    def project(self, parameters: Parameters) -> Parameters:
        dispersions = np.clip(parameters["dispersions"], MIN_DISPERSION, MAX_DISPERSION)
        return super().project(parameters) | {"dispersions": dispersions}

    def coordinates(self, parameters: Parameters) -> Array:
        return np.concatenate(
            [parameters["coefficients"], np.log(parameters["dispersions"])[..., None]], axis=-1
        )

    def parameters_at(self, coordinates: Array) -> Parameters:
        return {"coefficients": coordinates[..., :-1], "dispersions": np.exp(coordinates[..., -1])}

    def log_densities(self, parameters: Parameters, linear: Array, block: RegressionBlock) -> Array:
        a = parameters["dispersions"][..., None]
        peaks = block.of_responses(lambda y: special.negative_binomial_peak(a, y))
        return peaks + special.negative_binomial_drop(self._bounded_means(linear), a, block.y)

    def derivatives(
        self, parameters: Parameters, linear: Array, y: Array, log_densities: Array
    ) -> tuple[Array, Array]:
        a = parameters["dispersions"][..., None]
        means = self._bounded_means(linear)
        shares = a / (a + means)
        return (y - means) * shares, means * shares * (a + y) / (a + means)

    def other_sums(
        self, parameters: Parameters, linear: Array, block: RegressionBlock, responsibilities: Array
    ) -> Sums:
        """Q's first and second derivatives in a."""
        a = parameters["dispersions"][..., None]
        means = self._bounded_means(linear)
        gaps = (block.y - means) / (a + means)
        first = block.of_responses(lambda y: digamma(a + y) - digamma(a)) - np.log1p(means / a) - gaps
        second = block.of_responses(lambda y: zeta(2, a + y) - zeta(2, a)) + (means / a + gaps) / (a + means)
        return {
            "dispersion_slope": np.vecdot(responsibilities, first),
            "dispersion_bend": np.vecdot(responsibilities, second),
        }

    def finalize_statistics(self, parameters: Parameters, sums: Sums) -> Statistics:
        statistics = super().finalize_statistics(parameters, sums)
        if "gradient" not in statistics:
            return statistics
        a = parameters["dispersions"]
        slope = a * sums["dispersion_slope"]  # in log a, where Q need not be concave
        curvature = np.pad(sums["curvature"], [(0, 0), (0, 0), (0, 1), (0, 1)])
        curvature[..., -1, -1] = np.maximum(
            abs(slope + a**2 * sums["dispersion_bend"]), abs(slope) / LONGEST_STEP
        )
        return statistics | {
            "gradient": np.concatenate([sums["gradient"], slope[..., None]], axis=-1),
            "curvature": curvature,
        }

    def convert_statistics(self, statistics: Statistics, source: Any) -> Statistics:
        converted = super().convert_statistics(statistics, source)
        of_dispersion = converted["curvature"][..., -1, -1]
        np.maximum(of_dispersion, LEAST_RETAINED_CURVATURE * statistics["counts"], out=of_dispersion)
        return converted

    @property
    def public_names(self) -> list[str]:
        return [*super().public_names, "dispersions"]

    def export(self, parameters: Parameters) -> dict[str, Any]:
        return super().export(parameters) | {"dispersions": parameters["dispersions"][0].tolist()}

    def response_cdf(self, parameters: Parameters, linear: Array, values: Array) -> Array:
        return special.negative_binomial_cdf(self._bounded_means(linear), parameters["dispersions"].T, values)

    def draw(
        self, parameters: Parameters, linear: Array, components: Array, rng: np.random.Generator
    ) -> Array:
        a = parameters["dispersions"][0, components]
        return super().draw(parameters, linear + np.log(rng.gamma(a, 1 / a) + 1e-300), components, rng)
