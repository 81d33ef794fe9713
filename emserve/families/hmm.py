from dataclasses import replace
from typing import Any, Literal, Self

from emserve.em.family import Family
from emserve.em.markov.family import HiddenMarkov
from emserve.em.normal.emission import GaussianEmission
from emserve.families.catalog import Catalog, unless_numeric
from emserve.families.covariance import Covariances
from emserve.families.distributions import Distributions
from emserve.families.examples import example_data
from emserve.families.layout import Layout
from emserve.families.spec import Sequences, bad_model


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

    def resolve(self, catalog: Catalog) -> tuple[Self, Layout]:
        if self.covariance is not None and self.distributions is not None:
            raise bad_model("distributions", "Give either covariance or distributions, not both.")
        layout = self.claim_roles(catalog)
        by_column = self.distributions is not None or catalog.init.get("distributions") is not None
        normal = any(catalog.init.get(name) is not None for name in ("means", "variances", "covariances"))
        if self.covariance is not None or (normal and not by_column):
            variables = catalog.gaussian(catalog.choose(self.columns, unless_numeric), self.transforms)
        else:
            variables, distributions = self.choose_distributions(catalog)
            if by_column or set(distributions.values()) != {"gaussian"}:
                return self.resolved(
                    catalog, replace(layout, variables=variables), distributions=distributions
                )
        return self.resolved(
            catalog, replace(layout, variables=variables), covariance=self.chosen_covariance(catalog)
        )

    def build(self, layout: Layout, fixed: frozenset[str]) -> Family:
        if self.covariance is None:
            return HiddenMarkov(self.column_emission(layout, fixed))
        return HiddenMarkov(GaussianEmission(layout.variables, self.k, self.structure, fixed))
