"""Gaussian columns that are jointly normal given the class, beside a table's other columns."""

from dataclasses import replace
from typing import Any

import numpy as np

from emserve.distributions.collapse import FEWEST_ROWS
from emserve.distributions.column import ColumnGroup, path_of
from emserve.distributions.gaussian.covariance_structures import Structure
from emserve.distributions.gaussian.distribution import MultivariateNormal
from emserve.distributions.univariate_normal import Gaussian
from emserve.em.axes import NamedArray
from emserve.em.data import Rows
from emserve.em.parameters import bad_init
from emserve.em.prior import Prior
from emserve.numerics import linalg
from emserve.numerics.arrays import Array, Parameters, Statistics


class JointlyNormal(MultivariateNormal):
    """Users see each column's mean and variance under "distributions", and the matrices in "covariances"."""

    def __init__(self, group: ColumnGroup, structure: Structure) -> None:
        self.group = group
        self.prefix = "jointly normal:"
        self.names = [variable.name for variable in group.variables]
        self._marginals = Gaussian(group)
        super().__init__(group.variables, group.k, structure)

    def _own_rows(self, rows: Rows) -> Rows:
        return Rows(self.cells(rows), rows.weights)

    def cells(self, rows: Rows) -> Array:
        return rows.values[self.group.columns]

    def embed(self, rows: Rows) -> Array:
        return self._marginals.embed(rows)

    def use_prior(self, prior: Prior) -> None:
        super().use_prior(replace(prior, rows=self._own_rows(prior.rows)))

    def draw_missing(
        self, parameters: Parameters, rows: Rows, components: Array, rng: np.random.Generator
    ) -> Array:
        return super().draw_missing(parameters, self._own_rows(rows), components, rng)

    def _collapses(self, statistics: Statistics, parameters: Parameters) -> tuple[Array, Array]:
        """A class that hardly ever has a cell in some column, as beside a point mass, has not collapsed there."""
        if self.structure.diagonal:
            is_unused = np.round(statistics["counts"]) < (FEWEST_ROWS if self.prior else 1)
            statistics = statistics | {
                "counts": np.where(is_unused, 1.0, statistics["counts"]),
                "scatters": np.where(is_unused, self.scales**2 + 2 * self.floor, statistics["scatters"]),
            }
        return super()._collapses(statistics, parameters)

    @property
    def public_names(self) -> list[str]:
        return ["distributions", "gaussian_columns", "covariances"]

    def named_arrays(self) -> list[NamedArray]:
        return [self.named_array("covariances", "component", "column", "other_column")]

    def export(self, parameters: Parameters) -> dict[str, Any]:
        return {"gaussian_columns": self.names, "covariances": self.covariances(parameters)[0].tolist()}

    def export_column(self, parameters: Parameters, column: int) -> dict[str, Any]:
        variances = parameters[self.covariance_name]
        if not self.structure.diagonal:
            variances = linalg.diagonal(variances)
        return self._marginals.export_column({"mean": parameters["means"], "variance": variances}, column)

    def parse(self, given: dict[str, Any]) -> Parameters:
        """The matrices overrule the columns' variances."""
        marginals = self._marginals.parse(given)
        parameters = {"means": marginals["mean"]} if "mean" in marginals else {}
        if given.get("covariances") is not None:
            if given.get("gaussian_columns") not in (None, self.names):
                raise bad_init("gaussian_columns", f"must be the model's, in its order: {self.names!r:.1000}")
            return parameters | super().parse({"covariances": given["covariances"]})
        if "variance" not in marginals:
            return parameters
        if np.isnan(marginals["variance"]).any():
            lacking = self.variables[int(np.isnan(marginals["variance"][0, 0]).argmax())]
            raise bad_init(
                f"{path_of(lacking)}.variance", "is needed, as other jointly normal columns have one"
            )
        return parameters | super().parse({"variances": marginals["variance"][0].tolist()})
