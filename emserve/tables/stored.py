"""The stored form of a data set: KEY/data.parquet, and KEY/sample.parquet if it has more rows than a sample.

Beside a sample lie KEY/sample.keys, its rows' random keys, and KEY/profiles, its columns' profiles. With those, a
data set that has this one as a part is described and sampled without reading it.

Parquet's index takes about 1 KB of memory for each column of each row group. So that it stays small, the rows of a
very large table go on in data.parquet.1, data.parquet.2, …

Columns are stored as x0, x1, … because Parquet reads a dot in a name as a path. Their names are in `Column`.
"""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import lru_cache, partial
from itertools import accumulate, chain, count, islice, pairwise

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from emserve.errors import Unavailable
from emserve.limits import reserve_cells
from emserve.numerics import cancellation
from emserve.row_groups import ROW_GROUP_CELLS
from emserve.tables.cells import as_numbers
from emserve.tables.columns import Column
from emserve.tables.conversion import Conversion
from emserve.tables.hashing import ContentHash
from emserve.tables.kinds.row_order import LEADING_ROWS, RowOrder, row_order
from emserve.tables.kinds.rules import with_kind
from emserve.tables.levels import count_levels
from emserve.tables.profile import pack_profiles
from emserve.tables.samples import COLUMNS_AT_ONCE
from emserve.tables.source import rebatch
from emserve.tables.storage import Storage, lost_file
from emserve.tables.table import SAMPLE_ROWS, SampleDraw, Table
from emserve.wire import position_names

DATA = "data.parquet"
SAMPLE = "sample.parquet"
SAMPLE_KEYS = "sample.keys"
PROFILES = "profiles"
CHUNKS_PER_FILE = 2**15  # columns × row groups

_DRAWN = np.dtype([("place", "<i8"), ("key", "<f8")])


def store(conversion: Conversion, storage: Storage, key: str) -> str:
    """All or nothing. Gives the hash of the content."""
    digest = ContentHash(len(conversion.schema))

    def written() -> Generator[pa.Table]:
        tables = rebatch(conversion.batches())
        n_groups = max(CHUNKS_PER_FILE // len(conversion.schema), 1)
        for number, first in enumerate(tables):
            with writing_rows(storage, f"{key}/{data_file(number)}", conversion.schema) as write:
                for table in chain([first], islice(tables, n_groups - 1)):
                    write(table)
                    digest.add(table)
                    yield table
                    if table.num_rows * table.num_columns > ROW_GROUP_CELLS:  # only in a very wide table
                        pa.default_memory_pool().release_unused()

    try:
        with closing(written()) as tables:
            if conversion.n_rows <= SAMPLE_ROWS:
                deque(tables, maxlen=0)
            else:  # side by side, since a wide table's sample is too large to hold
                draw = SampleDraw().extended(conversion.n_rows)
                store_sample(storage, key, conversion.schema, draw, rows_at(draw.places, tables))
                storage.put(f"{key}/{PROFILES}", pack_profiles(conversion.profiles))
    except BaseException:
        with suppress(Unavailable):  # what cannot be deleted now is left to the sweep of orphans
            storage.delete(key)
        raise
    return digest.hexdigest(conversion.columns)


def store_sample(
    storage: Storage, key: str, schema: pa.Schema, draw: SampleDraw, rows: Iterable[pa.Table]
) -> None:
    with writing_rows(storage, f"{key}/{SAMPLE}", schema) as write:
        for table in rebatch(rows):
            write(table)
    storage.put(f"{key}/{SAMPLE_KEYS}", np.rec.fromarrays([draw.places, draw.keys], _DRAWN).tobytes())


def data_file(number: int) -> str:
    return f"{DATA}.{number}" if number else DATA


def rows_at(places: np.ndarray, tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    first = 0
    for table in tables:
        start, stop = np.searchsorted(places, [first, first + table.num_rows])
        yield table.take(places[start:stop] - first)
        first += table.num_rows


@contextmanager
def writing_rows(storage: Storage, name: str, schema: pa.Schema) -> Iterator[Callable[[pa.Table], None]]:
    """Each table written is a row group."""
    names = position_names(len(schema))
    schema = pa.schema(zip(names, schema.types, strict=True))
    # Measurements hardly compress, and trying takes longer than writing them.
    packed = [field.name for field in schema if field.type != pa.float64()]
    compression = dict.fromkeys(names, "none") | dict.fromkeys(packed, "snappy")
    with (
        storage.writing(name) as path,
        pq.ParquetWriter(
            path,
            schema,
            compression=compression,
            use_dictionary=packed,
            write_statistics=False,
            write_page_checksum=True,
        ) as writer,
    ):
        yield lambda table: writer.write_table(table.rename_columns(names))


class StoredTable(Table):
    def __init__(
        self, storage: Storage, key: str, n_rows: int, columns: list[Column], content_hash: str | None = None
    ) -> None:
        self._content_hash = content_hash
        self._storage = storage
        self._key = key
        self._columns = columns
        self.names = [column.name for column in columns]
        self.n_rows = n_rows
        self._edges: dict[str, np.ndarray] = {}

        @lru_cache(maxsize=3)
        def footer(file_name: str) -> pq.FileMetaData:
            with storage.reading(f"{key}/{file_name}") as file:
                return pq.read_metadata(file)

        self._footer = footer

    @property
    def columns(self) -> list[Column]:
        """Those of a data set that was stored without kinds are worked out now, from its cells."""
        if any(column.kind is None for column in self._columns):
            bands = range(0, len(self.names), COLUMNS_AT_ONCE)
            self._columns = [
                column
                for first in bands
                for column in self._with_kinds(self._columns[first : first + COLUMNS_AT_ONCE])
            ]
        return self._columns

    def _with_kinds(self, columns: list[Column]) -> Iterator[Column]:
        numeric = [column.name for column in columns if column.type in ("integer", "number")]
        leading = self.read(numeric, 0, LEADING_ROWS)
        for column in columns:
            order = RowOrder()
            if column.name in numeric:
                order = row_order(as_numbers(leading[column.name].drop_null(), column.name))
            keeps_words = "NA" in (column.levels or ())  # as under default_missing=false
            count = None if keeps_words else partial(self._count_cells, column.name)
            yield with_kind(column, self.n_rows, order, count)

    def _count_cells(self, name: str, level: str) -> int:
        return sum(count_levels(rows[0]).get(level, 0) for rows in self.row_groups([name]))

    def _converted_columns(self) -> list[Column]:
        return self._columns

    def _files(self) -> Iterator[tuple[str, np.ndarray]]:
        """Each file, with the first row of each of its row groups and then the row after its last."""
        first = 0
        for file_name in map(data_file, count()):
            if file_name not in self._edges:
                footer = self._footer(file_name)
                sizes = [footer.row_group(group).num_rows for group in range(footer.num_row_groups)]
                if not 0 < sum(sizes) == footer.num_rows <= self.n_rows - first:
                    raise lost_file(f"{self._key}/{file_name}", "damaged")
                self._edges[file_name] = np.array(list(accumulate(sizes, initial=first)))
            yield file_name, self._edges[file_name]
            if (first := self._edges[file_name][-1]) == self.n_rows:
                return

    def read(self, names: Sequence[str], start: int = 0, stop: int | None = None) -> pa.Table:
        start, stop, _ = slice(start, stop).indices(self.n_rows)
        if stop <= start:
            return self._read(DATA, names, [])
        tables = []
        for file_name, edges in self._files():
            if start < edges[-1]:
                end = min(stop, edges[-1])
                first = np.searchsorted(edges, start, "right") - 1
                last = np.searchsorted(edges, end)
                table = self._read(file_name, names, range(first, last))
                tables.append(table.slice(start - edges[first], end - start))
                if (start := end) == stop:
                    break
        return pa.concat_tables(tables)

    def row_groups(self, names: Sequence[str]) -> Iterator[pa.Table]:
        """Unlike batches, these are of bounded size however long the cells are."""
        return (self.read(names, *rows) for _, edges in self._files() for rows in pairwise(edges))

    def _typed_batches(self) -> Iterator[pa.Table]:
        return self.row_groups(self.names)

    def content_hash(self) -> str:
        return self._content_hash or super().content_hash()

    def sample(self, names: Sequence[str]) -> pa.Table:
        if self.n_rows <= SAMPLE_ROWS:
            return self.read(names)
        return self._read(SAMPLE, names)

    def sample_groups(self, names: Sequence[str]) -> Iterator[pa.Table]:
        """The sample in pieces of bounded size. Only for a table with more rows than a sample."""
        return (self._read(SAMPLE, names, [group]) for group in range(self._footer(SAMPLE).num_row_groups))

    def sample_draw(self) -> SampleDraw:
        content = self._storage.get(f"{self._key}/{SAMPLE_KEYS}")
        if content is None:  # versions before 0.3.0 stored none
            return SampleDraw().extended(self.n_rows)
        drawn = np.frombuffer(content, _DRAWN)
        return SampleDraw(self.n_rows, drawn["place"], drawn["key"])

    def _read(self, file_name: str, names: Sequence[str], groups: Sequence[int] | None = None) -> pa.Table:
        cancellation.check()
        reserve_cells("reading", self.n_rows * len(names))
        footer = self._footer(file_name)
        stored_names = [f"x{place}" for place in self.places(names)]
        with self._storage.reading(f"{self._key}/{file_name}") as file:
            # Buffering joins neighbouring columns into one request.
            parquet = pq.ParquetFile(
                file, metadata=footer, pre_buffer=self._storage.is_remote, page_checksum_verification=True
            )
            groups = range(parquet.num_row_groups) if groups is None else groups
            table = parquet.read_row_groups(groups, sorted(set(stored_names)), use_threads=False)
            # Checksums cover neither the footer nor the pages' headers.
            n_rows = sum(parquet.metadata.row_group(group).num_rows for group in groups)
            if names and (table.num_rows, table.num_columns) != (n_rows, len(set(names))):
                raise pa.ArrowInvalid("Rows or columns are lacking.")
        return table.select(stored_names).rename_columns(list(names)) if names else table
