"""What a model does in production is alike as JSON, in the client, offline and in the shell."""

import io
import json

import pandas as pd
import pytest

import emserve
from tests.client.test_commands import run
from tests.service.helpers import problem

ROWS = [
    {"eruptions": 3.1, "waiting": 900},
    {"eruptions": "long", "waiting": 70},
    {"eruptions": None, "waiting": 54},
]
ONE_START = {"n_starts": 1}


@pytest.fixture(autouse=True)
def service_url(embedded_service, monkeypatch):
    monkeypatch.setenv("EMSERVE_URL", embedded_service.url)


@pytest.fixture(scope="module")
def calibrated(client, faithful):
    return client.fit(faithful, {"n_components": 2, "covariance": "full"}, ONE_START | {"calibrate": True})


@pytest.fixture(scope="module")
def chain(client, faithful):
    return client.fit(faithful, {"family": "hmm", "n_components": 2, "covariance": "diag"}, ONE_START)


@pytest.fixture
def post(embedded_service):
    def send(fit, route, rows, **fields):
        content = json.dumps({"data": {"rows": rows}, **fields})
        return embedded_service.http.post(f"/v1/fits/{fit.id}/{route}", content=content)

    return send


def test_a_prediction_is_the_same_everywhere(calibrated, post, tmp_path):
    fields = post(calibrated, "predict?explain=2&on_error=null", ROWS).json()
    served = calibrated.predict(ROWS, explain=2, on_error="null")
    assert served == emserve.load(calibrated.export(tmp_path / "m")).predict(ROWS, explain=2, on_error="null")
    assert (fields["explanations"], fields["row_errors"]) == (served.explanations, served.row_errors)
    assert (
        fields["p_value"] == served.to_arrow()["p_value"].to_pylist() and fields["probabilities"][1] is None
    )
    assert (
        fields["p_value"][0] < 1e-9 < 0.1 < fields["p_value"][2]
        and fields["explanations"][0][0]["value"] == 900
    )

    (file := tmp_path / "rows.csv").write_text("eruptions,waiting\n3.1,900\nlong,70\n" + "2,54\n" * 20)
    shown = run("predict", calibrated.id, file, "--explain", 1, "--on-error", "null").stdout
    frame = pd.read_csv(io.StringIO(shown))
    assert (frame["explanation_0_column"][0], frame["error_code"][1]) == ("waiting", "stray_value")


def test_rows_that_no_table_can_hold_fail_alone(calibrated, post):
    rows = [[3, 70], [3], {"waiting": 1}, [[3], 70], [float("nan"), 70], [2, 54]]
    fields = post(calibrated, "predict?on_error=null", rows).json()
    assert [error["code"] for error in fields["row_errors"]] == [
        "ragged_row",
        "bad_row",
        "nested_value",
        "bad_cell",
    ]
    assert [label is None for label in fields["label"]] == [False, True, True, True, True, False]
    assert problem(post(calibrated, "predict?on_error=skip", rows), 422)["field"] == "on_error"
    assert problem(post(calibrated, "predict?explain=-1", rows), 422)["field"] == "explain"


def test_a_state_passes_between_json_the_client_an_export_and_the_shell(
    chain, calibrated, client, faithful, post, tmp_path
):
    rows, offline = [[2, 54], [4.5, 80], [3, 66], [3.2, 68]], emserve.load(chain.export(tmp_path / "m"))
    state = post(chain, "predict", rows[:1], **{"continue": True}).json()["state"]
    state = offline.predict(rows[2:3], resume=chain.predict(rows[1:2], resume=state).state).state
    (tmp_path / "state").write_text(json.dumps(state))
    (tmp_path / "row.csv").write_text("eruptions,waiting\n3.2,68\n")
    run("predict", chain.id, tmp_path / "row.csv", "--state", tmp_path / "state")
    (found,) = json.loads((tmp_path / "state").read_text())["states"]["log_filtered"]
    assert [found] == [
        pytest.approx(each) for each in chain.predict(rows, resume=True).state["states"]["log_filtered"]
    ]

    other = client.fit(faithful, {"family": "hmm", "n_components": 2, "covariance": "tied"}, ONE_START)
    assert (
        problem(post(other, "predict", rows, **{"continue": state}), 422, "state_of_another_fit")["field"]
        == "continue"
    )
    problem(post(calibrated, "predict", rows, **{"continue": state}), 422, "unsupported")


def test_an_evaluation_is_the_same_everywhere(calibrated, chain, faithful, post, tmp_path):
    served = calibrated.evaluate(faithful, against=chain)
    assert served["log_likelihood_per_row"] * 272 == pytest.approx(calibrated.result["log_likelihood"])
    assert served["against"]["fit_id"] == chain.id and served["against"]["difference"] < 0
    ours, theirs = calibrated.export(tmp_path / "a"), chain.export(tmp_path / "b")
    anonymous = served | {"fit_id": None, "against": served["against"] | {"fit_id": None}}
    assert emserve.load(ours).evaluate(faithful, against=emserve.load(theirs)) == anonymous
    shown = json.loads(run("evaluate", "--export", ours, faithful, "--against", theirs, "--json").stdout)
    assert shown["against"] == anonymous["against"]
    assert "No drift found." in run("evaluate", calibrated.id, faithful, "--against", chain.id).stdout
    assert problem(post(calibrated, "evaluate", ROWS[:1], against="unknown"), 404)["field"] == "against"


def test_promotion_and_metadata_in_the_shell(calibrated, chain, client, faithful):
    run("alias", "promoted", calibrated.id)
    assert calibrated.id in run("alias", "promoted", chain.id, "--if-fit-id", chain.id, code=2).stderr
    shown = run("alias", "promoted", chain.id, "--if-fit-id", calibrated.id).stdout
    assert shown.split()[1::2] == [chain.id, calibrated.id]

    flags = ["-k", 1, "--metadata", "team=a=b", "--model", "columns=waiting,eruptions", "--json"]
    fit = json.loads(run("fit", faithful, *flags).stdout)
    assert fit["model"]["columns"] == ["waiting", "eruptions"]
    assert [each["id"] for each in json.loads(run("fits", "--metadata", "team=a=b", "--json").stdout)] == [
        fit["id"]
    ]
