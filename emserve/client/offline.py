"""An exported model, served by the same code as in the service."""

import copy
import json
import os
import sys
from pathlib import Path
from typing import Any, TypeVar

import pyarrow as pa
from pydantic import BaseModel, ValidationError

from emserve.client.model import Model
from emserve.client.payload import File, Inline, Payload
from emserve.client.remote import read_parquet
from emserve.errors import InvalidRequest, Notice
from emserve.limits import Limits
from emserve.prediction.model import FittedModel
from emserve.schemas.requests import ForecastRequest, SampleRequest
from emserve.tables.datasets import read_file
from emserve.tables.inline import inline_table
from emserve.tables.options import ReadOptions
from emserve.tables.table import MemoryTable
from emserve.tables.writing import json_rows, parquet_chunks

Schema = TypeVar("Schema", bound=BaseModel)

# The limits on size protect a shared service. The one that exported this model may have had higher ones.
LIMITS = Limits(max_columns=sys.maxsize, max_upload_bytes=sys.maxsize)


def load(path: str | os.PathLike[str]) -> Model:
    """Open a file written by `Model.export`. It needs no service, and answers as the service does."""
    content = Path(path).expanduser().read_bytes()
    try:
        return OfflineModel(json.loads(content))
    except (ValueError, LookupError, TypeError) as error:
        detail = f"{path} is not a model exported by emserve, or it is damaged. Export the fit again."
        raise InvalidRequest("not_a_model", detail) from error


class OfflineModel(Model):
    def __init__(self, document: dict[str, Any]) -> None:
        self._fitted = FittedModel(document)

    def __repr__(self) -> str:
        return f"<Model {self._fitted.family} of {', '.join(self._fitted.columns)}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return OfflineModel, (self._fitted.document,)

    def summary(self) -> dict[str, Any]:
        return copy.deepcopy(self._fitted.summary())

    def _input_columns(self) -> list[str]:
        return self._fitted.input_columns

    def _parameters(self) -> dict[str, Any]:
        return self._fitted.parameters

    def _export(self) -> dict[str, Any]:
        return self._fitted.document

    def _predict(
        self, payload: Payload, keep: list[str], resume: bool | None
    ) -> tuple[pa.Table, None, list[Notice]]:
        predictions = self._fitted.predict(self._table(payload), keep=keep, resume=resume)
        return read_parquet(b"".join(parquet_chunks(predictions.batches))), None, predictions.warnings

    def _impute(self, payload: Payload, resume: bool | None) -> dict[str, Any]:
        return {"fit_id": None, **json_rows(self._fitted.impute(self._table(payload), resume))}

    def _sample(self, n: int, seed: int) -> dict[str, Any]:
        asked = _valid(SampleRequest, {"n": n, "seed": seed})
        return {"fit_id": None, **json_rows(self._fitted.sample(asked.n, asked.seed))}

    def _forecast(
        self, steps: int, payload: Payload | None, resume: bool | None, coverage: float
    ) -> dict[str, Any]:
        asked = _valid(ForecastRequest, {"steps": steps, "coverage": coverage})
        table = None if payload is None else self._table(payload)
        return {"fit_id": None, **self._fitted.forecast(asked.steps, table, resume, asked.coverage)}

    def _table(self, payload: Payload) -> MemoryTable:
        if isinstance(payload, Inline):
            return inline_table(payload.columns, payload.rows, limits=LIMITS)
        if isinstance(payload, File):
            return read_file(payload.path, _valid(ReadOptions, payload.options), LIMITS)
        detail = "An offline model cannot read a data set on a service. Pass the file or the frame itself."
        raise InvalidRequest("unsupported", detail, field="data")


def _valid(schema: type[Schema], fields: dict[str, Any]) -> Schema:
    try:
        return schema.model_validate(fields)
    except ValidationError as error:
        fault = error.errors()[0]
        field = str(fault["loc"][0])
        raise InvalidRequest("invalid_request", f"`{field}`: {fault['msg']}.", field=field) from None
