"""A batch gives each group the model of a separate fit, in every family and under every option."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from emserve.families.registry import FAMILIES
from emserve.fitting.groups.own_fit import OwnFit
from emserve.prediction.groups.model import model_of_group
from tests import engine
from tests.groups.test_separate import CASES, MIXTURE, devices, halves, joined
from tests.groups.test_series import MODEL, steps


@pytest.fixture(autouse=True)
def searched_alone(monkeypatch):
    """Even two groups run in a batch. Gives the ranks of those that the batch left to a search of their own."""
    ranks = []

    def own_fit(context, rank, start):
        if start is None:
            ranks.append(rank)
        return OwnFit(context, rank, start)

    monkeypatch.setattr("emserve.fitting.groups.cost.FEW_GROUPS", 1)
    monkeypatch.setattr("emserve.fitting.groups.fitter.OwnFit", own_fit)
    monkeypatch.setattr("emserve.families.hmm.many_chains.STEP_COST", 0)
    return ranks


@pytest.mark.parametrize("family", FAMILIES)
def test_a_batch_reaches_the_optimum_of_a_separate_fit(searched_alone, family):
    model, tables = CASES[family].model, halves(family)
    fitted = engine.fit(joined(tables), model | {"group_column": "site"}, n_starts=3)
    assert not searched_alone
    engine.assert_bound(fitted)
    own = model_of_group(fitted.model, "b").document
    alone = engine.fit(tables["b"], own.model, n_starts=3)
    assert fitted.groups["b"]["log_likelihood"] == pytest.approx(alone.log_likelihood, abs=1e-4)
    expected = np.array(alone.predict()["log_density"], float)
    assert_allclose(np.array(fitted.predict()["log_density"], float)[-len(expected) :], expected, atol=1e-2)


def weighted():
    data = devices([50, 60])
    data["x"] += 10 * (data["x"] > 3)  # which leaves one optimum
    return data | {"w": np.random.default_rng(0).uniform(1, 2, 110) * data["device"] ** 4}


SAME_VARIANCES = {"parameter": "variances", "equal_across": ["component"]}


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ({"constraints": [SAME_VARIANCES], "covariance": "diag"}, {}),
        ({}, {"init": {"parameters": {"weights": [0.4, 0.6]}}, "fixed": ["weights"]}),
        ({"noise_component": True}, {}),
        ({"prior": "conjugate"}, {}),
        ({"prior": "weak"}, {"init": {"parameters": {"weights": [0.4, 0.6]}}, "fixed": ["weights"]}),
        ({"prior": "weak", "constraints": [{"parameter": "covariances", "equal_across": ["component"]}]}, {}),
        ({"weight_column": "w", "weight_type": "sampling"}, {}),
        ({}, {"standard_errors": "information"}),
    ],
    ids=["constraints", "fixed", "noise", "conjugate", "fixed prior", "equal prior", "sampling", "errors"],
)
def test_options_hold_in_a_batch(searched_alone, model, options):
    data, model = weighted(), MIXTURE | {"columns": ["x", "y"], "covariance": "full"} | model
    fitted = engine.fit(data, model, through_bytes=True, n_starts=3, **options)
    assert not searched_alone
    rows = {name: cells[data["device"] == 9] for name, cells in data.items()}
    alone = engine.fit(rows, model | {"group_column": None}, n_starts=3, **options)
    assert fitted.groups["9"]["log_likelihood"] == pytest.approx(alone.log_likelihood, abs=1e-3)
    if alone.model.document.uncertainty:
        found, expected = (
            np.sort(each.document.uncertainty.standard_errors["means"], axis=0)
            for each in (model_of_group(fitted.model, "9"), alone.model)
        )
        assert_allclose(found, expected, rtol=1e-3)


def test_sequences_are_updated_in_a_batch_and_carry_on(searched_alone):
    data = [steps(0, {"a": 70, "b": 60}), steps(70, {"a": 20, "b": 20}, 1), steps(90, {"a": 3, "b": 3}, 2)]
    fitted = alone = None
    for rows in data:
        own = {name: rows[name][rows["unit"] == "b"] for name in ("t", "x")}
        if fitted is None:
            fitted = engine.fit(rows, MODEL | {"group_column": "unit"}, n_starts=2, calibrate=True)
            alone = engine.fit(own, MODEL, n_starts=2)
        else:
            fitted, alone = (
                engine.fit(rows, None, fitted, retain=0.9),
                engine.fit(own, None, alone, retain=0.9),
            )
    assert not searched_alone
    found, expected = model_of_group(fitted.model, "b").document, alone.model.document
    assert found.memory.entropy == pytest.approx(expected.memory.entropy, abs=1e-3)
    assert found.profile.n == pytest.approx(expected.profile.n)
    assert found.calibration
    assert_allclose(
        fitted.model.forecast(3)["sequences"][1]["mean"],
        alone.model.forecast(3)["sequences"][0]["mean"],
        1e-5,
    )


def test_a_group_with_another_clock_or_far_smaller_spread_has_its_own_fit(searched_alone):
    data = steps(0, {"a": 90, "b": 80, "slow": 40})
    data["t"][data["unit"] == "slow"] *= 3
    engine.fit(data, MODEL | {"group_column": "unit"}, n_starts=1)
    assert searched_alone == [2]
    rng = np.random.default_rng(0)
    cells = (rng.normal(size=(3, 90)) + rng.normal(size=90)) * np.repeat([1, 1e-4], [50, 40])
    data = dict(zip("xyz", cells, strict=True)) | {"unit": np.repeat(["a", "b"], [50, 40])}
    engine.fit(data, {"family": "factor_analysis", "n_components": 1, "group_column": "unit"}, n_starts=1)
    assert searched_alone == [2, 1]


def test_a_group_that_mostly_repeats_one_value_never_gets_two_equal_states():
    data = steps(0, {"a": 90, "b": 80})
    data["x"][90:] = np.where(np.arange(80) % 20 < 17, 0, data["x"][90:] - 100)
    fitted = engine.fit(data, MODEL | {"group_column": "unit"})
    assert np.ptp(model_of_group(fitted.model, "b").parameters["means"]) > 0.5


def test_a_group_whose_every_column_is_stuck_can_be_scored_by_factors():
    rng = np.random.default_rng(0)
    cells = np.hstack([rng.normal(size=(3, 50)) + rng.normal(size=50), np.ones((3, 20))])
    data = dict(zip("xyz", cells, strict=True)) | {"unit": np.repeat(["a", "b"], [50, 20])}
    fitted = engine.fit(
        data, {"family": "factor_analysis", "n_components": 1, "group_column": "unit"}, n_starts=1
    )
    assert np.isfinite(fitted.predict()["log_density"]).all()
