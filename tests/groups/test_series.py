"""Sequences in groups: live state, forecasts and imputation."""

from functools import cache

import numpy as np
import pytest
from numpy.testing import assert_allclose

from emserve.errors import InvalidRequest
from tests import engine

MODEL = {"family": "hmm", "n_components": 2, "columns": ["x"], "covariance": "diag", "time_column": "t"}
LEVELS = {"a": 0, "b": 100, "tiny": 50}


def steps(first, counts, seed=0):
    rng = np.random.default_rng(seed)
    unit = np.array(list(counts)).repeat(list(counts.values()))
    t = np.concatenate([np.arange(first, first + count) for count in counts.values()])
    x = [LEVELS.get(name, 0) for name in unit] + 5 * (t // 10 % 2) + rng.normal(size=len(t))
    return {"unit": unit, "t": t, "x": x}


@cache
def fits():
    data = steps(0, {"a": 80, "b": 80, "tiny": 3})
    alone = engine.fit({name: data[name][data["unit"] == "b"] for name in ("t", "x")}, MODEL, n_starts=2)
    return engine.fit(data, MODEL | {"group_column": "unit"}, n_starts=2), alone


def scored(fitted, rows, resume):
    predictions = fitted.model.predict(engine.table_of(rows), resume=resume)
    return next(iter(list(predictions.batches)))["log_density"].to_pylist(), predictions.state


def test_a_state_carries_every_group_on():
    fitted, alone = fits()
    rows = steps(80, {"b": 2, "new": 2, "a": 2}, seed=1)
    whole, _ = scored(fitted, rows, True)
    first, state = scored(fitted, {name: cells[::2] for name, cells in rows.items()}, True)
    second, _ = scored(fitted, {name: cells[1::2] for name, cells in rows.items()}, state)
    assert_allclose(np.column_stack([first, second]).ravel(), whole)
    assert_allclose(whole[:2], scored(alone, {"t": rows["t"][:2], "x": rows["x"][:2]}, True)[0])
    forecast = fitted.model.forecast(1, resume=state)["sequences"]
    assert [(each["group"], each["pooled"]) for each in forecast] == [
        ("a", False),
        ("b", False),
        ("new", True),
    ]
    for broken in (state | {"groups": {"a": 3}}, state | {"groups": {"a": state["groups"]["b"]}}, {}):
        with pytest.raises(InvalidRequest, match="state"):
            scored(fitted, rows, broken)


def test_each_group_is_forecast_by_its_own_model():
    fitted, alone = fits()
    forecast = fitted.model.forecast(3)["sequences"]
    assert [(each["sequence"], each["pooled"]) for each in forecast] == [
        ("a", False),
        ("b", False),
        ("tiny", True),
    ]
    assert_allclose(forecast[1]["mean"], alone.model.forecast(3)["sequences"][0]["mean"])


def test_gaps_are_filled_and_samples_drawn_by_group():
    model = fits()[0].model
    rows = engine.table_of({"unit": ["b", "a"], "t": [80, 80], "x": [np.nan, np.nan]})
    assert_allclose(model.impute(rows, resume=True)["x"].to_pylist(), [102.5, 2.5], atol=3.5)
    drawn = model.sample(60, seed=0).to_pydict()
    assert len(drawn["x"]) == 60
    assert all(abs(x - LEVELS[unit]) < 12 for unit, x in zip(*drawn.values(), strict=True) if unit != "tiny")


def test_series_that_are_searched_together_get_the_models_of_separate_fits(monkeypatch):
    monkeypatch.setattr("emserve.fitting.groups.cost.FEW_GROUPS", 2)
    rng = np.random.default_rng(0)
    t = np.arange(48)
    series = {
        "seasonal": 5 * np.sin(t * np.pi / 2) + rng.normal(size=48),
        "walk": 1e4 * rng.normal(size=48).cumsum(),
        "rising": np.where(t == 7, np.nan, t / 100 + rng.normal(size=48) / 100),
        "stuck": np.ones(48),
    }
    data = {"unit": np.repeat(list(series), 48), "t": np.tile(t, 4), "x": np.concatenate([*series.values()])}
    model = {"family": "state_space", "columns": ["x"], "time_column": "t", "transforms": {}}
    fitted = engine.fit(data, model | {"group_column": "unit"})
    engine.assert_bound(fitted)
    assert fitted.result["n_passes"] < 10  # each started at its optimum
    assert not fitted.groups["stuck"]["pooled"]
    forecasts = {each["group"]: each["mean"] for each in fitted.model.forecast(4)["sequences"]}
    for name in ("seasonal", "walk", "rising"):
        alone = engine.fit({"t": t, "x": series[name]}, model)
        assert fitted.groups[name]["log_likelihood"] == pytest.approx(alone.log_likelihood, abs=1e-3)
        assert_allclose(
            forecasts[name], alone.model.forecast(4)["sequences"][0]["mean"], rtol=1e-2, atol=1e-2
        )
