"""A folder of Parquet files, joined into one file. Each is read as it would be alone."""

import json
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa

from emserve.client.arrow import write_batches
from emserve.errors import InvalidRequest
from emserve.limits import Limits
from emserve.tables.dates import TIMESTAMP
from emserve.tables.parquet_source import ParquetTable, open_parquet
from emserve.tables.source import unreadable
from emserve.wire import ORDERS_KEY

PANDAS_INDEX = "__index_level_0__"

# These keep the files of rows that were changed or removed, and list the current ones in a log.
_LOGS = {"_delta_log": "Delta", ".hoodie": "Hudi"}
# The joined file is held to the limits of whoever reads it.
_NO_LIMITS = Limits(max_upload_bytes=sys.maxsize, max_whole_file_bytes=sys.maxsize, max_columns=sys.maxsize)


def join_parquet_files(folder: Path, path: Path) -> None:
    """Subfolders named key=value add a column. Names that begin with a dot or an underscore are skipped."""
    _refuse_logged_table(folder)
    try:
        key_fields, keys = _files_and_keys(folder)
        if not keys:
            raise InvalidRequest("no_rows", f"The folder {folder} has no Parquet files. Name a file.")
        schema = _shared_schema(list(keys))
        for field in key_fields:
            schema = schema if field.name in schema.names else schema.append(field)
        write_batches(schema, (batch for file in keys for batch in _batches(file, keys[file], schema)), path)
    except pa.ArrowException as error:
        what = f"The folder {folder} is not one table in Parquet files ({str(error).strip()[:300]})"
        raise unreadable(what, "Keep only that table's files in it") from None


def _refuse_logged_table(folder: Path) -> None:
    root = folder.absolute()
    while "=" in root.name:  # one partition of a table
        root = root.parent
    for log, name in _LOGS.items():
        if (root / log).is_dir() or any(folder.rglob(log)):
            what = f"The folder {folder} holds a {name} table, whose files keep rows that were removed"
            raise unreadable(what, f"Read it with a {name} library, and send that table")


def _files_and_keys(folder: Path) -> tuple[list[pa.Field], dict[str, dict[str, object]]]:
    """The columns that the paths name, and each file with its values in them."""
    import pyarrow.dataset as ds  # slow to import, and seldom needed
    from pyarrow import fs

    options = ds.FileSystemFactoryOptions(partitioning=ds.partitioning(flavor="hive"))
    selector = fs.FileSelector(folder.absolute().as_posix(), recursive=True)
    factory = ds.FileSystemDatasetFactory(fs.LocalFileSystem(), selector, ds.ParquetFileFormat(), options)
    inferred = factory.inspect(fragments=0)  # from the paths alone
    files = factory.finish(inferred).files
    fields = [_key(field, files) for field in inferred]
    # Arrow would read part-10 before part-2, and the order of rows matters in a sequence.
    parts = sorted(
        factory.finish(pa.schema(fields)).get_fragments(), key=lambda part: _natural_order(part.path)
    )
    return fields, {part.path: ds.get_partition_keys(part.partition_expression) for part in parts}


def _key(key: pa.Field, files: list[str]) -> pa.Field:
    """As in CSV, a leading zero makes a number an identifier."""
    padded = re.compile(rf"/{re.escape(key.name)}=0\d")
    return key.with_type(pa.string()) if any(map(padded.search, files)) else key


def _natural_order(name: str) -> list[str | int]:
    return [int(piece) if place % 2 else piece for place, piece in enumerate(re.split(r"(\d+)", name))]


@contextmanager
def _opened(file: str) -> Iterator[ParquetTable]:
    try:
        yield open_parquet(Path(file), _NO_LIMITS)
    except InvalidRequest as error:
        raise InvalidRequest(error.code, f"{file}: {error.detail}") from None


def _shared_schema(files: list[str]) -> pa.Schema:
    """Types may differ between files, as when one has a column of whole numbers, nulls or categories."""
    schemas, declarations = [], []
    for file in files:
        with _opened(file) as table:
            schemas.append(pa.schema(map(_plain, table.schema)))
            declarations.append(table.declared)
        # pandas stores an index without a name only where it is not a range, as after a filter.
        if odd := (set(schemas[-1].names) ^ set(schemas[0].names)) - {PANDAS_INDEX}:
            what = f"Only one of {files[0]} and {file} has the column {min(odd)!r}"
            raise unreadable(what, "Give every file in the folder the same columns")
    fields = []
    orders = {}
    for field in pa.unify_schemas(schemas, promote_options="permissive"):
        declared = [each[field.name] for each in declarations if field.name in each]
        if not any(each.is_categorical for each in declared):
            zones = {each.time_zone for each in declared}
            fields.append(field.with_type(pa.timestamp("us", *zones)) if len(zones) == 1 else field)
            continue
        is_ordered = all(each.is_ordered for each in declared)
        fields.append(field.with_type(pa.dictionary(pa.int32(), field.type, is_ordered)))
        orders[field.name] = max((each.order or [] for each in declared), key=len)
    return pa.schema(fields, {ORDERS_KEY: json.dumps(orders)})


def _plain(field: pa.Field) -> pa.Field:
    """Without a dictionary. Times are in microseconds, which reach the year 9999."""
    kind = field.type.value_type if pa.types.is_dictionary(field.type) else field.type
    return field.with_type(TIMESTAMP if pa.types.is_timestamp(kind) else kind)


def _batches(file: str, keys: dict[str, object], schema: pa.Schema) -> Iterator[pa.RecordBatch]:
    with _opened(file) as table:
        for part in table.read(list(range(len(table.schema)))):
            columns = []
            for field in schema:
                kind = _plain(field).type
                is_categorical = pa.types.is_dictionary(field.type)
                if field.name in part.column_names:
                    cells = part[field.name].cast(kind, safe=kind != TIMESTAMP).combine_chunks()
                else:
                    cells = pa.repeat(keys.get(field.name), len(part)).cast(kind)
                columns.append((cells.dictionary_encode() if is_categorical else cells).cast(field.type))
            yield pa.record_batch(columns, schema=schema)
