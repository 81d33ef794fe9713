"""The fields that every mixture has: known classes, and covariates that say who is in which."""

from typing import Any, Self

from emserve.distributions.multinomial_logit import MultinomialLogit
from emserve.distributions.probabilities import MixingWeights
from emserve.em.component import Component
from emserve.specs.base import Labelled
from emserve.specs.column_selection import ColumnSelector
from emserve.specs.fields import Names
from emserve.specs.layout import Layout
from emserve.specs.predictors import with_covariates
from emserve.specs.terms import Terms


class MembershipCovariates(Terms):
    membership_columns: Names | None = None
    """Covariates on which class membership depends, by a multinomial logit. They are not modelled themselves."""

    def given_columns(self) -> list[str]:
        """Those of `columns` that are not modelled either, and so may be covariates too."""
        return []

    def designs(self, layout: Layout) -> list[list[str]]:
        return [*super().designs(layout), self.membership_columns or []]

    def claim_roles(self, selector: ColumnSelector) -> Layout:
        layout = super().claim_roles(selector)
        shared = set(self.given_columns())
        for name in self.membership_columns or ():
            if name in shared:
                shared.remove(name)
            else:
                selector.role(name, "membership_columns")
        return layout

    def resolved(self, selector: ColumnSelector, layout: Layout, **fields: Any) -> tuple[Self, Layout]:
        if names := self.membership_columns:
            layout = with_covariates(selector, layout, names, "membership", self)
        return super().resolved(selector, layout, **fields)

    def input_columns(self, layout: Layout) -> list[str]:
        return list(dict.fromkeys([*super().input_columns(layout), *(self.membership_columns or ())]))


class Membership(MembershipCovariates, Labelled):
    def mixing_weights(self, layout: Layout) -> Component:
        """Of a candidate."""
        if not self.membership_columns:
            return MixingWeights(self.k)
        places = layout.covariate_places(self.membership_columns)
        return MultinomialLogit("membership", "weights", layout.covariates, places, (self.k,))
