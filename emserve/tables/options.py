"""What an upload may say about its file, where the file leaves it open."""

import io
from contextlib import suppress
from typing import Annotated, Literal

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    ValidatorFunctionWrapHandler,
    field_validator,
)

DELIMITER_NAMES = {"comma": ",", "semicolon": ";", "tab": "\t", "\\t": "\t", "pipe": "|", "space": " "}
MAX_HEADER_ROW = 1000

_RANGE = r"^[1-9][0-9]{0,2}-[1-9][0-9]{0,2}$"


class ReadOptions(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    name: str | None = Field(None, max_length=255, description="The file's name.")
    sheet: str | None = Field(None, description="A workbook's sheet: its name, or its number from 1.")
    encoding: str | None = Field(
        None, description="Such as `windows-1250`. UTF-8, UTF-16 and Windows-1252 need not be named."
    )
    delimiter: str | None = Field(
        None,
        description="One character, or `comma`, `semicolon`, `tab`, `pipe` or `space` (any run of them).",
    )
    decimal: Literal[".", ","] | None = Field(None, description="The decimal mark.")
    header_row: (
        Annotated[int, Field(ge=0, le=MAX_HEADER_ROW)] | Annotated[str, Field(pattern=_RANGE)] | None
    ) = Field(
        None,
        description="The row that holds the column names, from 1; 0 if there is none. In a range such as "
        "`1-3`, the first row names the columns, and the others are not data.",
    )
    day_first: bool | None = Field(None, description="True if 03/04/2025 is 3 April, false if March 4.")
    missing: list[str] = Field(
        [], max_length=10_000, description="Codes for a missing value: `-99`, or `column:code`."
    )
    default_missing: bool = Field(True, description="Whether `NA`, `null` and the like mean missing.")
    text: list[str] = Field([], max_length=10_000, description="Columns to read as text, whatever they hold.")
    value_labels: bool = Field(True, description="Whether SPSS and Stata columns are read as their labels.")

    @property
    def header_rows(self) -> range | None:
        """From 0."""
        if self.header_row is None:
            return None
        first, _, last = str(self.header_row).partition("-")
        return range(max(int(first) - 1, 0), int(last or first))

    @field_validator("header_row", mode="wrap")
    @classmethod
    def _row_or_range(cls, given: object, validate: ValidatorFunctionWrapHandler) -> int | str | None:
        """One message, where the union would give one for each of its members."""
        with suppress(ValidationError):
            rows: int | str | None = validate(given)
            if not isinstance(rows, str) or int(rows.split("-")[0]) <= int(rows.split("-")[1]):
                return rows
        raise ValueError(f"give a row from 0 to {MAX_HEADER_ROW}, or a range of rows such as 1-3")

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, given: str | None) -> str | None:
        try:
            io.TextIOWrapper(io.BytesIO(), given or "utf-8")
        except LookupError:
            raise ValueError("give the name of a text encoding, such as windows-1250 or shift-jis") from None
        return given

    @field_validator("delimiter")
    @classmethod
    def _one_character(cls, given: str | None) -> str | None:
        if given is None:
            return None
        mark = DELIMITER_NAMES.get(given.lower(), given)
        if len(mark) != 1 or not mark.isascii() or mark.isalnum() or mark in '"\r\n\0':
            raise ValueError("give one punctuation mark, or comma, semicolon, tab, pipe or space")
        return mark
