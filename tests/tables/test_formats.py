import gzip
import io
import json
import uuid
import zipfile
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal

import numpy as np
import odf.opendocument
import odf.table
import odf.text
import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pyreadstat
import pytest
import xlwt

from emserve.client.parquet_folder import join_parquet_files
from emserve.errors import InvalidRequest
from emserve.limits import Limits
from emserve.tables import isolation, json_files

TABLE = {
    "day": [date(2024, 1, 31), date(2024, 2, 1), date(2024, 2, 2)],
    "x": [0.1234567890123456, None, -1.5e-12],
    "n": [1, 2, None],
    "ok": [True, False, None],
    "code": ["007", "Zoë", None],
}
RECORDS = [dict(zip(TABLE, row, strict=True)) for row in zip(*TABLE.values(), strict=True)]
ROWS = [list(record.values()) for record in RECORDS]


def saved(write):
    write(file := io.BytesIO())
    return file.getvalue()


def parquet(table):
    return saved(lambda file: pq.write_table(pa.table(table), file))


def npy(array):
    return saved(lambda file: np.save(file, array))


def xlsx(**sheets):
    workbook = openpyxl.Workbook()
    workbook.remove(workbook.active)
    for name, rows in sheets.items():
        sheet = workbook.create_sheet(name)
        for row in rows:
            sheet.append(row)
    return saved(workbook.save)


def xls(rows):
    workbook = xlwt.Workbook()
    sheet, day = workbook.add_sheet("data"), xlwt.easyxf(num_format_str="yyyy-mm-dd")
    for number, row in enumerate(rows):
        for place, cell in enumerate(row):
            if cell == "#DIV/0!":
                sheet.row(number).set_cell_error(place, cell)
            else:
                sheet.write(number, place, cell, *[day] * isinstance(cell, date))
    return saved(workbook.save)


def as_json(value, **options):
    return json.dumps(value, default=str, **options)


SAVED = {
    "parquet": parquet(TABLE),
    "parquet from pandas": saved(pd.DataFrame(TABLE).astype({"code": "category"}).to_parquet),
    "parquet from polars": saved(pl.DataFrame(TABLE).write_parquet),
    "parquet in gzip": gzip.compress(parquet(TABLE)),
    "xlsx": xlsx(data=[list(TABLE), *ROWS]),
    "xlsx with a title": xlsx(
        blank=[], data=[[], ["Sales"], [], *([None, *r] for r in [list(TABLE), *ROWS])]
    ),
    "xls": xls([list(TABLE), *ROWS]),
    "ods": saved(lambda file: pd.DataFrame(TABLE).to_excel(file, engine="odf", index=False)),
    "records": as_json(RECORDS),
    "indented records in utf-16": as_json(RECORDS, indent=2, ensure_ascii=False).encode("utf-16"),
    "records in an envelope": as_json({"count": 3, "items": RECORDS}),
    "columns and rows": as_json({"columns": list(TABLE), "rows": ROWS}),
    "a list for each column": as_json(TABLE),
    "lines": "\ufeff"
    + "\r\n\n".join(as_json({k: v for k, v in r.items() if v is not None}) for r in RECORDS),
}


@pytest.mark.parametrize("content", SAVED.values(), ids=SAVED)
def test_one_table_in_every_format(upload, content):
    uploaded = upload(content, name="misleading.csv")
    assert uploaded.cells == TABLE
    assert list(uploaded.types.values()) == ["datetime", "number", "integer", "boolean", "text"]


def test_arff(upload):
    content = (
        "% weather\n@RELATION w\n@ATTRIBUTE 'the day' DATE \"yyyy-MM-dd\"\n@attribute\tx\tinteger\n"
        "@attribute sky {clear, 'grün'}\n@attribute note string\n@DATA\n2024-01-31,1.5,'grün','a, b'\n?,?,?,c\n"
    )
    cells = {
        "the day": [date(2024, 1, 31), None],
        "x": [1.5, None],
        "sky": ["grün", None],
        "note": ["a, b", "c"],
    }
    assert upload(content).cells == cells


@pytest.mark.parametrize("save", [parquet, as_json])
def test_typed_text_is_never_missing_but_codes_apply(upload, save):
    uploaded = upload(save({"a": ["NA", "", "?"], "b": [1.5, -99, float("nan")]}), missing=["-99", "a:?"])
    assert uploaded.cells == {"a": ["NA", "", None], "b": [1.5, None, None]}


def test_numbers_stored_as_strings_stay_text_with_a_warning(upload):
    uploaded = upload(as_json({"a": ["1.5", "2"]}))
    assert (uploaded.cells, uploaded.codes) == ({"a": ["1.5", "2"]}, ["numbers_as_text"])


@pytest.mark.parametrize(
    ("cells", "kind", "values"),
    [
        (pa.array([0.1, float("nan")], pa.float32()), "number", [float(np.float32(0.1)), None]),
        (pa.array([Decimal("0.3"), Decimal("1234.56")]), "number", [0.3, 1234.56]),
        (pa.array([Decimal(7), None], pa.decimal128(38, 0)), "integer", [7, None]),
        (pa.array([2**64 - 1, 1], pa.uint64()), "text", [str(2**64 - 1), "1"]),
        (pa.array([2**62 + 1, 1]), "integer", [2**62 + 1, 1]),
        (pa.array([3, 4], pa.int8()).dictionary_encode(), "integer", [3, 4]),
        (pa.nulls(2), "number", [None, None]),
        (pa.array([timedelta(minutes=1.5), None]), "integer", [90, None]),
        (pa.array([time(3, 4), None], pa.time32("ms")), "text", ["03:04:00", None]),
        (pa.array([uuid.UUID(int=1).bytes, None], pa.uuid()), "text", [str(uuid.UUID(int=1)), None]),
        (
            pa.array([datetime(2024, 1, 2, 3, tzinfo=UTC), None], pa.timestamp("ns", "Asia/Tokyo")),
            "datetime",
            [datetime(2024, 1, 2, 3), None],
        ),
    ],
    ids=lambda value: str(getattr(value, "type", "")),
)
def test_parquet_types(upload, cells, kind, values):
    uploaded = upload(parquet({"x": cells}))
    assert (uploaded.types["x"], uploaded.cells["x"]) == (kind, values)


def test_a_code_matches_its_float32_neighbour(upload):
    content = parquet({"x": pa.array([-99.9, 1], pa.float32())})
    assert upload(content, missing=["-99.9"]).cells == {"x": [None, 1]}


def test_nested_parquet_columns_are_left_out_with_a_warning(upload, refusal):
    uploaded = upload(parquet({"a": [{"b": 1}], "a.b": [2], "c": [[[1]]], "d": [b"\xff"]}))
    assert (uploaded.cells, uploaded.codes) == ({"a.b": [2]}, ["column_left_out"] * 3)
    assert refusal(parquet({"c": [[1], [1, 2]]})).code == "no_columns"


def test_a_pandas_index_is_marked(upload):
    uploaded = upload(saved(pd.DataFrame({"x": [1.5, 2, 3]}, index=[7, 3, 4]).to_parquet))
    assert [column.is_row_number for column in uploaded.columns.values()] == [False, True]


@pytest.mark.parametrize(
    ("array", "cells"),
    [
        (np.array([[1.5, np.nan], [2, 3]], ">f4", order="F"), {"x0": [1.5, 2], "x1": [None, 3]}),
        (np.array([1, 2], np.uint8), {"x0": [1, 2]}),
        (np.array([(1, "ab")], [("n", ">i4"), ("s", "U4")]), {"n": [1], "s": ["ab"]}),
        (np.array(["2024-01-02", "NaT"], "datetime64[D]"), {"x0": [date(2024, 1, 2), None]}),
    ],
)
def test_npy(upload, array, cells):
    assert upload(npy(array)).cells == cells


def test_json_lines_may_change_type_and_add_keys_late(upload, monkeypatch):
    monkeypatch.setattr(json_files, "BATCH_CHARACTERS", 50)
    lines = [{"a": 1, "id": 2, "s": 3}] * 30 + [{"a": 0.5, "id": 10**25 + 1, "s": "oops", "late": True}]
    uploaded = upload("\n".join(map(json.dumps, lines)))
    assert uploaded.table.read(["a", "id", "late"], 29).to_pydict() == {
        "a": [1, 0.5],
        "id": ["2", str(10**25 + 1)],
        "late": [None, True],
    }
    assert uploaded.columns["s"].stray.row == 31


def test_several_sheets_need_a_choice(upload, refusal):
    content = xlsx(first=[["a"], [1]], second=[[], ["b"], ["c"], [2]])
    assert "'first', 'second'. Choose one with sheet=" in refusal(content).detail
    assert refusal(content, sheet="third").code == "unknown_sheet"
    assert upload(content, sheet="first").cells == {"a": [1]}
    assert upload(content, sheet="2", header_row=3).cells == {"c": [2]}


def test_a_spreadsheet_error_is_a_stray_and_its_na_is_missing(upload):
    found = upload(xlsx(data=[["a"], [1], ["#N/A"], ["#DIV/0!"], [2], [3]])).columns["a"]
    assert (found.n_missing, found.stray.row, found.stray.value) == (1, 3, "#DIV/0!")
    assert upload(xls([[None, "a"], [None, 1], [None, "#DIV/0!"], [None, 2]])).columns["a"].stray.row == 2


@pytest.mark.parametrize("cell", ["Z1048576", "XFD2000", "XFD1048576"])
def test_a_far_cell_is_named(refusal, cell):
    workbook = openpyxl.Workbook()
    workbook.active["A1"], workbook.active[cell] = 1, 2
    assert cell in refusal(saved(workbook.save)).detail


def test_a_far_cell_is_named_in_xls_and_ods(upload, refusal):
    assert "IV60001" in refusal(xls([["a"], [1], *[[]] * 59_998, [1] * 256])).detail

    def ods(last_row):
        document = odf.opendocument.load(io.BytesIO(SAVED["ods"]))
        (sheet,) = document.getElementsByType(odf.table.Table)
        for n_rows, cells in ((1_000_000, [{"numbercolumnsrepeated": 1000}]), (1, last_row)):
            sheet.addElement(row := odf.table.TableRow(numberrowsrepeated=n_rows))
            for cell in cells:
                row.addElement(odf.table.TableCell(**cell))
        return saved(document.write)

    assert upload(ods([{}])).cells == TABLE
    far = [{"numbercolumnsrepeated": 26}, {"valuetype": "float", "value": 1}]
    assert "AA1000005" in refusal(ods(far)).detail


def test_a_sheet_has_times_and_durations_as_parquet_has(upload):
    table = {"at": [time(9, 30), time(0, 0)], "took": [timedelta(hours=30), timedelta(seconds=1.5)]}
    table["until"] = [date(9999, 12, 31), date(2024, 1, 1)]
    cells = upload(xlsx(data=[list(table), *zip(*table.values(), strict=True)])).cells
    assert cells == upload(parquet(table)).cells
    assert cells == {"at": ["09:30:00", "00:00:00"], "took": [108_000, 1.5], "until": table["until"]}


FORMATTED = [
    [("site", None), ("weight", None), ("typed", None), ("mixed", None), ("share", None), ("zip", None)],
    [("North", None), (1.234, None), ("1,5", None), (1.234, None), (0.07, "0%"), (2134, "00000")],
    [(None, None), (2.125, None), ("0,25", None), ("0,5", None), (0.01234, "0.0%"), (94110, "00000")],
]


def formatted_xlsx(file):
    workbook = openpyxl.Workbook()
    for number, row in enumerate(FORMATTED, 1):
        for place, (value, code) in enumerate(row, 1):
            workbook.active.cell(number, place, value).number_format = code or "General"
    workbook.active.merge_cells("A2:A3")
    workbook.save(file)


def formatted_xls(file):
    workbook = xlwt.Workbook()
    sheet = workbook.add_sheet("data", cell_overwrite_ok=True)
    for number, row in enumerate(FORMATTED):
        for place, (value, code) in enumerate(row):
            sheet.write(number, place, value, xlwt.easyxf(num_format_str=code))
    sheet.write_merge(1, 2, 0, 0, "North")
    workbook.save(file)


def formatted_ods(file):
    document = odf.opendocument.OpenDocumentSpreadsheet()
    document.spreadsheet.addElement(sheet := odf.table.Table(name="R&D"))
    for row in FORMATTED:
        sheet.addElement(cells := odf.table.TableRow())
        for value, code in row:
            if value is None:
                cell = odf.table.CoveredTableCell()
            elif isinstance(value, str):
                cell = odf.table.TableCell(valuetype="string", numberrowsspanned=2 if value == "North" else 1)
            else:
                cell = odf.table.TableCell(
                    valuetype="percentage" if "%" in str(code) else "float", value=value
                )
            cell.addElement(odf.text.P(text=f"{value:05}" if code == "00000" else value))
            cells.addElement(cell)
    document.write(file)


@pytest.mark.parametrize("write", [formatted_xlsx, formatted_xls, formatted_ods])
@pytest.mark.parametrize("options", [{}, {"decimal": ","}], ids=str)
def test_cells_are_read_as_the_sheet_shows_them(upload, write, options):
    uploaded = upload(saved(write), **options)
    assert uploaded.cells == {
        "site": ["North", "North"],
        "weight": [1.234, 2.125],
        "typed": [1.5, 0.25],
        "mixed": [1.234, 0.5],
        "share": [7, 1.234],
        "zip": ["02134", "94110"],
    }
    assert uploaded.columns["share"].unit == "%"


def test_a_merged_heading_names_each_of_its_columns(upload):
    workbook = openpyxl.Workbook()
    for row in (["Visits"], ["id", "pulse", None], [None, "before", "after"], [1, 60, 70], [2, 65, 80]):
        workbook.active.append(row)
    for cells in ("A1:C1", "A2:A3", "B2:C2"):
        workbook.active.merge_cells(cells)
    assert upload(saved(workbook.save)).cells == {"id": [1, 2], "pulse": [60, 65], "pulse - after": [70, 80]}


def test_a_formula_without_a_value_gets_a_warning(upload):
    (warning,) = upload(xlsx(data=[["a", "b"], [1, 2], [3, "=A3*2"]])).warnings
    assert warning.code == "missing_values" and "B3" in warning.detail


def test_far_dates_in_the_old_timestamps_stay(upload):
    table = pa.table({"until": [datetime(9999, 12, 31), datetime(1, 1, 1)]})
    content = saved(lambda file: pq.write_table(table, file, use_deprecated_int96_timestamps=True))
    assert upload(content).cells == table.to_pydict()


def test_a_folder_is_read_as_its_files_are(upload, tmp_path):
    def joined():
        join_parquet_files(folder, tmp_path / "joined")
        return upload((tmp_path / "joined").read_bytes())

    (folder := tmp_path / "table").mkdir()
    sizes = pd.Categorical(["S", "L"], ["S", "M", "L"], ordered=True)
    far = pa.table({"until": [datetime(9999, 12, 31)] * 2, "size": sizes, "x": [0.5, 1.5]})
    pq.write_table(far, folder / "0.parquet", use_deprecated_int96_timestamps=True)
    near = far.set_column(0, "until", pa.array([0, 1], pa.timestamp("ns")))
    options = {"write_page_checksum": True, "compression": "none", "write_statistics": False}
    pq.write_table(near, last := folder / "1.parquet", **options)
    uploaded = joined()
    assert uploaded.cells["until"] == [datetime(9999, 12, 31)] * 2 + [datetime(1970, 1, 1)] * 2
    assert uploaded.columns["size"].declared.order == ["S", "M", "L"]
    last.write_bytes(last.read_bytes().replace(np.float64(1.5).tobytes(), np.float64(2.5).tobytes()))
    with pytest.raises(InvalidRequest, match=r"1\.parquet.*damaged"):
        joined()
    (folder / "_delta_log").mkdir()
    with pytest.raises(InvalidRequest, match="Delta table"):
        joined()


@pytest.mark.parametrize("frequency", ["Y", "Y-JUN", "Q", "Q-MAR", "M", "W", "W-WED", "D", "h"])
def test_periods_are_the_dates_on_which_they_start(upload, frequency):
    periods = pd.period_range("2021-05-05", periods=3, freq=frequency)
    found = upload(saved(pd.DataFrame({"p": periods}).to_parquet)).cells["p"]
    assert list(map(pd.Timestamp, found)) == list(periods.start_time)


EMBEDDED = {"id": [1, 2, 3], "e": [None, [0.5, 1.5], [2.5, None]]}


@pytest.mark.parametrize(
    "content",
    [
        parquet(EMBEDDED),
        saved(pl.DataFrame(EMBEDDED, {"id": pl.Int8, "e": pl.Array(pl.Float32, 2)}).write_parquet),
        as_json([{"id": n, "e": e} for n, e in zip(*EMBEDDED.values(), strict=True)]),
        as_json({"columns": ["id", "e"], "rows": list(zip(*EMBEDDED.values(), strict=True))}),
    ],
    ids=["list", "array", "records", "rows"],
)
def test_lists_of_one_length_become_columns(upload, content):
    assert upload(content).cells == {"id": [1, 2, 3], "e[0]": [None, 0.5, 2.5], "e[1]": [None, 1.5, None]}


@pytest.mark.parametrize(
    ("write", "code", "declared"),
    [
        (pyreadstat.write_sav, 9, {"missing_ranges": {"sex": [9]}}),
        (pyreadstat.write_dta, "a", {"missing_user_values": {"sex": ["a"]}}),
    ],
    ids=["spss", "stata"],
)
def test_value_labels_and_missing_codes(upload, tmp_path, write, code, declared):
    frame = pd.DataFrame({"sex": [1, 2, code], "mood": [1, 3, 5], "x": [0.5, None, 2], "day": TABLE["day"]})
    labels = {"sex": {1: "female", 2: "male"}, "mood": {1: "low", 5: "high"}}
    write(frame, path := tmp_path / "survey", variable_value_labels=labels, **declared)
    uploaded = upload(path.read_bytes())
    rest = {"mood": [1, 3, 5], "x": [0.5, None, 2], "day": TABLE["day"]}
    assert uploaded.cells == {"sex": ["female", "male", None], **rest}
    assert uploaded.codes == ["missing_values", "value_labels"]
    assert upload(path.read_bytes(), value_labels=False).cells["sex"] == [1, 2, None]


def test_arff_may_be_sparse(upload):
    content = "@relation r\n@attribute a real\n@attribute b {no,yes}\n@data\n{0 1.5}\n{1 yes}\n"
    assert upload(content).cells == {"a": [1.5, 0], "b": ["no", "yes"]}


def test_a_large_json_document_is_read_by_another_process(upload, refusal, monkeypatch):
    monkeypatch.setattr(isolation, "SMALL_JSON_BYTES", 0)
    assert upload(SAVED["columns and rows"]).cells == TABLE
    assert refusal("[" * 100).code == "max_json_depth"


def test_a_file_that_would_fill_the_memory_is_refused(refusal):
    error = refusal("[" + "[[]]," * 1_900_000 + "[]]", limits=Limits(max_whole_file_bytes=10**7))
    assert (error.status, error.code) == (413, "max_whole_file_bytes")


def test_equal_tables_have_equal_hashes(upload, monkeypatch):
    forms = [
        SAVED["parquet"],
        SAVED["parquet from pandas"],
        SAVED["lines"],
        pd.DataFrame(TABLE).to_csv(index=False),
    ]
    hashes = {upload(content).content_hash for content in forms}
    monkeypatch.setattr("emserve.row_groups.row_group_rows", lambda n_columns: 1)
    row_by_row = upload(SAVED["records"])
    assert hashes == {row_by_row.content_hash} == {row_by_row.table.content_hash()}
    others = ["a,b\n1,x\n,yz\n", "a,b\n,x\n1,yz\n", "a,b\n1,xy\n,z\n", "a,c\n1,x\n,yz\n", "a,b\n2,x\n,yz\n"]
    others += [parquet({"a": [2**60 + n]}) for n in (0, 1)]
    assert len({upload(content).content_hash for content in others}) == len(others)


def test_an_uploaded_parquet_file_is_checked_against_its_checksums(upload, refusal):
    table = pa.table({"x": np.arange(1000) + 0.5})
    options = {"write_page_checksum": True, "compression": "none", "use_dictionary": False}
    content = saved(lambda file: pq.write_table(table, file, **options))
    assert upload(content).cells == table.to_pydict()
    assert "damaged" in refusal(content[:2000] + bytes(512) + content[2512:]).detail


@pytest.mark.parametrize("form", ["xlsx", "xls", "ods", "records", "arff", "write_sav", "write_dta"])
def test_a_file_that_is_read_whole_has_a_limit_of_its_own(refusal, tmp_path, form):
    content = (SAVED | {"arff": "@relation r\n@attribute a real\n@data\n" + "1\n" * 50}).get(form)
    if content is None:
        getattr(pyreadstat, form)(pd.DataFrame({"a": [1]}), tmp_path / "survey")
        content = (tmp_path / "survey").read_bytes()
    packed = gzip.compress(content.encode() if isinstance(content, str) else content)
    for sent in (content, packed):
        error = refusal(sent, limits=Limits(max_whole_file_bytes=len(content) - 1))
        assert (error.status, error.code) == (413, "max_whole_file_bytes")


def zipped(file):
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("data.csv", "a\n1\n")


BAD = {
    "Parquet file is cut off": parquet(TABLE)[:-20],
    "no rows": parquet({"a": pa.array([], pa.int64())}),
    "Columns 1 and 2": parquet(pa.table([[1], [2]], names=["a", "a"])),
    "workbook is cut off": SAVED["xlsx"][:-100],
    "zip archive": saved(zipped),
    "pickled": npy(np.array([{}], dtype=object)),
    "cut off, damaged": npy(np.ones((50, 2)))[:-8],
    "3 dimensions": npy(np.ones((2, 2, 2))),
    "complex128": npy(np.ones(2, complex)),
    "Send at least one row": "[]",
    "not valid JSON": '[{"a": 1}, {"a":',
    "Line 3": '{"a": 1}\n\n{"a": }\n',
    "'b' has a list or an object in row 2": '[{"a": 1}, {"b": {"c": 1}}]',
    "lists of length 1, but not in row 2": '[{"a": [1]}, {"a": [1, 2]}]',
    "Feather": saved(pd.DataFrame({"a": [1]}).to_feather),
    "R data": gzip.compress(b"X\n\0\0\0\3\0\4\3\1"),
    "SQLite": b"SQLite format 3\0\x10\0",
    "Row 2 has 1 values": "[[1, 2], [3]]",
    "Row 2 is not an object": '{"a": 1}\n[1]\n',
    "orient": '{"a": {"0": 1}}',
}


@pytest.mark.parametrize(("words", "content"), BAD.items(), ids=BAD)
def test_bad_files_are_refused_with_the_cause(refusal, words, content):
    error = refusal(content)
    assert error.status == 422 and words in error.detail


PAST_A_LIMIT = {
    "csv size": ("max_upload_bytes", 20_000, "a\n" + "1\n" * 10_000),
    "gzip": ("max_upload_bytes", 20_000, gzip.compress(b"1\n" * 100_000)),
    "parquet runs": ("max_upload_bytes", 20_000, parquet({"a": np.zeros(100_000)})),
    "parquet repeated text": ("max_upload_bytes", 20_000, parquet({"a": ["x" * 1000] * 1000})),
    "npy in gzip": ("max_upload_bytes", 20_000, gzip.compress(npy(np.zeros(100_000)))),
    "xlsx": ("max_upload_bytes", 20_000, xlsx(data=[[1]] * 500)),
    "xlsx with a far cell": ("max_upload_bytes", 10**5, xlsx(data=[[1], *[[]] * 100, {"ZZ": 1}])),
    "xlsx unpacked": ("max_whole_file_bytes", 10_000, xlsx(data=[["x" * 1000]] * 200)),
    "json size": ("max_json_bytes", 100, as_json([{"a": 1}] * 20)),
    "json line": ("max_json_bytes", 100, '{"a": 1}\n' + as_json({"a": "x" * 100})),
    "json depth": ("max_json_depth", 32, "[" * 100_000),
    "json line depth": ("max_json_depth", 32, '{"a": "[[[\\\\"}\n' + "[" * 1000),
    "csv columns": ("max_columns", 2, "a,b,c\n1,2,3\n"),
    "json columns": ("max_columns", 2, '{"a": 1}\n{"b": 1}\n{"c": 1}\n'),
    "npy columns": ("max_columns", 2, npy(np.ones((1, 3)))),
    "parquet columns": ("max_columns", 2, SAVED["parquet"]),
    "xlsx columns": ("max_columns", 2, SAVED["xlsx"]),
}


@pytest.mark.parametrize(("limit", "value", "content"), PAST_A_LIMIT.values(), ids=PAST_A_LIMIT)
def test_limits_name_their_setting(refusal, limit, value, content):
    error = refusal(content, limits=Limits(**{limit: value}))
    assert (error.status, error.code) == (413, limit)
    assert f"EMSERVE_{limit.upper()}" in error.detail
