from dataclasses import replace
from typing import Any, Literal, Self

from emserve.distributions.independent import is_jointly_normal
from emserve.em.data import Rows
from emserve.errors import Notice
from emserve.families.latent_class.identifiability import check_identifiability
from emserve.families.mixture import Mixture
from emserve.model.family import Family
from emserve.model.identification import group_models
from emserve.specs.censoring import Censored
from emserve.specs.column_selection import ColumnSelector
from emserve.specs.covariance import Covariance, Covariances
from emserve.specs.dependence import DependentColumns
from emserve.specs.examples import example_data
from emserve.specs.layout import Layout
from emserve.specs.membership import Membership

# Point masses in a row's Gaussian columns, on average. Beyond so many, "auto" estimates no correlations.
MOST_GAPS = 2.0
# Independent or correlated, and shared or each class's own. The others tie together columns of unlike units.
AUTO_STRUCTURES = ("EEI", "VVI", "EEE", "VVV")


class LatentClass(Covariances, DependentColumns, Censored, Membership):
    """Types and segments from answers, ratings, counts, amounts, waiting times and measurements, in any mix.

    Columns are independent within a class, except as `covariance` and `dependent_columns` say.
    """

    family: Literal["latent_class"]
    covariance: Covariance = None
    """Of the Gaussian columns within a class. Default: they are independent."""

    title = "Latent class"
    component_noun = "class"

    @classmethod
    def example_request(cls) -> dict[str, Any]:
        return {
            "data": example_data("penguins.csv", ["island", "sex", "bill_depth_mm", "body_mass_g"], every=8),
            "model": {"family": "latent_class", "n_components": 2},
        }

    def resolve(self, selector: ColumnSelector) -> tuple[Self, Layout]:
        layout = self.claim_roles(selector)
        variables, fields = self.choose_distributions(selector)
        return self.resolved(selector, replace(layout, variables=variables), **fields)

    def structures(
        self, layout: Layout, sample: Rows, selector: ColumnSelector
    ) -> tuple[list[Any], list[Any], bool]:
        assert isinstance(self.distributions, dict)
        places = [
            place
            for place, variable in enumerate(layout.variables)
            if is_jointly_normal(variable, self.distributions[variable.name])
        ]
        if not places:
            return [None], [None], False
        joint = replace(layout, variables=tuple(layout.variables[place] for place in places))
        names, of_one, auto = super().structures(
            joint, replace(sample, values=sample.values[places]), selector
        )
        if not auto:
            return names, of_one, auto
        has_many_gaps = sum(each.inner.missing_share for each in joint.variables if each.inner) > MOST_GAPS
        tried = [name for name in AUTO_STRUCTURES if name in names and not (has_many_gaps and name[2] != "I")]
        return tried, [name for name in of_one if name in tried], auto

    def build(self, layout: Layout) -> Family:
        structure = self.structure if self.covariance else None
        return Mixture(
            self.column_emission(layout, structure, self.dependent_columns),
            layout.classes,
            weights=self.mixing_weights(layout),
        )

    def check_identifiability(self, family: Family) -> list[Notice]:
        own = group_models(family)
        assert isinstance(own[0], Mixture)
        return check_identifiability(family, own[0].weights.variables, self.dependent_columns)
