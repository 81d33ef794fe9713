"""The fields of families in which each component is a regression of a response on `columns`."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Literal

from emserve.distributions.regression.base import Regression
from emserve.distributions.regression.glm import LogisticRegression, PoissonRegression
from emserve.distributions.regression.linear import LinearRegression
from emserve.em.data import Variable
from emserve.specs.base import Components
from emserve.specs.column_selection import ColumnSelector
from emserve.specs.layout import Layout
from emserve.specs.predictors import predictor_of, require_predictor, response_of, validate_design

_REGRESSIONS: dict[str, Callable[[Sequence[Variable], int, frozenset[str]], Regression]] = {
    "gaussian": LinearRegression,
    "poisson": PoissonRegression,
    "bernoulli": LogisticRegression,
}


class Regressions(Components):
    distribution: Literal["gaussian", "poisson", "bernoulli"] | None = None
    """Of the response. Default: bernoulli for text or booleans, where the later of two levels is 1; else gaussian."""

    def choose_regression(self, selector: ColumnSelector, layout: Layout, name: str) -> tuple[Layout, str]:
        """The layout with the predictors and then this response, and `distribution`. Claim the roles first."""
        column = selector.role(name, "response_column")
        distribution = self.distribution or (
            "bernoulli" if column.type in ("text", "boolean") else "gaussian"
        )
        response = response_of(selector, column, distribution)
        columns = selector.choose(self.columns, require_predictor, allow_none=True)
        predictors = [predictor_of(selector, column) for column in columns]
        layout = replace(layout, variables=(*predictors, response), optional=(response.name,))
        return validate_design(selector, layout), distribution

    def regression_emission(self, variables: Sequence[Variable], fixed: frozenset[str]) -> Regression:
        """Of a candidate."""
        assert self.distribution is not None
        return _REGRESSIONS[self.distribution](variables, self.k, fixed)
