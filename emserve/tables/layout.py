"""Where the header is in a grid of text, if there is one: maybe under a title, or above a row of units."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import lru_cache

from emserve.errors import InvalidRequest, Notice
from emserve.tables.columns import quoted
from emserve.tables.dates import DATE_LIKE
from emserve.tables.numbers import INFINITY, NUMBER
from emserve.tables.source import no_rows
from emserve.tables.survey import MISSING_WORDS, PADDING

Row = list[str]

HEAD_ROWS = 100  # rows looked at to find the layout
MAX_TITLE_ROWS = 30

_NUMBER = re.compile("|".join(NUMBER.values()))
_OTHER_VALUES = [
    re.compile(pattern)
    for pattern in (INFINITY, "(?i)^(?:true|false)$", rf"(?i)(?=\W*\d|\w+\W+\d){DATE_LIKE[4:]}[\w:.,+/ -]*$")
]
_UNIT = re.compile(r"[\[(].*[\])]|[%$€£]|°\w?|[kcmµn]?(?:m|g|s|[lL]|Hz|Pa|W|V)(?:/\w+|[²³])?|min|h|USD|EUR")
_REMARK = re.compile(r"#.|sep=|```|.*:$")


def is_value(cell: str) -> bool:
    """A number, a date or a boolean: something that does not look like a column's name."""
    return len(cell) < 50 and _is_short_value(cell)


@lru_cache(maxsize=4096)
def _is_short_value(cell: str) -> bool:
    return bool(_NUMBER.match(cell)) or any(pattern.match(cell) for pattern in _OTHER_VALUES)


def _is_word(cell: str) -> bool:
    return bool(cell) and not is_value(cell) and cell not in MISSING_WORDS


def tidy(row: Iterable[str | None]) -> Row:
    """Without padding, and without empty cells at its end."""
    cells = [(cell or "").strip(PADDING) for cell in row]
    while cells and not cells[-1]:
        cells.pop()
    return cells


@dataclass
class Layout:
    header: Row | None
    n_above: int  # rows above the data, the header among them
    warnings: list[Notice] = field(default_factory=list)

    def names(self, width: int) -> list[str]:
        """Without a header, columns get their names once the empty ones are gone."""
        header = self.header or []
        return header + [""] * (width - len(header))


def find_layout(rows: list[Row], header_row: int | None) -> Layout:
    """`rows` are the first rows, tidied."""
    if not any(rows):
        raise no_rows()
    if header_row == 0:
        return Layout(None, 0)
    if header_row is not None:
        if header_row > len(rows) or not rows[header_row - 1]:
            raise InvalidRequest(
                "bad_header_row",
                f"Row {header_row} is empty or past the end. Set header_row to the row of column names, "
                "counting from 1, or to 0 if there is none.",
                field="header_row",
            )
        return Layout(rows[header_row - 1], header_row)

    head = _Head(rows)
    top, header = head.find_header()
    layout = Layout(None, top) if header is None else Layout(rows[header], header + 1)
    first = top if header is None else header
    if above := [row for row in rows[:first] if row]:
        detail = (
            f"The table starts in row {first + 1} of the file. What is above it, from "
            f"{quoted(' '.join(above[0]).strip())}, is left out. If that is wrong, set header_row."
        )
        layout.warnings.append(Notice("title_skipped", detail))
    if header is None:
        detail = (
            "The first row reads as values, so the columns are named x0, x1 and so on. "
            f"If it holds their names, upload with header_row={top + 1}."
        )
        layout.warnings.append(Notice("no_header", detail))
    elif header + 1 < top < len(rows) and head.is_units(rows[header + 1]):
        detail = (
            f"Row {header + 2} of the file is left out as a row of units. "
            f"If it is data, upload with header_row={header + 1}."
        )
        layout.warnings.append(Notice("units_skipped", detail))
        layout.n_above += 1
    return layout


def _n_filled(row: Row) -> int:
    return sum(map(bool, row))


class _Head:
    """The first rows. Their lower half is surely data, and shows which columns hold values."""

    def __init__(self, rows: list[Row]) -> None:
        self.rows = rows
        filled = [row for row in rows if row]
        body = filled[len(filled) // 2 :]
        self.columns = [
            [row[place] for row in body if place < len(row) and row[place]]
            for place in range(max(map(len, body)))
        ]
        self.n_used = sum(map(bool, self.columns))
        self.valued = [
            place
            for place, cells in enumerate(self.columns)
            if sum(map(is_value, cells[-20:])) > sum(map(_is_word, cells[-20:]))
        ]

    def _counts(self, row: Row) -> tuple[int, int]:
        """The values and the words that the row has in the columns of values."""
        cells = [row[place] for place in self.valued if place < len(row)]
        return sum(map(is_value, cells)), sum(map(_is_word, cells))

    def _is_data(self, row: Row) -> bool:
        n_values, n_words = self._counts(row)
        return n_values > n_words and (n_values > 1 or 2 * len(row) > len(self.columns) or is_value(row[0]))

    def _is_names(self, row: Row) -> bool:
        n_values, n_words = self._counts(row)
        return n_words > 0 == n_values and len(set(row) - {""}) >= self.n_used - (self.n_used > 2)

    def is_units(self, row: Row) -> bool:
        has_only_units = all(map(_UNIT.fullmatch, filter(_is_word, row))) and not any(map(is_value, row))
        return has_only_units and self._counts(row)[1] > 0

    def find_header(self) -> tuple[int, int | None]:
        """The first row of values, and the header's row if there is one."""
        rows, start = self.rows, self._start()
        if not self.valued:
            return self._header_of_text(start)
        top = next((number for number in range(start, len(rows)) if self._is_data(rows[number])), len(rows))
        header = self._fullest(start, top)
        if header is not None:
            return top, header
        if top < len(rows) and _is_numbered_header(rows[top], rows[top + 1 :]):
            return top, top
        while top > start and not any(map(_is_word, rows[top - 1])):  # rows that are all missing
            top -= 1
        top = next(number for number in range(top, len(rows)) if rows[number])
        return top, None

    def _start(self) -> int:
        """Titles and export details ("Rows,272") can look like values.

        They end at a row of names that follows a gap, or that is wider than they are.
        """
        rows = self.rows
        start = next(number for number, row in enumerate(rows) if row)
        for number in range(start + 1, min(len(rows) - 1, MAX_TITLE_ROWS)):
            above = rows[start:number]
            if above[-1] and (all(map(is_value, above[-1])) or self._counts(above[-1])[0] > 1):
                break
            if not self._is_names(rows[number]):
                continue
            n_like_data = sum(map(self._is_data, above))
            is_after_gap = not above[-1] and (len(self.valued) > 1 or n_like_data < 3)
            if is_after_gap or (n_like_data and max(map(len, above)) < len(rows[number])):
                start = number
        return start

    def _fullest(self, start: int, top: int) -> int | None:
        """The best header among the rows above the values."""
        # Of equals, the last has group names or a title above it. With one column of values, though,
        # it may as well be a first row with a stray word, which must be reported.
        order = 1 if len(self.valued) > 1 else -1

        def merit(number: int) -> tuple[bool, int, int]:
            row = self.rows[number]
            is_name = not self.is_units(row) and not _REMARK.match(row[0])
            is_wide = 2 * _n_filled(row) > self.n_used
            n_words = self._counts(row)[1]
            return is_name and is_wide, len(set(row) - {""}), order * number if n_words > 1 else -number

        worded = [number for number in range(start, top) if self._counts(self.rows[number])[1]]
        best = max(worded, key=merit, default=None)
        if best is None:
            return None
        row = self.rows[best]
        # An index has no name, and R gives it no cell either.
        is_short_by_index = _n_filled(row) == self.n_used - 1 and (not row[0] or " " not in row[0])
        return best if 2 * _n_filled(row) > self.n_used or is_short_by_index else None

    def _header_of_text(self, start: int) -> tuple[int, int | None]:
        rows = self.rows
        candidates = range(start, min(len(rows), start + MAX_TITLE_ROWS))
        first = next(
            (n for n in candidates if 2 * _n_filled(rows[n]) > self.n_used or rows[n][:1] == [""]), start
        )
        pairs = zip(rows[first], self.columns, strict=False)
        is_data = sum(map(bool, rows[first:])) > 5 and all(cell in cells for cell, cells in pairs)
        return first, None if is_data else first


def _is_numbered_header(row: Row, below: list[Row]) -> bool:
    """Names that are numbers: the 0, 1, 2 that pandas gives an array's columns, or years in order."""
    cells = [cell for cell in row if is_value(cell)]
    if not below or not all(re.fullmatch(r"[0-9]{1,4}", cell) for cell in cells):
        return False
    numbers = list(map(int, cells))
    if numbers == list(range(_n_filled(row))):
        is_indexed = not row[0] and below[0][:1] == ["0"]
        has_decimals = all("." in cell for other in below[:5] for cell in other if cell)
        return is_indexed or has_decimals or len(numbers) > 4
    is_years = (
        len(numbers) > 1 and numbers == sorted(set(numbers)) and 1900 <= numbers[0] <= numbers[-1] <= 2100
    )
    return is_years and not any(re.fullmatch(r"(?:19|20)\d\d", other[-1]) for other in below[:3] if other)
