from dataclasses import replace
from typing import Any, Literal, Self

import numpy as np

from emserve.distributions.regression.design_matrix import INTERCEPT, Design, n_patterns
from emserve.distributions.regression.mixed import MixedRegression
from emserve.em.data import Rows, Unit
from emserve.errors import Notice
from emserve.families.mixture import Mixture
from emserve.families.regression_mixture.initialization import RegressionInitializer
from emserve.families.regression_mixture.subjects import SubjectMixture
from emserve.model.family import Family
from emserve.model.identification import group_models
from emserve.specs.base import bad_model
from emserve.specs.column_selection import ColumnSelector, bad_column
from emserve.specs.examples import example_data
from emserve.specs.fields import Names
from emserve.specs.layout import Layout
from emserve.specs.membership import Membership
from emserve.specs.regression import Regressions, predictor_names
from emserve.specs.seasons import seasonal_column
from emserve.tables.columns import quoted

MAX_RANDOM_TERMS = 12  # the information of their covariance has q⁴ entries


class RegressionMixture(Regressions, Membership):
    """Groups that respond differently: each component is a regression of the response on `columns`."""

    family: Literal["regression_mixture"]
    response_column: str
    """What the predictors explain. New data may lack it."""
    subject_column: str | None = None
    """Tells subjects apart. All of a subject's rows share a class."""
    random_effects: Names | None = None
    """Terms with a Gaussian random coefficient for each subject: "intercept", predictors, or their powers."""

    title = "Regression mixture"

    @property
    def unit(self) -> Unit:  # type: ignore[override]
        return Unit.ROW if self.subject_column is None else Unit.SUBJECT

    @classmethod
    def example_request(cls) -> dict[str, Any]:
        return {
            "data": example_data("penguins.csv", ["bill_length_mm", "bill_depth_mm"], every=8),
            "model": {"family": "regression_mixture", "response_column": "bill_depth_mm", "n_components": 2},
        }

    def claim_roles(self, selector: ColumnSelector) -> Layout:
        layout = super().claim_roles(selector)
        if self.time_column is not None:
            if not self.seasons:
                detail = "time_column only serves seasons. For a trend, list the column in model.columns."
                raise bad_model("time_column", detail)
            selector.set_aside(self.time_column, "model.time_column")
        if self.subject_column is None:
            return layout
        if selector.key(self.subject_column, "subject_column").n_distinct == 1:
            problem = "names only one subject, so there are none to compare. Leave it out"
            raise bad_column(self.subject_column, problem, "model.subject_column")
        return replace(layout, unit_column=self.subject_column)

    @property
    def needs_gaussian(self) -> bool:
        return super().needs_gaussian or bool(self.random_effects)

    def given_columns(self) -> list[str]:
        return self.columns or []

    def implied_size(self, init: dict[str, Any]) -> int | None:
        return super().implied_size(
            {name: value for name, value in init.items() if not name.startswith("random_")}
        )

    def resolve(self, selector: ColumnSelector) -> tuple[Self, Layout]:
        layout, distribution = self.choose_regression(
            selector, self.claim_roles(selector), self.response_column
        )
        if self.random_effects:
            if self.subject_column is None:
                raise bad_model("random_effects", "Random effects are a subject's. Name the subject_column.")
            if distribution != "gaussian":
                detail = f"Random effects need a gaussian response, not {distribution!r}. Leave them out."
                raise bad_model("random_effects", detail)
            self._random_terms(layout)
        fields = {"columns": predictor_names(layout), "time_column": seasonal_column(layout)}
        return self.resolved(selector, layout, distribution=distribution, **fields)

    def _random_terms(self, layout: Layout) -> list[str]:
        """A categorical predictor stands for all its terms."""
        design = Design(layout.variables[:-1])
        terms = []
        known = {v.name: design.terms[span] for v, span in zip(design.predictors, design.spans, strict=True)}
        known |= {term: [term] for term in design.terms}
        for name in self.random_effects or ():
            if name not in known:
                detail = f"{quoted(name)} is neither {INTERCEPT!r} nor a predictor. Add it to model.columns."
                raise bad_model("random_effects", detail)
            terms += known[name]
        if len(set(terms)) < len(terms):
            raise bad_model("random_effects", "A random effect is named twice. Name each once.")
        if not 0 < len(terms) <= MAX_RANDOM_TERMS:
            detail = f"The random effects make {len(terms)} terms, and there may be 1 to {MAX_RANDOM_TERMS}."
            raise bad_model("random_effects", detail)
        return terms

    def most_components(self, sample: Rows) -> tuple[int, str]:
        if sample.lengths is None:
            return super().most_components(sample)
        usable = (sample.weights > 0) & ~np.isnan(sample.values).any(axis=0)
        return int(np.logical_or.reduceat(usable, sample.first_rows).sum()), "subjects"

    def input_columns(self, layout: Layout) -> list[str]:
        exposure = [self.exposure_column] if self.exposure_column else []
        times = [variable.name for variable in layout.variables if not variable.has_slope]
        return [*layout.keys, *times, *super().input_columns(layout), *exposure]

    def build(self, layout: Layout) -> Family:
        emission = (
            MixedRegression(layout.variables, self.k, self._random_terms(layout))
            if self.random_effects
            else self.regression_emission(layout.variables)
        )
        weights = self.mixing_weights(layout)
        if self.subject_column is not None:
            return SubjectMixture(emission, layout.classes, weights)
        return Mixture(emission, layout.classes, RegressionInitializer, weights)

    def check_identifiability(self, family: Family) -> list[Notice]:
        own = group_models(family)
        assert isinstance(own[0], Mixture)
        count = len(own) * n_patterns(
            list(dict.fromkeys([*family.variables[:-1], *own[0].weights.variables]))
        )
        if (
            self.distribution != "bernoulli"
            or self.subject_column
            or family.classes
            or family.n_parameters <= count
        ):
            return []
        detail = (
            f"The model has {family.n_parameters} parameters, but a yes or no gives only one probability for each "
            f"of the {count} combinations of predictors. Use fewer components, or add a numeric predictor."
        )
        return [Notice("not_identified", detail)]
