"""A response given its predictors, through the linear predictor  η = β_kᵀ x.  The response is the last variable."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from emserve.distributions.regression.design_matrix import Design
from emserve.em.axes import NamedArray
from emserve.em.component import Component
from emserve.em.data import Rows, Variable
from emserve.em.many_densities import Broadcast, ManyDensities
from emserve.em.model import Cost
from emserve.em.parameters import ParameterSpec, bad_init, parse_parameters
from emserve.errors import InvalidRequest, Notice
from emserve.model.results import PredictsCells, RowResults
from emserve.numerics.arrays import Array, Parameters, Statistics, standardized

EMBEDDED_TERMS = 20


@dataclass(frozen=True)
class RegressionBlock:
    """Where each run has rows of its own, x is [S, terms, n] and the others are [S, 1, n]."""

    x: Array  # [terms, n]
    y: Array  # [n], 0 where missing
    complete: Array | None  # [n], None if all rows are
    has_predictors: Array  # [n]
    offsets: Array | None  # [n] of the linear predictor, from an exposure

    def linear(self, coefficients: Array) -> Array:
        """η […, n] from coefficients […, terms]."""
        linear = coefficients @ self.x
        if self.offsets is not None:
            linear += self.offsets
        return linear

    def masked(self, values: Array) -> Array:
        """[…, n] with 0 for a row that lacks a cell, as it says nothing about its class."""
        return values if self.complete is None else np.where(self.complete, values, 0.0)

    def gram(self, weights: Array) -> Array:
        """Σ w x xᵀ [S, K, terms, terms] from weights [S, K, n]."""
        weighted = (weights[:, :, None] * self.x[..., None, :, :]).reshape(
            len(weights), -1, weights.shape[-1]
        )
        return (weighted @ self.x.mT).reshape(*weights.shape[:2], self.x.shape[-2], -1)

    def of_responses(self, function: Callable[[Array], Array]) -> Array:
        """[S, K, n] a costly function of each row's response."""
        return function(self.y)


Prepared = tuple[Parameters, Array]  # and the offsets


class Regression(Component, PredictsCells):
    """Its statistics hold "gram", Σ r x xᵀ. The others are taken about the E-step's coefficients, their "origin"."""

    means_vary_by_row = True
    takes_prior_by_run = True
    rows_per_term = 1  # that it takes to place a line

    def __init__(self, variables: Sequence[Variable], k: int, unit: float = 1.0) -> None:
        """`unit` is a typical size of η."""
        self.variables = variables
        self.n_components = k
        self.response = variables[-1]
        self.design = Design(variables[:-1])
        p = len(self.design.terms)
        self.rows_to_place = (p + 1) * self.rows_per_term
        self.specs = {"coefficients": ParameterSpec((k, p), "real", k * p, unit)}
        self.cost = Cost(
            k * (p + 4), k * (8 + 2 * p + p * p / 10), 3_000 + k * (2_000 + 60 * p**2 + p**3 / 4)
        )

    @abstractmethod
    def mean_of(self, linear: Array) -> Array:
        """The response's mean, as the family sees it, from η."""

    @abstractmethod
    def response_cdf(self, parameters: Parameters, linear: Array, values: Array) -> Array:
        """[K, n] the probability that the response is at most each value, from each class's η [K, n]."""

    @abstractmethod
    def draw(
        self, parameters: Parameters, linear: Array, components: Array, rng: np.random.Generator
    ) -> Array:
        """A response for each η, in the class that `components`, of the same shape, gives."""

    def on_linear_scale(self, y: Array) -> Array:
        """Responses on a scale where they are roughly linear in the predictors."""
        return y

    def pack(self, rows: Rows) -> RegressionBlock:
        complete = self.has_observations(rows)
        has_predictors = ~np.any(np.isnan(rows.values[:-1]), axis=0)
        x = self.design.matrix(rows.values[:-1])
        y = np.nan_to_num(rows.values[-1])
        offsets = self.design.offsets(rows.values[:-1])
        return RegressionBlock(x, y, None if complete.all() else complete, has_predictors, offsets)

    def many_densities(self, rows: Rows, n_sets: int) -> ManyDensities:
        fields = list(vars(Regression.pack(self, rows)).values())
        return Broadcast.of_arrays(self, RegressionBlock, fields, n_sets)

    def embed(self, rows: Rows) -> Array:
        """The residual from one line through all rows, which counts as much as the predictors together."""
        block = Regression.pack(self, rows)
        roots = np.sqrt(rows.weights)
        y = self.on_linear_scale(block.y) - (0 if block.offsets is None else block.offsets)
        residuals = y - np.linalg.lstsq((block.x * roots).T, y * roots)[0] @ block.x
        predictors = standardized(block.x[1 : 1 + EMBEDDED_TERMS])
        return np.concatenate([standardized(residuals[None]), predictors / np.sqrt(max(len(predictors), 1))])

    def has_observations(self, rows: Rows) -> Array:
        return ~np.any(np.isnan(rows.values), axis=0)

    def n_values(self, n_cells: Array) -> float:
        return float(n_cells[-1])  # the predictors are given, not modelled

    def q_terms(self) -> dict[str, Array | int]:
        classes = np.arange(self.n_components)
        by_class = {name: classes for name, spec in self.specs.items() if spec.shape == classes.shape}
        return {**by_class, "coefficients": classes[:, None]}

    def prepare(self, parameters: Parameters, offsets: Array) -> Prepared:
        return parameters, offsets[..., None]

    def diagnose(self, statistics: Statistics, parameters: Parameters) -> list[Notice]:
        if "coefficients" in self.fixed:
            return []
        notices = []
        for k, sums in enumerate(statistics["gram"][0, :, 0]):
            absent = [
                f"{variable.levels[level]!r} of {variable.name!r}"
                for variable, span in zip(self.design.predictors, self.design.spans, strict=True)
                if variable.levels
                for level in np.flatnonzero(np.append(sums[0] - sums[span].sum(), sums[span]) < 0.1)
            ]
            if absent:
                detail = (
                    f"Component {k} has no rows with the level {', '.join(absent[:5])}, so its coefficient there "
                    "means nothing. Group rare levels, or use fewer components."
                )
                notices.append(Notice("not_identified", detail))
        return notices

    @property
    def public_names(self) -> list[str]:
        return ["terms", "coefficients", "variances"]

    def named_arrays(self) -> list[NamedArray]:
        """Without a variance of its own, the response has a log or a logit link."""
        coefficients = self.named_array("coefficients", "component", term=self.design.terms)
        is_logarithm = "variances" not in self.specs or self.response.transform is not None
        by_component = [name for name, spec in self.specs.items() if spec.shape == (self.n_components,)]
        return [
            replace(coefficients, is_logarithm=is_logarithm),
            *(self.named_array(name, "component") for name in by_component),
        ]

    def export(self, parameters: Parameters) -> dict[str, Any]:
        coefficients = self.design.to_raw(parameters["coefficients"][0])
        coefficients[:, 0] += self.response.centre
        variances = parameters["variances"][0].tolist() if "variances" in parameters else None
        return {
            "terms": list(self.design.terms),
            "coefficients": coefficients.tolist(),
            "variances": variances,
        }

    def parse(self, given: dict[str, Any]) -> Parameters:
        if given.get("variances") is not None and "variances" not in self.specs:
            raise bad_init("variances", "belongs only to the distribution 'gaussian'")
        parameters = parse_parameters(
            {name: self.specs[name] for name in self.specs.keys() - {"coefficients"}}, given
        )
        if given.get("coefficients") is None:
            return parameters
        raw = self.design.parse(
            given, "terms", "coefficients", (self.n_components,), "coefficients" in self.fixed
        )
        raw[:, 0] -= self.response.centre
        return {"coefficients": self.design.to_inner(raw)[None], **parameters}

    def means(self, parameters: Parameters, block: RegressionBlock) -> Array:
        """[K, n] of the response."""
        return self.mean_of(block.linear(parameters["coefficients"][0]))

    def _mixed_mean(self, parameters: Parameters, block: RegressionBlock, probabilities: Array) -> Array:
        return np.where(
            block.has_predictors, (self.means(parameters, block) * probabilities).sum(axis=0), np.nan
        )

    def predict(
        self, parameters: Parameters, block: RegressionBlock, priors: Array, results: RowResults
    ) -> RowResults:
        """A row that lacks a cell has no density."""
        if block.complete is not None:
            results = replace(results, log_density=np.where(block.complete, results.log_density, np.nan))
        return replace(results, mean=self._mixed_mean(parameters, block, priors) + self.response.centre)

    def mean_of_each(self, parameters: Parameters, rows: Rows, priors: Array) -> Array:
        block = Regression.pack(self, rows)
        linear = np.einsum("nkp,pn->kn", parameters["coefficients"], block.x)
        means = self.mean_of(linear if block.offsets is None else linear + block.offsets)
        return np.asarray((means * priors.T).sum(axis=0) + self.response.centre)

    def mean_sums(self, parameters: Parameters, rows: Rows, weights: Array) -> Array:
        """Over the rows that have their predictors, with or without a response. A predictor stands for itself."""
        block = Regression.pack(self, rows)
        weights = weights * block.has_predictors
        sizes = weights.sum(axis=1, keepdims=True)
        responses = np.vecdot(weights, np.where(weights > 0, self.means(parameters, block), 0))
        totals = np.column_stack([weights @ np.nan_to_num(rows.values[:-1]).T, responses])
        totals += sizes * [variable.centre for variable in self.variables]
        return np.stack(np.broadcast_arrays(sizes, totals))

    def as_cells(self, means: Array) -> Array:
        """What stands for the response in a table."""
        return means

    def impute(self, parameters: Parameters, block: RegressionBlock, probabilities: Array) -> Array:
        """The model says nothing of the predictors, so they stay missing."""
        values = np.full((len(self.variables), len(block.y)), np.nan)
        values[-1] = self.as_cells(self._mixed_mean(parameters, block, probabilities))
        return values

    def sample(self, parameters: Parameters, components: Array, rng: np.random.Generator) -> Array:
        raise InvalidRequest(
            "unsupported",
            "A regression has no model of its predictors, so it cannot make up rows. "
            "Send predictors to /predict for the response's mean.",
        )

    def simulate(
        self, parameters: Parameters, rows: Rows, components: Array, rng: np.random.Generator
    ) -> Array:
        """[d, n] the rows' own predictors, and a response from each of the given classes."""
        by_class = self.design.linear(parameters["coefficients"][0], rows.values[:-1])
        linear = by_class[components, np.arange(len(rows))]
        return np.concatenate([rows.values[:-1], self.draw(parameters, linear, components, rng)[None]])

    def draw_missing(
        self, parameters: Parameters, rows: Rows, components: Array, rng: np.random.Generator
    ) -> Array:
        """The model says nothing of the predictors, nor of the response of a row that lacks one."""
        responses = self.simulate(
            parameters, replace(rows, values=np.nan_to_num(rows.values)), components, rng
        )
        values = rows.values.copy()
        values[-1] = np.where(np.isnan(values[:-1]).any(axis=0), np.nan, responses[-1])
        return values

    def component_means(self, parameters: Parameters) -> Array:
        """The response with every number at its mean and every category at its baseline."""
        values = np.full((self.n_components, len(self.variables)), np.nan)
        values[:, -1] = self.as_cells(self.mean_of(parameters["coefficients"][0, :, 0]))
        return values

    def tables(self, parameters: Parameters) -> list[dict[str, Any]]:
        exported = self.export(parameters)
        response = self.response
        rows = [list(row) for row in zip(exported["terms"], *exported["coefficients"], strict=True)]
        if exported["variances"]:
            rows.append(["residual standard deviation", *np.sqrt(exported["variances"]).tolist()])
        if "dispersions" in exported:
            rows.append(["dispersion", *exported["dispersions"]])
        title = f"Coefficients for {response.name}" + (f" = {response.levels[1]}" if response.levels else "")
        for variable in self.design.predictors:
            if variable.is_exposure:
                title += f" per unit of {variable.name}"
        if baselines := self.design.baselines:
            title += f", against {', '.join(baselines)}"
        columns = ["term", *(f"component {k}" for k in range(self.n_components))]
        return [{"title": title, "columns": columns, "rows": rows}]
