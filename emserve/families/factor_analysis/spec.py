from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal, Self, cast

import numpy as np
from pydantic import Field

from emserve.em.constraints.selection import Constraint
from emserve.em.data import Rows, Transform
from emserve.errors import Notice
from emserve.families.factor_analysis.correlated import CorrelatedFactors
from emserve.families.factor_analysis.model import FactorModel, ledermann_bound
from emserve.families.factor_analysis.rotation import Method
from emserve.model.factor_scale import standard_scale
from emserve.model.family import Family
from emserve.model.identification import determined_under_constraints, group_models
from emserve.model.joint.scales import shares_loadings
from emserve.numerics.parallel_analysis import MOST_COLUMNS, Eigenvalues, pearson
from emserve.specs.base import Components, bad_model
from emserve.specs.column_selection import ColumnSelector
from emserve.specs.examples import example_data
from emserve.specs.fields import Names
from emserve.specs.joint import is_joint
from emserve.specs.kinds import require_ordered
from emserve.specs.layout import Layout
from emserve.tables.columns import listed, quoted

FEWEST_ANSWERS = 20  # in fewer rows, a measurement may have two values by chance
SHOWN_EIGENVALUES = 20


class FactorAnalysis(Components):
    """Latent traits, and PCA with missing cells: `n_components` factors explain the columns' correlations."""

    family: Literal["factor_analysis"]
    noise: Literal["diagonal", "isotropic"] = "diagonal"
    """A noise variance for each column, or one for all, which is probabilistic PCA."""
    rotation: Method | None = None
    """Makes the loadings easier to read, in `result.rotation`, the summary and the scores, but not in `parameters`."""
    factors: Annotated[dict[str, Annotated[Names, Field(min_length=1)]], Field(min_length=1)] | None = None
    """For a confirmatory model: each factor's name → its columns. Other loadings are 0, and the factors correlate."""
    transforms: dict[str, Transform] = {}
    """Column → log or log1p, applied again in prediction. Parameters are on that scale."""

    title = "Factor analysis"
    models_only_numbers = True
    component_noun = "factor"
    columns_are_items: ClassVar[bool] = True

    @classmethod
    def example_request(cls) -> dict[str, Any]:
        columns = ["bill_length_mm", "bill_depth_mm", "flipper_length_mm", "body_mass_g"]
        return {
            "data": example_data("penguins.csv", columns, every=8),
            "model": {"family": "factor_analysis", "n_components": 1},
        }

    @classmethod
    def component_labels(cls, model: dict[str, Any]) -> list[str]:
        return list(model.get("factors") or ())

    def resolve(self, selector: ColumnSelector) -> tuple[Self, Layout]:
        layout = self.claim_roles(selector)
        names = self._columns_of_factors(self.factors, selector) if self.factors else self.columns
        if self.rotation and is_joint(self) and shares_loadings(self.stated_constraints):
            raise bad_model("rotation", "Loadings that groups share cannot be rotated. Leave out rotation.")
        columns = selector.choose(names, require_ordered)
        binary = [column.name for column in columns if column.n_distinct == 2]
        if selector.table.n_rows >= FEWEST_ANSWERS and len(binary) >= max(2, len(columns) / 2):
            detail = (
                f"Columns {listed(binary)} have only two values each. Factor analysis takes them for measurements, "
                "so it understates their loadings, and may find factors that only reflect how common each answer "
                "is. Use the family 'item_response'."
            )
            selector.warn("discrete_columns", detail)
        layout = replace(layout, variables=selector.gaussian(columns, self.transforms))
        return self.resolved(
            selector, layout, **({"n_components": len(self.factors)} if self.factors else {})
        )

    def _columns_of_factors(self, factors: dict[str, list[str]], selector: ColumnSelector) -> list[str]:
        if self.n_components not in ("auto", len(factors), [len(factors)]):
            detail = (
                f"model.factors names {len(factors)} factors, so leave out n_components, or make it the same."
            )
            raise bad_model("n_components", detail)
        if self.rotation:
            raise bad_model(
                "rotation", "The zeros in model.factors leave nothing to rotate. Leave out rotation."
            )
        known = self.columns or selector.table.names
        for factor, names in factors.items():
            for name in names:
                if name not in known:
                    place = "model.columns" if self.columns else "the data"
                    raise bad_model(
                        "factors",
                        f"The factor {quoted(factor)} has the column {quoted(name)}, which is not in {place}.",
                    )
        return self.columns or list(dict.fromkeys(name for names in factors.values() for name in names))

    def resolve_from_sample(self, layout: Layout, sample: Rows, selector: ColumnSelector) -> Layout:
        """A criterion adds a factor for every small misfit once there are many rows, so "auto" asks the eigenvalues.

        Isotropic noise depends on the columns' units, which correlations lack, so there the criterion chooses.
        """
        if self.n_components != "auto" or self.noise == "isotropic" or len(layout.variables) > MOST_COLUMNS:
            return layout
        eigenvalues = self._eigenvalues(sample)
        layout = replace(layout, eigenvalues=eigenvalues)
        n_shown = eigenvalues.n_factors + 1
        observed, by_chance = (
            ", ".join(f"{value:.2f}" for value in values[:n_shown][:SHOWN_EIGENVALUES])
            for values in (eigenvalues.observed, eigenvalues.by_chance)
        )
        detail = (
            f"Parallel analysis sets the number of factors to {_n_factors(layout)}. The eigenvalues of the "
            f"correlations begin {observed}, where unrelated columns would give up to {by_chance}. Name another "
            "number in model.n_components, or list several for the criterion to compare."
        )
        selector.decide("factors_chosen", detail, "model.n_components")
        return layout

    def layout_of_group(self, layout: Layout, rows: Rows) -> dict[str, Any]:
        return {"eigenvalues": self._eigenvalues(rows)} if layout.eigenvalues else {}

    def _eigenvalues(self, rows: Rows) -> Eigenvalues:
        return pearson(rows.values, rows.weights, self.weight_type == "frequency").eigenvalues()

    def sizes(self, layout: Layout) -> list[int] | None:
        return super().sizes(layout) or ([_n_factors(layout)] if layout.eigenvalues else None)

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
            ledermann_bound(len(layout.variables), self.noise == "isotropic"),
            int(np.count_nonzero(sample.weights)) - 2,
        )

    def implied_constraints(self, layout: Layout) -> list[Constraint]:
        """Confirmatory factors have the variance 1, unless other groups set their scale."""
        if not self.factors or layout.has_free_scale:
            return []
        return standard_scale(list(self.factors), uncorrelated=False)[1]

    def check_identifiability(self, family: Family) -> list[Notice]:
        d = len(family.variables)
        determined = determined_under_constraints(
            family, lambda own, parameters, n: cast(FactorModel, own).moment_probes(parameters, n)
        )
        if determined is None:
            determined = len(group_models(family)) * d * (d + 3) // 2
        if family.n_parameters <= determined:
            return []
        most = ledermann_bound(d, self.noise == "isotropic")
        advice = f"Use at most {most} factors." if most else "Use more columns."
        if self.factors or family.n_components <= most:
            advice = (
                "Give each factor three columns of its own, or two and a correlation, or add constraints."
            )
        detail = (
            f"The model has {family.n_parameters} parameters, but the means and covariances of {d} columns can "
            f"determine only {determined}, so other values fit equally well. {advice}"
        )
        return [Notice("not_identified", detail)]

    def build(self, layout: Layout) -> Family:
        isotropic = self.noise == "isotropic"
        if self.factors or layout.has_free_scale:
            return CorrelatedFactors(layout.variables, self.k, isotropic, self.factors, layout.has_free_scale)
        return FactorModel(layout.variables, self.k, isotropic, self.rotation, layout.eigenvalues)


def _n_factors(layout: Layout) -> int:
    """As many as exceed chance, but at least one, and no more than the columns identify."""
    assert layout.eigenvalues is not None
    return max(min(layout.eigenvalues.n_factors, ledermann_bound(len(layout.variables), False)), 1)
