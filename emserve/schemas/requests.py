"""The request for a fit."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, ModelWrapValidatorHandler, PrivateAttr, model_validator

from emserve.families.default import GAUSSIAN_FIELDS, OPEN_FAMILY, implied_family
from emserve.families.registry import AnyModel
from emserve.specs.fields import Body, Count, Names, Seed

ShortText = Annotated[str, Field(max_length=500, pattern=r"^[^\x00]*$")]


class Data(Body):
    """A stored data set, or rows sent inline: lists of cells, or objects keyed by column."""

    dataset_id: ShortText | None = None
    columns: Names | None = None
    rows: list[Any] | None = None

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if (self.dataset_id is None) == (self.rows is None):
            raise ValueError("give either dataset_id or rows")
        if self.dataset_id is not None and self.columns is not None:
            raise ValueError("columns names inline rows; choose a data set's columns in model.columns")
        return self


class PartRequest(Body):
    """A stored data set, or a Parquet file or folder that is read where it lies."""

    dataset_id: ShortText | None = None
    uri: Annotated[str, Field(max_length=4000)] | None = None
    """s3://bucket/path or file:///path, under one of the project's prefixes in EMSERVE_SOURCES."""

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if (self.dataset_id is None) == (self.uri is None):
            raise ValueError("give either dataset_id or uri")
        return self


class PartsRequest(Body):
    """The parts of a data set, in the order of its rows."""

    parts: Annotated[list[PartRequest], Field(min_length=1)]
    name: ShortText | None = None
    webhook_url: Annotated[str, Field(max_length=2000)] | None = None


class Init(Body):
    """Where to start: some or all of the family's parameters, or those of a succeeded fit.

    With `fit_id`, the request inherits each field of that fit's model and options that it does not name, except
    `max_seconds`. Null clears a field.
    """

    parameters: dict[str, Any] | None = None
    fit_id: ShortText | None = None
    retain: float | None = Field(None, ge=0, le=1)
    """With `fit_id`: the weight with which all that the earlier fit had seen still counts. Its rows are not read."""

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if (self.parameters is None) == (self.fit_id is None):
            raise ValueError("give either parameters or fit_id")
        if self.retain is not None and self.fit_id is None:
            raise ValueError(
                "retain needs fit_id, since parameters alone say nothing of the rows behind them"
            )
        return self


class Options(Body):
    """How to search for the optimum."""

    seed: Seed = 0
    n_starts: Count | None = None
    """Default: chosen from the size of the job. 1 is one plain run, with no further search."""
    max_iter: Count = 1000
    tol: float = Field(1e-8, ge=0)
    """Bounds the estimated log-likelihood per row still to be gained. 0 runs exactly `max_iter`."""
    accelerate: bool = True
    """False is textbook EM: one E-step and one M-step an iteration."""
    init: Init | None = None
    fixed: Names = []
    """Parameters held at their `init` values."""
    criterion: Literal["bic", "aic", "icl", "sabic", "caic"] = "bic"
    max_seconds: float | None = Field(None, gt=0)
    """Computing time after which the fit ends with the best so far."""
    threads: Annotated[Count, Field(le=256)] | None = None
    shards: Annotated[Count, Field(le=1024)] | None = None
    """Workers that share each E-step. Neither this nor `threads` changes the result."""
    bootstrap: Annotated[int, Field(ge=2, le=2**31 - 1)] | None = None
    """Number of replicates behind `standard_errors` and `intervals`."""
    standard_errors: Literal["information", "sandwich"] | None = None
    """In place of `bootstrap`: from the observed information, or from the sandwich, which also holds under
    sampling weights, clusters, or a model that is not quite right."""
    likelihood_ratio_test: Count | None = None
    """Number of replicates for a bootstrap test of each size's best candidate against one component fewer."""
    cluster_column: ShortText | None = None
    """Rows that share a value are resampled together, or summed together in the sandwich."""
    calibrate: bool = True
    """Check `p_value` against rows that the model has not seen. False saves that time, and trusts the model."""


Metadata = Annotated[dict[ShortText, ShortText], Field(max_length=50)]


class FitUpdate(Body):
    """Only the fields that are given change, and null clears one."""

    name: ShortText | None = None
    metadata: Metadata | None = None
    """Takes the place of all earlier pairs."""
    class_names: list[Annotated[ShortText, Field(min_length=1)] | None] | None = None
    """[K] shown as `class` in predictions, summaries and estimates. A refit inherits them."""


class FitRequest(Body):
    """A table and a model to fit to it. Only `data` is required."""

    name: ShortText | None = None
    metadata: Metadata = {}
    data: Data
    model: AnyModel | None = None
    options: Options = Options()
    webhook_url: Annotated[str, Field(max_length=2000)] | None = None

    _changes: dict[str, dict[str, Any]] = PrivateAttr({})
    _leaves_family_open: bool = PrivateAttr(False)

    @property
    def leaves_family_open(self) -> bool:
        return self.model is None or self._leaves_family_open

    @property
    def changes(self) -> dict[str, dict[str, Any]]:
        """What a refit names in `model` and `options`, as it was sent. Empty for any other request."""
        return self._changes

    @model_validator(mode="wrap")
    @classmethod
    def _set_changes_aside(cls, body: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        """A refit's fields can be checked only together with those that it inherits."""
        match body:
            case {"options": {"init": {"fit_id": str()} as init} as options}:
                model = body.get("model")
                is_object = isinstance(model, dict)
                request = validate(body | {"model": None if is_object else model, "options": {"init": init}})
                request._changes = {"model": model if is_object else {}, "options": options}
                return request
        return validate(body)

    @model_validator(mode="wrap")
    @classmethod
    def _fill_in_family(cls, body: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        match body:
            case {"options": {"init": {"fit_id": str()}}}:
                return validate(body)
            case {"model": dict() as model} if "family" not in model:
                if family := implied_family(model):
                    return validate(body | {"model": model | {"family": family}})
                named = {name: value for name, value in model.items() if name not in GAUSSIAN_FIELDS}
                request = validate(body | {"model": named | {"family": OPEN_FAMILY}})
                request._leaves_family_open = True
                return request
        return validate(body)
