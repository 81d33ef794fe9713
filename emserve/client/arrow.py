"""Parquet in both directions, which is much faster than JSON. It needs pyarrow, which is optional."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from emserve.client.frames import Frame, json_cell
from emserve.row_groups import row_groups
from emserve.wire import ORDERS_KEY, STATE_KEY, WARNINGS_KEY


def write_frame(frame: Frame, path: Path) -> bool:
    """False, with nothing written, unless each column has one type."""
    if any(isinstance(column, list) for column in frame.columns):
        return False
    try:
        arrays = list(map(_array, frame.columns))
    except (pa.ArrowException, OverflowError, TypeError, UnicodeError):
        return False
    schema = frame.arrow_schema
    table = pa.table(arrays, frame.names) if schema is None else pa.table(arrays, schema=schema)
    pq.write_table(_with_orders(table), path)
    return True


def _array(column: Any) -> pa.Array | pa.ChunkedArray:
    if isinstance(column, pa.Array | pa.ChunkedArray):
        return column
    return column.to_arrow() if hasattr(column, "to_arrow") else pa.array(column, from_pandas=True)


def _with_orders(table: pa.Table) -> pa.Table:
    orders = {}
    for field, cells in zip(table.schema, table.columns, strict=True):
        if pa.types.is_dictionary(field.type) and field.type.ordered:
            categories = cells.unify_dictionaries().chunk(0).dictionary
            orders[field.name] = list(map(json_cell, categories.to_pylist()))
    if not orders:
        return table
    metadata = {**(table.schema.metadata or {}), ORDERS_KEY: json.dumps(orders, default=str)}
    return table.replace_schema_metadata(metadata)


def write_stream(stream: Any, path: Path) -> None:
    with pa.RecordBatchReader.from_stream(stream) as reader:
        write_batches(reader.schema, reader, path)


def write_batches(schema: pa.Schema, batches: Iterable[pa.RecordBatch], path: Path) -> None:
    """Small batches are joined, since a reader holds the index of all row groups in memory."""
    with pq.ParquetWriter(path, schema) as writer:
        for group in row_groups(pa.Table.from_batches([batch]) for batch in batches):
            writer.write_table(group)


def read_cells(content: bytes | memoryview) -> pa.Table:
    return pq.ParquetFile(pa.BufferReader(content)).read(use_threads=False)


def read_footer(file: IO[bytes]) -> dict[str, Any]:
    footer = pq.read_metadata(file).metadata
    return {"warnings": json.loads(footer[WARNINGS_KEY]), "state": json.loads(footer.get(STATE_KEY, "null"))}
