"""Which of a grid's first rows name its columns, and where its data starts. The rules, in order:

1. Remarks (`# …`, `% …`, `// …`) and export details (`Rows,272`) are not part of the table.
2. The data starts at the first row that has numbers and dates in the columns that hold them further down.
3. The fullest row of words above it names the columns. What is above that is a title.
4. Rows under the names that are unlike their columns (questions, choices) belong to the header, and so
   does all down to a row of annotations (`[kg]`, `m/s`, `{"id": 1}`).
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import dropwhile, zip_longest

from emserve.errors import InvalidRequest, Notice
from emserve.tables.columns import quoted
from emserve.tables.dates import DATE_LIKE, TIME_OF_DAY
from emserve.tables.inference import MARKS, MISSING_WORDS, PADDING
from emserve.tables.numbers import AMOUNT, INFINITY, MAY_BE_AMOUNT, NUMBER
from emserve.tables.source import no_rows

Row = list[str]

HEAD_ROWS = 100  # rows looked at to find the header
MAX_TITLE_ROWS = 30
MAX_HEADING_ROWS = 3  # under the names
REMARK_SIGNS = ("#", "%", "//")

_AMOUNT = rf"(?!\(\d\))(?=.*(?:{MAY_BE_AMOUNT})){AMOUNT}"  # (1), (2), … number a table's columns
_KINDS = {
    "number": [*NUMBER.values(), _AMOUNT, INFINITY, "(?i)^(?:true|false)$"],
    "time": [rf"(?i)(?=\W*\d|(?:\w+\W+){{1,2}}\d){DATE_LIKE[4:]}[\w:.,+/()\s-]*$", TIME_OF_DAY],
}
_SERIAL_NUMBER = re.compile(r"\d{6,}(?:\.0)?|\d[.,]\d+E\+\d\d")  # also as a spreadsheet shortens it
_ANNOTATION = re.compile(
    r"[\[({].*[\])}]|[%$€£]|°\w?|[kcmµn]?(?:m|g|s|[lL]|Hz|Pa|W|V)(?:/\w+|[²³])?|min|h|USD|EUR"
)
_NO_NAME = re.compile(r"#.|% |//|sep=|```|.*:$")


@lru_cache(maxsize=4096)
def _kind(cell: str) -> str:
    """A key of _KINDS, "word", or "" for a missing value."""
    if not cell or cell in MISSING_WORDS or re.match(MARKS, cell):
        return ""
    return next(
        (kind for kind, forms in _KINDS.items() if any(re.match(form, cell) for form in forms)), "word"
    )


def is_value(cell: str) -> bool:
    """A number, a date, a time or a boolean: something that does not look like a column's name."""
    return len(cell) < 50 and _kind(cell) in _KINDS


def is_word(cell: str) -> bool:
    return len(cell) >= 50 or _kind(cell) == "word"


def is_remark(line: str) -> bool:
    """Not a cell such as #1 or #ff0000."""
    is_marked = line.startswith(REMARK_SIGNS) and not re.match(r"#[0-9A-Fa-f]+(?:[,;|\t]|\s*$)", line)
    return is_marked or not line.strip()


def strip_row(row: Iterable[str | None]) -> Row:
    """Without padding, and without empty cells at its end."""
    cells = [(cell or "").strip(PADDING) for cell in row]
    while cells and not cells[-1]:
        cells.pop()
    return cells


@dataclass
class Header:
    names: Row  # empty if there are none
    row: int  # the row of the names
    n_rows: int  # all the rows above the data
    warnings: list[Notice] = field(default_factory=list)
    other_names: dict[str, list[str]] = field(default_factory=dict)


def find_header(first_rows: list[Row], given: range | None) -> Header:
    """`given` has the header's rows, from 0, if the upload names them."""
    rows = list(map(strip_row, first_rows))
    if not any(rows):
        raise no_rows()
    if given is None:
        return _detect(Head(rows, max(map(len, first_rows[len(rows) // 2 :]))))
    if given and (given.stop > len(rows) or not rows[given.start]):
        raise InvalidRequest(
            "bad_header_row",
            f"Row {given.stop if given.stop > len(rows) else given.start + 1} is empty or past the end. Set "
            "header_row to the row of column names, counting from 1, or to 0 if there is none.",
            field="header_row",
        )
    return _header_of(rows, given) if given else Header([], 0, 0)


def _header_of(rows: list[Row], block: range) -> Header:
    """A grid question is named once, above the first of its choices: the others become `question - choice`."""
    header = Header([], block.start, block.stop)
    question, seen = "", set()
    for place, (name, *below) in enumerate(zip_longest(*rows[block.start : block.stop], fillvalue="")):
        question, others = name or question, list(filter(None, below))
        if others and (not name or name in seen):
            name = " - ".join(filter(None, (question, others[0])))
            name = f"{name} ({place + 1})" if name in seen else name
            others.append(f"x{place}")  # as a header of one row would name it
        seen.add(name)
        header.names.append(name)
        header.other_names[name] = others
    return header


def _detect(head: "Head") -> Header:
    rows = head.rows
    first, top = head.find_names()
    header = Header([], top, top) if first is None else _header_of(rows, head.header_rows(first, top))
    row = header.row + 1

    def warn(code: str, detail: str) -> None:
        header.warnings.append(Notice(code, detail))

    if title := next(filter(None, rows[: header.row]), None):
        warn(
            "title_skipped",
            f"The table starts in row {row} of the file. What is above it, from "
            f"{quoted(' '.join(title).strip())}, is left out. If that is wrong, set header_row.",
        )
    if first is None:
        warn(
            "no_header",
            "The first row reads as values, so the columns are named x0, x1 and so on. "
            f"If it holds their names, upload with header_row={row}.",
        )
    elif header.n_rows > row:
        warn(
            "units_skipped" if all(map(_is_annotation, rows[row : header.n_rows])) else "header_rows_skipped",
            f"Rows {row} to {header.n_rows} of the file are read as its header, and the first names the "
            f"columns. If the others are data, upload with header_row={row}.",
        )
    elif repeated := head.repeated_below(first):
        warn(
            "header_like_data",
            f"Row {row} is read as the columns' names, but {quoted(repeated[0])} is like the values in its column. "
            "If the file has no header, upload with header_row=0.",
        )
    return header


def _n_filled(row: Row) -> int:
    return sum(map(bool, row))


def _is_annotation(row: Row) -> bool:
    words = list(filter(is_word, row))
    return bool(words) and all(map(_ANNOTATION.fullmatch, words)) and not any(map(is_value, row))


def _without_digits(cell: str) -> str:
    return re.sub(r"\d+", "0", cell)


class Head:
    """The first rows. Their lower half is surely data, and shows which columns hold values."""

    def __init__(self, rows: list[Row], width: int) -> None:
        self.rows, self.width = rows, width  # with the empty cells at the data's right
        numbers = [number for number, row in enumerate(rows) if row]
        self.start = next((number for number in numbers if not is_remark(",".join(rows[number]))), numbers[0])
        filled = [row for row in rows[self.start :] if row]
        lower = filled[len(filled) // 2 :]
        lower = list(dropwhile(_is_annotation, lower)) or lower
        self.columns = [list(filter(None, cells)) for cells in zip_longest(*lower, fillvalue="")]
        self.n_used = sum(map(bool, self.columns))
        self.valued: dict[int, set[str]] = {}  # the kinds of values, by column
        for place, cells in enumerate(self.columns):
            if len(values := list(filter(is_value, cells[-20:]))) > sum(map(is_word, cells[-20:])):
                self.valued[place] = set(map(_kind, values))

    def _counts(self, row: Row) -> tuple[int, int]:
        """In the columns of values, the row's cells that are of their column's kind, and its words."""
        cells = [(row[place], kinds) for place, kinds in self.valued.items() if place < len(row)]
        n_words = sum(is_word(cell) for cell, _ in cells)
        # Beside words, a date among numbers describes the file. Alone, it is data: 2020 may precede 2020 Q1.
        return sum(is_value(cell) and (not n_words or _kind(cell) in kinds) for cell, kinds in cells), n_words

    def _is_data(self, row: Row) -> bool:
        n_values, n_words = self._counts(row)
        return n_values > n_words and (n_values > 1 or 2 * len(row) > len(self.columns) or is_value(row[0]))

    def could_hold(self, row: Row) -> bool:
        """Whether the row has a value where values belong or, in a table of words, most of its cells."""
        return self._counts(row)[0] > 0 if self.valued else self._is_wide(row)

    def _is_wide(self, row: Row) -> bool:
        return 2 * _n_filled(row) > self.n_used

    def _is_annotated(self, row: Row) -> bool:
        """Whether the row has annotations, and they are not what its columns hold further down."""
        if not self.valued:  # among words, "m" or "g" is as likely an answer
            return bool(row) and all(cell[:1] == "{" for cell in row) and not _is_annotation(self.rows[-1])
        return _is_annotation(row) and self._counts(row)[1] > 0

    def repeated_below(self, number: int) -> Row:
        """The row's words that their own columns hold again, if only with other digits."""
        below = self.rows[number + 1 :]
        return [
            cell
            for place, cell in enumerate(self.rows[number])
            if is_word(cell)
            and _without_digits(cell) in (_without_digits(row[place]) for row in below if place < len(row))
        ]

    def header_rows(self, first: int, top: int) -> range:
        """From the names in row `first`. The first row of values is `top`."""
        last_row = len(self.rows) - 1
        near = range(first + 1, min(first + 1 + MAX_HEADING_ROWS, last_row, top if self.valued else last_row))
        stop = 1 + max((number for number in near if self._is_annotated(self.rows[number])), default=first)
        while stop < last_row and self._is_heading(stop, n_signs=2 if stop == first + 1 else 1):
            stop += 1
        return range(first, stop)

    def _is_heading(self, number: int, n_signs: int = 2) -> bool:
        """Signs are words in columns of values. Right under the names, one may be a mistyped cell."""
        row, above = self.rows[number], self.rows[number - 1]
        n_values, n_words = self._counts(row)
        if not self._lacks_identifier(row):
            words = {row[place] for place in self.valued if place < len(row) and is_word(row[place])}
            return not n_values and len(words) >= n_signs
        # A survey's choices: they name the columns that have no name, or are unlike the answers.
        repeated = self.repeated_below(number)
        triples = list(zip_longest(row, above, self.columns, fillvalue=""))
        is_new = any(
            is_word(cell) and cell not in repeated and (len(cells) == 1 or len(set(cells)) < len(cells))
            for cell, _, cells in triples
        )
        return any(cell and not name for cell, name, _ in triples) or (
            not n_values and (is_new or n_words > 0)
        )

    def _lacks_identifier(self, row: Row) -> bool:
        """Whether the first column numbers the rows, as in a survey's export, and this row has no number."""
        first = self.columns[0]
        counts_rows = 1 < len(first) == len(set(first)) and all(map(str.isdigit, first))
        return row[:1] == [""] and bool(first) and (counts_rows or all(map(_SERIAL_NUMBER.fullmatch, first)))

    def find_names(self) -> tuple[int | None, int]:
        """The row of names if there is one, and the first row of values."""
        rows, start = self.rows, self._start()
        if not self.valued:
            return self._names_above_text(start)
        top = next((number for number in range(start, len(rows)) if self._is_data(rows[number])), len(rows))
        if (names := self._fullest(start, top)) is not None:
            return names, top
        if top < len(rows) and _is_numbered_header(rows[top], rows[top + 1 :]):
            return top, top
        while top > start and not any(map(is_word, rows[top - 1])):  # rows that are all missing
            top -= 1
        return None, next(number for number in range(top, len(rows)) if rows[number])

    def _start(self) -> int:
        """The first row that may be the table's."""
        rows, start = self.rows, self.start
        # The last remark holds the names if it fits the columns, or else their units, under the names.
        while start and len(rows[start - 1]) == len(self.columns) and not self._counts(rows[self.start])[1]:
            start -= 1
            if not any(len(cell) > 2 and _ANNOTATION.fullmatch(cell) for cell in rows[start]):
                break
        # Export details can look like values. They end at names that follow a gap, or are wider than they are.
        for number in range(self.start + 1, min(len(rows) - 1, self.start + MAX_TITLE_ROWS)):
            above, row = rows[start:number], rows[number]
            if above[-1] and all(map(is_value, above[-1])):
                break
            n_values, n_words = self._counts(row)
            is_full = len(set(row) - {""}) >= self.n_used - (self.n_used > 2)
            if n_values or not n_words or not is_full or _is_annotation(row):
                continue
            like_data = list(filter(self._is_data, above))
            n_alike = sum(len(other) == len(row) for other in like_data)
            is_after_gap = not above[-1] and n_alike < (1 if len(self.valued) > 1 else 3)
            if is_after_gap or (like_data and max(map(len, above)) < len(row)):
                start = number
        return start

    def _fullest(self, start: int, top: int) -> int | None:
        """The best row of names above the values."""
        rows = self.rows
        worded = [number for number in range(start, top) if self._counts(rows[number])[1]]
        is_named = {n: not (_is_annotation(rows[n]) or _NO_NAME.match(rows[n][0])) for n in worded}
        n_wide = sum(self._is_wide(rows[number]) and not _NO_NAME.match(rows[number][0]) for number in worded)

        def merit(number: int) -> tuple[int, ...]:
            row, has_words = rows[number], self._counts(rows[number])[1] > 1
            # Of equally full rows the first holds the names, but a title may be as wide as a narrow table.
            may_follow_title = has_words and self.n_used < 4 and n_wide < 3 and number >= self.start
            order = number if may_follow_title else -number
            has_values = any(map(is_value, row))
            is_logger = has_values and len(row) > len(self.columns)  # which describes itself first
            is_names = self._is_wide(row) and is_named[number] and not is_logger
            return is_names, has_words and len(row) <= self.width, len(set(row) - {""}), not has_values, order

        # Questions above their choices: neither row need be full, and only the first names the identifier.
        if is_named.get(top - 2) and self._lacks_identifier(rows[top - 1]) and self._is_heading(top - 1):
            row = rows[top - 2]
            if row[0] and _n_filled(row) > 1 and not any(map(is_value, row)):
                return top - 2
        if (best := max(worded, key=merit, default=None)) is None:
            return None
        row = rows[best]
        # An index has no name, and R gives it no cell either.
        is_short_by_index = _n_filled(row) == self.n_used - 1 and " " not in row[0]
        return best if self._is_wide(row) or is_short_by_index else None

    def _names_above_text(self, start: int) -> tuple[int | None, int]:
        rows = self.rows
        candidates = range(start, min(len(rows), start + MAX_TITLE_ROWS))
        first = next((n for n in candidates if self._is_wide(rows[n]) or rows[n][:1] == [""]), start)
        pairs = zip(rows[first], self.columns, strict=False)
        is_data = sum(map(bool, rows[first:])) > 5 and all(cell in cells for cell, cells in pairs)
        return None if is_data else first, first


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
