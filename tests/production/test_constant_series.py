"""A stuck or idle metric has a flat forecast, and raises an alarm when it moves."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import emserve
from emserve.errors import InvalidRequest
from tests import engine

HOURS = np.datetime64("2024-01-01T00:00:00") + 3600 * np.arange(70)


def are_alarms(fit, values, **columns):
    rows = {"time": HOURS[60:][: len(values)], "y": values, **columns}
    resume = {"resume": True} if fit.result["model"]["family"] in ("hmm", "state_space") else {}
    return (fit.predict(rows, **resume)["p_value"] < 1e-6).tolist()


@pytest.mark.parametrize("value", [0, 72.3])
@pytest.mark.parametrize("family", ["state_space", "hmm", None])
def test_a_lone_constant_is_expected_and_a_change_is_an_alarm(family, value):
    fit = emserve.fit({"time": HOURS[:60], "y": np.full(60, value)}, family and {"family": family})
    assert "constant_column" in [each.code for each in fit.decisions]
    found = are_alarms(fit, [value, float(np.float32(value)), value + 1, value, value, value])
    # To a level that follows its series, the way back is a change too.
    assert found == [False, False, True, family == "state_space", False, False]
    if family:
        (ahead,) = fit.forecast(3)["sequences"]
        assert_allclose([ahead["lower"], ahead["upper"]], value, rtol=1e-4, atol=1e-8)


@pytest.mark.parametrize(
    "model",
    [
        {"family": "state_space", "trend": "level", "seasons": []},
        {"family": "hmm", "n_components": 2},
        {"family": "gaussian_mixture", "n_components": 2},
    ],
    ids=lambda model: model["family"],
)
def test_an_idle_group_is_not_judged_by_the_busy_ones(model):
    values = np.append(np.zeros(60), np.random.default_rng(0).normal(50, 20, 60))
    rows = {"time": np.tile(HOURS[:60], 2), "y": values, "device": np.repeat(["idle", "busy"], 60)}
    fit = emserve.fit(rows, model | {"group_column": "device"}, {"n_starts": 1, "tol": 1e-4})
    assert are_alarms(fit, [0, 40], device=["idle"] * 2) == [False, True]
    assert are_alarms(fit, [50, 40], device=["busy"] * 2) == [False, False]


@pytest.mark.parametrize(
    "model",
    [
        {"family": "gaussian_mixture", "covariance": ["diag", "full"]},
        {"family": "latent_class", "distributions": "gaussian"},
    ],
    ids=lambda model: model["family"],
)
def test_a_listed_constant_changes_no_class(model):
    rng = np.random.default_rng(0)
    rows = {"x": rng.normal(6.0 * (np.arange(120) % 2)), "y": np.full(120, 3.5)}
    fits = [
        emserve.fit(rows, model | {"columns": columns, "n_components": [1, 2]}, {"n_starts": 2})
        for columns in (["x", "y"], ["x"])
    ]
    assert fits[0].warnings == fits[1].warnings
    assert_allclose(*(fit.predict(rows)["probabilities"] for fit in fits), atol=1e-4)


def test_a_constant_does_not_stand_in_for_a_column_that_cannot_be_used():
    with pytest.raises(InvalidRequest, match="No column suits"):
        emserve.fit({"version": [1] * 30, "load": ["a", "b", "c"] * 10}, {"family": "state_space"})


@pytest.mark.parametrize("groups", [{}, {"group_column": "device"}], ids=["alone", "in a group"])
def test_a_refit_learns_a_constant_that_has_moved(groups):
    moving = np.random.default_rng(0).normal(5, 1, 60)
    rows = {"y": moving, "device": np.repeat(["a", "b"], 30)}
    stuck = np.where((rows["device"] == "a") | (not groups), 0, moving)
    model = {"family": "gaussian_mixture", "columns": ["y"], "n_components": 1, **groups}
    refit = engine.fit(rows, warm_start=engine.fit(rows | {"y": stuck}, model))
    assert refit.log_likelihood == pytest.approx(engine.fit(rows, model).log_likelihood)
