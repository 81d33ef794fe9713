"""What a fitted model says."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from emserve.errors import Notice

StopReason = Literal["converged", "max_iter", "max_seconds", "degenerate", "bound_violated", "pruned"]


class _Reply(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True)


class Replicates(_Reply):
    """How the bootstrap went. Failed replicates are left out of the intervals."""

    succeeded: int
    failed: int


class FitResult(_Reply):
    model: dict[str, Any]
    """The winner, with its columns and nothing left "auto"."""
    log_likelihood: float
    n_parameters: int
    n_rows: int
    aic: float
    bic: float
    icl: float | None
    converged: bool
    stop_reason: StopReason
    n_iterations: int
    n_passes: int
    n_starts: int
    n_starts_at_best: int
    monotone: bool
    """Whether ℓ(t-1) ≤ ELBO(t) ≤ ℓ(t) held at every step."""
    parameters: dict[str, Any] | None = None
    """Left out of lists, as are `standard_errors` and `intervals`."""
    standard_errors: dict[str, Any] | None = None
    intervals: dict[str, Any] | None = None
    """Shaped like `parameters`, with a 95% interval [lower, upper] in place of each number."""
    replicates: Replicates | None = None


class ComponentSummary(_Reply):
    component: int
    name: str | None = Field(alias="class")
    size: float
    """The expected number of rows."""
    share: float
    certainty: float | None
    """The mean posterior probability of this component, over the rows most likely in it."""
    typical: dict[str, float | str | None]
    """Each column's mean, or most likely level."""
    intervals: dict[str, tuple[float, float]] | None = None
    """With a bootstrap: the 95% interval of each typical number."""


class SummaryTable(_Reply):
    """What is particular to a family, such as loadings or each rater's accuracy."""

    title: str
    columns: list[str]
    rows: list[list[float | str | None]]


class Summary(_Reply):
    family: str
    n_rows: int
    overall: dict[str, float | str | None]
    components: list[ComponentSummary]
    """Empty for families without classes."""
    tables: list[SummaryTable]


class SequenceForecast(_Reply):
    """One sequence's next steps. `mean`, `lower` and `upper` are [steps][columns]."""

    sequence: str | None
    mean: list[list[float | None]]
    lower: list[list[float | None]]
    upper: list[list[float | None]]
    probabilities: list[list[float]] | None = None
    """Hidden Markov models: of each state, [steps][K]."""
    level_probabilities: dict[str, dict[str, list[float]]] | None = None
    """For categorical columns, whose mean and interval are null: column → level → [steps]."""


class Forecast(_Reply):
    fit_id: str
    columns: list[str]
    coverage: float
    sequences: list[SequenceForecast]
    warnings: list[Notice]


class Prediction(_Reply):
    """One entry per input row, in input order. A family gives only the fields that it has."""

    fit_id: str
    item: list[str] | None = None
    label: list[int] | None = None
    class_name: list[str | None] | None = Field(None, alias="class")
    probabilities: list[list[float]] | None = None
    filtered_probabilities: list[list[float]] | None = None
    log_density: list[float | None] | None = None
    density_quantile: list[float | None] | None = None
    mean: list[float | None] | None = None
    scores: list[list[float]] | None = None
    smoothed: list[list[float]] | None = None
    """State space: each column's signal given the whole sequence, without the observation noise."""
    smoothed_sd: list[list[float]] | None = None
    """The standard deviation of `smoothed`."""
    kept: dict[str, list[Any]] | None = None
    warnings: list[Notice] = []
