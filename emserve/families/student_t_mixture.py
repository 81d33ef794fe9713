from dataclasses import replace
from typing import Any, Literal, Self

from emserve.em.arrays import Array
from emserve.em.data import Variable
from emserve.em.family import Family
from emserve.em.student.emission import StudentEmission
from emserve.em.student.mixture import StudentMixture, far_out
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
        columns = catalog.choose(self.columns, unless_numeric)
        variables = tuple(
            _of_the_bulk(variable, catalog.sample_of(variable, column))
            for variable, column in zip(catalog.gaussian(columns, self.transforms), columns, strict=True)
        )
        return self.resolved(
            catalog, replace(layout, variables=variables), covariance=self.chosen_covariance(catalog)
        )

    def build(self, layout: Layout, fixed: frozenset[str]) -> Family:
        return StudentMixture(
            StudentEmission(layout.variables, self.k, self.structure, fixed), layout.classes
        )


def _of_the_bulk(variable: Variable, cells: Array) -> Variable:
    """With a centre and a scale that outliers have not moved."""
    if not (far := far_out(cells)).any() or not (scale := float(cells[~far].std())):
        return variable
    return replace(variable, centre=variable.centre + float(cells[~far].mean()), scale=scale)
