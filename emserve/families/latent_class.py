from dataclasses import replace
from typing import Any, Literal, Self

from emserve.em.family import Family
from emserve.em.latent_class import LatentClasses
from emserve.families.catalog import Catalog
from emserve.families.distributions import Distributions
from emserve.families.examples import example_data
from emserve.families.layout import Layout
from emserve.families.spec import Labelled


class LatentClass(Distributions, Labelled):
    """Types and segments from answers, counts, waiting times and measurements, independent within a class."""

    family: Literal["latent_class"]

    @classmethod
    def example_request(cls) -> dict[str, Any]:
        return {
            "data": example_data("penguins.csv", ["island", "sex", "bill_depth_mm", "body_mass_g"], every=8),
            "model": {"family": "latent_class", "n_components": 2},
        }

    def resolve(self, catalog: Catalog) -> tuple[Self, Layout]:
        layout = self.claim_roles(catalog)
        variables, distributions = self.choose_distributions(catalog)
        return self.resolved(catalog, replace(layout, variables=variables), distributions=distributions)

    def build(self, layout: Layout, fixed: frozenset[str]) -> Family:
        return LatentClasses(self.column_emission(layout, fixed), layout.classes)
