"""Requests to a fitted model, and its replies."""

from typing import Any

from pydantic import Field

from emserve.errors import Notice
from emserve.schemas.reply import Reply
from emserve.schemas.requests import Data
from emserve.specs.fields import Body, Count, Seed


class PredictRequest(Body):
    """Rows to score, or to fill."""

    data: Data
    resume: bool | None = Field(None, alias="continue")
    """Sequence families: true carries on from the end of the training sequence of the same name."""


class SampleRequest(Body):
    n: Count
    seed: Seed = 0


class ForecastRequest(Body):
    """Steps to forecast after the training data, or after `data`."""

    steps: Count
    data: Data | None = None
    resume: bool | None = Field(None, alias="continue")
    coverage: float = Field(0.95, gt=0, lt=1)
    """The probability that each interval holds."""


class SequenceForecast(Reply):
    """One sequence's next steps. `mean`, `lower` and `upper` are [steps][columns]."""

    sequence: str | None
    mean: list[list[float | None]]
    lower: list[list[float | None]]
    upper: list[list[float | None]]
    probabilities: list[list[float]] | None = None
    """Hidden Markov models: of each state, [steps][K]."""
    level_probabilities: dict[str, dict[str, list[float]]] | None = None
    """For categorical columns, whose mean and interval are null: column → level → [steps]."""


class Forecast(Reply):
    fit_id: str
    columns: list[str]
    coverage: float
    sequences: list[SequenceForecast]
    warnings: list[Notice]


class Prediction(Reply):
    """One entry per input row, in input order. A family gives only the fields that it has."""

    fit_id: str
    item: list[str] | None = None
    label: list[int] | None = None
    class_name: list[str | None] | None = Field(None, alias="class")
    probabilities: list[list[float]] | None = None
    noise_probability: list[float] | None = None
    """With a noise component: what `probabilities` leave. Where it is the largest, `label` is −1."""
    random_effects: list[list[float]] | None = None
    """The posterior means for the row's subject, in the order of `random_terms`."""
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
