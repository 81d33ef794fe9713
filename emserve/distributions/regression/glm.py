"""Poisson regression, E y = exp η, and logistic regression, E y = 1 / (1 + exp −η).

Q has no finite statistics here. A pass sums its value, gradient and curvature at the E-step's coefficients,
and the M-step is one Newton step. The next pass gives the exact Q, and the loop halves a step that lowered it.
"""

from abc import abstractmethod
from collections.abc import Sequence

import numpy as np
from scipy.special import expit

from emserve.distributions.regression.base import (
    Prepared,
    Regression,
    RegressionBlock,
    newton_step,
    quadratic,
)
from emserve.em.data import Rows, Variable
from emserve.em.emission import Accumulate
from emserve.errors import Notice
from emserve.numerics import linalg, special
from emserve.numerics.arrays import Array, Parameters, Statistics, Sums, choose

LONGEST_STEP = 2.0  # in η, as a root mean square over the component's rows; more where η is already large
START_STEPS = 5
# Along some direction, a separated component's rows hold less information than this, in all or for each.
SEPARATED_TOTAL, SEPARATED_PER_ROW = 1e-2, 1e-6


class GeneralizedRegression(Regression):
    summed = ("value", "gradient", "curvature")

    def __init__(self, variables: Sequence[Variable], k: int, fixed: frozenset[str] = frozenset()) -> None:
        super().__init__(variables, k, fixed)
        self.row_cost = 2 * self.row_cost + 60 * k

    @abstractmethod
    def log_densities(self, linear: Array, y: Array) -> Array: ...

    @abstractmethod
    def derivatives(self, linear: Array, y: Array, log_densities: Array) -> tuple[Array, Array]:
        """The log-density's first derivative in η, and minus its second."""

    def pooled_estimate(self) -> Parameters:
        return {"coefficients": np.zeros((1, *self.specs["coefficients"].shape))}

    def evaluate(self, prepared: Prepared, block: RegressionBlock) -> tuple[Array, Accumulate]:
        linear = prepared.parameters["coefficients"] @ block.x
        log_densities = self.log_densities(linear, block.y)

        def accumulate(responsibilities: Array) -> Sums:
            slopes, irls_weights = self.derivatives(linear, block.y, log_densities)
            return {
                "gram": block.gram(responsibilities),
                "value": np.vecdot(responsibilities, log_densities),
                "gradient": (responsibilities * slopes) @ block.x.T,
                "curvature": block.gram(responsibilities * irls_weights),
            }

        return self.scores(log_densities, prepared, block), accumulate

    def m_step(self, statistics: Statistics, previous: Parameters) -> Parameters:
        if "coefficients" in self.fixed:
            return {"coefficients": previous["coefficients"]}
        origin, sizes = statistics["origin"], statistics["sizes"]
        step = newton_step(statistics["curvature"], statistics["gradient"], sizes)
        length, extent = (
            np.sqrt(abs(quadratic(statistics["gram"], v)) / (sizes + 1e-300)) for v in (step, origin)
        )
        return {
            "coefficients": origin + step / np.maximum(length / (LONGEST_STEP + extent / 2), 1)[..., None]
        }

    def expected_log_density(self, statistics: Statistics, parameters: Parameters) -> Array:
        """To second order."""
        step = parameters["coefficients"] - statistics["origin"]
        gain = np.vecdot(statistics["gradient"], step) - quadratic(statistics["curvature"], step) / 2
        return (statistics["value"] + gain).sum(axis=1)

    def fit_to(self, rows: Rows, block: RegressionBlock, responsibilities: Array) -> Parameters:
        """A few Newton steps, each halved if it fails. The row's worth of all the data prevents separation."""
        weighted = self.smoothed(rows, responsibilities)
        sizes = weighted.sum(axis=-1)
        best = tried = self.pooled_estimate()["coefficients"].repeat(len(sizes), axis=0)
        best_values = np.full(sizes.shape, -np.inf)
        for _ in range(START_STEPS + 1):
            parameters = {"coefficients": tried}
            sums = self.evaluate(self.prepare(parameters, np.zeros(sizes.shape)), block)[1](weighted)
            better = sums["value"] >= best_values
            best, best_values = choose(better, tried, best), np.fmax(sums["value"], best_values)
            stepped = self.m_step(self.finalize_statistics(parameters, {"sizes": sizes, **sums}), parameters)
            tried = choose(better, stepped["coefficients"], (best + tried) / 2)
        return {"sizes": sizes, "coefficients": best}

    def diagnose(self, statistics: Statistics, parameters: Parameters) -> list[Notice]:
        notices = super().diagnose(statistics, parameters)
        if "coefficients" in self.fixed:
            return notices
        for k, size in enumerate(statistics["sizes"][0]):
            # Directions in which η varies by 1 over the component's rows, and their information.
            spreads, axes = linalg.eigh(statistics["gram"][0, k] / size)
            axes = (axes / np.sqrt(abs(spreads)))[:, spreads > 1e-10]
            information, directions = linalg.eigh(axes.T @ statistics["curvature"][0, k] @ axes)
            if (weak := information < max(SEPARATED_TOTAL, SEPARATED_PER_ROW * size)).any():
                parts = np.linalg.norm(axes @ directions[:, weak], axis=1)
                terms = ", ".join(
                    repr(self.design.terms[j]) for j in np.flatnonzero(parts >= 0.2 * parts.max())[:5]
                )
                detail = (
                    f"Component {k} is separated: it predicts {self.response.name!r} with certainty for some or all "
                    f"of its rows, so the coefficients of {terms} have no finite best value. They stop where the "
                    "likelihood stopped rising: trust their signs and the predictions, not their sizes."
                )
                notices.append(Notice("separation", detail))
        return notices


class PoissonRegression(GeneralizedRegression):
    def mean_of(self, linear: Array) -> Array:
        return np.exp(linear)

    def on_linear_scale(self, y: Array) -> Array:
        return np.log(y + 0.5)

    def pooled_estimate(self) -> Parameters:
        parameters = super().pooled_estimate()
        parameters["coefficients"][..., 0] = np.log(self.response.mean or 1.0)
        return parameters

    def log_densities(self, linear: Array, y: Array) -> Array:
        return special.poisson_log_density(linear, y)

    def derivatives(self, linear: Array, y: Array, log_densities: Array) -> tuple[Array, Array]:
        means = np.exp(np.minimum(linear, special.MAX_LOG_RATIO))
        return y - means, means


class LogisticRegression(GeneralizedRegression):
    def mean_of(self, linear: Array) -> Array:
        return expit(linear)

    def as_cells(self, means: Array) -> Array:
        return np.round(means)

    def log_densities(self, linear: Array, y: Array) -> Array:
        margins = linear * (2 * y - 1)
        return np.minimum(margins, 0) - np.log1p(np.exp(-abs(margins)))

    def derivatives(self, linear: Array, y: Array, log_densities: Array) -> tuple[Array, Array]:
        misses = -np.expm1(log_densities)
        return misses * (2 * y - 1), misses * (1 - misses)
