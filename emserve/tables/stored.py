"""The stored form of a data set: KEY/data.parquet, and KEY/sample.parquet if it has more rows than a sample.

Columns are stored as x0, x1, … because Parquet reads a dot in a name as a path. Their names are in `Column`.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import accumulate, pairwise

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from emserve.errors import Unavailable
from emserve.tables.columns import Column
from emserve.tables.conversion import Conversion
from emserve.tables.hashing import ContentHash
from emserve.tables.source import position_names, rebatch
from emserve.tables.storage import Storage
from emserve.tables.table import SAMPLE_ROWS, Table, sample_places

DATA, SAMPLE = "data.parquet", "sample.parquet"


def store(conversion: Conversion, storage: Storage, key: str) -> str:
    """All or nothing. Gives the hash of the content."""
    digest = ContentHash(len(conversion.schema))

    def written(write: Callable[[pa.Table], None]) -> Iterator[pa.Table]:
        for table in rebatch(conversion.batches()):
            write(table)
            digest.add(table)
            yield table

    try:
        with _writing(storage, f"{key}/{DATA}", conversion.schema) as write:
            if conversion.n_rows <= SAMPLE_ROWS:
                deque(written(write), maxlen=0)
            else:  # side by side, since a wide table's sample is too large to hold
                with _writing(storage, f"{key}/{SAMPLE}", conversion.schema) as write_sample:
                    for table in rebatch(_rows_at(sample_places(conversion.n_rows), written(write))):
                        write_sample(table)
    except BaseException:
        with suppress(Unavailable):  # what cannot be deleted now is left to the sweep of orphans
            storage.delete(key)
        raise
    return digest.hexdigest(conversion.columns)


def _rows_at(places: np.ndarray, tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    first = 0
    for table in tables:
        start, stop = np.searchsorted(places, [first, first + table.num_rows])
        yield table.take(places[start:stop] - first)
        first += table.num_rows


@contextmanager
def _writing(storage: Storage, name: str, schema: pa.Schema) -> Iterator[Callable[[pa.Table], None]]:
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
    def __init__(self, storage: Storage, key: str, n_rows: int, columns: list[Column]) -> None:
        self._storage, self._key, self._columns = storage, key, columns
        self.names, self.n_rows = [column.name for column in columns], n_rows

    @property
    def columns(self) -> list[Column]:
        return self._columns

    @cached_property
    def _footer(self) -> tuple[pq.FileMetaData, np.ndarray]:
        """With the first row of each row group, and then the number of rows."""
        with self._storage.reading(f"{self._key}/{DATA}") as file:
            metadata = pq.read_metadata(file)
            sizes = [metadata.row_group(group).num_rows for group in range(metadata.num_row_groups)]
            if sum(sizes) != self.n_rows:
                raise pa.ArrowInvalid("The footer has another number of rows.")
        return metadata, np.array([0, *accumulate(sizes)])

    def read(self, names: Sequence[str], start: int = 0, stop: int | None = None) -> pa.Table:
        start, stop, _ = slice(start, stop).indices(self.n_rows)
        metadata, edges = self._footer
        first, last = np.searchsorted(edges, start, "right") - 1, np.searchsorted(edges, stop)
        table = self._read(DATA, names, metadata, range(first, last) if stop > start else [])
        return table.slice(min(start - edges[first], table.num_rows), max(stop - start, 0))

    def row_groups(self, names: Sequence[str]) -> Iterator[pa.Table]:
        """Unlike batches, these are of bounded size however long the cells are."""
        return (self.read(names, start, stop) for start, stop in pairwise(self._footer[1]))

    def content_hash(self) -> str:
        """Reads every row."""
        digest = ContentHash(len(self.names))
        for table in self.row_groups(self.names):
            digest.add(table)
        return digest.hexdigest(self.columns)

    def sample(self, names: Sequence[str]) -> pa.Table:
        if self.n_rows <= SAMPLE_ROWS:
            return self.read(names)
        return self._read(SAMPLE, names, self._sample_footer)

    @cached_property
    def _sample_footer(self) -> pq.FileMetaData:
        with self._storage.reading(f"{self._key}/{SAMPLE}") as file:
            return pq.read_metadata(file)

    def _read(
        self,
        part: str,
        names: Sequence[str],
        footer: pq.FileMetaData,
        groups: Sequence[int] | None = None,
    ) -> pa.Table:
        stored_names = [f"x{place}" for place in self.places(names)]
        with self._storage.reading(f"{self._key}/{part}") as file:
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
