"""Many small groups, which run together and are scored together."""

from functools import cache

import numpy as np
import pytest
from numpy.testing import assert_allclose

from emserve.prediction.groups.evaluation import evaluate
from emserve.prediction.groups.model import model_of_group
from emserve.tables.table import SAMPLE_ROWS
from tests import engine
from tests.groups.test_separate import MIXTURE, devices

SIZES = [*range(80, 200, 4), 5]
STUCK, GAPPY, SMALL = 9, 10, 8 + 30


@cache
def fleet():
    data = devices(SIZES)
    data["y"][data["device"] == STUCK] = 2.0
    data["y"][np.flatnonzero(data["device"] == GAPPY)[:9]] = np.nan
    data["x"] = np.exp(data["x"] / 4)
    return data, engine.fit(data, MIXTURE | {"transforms": {"x": "log"}}, calibrate=True)


def fresh(n_each, seed):
    data = devices([n_each] * 30, seed)
    data["y"][data["device"] == STUCK] = 2.0
    return data | {"x": np.exp(data["x"] / 4)}


def rows_of(data, group):
    return {name: cells[data["device"] == group] for name, cells in data.items() if name != "device"}


def test_a_batch_reaches_the_optima_of_separate_fits():
    data, fitted = fleet()
    engine.assert_bound(fitted)
    assert [name for name, row in fitted.groups.items() if row["pooled"]] == [str(SMALL)]
    assert "constant_column" in [each["code"] for each in fitted.groups[str(STUCK)]["warnings"]]
    for group in (8, GAPPY, 25):
        assert "layout" not in fitted.groups[str(group)]["document"]  # it was in the batch
        alone = engine.fit(rows_of(data, group), fitted.result["model"] | {"group_column": None}, n_starts=6)
        assert fitted.groups[str(group)]["log_likelihood"] == pytest.approx(alone.log_likelihood, abs=1e-3)
    high = np.argmax(fitted.parameters["means"], axis=0)[0]
    for name in fitted.groups:
        assert np.argmax(model_of_group(fitted.model, name).parameters["means"], axis=0)[0] == high
    assert sum(fitted.predict()["log_density"]) == pytest.approx(fitted.log_likelihood)


def test_one_call_scores_rows_as_their_own_models_do():
    _, fitted = fleet()
    rows = fresh(3, seed=1)
    rows["y"][:4] = np.nan
    rows["y"][4:8] += [3, 6, 50, 1e6]
    together, one_by_one = fitted.predict(rows), fitted.predict(rows, explain=1)
    for name in ("label", "probabilities", "log_density", "p_value", "pooled"):
        assert_allclose(together[name], one_by_one[name], rtol=1e-7, atol=1e-200, err_msg=name)


def test_fresh_rows_alarm_at_about_the_nominal_rate():
    rows = fresh(300, seed=2)
    p_values = np.array(fleet()[1].predict(rows)["p_value"])[rows["device"] != STUCK]
    assert 0.005 < np.mean(p_values < 0.01) < 0.02


def test_drift_names_the_groups_that_drifted():
    model, rows = fleet()[1].model, fresh(80, seed=3)
    assert not evaluate(model, engine.table_of(rows))["drifted"]
    rows["y"][rows["device"] == 20] += 2
    found = evaluate(model, engine.table_of(rows), against=model.pooled)
    assert found["drifted"]
    assert [(each["group"], each["columns"]) for each in found["drifted_groups"]] == [("20", ["y"])]
    gains = np.subtract(
        fleet()[1].predict(rows)["log_density"],
        next(model.pooled.predict(engine.table_of(rows)).batches)["log_density"].to_numpy(),
    )
    assert found["against"]["difference"] == pytest.approx(gains.mean())
    assert found["against"]["standard_error"] == pytest.approx(gains.std() / np.sqrt(len(gains)), rel=0.02)


def test_each_group_chooses_its_size_and_keeps_it_in_a_refit():
    data = devices([90] * 18)
    is_single = data["device"] < 12
    data["x"][is_single] = np.random.default_rng(1).normal(size=is_single.sum())
    fitted = engine.fit(data, MIXTURE | {"n_components": [1, 2], "covariance": "diag"}, calibrate=True)
    sizes = [1] * 4 + [2] * 14
    assert [row["n_components"] for row in fitted.groups.values()] == sizes
    assert fitted.predict({"device": [8], "x": [0.0], "y": [0.0]})["probabilities"] == [[1.0, 0.0]]
    data["device"][data["device"] == 9] = 99
    refit = engine.fit(data, None, fitted, calibrate=False)
    assert [row["n_components"] for row in refit.groups.values()] == [*sizes[1:], 1]
    assert refit.log_likelihood == pytest.approx(fitted.log_likelihood)


def test_any_mixture_runs_in_a_batch():
    data = devices([60] * 17)
    data["count"] = np.random.default_rng(2).poisson(np.where(data["x"] > 3, 9, 2))
    model = MIXTURE | {"family": "latent_class", "distributions": {"x": "gaussian", "count": "poisson"}}
    model["columns"] = ["x", "count"]
    fitted = engine.fit(data, model, n_starts=3)
    assert "layout" not in fitted.groups["11"]["document"]
    alone = engine.fit(rows_of(data, 11), model | {"group_column": None}, n_starts=3)
    assert fitted.groups["11"]["log_likelihood"] == pytest.approx(alone.log_likelihood, abs=1e-3)


def test_a_mixed_table_with_no_family_runs_and_is_scored_together():
    data = devices([70] * 17)
    rng = np.random.default_rng(3)
    data["mode"] = np.where(rng.random(len(data["x"])) < np.where(data["x"] > 3, 0.9, 0.2), "on", "off")
    data["mode"][data["device"] == 9] = "on"
    data["y"][:20] = -999
    data["y"][data["device"] == 10] = np.nan
    colours = rng.integers(3, size=len(data["x"]))
    data |= {f"colour_{name}": 1 * (colours == place) for place, name in enumerate(["red", "green", "blue"])}
    fitted = engine.fit(data, {"group_column": "device", "n_components": 2}, calibrate=True, n_starts=4)
    assert fitted.result["model"]["prior"] == "weak"
    assert all("layout" not in row["document"] for row in fitted.groups.values())
    assert {"missing_codes", "dummies_joined"} <= fitted.decisions.keys()
    assert "no value in 'y'" in fitted.groups["10"]["warnings"][-1]["detail"]
    own = model_of_group(fitted.model, "12").document.model
    alone = engine.fit(rows_of(data, 12), own, n_starts=4)
    assert fitted.groups["12"]["log_likelihood"] == pytest.approx(alone.log_likelihood, abs=1e-2)
    rows = {name: cells[:40].tolist() for name, cells in data.items()}
    rows["mode"][-1] = "broken"
    together, one_by_one = fitted.predict(rows), fitted.predict(rows, explain=1)
    assert (fitted.model.stack._kind_of >= 0).sum() == 17
    for name in ("label", "probabilities", "log_density", "p_value"):
        assert_allclose(together[name], one_by_one[name], rtol=1e-7, err_msg=name)


def test_a_group_that_collapses_gets_the_prior_in_its_batch():
    data = devices([60] * 17 + [10])
    data["x"][np.flatnonzero(data["device"] == 25)[0]] = 1e3
    fitted = engine.fit(data, MIXTURE | {"covariance": "full"}, n_starts=3)
    last = fitted.groups["25"]
    assert "layout" not in last["document"]
    assert [each["code"] for each in last["warnings"]] == ["prior_used"]
    engine.assert_bound(fitted)


def test_batches_have_every_row_and_do_not_depend_on_sharing(monkeypatch):
    monkeypatch.setattr("emserve.fitting.groups.cost.MOST_GROUPS", 16)
    monkeypatch.setattr("emserve.fitting.groups.fitter.SHARED_SLICE", 0.0)
    size = SAMPLE_ROWS // 12  # a batch is then larger than a table's sample
    data, model = devices([size] * 18), MIXTURE | {"n_components": 1, "covariance": "full"}
    alone, shared = engine.fit(data, model), engine.fit(data, model, workers=2, through_bytes=True)
    assert [(row["n_rows"], "layout" in row["document"]) for row in alone.groups.values()] == [
        (size, False)
    ] * 18
    assert shared.result == alone.result
    assert shared.model.groups == alone.model.groups


def test_a_large_fleet_has_the_pooled_model_of_the_same_request_without_groups():
    data = devices([SAMPLE_ROWS // 16] * 17)
    model = MIXTURE | {"n_components": [1, 2], "columns": ["x", "y"]}
    fitted, alone = engine.fit(data, model), engine.fit(data, model | {"group_column": None})
    for name in ("weights", "means", "variances"):
        assert_allclose(fitted.parameters[name], alone.parameters[name], rtol=0.01, atol=0.01)
    assert engine.plan(engine.table_of(data), model).search_options.slow_tol
    assert not engine.plan(engine.table_of(data), model, tol=1e-9).search_options.slow_tol


def test_a_named_tolerance_holds_for_a_large_fleets_pooled_model():
    rng = np.random.default_rng(0)
    data = {"device": np.arange(20).repeat(1100).astype(str), "x": rng.normal(size=22_000)}
    model = {"family": "gaussian_mixture", "n_components": 2, "group_column": "device"}
    assert engine.plan(data, model).search_options.slow_tol > 0
    open_size = engine.plan(data, model | {"n_components": "auto"})
    assert open_size.search_options.grid.sizes[-1] == 7 < open_size.grid.sizes[-1]
    assert engine.plan(data, model, tol=1e-8).search_options.slow_tol == 0
