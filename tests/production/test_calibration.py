"""p-values against distributions whose tails are known."""

from itertools import product

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import signal, stats

import emserve
from emserve.em.model import unsupported
from emserve.families.mixture import Mixture
from emserve.fitting.analyses import calibration, folds
from emserve.fitting.analyses.held_out import run_length
from emserve.prediction.survival import Survival
from tests import engine

ONE = {"n_components": 1, "covariance": "full"}


def test_the_tail_of_a_gamma_sample_is_right_far_beyond_the_sample():
    truth, shares = stats.gamma(5, loc=30), np.array([0.5, 1e-2, 1e-4, 1e-7])
    survival = Survival.fit(truth.rvs(20_000, random_state=0), 5)
    assert_allclose(survival.log_share(truth.isf(shares)), np.log(shares), rtol=0.06)


def test_a_value_that_repeats_keeps_about_its_whole_share():
    survival = Survival.fit(np.array([1.0, 2.0, 9.0]), 1, np.array([900.0, 60, 40]))
    assert_allclose(np.exp(survival.log_share(np.array([1, 2, 9]))), [1, 0.1, 0.04], rtol=0.15)


@pytest.fixture(scope="module")
def gaussian():
    rng = np.random.default_rng(0)
    mixing = rng.normal(size=(4, 4)) * [1, 1000, 0.001, 5]
    return emserve.fit(rng.normal(size=(4000, 4)) @ mixing, ONE), mixing


@pytest.mark.parametrize("observed", [[0, 1, 2, 3], [0, 2, 3], [1, 2], [2]])
def test_a_gaussians_p_value_is_the_chi_square_tail_of_the_observed_cells(gaussian, observed):
    fit, mixing = gaussian
    shares, rows = np.array([0.5, 0.05, 1e-3, 1e-6]), np.full((4, 4), np.nan)
    direction = np.linalg.cholesky((mixing.T @ mixing)[np.ix_(observed, observed)])[:, 0]
    rows[:, observed] = np.sqrt(stats.chi2.isf(shares, len(observed)))[:, None] * direction
    found = fit.predict(rows)
    assert_allclose(np.log(found["p_value"]), np.log(shares), rtol=0.25)
    assert_allclose(fit.predict(rows[2:3])["p_value"], found["p_value"][2], rtol=1e-9)
    assert not found.warnings


def test_a_wild_reading_beside_a_blank_is_an_alarm_and_an_empty_row_is_none(gaussian):
    wild, empty = gaussian[0].predict([[900, None, 0, 0], [None] * 4])["p_value"]
    assert 0 < wild < 1e-100 and empty == 1


def test_overfitting_does_not_raise_the_rate_of_false_alarms():
    rng = np.random.default_rng(0)
    rows, fresh = rng.normal(size=(300, 40)), rng.normal(size=(4000, 40))
    trusting = emserve.fit(rows, ONE, {"calibrate": False}).predict(fresh)
    assert np.mean(trusting["p_value"] < 0.05) > 0.15
    assert [warning.code for warning in trusting.warnings] == ["not_calibrated"]
    found = emserve.fit(rows, ONE).predict(fresh)
    assert 0.02 < np.mean(found["p_value"] < 0.05) < 0.08


def test_very_many_patterns_of_missing_cells_keep_the_rate():
    rng = np.random.default_rng(0)
    mixing = rng.normal(size=(14, 14)) * 10 ** rng.uniform(-3, 3, 14)
    rows = rng.normal(size=(5000, 14)) @ mixing
    fit, fresh = emserve.fit(rows[:2000], ONE), rows[2000:]
    fresh[rng.permuted(np.tile(np.arange(14) < 4, (3000, 1)), axis=1)] = np.nan
    p_values, exact = fit.predict(fresh)["p_value"], []
    for row in fresh[:300]:
        own = mixing[:, observed := ~np.isnan(row)]
        exact.append(stats.chi2.logsf(row[observed] @ np.linalg.solve(own.T @ own, row[observed]), 10))
    assert np.corrcoef(np.log(p_values[:300]), exact)[0, 1] > 0.98
    assert np.mean(p_values < 0.05) == pytest.approx(0.05, abs=0.02)


def test_a_table_of_counts_gives_each_pattern_the_share_of_those_as_rare():
    patterns = np.array(list(product([0, 1], repeat=3)))
    shares = np.where(patterns, [0.5, 0.2, 0.05], [0.5, 0.8, 0.95])[:, 1:].prod(axis=1) * np.where(
        patterns[:, 0], 0.4, 0.6
    )
    table = {name: np.where(cells, "yes", "no") for name, cells in zip("abc", patterns.T, strict=True)}
    model = {"family": "latent_class", "n_components": 1, "weight_column": "n"}
    fit = emserve.fit(table | {"n": np.round(20_000 * shares)}, model)
    assert_allclose(
        fit.predict(table)["p_value"], [shares[shares <= share].sum() for share in shares], rtol=0.2
    )


def test_a_few_sequences_of_one_length_still_raise_alarms():
    def series(seed):
        rng = np.random.default_rng(seed)
        y = signal.lfilter([1], [1, -0.6], rng.normal(size=(10, 100)))
        return {"unit": np.arange(10).repeat(100), "y": y.ravel(), "noise": rng.normal(size=1000)}

    model = {"family": "state_space", "n_components": 1, "sequence_column": "unit"}
    fit, fresh = emserve.fit(series(0), model), series(10)
    fresh["y"][550] += 20
    p_values = fit.predict(fresh)["p_value"]
    assert p_values[550] < 1e-10 and 0.003 < np.mean(p_values < 0.01) < 0.03


def test_folds_survive_checkpoints():
    rows = np.random.default_rng(0).normal(size=(60, 2))
    plain, saved = (
        engine.fit(rows, ONE, through_bytes=each, calibrate=True).model.document for each in (False, True)
    )
    assert plain.calibration and plain.calibration == saved.calibration


@pytest.mark.parametrize(("n", "options"), [(200, {"max_seconds": 1e-6}), (6, {})])
def test_a_fit_that_cannot_be_calibrated_says_so_and_trusts_its_model(n, options):
    rows = np.random.default_rng(0).normal(size=(n, 1))
    fit = emserve.fit(rows, ONE, options)
    assert "not_calibrated" in [warning.code for warning in fit.warnings]
    assert fit.predict(rows.mean() + 1.96 * rows.std(keepdims=True))["p_value"] == pytest.approx(
        0.05, rel=0.2
    )


def slow_sensor(seed, n=1000):
    noise = np.random.default_rng(seed).normal(size=(n + 300, 3))
    return signal.lfilter([np.sqrt(1 - 0.98**2)], [1, -0.98], noise, axis=0)[300:]


def copied_rows(seed):
    rng = np.random.default_rng(seed)
    return rng.permutation(rng.normal(size=(100, 3)).repeat(8, axis=0))


@pytest.mark.parametrize("training_rows", [slow_sensor, copied_rows])
def test_rows_that_depend_on_each_other_keep_the_rate_and_do_not_drift(training_rows):
    model = {"family": "gaussian_mixture", "n_components": 5, "covariance": "full"}
    fresh, rates = np.random.default_rng(99).normal(size=(5000, 3)), []
    for seed in range(4):
        fit = emserve.fit(training_rows(seed), model, {"n_starts": 1, "tol": 1e-5})
        rates.append(np.mean(fit.predict(fresh)["p_value"] < 0.01))
        assert not fit.evaluate(training_rows(seed + 10))["drifted"]
    assert 0.002 < np.mean(rates) < 0.025


@pytest.mark.parametrize("correlation", [0, 0.9])
def test_the_length_of_a_run_follows_from_all_the_scores(correlation):
    noise = np.random.default_rng(0).normal(size=(20, 2000))
    scores = np.exp(signal.lfilter([1], [1, -correlation], noise))
    expected = (1 + correlation**2) / (1 - correlation**2)
    assert np.quantile(list(map(run_length, scores)), [0.1, 0.9]) == pytest.approx(expected, rel=0.35)


def test_a_table_that_is_only_sorted_is_not_taken_for_a_series():
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(600, 3)) + 6 * np.arange(3).repeat(200)[:, None]
    assert engine.plan(rows, ONE).dependence is None
    assert engine.plan(rows[np.argsort(rows[:, 0])], ONE).dependence is None
    assert engine.plan((rows > 6).astype(int), {"family": "latent_class"}).dependence is None
    by_minute = np.datetime64("2025-03-01T00:00:00") + 60 * np.arange(600)
    assert engine.plan({"time": by_minute, "x": rng.normal(size=600)}, ONE).dependence == "order"


def test_folds_in_one_batch_equal_folds_in_turn(monkeypatch):
    rows = np.random.default_rng(0).normal(size=(120, 3))
    rows[::7, 0] = np.nan
    model = {"n_components": 2, "covariance": "full", "noise_component": True}
    curves = []
    for is_batched in (True, False):
        monkeypatch.setattr(folds, "shares_one_e_step", lambda family, answer=is_batched: answer)
        curves.append(
            engine.fit(rows, model, n_starts=1, calibrate=True).model.document.calibration["held_out"]
        )
    assert_allclose(curves[0][-1]["values"], curves[1][-1]["values"], rtol=1e-4, atol=1e-6)


def test_large_data_with_many_parameters_is_refitted_briefly(monkeypatch):
    monkeypatch.setattr(calibration, "MOST_ROWS", 500)
    rng = np.random.default_rng(0)
    found = emserve.fit(rng.normal(size=(1500, 60)), ONE).predict(rng.normal(size=(4000, 60)))
    assert np.mean(found["p_value"] < 0.05) == pytest.approx(0.05, abs=0.025)


def test_a_model_that_cannot_be_simulated_still_fits_and_ranks_complete_rows(monkeypatch):
    def refuse(*_):
        raise unsupported("draw samples")

    monkeypatch.setattr(Mixture, "simulate", refuse)
    rng = np.random.default_rng(0)
    fit, fresh = emserve.fit(rng.normal(size=(500, 2)), ONE), rng.normal(size=(4000, 2))
    fresh[0, 0] = np.nan
    p_values = fit.predict(fresh)["p_value"]
    assert np.isnan(p_values[0]) and np.mean(p_values < 0.1) == pytest.approx(0.1, abs=0.04)
