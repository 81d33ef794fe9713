"""Explanations and row errors travel as flat, typed columns. JSON and Python show them as records."""

import re
from collections.abc import Iterable
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

ERROR_CODE, ERROR_DETAIL = "error_code", "error_detail"
_EXPLANATION = re.compile(r"explanation_(\d+)_(column|value|level|expected|expected_level|score)")


def explanation_column(rank: int, field: str) -> str:
    return f"explanation_{rank}_{field}"


def explanation_columns(names: Iterable[str]) -> list[str]:
    return [name for name in names if _EXPLANATION.fullmatch(name)]


def explanations(table: pa.Table) -> list[list[dict[str, Any]] | None]:
    """For each row, its cells from the most surprising; None for a row that could not be scored."""
    ranks: dict[str, dict[str, list[Any]]] = {}
    for name in table.column_names:
        if match := _EXPLANATION.fullmatch(name):
            ranks.setdefault(match[1], {})[match[2]] = table[name].to_pylist()

    def record(fields: dict[str, list[Any]], row: int) -> dict[str, Any]:
        is_level = "level" in fields and fields["level"][row] is not None
        return {
            "column": fields["column"][row],
            "value": fields["level" if is_level else "value"][row],
            "expected": fields["expected_level" if is_level else "expected"][row],
            "score": fields["score"][row],
        }

    codes = table[ERROR_CODE].to_pylist() if ERROR_CODE in table.column_names else [None] * table.num_rows
    return [
        None if code else [record(rank, row) for rank in ranks.values() if rank["column"][row] is not None]
        for row, code in enumerate(codes)
    ]


def row_errors(table: pa.Table) -> list[dict[str, Any]]:
    """Rows count from 1, as in every message."""
    rows = pc.indices_nonzero(table[ERROR_CODE].is_valid())
    codes, details = (table[name].take(rows).to_pylist() for name in (ERROR_CODE, ERROR_DETAIL))
    return [
        {"row": row + 1, "code": code, "detail": detail}
        for row, code, detail in zip(rows.to_pylist(), codes, details, strict=True)
    ]
