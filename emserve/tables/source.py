"""What every reader hands over: raw cells in batches of bounded size."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

import pyarrow as pa

from emserve.errors import InvalidRequest, Notice
from emserve.limits import MIB, Limits

ROW_GROUP_ROWS = 65_536
ROW_GROUP_CELLS = 2**21
BATCH_BYTES = 64 * MIB

# Marks a field of strings in which some cells were numbers or booleans: JSON lets a column mix them.
MIXED = {b"emserve": b"mixed"}


@dataclass
class Source:
    names: list[str]  # "" for a column without one; JSON Lines adds to the list as it meets new keys
    batches: Callable[[], Iterator[pa.Table]]  # columns by position; may be called twice
    is_typed: bool  # the format tells text from numbers, so its text is never a number or missing
    usual_decimal: str | None = "."  # how to read 1.234 when nothing else in the file settles it
    warnings: list[Notice] = field(default_factory=list)


def row_group_rows(n_columns: int) -> int:
    """A power of two, so that blocks of rows never straddle two groups."""
    fitting = max(ROW_GROUP_CELLS // max(n_columns, 1), 1024)
    return min(ROW_GROUP_ROWS, 1 << (fitting.bit_length() - 1))


def rebatch(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """The same rows in tables of one row group each: fewer rows only at the end, or where cells are long."""
    held: list[pa.Table] = []
    n_rows = n_bytes = 0
    for table in tables:
        size = row_group_rows(table.num_columns)
        while table.num_rows:
            part, table = table.slice(0, size - n_rows), table.slice(min(size - n_rows, table.num_rows))
            held.append(part)
            n_rows, n_bytes = n_rows + part.num_rows, n_bytes + part.nbytes
            if n_rows == size or n_bytes >= BATCH_BYTES:
                yield pa.concat_tables(held)
                held, n_rows, n_bytes = [], 0, 0
    if held:
        yield pa.concat_tables(held)


def position_names(n_columns: int) -> list[str]:
    return [f"x{place}" for place in range(n_columns)]


def enforce_columns(n_columns: int, limits: Limits) -> None:
    limits.enforce("max_columns", n_columns, "The number of columns", "Leave out those that you do not need")


def enforce_unpacked_bytes(n_bytes: int, limits: Limits) -> None:
    limits.enforce("max_upload_bytes", n_bytes, "The data's size in bytes once unpacked", "Send fewer rows")


def no_rows() -> InvalidRequest:
    return InvalidRequest("no_rows", "The data has no rows. Send at least one row of values.")


def unreadable(what: str, hint: str = "Save it again and upload the whole file") -> InvalidRequest:
    return InvalidRequest("unreadable_file", f"{what}. {hint}.")
