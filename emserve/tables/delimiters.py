"""Which character separates a text file's cells."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import dropwhile, islice

from emserve.tables.layout import HEAD_ROWS, Row, is_value, tidy

CANDIDATES = "\t;|, "  # in order of preference: a comma or a space is the likeliest to be part of a cell
PREFERENCE = 0.025  # what a place in that order is worth, where a perfect score is 2
ONE_COLUMN = "\x1f"  # a delimiter that text does not hold


def records(lines: Iterable[str], delimiter: str) -> Iterator[list[str]]:
    if delimiter == " ":
        lines = (line.replace("\t", " ").strip(" \r\n") + "\n" for line in lines)
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True)


def is_blank(record: list[str]) -> bool:
    """A line with nothing on it, not even delimiters. Ctrl-Z ends files from old Windows programs."""
    return len(record) <= 1 and not "".join(record).strip().strip("\x1a")


def usual_width(rows: list[Row]) -> int:
    """The commonest number of cells; of equals, the first."""
    widths = Counter(len(row) for row in rows if not is_blank(row))
    return max(widths, key=widths.__getitem__, default=1)


def find_delimiter(lines: list[str]) -> str:
    if declared := re.fullmatch(r'"?sep=([^\w"\r\n])"?\s*', lines[0]):  # Excel's hint
        return declared[1]
    text = "".join(lines)
    splits = {mark: rows for mark in CANDIDATES if mark in text and (rows := _split(lines, mark))}
    if any(_is_regular(rows) for mark, rows in splits.items() if mark in "\t;|"):
        splits.pop(" ", None)
    scores = {mark: _score(rows, mark) for mark, rows in splits.items()}
    best = max(scores, key=scores.__getitem__, default=None)
    return best if best and scores[best] > 0 else ONE_COLUMN


def _split(lines: list[str], delimiter: str) -> list[Row]:
    rows: list[Row] = []
    with suppress(csv.Error):  # the reader reports it, if this is the delimiter
        rows.extend(islice((row for row in records(lines, delimiter) if not is_blank(row)), HEAD_ROWS))
    return rows


def _is_regular(rows: list[Row]) -> bool:
    """All equally wide, under a title if there is one."""
    widths = [len(row) for row in dropwhile(lambda row: len(row) == 1, rows)]
    return 2 * len(widths) > len(rows) and len(set(widths)) == 1


def _score(rows: list[Row], delimiter: str) -> float:
    """High where rows come out equally wide, and their cells as values; 0 if it separates nothing."""
    width = usual_width(rows)
    if width == 1:
        # Ragged rows, which must be reported, can leave one cell as the commonest width.
        first, last = rows[0], rows[-1]
        is_ragged = len(first) > 1 and any(len(row) == len(first) for row in rows[1:])
        is_ragged |= len(rows) < 4 and len(last) > 1 and not _is_one_value(last, delimiter)
        return PREFERENCE if is_ragged and delimiter != " " else 0
    regular = [row for row in rows if len(row) == width]
    cells = [cell for row in regular[-20:] for cell in tidy(row[:50]) if cell]
    share_of_values = sum(map(is_value, cells)) / max(len(cells), 1)
    if len(rows[0]) == 1 and all(_is_one_value(row, delimiter) for row in regular):
        return 0  # one name over cells such as 1,5 or 3 Jan 2025
    if delimiter == " " and not share_of_values and len(regular) < len(rows):
        return 0  # one column of phrases
    splits_quotes = any('"' in cell for cell in cells)
    penalty = 0.2 * splits_quotes + PREFERENCE * CANDIDATES.index(delimiter)
    return len(regular) / len(rows) + share_of_values - penalty


def _is_one_value(row: Row, delimiter: str) -> bool:
    return is_value(delimiter.join(row).strip())
