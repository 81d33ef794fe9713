"""One sheet of an xlsx workbook, as a grid of text that is then read as a CSV file's would be."""

import re
import zipfile
import zlib
from pathlib import Path

import fastexcel
import pyarrow as pa
import pyarrow.compute as pc

from emserve.errors import InvalidRequest
from emserve.limits import Limits
from emserve.tables.body import data_rows
from emserve.tables.cells import one_array, spell
from emserve.tables.columns import quoted
from emserve.tables.layout import HEAD_ROWS, find_layout, tidy
from emserve.tables.numbers import PLAIN_NUMBER, keep_where, matches
from emserve.tables.options import ReadOptions
from emserve.tables.source import (
    Source,
    enforce_columns,
    enforce_unpacked_bytes,
    no_rows,
    rebatch,
    unreadable,
)

CELL_BYTES = 32  # what the parser holds for each cell of a sheet's rectangle, empty or not


_ERRORS = {"NA": "#N/A", "Div0": "#DIV/0!", "Name": "#NAME?"}


def excel_source(path: Path, options: ReadOptions, limits: Limits) -> Source:
    try:
        _check_size(path, limits)
        workbook = fastexcel.read_excel(path.read_bytes())  # given a path, it would go by the name
        grid = _grid(workbook, _choose_sheet(workbook, options.sheet), limits)
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, fastexcel.FastExcelError):
        raise unreadable("The workbook is cut off, damaged or encrypted") from None
    head = grid.slice(0, HEAD_ROWS + (options.header_row or 0))
    layout = find_layout(
        [tidy(row) for row in zip(*head.to_pydict().values(), strict=True)], options.header_row
    )
    return Source(
        layout.names(grid.num_columns),
        lambda: data_rows(rebatch([grid.slice(layout.n_above)]), layout.warnings),
        is_typed=False,
        warnings=layout.warnings,
    )


def _check_size(path: Path, limits: Limits) -> None:
    with zipfile.ZipFile(path) as archive:
        if "xl/workbook.xml" not in archive.namelist():
            raise unreadable(
                "The file is a zip archive, not an xlsx workbook", "Upload the table that it holds"
            )
        enforce_unpacked_bytes(sum(entry.file_size for entry in archive.infolist()), limits)
        for name in archive.namelist():
            if re.fullmatch(r"xl/worksheets/[^/]+\.xml", name):
                with archive.open(name) as sheet:
                    corner = re.search(rb'dimension ref="\w+:([A-Z]{1,3})(\d{1,9})"', sheet.read(4096))
                if corner:  # one cell in a far corner would have the parser ask for all the memory
                    width = sum((letter - 64) * 26**power for power, letter in enumerate(corner[1][::-1]))
                    enforce_unpacked_bytes(CELL_BYTES * width * int(corner[2]), limits)


def _choose_sheet(workbook: fastexcel.ExcelReader, wanted: str | None) -> str:
    names = workbook.sheet_names
    if wanted in names:
        return str(wanted)
    if wanted is not None:
        if wanted in map(str, range(1, len(names) + 1)):
            return names[int(wanted) - 1]
        raise InvalidRequest(
            "unknown_sheet",
            f"The workbook has no sheet {quoted(wanted)}. Its sheets are {', '.join(map(quoted, names))}.",
            field="sheet",
        )
    if len(names) > 1:
        sheets = (workbook.load_sheet(name, header_row=None, dtypes="string") for name in names)
        names = [sheet.name for sheet in sheets if sheet.height and sheet.visible == "visible"]
    if len(names) > 1:
        raise InvalidRequest(
            "several_sheets",
            f"The workbook has data in several sheets: {', '.join(map(quoted, names))}. "
            "Choose one with sheet=NAME.",
            field="sheet",
        )
    if not names:
        raise no_rows()
    return names[0]


def _grid(workbook: fastexcel.ExcelReader, name: str, limits: Limits) -> pa.Table:
    # skip_rows=0 keeps empty rows at the top, so that header_row is the row's number in the sheet.
    sheet = workbook.load_sheet(name, header_row=None, skip_rows=0, dtypes="string")
    enforce_columns(sheet.width, limits)
    if not sheet.height:
        raise no_rows()
    texts, errors = sheet.to_arrow_with_errors()
    numbers = workbook.load_sheet(name, header_row=None, skip_rows=0, dtypes="float").to_arrow()
    columns = list(map(_exact, texts.columns, numbers.columns))
    return pa.table(_with_errors(columns, errors.errors if errors else []), names=texts.schema.names)


def _with_errors(columns: list[pa.Array], errors: list[fastexcel.CellError]) -> list[pa.Array]:
    """The parser leaves #DIV/0! and its like empty, and they must not pass as missing."""
    patched: dict[int, list[str | None]] = {}
    for error in errors:
        row, place = error.offset_position
        if place not in patched:
            patched[place] = columns[place].to_pylist()
        kind = error.detail.rpartition("(")[2].rstrip(")'")
        patched[place][row] = _ERRORS.get(kind, f"#{kind.upper()}!")
    return [pa.array(patched[place]) if place in patched else cells for place, cells in enumerate(columns)]


def _exact(text: pa.Array, numbers: pa.Array) -> pa.Array:
    """The parser's text has numbers rounded to nine decimals: put their digits back."""
    text, numbers = one_array(text).cast(pa.string()), one_array(numbers).cast(pa.float64())
    shown = keep_where(matches(text, PLAIN_NUMBER), text).cast(pa.float64())
    return pc.if_else(pc.not_equal(shown, numbers).fill_null(False), spell(numbers), text)
