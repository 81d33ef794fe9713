"""What is known about a column once all its rows have been seen."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal

from pydantic import BaseModel, Field

from emserve.errors import InvalidRequest

ColumnType = Literal["number", "integer", "boolean", "text", "datetime"]
Kind = Literal["measurement", "count", "nominal", "ordinal", "time", "identifier"]
# Digits of the calendar, or the unit of a Unix time.
TimeFormat = Literal["%Y", "%Y%m", "%Y%m%d", "%Y%m%d%H", "%Y%m%d%H%M", "%Y%m%d%H%M%S", "s", "ms", "us", "ns"]


class InvalidCell(BaseModel):
    """The first cell that does not belong in a column of numbers or dates. It is stored as null."""

    row: int = Field(description="From 1, over the data rows.")
    value: str
    is_only_word: bool = Field(True, description="Whether all the column's stray cells hold this value.")
    rows: list[int] = Field([], description="Those of the column's first 1,000 stray cells.")
    count: int | None = Field(None, description="Of the column's stray cells; null in older data sets.")


class Declared(BaseModel, frozen=True):
    """What a column's file says of it."""

    is_categorical: bool = Field(False, description="Its values are categories, even if they are numbers.")
    is_ordered: bool = False
    order: list[str] | None = Field(None, description="All its categories, from the lowest to the highest.")
    value_labels: dict[str, str] = Field({}, description="Code → label.")
    holds_labels: bool = Field(False, description="Its cells are the labels, and not the codes.")
    is_weight: bool = Field(False, description="It is the file's weight variable.")
    unit: str | None = Field(None, description="That of its format: `s` for a duration.")
    time_zone: str | None = Field(None, description="That of its timestamps.")
    stored_scale: float | None = Field(
        None,
        description="Where its format changes a number: the file stores the value (a date's days since 1970) "
        "times this, plus `stored_offset`.",
    )
    stored_offset: float = 0.0

    @property
    def codes(self) -> dict[str, str]:
        return codes_by_label(self.value_labels)

    @property
    def has_order_or_labels(self) -> bool:
        return self.is_categorical and bool(self.is_ordered or self.value_labels)


UNDECLARED = Declared()


def codes_by_label(value_labels: Mapping[str, str]) -> dict[str, str]:
    """Without the labels that several codes share."""
    counts = Counter(value_labels.values())
    return {label: code for code, label in value_labels.items() if counts[label] == 1}


class Column(BaseModel):
    name: str
    type: ColumnType
    kind: Kind | None = Field(
        None,
        description="What it means to a model. Null for an older data set whose files cannot be read.",
    )
    n_missing: int = 0
    n_distinct: int | None = Field(None, description="Null above the limit on levels.")
    levels: list[str] | None = Field(
        None, description="The distinct values, in their order; null if too many."
    )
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
    unit: str | None = Field(None, description="That its numbers were written with, such as %, $ or mm.")
    other_names: list[str] = Field([], description="Its cells in the header's further rows, or its label.")
    other_spellings: dict[str, str] = Field({}, description="Cells → the level that they count as.")
    time_format: TimeFormat | None = Field(None, description="How its numbers write times, if they do.")
    time_zones: list[str] = Field(
        [], description="The zones that its times' offsets allow, if they have any."
    )
    # A plain default would be copied for each column.
    declared: Declared = Field(default_factory=lambda: UNDECLARED)

    @property
    def holds_categories(self) -> bool:
        """Whether its values are only names. Ratings and flags that are plain numbers are numbers too."""
        is_numeric = self.type in ("number", "integer", "datetime")
        return self.kind in ("nominal", "ordinal") and (self.declared.is_categorical or not is_numeric)


def quoted(text: str, width: int = 60) -> str:
    """Users' text as it appears in a message."""
    return repr(text if len(text) <= width else text[:width] + "…")


def listed(names: Iterable[str], most: int = 8) -> str:
    """Users' names as a message lists them."""
    return first_few(list(map(quoted, names)), most)


def first_few(entries: list[str], most: int = 8) -> str:
    """Of entries whose names are quoted already."""
    more = f" and {len(entries) - most:,} more" if len(entries) > most else ""
    return ", ".join(entries[:most]) + more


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
