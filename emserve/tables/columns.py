"""What is known about a column once all its rows have been seen."""

from collections.abc import Sequence
from typing import Literal

from pydantic import BaseModel, Field

from emserve.errors import InvalidRequest

ColumnType = Literal["number", "integer", "boolean", "text", "datetime"]


class InvalidCell(BaseModel):
    """The first cell that does not belong in a column of numbers or dates. It is stored as null."""

    row: int = Field(description="From 1, over the data rows.")
    value: str
    is_only_word: bool = Field(True, description="Whether all the column's stray cells hold this value.")
    rows: list[int] = Field([], description="Those of the column's first 1,000 stray cells.")
    count: int | None = Field(None, description="Of the column's stray cells; null in older data sets.")


class Column(BaseModel):
    name: str
    type: ColumnType
    n_missing: int = 0
    n_distinct: int | None = Field(None, description="Null above the limit on levels.")
    levels: list[str] | None = Field(None, description="The distinct values, sorted; null if too many.")
    minimum: float | None = None
    maximum: float | None = None
    mean: float | None = None
    std: float | None = Field(None, description="With divisor n.")
    stray: InvalidCell | None = None
    is_row_number: bool = False
    missing_codes: list[str] = []
    read_as_missing: dict[str, int] = Field(
        {}, description="The words and codes read as missing, with counts."
    )
    unit: str | None = Field(None, description="The sign that its numbers were written with, such as % or $.")
    other_names: list[str] = Field([], description="Its cells in the header's further rows, or its label.")


def quoted(text: str, width: int = 60) -> str:
    """Users' text as it appears in a message."""
    return repr(text if len(text) <= width else text[:width] + "…")


def element_names(name: str, length: int) -> list[str]:
    """The columns that a column of lists becomes."""
    return [f"{name}[{place}]" for place in range(length)]


def describe_invalid_cell(name: str, stray: InvalidCell, kind: ColumnType) -> str:
    expected = "a date" if kind == "datetime" else "a finite number"
    detail = (
        f"Column {quoted(name)} has {quoted(stray.value)} in row {stray.row}, which is not {expected}. "
        f"Correct the cell, or upload the file with missing={stray.value[:60]} if it means missing, "
        f"or with text={name[:60]} if the column holds categories or names (inline, send them all as strings)."
    )
    if stray.row <= 3:
        detail += " If the row is part of the heading, remove it or set header_row."
    return detail


def refuse_repeated_names(names: Sequence[str]) -> None:
    first_place: dict[str, int] = {}
    for place, name in enumerate(names, 1):
        if name and first_place.setdefault(name, place) != place:
            raise InvalidRequest(
                "repeated_column",
                f"Columns {first_place[name]} and {place} are both named {quoted(name)}. Rename one of them.",
            )
