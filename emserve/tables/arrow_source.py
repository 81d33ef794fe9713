"""Sources whose format gives each column a type: Parquet, .npy and tables in memory."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from emserve.errors import InvalidRequest, Notice
from emserve.limits import MIB, Limits
from emserve.tables.cells import one_array
from emserve.tables.columns import quoted
from emserve.tables.dates import TIMESTAMP
from emserve.tables.numbers import cast_or_none
from emserve.tables.source import (
    BATCH_BYTES,
    MIXED,
    Source,
    enforce_columns,
    enforce_unpacked_bytes,
    position_names,
    rebatch,
    row_group_rows,
    unreadable,
)

types = pa.types
_SECONDS = {"s": 1.0, "ms": 1e3, "us": 1e6, "ns": 1e9}
_BINARY = (types.is_binary, types.is_large_binary, types.is_binary_view, types.is_fixed_size_binary)


def table_source(table: pa.Table) -> Source:
    return _source(table.schema, lambda: [table])


def parquet_source(path: Path, limits: Limits) -> Source:
    def opened() -> pq.ParquetFile:  # buffered, since one row group may hold the whole file
        return pq.ParquetFile(path, pre_buffer=False, buffer_size=MIB // 4)

    def damaged(error: Exception) -> InvalidRequest:
        return unreadable(f"The Parquet file is cut off or damaged ({str(error).strip()[:120]})")

    try:
        with opened() as file:
            metadata, schema = file.metadata, file.schema_arrow
    except (pa.ArrowException, OSError, ValueError) as error:
        raise damaged(error) from None
    enforce_columns(len(schema), limits)
    # Runs of one value take no room in the file, so the cells count too.
    encoded = sum(metadata.row_group(group).total_byte_size for group in range(metadata.num_row_groups))
    row_bytes = sum(
        field.type.bit_width / 8 if types.is_primitive(field.type) else 4
        for field in schema
        if field.type != pa.null()
    )
    enforce_unpacked_bytes(max(encoded, int(metadata.num_rows * max(row_bytes, 1))), limits)
    batch_rows = min(row_group_rows(len(schema)) // 4, 1 + BATCH_BYTES * metadata.num_rows // max(encoded, 1))

    def tables() -> Iterator[pa.Table]:
        n_bytes = 0
        try:
            with opened() as file:
                for batch in file.iter_batches(batch_rows, use_threads=False):
                    batch.validate(full=True)
                    enforce_unpacked_bytes(n_bytes := n_bytes + batch.nbytes, limits)
                    yield pa.Table.from_batches([batch])
        except (pa.ArrowException, OSError, ValueError) as error:
            raise damaged(error) from None

    return _source(schema, tables)


def npy_source(path: Path, limits: Limits) -> Source:
    hint = "Save a 1-D or 2-D array of numbers with numpy.save"
    try:
        array = np.load(path, mmap_mode="r", allow_pickle=False)
    except Exception:  # the header is Python source, and fails in as many ways
        raise unreadable("The .npy file is cut off, damaged, or holds pickled Python objects", hint) from None
    if array.ndim not in ((1,) if array.dtype.names else (1, 2)):
        raise unreadable(f"The array has {array.ndim} dimensions, and a table has rows and columns", hint)
    enforce_unpacked_bytes(max(array.nbytes, array.size), limits)
    if array.dtype.names:
        names, columns = list(array.dtype.names), [array[name] for name in array.dtype.names]
    else:
        array = array[:, None] if array.ndim == 1 else array
        enforce_columns(array.shape[1], limits)
        names, columns = position_names(array.shape[1]), list(array.T)

    def table(start: int, stop: int) -> pa.Table:
        try:
            return pa.table([_from_numpy(column[start:stop]) for column in columns], names=names)
        except (pa.ArrowException, ValueError):
            raise unreadable(f"The array's values ({array.dtype}) do not make a table", hint) from None

    size = row_group_rows(len(names))
    return _source(table(0, 0).schema, lambda: (table(row, row + size) for row in range(0, len(array), size)))


def _from_numpy(values: np.ndarray) -> pa.Array:
    if values.dtype.kind in "SU":
        return pa.array(values.astype(str).tolist(), pa.string())
    return pa.array(values.astype(np.float64 if values.dtype.kind == "f" else values.dtype.newbyteorder("=")))


def _source(schema: pa.Schema, tables: Callable[[], Iterable[pa.Table]]) -> Source:
    usable = [place for place, field in enumerate(schema) if _holds_cells(field.type)]
    if not usable:
        raise InvalidRequest(
            "no_columns", "The data has no column of numbers, text, booleans or dates. Add one."
        )
    warnings = [
        Notice(
            "column_left_out",
            f"Column {quoted(field.name)} is left out: it holds {str(field.type)[:60]}, not single values. "
            "To use it, give each of its parts a column.",
        )
        for field in schema
        if not _holds_cells(field.type)
    ]

    def batches() -> Iterator[pa.Table]:
        for table in rebatch(table.select(usable) for table in tables()):
            fields, arrays = zip(*map(_plain, table.schema, table.columns), strict=True)
            yield pa.Table.from_arrays(list(arrays), schema=pa.schema(fields))

    return Source([schema.names[place] for place in usable], batches, is_typed=True, warnings=warnings)


def _holds_cells(kind: pa.DataType) -> bool:
    if types.is_dictionary(kind):
        return _holds_cells(kind.value_type)
    if isinstance(kind, pa.BaseExtensionType):
        return kind == pa.uuid() or _holds_cells(kind.storage_type)
    return not (types.is_nested(kind) or types.is_interval(kind) or any(test(kind) for test in _BINARY))


def _plain(field: pa.Field, column: pa.ChunkedArray) -> tuple[pa.Field, pa.Array]:
    """As float64, int64, bool, string, date32 or a timestamp in microseconds."""
    cells, metadata = one_array(column), field.metadata
    if cells.type == pa.uuid():
        cells = pa.array([cell and str(cell) for cell in cells.to_pylist()], pa.string())
    elif isinstance(cells, pa.ExtensionArray):
        cells = cells.storage
    kind = cells.type
    if types.is_integer(kind) or (types.is_decimal(kind) and kind.scale == 0):
        integers = cast_or_none(cells, pa.int64())
        cells, metadata = (cells.cast(pa.string()), MIXED) if integers is None else (integers, None)
    elif types.is_decimal(kind):  # the direct cast can miss the nearest float
        cells = cells.cast(pa.string()).cast(pa.float64())
    elif types.is_floating(kind):
        cells = cells.cast(pa.float64())
    elif types.is_duration(kind):
        cells = pa.array(cells.cast(pa.int64()).to_numpy(zero_copy_only=False) / _SECONDS[kind.unit])
    elif types.is_timestamp(kind) or types.is_date(kind):
        cells = cells.cast(pa.date32() if types.is_date(kind) else TIMESTAMP, safe=False)
    elif kind not in (pa.bool_(), pa.null()):
        cells = cells.cast(pa.string())
    return pa.field(field.name, cells.type, metadata=metadata), cells
