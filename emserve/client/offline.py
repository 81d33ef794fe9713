"""An exported model, served by the same code as in the service."""

import copy
import json
import os
import sys
from pathlib import Path
from typing import IO, Any

from emserve.client.model import Model
from emserve.client.payload import Payload
from emserve.client.reading import read_payload
from emserve.client.validation import validate
from emserve.errors import InvalidRequest, Notice
from emserve.limits import Limits
from emserve.prediction.model import FittedModel
from emserve.schemas.predictions import ForecastRequest, SampleRequest
from emserve.tables.table import MemoryTable
from emserve.tables.writing import json_rows, parquet_chunks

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
    def __init__(self, document: dict[str, Any], training_table: MemoryTable | None = None) -> None:
        self._fitted, self._training_table = FittedModel(document), training_table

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

    def _write_predictions(
        self, sink: IO[bytes], payload: Payload | None, keep: list[str], resume: bool | None
    ) -> tuple[None, list[Notice]]:
        table = self._training_table if payload is None else self._table(payload)
        assert table is not None
        predictions = self._fitted.predict(table, training=payload is None, keep=keep, resume=resume)
        sink.writelines(parquet_chunks(predictions.batches))
        return None, predictions.warnings

    def _impute(self, payload: Payload, resume: bool | None) -> dict[str, Any]:
        return {"fit_id": None, **json_rows(self._fitted.impute(self._table(payload), resume))}

    def _sample(self, n: int, seed: int) -> dict[str, Any]:
        asked = validate({"n": n, "seed": seed}, SampleRequest)
        return {"fit_id": None, **json_rows(self._fitted.sample(asked.n, asked.seed))}

    def _forecast(
        self, steps: int, payload: Payload | None, resume: bool | None, coverage: float
    ) -> dict[str, Any]:
        asked = validate({"steps": steps, "coverage": coverage}, ForecastRequest)
        table = None if payload is None else self._table(payload)
        return {"fit_id": None, **self._fitted.forecast(asked.steps, table, resume, asked.coverage)}

    def _table(self, payload: Payload) -> MemoryTable:
        return read_payload(payload, LIMITS)[0]
