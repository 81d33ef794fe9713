"""JSON records, and JSON Lines."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from pydantic_core import from_json  # keeps every digit of a long integer

from emserve.limits import MIB, Limits
from emserve.tables.inline import row_names, rows_to_table
from emserve.tables.source import (
    Source,
    enforce_columns,
    enforce_unpacked_bytes,
    no_rows,
    row_group_rows,
    unreadable,
)

BATCH_CHARACTERS = 2 * MIB

_ALL_BUT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))


def json_source(path: Path, encoding: str, limits: Limits) -> Source:
    with path.open(encoding=encoding) as file:
        lines = (line for line in iter(lambda: file.readline(limits.max_json_bytes), "") if line.strip())
        first, second = next(lines), next(lines, None)
    if second is not None and first.rstrip()[-1] in "]}" and _depths(first.encode())[-1] == 0:
        return _source([], lambda: _line_batches(path, encoding, limits), limits)

    limits.enforce(
        "max_json_bytes", path.stat().st_size, "The JSON file's size in bytes", "Send JSON Lines or CSV"
    )
    names, rows = _table_of(_parse(path.read_text(encoding), "The file", limits))
    return _source(names, lambda: iter([rows]), limits)


def _depths(text: bytes) -> np.ndarray:
    """The depth of nesting after each bracket, found without building the values."""
    text = text.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _ALL_BUT_STRUCTURE)
    marks = np.frombuffer(text, np.uint8)
    is_quote = marks == ord('"')
    brackets = marks[~(is_quote | np.logical_xor.accumulate(is_quote))]
    return np.append(0, np.cumsum(np.where(np.isin(brackets, list(b"[{")), 1, -1), dtype=np.int32))


def _parse(text: str, where: str, limits: Limits) -> Any:
    content = text.encode()
    limits.enforce(
        "max_json_depth", int(_depths(content).max()), "The JSON's depth", "Send rows of plain values"
    )
    try:
        return from_json(content)
    except ValueError as error:
        raise unreadable(
            f"{where} is not valid JSON: {error}", "Correct it, or send the whole file"
        ) from None


def _table_of(document: Any) -> tuple[list[str], list[Any]]:
    """Column names, where the rows do not hold them, and rows."""
    names: Any = []
    rows = document
    if isinstance(document, dict):
        lists = [value for value in document.values() if isinstance(value, list)]
        records = [value for value in lists if value and isinstance(value[0], dict | list)]
        if len(records) == 1:  # {"columns", "rows"}, or records in an envelope
            rows = records[0]
            names = document.get("columns", []) if isinstance(rows[0], list) else []
        elif len(lists) == len(document) and len(set(map(len, lists))) == 1:  # a list for each column
            names, rows = list(document), list(zip(*lists, strict=True))
        elif not any(isinstance(value, dict | list) for value in document.values()):  # JSON Lines of one row
            rows = [document]
    if not isinstance(rows, list) or not isinstance(names, list):
        raise unreadable(
            "The JSON does not hold a list of rows",
            'Send records such as [{"a": 1}, {"a": 2}] (in pandas, orient="records")',
        )
    if not rows:
        raise no_rows()
    return list(map(str, names)), rows if isinstance(rows[0], dict | list | tuple) else [
        [value] for value in rows
    ]


def _line_batches(path: Path, encoding: str, limits: Limits) -> Iterator[list[Any]]:
    rows: list[Any] = []
    size = 0
    with path.open(encoding=encoding) as file:
        for number, line in enumerate(iter(lambda: file.readline(limits.max_json_bytes + 1), ""), 1):
            if len(line) > limits.max_json_bytes:
                limits.enforce(
                    "max_json_bytes", len(line), f"The size of line {number}", "Put a row on each line"
                )
            if line.isspace():
                continue
            try:
                rows.append(from_json(line))
            except ValueError:
                _parse(line, f"Line {number}", limits)  # names the cause
                raise
            if (size := size + len(line)) > BATCH_CHARACTERS:
                yield rows
                rows, size = [], 0
    if rows:
        yield rows


def _source(names: list[str], row_batches: Callable[[], Iterator[list[Any]]], limits: Limits) -> Source:
    def batches() -> Iterator[pa.Table]:
        first_row = 0
        for rows in row_batches():
            if isinstance(rows[0], dict) or not names:
                known = set(names)
                names.extend(name for name in row_names(rows) if name not in known)
            enforce_columns(len(names), limits)
            # Keys that most rows lack take no room in the file.
            enforce_unpacked_bytes(8 * (first_row + len(rows)) * len(names), limits)
            size = row_group_rows(len(names))
            for start in range(0, len(rows), size):
                yield rows_to_table(names, rows[start : start + size], first_row + start)
            first_row += len(rows)

    return Source(names, batches, is_typed=True)
