"""Which character separates a text file's cells."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice

from emserve.tables.layout import HEAD_ROWS, is_value, tidy

CANDIDATES = "\t;|, "  # in order of preference: a comma or a space is the likeliest to be part of a cell
ONE_COLUMN = "\x1f"  # a delimiter that text does not hold


def records(lines: Iterable[str], delimiter: str) -> Iterator[list[str]]:
    if delimiter == " ":
        lines = (line.replace("\t", " ").strip(" \r\n") + "\n" for line in lines)
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True)


def is_blank(record: list[str]) -> bool:
    """A line with nothing on it, not even delimiters. Ctrl-Z ends files from old Windows programs."""
    return len(record) <= 1 and not "".join(record).strip().strip("\x1a")


def usual_width(rows: list[list[str]]) -> int:
    """The commonest number of cells; of equals, the first."""
    return max(
        Counter(len(row) for row in rows if not is_blank(row)).items(),
        key=lambda item: item[1],
        default=(1, 0),
    )[0]


def find_delimiter(lines: list[str]) -> str:
    if declared := re.fullmatch(r'"?sep=([^\w"\r\n])"?\s*', lines[0]):  # Excel's hint
        return declared[1]
    scores = {
        mark: _score(lines, mark) for mark in CANDIDATES if any(mark in line for line in lines[:HEAD_ROWS])
    }
    best = max(scores, key=scores.__getitem__, default=None)
    return best if best and scores[best] > 0 else ONE_COLUMN


def _score(lines: list[str], delimiter: str) -> float:
    """High where rows come out equally wide, and their cells as values; 0 if it separates nothing."""
    rows: list[list[str]] = []
    with suppress(csv.Error):  # the reader reports it, if this is the delimiter
        rows.extend(islice((row for row in records(lines, delimiter) if not is_blank(row)), HEAD_ROWS))
    if not rows:
        return 0
    width = usual_width(rows)
    if width == 1:  # ragged rows under a header, which should be reported as that
        return (
            0.01
            if delimiter != " "
            and len(rows) < 4
            and len(rows[-1]) > 1
            and not _is_one_value(rows[-1], delimiter)
            else 0
        )
    regular = [row for row in rows if len(row) == width]
    cells = [cell for row in regular[-20:] for cell in tidy(row[:50]) if cell]
    share_of_values = sum(map(is_value, cells)) / max(len(cells), 1)
    has_names = any(not _is_one_value(row, delimiter) for row in regular)
    if len(regular) < len(rows) and len(rows[0]) == 1 and not has_names:
        return 0  # one name over cells such as 1,5 or 3 Jan 2025
    if delimiter == " " and not share_of_values and (len(regular) < len(rows) or width == 2 > len(rows)):
        return 0  # one column of phrases
    is_unquoted = any('"' in cell for cell in cells)
    return round(
        len(regular) / len(rows)
        + share_of_values
        - 0.2 * is_unquoted
        - 0.1 * CANDIDATES.index(delimiter) / 4,
        3,
    )


def _is_one_value(row: list[str], delimiter: str) -> bool:
    return is_value(delimiter.join(row).strip())
