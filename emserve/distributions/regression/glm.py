"""Poisson regression, E y = exp η, and logistic regression, E y = 1 / (1 + exp −η). A Newton step is one of IRLS."""

from abc import abstractmethod
from collections.abc import Sequence

import numpy as np
from scipy.special import expit

from emserve.distributions.regression import separation
from emserve.distributions.regression.base import Prepared, Regression, RegressionBlock
from emserve.em.component import Accumulate
from emserve.em.data import Variable
from emserve.em.generalized import NewtonComponent
from emserve.errors import Notice
from emserve.numerics import linalg, special
from emserve.numerics.arrays import Array, Parameters, Statistics, Sums


class GeneralizedRegression(Regression, NewtonComponent):
    generalized = frozenset({"coefficients"})
    sum_names = (*NewtonComponent.sum_names, "gram")

    def __init__(self, variables: Sequence[Variable], k: int, fixed: frozenset[str] = frozenset()) -> None:
        super().__init__(variables, k, fixed)
        self.cost = self.cost.plus(row=self.cost.row + 60 * k)

    @abstractmethod
    def log_densities(self, linear: Array, y: Array) -> Array: ...

    @abstractmethod
    def derivatives(self, linear: Array, y: Array, log_densities: Array) -> tuple[Array, Array]:
        """The log-density's first derivative in η, and minus its second."""

    def pooled_estimate(self) -> Parameters:
        return {"coefficients": np.zeros((1, *self.specs["coefficients"].shape))}

    def coordinates(self, parameters: Parameters) -> Array:
        return parameters["coefficients"]

    def parameters_at(self, coordinates: Array) -> Parameters:
        return {"coefficients": coordinates}

    def log_density(self, prepared: Prepared, block: RegressionBlock) -> tuple[Array, Accumulate]:
        parameters, offsets = prepared
        linear = parameters["coefficients"] @ block.x
        log_densities = block.masked(self.log_densities(linear, block.y))

        def accumulate(responsibilities: Array) -> Sums:
            responsibilities = block.masked(responsibilities)
            if target := self.target_of(parameters):
                return {
                    "value": np.vecdot(
                        responsibilities, self.log_densities(target["coefficients"] @ block.x, block.y)
                    )
                }
            slopes, irls_weights = self.derivatives(linear, block.y, log_densities)
            return {
                "gram": block.gram(responsibilities),
                "counts": responsibilities.sum(axis=-1),
                "value": np.vecdot(responsibilities, log_densities),
                "gradient": (responsibilities * slopes) @ block.x.T,
                "curvature": block.gram(responsibilities * irls_weights),
            }

        return log_densities + offsets, accumulate

    def relative_length(self, statistics: Statistics, step: Array) -> Array:
        gram = statistics["gram"] / (statistics["counts"] + 1e-300)[..., None, None]
        length, extent = (np.sqrt(abs(linalg.quadratic(gram, v))) for v in (step, statistics["origin"]))
        return separation.step_length(length, extent)

    def diagnose(self, statistics: Statistics, parameters: Parameters) -> list[Notice]:
        notices = super().diagnose(statistics, parameters)
        if "coefficients" in self.fixed:
            return notices
        for k, size in enumerate(statistics["counts"][0]):
            p = len(self.design.terms)
            flags = separation.separated(
                statistics["gram"][0, k], statistics["curvature"][0, k, :p, :p], size
            )
            if flags.any():
                terms = ", ".join(repr(self.design.terms[j]) for j in np.flatnonzero(flags)[:5])
                detail = (
                    f"Component {k} is separated: it predicts {self.response.name!r} with certainty for some or all "
                    f"of its rows, so the coefficients of {terms} have no finite best value. "
                )
                notices.append(Notice("separation", detail + separation.ADVICE))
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
    rows_per_term = 3  # a yes or no says little

    def mean_of(self, linear: Array) -> Array:
        return expit(linear)

    def as_cells(self, means: Array) -> Array:
        return np.round(means)

    def log_densities(self, linear: Array, y: Array) -> Array:
        margins = linear * (2 * y - 1)
        return np.minimum(margins, 0) - np.log1p(np.exp(-abs(margins)))

    def derivatives(self, linear: Array, y: Array, log_densities: Array) -> tuple[Array, Array]:
        other_outcome = -np.expm1(log_densities)
        return other_outcome * (2 * y - 1), other_outcome * (1 - other_outcome)
