"""What a fit chose from its rows, when later rows cannot show it or contradict it."""

import numpy as np
import pandas as pd
import pytest

import emserve

QUICK = {"calibrate": False}


@pytest.mark.parametrize("family", ["hmm", "gaussian_mixture", "student_t_mixture", "latent_class"])
def test_an_update_follows_a_constant_that_moves(family):
    model = {"family": family, "n_components": 1}
    stuck = emserve.fit({"y": [5.0] * 60}, model, QUICK)
    y = 5 + np.random.default_rng(0).normal(size=60)
    update = emserve.fit({"y": y}, None, {"init": {"fit_id": stuck, "retain": 0.01}})
    assert "bound_violated" not in [each.code for each in update.warnings]
    assert update.runs()["initial_log_likelihood"][0] > -1000
    afresh = emserve.fit({"y": y}, model, QUICK)
    assert update.result["log_likelihood"] == pytest.approx(afresh.result["log_likelihood"], abs=0.5)


def test_a_regression_passes_on_the_zone_that_its_rows_showed():
    local = pd.date_range("2025-10-05", periods=24 * 42, freq="h", tz="Europe/Berlin")
    y = 5 * np.sin(local.hour / 24 * 2 * np.pi) + np.random.default_rng(0).normal(0, 0.3, len(local))
    log = pd.DataFrame({"t": local.tz_convert("UTC"), "y": y})
    model = {"family": "regression_mixture", "response_column": "y", "seasons": ["1d"], "n_components": 1}
    fit = emserve.fit(log, model, QUICK)
    refit = emserve.fit(log[-168:], None, {"init": {"fit_id": fit}})
    assert fit.result["model"]["time_zone"] == refit.result["model"]["time_zone"] == "Europe/Berlin"
    assert np.std(refit.predict(log[:168])["mean"] - log["y"][:168]) < 0.4
