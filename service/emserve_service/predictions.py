"""Predictions as JSON, CSV, Parquet or NDJSON."""

import json
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from dataclasses import asdict
from typing import Any, Literal

import pyarrow as pa
from anyio import to_thread
from fastapi import Response
from fastapi.responses import StreamingResponse
from python_multipart.multipart import parse_options_header

from emserve import wire
from emserve.errors import EmserveError, Notice
from emserve.limits import CELL_BYTES, MIB, Limits, reserve
from emserve.prediction.model import FittedModel, Predictions
from emserve.prediction.row_errors import readable_rows
from emserve.row_groups import row_group_rows
from emserve.schemas.requests import Data
from emserve.specs.encoding import selected_columns
from emserve.tables.inline import batched_table
from emserve.tables.table import Table
from emserve.tables.writing import csv_chunks, ndjson_chunks, parquet_chunks, slices
from emserve_service.backend import Backend, Caller
from emserve_service.data import request_table, row_batches
from emserve_service.long_replies import (
    COLUMN_SLICE_BYTES,
    Runs,
    columns_of,
    limit_levels,
    limit_reply,
    limit_stored_text,
    long_reply,
)
from emserve_service.model_cache import Fitted
from emserve_service.work import current_work

Format = Literal["json", "csv", "parquet", "ndjson"]

MEDIA_TYPES: dict[Format, str] = {
    "json": "application/json",
    "csv": "text/csv",
    "parquet": "application/vnd.apache.parquet",
    "ndjson": "application/x-ndjson",
}
# This much is computed before the reply starts: an error within it is still an ordinary problem.
HELD_BACK_BYTES = 16 * MIB
WARNINGS_HEADER_LENGTH = 2000
USE_A_TABLE = "Ask for ?format=csv or ?format=parquet, which have no limit"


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


def predictions_reply(
    backend: Backend,
    fitted: Fitted,
    table: Table,
    keep: Sequence[str],
    predictions: Predictions,
    format: Format,
    explain: int,
) -> Response:
    """This computes the first rows, or all of them for JSON: call it on a thread."""
    fit_id = fitted.fit_id
    limits = backend.limits
    headers = {"Emserve-Fit-Id": fit_id, "Vary": "Accept"}
    n_cells, n_bytes = fitted.model.explanation_size(explain)
    n_bytes += fitted.model.level_bytes[1]
    n_held = table.n_rows if format == "json" else min(table.n_rows, row_group_rows(len(table.names)))
    limit_levels(limits, n_held * n_bytes, "Send fewer rows")
    if format == "json":
        limit_reply(limits, table.n_rows, 1 + n_cells, USE_A_TABLE)
        limit_stored_text(
            limits, table, {each for name in keep for each in selected_columns(table, name)}, USE_A_TABLE
        )
        fields = _json_fields(pa.concat_tables(_within_limits(predictions.batches, table.n_rows, limits)))
        state = {"state": predictions.state} if predictions.state else {}
        document = {"fit_id": fit_id, **fields, **state, "warnings": predictions.warnings}
        return long_reply(document, limits, USE_A_TABLE, headers)

    limits.enforce(
        "max_reply_cells",
        n_held * n_cells,
        "The number of cells in explanations at once",
        "Explain fewer cells",
    )
    reserve("reply", CELL_BYTES * n_held * n_cells)
    if format == "csv":
        chunks = csv_chunks(predictions.batches)
    else:
        write = parquet_chunks if format == "parquet" else ndjson_chunks
        chunks = write(predictions.batches, predictions.warnings, predictions.state)
    response = file_reply(chunks, f"{fitted.file_name}-predictions", format, headers)
    response.headers["Emserve-Warnings"] = _warnings_header(predictions)
    return response


def file_reply(chunks: Iterator[bytes], name: str, format: Format, headers: dict[str, str]) -> Response:
    """This computes the first chunks: call it on a thread."""
    head = bytearray()
    while len(head) < HELD_BACK_BYTES and (chunk := next(chunks, None)) is not None:
        head += chunk
    headers = headers | {"Content-Disposition": f'attachment; filename="{name}.{format}"'}
    if len(head) < HELD_BACK_BYTES:
        return Response(bytes(head), 200, headers, MEDIA_TYPES[format])
    return StreamingResponse(_stream(bytes(head), chunks, format), 200, headers, MEDIA_TYPES[format])


def _json_fields(table: pa.Table) -> dict[str, Any]:
    explaining = wire.explanation_columns(table.column_names)
    errors = [name for name in (wire.ERROR_CODE, wire.ERROR_DETAIL) if name in table.column_names]
    fields = columns_of(table.drop_columns([*explaining, *errors]) if explaining or errors else table)
    if explaining:
        runs = map(wire.explanations, slices(table.select([*explaining, *errors[:1]]), COLUMN_SLICE_BYTES))
        fields["explanations"] = Runs(runs) if table.num_rows > 1 else next(runs)
    if errors:
        fields["row_errors"] = wire.row_errors(table)
    return fields


def _within_limits(batches: Iterable[pa.Table], n_rows: int, limits: Limits) -> Iterator[pa.Table]:
    for batch in batches:
        width = sum(
            getattr(kind, "list_size", None) or max(kind.num_fields, 1) for kind in batch.schema.types
        )
        limit_reply(limits, n_rows, width, USE_A_TABLE)
        yield batch


def _warnings_header(predictions: Predictions) -> str:
    """ASCII JSON, short enough for any proxy."""
    warnings = [asdict(warning) for warning in predictions.warnings[:100]]
    while len(header := json.dumps(warnings)) > WARNINGS_HEADER_LENGTH:
        warnings[-2:] = [{"code": "more_warnings", "detail": "Ask for JSON to see all the warnings."}]
    return header.replace("\x7f", "\\u007f")


async def _stream(chunk: bytes | None, rest: Iterator[bytes], format: Format) -> AsyncIterator[bytes]:
    try:
        while chunk is not None:
            yield chunk
            chunk = await current_work().resume(lambda: to_thread.run_sync(next, rest, None))
    except Exception as error:
        # Raising breaks the connection. What was saved by then must not open as a whole table either:
        # Parquet and NDJSON lack their footer, and CSV ends in a quotation that is never closed.
        if format == "csv":
            cause = error.detail if isinstance(error, EmserveError) else "The service failed."
            yield ('"INCOMPLETE: ' + cause.replace('"', "'")).encode()
        raise


def table_to_score(
    caller: Caller, model: FittedModel, data: Data, keep: Sequence[str], unreadable: dict[int, Notice] | None
) -> Table:
    """With `unreadable`, inline rows that no table can hold go there, and fail only themselves."""
    used = [*model.used_columns, *keep]
    limits = caller.backend.limits
    if unreadable is None or data.rows is None:
        return request_table(caller, data, model.input_columns, used)
    names = data.columns or model.input_columns
    rows = readable_rows(row_batches(data), names, set(model.used_columns), unreadable, limits.max_reply_rows)
    return batched_table(data.columns, rows, model.input_columns, limits, used)
