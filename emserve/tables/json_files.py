"""JSON Lines: an object or a list on each line."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
from pydantic import BaseModel, Field
from pydantic_core import from_json  # keeps every digit of a long integer

from emserve.errors import InvalidRequest
from emserve.limits import MIB, Limits
from emserve.row_groups import row_group_rows
from emserve.tables.columns import Declared, element_names, quoted
from emserve.tables.declared import declared_in_schema
from emserve.tables.inline import row_names, rows_to_table
from emserve.tables.source import (
    MAX_LINE_CHARACTERS,
    Source,
    enforce_columns,
    enforce_unpacked_bytes,
    read_lines,
)
from emserve.tables.whole import Report
from emserve.tables.whole.json_document import depths, invalid_json, parse
from emserve.wire import position_names

BATCH_CHARACTERS = 2 * MIB


class _Constraints(BaseModel):
    enum: list[str | bool | int | float] = []


class _Field(BaseModel):
    name: str
    constraints: _Constraints = _Constraints()
    ordered: bool = False
    tz: str | None = None


class _Schema(BaseModel):
    fields: list[_Field]


class _SchemaLine(BaseModel, extra="forbid"):
    table: _Schema = Field(alias="schema")


def is_json_lines(path: Path) -> bool:
    """Whether the first line is a whole value, and another follows."""
    with path.open(encoding="utf-8-sig") as file:
        lines = (line for line in iter(lambda: file.readline(MAX_LINE_CHARACTERS), "") if line.strip())
        first, second = next(lines), next(lines, None)
    if second is None or not first.endswith("\n") or first.rstrip()[-1] not in "]}":
        return False
    return list(depths(first))[-1] == 0


def json_lines_source(path: Path, report: Report | None, limits: Limits) -> Source:
    """`report` comes with a file that was rewritten from another format."""
    fields = [] if report else _schema_fields(path)
    report = report or Report(names=[field["name"] for field in fields])
    names: list[str] = []

    def batches() -> Iterator[pa.Table]:
        first_row = 0
        lists = _ListColumns(limits)
        for rows in _row_batches(path, limits, has_schema=bool(fields)):
            rows = lists.expand(rows, report.names, first_row)
            if isinstance(rows[0], dict) or not names:
                known = set(names)
                names.extend([name for name in row_names(rows, report.names) if name not in known])
            enforce_columns(len(names), limits)
            # Keys that most rows lack take no room in the file.
            enforce_unpacked_bytes(8 * (first_row + len(rows)) * len(names), limits)
            size = row_group_rows(len(names))
            for start in range(0, len(rows), size):
                yield rows_to_table(names, rows[start : start + size], first_row + start)
            first_row += len(rows)

    if len(set(report.names)) < len(report.names):
        names += report.names  # so that the repeat is refused
    declared = declared_in_schema(fields) | {name: Declared(**each) for name, each in report.declared.items()}
    return Source(
        names,
        batches,
        is_typed=True,
        warnings=report.warnings,
        other_names=report.other_names,
        declared=declared,
        encoding=report.encoding,
    )


def _schema_fields(path: Path) -> list[dict[str, Any]]:
    """Those of a first line that is `{"schema": {"fields": […]}}`, which names the columns. Otherwise none."""
    try:
        schema = _SchemaLine.model_validate_json(next(read_lines(path)))
    except ValueError:
        return []
    return schema.model_dump()["table"]["fields"]


def _row_batches(path: Path, limits: Limits, has_schema: bool) -> Iterator[list[Any]]:
    rows: list[Any] = []
    size = 0
    for number, line in enumerate(read_lines(path), 1):
        if len(line) > limits.max_json_bytes:
            limits.enforce(
                "max_json_bytes", len(line), f"The size of line {number}", "Put a row on each line"
            )
        if line.isspace() or (has_schema and number == 1):
            continue
        try:
            rows.append(from_json(line))
        except ValueError as error:
            parse(line, f"Line {number}", limits.max_json_depth)  # names the limit, if depth is the cause
            raise invalid_json(f"Line {number}", error) from None
        if (size := size + len(line)) > BATCH_CHARACTERS:
            yield rows
            rows = []
            size = 0
    if rows:
        yield rows


class _ListColumns:
    """Gives each element of a list its own column. A column's first list sets the length of its others."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._elements: dict[str, list[str]] = {}

    def expand(self, rows: list[Any], names: list[str], first_row: int) -> list[Any]:
        kind = type(rows[0])
        if kind not in (dict, list) or any(type(row) is not kind for row in rows):
            return rows  # `rows_to_table` names the bad row
        if not self._elements and not any(list in map(type, r.values() if kind is dict else r) for r in rows):
            return rows
        if kind is list:
            names = names or position_names(len(rows[0]))
            if any(len(row) != len(names) for row in rows):
                return rows
            rows = [dict(zip(names, row, strict=True)) for row in rows]
        for row in rows:
            for name, cell in row.items():
                if type(cell) is list and cell and name not in self._elements:
                    enforce_columns(len(cell), self._limits)
                    self._elements[name] = element_names(name, len(cell))
        return [self._expand_row(row, number) for number, row in enumerate(rows, first_row + 1)]

    def _expand_row(self, row: dict[str, Any], number: int) -> dict[str, Any]:
        expanded = {}
        for name, cell in row.items():
            if name not in self._elements:
                expanded[name] = cell
            elif type(cell) is list and len(cell) == len(self._elements[name]):
                expanded.update(zip(self._elements[name], cell, strict=True))
            elif cell is not None:
                raise InvalidRequest(
                    "nested_value",
                    f"Column {quoted(name)} holds lists of length {len(self._elements[name])}, but not in row "
                    f"{number}. Give all its rows lists of one length, or null.",
                )
        return expanded
