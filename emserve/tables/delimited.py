"""CSV and its relatives.

Arrow parses regular files. Python's reader takes over where Arrow stops, since it can skip padding,
pass over lines of spaces, and say on which line a ragged row is.
"""

import csv
import io
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import pyarrow as pa
from pyarrow import csv as arrow_csv

from emserve.errors import InvalidRequest, Notice
from emserve.limits import MIB, Limits
from emserve.tables.body import data_rows
from emserve.tables.columns import quoted
from emserve.tables.delimiters import find_delimiter, is_blank, records, usual_width
from emserve.tables.layout import HEAD_ROWS, find_layout, tidy
from emserve.tables.options import ReadOptions
from emserve.tables.source import Source, enforce_columns, position_names, rebatch, unreadable

MAX_LINE_CHARACTERS = 16 * MIB
HEAD_CHARACTERS = 4 * MIB
PYTHON_BATCH_CELLS = 50_000


def delimited_source(path: Path, encoding: str, options: ReadOptions, limits: Limits) -> Source:
    head = _head(path, encoding, HEAD_ROWS + (options.header_row or 0))
    delimiter = options.delimiter or find_delimiter(head[max((options.header_row or 0) - 1, 0) :] or head)
    reader = records(head, delimiter)
    rows, line_after = [], [0]
    for row in _checked(reader):
        rows.append(row)
        line_after.append(reader.line_num)  # type: ignore[attr-defined]
    if delimiter == " ":  # numpy.savetxt writes its header as a comment
        rows = [row[1:] if row[:1] == ["#"] else row for row in rows]
    enforce_columns(usual_width(rows), limits)
    layout = find_layout([tidy(row) for row in rows], options.header_row)

    body = [row for row in rows[layout.n_above :] if not is_blank(row)]
    width = usual_width(body)
    if layout.header:
        n_names = len(rows[layout.n_above - 1])
        if _has_row_names(body, n_names):
            layout.header, n_names = ["", *layout.header], n_names + 1
            detail = (
                "The header has one name fewer than the rows have cells, so the first column is read as R's "
                "row names. If another column lacks its name, add it."
            )
            layout.warnings.append(Notice("row_names", detail))
        width = max(len(layout.header), width if all(len(tidy(row)) <= n_names for row in body) else n_names)
    enforce_columns(width, limits)

    is_padded = delimiter == " " or any(re.search(rf'(?:^|{re.escape(delimiter)}) +"', line) for line in head)
    file = _File(
        path, encoding, delimiter, line_after[layout.n_above], width, len(layout.header or []) or width
    )
    warnings: list[Notice] = layout.warnings
    return Source(
        layout.names(width),
        lambda: data_rows(rebatch(file.tables(is_padded)), warnings),
        is_typed=False,
        usual_decimal=None if delimiter == ";" else ".",  # semicolons come from places that write 1.234,5
        warnings=warnings,
    )


def _has_row_names(body: list[list[str]], n_names: int) -> bool:
    """R's write.table gives row names no place in the header."""
    return (
        len(body) > 1
        and all(len(row) == n_names + 1 for row in body)
        and any(row[-1].strip() for row in body)
        and len({row[0] for row in body}) == len(body)
        and not all(re.fullmatch(r"-?\d+[.,]\d+", row[0]) for row in body[:2])
    )


def _head(path: Path, encoding: str, n_lines: int) -> list[str]:
    head, size = [], 0
    for line in islice(_lines(path, encoding), n_lines):
        head.append(line)
        if (size := size + len(line)) > HEAD_CHARACTERS:
            break
    if re.search(r"[\x01-\x08\x0e-\x19]|(?:\0[^\0]){8}|^\0{8}", "".join(head)[:4096]):
        raise not_a_table()
    return head or [""]


def not_a_table() -> InvalidRequest:
    return unreadable(
        "The file is not in a format that can be read",
        "Send CSV (in UTF-8, UTF-16 or Windows-1252), xlsx, Parquet, JSON, JSON Lines or .npy",
    )


def _lines(path: Path, encoding: str) -> Iterator[str]:
    with path.open(encoding=encoding, newline="") as file:
        while line := file.readline(MAX_LINE_CHARACTERS):
            if len(line) == MAX_LINE_CHARACTERS:
                raise unreadable(
                    f"A line is over {len(line):,} characters long", "Put each row on its own line"
                )
            yield line


def _checked(reader: Iterator[list[str]], lines_before: int = 0) -> Iterator[list[str]]:
    line = 0
    try:
        for record in reader:
            yield record
            line = reader.line_num  # type: ignore[attr-defined]
    except csv.Error:
        raise unreadable(
            f"A cell on line {lines_before + line + 1} is over {csv.field_size_limit():,} characters long",
            "Close the quote that opens there, or shorten the cell",
        ) from None


@dataclass
class _File:
    path: Path
    encoding: str
    delimiter: str
    lines_above: int
    width: int
    n_needed: int  # a row may leave out the empty cells after these

    def tables(self, is_padded: bool) -> Iterator[pa.Table]:
        last = None
        for last in self._tables(is_padded):
            yield last
        if last is not None and last.num_rows:
            self._refuse_open_quote(last.column(self.width - 1)[-1].as_py() or "")

    def _tables(self, is_padded: bool) -> Iterator[pa.Table]:
        n_rows = 0
        if not is_padded:
            with suppress(pa.ArrowInvalid):
                for table in self._arrow_tables():
                    yield table
                    n_rows += table.num_rows
                return
        rows = islice(self._python_rows(), n_rows, None)
        while batch := list(islice(rows, 1 + PYTHON_BATCH_CELLS // self.width)):
            arrays = [pa.array(cells, pa.string()) for cells in zip(*batch, strict=True)]
            yield pa.table(arrays, names=position_names(self.width))

    def _arrow_tables(self) -> Iterator[pa.Table]:
        names = position_names(self.width)
        read = arrow_csv.ReadOptions(
            column_names=names,
            skip_rows=self.lines_above,
            block_size=min(max(MIB // 2, 2048 * self.width), 4 * MIB),
            encoding="utf8" if self.encoding == "utf_8_sig" else self.encoding,
            use_threads=False,
        )
        # With one column, an empty line is how a spreadsheet writes a missing value.
        parse = arrow_csv.ParseOptions(
            delimiter=self.delimiter, newlines_in_values=True, ignore_empty_lines=self.width > 1
        )
        convert = arrow_csv.ConvertOptions(
            column_types=dict.fromkeys(names, pa.string()), null_values=[""], strings_can_be_null=True
        )
        # As a file object: given a path, Arrow would unpack it by its name.
        with pa.OSFile(str(self.path)) as file, arrow_csv.open_csv(file, read, parse, convert) as reader:
            for batch in reader:
                yield pa.Table.from_batches([batch])

    def _python_rows(self) -> Iterator[list[str]]:
        reader = records(islice(_lines(self.path, self.encoding), self.lines_above, None), self.delimiter)
        line = self.lines_above + 1
        for row in _checked(reader, self.lines_above):
            if len(row) == self.width:
                yield row
            elif self.width == 1 or not is_blank(row):
                n_filled = len(tidy(row))
                if n_filled > self.width or (n_filled and len(row) < self.n_needed):
                    raise self._ragged(row, line)
                yield (row + [""] * self.width)[: self.width]
            line = self.lines_above + reader.line_num + 1  # type: ignore[attr-defined]

    def _ragged(self, row: list[str], line: int) -> InvalidRequest:
        has_open_quote = "\n" in row[-1] or "\r" in row[-1]
        return InvalidRequest(
            "ragged_row",
            f"Line {line} ({quoted(self.delimiter.join(row), 40)}) has {len(row)} "
            f"{'cell' if len(row) == 1 else 'cells'}, and the table has {self.n_needed} columns. "
            + (
                "Close the quote that opens there."
                if has_open_quote
                else "Correct or remove the line, put quotes around cells that hold the delimiter, "
                "or set delimiter or header_row."
            ),
        )

    def _refuse_open_quote(self, last_cell: str) -> None:
        """Both parsers take all that follows an unclosed quote as one cell, and say nothing."""
        if not re.search(r"[\r\n]", last_cell):
            return
        with self.path.open("rb") as file:
            file.seek(max(file.seek(0, io.SEEK_END) - 4096, 0))
            if not file.read().rstrip(b" \t\r\n\0\x1a").endswith(b'"'):
                raise unreadable(
                    f"The quote before {quoted(last_cell, 40)} is never closed", "Close or remove it"
                )
