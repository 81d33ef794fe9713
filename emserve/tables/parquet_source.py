"""Parquet files, in batches whose size is bounded however well the file is compressed."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from itertools import accumulate, chain
from pathlib import Path
from tempfile import TemporaryFile

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from emserve.errors import InvalidRequest
from emserve.limits import MIB, Limits
from emserve.row_groups import BATCH_BYTES, row_group_rows
from emserve.tables.arrow_source import typed_source
from emserve.tables.columns import Declared
from emserve.tables.declared import declared_categories, written_schema
from emserve.tables.source import Source, enforce_columns, enforce_unpacked_bytes, unreadable

_FAILURES = (pa.ArrowException, OSError, ValueError)
COLUMNS_AT_ONCE = 128  # each holds a buffer, a page and a dictionary: up to about 2 MB
INDEX_EXPANSION = 4  # the index takes this many times the memory of another file that is read whole


@dataclass(frozen=True)
class ParquetTable:
    schema: pa.Schema
    read_groups: Callable[[list[int], range], Iterator[pa.Table]]  # the columns at these places
    group_rows: list[int]  # of each row group
    declared: dict[str, Declared]

    def read(self, places: list[int]) -> Iterator[pa.Table]:
        return self.read_groups(places, range(len(self.group_rows)))

    def source(self, limits: Limits) -> Source:
        source = typed_source(self.schema, self.read, limits)
        source.declared = self.declared
        return source


def parquet_source(path: Path, limits: Limits) -> Source:
    return open_parquet(path, limits).source(limits)


def open_parquet(location: Path | pa.NativeFile, limits: Limits) -> ParquetTable:
    """An open file must stay open for as long as the table is read."""
    with location.open("rb") if isinstance(location, Path) else nullcontext(location) as raw:
        raw.seek(max(raw.seek(0, os.SEEK_END) - 8, 0))
        index_bytes = int.from_bytes(raw.read(4), "little") * (raw.read() == b"PAR1")
    subject = f"{INDEX_EXPANSION} times the size in bytes of the Parquet file's index, which is read whole,"
    hint = "Write the file with larger row groups, or send CSV"
    limits.enforce("max_whole_file_bytes", INDEX_EXPANSION * index_bytes, subject, hint)
    metadata = None

    def opened(read_dictionary: list[str] | None = None) -> pq.ParquetFile:
        return pq.ParquetFile(
            location,
            metadata=metadata,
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
    # A field of lists or structs is stored as several columns, its leaves.
    edges = list(accumulate(map(_n_leaves, schema.types), initial=0))

    def tables(places: list[int], numbers: range) -> Iterator[pa.Table]:
        n_bytes = 0
        wanted = [range(edges[place], edges[place + 1]) for place in places]
        try:
            with opened(texts) as file:
                for batch in _batches(file, wanted, numbers, batch_rows):
                    batch.validate(full=True)
                    for part in _decoded(batch):
                        enforce_unpacked_bytes(n_bytes := n_bytes + part.nbytes, limits)
                        yield part
        except _FAILURES as error:
            if getattr(error, "errno", None):  # of our disk, and not of the file
                raise
            raise _damaged(error) from None

    def categories_of(place: int) -> pa.Array | None:
        if not pa.types.is_dictionary(schema.field(place).type):
            return None
        with opened() as file:
            own = [range(edges[place], edges[place + 1])]
            first = next(_batches(file, own, range(len(groups)), 1), None)
        return first[0].dictionary if first else None

    try:
        written = written_schema(metadata.metadata)
        is_current = written is not None and written.names == schema.names
        declared = declared_categories(written if is_current else schema, categories_of)
    except _FAILURES as error:
        raise _damaged(error) from None
    return ParquetTable(schema, tables, [group.num_rows for group in groups], declared)


def _n_leaves(kind: pa.DataType) -> int:
    kind = getattr(kind, "storage_type", kind)
    return sum(_n_leaves(kind.field(place).type) for place in range(kind.num_fields)) or 1


def _batches(
    file: pq.ParquetFile, leaves: list[range], numbers: range, n_rows: int
) -> Iterator[pa.RecordBatch]:
    """Of the fields with these leaves. A wide row group is read in bands of columns, which wait on disk."""

    def read(groups: range, first: int = 0, n_fields: int = len(leaves)) -> Iterator[pa.RecordBatch]:
        columns = list(chain(*leaves[first : first + n_fields]))
        yield from file.reader.iter_batches(n_rows, groups, columns, use_threads=False)

    for group in numbers:
        groups, stored = range(group, group + 1), file.metadata.row_group(group)
        if len(leaves) <= COLUMNS_AT_ONCE or stored.total_byte_size <= BATCH_BYTES or not stored.num_rows:
            yield from read(groups)
            continue
        with ExitStack() as files:
            bands = []
            for first in range(0, len(leaves), COLUMNS_AT_ONCE):
                spool = files.enter_context(TemporaryFile())
                batches = read(groups, first, COLUMNS_AT_ONCE)
                with pa.ipc.new_stream(spool, (head := next(batches)).schema) as writer:
                    for batch in chain([head], batches):
                        writer.write_batch(batch)
                spool.seek(0)
                bands.append(pa.ipc.open_stream(spool))
            schema = pa.schema([field for band in bands for field in band.schema])
            for parts in zip(*bands, strict=True):
                yield pa.record_batch([cells for part in parts for cells in part.columns], schema=schema)


def _decoded(batch: pa.RecordBatch) -> Iterator[pa.Table]:
    """The rows with their strings written out, in parts of at most BATCH_BYTES."""
    row_bytes = 1
    schema = batch.schema
    for place, field in enumerate(schema):
        if pa.types.is_dictionary(field.type) and field.type.value_type in (pa.string(), pa.large_string()):
            row_bytes += pc.max(pc.binary_length(batch.column(place).dictionary)).as_py() or 0
            schema = schema.set(place, field.with_type(pa.string()))
    size = 1 + BATCH_BYTES // row_bytes
    for start in range(0, batch.num_rows, size):
        yield pa.Table.from_batches([batch.slice(start, size)]).cast(schema)


def _damaged(error: Exception) -> InvalidRequest:
    return unreadable(f"The Parquet file is cut off or damaged ({str(error).strip()[:120]})")
