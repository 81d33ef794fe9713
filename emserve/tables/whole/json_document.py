"""A JSON document's table, as JSON Lines."""

import json
import re
from itertools import accumulate
from pathlib import Path
from typing import Any, TextIO

from emserve.errors import InvalidRequest, TooLarge
from emserve.tables.whole import Report, Request

_ALL_BUT_BRACKETS = re.compile(r'"[^"\\]*+(?:\\.[^"\\]*+)*+"?|[^"\[\]{}]+')


def depths(text: str) -> "accumulate[int]":
    """The depth of nesting at the start and after each bracket, found without building the values."""
    return accumulate((1 if mark in "[{" else -1 for mark in _ALL_BUT_BRACKETS.sub("", text)), initial=0)


def parse(text: str, where: str, max_depth: int) -> Any:
    if (depth := max(depths(text))) > max_depth:
        raise TooLarge(
            "max_json_depth",
            f"The JSON's depth is {depth:,}, above the limit of {max_depth:,}. "
            "Send rows of plain values, or raise EMSERVE_MAX_JSON_DEPTH.",
        )
    try:
        return json.loads(text)
    except ValueError as error:
        raise invalid_json(where, error) from None


def invalid_json(where: str, error: ValueError) -> InvalidRequest:
    detail = f"{where} is not valid JSON: {error}. Correct it, or send the whole file."
    return InvalidRequest("unreadable_file", detail)


def read_json(request: Request, output: TextIO) -> Report:
    document = parse(Path(request.path).read_text("utf-8-sig"), "The file", request.max_json_depth)
    names, rows = _table_of(document)
    for row in rows:
        print(json.dumps(row if isinstance(rows[0], dict | list | tuple) else [row]), file=output)
    return Report(list(map(str, names)))


def _table_of(document: Any) -> tuple[list[Any], list[Any]]:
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
        raise InvalidRequest(
            "unreadable_file",
            'The JSON does not hold a list of rows. Send records such as [{"a": 1}, {"a": 2}] '
            '(in pandas, orient="records").',
        )
    return names, rows
