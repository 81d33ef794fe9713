"""Inline data for the example requests."""

import csv
from importlib.resources import files
from typing import Any


def example_data(name: str, columns: list[str], every: int = 1) -> dict[str, Any]:
    """Some columns of a shipped table, as the `data` of a request."""
    records = list(csv.DictReader(files("emserve").joinpath("data", name).read_text().splitlines()))
    return {
        "columns": columns,
        "rows": [[_cell(record[column]) for column in columns] for record in records[::every]],
    }


def _cell(text: str) -> float | str | None:
    if text in ("", "NA"):
        return None
    return float(text) if text[0].isdigit() else text
