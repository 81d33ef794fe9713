from dataclasses import replace
from typing import Any, Literal, Self

from emserve.em.family import Family
from emserve.em.student import StudentEmission, StudentMixture
from emserve.families.catalog import Catalog, unless_numeric
from emserve.families.covariance import Covariances
from emserve.families.examples import example_data
from emserve.families.layout import Layout
from emserve.families.spec import Labelled


class StudentTMixture(Covariances, Labelled):
    """Clusters despite outliers: each component is a Student-t, with its own 1 to 200 degrees of freedom."""

    family: Literal["student_t_mixture"]

    @classmethod
    def example_request(cls) -> dict[str, Any]:
        return {
            "data": example_data("faithful.csv", ["eruptions", "waiting"], every=8),
            "model": {"family": "student_t_mixture", "n_components": 2},
        }

    def resolve(self, catalog: Catalog) -> tuple[Self, Layout]:
        layout = self.claim_roles(catalog)
        variables = catalog.gaussian(catalog.choose(self.columns, unless_numeric), self.transforms)
        return self.resolved(
            catalog, replace(layout, variables=variables), covariance=self.chosen_covariance(catalog)
        )

    def build(self, layout: Layout, fixed: frozenset[str]) -> Family:
        return StudentMixture(
            StudentEmission(layout.variables, self.k, self.structure, fixed), layout.classes
        )
