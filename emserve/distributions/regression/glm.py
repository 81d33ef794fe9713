"""Poisson regression, E y = exp η, and logistic regression, E y = 1 / (1 + exp −η). A Newton step is one of IRLS."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.special import expit, pdtr

from emserve.distributions.regression import separation
from emserve.distributions.regression.base import Prepared, Regression, RegressionBlock
from emserve.em.component import Accumulate
from emserve.em.data import Variable
from emserve.em.generalized import NewtonComponent, with_terms
from emserve.em.pooling import places_among, scattered
from emserve.errors import Notice
from emserve.numerics import linalg, special
from emserve.numerics.arrays import LOG_TINY, Array, Parameters, Statistics, Sums

MAX_RATE = 1e18  # that numpy can draw from


class GeneralizedRegression(Regression, NewtonComponent):
    generalized = frozenset({"coefficients"})
    quadratic_spec: str | None = "coefficients"
    sum_names = (*NewtonComponent.sum_names, "gram")

    def __init__(self, variables: Sequence[Variable], k: int) -> None:
        super().__init__(variables, k)
        self.cost = self.cost.plus(row=self.cost.row + 60 * k)

    @abstractmethod
    def log_densities(self, parameters: Parameters, linear: Array, block: RegressionBlock) -> Array: ...

    @abstractmethod
    def derivatives(
        self, parameters: Parameters, linear: Array, y: Array, log_densities: Array
    ) -> tuple[Array, Array]:
        """The log-density's first derivative in η, and minus its second."""

    def other_sums(
        self, parameters: Parameters, linear: Array, block: RegressionBlock, responsibilities: Array
    ) -> Sums:
        """For parameters beside the coefficients."""
        return {}

    def pooled_estimate(self) -> Parameters:
        return {"coefficients": np.zeros((1, *self.specs["coefficients"].shape))}

    def quadratic(self, statistics: Statistics, parameters: Parameters) -> tuple[Array, Array]:
        step = parameters["coefficients"] - statistics["origin"]
        curvature = statistics["curvature"]
        return statistics["gradient"] - np.matvec(curvature, step), curvature

    def coordinates(self, parameters: Parameters) -> Array:
        return parameters["coefficients"]

    def parameters_at(self, coordinates: Array) -> Parameters:
        return {"coefficients": coordinates}

    def log_density(self, prepared: Prepared, block: RegressionBlock) -> tuple[Array, Accumulate]:
        parameters, offsets = prepared
        linear = block.linear(parameters["coefficients"])
        log_densities = block.masked(self.log_densities(parameters, linear, block))

        def accumulate(responsibilities: Array) -> Sums:
            responsibilities = block.masked(responsibilities)
            if target := self.target_of(parameters):
                at_target = self.log_densities(target, block.linear(target["coefficients"]), block)
                return {"value": np.vecdot(responsibilities, at_target)}
            slopes, irls_weights = self.derivatives(parameters, linear, block.y, log_densities)
            return {
                "gram": block.gram(responsibilities),
                "counts": responsibilities.sum(axis=-1),
                "value": np.vecdot(responsibilities, log_densities),
                "gradient": (responsibilities * slopes) @ block.x.mT,
                "curvature": block.gram(responsibilities * irls_weights),
                **self.other_sums(parameters, linear, block, responsibilities),
            }

        return log_densities + offsets, accumulate

    def convert_statistics(self, statistics: Statistics, source: Any) -> Statistics:
        """Any other coordinates follow the coefficients."""
        terms = places_among(self.design.terms, source.design.terms)
        p = len(self.design.terms)
        n_others = statistics["origin"].shape[-1] - len(terms)
        places = np.append(terms, p + np.arange(n_others))
        gram = scattered(statistics["gram"], terms, p, n_axes=2)
        return with_terms(statistics, places, p + n_others) | {"gram": gram}

    def relative_length(self, statistics: Statistics, step: Array) -> Array:
        gram = statistics["gram"] / (statistics["counts"] + 1e-300)[..., None, None]
        vectors = (vector[..., : len(self.design.terms)] for vector in (step, statistics["origin"]))
        length, extent = (np.sqrt(abs(linalg.quadratic(gram, vector))) for vector in vectors)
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


class CountRegression(GeneralizedRegression):
    def mean_of(self, linear: Array) -> Array:
        return np.exp(linear)

    def on_linear_scale(self, y: Array) -> Array:
        return np.log(y + 0.5)

    def pooled_estimate(self) -> Parameters:
        parameters = super().pooled_estimate()
        parameters["coefficients"][..., 0] = np.log(self.response.mean or 1.0)
        return parameters

    @staticmethod
    def _bounded_means(linear: Array) -> Array:
        return np.exp(np.clip(linear, LOG_TINY, special.MAX_LOG_RATIO))

    def draw(
        self, parameters: Parameters, linear: Array, components: Array, rng: np.random.Generator
    ) -> Array:
        return rng.poisson(np.minimum(self._bounded_means(linear), MAX_RATE)).astype(float)


class PoissonRegression(CountRegression):
    def log_densities(self, parameters: Parameters, linear: Array, block: RegressionBlock) -> Array:
        return special.poisson_log_density(linear, block.y)

    def derivatives(
        self, parameters: Parameters, linear: Array, y: Array, log_densities: Array
    ) -> tuple[Array, Array]:
        means = self._bounded_means(linear)
        return y - means, means

    def response_cdf(self, parameters: Parameters, linear: Array, values: Array) -> Array:
        return np.where(values < 0, 0, pdtr(np.floor(abs(values)), self.mean_of(linear)))


class LogisticRegression(GeneralizedRegression):
    rows_per_term = 3  # a yes or no says little

    def mean_of(self, linear: Array) -> Array:
        return expit(linear)

    def as_cells(self, means: Array) -> Array:
        return np.round(means)

    def response_cdf(self, parameters: Parameters, linear: Array, values: Array) -> Array:
        return np.where(values < 0, 0, np.where(values < 1, expit(-linear), 1))

    def draw(
        self, parameters: Parameters, linear: Array, components: Array, rng: np.random.Generator
    ) -> Array:
        return (rng.random(linear.shape) < expit(linear)).astype(float)

    def log_densities(self, parameters: Parameters, linear: Array, block: RegressionBlock) -> Array:
        margins = linear * (2 * block.y - 1)
        return np.minimum(margins, 0) - np.log1p(np.exp(-abs(margins)))

    def derivatives(
        self, parameters: Parameters, linear: Array, y: Array, log_densities: Array
    ) -> tuple[Array, Array]:
        other_outcome = -np.expm1(log_densities)
        return other_outcome * (2 * y - 1), other_outcome * (1 - other_outcome)
