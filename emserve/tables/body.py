"""A table's body is the block of rows whose cells agree in type, column by column.

What disagrees above it is the header, and below it notes. A row with one stray cell is still data.
"""

import re
from collections.abc import Iterable
from functools import lru_cache
from itertools import zip_longest

from emserve.tables.dates import DATE_LIKE, TIME_OF_DAY
from emserve.tables.durations import DURATION
from emserve.tables.inference import MARKS, MISSING_WORDS, PADDING
from emserve.tables.numbers import AMOUNT, FLAG, INFINITY, MAY_BE_AMOUNT, NUMBER, UNIT

Row = list[str]

SAMPLE_ROWS = 20  # these show the columns' types
LONGEST_VALUE = 50  # characters

_AMOUNT = rf"(?!\(\d\))(?=.*(?:{MAY_BE_AMOUNT})){AMOUNT}"  # (1), (2), … number a table's columns
_TYPES = {
    "": [MARKS],
    "number": [*NUMBER.values(), _AMOUNT, INFINITY, "(?i)(?:true|false)$", r"#[A-Z/0]+[!?]$"],  # or #DIV/0!
    "time": [rf"(?i)(?=\W*\d|(?:\w+\W+){{1,2}}\d){DATE_LIKE[4:]}[\w:.,+/()\s-]*$", TIME_OF_DAY, DURATION],
    "measure": [rf"-?[\d.,]+\s?(?:{UNIT})$"],
}
_PATTERNS = [(name, re.compile(form)) for name, forms in _TYPES.items() for form in forms]
_FLAG = re.compile(rf"(?<=\d)(?:{FLAG})$")


def cell_type(cell: str) -> str:
    """A key of _TYPES, or "word". A missing value has the type ""."""
    if not cell or cell in MISSING_WORDS:
        return ""
    if cell.replace(".", "", 1).isdecimal():  # most cells, at a tenth of the cost
        return "number"
    return _type_by_patterns(cell) if len(cell) < LONGEST_VALUE else "word"


@lru_cache(maxsize=4096)  # finding a header and a footer asks about the same cells many times
def _type_by_patterns(cell: str) -> str:
    bare = _FLAG.sub("", cell)
    return next((name for name, pattern in _PATTERNS if pattern.match(bare)), "word")


def is_value(cell: str) -> bool:
    return cell_type(cell) not in ("", "word")


def strip_row(row: Iterable[str | None]) -> Row:
    """Without padding, and without empty cells at its end."""
    cells = [(cell or "").strip(PADDING) for cell in row]
    while cells and not cells[-1]:
        cells.pop()
    return cells


class Body:
    """The columns' cells and types, from rows that are mostly data."""

    def __init__(self, rows: list[Row]) -> None:
        self.columns = [list(filter(None, cells)) for cells in zip_longest(*rows, fillvalue="")]
        self.n_used = sum(map(bool, self.columns))
        self.has_key = all(row[0] for row in rows if row)  # the first column is always filled
        self.types: dict[int, set[str]] = {}  # of the columns that hold more values than words, by place
        for place, cells in enumerate(self.columns):
            types = list(map(cell_type, cells[-SAMPLE_ROWS:]))
            if len(types) - types.count("") > 2 * types.count("word"):
                # A time may be a number, such as a year.
                self.types[place] = {"", "number", *types} - {"word"}

    def column(self, place: int) -> Row:
        return self.columns[place] if place < len(self.columns) else []

    def n_agreeing(self, row: Row) -> int:
        return sum(is_value(cell) and cell_type(cell) in self.types.get(n, ()) for n, cell in enumerate(row))

    def strays(self, row: Row) -> Row:
        """The row's cells in columns of values that are of another type."""
        return [row[n] for n, types in self.types.items() if n < len(row) and cell_type(row[n]) not in types]

    def new_cells(self, row: Row) -> set[str]:
        """The row's cells that their columns do not hold."""
        return {cell for n, cell in enumerate(row) if cell_type(cell) and cell not in self.column(n)}

    def agrees(self, row: Row) -> bool:
        """Whether more cells agree than not. A lone number after a word may be a title's."""
        n_agreeing = self.n_agreeing(row)
        spans_table = n_agreeing > 1 or 2 * len(row) > len(self.columns) or any(map(is_value, row[:1]))
        return n_agreeing > len(self.strays(row)) and spans_table

    def disagrees(self, row: Row, n_strays: int = 2) -> bool:
        """Whether no cell agrees, and this many different strays are new. An answer such as "refused" recurs."""
        return not self.n_agreeing(row) and len(self.new_cells(row) & set(self.strays(row))) >= n_strays

    def is_wide(self, row: Row) -> bool:
        return 2 * sum(map(bool, row)) > self.n_used
