"""Every kind of `data`, in fitting and in prediction."""

import datetime
import decimal
import io
import json

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import emserve
from emserve.client.payload import INLINE_CELLS, File, Inline, payload_of

FORMS = {
    "pandas": lambda frame: frame,
    "shuffled index": lambda frame: frame.set_axis(np.random.default_rng(0).permutation(len(frame))),
    "nullable": lambda frame: frame.convert_dtypes(),
    "objects": lambda frame: frame.astype(object),
    "polars": lambda frame: pl.DataFrame(frame.to_dict("list")),
    "array": lambda frame: frame.to_numpy(),
    "big-endian array": lambda frame: frame.to_numpy().astype(">f8"),
    "structured array": lambda frame: frame.to_records(index=False),
    "records": lambda frame: frame.to_dict("records"),
    "rows": lambda frame: list(frame.to_numpy()),
    "columns": lambda frame: frame.to_dict("list"),
    "bytes": lambda frame: frame.to_csv(index=False).encode(),
    "binary file": lambda frame: io.BytesIO(frame.to_parquet()),
    "text file": lambda frame: io.StringIO(frame.to_csv(index=False)),
    "reader": lambda frame: pa.table(frame).to_reader(max_chunksize=50),
}


@pytest.fixture(scope="module")
def frame(faithful):
    return pd.read_csv(faithful)


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_files_fit_and_predictions(client, geyser, frame, form):
    assert (
        client.fit(FORMS[form](frame), {"family": "gaussian_mixture", "n_components": 2}).result["parameters"]
        == geyser.result["parameters"]
    )
    assert geyser.predict(FORMS[form](frame)) == geyser.predictions()


def test_few_rows_go_inline_and_many_as_a_temporary_parquet_file(proxy, geyser, frame, no_new_datasets):
    model = emserve.Client(proxy.url).model(geyser.id)
    few = model.predict(frame)
    assert [route for route, _ in proxy.requests] == [f"POST /v1/fits/{geyser.id}/predict"]
    many = model.predict(np.tile(frame, (400, 1)))  # more rows than a JSON reply may have
    assert dict(proxy.requests)["POST /v1/datasets"].startswith(b"PAR1")
    np.testing.assert_allclose(many["probabilities"], np.tile(few["probabilities"], (400, 1)), rtol=1e-9)


@pytest.mark.parametrize(
    ("cell", "kind"),
    [
        (-1.2345678901234567e-300, Inline),
        ("x" * 40, Inline),
        ("x" * 60, File),
        ("語" * 10, File),
        (["x" * 60], File),
    ],
    ids=["float", "short", "long", "escaped", "list"],
)
def test_the_most_cells_go_inline_only_within_a_mebibyte(cell, kind):
    with payload_of([[cell]] * INLINE_CELLS, {}, may_inline=True) as payload:
        assert type(payload) is kind


@pytest.mark.parametrize(
    "data",
    [
        [{"eruptions": 2.0, "waiting": np.nan}],
        [{"eruptions": decimal.Decimal(2), "waiting": pd.NA, "at": datetime.datetime(2025, 1, 2)}],
        np.ma.masked_equal([[2.0, -1]], -1),
        pd.DataFrame({"eruptions": np.float32([2]), "waiting": pd.array([None], "Int64")}),
        pl.DataFrame({"eruptions": [2], "waiting": [float("nan")]}),
    ],
)
def test_each_librarys_missing_value_is_missing(geyser, data):
    expected = geyser.impute([[2, None]])["waiting"]
    assert 50 < expected[0] < 60
    assert geyser.impute(data)["waiting"] == expected


@pytest.mark.parametrize("n_rows", [3, 30_000])
@pytest.mark.parametrize("cell", [np.inf, "oops"])
def test_a_bad_cell_is_refused_with_its_row(geyser, n_rows, cell, no_new_datasets):
    frame = pd.DataFrame({"eruptions": 2.0, "waiting": [50, cell] + [60] * (n_rows - 2)})
    with pytest.raises(emserve.InvalidRequest, match=r"'waiting'.*row 2\b"):
        geyser.predict(frame)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([], "no rows"),
        (pd.DataFrame({"eruptions": []}), "no rows"),
        (np.ones((2, 2, 2)), "3 dimensions"),
        (np.ones((2, 3)), "3 values for 2 columns"),
        (np.ones((30_000, 3)), "3 values for 2 columns"),
        ({"eruptions": 2, "waiting": 50}, r"\[record\]"),
        ({"eruptions": [2], "waiting": [50, 60]}, "differ in length"),
        (pd.DataFrame([[1, 2]], columns=["a", "a"]), "'a'"),
        ([{"eruptions": 2, "wating": 50}], "no column 'waiting'"),
    ],
)
def test_what_is_no_table_for_the_model_is_refused(geyser, data, message):
    with pytest.raises(emserve.InvalidRequest, match=message):
        geyser.predict(data)


@pytest.mark.parametrize(
    ("kind", "opened"),
    [
        ("ParquetFile", lambda frame: pq.ParquetFile(io.BytesIO(frame.to_parquet()))),
        ("TextFileReader", lambda frame: pd.read_csv(io.StringIO(frame.to_csv()), chunksize=50)),
        ("JsonReader", lambda frame: pd.read_json(io.StringIO("{}"), lines=True, chunksize=50)),
        ("LazyFrame", lambda frame: pl.LazyFrame(frame.to_dict("list"))),
    ],
)
def test_data_of_another_kind_is_named_beside_the_kinds_that_work(geyser, frame, kind, opened):
    with pytest.raises(TypeError, match=f"`data` is a {kind}. Pass a path, bytes, a file object"):
        geyser.predict(opened(frame))


def test_a_named_or_dated_index_is_a_column(client, geyser, frame):
    rows = frame.head(3)
    assert geyser.predict(rows.rename_axis("id"), keep="id")["id"].tolist() == [0, 1, 2]
    days = pd.date_range("2025-03-01", periods=3)
    assert (geyser.predict(rows.set_axis(days), keep="index")["index"] == days).all()
    monthly = client.upload(rows.set_axis(pd.period_range("2025-01", periods=3, freq="M", name="month")))
    assert (monthly.columns[0]["name"], monthly.columns[0]["type"]) == ("month", "datetime")


def test_file_options_reach_the_reader(client, geyser, tmp_path):
    path = tmp_path / "odd.csv"
    path.write_text("eruptions;waiting\n2,125;-99\n")
    expected = geyser.predict([[2.125, None]])
    with pytest.raises(emserve.InvalidRequest, match="decimal"):
        geyser.predict(path)
    assert geyser.predict(path, decimal=",", missing=-99) == expected
    assert geyser.predict([[2.125, -99]], missing=["-99"]) == expected
    dataset = client.upload(path, decimal=",", missing="waiting:-99")
    assert geyser.predict(dataset) == expected
    assert "-99" in json.dumps([warning.detail for warning in dataset.warnings])
    with pytest.raises(emserve.InvalidRequest, match="at upload"):
        geyser.predict(dataset, decimal=",")


def test_every_warning_of_a_prediction_arrives(client):
    """They are more than the reply's header holds."""
    answers = np.random.default_rng(0).choice(["yes", "no"], (40, 30))
    fit = client.fit(answers, {"family": "latent_class", "n_components": 1})
    warnings = fit.predict([["maybe"] * 30]).warnings
    assert [warning.code for warning in warnings] == ["unseen_level"] * 30


def test_the_array_of_a_fit_predicts_whichever_of_its_columns_the_model_took(client, geyser, frame):
    array, expected = frame.to_numpy(), geyser.predictions()["log_density"]
    swapped = client.fit(array, {"family": "gaussian_mixture", "columns": ["x1", "x0"], "n_components": 2})
    np.testing.assert_allclose(swapped.predict(array)["log_density"], expected, atol=1e-2)
    numbered = np.insert(array, 1, np.arange(len(array)), axis=1)
    fit = client.fit(numbered, {"family": "gaussian_mixture", "n_components": 2})
    assert fit.predict(numbered) == fit.predict(array) == geyser.predictions()
    counted_from_one = client.fit(
        frame.set_axis(["x1", "x2"], axis=1), {"family": "gaussian_mixture", "n_components": 1}
    )
    with pytest.raises(emserve.InvalidRequest, match="3 values for 2 columns"):
        counted_from_one.predict(numbered)


def test_the_bins_of_a_cut_are_levels(client):
    dataset = client.upload(pd.cut(pd.Series([1, 7, None], name="bin"), [0, 5, 10]))
    assert (dataset.columns[0]["levels"], dataset.columns[0]["n_missing"]) == (["(0, 5]", "(5, 10]"], 1)


def test_a_folder_of_parquet_files_is_one_table_in_natural_order(geyser, frame, tmp_path):
    with pytest.raises(emserve.InvalidRequest, match="no Parquet files"):
        geyser.predict(tmp_path)
    for day, rows in ((2, frame[:100]), (10, frame[100:].astype(float))):
        (tmp_path / f"day={day}").mkdir()
        rows.to_parquet(tmp_path / f"day={day}/part.parquet", index=False)
    (tmp_path / "_SUCCESS").touch()
    assert geyser.predict(tmp_path) == geyser.predictions()
    assert geyser.predict(tmp_path, keep="day")["day"].tolist() == [2] * 100 + [10] * 172
    frame[["waiting"]].to_parquet(tmp_path / "day=2/other.parquet")
    with pytest.raises(emserve.InvalidRequest, match="has the column 'eruptions'"):
        geyser.predict(tmp_path)
    (tmp_path / "README.txt").write_text("Daily eruptions")
    with pytest.raises(emserve.InvalidRequest, match=r"README\.txt"):
        geyser.predict(tmp_path)


@pytest.mark.parametrize("partition_by", [None, "band"])
def test_a_folder_may_be_flat_or_repeat_its_keys_in_the_files(client, frame, tmp_path, partition_by):
    banded = pl.DataFrame(frame.to_dict("list")).with_columns(band=pl.col("waiting") // 30)
    banded.write_parquet(tmp_path if partition_by else tmp_path / "all.parquet", partition_by=partition_by)
    dataset = client.upload(tmp_path)
    assert (dataset.n_rows, [column["name"] for column in dataset.columns]) == (272, banded.columns)


def test_any_file_and_its_options_reach_the_service(proxy, tmp_path):
    (path := tmp_path / "survey.sav").write_bytes(b"$FL2\x00\xff")
    proxy.faults["POST /v1/datasets"] = [422]
    with path.open("rb") as file, pytest.raises(emserve.InvalidRequest):
        emserve.Client(proxy.url).upload(file, encoding="cp932", header_row="1-3")
    assert proxy.requests == [("POST /v1/datasets", path.read_bytes())]
    assert proxy.last_path == "/v1/datasets?name=survey.sav&encoding=cp932&header_row=1-3"
    with pytest.raises(emserve.InvalidRequest, match="already decoded"):
        emserve.fit(io.StringIO("a\n1\n"), encoding="cp932")
