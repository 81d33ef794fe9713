"""Linear regression:  y | x, k ~ N(η, σ²_k),  with σ²_k above the response's floor."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy.special import ndtr

from emserve.distributions.gaussian.distribution import FEWEST_ISOLATED, ISOLATION
from emserve.distributions.regression.base import Prepared, Regression, RegressionBlock
from emserve.em.component import Accumulate
from emserve.em.data import Variable
from emserve.em.generalized import newton_step
from emserve.em.parameters import ParameterSpec
from emserve.em.pooling import places_among, scattered
from emserve.em.prior import NeedsPrior, Prior, log_variance_prior
from emserve.errors import Notice
from emserve.numerics.arrays import LOG_2PI, Array, Parameters, Statistics, Sums
from emserve.numerics.linalg import quadratic

# The new residuals' squares follow from the old by subtraction, which is accurate only down to this share.
MOST_SHRINKAGE = 1e-5
VARIANCE_RATIO = 9.0  # a ratio of variances


class LinearRegression(Regression):
    start_smoothing = 0.01  # any more, and no start could be a tight line
    prior_scale: Array | None = None  # s²
    variance_specs: Sequence[str] = ("variances",)
    quadratic_spec: str | None = "coefficients"

    def __init__(self, variables: Sequence[Variable], k: int) -> None:
        super().__init__(variables, k, unit=variables[-1].scale)
        self.specs["variances"] = ParameterSpec((k,), "positive", k, self.response.scale**2)
        if k > 1:
            self.fewest_rows = k * (2 * len(self.design.terms) + 1)

    def use_constraints(self, constrained: Mapping[str, Array], fixed: frozenset[str]) -> None:
        super().use_constraints(constrained, fixed)
        if "variances" in fixed:
            self.fewest_rows = 0

    def mean_of(self, linear: Array) -> Array:
        return linear

    def response_cdf(self, parameters: Parameters, linear: Array, values: Array) -> Array:
        return ndtr((values - linear) / np.sqrt(parameters["variances"].T))

    def draw(
        self, parameters: Parameters, linear: Array, components: Array, rng: np.random.Generator
    ) -> Array:
        return rng.normal(linear, np.sqrt(parameters["variances"][0, components]))

    def pooled_estimate(self) -> Parameters:
        variances = np.full((1, self.n_components), max(self.response.scale**2, 2 * self.response.floor))
        return {"coefficients": np.zeros((1, *self.specs["coefficients"].shape)), "variances": variances}

    def project(self, parameters: Parameters) -> Parameters:
        return super().project(parameters) | {
            "variances": np.maximum(parameters["variances"], self.response.floor)
        }

    def log_density(self, prepared: Prepared, block: RegressionBlock) -> tuple[Array, Accumulate]:
        parameters, offsets = prepared
        variances = parameters["variances"][..., None]
        residuals = block.y - parameters["coefficients"] @ block.x

        def accumulate(responsibilities: Array) -> Sums:
            responsibilities = block.masked(responsibilities)
            weighted = responsibilities * residuals
            return {
                "gram": block.gram(responsibilities),
                "gradient": weighted @ block.x.mT,
                "squares": np.vecdot(weighted, residuals),
            }

        log_densities = residuals**2 * (-0.5 / variances) - (LOG_2PI + np.log(variances)) / 2
        return block.masked(log_densities) + offsets, accumulate

    def finalize_statistics(self, parameters: Parameters, sums: Sums) -> Statistics:
        own = {name: sums[name] for name in ("gram", "gradient", "squares")}
        return own | {"counts": sums["gram"][..., 0, 0], "origin": parameters["coefficients"]}

    def pool_statistics(self, statistics: Statistics, earlier: Statistics) -> Statistics:
        origin = statistics["origin"]
        gradient = earlier["gradient"] - np.matvec(earlier["gram"], origin - earlier["origin"])
        return {
            "origin": origin,
            "gradient": statistics["gradient"] + gradient,
            "squares": statistics["squares"] + self._squares(earlier, origin),
        }

    def convert_statistics(self, statistics: Statistics, source: Any) -> Statistics:
        places = places_among(self.design.terms, source.design.terms)
        p = len(self.design.terms)
        return {
            "origin": scattered(statistics["origin"], places, p),
            "gradient": scattered(statistics["gradient"], places, p),
            "gram": scattered(statistics["gram"], places, p, n_axes=2),
        }

    @staticmethod
    def _squares(statistics: Statistics, coefficients: Array) -> Array:
        """[S, K] Σ r (y − η)² under other coefficients."""
        step = coefficients - statistics["origin"]
        change = quadratic(statistics["gram"], step) - 2 * np.vecdot(statistics["gradient"], step)
        return np.maximum(statistics["squares"] + change, 0)

    def use_prior(self, prior: Prior) -> None:
        self._scale_prior(prior, self.pack(prior.rows))

    def _scale_prior(self, prior: Prior, block: RegressionBlock) -> None:
        """s² comes from the residuals about each group's own line."""
        groups = prior.groups * self.has_observations(prior.rows)
        lines = newton_step(block.gram(groups[None])[0], (groups * block.y) @ block.x.T, groups.sum(axis=1))
        residuals = block.y - np.vecdot(lines[groups.argmax(axis=0)], block.x.T)
        residuals[~groups.any(axis=0)] = np.nan
        self.prior_scale = prior.variances_within(residuals[None], np.array(self.response.floor))

    def prior_constants(self) -> dict[str, Array]:
        assert self.prior_scale is not None
        return {"scale": self.prior_scale.reshape(1, 1)}

    def use_prior_constants(self, constants: dict[str, Array]) -> None:
        self.prior_scale = constants["scale"]

    def log_prior(self, parameters: Parameters) -> Array:
        if self.prior_scale is None:
            return super().log_prior(parameters)
        return log_variance_prior(parameters["variances"], self.prior_scale)

    def m_step(self, statistics: Statistics, previous: Parameters) -> Parameters:
        coefficients = previous["coefficients"]
        if "coefficients" not in self.fixed:
            coefficients = statistics["origin"] + newton_step(
                statistics["gram"], statistics["gradient"], statistics["counts"]
            )
        parameters = previous | {"coefficients": coefficients}
        return {"coefficients": coefficients} | self.fit_variances(statistics, parameters)

    def q_terms(self) -> dict[str, Array | int]:
        return super().q_terms() | {"variances": self.n_components + np.arange(self.n_components)}

    def quadratic(self, statistics: Statistics, parameters: Parameters) -> tuple[Array, Array]:
        gram = statistics["gram"]
        variances = parameters["variances"][..., None]
        gradient = statistics["gradient"] - np.matvec(gram, parameters["coefficients"] - statistics["origin"])
        return gradient / variances, gram / variances[..., None]

    def fit_variances(self, statistics: Statistics, parameters: Parameters) -> Parameters:
        sizes = statistics["counts"]
        coefficients = parameters["coefficients"]
        variances = parameters["variances"]
        least = MOST_SHRINKAGE * statistics["squares"] / sizes
        squares = self._squares(statistics, coefficients)
        if self.prior_scale is not None:
            sizes = sizes + 1
            squares = squares + self.prior_scale
        estimates = np.maximum(squares / sizes, np.minimum(least, variances))
        variances = np.where(sizes > 0, estimates, variances)
        return {
            "variances": self.project({"coefficients": coefficients, "variances": variances})["variances"]
        }

    def expected_log_density(self, statistics: Statistics, parameters: Parameters) -> Array:
        variances = parameters["variances"]
        squares = self._squares(statistics, parameters["coefficients"])
        return -(statistics["counts"] * (LOG_2PI + np.log(variances)) + squares / variances).sum(axis=1) / 2

    def _rows_needed(self, statistics: Statistics, parameters: Parameters) -> Array:
        """[S, K]. A tight line inside a wide component needs more, as a few of any rows line up by chance."""
        coefficients, variances = parameters["coefficients"], parameters["variances"]
        gaps = coefficients[:, :, None] - coefficients[:, None]  # [S, K, other, terms]
        mean_squares = np.vecdot(gaps @ statistics["gram"], gaps) / statistics["counts"][..., None]
        wider = variances[:, None] > VARIANCE_RATIO * variances[..., None]
        inside = (wider & (mean_squares < 9 * variances[:, None])).any(axis=-1)
        needed = np.where(inside, 6, min(self.n_components, 2)) * len(self.design.terms) + 1
        return np.where(self.constrained.get("variances", False), len(self.design.terms), needed)

    def _collapses(self, statistics: Statistics, parameters: Parameters) -> tuple[Array, Array]:
        """[S, K] twice: on the floor; too few rows for a variance of its own."""
        estimated = "variances" not in self.fixed
        at_floor = parameters["variances"] <= self.response.floor
        too_few_rows = np.round(statistics["counts"]) < self._rows_needed(statistics, parameters)
        return at_floor & estimated, too_few_rows & (estimated and self.prior_scale is None)

    def degenerate(self, statistics: Statistics, parameters: Parameters) -> Array:
        at_floor, too_few_rows = self._collapses(statistics, parameters)
        if at_floor.any():
            at_floor &= ~self._is_exact_relation(statistics, parameters)
        return np.any(at_floor | too_few_rows, axis=1)

    def isolated_size(self, statistics: Statistics, parameters: Parameters) -> Array:
        """A line through a few rows may go anywhere, so only their mean distance from the large lines counts."""
        sizes = statistics["counts"]
        coefficients = parameters["coefficients"]
        small = np.round(sizes) < self.fewest_rows / self.n_components
        centres = statistics["gram"][..., 0, :] / sizes[..., None]  # [S, K, terms]
        # [S, K, other]
        gaps = np.vecdot(coefficients[:, :, None] - coefficients[:, None], centres[:, :, None])
        widths = np.sqrt(parameters["variances"])
        apart = abs(gaps) > ISOLATION * (widths[:, :, None] + widths[:, None])
        isolated = small & (apart | small[:, None]).all(axis=-1) & ~small.all(axis=1, keepdims=True)
        return np.where(isolated & (np.round(sizes) >= FEWEST_ISOLATED), sizes, np.inf).min(axis=1)

    def _is_exact_relation(self, statistics: Statistics, parameters: Parameters) -> Array:
        """[S, K] many rows along a real slope. An exact fit to those, as to a tariff, is not degenerate."""
        sizes = statistics["counts"]
        gram = statistics["gram"]
        slopes = parameters["coefficients"][..., 1:]
        explained = (
            quadratic(gram[..., 1:, 1:], slopes) / sizes - (np.vecdot(gram[..., 0, 1:], slopes) / sizes) ** 2
        )
        many = sizes >= np.maximum(10 * len(self.design.terms), 0.1 * sizes.sum(axis=1, keepdims=True))
        return many & (explained > (10 * self.response.step) ** 2)

    def diagnose(self, statistics: Statistics, parameters: Parameters) -> list[Notice]:
        at_floor, too_few_rows = (flags[0] for flags in self._collapses(statistics, parameters))
        needed = self._rows_needed(statistics, parameters)[0]
        details = [
            f"Component {k} fits column {self.response.name!r} exactly: its variance rests on the floor that the "
            "data's precision sets, which inflates the likelihood. Look for repeated values or a predictor that "
            "gives the response away, or use fewer components."
            for k in np.flatnonzero(at_floor)
        ] + [
            f"Component {k} estimates its line and variance from {statistics['counts'][0, k]:.1f} rows, and needs "
            f"{needed[k]}. Use fewer components or predictors."
            for k in np.flatnonzero(too_few_rows & ~at_floor)
        ]
        # An exact relation among many rows is worth a warning, but a prior would only blur it.
        kind = NeedsPrior if self.degenerate(statistics, parameters)[0] else Notice
        return super().diagnose(statistics, parameters) + [
            kind("degenerate_component", text) for text in details
        ]
