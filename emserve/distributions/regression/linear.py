"""Linear regression:  y | x, k ~ N(η, σ²_k),  with σ²_k above the response's floor."""

from collections.abc import Sequence

import numpy as np

from emserve.distributions.regression.base import (
    Prepared,
    Regression,
    RegressionBlock,
    newton_step,
    quadratic,
)
from emserve.em.data import Rows, Variable
from emserve.em.emission import Accumulate
from emserve.em.parameters import ParameterSpec
from emserve.errors import Notice
from emserve.numerics.arrays import LOG_2PI, Array, Parameters, Statistics, Sums

# The new residuals' squares follow from the old by subtraction, which is accurate only down to this share.
MOST_SHRINKAGE = 1e-5
VARIANCE_RATIO = 9.0  # a ratio of variances
START_SHARE = 0.01  # of one row: any more, and no start could be a tight line


class LinearRegression(Regression):
    summed = ("gradient", "squares")

    def __init__(self, variables: Sequence[Variable], k: int, fixed: frozenset[str] = frozenset()) -> None:
        super().__init__(variables, k, fixed, unit=variables[-1].scale)
        self.specs["variances"] = ParameterSpec((k,), "positive", k, self.response.scale**2)

    def mean_of(self, linear: Array) -> Array:
        return linear

    def pooled_estimate(self) -> Parameters:
        variances = np.full((1, self.n_components), max(self.response.scale**2, 2 * self.response.floor))
        return {"coefficients": np.zeros((1, *self.specs["coefficients"].shape)), "variances": variances}

    def project(self, parameters: Parameters) -> Parameters:
        return {**parameters, "variances": np.maximum(parameters["variances"], self.response.floor)}

    def evaluate(self, prepared: Prepared, block: RegressionBlock) -> tuple[Array, Accumulate]:
        variances = prepared.parameters["variances"][..., None]
        residuals = block.y - prepared.parameters["coefficients"] @ block.x

        def accumulate(responsibilities: Array) -> Sums:
            weighted = responsibilities * residuals
            return {
                "gram": block.gram(responsibilities),
                "gradient": weighted @ block.x.T,
                "squares": np.vecdot(weighted, residuals),
            }

        log_densities = residuals**2 * (-0.5 / variances) - (LOG_2PI + np.log(variances)) / 2
        return self.scores(log_densities, prepared, block), accumulate

    @staticmethod
    def _squares(statistics: Statistics, coefficients: Array) -> Array:
        """[S, K] Σ r (y − η)² under other coefficients."""
        step = coefficients - statistics["origin"]
        change = quadratic(statistics["gram"], step) - 2 * np.vecdot(statistics["gradient"], step)
        return np.maximum(statistics["squares"] + change, 0)

    def m_step(self, statistics: Statistics, previous: Parameters) -> Parameters:
        sizes, coefficients, variances = statistics["sizes"], previous["coefficients"], previous["variances"]
        if "coefficients" not in self.fixed:
            coefficients = statistics["origin"] + newton_step(
                statistics["gram"], statistics["gradient"], sizes
            )
        if "variances" not in self.fixed:
            least = np.minimum(MOST_SHRINKAGE * statistics["squares"] / sizes, variances)
            estimates = np.maximum(self._squares(statistics, coefficients) / sizes, least)
            variances = np.where(sizes > 0, estimates, variances)
        return self.project({"coefficients": coefficients, "variances": variances})

    def expected_log_density(self, statistics: Statistics, parameters: Parameters) -> Array:
        variances, squares = parameters["variances"], self._squares(statistics, parameters["coefficients"])
        return -(statistics["sizes"] * (LOG_2PI + np.log(variances)) + squares / variances).sum(axis=1) / 2

    def fit_to(self, rows: Rows, block: RegressionBlock, responsibilities: Array) -> Parameters:
        """Magnified guesses leave less say to the row's worth of all the data that each component gets."""
        return super().fit_to(rows, block, responsibilities / START_SHARE)

    def _rows_needed(self, statistics: Statistics, parameters: Parameters) -> Array:
        """[S, K]. A thin line inside a wider component needs more: in any data, a few rows happen to line up."""
        coefficients, variances = parameters["coefficients"], parameters["variances"]
        gaps = coefficients[:, :, None] - coefficients[:, None]  # [S, K, other, terms]
        mean_squares = np.vecdot(gaps @ statistics["gram"], gaps) / statistics["sizes"][..., None]
        wider = variances[:, None] > VARIANCE_RATIO * variances[..., None]
        inside = (wider & (mean_squares < 9 * variances[:, None])).any(axis=-1)
        return np.where(inside, 6, min(self.n_components, 2)) * len(self.design.terms) + 1

    def _collapses(self, statistics: Statistics, parameters: Parameters) -> tuple[Array, Array]:
        """[S, K] twice: on the floor; too few rows for a variance of its own."""
        estimated = "variances" not in self.fixed
        flat = parameters["variances"] <= self.response.floor
        sparse = np.round(statistics["sizes"]) < self._rows_needed(statistics, parameters)
        return flat & estimated, sparse & estimated

    def degenerate(self, statistics: Statistics, parameters: Parameters) -> Array:
        flat, sparse = self._collapses(statistics, parameters)
        if flat.any():
            flat &= ~self._is_exact_relation(statistics, parameters)
        return np.any(flat | sparse, axis=1)

    def _is_exact_relation(self, statistics: Statistics, parameters: Parameters) -> Array:
        """[S, K] many rows along a real slope. To fit them exactly is a finding, such as a tariff, and no accident."""
        sizes, gram, slopes = statistics["sizes"], statistics["gram"], parameters["coefficients"][..., 1:]
        spreads = (
            quadratic(gram[..., 1:, 1:], slopes) / sizes - (np.vecdot(gram[..., 0, 1:], slopes) / sizes) ** 2
        )
        many = sizes >= np.maximum(10 * len(self.design.terms), 0.1 * sizes.sum(axis=1, keepdims=True))
        return many & (spreads > (10 * self.response.step) ** 2)

    def diagnose(self, statistics: Statistics, parameters: Parameters) -> list[Notice]:
        flat, sparse = (flags[0] for flags in self._collapses(statistics, parameters))
        needed = self._rows_needed(statistics, parameters)[0]
        details = [
            f"Component {k} fits column {self.response.name!r} exactly: its variance rests on the floor that the "
            "data's precision sets, so the likelihood flatters it. Look for repeated values or a predictor that "
            "gives the response away, or use fewer components."
            for k in np.flatnonzero(flat)
        ] + [
            f"Component {k} estimates its line and variance from {statistics['sizes'][0, k]:.1f} rows, and needs "
            f"{needed[k]}. Use fewer components or predictors."
            for k in np.flatnonzero(sparse & ~flat)
        ]
        return super().diagnose(statistics, parameters) + [
            Notice("degenerate_component", text) for text in details
        ]
