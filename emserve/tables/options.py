"""What an upload may say about its file, where the file leaves it open."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator

DELIMITER_NAMES = {"comma": ",", "semicolon": ";", "tab": "\t", "\\t": "\t", "pipe": "|", "space": " "}


class ReadOptions(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    name: str | None = Field(None, max_length=255, description="The file's name.")
    sheet: str | None = Field(None, description="A workbook's sheet: its name, or its number from 1.")
    delimiter: str | None = Field(
        None,
        description="One character, or `comma`, `semicolon`, `tab`, `pipe` or `space` (any run of them).",
    )
    decimal: Literal[".", ","] | None = Field(None, description="The decimal mark.")
    header_row: int | None = Field(
        None, ge=0, le=1000, description="The row that holds the column names, from 1; 0 if there is none."
    )
    day_first: bool | None = Field(None, description="True if 03/04/2025 is 3 April, false if March 4.")
    missing: list[str] = Field(
        [], max_length=10_000, description="Codes for a missing value: `-99`, or `column:code`."
    )
    default_missing: bool = Field(True, description="Whether `NA`, `null` and the like mean missing.")
    text: list[str] = Field([], max_length=10_000, description="Columns to read as text, whatever they hold.")

    @field_validator("delimiter")
    @classmethod
    def _one_character(cls, given: str | None) -> str | None:
        if given is None:
            return None
        mark = DELIMITER_NAMES.get(given.lower(), given)
        if len(mark) != 1 or not mark.isascii() or mark.isalnum() or mark in '"\r\n\0':
            raise ValueError("give one punctuation mark, or comma, semicolon, tab, pipe or space")
        return mark
