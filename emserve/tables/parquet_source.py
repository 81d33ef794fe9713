"""Parquet files, in batches whose size is bounded however well the file is compressed."""

from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from emserve.errors import InvalidRequest
from emserve.limits import MIB, Limits
from emserve.tables.arrow_source import typed_source
from emserve.tables.source import (
    BATCH_BYTES,
    Source,
    enforce_columns,
    enforce_unpacked_bytes,
    row_group_rows,
    unreadable,
)

_FAILURES = (pa.ArrowException, OSError, ValueError)


def parquet_source(path: Path, limits: Limits) -> Source:
    def opened(read_dictionary: list[str] | None = None) -> pq.ParquetFile:
        return pq.ParquetFile(
            path,
            pre_buffer=False,
            buffer_size=MIB // 4,  # one row group may hold the whole file
            read_dictionary=read_dictionary,
            page_checksum_verification=True,
            coerce_int96_timestamp_unit="us",  # in nanoseconds, Spark's 9999-12-31 overflows
        )

    try:
        with opened() as file:
            metadata, schema = file.metadata, file.schema_arrow
    except _FAILURES as error:
        raise _damaged(error) from None
    enforce_columns(len(schema), limits)
    groups = [metadata.row_group(group) for group in range(metadata.num_row_groups)]
    encoded = sum(group.total_byte_size for group in groups)
    # Runs of one value take no room in the file, so the cells count too.
    row_bytes = sum(
        field.type.bit_width / 8 if pa.types.is_primitive(field.type) else 4
        for field in schema
        if field.type != pa.null()
    )
    enforce_unpacked_bytes(max(encoded, int(metadata.num_rows * max(row_bytes, 1))), limits)
    width = len(schema)
    if any(pa.types.is_nested(getattr(kind, "storage_type", kind)) for kind in schema.types):
        leaves = range(metadata.num_columns)
        n_values = sum(group.column(leaf).num_values for group in groups for leaf in leaves)
        width = n_values // max(metadata.num_rows, 1)  # with the elements of lists
    stored_row_bytes = max(encoded // max(metadata.num_rows, 1), 8 * width, 1)
    batch_rows = min(row_group_rows(width) // 4, 1 + BATCH_BYTES // stored_row_bytes)
    # A long string that many rows repeat is stored once. It stays so until the rows are cut into parts.
    texts = [field.name for field in schema if field.type in (pa.string(), pa.large_string())]
    names = schema.names
    is_selectable = len(set(names)) == len(names) and not any("." in name for name in names)

    def tables(places: list[int]) -> Iterator[pa.Table]:
        n_bytes, wanted = 0, [names[place] for place in places] if is_selectable else None
        try:
            with opened(texts) as file:
                for batch in file.iter_batches(batch_rows, columns=wanted, use_threads=False):
                    batch.validate(full=True)
                    for part in _decoded(batch if wanted else batch.select(places)):
                        enforce_unpacked_bytes(n_bytes := n_bytes + part.nbytes, limits)
                        yield part
        except _FAILURES as error:
            raise _damaged(error) from None

    return typed_source(schema, tables, limits)


def _decoded(batch: pa.RecordBatch) -> Iterator[pa.Table]:
    """The rows with their strings written out, in parts of at most BATCH_BYTES."""
    row_bytes, schema = 1, batch.schema
    for place, field in enumerate(schema):
        if pa.types.is_dictionary(field.type) and field.type.value_type in (pa.string(), pa.large_string()):
            row_bytes += pc.max(pc.binary_length(batch.column(place).dictionary)).as_py() or 0
            schema = schema.set(place, field.with_type(pa.string()))
    size = 1 + BATCH_BYTES // row_bytes
    for start in range(0, batch.num_rows, size):
        yield pa.Table.from_batches([batch.slice(start, size)]).cast(schema)


def _damaged(error: Exception) -> InvalidRequest:
    return unreadable(f"The Parquet file is cut off or damaged ({str(error).strip()[:120]})")
