"""What every reader hands over: raw cells in batches of bounded size."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from io import BufferedIOBase
from pathlib import Path
from typing import IO

import pyarrow as pa

from emserve.errors import InvalidRequest, Notice
from emserve.limits import MIB, Limits
from emserve.numerics import cancellation
from emserve.row_groups import row_groups
from emserve.tables.columns import Declared

MAX_LINE_CHARACTERS = 4 * MIB

# Marks a field of strings in which some cells were numbers or booleans: JSON lets a column mix them.
MIXED = {b"emserve": b"mixed"}


@dataclass
class Source:
    names: list[str]  # "" for a column without one; JSON Lines adds to the list as it meets new keys
    batches: Callable[[], Iterator[pa.Table]]  # columns by position; may be called twice
    is_typed: bool  # the format tells text from numbers, so its text is never a number or missing
    delimiter: str | None = None  # of a text file: a sign of what its commas and points mean
    warnings: list[Notice] = field(default_factory=list)
    other_names: dict[str, list[str]] = field(default_factory=dict)  # by column name
    declared: dict[str, Declared] = field(default_factory=dict)  # likewise
    encoding: str | None = None  # of its text, where the format leaves a choice


def rebatch(tables: Iterable[pa.Table], n_columns: int | None = None) -> Iterator[pa.Table]:
    """`row_groups`, as work that can be cancelled."""

    def checked(table: pa.Table) -> pa.Table:
        cancellation.check()
        return table

    return row_groups(map(checked, tables), n_columns)


def read_lines(path: Path) -> Iterator[str]:
    with path.open(encoding="utf-8-sig", newline="") as file:
        while line := file.readline(MAX_LINE_CHARACTERS):
            if len(line) == MAX_LINE_CHARACTERS:
                raise unreadable(
                    f"A line is over {len(line):,} characters long", "Put each row on its own line"
                )
            yield line


def unpack(stream: IO[bytes] | BufferedIOBase, target: Path, limits: Limits) -> Path:
    with target.open("wb") as file:
        while block := stream.read(MIB):
            enforce_unpacked_bytes(file.tell() + len(block), limits)
            file.write(block)
    return target


def enforce_columns(n_columns: int, limits: Limits) -> None:
    limits.enforce("max_columns", n_columns, "The number of columns", "Leave out those that you do not need")


def enforce_unpacked_bytes(n_bytes: int, limits: Limits) -> None:
    limits.enforce("max_upload_bytes", n_bytes, "The data's size in bytes once unpacked", "Send fewer rows")


def unreadable(what: str, hint: str = "Save it again and upload the whole file") -> InvalidRequest:
    return InvalidRequest("unreadable_file", f"{what}. {hint}.")
