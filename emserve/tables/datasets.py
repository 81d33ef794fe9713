"""Storing, opening and deleting data sets."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

import pyarrow as pa

from emserve.errors import Notice, Unavailable
from emserve.limits import Limits
from emserve.row_groups import ROW_GROUP_ROWS
from emserve.tables.columns import Column
from emserve.tables.conversion import Conversion
from emserve.tables.formats import open_source
from emserve.tables.options import ReadOptions
from emserve.tables.storage import Storage, storage_errors
from emserve.tables.stored import DATA, SAMPLE, StoredTable, store
from emserve.tables.table import MemoryTable


@dataclass
class Ingested:
    n_rows: int
    columns: list[Column]
    warnings: list[Notice]
    content_hash: str
    encoding: str | None


def ingest_file(path: Path, options: ReadOptions, storage: Storage, key: str, limits: Limits) -> Ingested:
    """Streams the file into objects under the prefix `key`: all of them, durably, or none."""
    with storage_errors(), open_source(path, options, limits) as source:
        return _ingest(Conversion(source, options, limits), storage, key)


def ingest_table(table: MemoryTable, storage: Storage, key: str, limits: Limits) -> Ingested:
    return _ingest(table.conversion(limits), storage, key)


def _ingest(conversion: Conversion, storage: Storage, key: str) -> Ingested:
    content_hash = store(conversion, storage, key)
    if conversion.n_rows > ROW_GROUP_ROWS:  # or the process would keep the peak of its largest upload
        pa.default_memory_pool().release_unused()
    return Ingested(
        conversion.n_rows, conversion.columns, conversion.warnings, content_hash, conversion.encoding
    )


def open_dataset(
    storage: Storage, key: str, n_rows: int, columns: list[Column], content_hash: str | None = None
) -> StoredTable:
    """Touches storage only when rows are read."""
    return StoredTable(storage, key, n_rows, columns, content_hash)


def delete_dataset(storage: Storage, key: str) -> None:
    storage.delete(key)


def stored_keys(storage: Storage) -> Iterator[tuple[str, datetime]]:
    """Each key that has objects of a data set, whole or not, and when it was last written to."""
    latest: dict[str, datetime] = {}
    for name, written in storage.list():
        key, _, part = name.rpartition("/")
        if key and part.startswith((DATA, SAMPLE)):  # the folder or bucket may hold other things too
            latest[key] = max(written, latest.get(key, written))
    yield from latest.items()


def mark_recorded(storage: Storage, key: str) -> None:
    """Note beside its files that a database took the data set, so that an older backup cannot sweep it."""
    with suppress(Unavailable):  # the next sweep makes up for it
        storage.put(_mark(key), b"")


def recorded_keys(storage: Storage) -> set[str]:
    return {key for name, _ in storage.list() if name == _mark(key := name.partition("/")[0])}


def _mark(key: str) -> str:
    return f"{key}/{key}.recorded"
