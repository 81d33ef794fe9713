"""A Parquet file of a source, with the cells that an upload of it would store."""

import mmap
import threading
from bisect import bisect_right
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache
from itertools import count, takewhile
from tempfile import TemporaryFile

import pyarrow as pa

from emserve.errors import InvalidRequest
from emserve.limits import Limits, reserve_cells
from emserve.numerics import cancellation
from emserve.row_groups import ROW_GROUP_CELLS, row_group_rows
from emserve.tables.arrow_source import plain_columns
from emserve.tables.conversion import Conversion
from emserve.tables.converter import Converter
from emserve.tables.hashing import ContentHash
from emserve.tables.inference import TypeInference
from emserve.tables.options import ReadOptions
from emserve.tables.parquet_source import ParquetTable, open_parquet
from emserve.tables.parts.folders import TableFile
from emserve.tables.parts.part import Field, InPlace, Part, PartProfile
from emserve.tables.parts.sources import Sources
from emserve.tables.profile import CELL_TYPES


def profile_file(
    sources: Sources, part_id: str, table_file: TableFile, limits: Limits
) -> tuple[Part, PartProfile]:
    with _opened(sources, table_file, limits) as table:
        if not sum(table.group_rows):  # as Spark writes for an empty partition
            return Part(id=part_id, n_rows=0, content_hash="", types={}), PartProfile([], [], [])
        conversion = Conversion(table.source(limits), ReadOptions(), limits, is_upload=False)
        digest = ContentHash(len(conversion.schema))
        deque(map(digest.add, conversion.batches()), maxlen=0)
    profile = PartProfile(conversion.columns, conversion.profiles, conversion.warnings)
    group_edges, row_edges = _span_edges(table.group_rows, row_group_rows(len(conversion.schema)))
    fields = list(_fields(table.schema, conversion.converters))
    part = Part(
        id=part_id,
        n_rows=conversion.n_rows,
        content_hash=digest.hexdigest(conversion.columns),
        types=profile.types(conversion.n_rows),
        in_place=InPlace(table_file=table_file, fields=fields, group_edges=group_edges, row_edges=row_edges),
    )
    return part, profile


def _span_edges(group_rows: list[int], fewest_rows: int) -> tuple[list[int], list[int]]:
    group_edges = [0]
    row_edges = [0]
    n_rows = 0
    for group, size in enumerate(group_rows, 1):
        n_rows += size
        if n_rows - row_edges[-1] >= (1 if group == len(group_rows) else fewest_rows):
            group_edges.append(group)
            row_edges.append(n_rows)
    return group_edges, row_edges


def _fields(schema: pa.Schema, converters: dict[str, Converter]) -> Iterator[Field]:
    names = schema.names
    for place, name in enumerate(names):
        elements = takewhile(converters.__contains__, (f"{name}[{number}]" for number in count()))
        given = [name] if name in converters else [each for each in elements if each not in names]
        own = [converters[each] for each in given]
        yield Field(
            place=place,
            columns=[converter.name for converter in own],
            holds_lists=name not in converters,
            day_first=[converter.name for converter in own if converter.day_first],
        )


@contextmanager
def _opened(sources: Sources, table_file: TableFile, limits: Limits) -> Iterator[ParquetTable]:
    try:
        with sources.reading(table_file.file) as file:
            yield _with_keys(open_parquet(file, limits), table_file.keys)
    except InvalidRequest as error:
        raise InvalidRequest(error.code, f"{table_file.file.uri}: {error.detail}") from None


def _with_keys(table: ParquetTable, keys: dict[str, int | str | None]) -> ParquetTable:
    """A column that the file has itself comes before its folder's."""
    n_own = len(table.schema)
    values = {name: pa.scalar(value) for name, value in keys.items() if name not in table.schema.names}
    schema = pa.schema([*table.schema, *((name, value.type) for name, value in values.items())])

    def read_groups(places: list[int], groups: range) -> Iterator[pa.Table]:
        own = [place for place in places if place < n_own]
        for rows in table.read_groups(own or [0], groups):
            rows = rows.select(range(len(own)))
            for field in map(schema.field, places[len(own) :]):
                rows = rows.append_column(field, pa.repeat(values[field.name], rows.num_rows))
            yield rows

    return replace(table, schema=schema, read_groups=read_groups) if values else table


class InPlaceRows:
    """A row group may be far larger than a read, so the columns of the latest spans are kept."""

    def __init__(self, sources: Sources, part: Part, limits: Limits) -> None:
        assert part.in_place is not None
        self._sources = sources
        self._part = part
        self._in_place = part.in_place
        self._limits = limits
        self._lock = threading.Lock()

        @lru_cache(maxsize=2)
        def decoded(span: int) -> dict[str, pa.ChunkedArray]:
            return {}

        self._decoded = decoded

    def read(self, names: Sequence[str], start: int, stop: int) -> pa.Table:
        """At least one row, of columns that have values."""
        edges = self._in_place.row_edges
        pieces = []
        while start < stop:
            span = bisect_right(edges, start) - 1
            end = min(stop, edges[span + 1])
            pieces.append(self._span(span, names).slice(start - edges[span], end - start))
            start = end
        return pa.concat_tables(pieces)

    def row_groups(self, names: Sequence[str]) -> Iterator[pa.Table]:
        size = row_group_rows(len(self._part.types))
        n_rows = self._part.n_rows
        return (self.read(names, start, min(start + size, n_rows)) for start in range(0, n_rows, size))

    def _span(self, span: int, names: Sequence[str]) -> pa.Table:
        with self._lock:
            columns = self._decoded(span)
            lacking = set(names) - columns.keys()
            if fields := [field for field in self._in_place.fields if lacking.intersection(field.columns)]:
                table = self._decode(span, fields)
                columns.update(zip(table.column_names, table.columns, strict=True))
            return pa.table({name: columns[name] for name in names})

    def _decode(self, span: int, fields: list[Field]) -> pa.Table:
        first, last = self._in_place.row_edges[span : span + 2]
        n_cells = (last - first) * sum(len(field.columns) for field in fields)
        reserve_cells("reading", n_cells)
        groups = range(*self._in_place.group_edges[span : span + 2])
        with _opened(self._sources, self._in_place.table_file, self._limits) as table:
            raw = table.read_groups([field.place for field in fields], groups)
            pieces = (self._converted(rows, fields) for rows in raw)
            return pa.concat_tables(pieces) if n_cells <= ROW_GROUP_CELLS else _spooled(pieces)

    def _converted(self, rows: pa.Table, fields: list[Field]) -> pa.Table:
        cancellation.check()
        columns = {}
        for field, stored, cells in zip(fields, rows.schema, rows.columns, strict=True):
            plain = plain_columns(stored, cells, len(field.columns) if field.holds_lists else None)
            for name, (_, values) in zip(field.columns, plain, strict=True):
                if kind := self._part.types[name]:
                    inference = TypeInference(is_typed=True, codes=[], default_missing=True)
                    converter = Converter(
                        name, inference, CELL_TYPES[kind], day_first=name in field.day_first
                    )
                    columns[name] = converter.convert(values, 0)
        return pa.table(columns)


def _spooled(pieces: Iterator[pa.Table]) -> pa.Table:
    """In a temporary file that is mapped into memory, and goes when the table does."""
    with TemporaryFile() as file:
        first = next(pieces)
        with pa.ipc.new_stream(file, first.schema) as writer:
            writer.write_table(first)
            deque(map(writer.write_table, pieces), maxlen=0)
        file.flush()
        content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    return pa.ipc.open_stream(pa.py_buffer(content)).read_all()
