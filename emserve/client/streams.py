"""Data that is read piece by piece, written to one file that an upload can read again."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from emserve.client.frames import wrong_data_type
from emserve.errors import InvalidRequest
from emserve.tables.columns import refuse_repeated_names
from emserve.tables.source import ROW_GROUP_ROWS, rebatch, unreadable

CHUNK_SIZE = 2**20
PANDAS_INDEX = "__index_level_0__"


def copy_stream(stream: Any, path: Path) -> bool:
    """From where it stands to its end. Gives whether it was text, which is written as UTF-8."""
    with path.open("wb") as sink:
        while chunk := _next_chunk(stream):
            sink.write(chunk.encode() if isinstance(chunk, str) else chunk)
    return isinstance(chunk, str)


def _next_chunk(stream: Any) -> bytes | bytearray | memoryview | str:
    """Readers of tables have a `read` too, which takes other arguments or gives rows."""
    try:
        chunk = stream.read(CHUNK_SIZE)
    except TypeError as error:
        raise wrong_data_type(stream) from error
    if not isinstance(chunk, bytes | bytearray | memoryview | str):
        raise wrong_data_type(stream)
    return chunk


def write_batches(schema: pa.Schema, batches: Iterable[pa.RecordBatch], path: Path) -> None:
    refuse_repeated_names(schema.names)
    with pq.ParquetWriter(path, schema) as writer:
        for table in rebatch(pa.Table.from_batches([batch]) for batch in batches):
            writer.write_table(table)


def join_parquet_files(folder: Path, path: Path) -> None:
    """Subfolders named key=value add a column. Names that begin with a dot or an underscore are skipped."""
    import pyarrow.dataset as ds  # slow to import, and seldom needed
    from pyarrow import fs

    options = ds.FileSystemFactoryOptions(partitioning=ds.partitioning(flavor="hive"))
    selector = fs.FileSelector(folder.absolute().as_posix(), recursive=True)
    try:
        factory = ds.FileSystemDatasetFactory(fs.LocalFileSystem(), selector, ds.ParquetFileFormat(), options)
        keys = factory.inspect(fragments=0)  # of the paths alone
        # Arrow would read part-10 before part-2, and the order of rows matters in a sequence.
        files = sorted(factory.finish(keys).files, key=_natural_order)
        if not files:
            raise InvalidRequest("no_rows", f"The folder {folder} has no Parquet files. Name a file.")
        schema = _shared_schema(files)
        schema = pa.schema([*schema, *(_key(key, files) for key in keys if key.name not in schema.names)])
        fragments = {fragment.path: fragment for fragment in factory.finish(schema).get_fragments()}
        scan = {"batch_size": ROW_GROUP_ROWS, "batch_readahead": 0, "use_threads": False}
        batches = (batch for file in files for batch in fragments[file].to_batches(schema, **scan))
        write_batches(schema, batches, path)
    except pa.ArrowException as error:
        what = f"The folder {folder} is not one table in Parquet files ({str(error).strip()[:300]})"
        raise unreadable(what, "Keep only that table's files in it") from None


def _key(key: pa.Field, files: list[str]) -> pa.Field:
    """As in CSV, a leading zero makes a number an identifier."""
    padded = re.compile(rf"/{re.escape(key.name)}=0\d")
    return key.with_type(pa.string()) if any(map(padded.search, files)) else key


def _shared_schema(files: list[str]) -> pa.Schema:
    """Types may differ between files, as when one has a column of whole numbers, nulls or categories."""
    schemas = []
    for file in files:
        try:
            schemas.append(pa.schema(map(_decoded, pq.read_schema(file))))
        except pa.ArrowInvalid:
            raise unreadable(f"{file} is not a whole Parquet file", "Move it out of the folder") from None
        # pandas stores an index without a name only where it is not a range, as after a filter.
        if odd := (set(schemas[-1].names) ^ set(schemas[0].names)) - {PANDAS_INDEX}:
            what = f"Only one of {files[0]} and {file} has the column {min(odd)!r}"
            raise unreadable(what, "Give every file in the folder the same columns")
    return pa.unify_schemas(schemas, promote_options="permissive")


def _decoded(field: pa.Field) -> pa.Field:
    return field.with_type(field.type.value_type) if pa.types.is_dictionary(field.type) else field


def _natural_order(name: str) -> list[str | int]:
    return [int(piece) if place % 2 else piece for place, piece in enumerate(re.split(r"(\d+)", name))]
