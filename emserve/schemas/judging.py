"""Replies that judge a fit."""

from emserve.errors import Decision, Notice
from emserve.schemas.reply import Reply


class GoodnessOfFit(Reply):
    """Against the saturated model."""

    g_squared: float | None = None
    """Of categorical columns."""
    chi_square: float | None
    """Pearson's; for exploratory factors Bartlett's; for confirmatory ones the plain likelihood ratio."""
    degrees_of_freedom: int
    p_value: float | None
    """Of G² or, for factors, of χ². Null without degrees of freedom, and under sampling weights or clusters."""
    rmsea: float | None = None
    tli: float | None = None
    cfi: float | None = None
    srmr: float | None = None
    """These four are for factors."""


class BivariateResidual(Reply):
    columns: list[str]
    """In `dawid_skene`, two raters."""
    residual: float
    """χ² for each degree of freedom."""
    degrees_of_freedom: int
    p_value: float | None
    """Small if the two columns share more than the model explains. Null under sampling weights or clusters."""
    excess_agreement: float | None = None
    """Of two raters: the share of their common items on which they agree, less what independence would give."""


class Diagnostics(Reply):
    """Null for what the family does not have."""

    classification: list[list[float | None]] | None
    """[modal class][class] the mean posterior. A noise component is the last row and column."""
    goodness_of_fit: GoodnessOfFit | None
    """Of categorical columns, null with covariates or missing cells."""
    bivariate_residuals: list[BivariateResidual] | None
    """The largest first. Of over 1,000 pairs, those with the least p-values."""
    residual_autocorrelation: dict[str, list[float | None]] | None
    """Of each numeric column's one-step residuals, at lags 1 to 10."""
    warnings: list[Notice]


class Comparison(Reply):
    """The likelihood-ratio test of the smaller of two nested fits against the larger."""

    statistic: float
    """Twice the difference of their log-likelihoods."""
    degrees_of_freedom: int
    p_value: float | None
    reason: str | None
    """Why `p_value` is null."""


class Outcome(Reply):
    column: str
    means: list[float | None] | None = None
    """[K] of a numeric column."""
    levels: list[str] | None = None
    shares: list[list[float | None]] | None = None
    """[K][levels] of any other."""
    standard_errors: list[float | None] | list[list[float | None]]
    statistic: float | None
    degrees_of_freedom: int | None
    p_value: float | None
    """These three are of a Wald test that the classes are alike."""


class Outcomes(Reply):
    items: list[Outcome]
    decisions: list[Decision]
    warnings: list[Notice]
