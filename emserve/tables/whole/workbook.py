"""One sheet of an xlsx, xls or ods workbook, as CSV."""

import csv
import re
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import timedelta
from io import StringIO
from pathlib import Path
from typing import Any, TextIO
from xml.etree import ElementTree

from python_calamine import CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from emserve.errors import InvalidRequest, Notice
from emserve.tables.whole import Report, Request, too_large

CELL_BYTES = 32  # what the parser holds for each cell of a sheet's rectangle, empty or not
BLOCK_BYTES = 2**22

_CELL = rb'<(?:\w+:)?c r="([A-Z]{1,3})(\d+)"'
_FORMULA = rb"<(?:\w+:)?f\b[^>]*?(?:/>|>[^<]*</[\w:]+>)"
_FILLED = re.compile(_CELL + rb"[^>/]*>(?!</)")
_ERROR = re.compile(_CELL + rb'[^>]* t="e"[^>]*>(?:' + _FORMULA + rb")?<(?:\w+:)?v>([^<]+)")
# A formula whose result is the empty string has the type "str".
_NO_VALUE = re.compile(_CELL + rb'(?![^>]* t="str")[^>]*>' + _FORMULA + rb"(?!<(?:\w+:)?v>[^<])")
_ODS_NO_VALUE = re.compile(rb'value-type="error"|<table:table-cell(?![^>]*value-type)[^>]* table:formula=')


@dataclass
class _Unread:
    """The cells of a sheet that the parser gives as empty, though they are not."""

    errors: dict[int, dict[int, str]] = field(default_factory=lambda: defaultdict(dict))  # [row][column]
    formula: str | None = None  # the place of the first formula that has no value


def read_workbook(request: Request, output: TextIO) -> Report:
    with Path(request.path).open("rb") as file:  # given a path, the parser would go by its name
        archive = _archive(request) if file.read(2) == b"PK" else None
        file.seek(0)
        workbook = CalamineWorkbook.from_filelike(file)
    found = {}
    for name in _candidates(workbook, request.sheet):
        unread = _scan(archive, name, request) if archive else _scan_xls(name, request)
        if workbook.get_sheet_by_name(name).height:
            found[name] = unread
    if len(found) > 1:
        raise InvalidRequest(
            "several_sheets",
            f"The workbook has data in several sheets: {', '.join(map(repr, found))}. "
            "Choose one with sheet=NAME.",
            field="sheet",
        )
    report = Report()
    for name, unread in found.items():
        csv.writer(output).writerows(_rows(workbook.get_sheet_by_name(name), unread))
        if unread.formula:
            detail = (
                f"Formulas with no stored value, such as {unread.formula}, are read as missing. "
                "Open the workbook in a spreadsheet program, let it calculate, and save it."
            )
            report.warnings.append(Notice("formula_without_value", detail))
    return report


def _archive(request: Request) -> zipfile.ZipFile:
    archive = zipfile.ZipFile(request.path)
    names = archive.namelist()
    is_ods = "mimetype" in names and b"spreadsheet" in archive.read("mimetype")
    if "xl/workbook.xml" not in names and not is_ods:
        kinds = {
            "xl/workbook.bin": "a binary Excel workbook (xlsb)",
            "word/document.xml": "a Word document",
            "Index/Document.iwa": "a Numbers document",
        }
        kind = next((kinds[name] for name in names if name in kinds), f"a zip archive of {names[:3]}"[:200])
        detail = f"The file is {kind}. Save the table as CSV, xlsx or Parquet, and upload that."
        raise InvalidRequest("unreadable_file", detail)
    if sum(entry.file_size for entry in archive.infolist()) > request.max_unpacked_bytes:
        raise too_large(request, "The workbook")
    return archive


def _candidates(workbook: CalamineWorkbook, wanted: str | None) -> list[str]:
    names = workbook.sheet_names
    if wanted is None:
        return [
            sheet.name
            for sheet in workbook.sheets_metadata
            if sheet.typ == SheetTypeEnum.WorkSheet
            and (sheet.visible == SheetVisibleEnum.Visible or len(names) == 1)
        ]
    by_number = {str(number): name for number, name in enumerate(names, 1)}
    if wanted not in names and wanted not in by_number:
        raise InvalidRequest(
            "unknown_sheet",
            f"The workbook has no sheet {wanted[:60]!r}. Its sheets are {', '.join(map(repr, names))}.",
            field="sheet",
        )
    return [wanted if wanted in names else by_number[wanted]]


def _rows(sheet: Any, unread: _Unread) -> Iterator[list[Any]]:
    """From the sheet's first row, so that `header_row` is the number that the spreadsheet shows."""
    for number, row in enumerate(sheet.iter_rows()):
        first_column = sheet.end[1] + 1 - len(row)
        for column, error in unread.errors.get(number, {}).items():
            row[column - first_column] = error
        yield [cell if type(cell) is str else _plain(cell) for cell in row]


def _plain(cell: Any) -> Any:
    if isinstance(cell, timedelta):
        cell = cell.total_seconds()
    if isinstance(cell, float):
        return int(cell) if cell.is_integer() and abs(cell) < 1e21 else cell
    return str(cell).lower()


def _scan(archive: zipfile.ZipFile, name: str, request: Request) -> _Unread:
    """Also refuses a sheet whose rectangle is too large, before the parser makes room for it."""
    unread = _Unread()
    if "xl/workbook.xml" not in archive.namelist():
        if any(map(_ODS_NO_VALUE.search, _blocks(archive, "content.xml"))):
            unread.formula = "those that show an error"
        return unread
    last_column, last_row = b"A", 1
    for block in _blocks(archive, _sheet_path(archive, name)):
        if cells := _FILLED.findall(block):
            last_column = max({last_column, *(letters for letters, _ in cells)}, key=_column_number)
            last_row = int(cells[-1][1])
            if CELL_BYTES * last_row * (_column_number(last_column) + 1) > request.max_unpacked_bytes:
                subject = (
                    f"Sheet {name!r}, which reaches to cell {b''.join(cells[-1]).decode()} and to column "
                    f"{last_column.decode()},"
                )
                raise too_large(request, subject, "Clear any cell that is far from the table, send CSV")
        for letters, row, error in _ERROR.findall(block) if b't="e"' in block else ():
            unread.errors[int(row) - 1][_column_number(letters)] = error.decode()
        if unread.formula is None and (cell := _NO_VALUE.search(block)):
            unread.formula = f"cell {(cell[1] + cell[2]).decode()}"
    return unread


def _scan_xls(name: str, request: Request) -> _Unread:
    import xlrd  # it takes as long to load as a small xlsx file takes to read

    sheet = xlrd.open_workbook(request.path, StringIO(), on_demand=True, ragged_rows=True).sheet_by_name(name)
    unread = _Unread()
    for row in range(sheet.nrows):
        for column, kind in enumerate(sheet.row_types(row)):
            if kind == xlrd.XL_CELL_ERROR:
                unread.errors[row][column] = xlrd.error_text_from_code[sheet.cell_value(row, column)]
    return unread


def _sheet_path(archive: zipfile.ZipFile, name: str) -> str:
    sheets = ElementTree.fromstring(archive.read("xl/workbook.xml")).iterfind(".//{*}sheet")
    attributes = next(sheet.attrib for sheet in sheets if sheet.get("name") == name)
    link = next(value for key, value in attributes.items() if key.endswith("}id"))
    links = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
    target = next(each.attrib["Target"] for each in links if each.get("Id") == link)
    return "xl/" + target.lstrip("/").removeprefix("xl/")


def _blocks(archive: zipfile.ZipFile, member: str) -> Iterator[bytes]:
    """Pieces of a sheet's XML that hold whole rows."""
    rest = b""
    with archive.open(member) as file:
        while block := file.read(BLOCK_BYTES):
            rows, _, rest = (rest + block).rpartition(b"row>")
            yield rows


def _column_number(letters: bytes) -> int:
    """From 0."""
    return sum((letter - 64) * 26**power for power, letter in enumerate(reversed(letters))) - 1
