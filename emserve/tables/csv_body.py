"""The rows under a CSV file's header, parsed by Arrow."""

import io
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import csv

from emserve.errors import InvalidRequest
from emserve.tables.columns import quoted
from emserve.tables.delimiters import is_blank
from emserve.tables.source import position_names, read_lines, unreadable


@dataclass
class CsvBody:
    """Arrow takes rows of `even_width` cells. Those that differ only by empty cells at their end are evened."""

    path: Path
    delimiter: str
    lines_above: int
    width: int
    even_width: int
    n_needed: int  # the fewest cells that a row may have
    block_bytes: int

    def tables(self) -> Iterator[pa.Table]:
        last = None
        for table in self._parse():
            if table.num_rows:
                yield (last := table)
        if last is not None:
            self._refuse_open_quote(next(filter(None, (c[-1].as_py() for c in reversed(last.columns))), ""))

    def _parse(self) -> Iterator[pa.Table]:
        uneven: list[csv.InvalidRow] = []

        def set_aside(row: csv.InvalidRow) -> str:
            uneven.append(row)
            return "error" if self._is_ragged(row) else "skip"

        n_read = self.lines_above
        try:
            # As a file object: given a path, Arrow would unpack it by its name.
            with pa.OSFile(str(self.path)) as file:
                options = self._options(self.even_width, self.lines_above, self.block_bytes, set_aside)
                for batch in csv.open_csv(file, *options):
                    places = np.array([row.number for row in uneven], int) - n_read - 1
                    n_own = int((places - np.arange(len(places)) <= batch.num_rows).sum())
                    own, uneven[:n_own] = uneven[:n_own], []
                    yield self._merge(batch, own, places[:n_own])
                    n_read += batch.num_rows + n_own
        except pa.ArrowInvalid as error:
            if uneven and self._is_ragged(uneven[-1]):
                raise self._ragged(uneven[-1]) from None
            for _ in read_lines(self.path):  # raises if the cause is the encoding, or a line without end
                pass
            raise unreadable(
                f"The rows after line {n_read} cannot be read ({str(error)[:80]})",
                f"Close any open quote, and keep each row under {self.block_bytes:,} bytes",
            ) from None

    def _options(
        self, width: int, n_skipped: int, block_bytes: int, on_uneven: Callable[..., str] | None = None
    ) -> tuple[csv.ReadOptions, csv.ParseOptions, csv.ConvertOptions]:
        names = position_names(self.width)
        return (
            csv.ReadOptions(
                column_names=names[:width], skip_rows=n_skipped, block_size=block_bytes, use_threads=False
            ),
            csv.ParseOptions(
                delimiter=self.delimiter,
                newlines_in_values=True,
                ignore_empty_lines=self.width > 1,  # in one column, an empty line is a missing value
                invalid_row_handler=on_uneven,
            ),
            csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.string()),
                null_values=[""],
                strings_can_be_null=True,
                include_columns=names,
                include_missing_columns=True,
            ),
        )

    def _filled(self, row: csv.InvalidRow) -> tuple[str, int]:
        """The row's text up to its last filled cell, and the number of cells in that."""
        text = row.text.rstrip(self.delimiter + " \t\x1a")
        return text, row.actual_columns - row.text.count(self.delimiter, len(text))

    def _is_ragged(self, row: csv.InvalidRow) -> bool:
        text, n_filled = self._filled(row)
        return not is_blank([text]) and (n_filled > self.width or row.actual_columns < self.n_needed)

    def _merge(self, batch: pa.RecordBatch, uneven: list[csv.InvalidRow], places: np.ndarray) -> pa.Table:
        """The batch, with the uneven rows back in their places. Blank lines stay out."""
        table = pa.Table.from_batches([batch])
        kept = [n for n, row in enumerate(uneven) if row.actual_columns > 1 or not is_blank([row.text])]
        if not kept:
            return table
        filled = (self._filled(uneven[number]) for number in kept)
        lines = "".join(f"{text}{self.delimiter * (self.width - n)}\n" for text, n in filled).encode()
        evened = csv.read_csv(pa.BufferReader(lines), *self._options(self.width, 0, len(lines) + 1))
        order = np.insert(
            np.arange(len(table)), (places - np.arange(len(places)))[kept], len(table) + np.arange(len(kept))
        )
        return pa.concat_tables([table, evened]).take(order)

    def _ragged(self, row: csv.InvalidRow) -> InvalidRequest:
        # Arrow counts rows, and blank lines and line breaks in cells put a row further down than that.
        first_line, *more = re.split(r"\r\n?|\n", row.text)
        lines = islice(enumerate(read_lines(self.path), 1), row.number - 1, None)
        line = next((number for number, text in lines if text.rstrip("\r\n") == first_line), row.number)
        return InvalidRequest(
            "ragged_row",
            f"Line {line} ({quoted(row.text, 40)}) has {row.actual_columns} "
            f"{'cell' if row.actual_columns == 1 else 'cells'}, and the table has {self.n_needed} columns. "
            + (
                "Close the quote that opens there."
                if more and row.text.count('"') % 2
                else "Correct or remove the line, put quotes around cells that hold the delimiter, "
                "or set delimiter or header_row."
            ),
        )

    def _refuse_open_quote(self, last_cell: str) -> None:
        """Arrow takes all that follows an unclosed quote as one cell, and says nothing."""
        if not re.search(r"[\r\n]", last_cell):
            return
        with self.path.open("rb") as file:
            file.seek(max(file.seek(0, io.SEEK_END) - 4096, 0))
            if not file.read().rstrip(b" \t\r\n\0\x1a" + self.delimiter.encode()).endswith(b'"'):
                raise unreadable(
                    f"The quote before {quoted(last_cell, 40)} is never closed", "Close or remove it"
                )
