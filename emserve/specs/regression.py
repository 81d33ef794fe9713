"""The fields of families in which each component is a regression of a response on `columns`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Self

from emserve.distributions.regression.base import Regression
from emserve.distributions.regression.registry import ResponseDistribution, build_regression
from emserve.em.constraints.selection import Constraint
from emserve.em.data import Variable
from emserve.specs.base import bad_model
from emserve.specs.column_selection import ColumnSelector, bad_column
from emserve.specs.forms import Form
from emserve.specs.kinds import NUMERIC, require_counts
from emserve.specs.layout import Layout
from emserve.specs.predictors import predictor_of, require_predictor, response_of, validate_design
from emserve.specs.seasons import Seasons
from emserve.specs.suitable_forms import Cells
from emserve.tables.columns import Column


class Regressions(Seasons):
    distribution: ResponseDistribution | None = None
    """Of the response. Default: poisson with an exposure; bernoulli for two levels, of which the later is 1; else
    gaussian. For counts, the criterion chooses among poisson, negative_binomial and gaussian."""
    shared_variance: bool = False
    """One residual variance for all components of a gaussian response: short for that constraint."""
    exposure_column: str | None = None
    """Of a count: the time or the size over which it was counted. Its logarithm is an offset."""

    def designs(self, layout: Layout) -> list[list[str]]:
        return [*super().designs(layout), predictor_names(layout)]

    def choose_regression(self, selector: ColumnSelector, layout: Layout, name: str) -> tuple[Layout, str]:
        """The layout with the predictors and then this response, and `distribution`. Claim the roles first."""
        column = selector.role(name, "response_column")
        is_rating = column.kind == "ordinal" and column.n_distinct != 2
        usual = "bernoulli" if column.holds_categories and not is_rating else "gaussian"
        distribution = self.distribution or ("poisson" if self.exposure_column else usual)
        if self.shared_variance and distribution != "gaussian":
            raise bad_model(
                "shared_variance", f"A {distribution!r} response has no residual variance. Leave it out."
            )
        response = response_of(selector, column, distribution)
        if self.distribution is None and not selector.init:
            self._offer_distributions(selector, column)
        exposures = self._exposures(selector, distribution)
        columns = selector.choose(self.columns, require_predictor, allow_none=True)
        predictors = [predictor_of(selector, column) for column in columns]
        layout = replace(layout, variables=(*predictors, *exposures, response), optional=(response.name,))
        return validate_design(selector, self.with_seasons(selector, layout), self), distribution

    def implied_constraints(self, layout: Layout) -> list[Constraint]:
        if not self.shared_variance:
            return []
        return [Constraint("variances", equal_across=["component"], source="model.shared_variance")]

    @property
    def needs_gaussian(self) -> bool:
        """Whether another field has a meaning only for a gaussian response."""
        return self.shared_variance

    def _offer_distributions(self, selector: ColumnSelector, column: Column) -> None:
        """For a response that holds counts. The first is the default."""
        kinds = ["poisson", "negative_binomial"]
        if self.exposure_column is None:
            if column.kind != "count" or require_counts(column) or self.needs_gaussian:
                return
            kinds.insert(0, "gaussian")
        if column.n_distinct != 1:
            Cells(selector, column).offer([Form(kind) for kind in kinds])

    def with_forms(self, forms: dict[str, Form]) -> Self:
        if self.distribution is None:
            return super().with_forms(forms)
        (form,) = forms.values()
        return self.model_copy(update={"distribution": form.distribution})

    def _exposures(self, selector: ColumnSelector, distribution: str) -> list[Variable]:
        """None or one."""
        if self.exposure_column is None:
            return []
        if distribution not in ("poisson", "negative_binomial"):
            detail = f"An exposure is for counts, not {distribution!r}. Use 'poisson' or 'negative_binomial'."
            raise bad_model("exposure_column", detail)
        column = selector.role(self.exposure_column, "exposure_column")
        if column.type not in NUMERIC:
            raise bad_column(column.name, f"is {column.type}, not numeric", "model.exposure_column")
        # It may be constant, so it needs no scale. Reading the rows checks that each is positive.
        mean = column.mean if column.mean and column.mean > 0 else 1.0
        return [
            Variable(column.name, domain="positive", mean=mean, scale=column.std or mean, is_exposure=True)
        ]

    def regression_emission(self, variables: Sequence[Variable]) -> Regression:
        """Of a candidate."""
        assert self.distribution is not None
        return build_regression(self.distribution, variables, self.k)


def predictor_names(layout: Layout) -> list[str]:
    """Empty unless the model is a regression."""
    return [
        variable.name
        for variable in layout.variables[:-1]
        if layout.is_regression and variable.has_slope and not variable.is_exposure
    ]
