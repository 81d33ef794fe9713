"""Gathering Arrow tables into Parquet's row groups, in the service and in the client."""

from collections.abc import Iterable, Iterator

import pyarrow as pa

ROW_GROUP_ROWS = 65_536
ROW_GROUP_CELLS = 2**21
BATCH_BYTES = 64 * 2**20
MAX_HELD_ARRAYS = 2**15  # each takes several hundred bytes, however few its cells


def row_group_rows(n_columns: int) -> int:
    """A power of two, so that blocks of rows never straddle two groups."""
    fitting = max(ROW_GROUP_CELLS // max(n_columns, 1), 1024)
    return min(ROW_GROUP_ROWS, 1 << (fitting.bit_length() - 1))


def row_groups(tables: Iterable[pa.Table], n_columns: int | None = None) -> Iterator[pa.Table]:
    """The same rows in tables of one row group each: fewer rows only at the end, or where cells are long."""
    held: list[pa.Table] = []
    n_rows = n_bytes = 0
    for table in tables:
        size = row_group_rows(n_columns or table.num_columns)
        start = 0
        while start < table.num_rows:
            length = min(size - n_rows, table.num_rows - start)
            part = table.slice(start, length)
            held.append(part)
            start += length
            n_rows += length
            n_bytes += part.nbytes
            if n_rows == size or n_bytes >= BATCH_BYTES:
                yield pa.concat_tables(held)
                held = []
                n_rows = 0
                n_bytes = 0
            elif len(held) * part.num_columns > MAX_HELD_ARRAYS:
                held = [pa.concat_tables(held).combine_chunks()]
    if held:
        yield pa.concat_tables(held)
