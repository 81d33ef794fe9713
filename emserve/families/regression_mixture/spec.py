from dataclasses import replace
from math import inf, prod
from typing import Any, Literal, Self

from emserve.distributions.regression.registry import ResponseDistribution, build_regression
from emserve.errors import Notice
from emserve.families.mixture import Mixture
from emserve.families.regression_mixture.initialization import RegressionInitializer
from emserve.search.family import Family
from emserve.specs.base import bad_model
from emserve.specs.column_selection import ColumnSelector
from emserve.specs.examples import example_data
from emserve.specs.layout import Layout
from emserve.specs.membership import Membership
from emserve.specs.predictors import predictor_of, require_predictor, response_of, validate_design


class RegressionMixture(Membership):
    """Groups that respond differently: each component is a regression of the response on `columns`."""

    family: Literal["regression_mixture"]
    response_column: str
    """What the predictors explain. New data may lack it."""
    distribution: ResponseDistribution | None = None
    """Of the response. Default: bernoulli for text or booleans, where the later of two levels is 1; else gaussian."""
    shared_variance: bool = False
    """One residual variance for all components of a gaussian response."""

    @classmethod
    def example_request(cls) -> dict[str, Any]:
        return {
            "data": example_data("penguins.csv", ["bill_length_mm", "bill_depth_mm"], every=8),
            "model": {"family": "regression_mixture", "response_column": "bill_depth_mm", "n_components": 2},
        }

    def resolve(self, selector: ColumnSelector) -> tuple[Self, Layout]:
        layout = self.claim_roles(selector)
        column = selector.role(self.response_column, "response_column")
        distribution = self.distribution or (
            "bernoulli" if column.type in ("text", "boolean") else "gaussian"
        )
        if self.shared_variance and distribution != "gaussian":
            raise bad_model(
                "shared_variance", f"A {distribution!r} response has no residual variance. Leave it out."
            )
        response = response_of(selector, column, distribution)
        columns = selector.choose(self.columns, require_predictor, allow_none=True)
        predictors = [predictor_of(selector, column) for column in columns]
        layout = replace(layout, variables=(*predictors, response), optional=(response.name,))
        layout = validate_design(selector, layout)
        return self.resolved(selector, layout, columns=layout.names[:-1], distribution=distribution)

    def given_columns(self) -> list[str]:
        return self.columns or []

    def build(self, layout: Layout, fixed: frozenset[str]) -> Family:
        assert self.distribution is not None
        emission = build_regression(self.distribution, layout.variables, self.k, fixed, self.shared_variance)
        return Mixture(
            emission, fixed, layout.classes, RegressionInitializer, self.mixing_weights(layout, fixed)
        )

    def check_identifiability(self, family: Family) -> list[Notice]:
        n_patterns = prod(len(v.levels) if v.levels else inf for v in family.variables[:-1])
        if (
            self.distribution != "bernoulli"
            or family.classes is not None
            or family.n_parameters <= n_patterns
        ):
            return []
        detail = (
            f"The model has {family.n_parameters} parameters, but a yes or no gives only one probability for each "
            f"of the {n_patterns} combinations of predictors. Use fewer components, or add a numeric predictor."
        )
        return [Notice("not_identified", detail)]
