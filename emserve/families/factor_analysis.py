from dataclasses import replace
from typing import Any, Literal, Self

import numpy as np

from emserve.em.data import Rows, Transform
from emserve.em.factors.family import FactorModel, most_identified
from emserve.em.family import Family
from emserve.families.catalog import Catalog, unless_numeric
from emserve.families.examples import example_data
from emserve.families.layout import Layout
from emserve.families.spec import Components


class FactorAnalysis(Components):
    """Latent traits, and PCA with holes in the data: `n_components` factors explain the columns' correlations."""

    family: Literal["factor_analysis"]
    noise: Literal["diagonal", "isotropic"] = "diagonal"
    """A noise variance for each column, or one for all, which is probabilistic PCA."""
    transforms: dict[str, Transform] = {}
    """Column → log or log1p, applied again in prediction. Parameters are on that scale."""

    @classmethod
    def example_request(cls) -> dict[str, Any]:
        columns = ["bill_length_mm", "bill_depth_mm", "flipper_length_mm", "body_mass_g"]
        return {
            "data": example_data("penguins.csv", columns, every=8),
            "model": {"family": "factor_analysis", "n_components": 1},
        }

    def resolve(self, catalog: Catalog) -> tuple[Self, Layout]:
        layout = self.claim_roles(catalog)
        columns = catalog.choose(self.columns, unless_numeric)
        return self.resolved(catalog, replace(layout, variables=catalog.gaussian(columns, self.transforms)))

    def implied_size(self, init: dict[str, Any]) -> int | None:
        loadings = init.get("loadings")
        return (
            len(loadings[0])
            if isinstance(loadings, list) and loadings and isinstance(loadings[0], list)
            else None
        )

    def most_components(self, sample: Rows) -> tuple[int, str]:
        return len(sample.values), "columns"

    def most_automatic(self, layout: Layout, sample: Rows) -> int:
        # With one factor fewer than the rows, nothing would be left for the noise.
        return min(
            most_identified(len(layout.variables), self.noise == "isotropic"),
            int(np.count_nonzero(sample.weights)) - 2,
        )

    def build(self, layout: Layout, fixed: frozenset[str]) -> Family:
        return FactorModel(layout.variables, self.k, self.noise == "isotropic", fixed)
