import gzip
import io
import json
import uuid
import zipfile
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from emserve.limits import Limits
from emserve.tables import json_files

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
        (pa.array([time(3, 4), None], pa.time32("ms")), "text", ["03:04:00.000", None]),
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
    uploaded = upload(parquet({"a": [{"b": 1}], "a.b": [2], "c": [[1]], "d": [b"\xff"]}))
    assert (uploaded.cells, uploaded.codes) == ({"a.b": [2]}, ["column_left_out"] * 3)
    assert refusal(parquet({"c": [[1]]})).code == "no_columns"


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
    "'b' has a list or an object in row 2": '[{"a": 1}, {"b": [1]}]',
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
