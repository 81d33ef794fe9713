"""An export answers exactly as the service does, for every family."""

import json
import pickle

import numpy as np
import pandas as pd
import pytest

import emserve
from emserve.client import payload
from emserve.families.registry import FAMILIES


class Example:
    def __init__(self, client, request, folder):
        self.frame = pd.DataFrame(request["data"]["rows"], columns=request["data"].get("columns"))
        self.file = folder / "rows.csv"
        self.frame.to_csv(self.file, index=False)
        self.fit = client.fit(self.frame, request["model"], request.get("options"))
        self.offline = emserve.load(self.fit.export(folder / "model.json"))
        self.is_sequence = FAMILIES[request["model"]["family"]].unit == "sequence"
        self.resume = {"resume": False} if self.is_sequence else {}

    def agree(self, method, *arguments, **keywords):
        """Asserts the same answer or the same refusal from both, and returns it."""

        def answer(model):
            try:
                return getattr(model, method)(*arguments, **keywords)
            except emserve.InvalidRequest as error:
                return error.code, error.detail

        served, offline = answer(self.fit), answer(self.offline)
        assert type(served) is type(offline)
        if isinstance(served, emserve.Table):
            assert served.to_records() == offline.to_records()
            assert (served, served.warnings) == (offline, offline.warnings)
        elif isinstance(served, dict):
            np.testing.assert_equal(served | {"fit_id": None}, offline | {"fit_id": None})
        else:
            assert served == offline
        return served


@pytest.fixture(scope="module", params=FAMILIES)
def example(request, client, tmp_path_factory):
    return Example(client, FAMILIES[request.param].example_request(), tmp_path_factory.mktemp("export"))


def test_predictions_agree_on_frames_records_and_files(example):
    for data in (example.frame, example.frame.to_dict("records"), example.file):
        found = example.agree("predict", data, keep=example.frame.columns[0], **example.resume)
        assert np.isfinite(found["log_density"]).all()


def test_a_table_has_every_field_of_the_apis_json(example, embedded_service):
    fields = embedded_service.get(f"/v1/fits/{example.fit.id}/predictions")
    table = example.fit.predictions()
    assert table.state == fields.get("state")
    for name in fields.keys() - {"fit_id", "warnings", "state"}:
        np.testing.assert_array_equal(table[name], np.array(fields[name], table[name].dtype), strict=True)


def test_an_array_means_the_same_columns_whatever_its_size(example, monkeypatch):
    array = example.frame[example.offline._input_columns()].to_numpy()
    inline = example.agree("predict", array, **example.resume)
    monkeypatch.setattr(payload, "INLINE_CELLS", 0)
    uploaded = example.agree("predict", array, **example.resume)
    assert inline == uploaded if isinstance(inline, emserve.Table) else inline[0] == uploaded[0]


def test_rows_with_missing_agree(example):
    incomplete = example.frame.copy()
    incomplete[example.offline._input_columns()[-1]] = incomplete[example.offline._input_columns()[-1]].mask(
        incomplete.index % 3 == 1
    )
    assert isinstance(example.agree("predict", incomplete, **example.resume), emserve.Table)
    example.agree("impute", incomplete, **example.resume)


def test_samples_summaries_and_parameters_agree(example):
    example.agree("sample", 20, seed=3)
    assert example.agree("summary")["n_rows"] == example.fit.result["n_rows"]
    np.testing.assert_equal(example.offline.parameters, example.fit.parameters)


def test_forecasts_and_continuations_agree(example):
    forecast = example.agree("forecast", 4, coverage=0.8)
    example.agree("forecast", 2, example.frame, resume=False)
    for resume in (True, None):
        example.agree("predict", example.frame.tail(2), resume=resume)
    if example.is_sequence:
        assert forecast["sequences"][0]["upper"].shape == (4, len(forecast["columns"]))
    else:
        assert forecast[0] == "unsupported"


def test_a_loaded_model_pickles_and_exports_again(geyser, faithful, tmp_path):
    first = geyser.export(tmp_path / "first.json")
    model = pickle.loads(pickle.dumps(emserve.load(first)))
    assert model.predict(faithful) == geyser.predictions()
    assert model.export(tmp_path / "second.json").read_bytes() == first.read_bytes()


def test_bad_arguments_are_refused_offline_too(client, geyser, faithful, tmp_path):
    model = emserve.load(geyser.export(tmp_path / "model.json"))
    with pytest.raises(emserve.InvalidRequest, match="`n`"):
        model.sample(0)
    with pytest.raises(emserve.InvalidRequest, match="`decimal`"):
        model.predict(faithful, decimal=";")
    with pytest.raises(emserve.InvalidRequest, match="offline"):
        model.predict(client.upload(faithful))


def test_what_is_no_export_is_refused(geyser, tmp_path):
    path = geyser.export(tmp_path / "model.json")
    document = json.loads(path.read_text())
    for text in ("a,b", "[]", path.read_text()[:-9], json.dumps(document | {"layout": None})):
        path.write_text(text)
        with pytest.raises(emserve.InvalidRequest, match="not a model"):
            emserve.load(path)
    path.write_text(json.dumps(document | {"version": 99}))
    with pytest.raises(emserve.InvalidRequest, match="Upgrade"):
        emserve.load(path)
