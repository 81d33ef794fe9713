"""Predictions as JSON, CSV or Parquet."""

import json
from collections.abc import AsyncIterator, Iterable, Iterator
from dataclasses import asdict
from typing import Literal

import pyarrow as pa
from fastapi import Response
from fastapi.responses import StreamingResponse
from python_multipart.multipart import parse_options_header

from emserve.errors import EmserveError
from emserve.limits import MIB, Limits
from emserve.prediction.model import Predictions
from emserve.tables.table import Table
from emserve.tables.writing import csv_chunks, json_columns, parquet_chunks
from emserve_service.backend import Backend
from emserve_service.bodies import reply

Format = Literal["json", "csv", "parquet"]

MEDIA_TYPES: dict[Format, str] = {
    "json": "application/json",
    "csv": "text/csv",
    "parquet": "application/vnd.apache.parquet",
}
# This much is computed before the reply starts: an error within it is still an ordinary problem.
HELD_BACK_BYTES = 16 * MIB
WARNINGS_HEADER_LENGTH = 2000


def choose_format(asked: Format | None, accept: str) -> Format:
    """`?format=`, else the best that `Accept` names, else JSON."""
    if asked or accept in ("", "*/*"):
        return asked or "json"
    quality = {}
    for media_type, parameters in map(parse_options_header, accept.lower().split(",")):
        try:
            quality[media_type.decode("latin-1").strip()] = float(parameters.get(b"q", 1))
        except ValueError:
            continue
    return max(MEDIA_TYPES, key=lambda name: quality.get(MEDIA_TYPES[name], 0))


def limit_reply(limits: Limits, n_rows: int, n_columns: int, hint: str) -> None:
    limits.enforce("max_reply_rows", n_rows, "The number of rows in this JSON reply", hint)
    limits.enforce("max_reply_cells", n_rows * n_columns, "The number of cells in this JSON reply", hint)


def predictions_reply(
    backend: Backend, fit_id: str, table: Table, predictions: Predictions, format: Format
) -> Response:
    """This computes the first rows, or all of them for JSON: call it on a thread."""
    headers = {"Emserve-Fit-Id": fit_id, "Vary": "Accept"}
    if format == "json":
        fields = json_columns(_within_limits(predictions.batches, table.n_rows, backend.limits))
        return reply({"fit_id": fit_id, **fields, "warnings": predictions.warnings}, headers=headers)

    batches = predictions.batches
    chunks = csv_chunks(batches) if format == "csv" else parquet_chunks(batches, predictions.warnings)
    head = bytearray()
    while len(head) < HELD_BACK_BYTES and (chunk := next(chunks, None)) is not None:
        head += chunk
    headers["Content-Disposition"] = f'attachment; filename="{fit_id}-predictions.{format}"'
    headers["Emserve-Warnings"] = _warnings_header(predictions)
    if len(head) < HELD_BACK_BYTES:
        return Response(bytes(head), 200, headers, MEDIA_TYPES[format])
    return StreamingResponse(_stream(backend, bytes(head), chunks, format), 200, headers, MEDIA_TYPES[format])


def _within_limits(batches: Iterable[pa.Table], n_rows: int, limits: Limits) -> Iterator[pa.Table]:
    hint = "Ask for ?format=csv or ?format=parquet, which have no limit"
    limit_reply(limits, n_rows, 1, hint)
    for batch in batches:
        width = sum(
            getattr(kind, "list_size", None) or max(kind.num_fields, 1) for kind in batch.schema.types
        )
        limit_reply(limits, n_rows, width, hint)
        yield batch


def _warnings_header(predictions: Predictions) -> str:
    """ASCII JSON, short enough for any proxy."""
    warnings = [asdict(warning) for warning in predictions.warnings[:100]]
    while len(header := json.dumps(warnings)) > WARNINGS_HEADER_LENGTH:
        warnings[-2:] = [{"code": "more_warnings", "detail": "Ask for JSON to see all the warnings."}]
    return header.replace("\x7f", "\\u007f")


async def _stream(
    backend: Backend, chunk: bytes | None, rest: Iterator[bytes], format: Format
) -> AsyncIterator[bytes]:
    try:
        while chunk is not None:
            yield chunk
            chunk = await backend.run(next, rest, None, heavy=True)
    except Exception as error:
        # Raising breaks the connection. What was saved by then must not open as a whole table either:
        # Parquet lacks its footer, and CSV ends in a quotation that is never closed.
        if format == "csv":
            cause = error.detail if isinstance(error, EmserveError) else "The service failed."
            yield ('"INCOMPLETE: ' + cause.replace('"', "'")).encode()
        raise
