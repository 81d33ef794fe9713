from dataclasses import replace
from functools import partial
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import Field

from emserve.distributions.gaussian.distribution import MultivariateNormal
from emserve.distributions.mixture_emission import MixtureEmission
from emserve.distributions.regression.design_matrix import Design
from emserve.em.data import Rows
from emserve.errors import InvalidRequest
from emserve.families.hmm.first_state import LogitFirstState
from emserve.families.hmm.initialization import NestedInitializer, SwitchingInitializer
from emserve.families.hmm.lags import Lags
from emserve.families.hmm.model import HiddenMarkov
from emserve.model.family import Family
from emserve.specs.base import bad_model
from emserve.specs.column_selection import ColumnSelector
from emserve.specs.covariance import Covariances
from emserve.specs.distributions import Distributions
from emserve.specs.examples import example_data
from emserve.specs.fields import Count, Names
from emserve.specs.forms import Form
from emserve.specs.kinds import require_numeric
from emserve.specs.layout import Layout
from emserve.specs.membership import MembershipCovariates
from emserve.specs.predictors import COLLINEAR, with_covariates
from emserve.specs.regression import Regressions, predictor_names
from emserve.specs.sequences import Sequences
from emserve.specs.terms import Terms
from emserve.tables.columns import quoted

MAX_LAGS = 200


class Hmm(Covariances, Distributions, Regressions, MembershipCovariates, Sequences):
    """Regimes in time series and states in event logs: a hidden state follows a Markov chain and emits each row.

    Give `covariance` for multivariate normal rows, or `distributions` for columns that are independent given the
    state, or `response_column` for a regression in each state. With none of them, the criterion chooses
    each column's distribution, and rows are jointly normal if all are Gaussian.
    """

    family: Literal["hmm"]
    response_column: str | None = None
    """Each state is a regression of this on `columns`. New data may lack it."""
    time_column: str | None = None
    """Orders the rows, and is what `seasons` are terms of. Default: a column of the kind `time`."""
    lags: Annotated[Count, Field(le=MAX_LAGS)] | Literal[0] = 0
    """So many of the response's last values are predictors too. A sequence's first rows are conditioned on."""
    transition_columns: Names | None = None
    """A row's cells in these govern the step to the next row, by a multinomial logit from each state."""
    membership_columns: Names | None = None
    """Covariates of each sequence's first state, by a multinomial logit. They are read from its first modelled row."""
    components_per_state: Count = 1
    """Each state emits a mixture of so many Gaussians."""

    title = "Hidden Markov model"
    component_noun = "state"

    @classmethod
    def example_request(cls) -> dict[str, Any]:
        data = example_data("faithful.csv", ["waiting"])
        return {"data": {**data, "rows": data["rows"][:40]}, "model": {"family": "hmm", "n_components": 2}}

    @property
    def n_lags(self) -> int:
        return self.lags

    def resolve(self, selector: ColumnSelector) -> tuple[Self, Layout]:
        self._refuse_clashes()
        covariates = self.transition_columns or []
        layout = self.claim_roles(selector)
        if self.membership_columns and layout.single_sequence:
            detail = "One sequence has only one first state, which covariates cannot explain. Name the sequence_column."
            raise bad_model("membership_columns", detail)
        for name in covariates:
            # A predictor is given too, so it may serve as both.
            if self.response_column is None or name not in (self.columns or ()) or covariates.count(name) > 1:
                selector.role(name, "transition_columns")
        if self.response_column is None:
            layout, fields = self._choose_emission(selector, layout)
        else:
            layout, distribution = self.choose_regression(selector, layout, self.response_column)
            fields = {"columns": predictor_names(layout), "distribution": distribution}
        if covariates:
            layout = with_covariates(selector, layout, covariates, "transition", self)
        return self.resolved(selector, layout, **fields)

    def modelled_columns(self) -> list[str]:
        return super().modelled_columns() if self.response_column is None else [self.response_column]

    def given_columns(self) -> list[str]:
        predictors = self.columns if self.response_column is not None else None
        return [*(predictors or ()), *(self.transition_columns or ())]

    def designs(self, layout: Layout) -> list[list[str]]:
        return [*super().designs(layout), self.transition_columns or []]

    def _refuse_clashes(self) -> None:
        emissions = [
            name
            for name in ("covariance", "distributions", "response_column")
            if getattr(self, name) is not None
        ]
        if len(emissions) > 1:
            hint = " A response's is named in model.distribution." if emissions[-2] == "distributions" else ""
            raise bad_model(emissions[1], f"Give either {emissions[0]} or {emissions[1]}, not both.{hint}")
        if self.response_column is None:
            for name in (
                "lags",
                *Regressions.model_fields.keys() - Terms.model_fields.keys() - {"time_column"},
            ):
                if getattr(self, name):
                    raise bad_model(name, f"model.{name} is for a regression. Name its response_column.")
        elif named := [name for name in ("point_masses", "steps", "rounding") if getattr(self, name)]:
            raise bad_model(named[0], f"A regression takes no {named[0]}. Leave it out.")
        elif self.transforms:
            raise bad_model(
                "transforms", "A regression takes no transforms. Transform the columns in the data."
            )
        if self.components_per_state > 1 and emissions not in ([], ["covariance"]):
            detail = (
                f"components_per_state makes each state a mixture of Gaussians, which rules out {emissions[0]}. "
                "Leave one of them out, or use more states."
            )
            raise bad_model("components_per_state", detail)

    def _choose_emission(self, selector: ColumnSelector, layout: Layout) -> tuple[Layout, dict[str, Any]]:
        """Without a response: the layout with its variables, and the field that says how they are distributed."""
        by_column = self.distributions is not None or selector.init.get("distributions") is not None
        normal = any(selector.init.get(name) is not None for name in ("means", "variances", "covariances"))
        if self.covariance is not None or self.components_per_state > 1 or (normal and not by_column):
            for name in ("point_masses", "steps", "rounding"):
                if getattr(self, name):
                    raise bad_model(name, f"model.{name} is for columns with distributions of their own.")
            variables = self.gaussian_variables(selector, selector.choose(self.columns, require_numeric))
        else:
            variables, fields = self.choose_distributions(selector, joins_gaussians=not by_column)
            is_normal = set(fields["distributions"].values()) == {"gaussian"}
            if by_column or not is_normal or fields["point_masses"] or fields["steps"]:
                return replace(layout, variables=variables), fields
        return replace(layout, variables=variables), {"covariance": self.chosen_covariance(selector)}

    def with_forms(self, forms: dict[str, Form]) -> Self:
        """Once a column is not Gaussian, all are independent given the state."""
        is_normal = all(form == Form("gaussian", form.transform) for form in forms.values())
        if self.covariance is None or is_normal:
            return super().with_forms(forms)
        by_column = {"covariance": None, "distributions": dict.fromkeys(self.columns or (), "gaussian")}
        return self.model_copy(update=by_column).with_forms(forms)

    def resolve_from_sample(self, layout: Layout, sample: Rows, selector: ColumnSelector) -> Layout:
        n_gaussians = max(self.sizes(layout) or [1]) * self.components_per_state
        if self.components_per_state > 1:
            subject = "n_components × components_per_state"
            selector.limits.enforce("max_components", n_gaussians, subject, "Ask for fewer")
        if self.lags:
            _check_lags(Lags(layout.variables, self.lags), sample)
        if first_state := self._first_state(layout, 2):
            steps = Lags(layout.variables, self.lags).steps(sample).rows
            _check_first_steps(first_state, steps, is_whole=len(sample) >= selector.table.n_rows)
        return layout

    def most_components(self, sample: Rows) -> tuple[int, str]:
        return len(sample) // self.components_per_state, "rows"

    def input_columns(self, layout: Layout) -> list[str]:
        needs_more = self.lags or layout.covariates or self.exposure_column or self.seasons
        return layout.inputs(training=False) if needs_more else self.shown_columns(layout)

    def _first_state(self, layout: Layout, k: int) -> LogitFirstState | None:
        if not self.membership_columns:
            return None
        return LogitFirstState(layout.covariates, layout.covariate_places(self.membership_columns), k)

    def build(self, layout: Layout) -> Family:
        chain = partial(
            HiddenMarkov,
            covariates=layout.covariates[: len(self.transition_columns or ())],
            first_state=self._first_state(layout, self.k),
            constants=layout.constant_in_units,
        )
        if self.response_column is not None:
            lags = Lags(layout.variables, self.lags)
            return chain(
                self.regression_emission(lags.variables), lags=lags, initializer=SwitchingInitializer
            )
        if self.covariance is None:
            return chain(self.column_emission(layout))
        m = self.components_per_state
        normal = MultivariateNormal(layout.variables, self.k * m, self.structure)
        return chain(MixtureEmission(normal, m), initializer=NestedInitializer) if m > 1 else chain(normal)


def _check_first_steps(first_state: LogitFirstState, steps: Rows, is_whole: bool) -> None:
    """The covariates have been checked over all rows, but only the first steps count."""
    block = first_state.pack_firsts(steps)
    x = block.x[:, block.complete & (steps.weights[steps.first_rows] > 0)]
    x = x[x.any(axis=1)]  # a level may be in `init` alone, or too rare for a sample
    is_checkable = is_whole or x.shape[1] > len(x)
    if not x.size or (is_checkable and np.linalg.matrix_rank(x @ x.T, rtol=COLLINEAR) < len(x)):
        detail = (
            f"In the {x.shape[1]:,} first rows of sequences that have them, the covariates are constant or follow "
            "from each other. Leave one out of model.membership_columns."
        )
        raise InvalidRequest("collinear_predictors", detail, field="model.membership_columns")


def _check_lags(lags: Lags, sample: Rows) -> None:
    steps = lags.steps(sample).rows
    design = Design(lags.variables[:-1])
    x = design.matrix(steps.values[:-1, ~np.isnan(steps.values).any(axis=0) & (steps.weights > 0)])
    if x.shape[1] <= len(x):
        detail = (
            f"Each sequence's first {lags.order} rows are conditioned on, as are those after a missing response. "
            f"That leaves {x.shape[1]:,} rows, too few for {len(x):,} coefficients. Use fewer lags or predictors."
        )
        raise bad_model("lags", detail)
    without_lags = np.delete(x, lags.terms_in(design), axis=0)
    # A sample may lack a rare level, so the test is whether the lags add their own number to the rank.
    ranks = [np.linalg.matrix_rank(terms @ terms.T, rtol=COLLINEAR) for terms in (x, without_lags)]
    if ranks[0] < ranks[1] + lags.order:
        detail = (
            f"The lags of {quoted(lags.response.name)} follow from each other or from the predictors, so their "
            "coefficients cannot be told apart. Use fewer lags, or leave a lagged copy out of model.columns."
        )
        raise InvalidRequest("collinear_predictors", detail, field="model.lags")
