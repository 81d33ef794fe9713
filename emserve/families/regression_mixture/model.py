"""A mixture of regressions:  p(y | x) = Σ_k π_k f(y; β_kᵀ x).  The predictors are given, not modelled."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np

from emserve.distributions.regression.base import Prepared, Regression
from emserve.distributions.regression.glm import GeneralizedRegression, LogisticRegression
from emserve.em.data import Rows
from emserve.errors import Notice
from emserve.families.mixture import Mixture, MixtureBlock, normalize
from emserve.numerics.arrays import Array, Parameters, Statistics, Sums
from emserve.search import partitions
from emserve.search.family import Start


class RegressionMixture(Mixture):
    emission: Regression

    def __init__(self, emission: Regression, classes: Sequence[str] | None = None) -> None:
        super().__init__(emission, classes)
        self.defers_q = isinstance(emission, GeneralizedRegression)

    def has_observations(self, rows: Rows) -> Array:
        return ~np.any(np.isnan(rows.values), axis=0)

    def n_values(self, n_cells: Array) -> float:
        return float(n_cells[-1])  # the predictors are given, not modelled

    def initialize(self, rows: Rows, starts: Sequence[Start]) -> Parameters:
        rows = rows.select(rows.weights > 0)
        data = partitions.WeightedPoints(self.emission.embed(rows), rows.weights, self.n_components)

        def partition(start: Start) -> Array:
            if start.number == 0 or self.n_components == 1:
                return self._residual_quantile_groups(data.plain.points[0], rows.weights)
            if start.number % 3:
                return self._few_rows(rows.weights, start.rng)
            return data.partition(Start(start.number // 3 - 1, start.rng))

        return self._fit_to(rows, starts, partition)

    def _residual_quantile_groups(self, residuals: Array, weights: Array) -> Array:
        """Equal shares of the rows, from those furthest below the common line to those furthest above."""
        order, k = np.argsort(residuals), self.n_components
        ranks = np.empty(len(order))
        ranks[order] = (np.cumsum(weights[order]) - weights[order] / 2) / weights.sum()
        return (np.minimum((ranks * k).astype(int), k - 1) == np.arange(k)[:, None]).astype(float)

    def _few_rows(self, weights: Array, rng: np.random.Generator) -> Array:
        """Lines through a few random rows each. Large groups would all give nearly the same line."""
        count = int((len(self.emission.design.terms) + 1) * np.exp(rng.uniform(0, 1.5)))
        count *= 3 if isinstance(self.emission, LogisticRegression) else 1  # a yes or no says less
        return rng.multinomial(count, weights / weights.sum(), self.n_components) / weights

    def split_and_merge(self, rows: Rows, optimum: Parameters, starts: Sequence[Start]) -> Parameters | None:
        return super().split_and_merge(rows.select(rows.weights > 0), optimum, starts)

    def prepare(self, parameters: Parameters, source: Parameters | None = None) -> Prepared:
        prepared = super().prepare(parameters)
        return replace(prepared, source=super().prepare(source)) if self.defers_q and source else prepared

    def e_step(self, prepared: Prepared, block: MixtureBlock) -> Sums:
        sums = super().e_step(prepared, block)
        if prepared.source:
            posterior, scores = (
                self.emission.evaluate(each, block.emitted)[0] for each in (prepared.source, prepared)
            )
            totals, _ = normalize(posterior, block.allowed)
            sums["deferred_q"] = np.vecdot(
                np.einsum("skn,skn->sn", posterior, scores), block.weights / totals
            )
        return sums

    def diagnose(self, statistics: Statistics, parameters: Parameters) -> list[Notice]:
        notices = super().diagnose(statistics, parameters)
        n_patterns = prod(
            len(variable.levels) if variable.levels else np.inf for variable in self.variables[:-1]
        )
        if (
            isinstance(self.emission, LogisticRegression)
            and self.classes is None
            and self.n_parameters > n_patterns
        ):
            detail = (
                f"The model has {self.n_parameters} parameters, but a yes or no gives only one probability for each "
                f"of the {n_patterns} combinations of predictors. Use fewer components, or add a numeric predictor."
            )
            notices.append(Notice("not_identified", detail))
        return notices

    def infer(self, parameters: Parameters, rows: Rows) -> dict[str, Array]:
        fields = super().infer(parameters, rows)
        means = parameters["weights"][0] @ self.emission.means(parameters, self.emission.pack(rows))
        return {
            **fields,
            "log_density": np.where(self.has_observations(rows), fields["log_density"], np.nan),
            "mean": np.where(
                np.isnan(rows.values[:-1]).any(axis=0), np.nan, means + self.emission.response.centre
            ),
        }

    def impute(self, parameters: Parameters, rows: Rows) -> Array:
        return np.where(np.isnan(rows.values[:-1]).any(axis=0), np.nan, super().impute(parameters, rows))

    def tables(self, parameters: Parameters) -> list[dict[str, Any]]:
        exported, response = self.emission.export(parameters), self.emission.response
        rows = [list(row) for row in zip(exported["terms"], *exported["coefficients"], strict=True)]
        if exported["variances"]:
            rows.append(["residual standard deviation", *np.sqrt(exported["variances"]).tolist()])
        title = f"Coefficients for {response.name}" + (f" = {response.levels[1]}" if response.levels else "")
        if baselines := [
            f"{variable.name} = {variable.levels[0]}" for variable in self.variables[:-1] if variable.levels
        ]:
            title += f", against {', '.join(baselines)}"
        columns = ["term", *(f"component {k}" for k in range(self.n_components))]
        return [{"title": title, "columns": columns, "rows": rows}]
