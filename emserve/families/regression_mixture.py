from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Literal, Self

from emserve.em.data import Variable
from emserve.em.family import Family
from emserve.em.regression import mixture
from emserve.em.regression.emission import Regression
from emserve.em.regression.generalized import LogisticRegression, PoissonRegression
from emserve.em.regression.linear import LinearRegression
from emserve.families.catalog import NUMERIC, Catalog, bad_column, unless_categories
from emserve.families.examples import example_data
from emserve.families.layout import Layout
from emserve.families.predictors import settle_predictors
from emserve.families.spec import Components, Labelled
from emserve.tables.columns import Column

_REGRESSIONS: dict[str, Callable[[Sequence[Variable], int, frozenset[str]], Regression]] = {
    "gaussian": LinearRegression,
    "poisson": PoissonRegression,
    "bernoulli": LogisticRegression,
}


class RegressionMixture(Components, Labelled):
    """Groups that respond differently: each component is a regression of the response on `columns`."""

    family: Literal["regression_mixture"]
    response_column: str
    """What the predictors explain. New data may lack it."""
    distribution: Literal["gaussian", "poisson", "bernoulli"] | None = None
    """Of the response. Default: bernoulli for text or booleans, where the later of two levels is 1; else gaussian."""

    @classmethod
    def example_request(cls) -> dict[str, Any]:
        return {
            "data": example_data("penguins.csv", ["bill_length_mm", "bill_depth_mm"], every=8),
            "model": {"family": "regression_mixture", "response_column": "bill_depth_mm", "n_components": 2},
        }

    def resolve(self, catalog: Catalog) -> tuple[Self, Layout]:
        layout = self.claim_roles(catalog)
        column = catalog.role(self.response_column, "response_column")
        distribution = self.distribution or (
            "bernoulli" if column.type in ("text", "boolean") else "gaussian"
        )
        response = _response(catalog, column, distribution)
        columns = catalog.choose(self.columns, _unless_predictor, allow_none=True)
        predictors = [
            catalog.categorical(c) if c.type in ("text", "boolean") else catalog.numeric(c) for c in columns
        ]
        layout = replace(layout, variables=(*predictors, response), optional=(response.name,))
        layout = settle_predictors(catalog, layout)
        return self.resolved(catalog, layout, columns=layout.names[:-1], distribution=distribution)

    def build(self, layout: Layout, fixed: frozenset[str]) -> Family:
        assert self.distribution is not None
        emission = _REGRESSIONS[self.distribution](layout.variables, self.k, fixed)
        return mixture.RegressionMixture(emission, layout.classes)


def _unless_predictor(column: Column) -> str | None:
    return None if column.type in NUMERIC else unless_categories(column)


def _response(catalog: Catalog, column: Column, distribution: str) -> Variable:
    if distribution == "gaussian":
        return catalog.numeric(column)
    if distribution == "poisson" or column.type in NUMERIC:
        return catalog.numeric(
            column, domain="count" if distribution == "poisson" else "binary", centred=False
        )
    if column.n_distinct != 2:
        problem = (
            "does not have exactly two levels, as a 'bernoulli' response must. Recode it, or name another"
        )
        raise bad_column(column.name, problem, "model.response_column")
    return catalog.categorical(column)
