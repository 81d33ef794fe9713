"""Chooses a file's reader from its content."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pyarrow import csv

from emserve.limits import Limits
from emserve.tables.arrow_source import parquet_source, table_source
from emserve.tables.options import ReadOptions
from emserve.tables.source import Source


@contextmanager
def open_source(path: Path, options: ReadOptions, limits: Limits) -> Iterator[Source]:
    with path.open("rb") as file:
        is_parquet = file.read(4) == b"PAR1"
    nulls = csv.ConvertOptions(strings_can_be_null=True)
    yield (
        parquet_source(path, limits)
        if is_parquet
        else table_source(csv.read_csv(path, convert_options=nulls))
    )
