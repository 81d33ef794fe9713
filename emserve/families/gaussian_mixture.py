from dataclasses import replace
from typing import Any, Literal, Self

from emserve.em.family import Family
from emserve.em.mixture import Mixture
from emserve.em.normal.emission import GaussianEmission
from emserve.families.catalog import MAX_CODED_VALUES, Catalog, unless_numeric
from emserve.families.covariance import Covariances
from emserve.families.examples import example_data
from emserve.families.layout import Layout
from emserve.families.spec import Labelled


class GaussianMixture(Covariances, Labelled):
    """Clusters and densities of measurements: each component is a multivariate normal distribution."""

    family: Literal["gaussian_mixture"]

    @classmethod
    def example_request(cls) -> dict[str, Any]:
        return {
            "data": example_data("faithful.csv", ["eruptions", "waiting"], every=8),
            "model": {"family": "gaussian_mixture", "n_components": 2},
        }

    def resolve(self, catalog: Catalog) -> tuple[Self, Layout]:
        layout = self.claim_roles(catalog)
        columns = catalog.choose(self.columns, unless_numeric)
        layout = replace(layout, variables=catalog.gaussian(columns, self.transforms))
        if all(c.type != "number" and 0 < (c.n_distinct or 0) <= MAX_CODED_VALUES for c in columns):
            catalog.warn(
                "discrete_columns",
                "Every column holds a few whole numbers, on which Gaussian components tend to collapse. "
                "If they are categories or ratings, use the family 'latent_class'.",
            )
        return self.resolved(catalog, layout, covariance=self.chosen_covariance(catalog))

    def build(self, layout: Layout, fixed: frozenset[str]) -> Family:
        return Mixture(GaussianEmission(layout.variables, self.k, self.structure, fixed), layout.classes)
