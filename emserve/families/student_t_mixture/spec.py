from dataclasses import replace
from typing import Any, Literal, Self

from emserve.distributions.student_t import MultivariateT
from emserve.em.data import Variable
from emserve.families.mixture import Mixture
from emserve.families.noisy_mixture import NoisyMixture
from emserve.families.student_t_mixture.initialization import RobustInitializer, is_outlier
from emserve.model.family import Family
from emserve.numerics.arrays import Array
from emserve.specs.column_selection import ColumnSelector
from emserve.specs.covariance import Covariances
from emserve.specs.examples import example_data
from emserve.specs.kinds import require_numeric
from emserve.specs.layout import Layout
from emserve.specs.membership import Membership
from emserve.specs.noise import Noise


class StudentTMixture(Covariances, Noise, Membership):
    """Clusters despite outliers: each component is a Student-t, with its own 1 to 200 degrees of freedom."""

    family: Literal["student_t_mixture"]

    title = "Student-t mixture"
    models_only_numbers = True

    @classmethod
    def example_request(cls) -> dict[str, Any]:
        return {
            "data": example_data("faithful.csv", ["eruptions", "waiting"], every=8),
            "model": {"family": "student_t_mixture", "n_components": 2},
        }

    def resolve(self, selector: ColumnSelector) -> tuple[Self, Layout]:
        layout = self.claim_roles(selector)
        columns = selector.choose(self.columns, require_numeric)
        variables = tuple(
            _with_trimmed_moments(variable, selector.sample_of(variable, column))
            for variable, column in zip(self.gaussian_variables(selector, columns), columns, strict=True)
        )
        return self.resolved(
            selector, replace(layout, variables=variables), covariance=self.chosen_covariance(selector)
        )

    def expects_far_cells(self, name: str) -> bool:
        return True

    def build(self, layout: Layout) -> Family:
        emission = MultivariateT(layout.variables, self.k, self.structure)
        weights = self.mixing_weights(layout)
        if noise := self.uniform_noise(layout):
            return NoisyMixture(emission, layout.classes, weights, noise)
        return Mixture(emission, layout.classes, RobustInitializer, weights)


def _with_trimmed_moments(variable: Variable, cells: Array) -> Variable:
    """With a centre and a scale that outliers have not moved."""
    if not (far := is_outlier(cells)).any() or not (scale := float(cells[~far].std())):
        return variable
    return replace(variable, centre=variable.centre + float(cells[~far].mean()), scale=scale)
