"""Sources whose format gives each column a type: Arrow tables, from Parquet or from memory, and .npy."""

import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from emserve.errors import InvalidRequest, Notice
from emserve.limits import Limits
from emserve.row_groups import row_group_rows
from emserve.tables.cells import Cells, one_array
from emserve.tables.columns import element_names, quoted
from emserve.tables.dates import TIMESTAMP, period_starts
from emserve.tables.declared import declared_in_table
from emserve.tables.numbers import cast_or_none
from emserve.tables.source import MIXED, Source, enforce_columns, enforce_unpacked_bytes, rebatch, unreadable
from emserve.wire import position_names

types = pa.types
_SECONDS = {"s": 1.0, "ms": 1e3, "us": 1e6, "ns": 1e9}
_LISTS = (types.is_list, types.is_large_list, types.is_fixed_size_list)
_BINARY = (types.is_binary, types.is_large_binary, types.is_binary_view, types.is_fixed_size_binary)


def table_source(table: pa.Table) -> Source:
    source = typed_source(table.schema, lambda places: [table.select(places)], Limits())
    source.declared = declared_in_table(table)
    return source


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
        names = list(array.dtype.names)
        columns = [array[name] for name in array.dtype.names]
    else:
        array = array[:, None] if array.ndim == 1 else array
        enforce_columns(array.shape[1], limits)
        names = position_names(array.shape[1])
        columns = list(array.T)

    def table(start: int, stop: int) -> pa.Table:
        try:
            return pa.table([_from_numpy(column[start:stop]) for column in columns], names=names)
        except (pa.ArrowException, ValueError):
            raise unreadable(f"The array's values ({array.dtype}) do not make a table", hint) from None

    size = row_group_rows(len(names))

    def tables(places: list[int]) -> Iterator[pa.Table]:
        return (table(row, row + size).select(places) for row in range(0, len(array), size))

    return typed_source(table(0, 0).schema, tables, limits)


def _from_numpy(values: np.ndarray) -> pa.Array:
    if values.dtype.kind in "SU":
        return pa.array(values.astype(str).tolist(), pa.string())
    return pa.array(values.astype(np.float64 if values.dtype.kind == "f" else values.dtype.newbyteorder("=")))


def typed_source(
    schema: pa.Schema, tables: Callable[[list[int]], Iterable[pa.Table]], limits: Limits
) -> Source:
    """`tables` gives the columns at the places asked for."""
    lengths = {
        place: length
        for place, field in enumerate(schema)
        if _holds_lists(field.type) and (length := _only_length(tables([place])))
    }
    usable = [place for place, field in enumerate(schema) if place in lengths or _holds_cells(field.type)]
    if not usable:
        raise InvalidRequest(
            "no_columns", "The data has no column of numbers, text, booleans or dates. Add one."
        )
    enforce_columns(sum(lengths.get(place, 1) for place in usable), limits)
    warnings = [
        Notice(
            "column_left_out",
            f"Column {quoted(field.name)} is left out: it holds {str(field.type)[:60]}, not single values or "
            "lists of one length. To use it, give each of its parts a column.",
        )
        for place, field in enumerate(schema)
        if place not in lengths and not _holds_cells(field.type)
    ]
    given = schema.names
    names = [
        name
        for place in usable
        for name in (element_names(given[place], lengths[place]) if place in lengths else [given[place]])
    ]

    def flat(table: pa.Table) -> pa.Table:
        columns = []
        for place, field, cells in zip(usable, table.schema, table.columns, strict=True):
            columns += plain_columns(field, cells, lengths.get(place))
        fields, arrays = zip(*columns, strict=True)
        return pa.Table.from_arrays(list(arrays), schema=pa.schema(fields))

    def batches() -> Iterator[pa.Table]:
        return map(flat, rebatch(tables(usable), len(names)))

    return Source(names, batches, is_typed=True, warnings=warnings)


def plain_columns(
    field: pa.Field, cells: pa.ChunkedArray, list_length: int | None
) -> list[tuple[pa.Field, pa.Array]]:
    """The one column that a field becomes, or one for each place in its lists."""
    return [_plain(field, each) for each in (_elements(cells, list_length) if list_length else [cells])]


def _holds_lists(kind: pa.DataType) -> bool:
    kind = getattr(kind, "storage_type", kind)  # a tensor is a list
    return any(test(kind) for test in _LISTS) and _holds_cells(kind.value_type)


def _lists(cells: pa.ChunkedArray) -> pa.Array:
    lists = one_array(cells)
    return getattr(lists, "storage", lists)


def _only_length(tables: Iterable[pa.Table]) -> int | None:
    """The length of the lists in a table's one column, if they all have the same."""
    lengths: set[int] = set()
    for table in tables:
        lengths.update(pc.unique(pc.list_value_length(_lists(table[0]))).drop_null().to_pylist())
        if len(lengths) > 1:
            return None
    return next(iter(lengths), None)


def _elements(cells: pa.ChunkedArray, length: int) -> Iterator[pa.Array]:
    lists = _lists(cells)
    values = lists.flatten()
    is_null = lists.is_null().to_numpy(zero_copy_only=False)
    firsts = length * (np.cumsum(~is_null) - 1)
    return (values.take(pa.array(firsts + place, mask=is_null)) for place in range(length))


def _holds_cells(kind: pa.DataType) -> bool:
    if types.is_dictionary(kind):
        return _holds_cells(kind.value_type)
    if isinstance(kind, pa.BaseExtensionType):
        return kind == pa.uuid() or _holds_cells(kind.storage_type)
    return not (types.is_nested(kind) or types.is_interval(kind) or any(test(kind) for test in _BINARY))


def _period_frequency(field: pa.Field) -> str | None:
    """Of a column of pandas periods. Its type is an extension type only once pandas has registered that."""
    metadata = field.metadata or {}
    if metadata.get(b"ARROW:extension:name") == b"pandas.period":
        found = re.search(rb'"freq": *"([\w-]+)"', metadata.get(b"ARROW:extension:metadata", b""))
        return found[1].decode() if found else None
    return getattr(field.type, "freq", None)


def _plain(field: pa.Field, column: Cells) -> tuple[pa.Field, pa.Array]:
    """As float64, int64, bool, string, date32 or a timestamp in microseconds."""
    cells = one_array(column)
    metadata = field.metadata
    if frequency := _period_frequency(field):
        cells = period_starts(getattr(cells, "storage", cells), frequency)
    elif cells.type == pa.uuid():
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
    elif types.is_time(kind):  # written alike whatever its unit
        cells = pc.replace_substring_regex(cells.cast(pa.string()), r"\.0+$|(\.\d{6})000$", r"\1")
    elif kind not in (pa.bool_(), pa.null()):
        cells = cells.cast(pa.string())
    return pa.field(field.name, cells.type, metadata=metadata), cells
