from dataclasses import replace
from typing import Any, Literal, Self

from emserve.distributions.gaussian.distribution import MultivariateNormal
from emserve.families.hmm.model import HiddenMarkov
from emserve.search.family import Family
from emserve.specs.base import bad_model
from emserve.specs.column_selection import ColumnSelector, require_numeric
from emserve.specs.covariance import Covariances
from emserve.specs.distributions import Distributions
from emserve.specs.examples import example_data
from emserve.specs.layout import Layout
from emserve.specs.sequences import Sequences


class Hmm(Covariances, Distributions, Sequences):
    """Regimes in time series and states in event logs: a hidden state follows a Markov chain and emits each row.

    Give `covariance` for multivariate normal rows, or `distributions` for columns that are independent given the
    state. With neither, rows are normal if every column is a measurement.
    """

    family: Literal["hmm"]

    @classmethod
    def example_request(cls) -> dict[str, Any]:
        data = example_data("faithful.csv", ["waiting"])
        return {"data": {**data, "rows": data["rows"][:40]}, "model": {"family": "hmm", "n_components": 2}}

    def resolve(self, selector: ColumnSelector) -> tuple[Self, Layout]:
        if self.covariance is not None and self.distributions is not None:
            raise bad_model("distributions", "Give either covariance or distributions, not both.")
        layout = self.claim_roles(selector)
        by_column = self.distributions is not None or selector.init.get("distributions") is not None
        normal = any(selector.init.get(name) is not None for name in ("means", "variances", "covariances"))
        if self.covariance is not None or (normal and not by_column):
            variables = selector.gaussian(selector.choose(self.columns, require_numeric), self.transforms)
        else:
            variables, distributions = self.choose_distributions(selector)
            if by_column or set(distributions.values()) != {"gaussian"}:
                return self.resolved(
                    selector, replace(layout, variables=variables), distributions=distributions
                )
        return self.resolved(
            selector, replace(layout, variables=variables), covariance=self.chosen_covariance(selector)
        )

    def build(self, layout: Layout, fixed: frozenset[str]) -> Family:
        if self.covariance is None:
            return HiddenMarkov(self.column_emission(layout, fixed), fixed)
        return HiddenMarkov(MultivariateNormal(layout.variables, self.k, self.structure, fixed), fixed)
