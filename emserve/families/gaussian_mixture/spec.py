from collections.abc import Iterable
from dataclasses import replace
from typing import Any, Literal, Self

from emserve.distributions.gaussian.distribution import MultivariateNormal
from emserve.families.mixture import Mixture
from emserve.families.noisy_mixture import NoisyMixture
from emserve.model.family import Family
from emserve.specs.column_selection import ColumnSelector
from emserve.specs.covariance import Covariances
from emserve.specs.examples import example_data
from emserve.specs.kinds import require_numeric
from emserve.specs.layout import Layout
from emserve.specs.membership import Membership
from emserve.specs.noise import Noise


class GaussianMixture(Covariances, Noise, Membership):
    """Clusters and densities of measurements: each component is a multivariate normal distribution."""

    family: Literal["gaussian_mixture"]

    title = "Gaussian mixture"
    models_only_numbers = True

    @classmethod
    def example_request(cls) -> dict[str, Any]:
        return {
            "data": example_data("faithful.csv", ["eruptions", "waiting"], every=8),
            "model": {"family": "gaussian_mixture", "n_components": 2},
        }

    def resolve(self, selector: ColumnSelector) -> tuple[Self, Layout]:
        layout = self.claim_roles(selector)
        columns = selector.choose(self.columns, require_numeric)
        layout = replace(layout, variables=self.gaussian_variables(selector, columns))
        if all(column.kind in ("nominal", "ordinal") for column in columns):
            selector.warn(
                "discrete_columns",
                "Every column holds a few whole numbers, on which Gaussian components tend to collapse. "
                "If they are categories or ratings, use the family 'latent_class'.",
            )
        return self.resolved(selector, layout, covariance=self.chosen_covariance(selector))

    def has_conjugate_prior(self, structures: Iterable[str | None]) -> bool:
        return set(structures) <= {"full", "VVV"}

    def build(self, layout: Layout) -> Family:
        emission = MultivariateNormal(layout.variables, self.k, self.structure)
        weights = self.mixing_weights(layout)
        if noise := self.uniform_noise(layout):
            return NoisyMixture(emission, layout.classes, weights, noise)
        return Mixture(emission, classes=layout.classes, weights=weights)
