import csv
import io
from datetime import date, datetime

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from emserve.tables.writing import csv_chunks, json_columns, json_rows, parquet_chunks

PAIRS = pa.list_(pa.float64(), 2)
BATCH = pa.table(
    {
        "label": [1, 0],
        "probabilities": pa.array([[0.25, 0.75], [1, 0]], PAIRS),
        "filtered_probabilities": pa.array([[0.5, float("nan")], None], PAIRS),
        "scores": pa.array([[-1.5], [2]], pa.list_(pa.float64(), 1)),
        "log_density": [float("-inf"), -0.1],
        "kept": [{"label": "a", "day": date(2024, 1, 2)}, {"label": None, "day": None}],
    }
)
FLAT = [
    *("kept_label", "day", "label", "probability_0", "probability_1"),
    *("filtered_probability_0", "filtered_probability_1", "score_0", "log_density"),
]


def read_csv(batches):
    return list(csv.reader(io.StringIO(b"".join(csv_chunks(batches)).decode(), newline="")))


def test_csv_has_one_header_and_flat_lists():
    second = ["", "", "0", "1", "0", "", "", "2", "-0.1"]
    first = ["a", "2024-01-02", "1", "0.25", "0.75", "0.5", "", "-1.5", ""]
    assert read_csv([BATCH, BATCH.slice(1)]) == [FLAT, first, second, second]


@pytest.mark.parametrize(
    "text", ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\tx", "\rx", " =1", "＝1", '=HYPERLINK("a","b")']
)
def test_text_cannot_become_a_formula(text):
    for cells in (
        pa.array([text]),
        pa.array([text]).dictionary_encode(),
        pa.array([text], pa.large_string()),
    ):
        assert read_csv([pa.table({text: cells})]) == [["'" + text], ["'" + text]]


@pytest.mark.parametrize("text", ["-3", "-1.5e-3", "a=b", 'say "hi", twice', "two\nlines", "007"])
def test_other_text_is_written_as_it_is(text):
    assert read_csv([pa.table({text: [text]})]) == [[text], [text]]


def test_parquet_streams_a_group_for_each_batch():
    chunks = list(parquet_chunks([BATCH, BATCH.slice(1)]))
    table = pq.read_table(io.BytesIO(b"".join(chunks)))
    assert len(chunks) == 3 and all(chunks)
    assert table.column_names == FLAT
    assert table["probability_1"].to_pylist() == [0.75, 0, 0]


def test_json_has_null_for_what_is_not_finite():
    assert json_columns([BATCH.slice(0, 1), BATCH.slice(1)]) == {
        "label": [1, 0],
        "probabilities": [[0.25, 0.75], [1, 0]],
        "filtered_probabilities": [[0.5, None], None],
        "scores": [[-1.5], [2]],
        "log_density": [None, -0.1],
        "kept": {"label": ["a", None], "day": ["2024-01-02", None]},
    }


def test_json_rows_spell_times_in_iso_8601():
    table = pa.table(
        {"t": [datetime(2024, 1, 2, 3, 4, 5), datetime(2024, 1, 2, 0, 0, 0, 500)], "x": [None, 1.5]}
    )
    assert json_rows(table) == {
        "columns": ["t", "x"],
        "rows": [["2024-01-02T03:04:05Z", None], ["2024-01-02T00:00:00.000500Z", 1.5]],
    }
