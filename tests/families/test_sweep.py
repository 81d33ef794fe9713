"""Sweeps over many candidates: what each gets, far sizes, rare groups, and the time still to go."""

import json
from importlib.resources import files

import numpy as np
import pytest

from emserve.documents.model import load
from emserve.prediction.model import FittedModel
from emserve.schemas.responses import candidate_view
from emserve.search import budget
from tests import engine
from tests.search.simulated import grid, heavy_tails

FAITHFUL = files("emserve") / "data" / "faithful.csv"


def views(fitted):
    return [candidate_view(record, fitted.candidate) for record in fitted.records.candidates]


@pytest.fixture(scope="module")
def listed():
    return engine.fit(FAITHFUL, {"n_components": [1, 2, 3, 4], "covariance": "auto"})


def test_the_best_of_each_listed_size_and_all_within_reach_are_traced(listed):
    candidates, traced = views(listed), {run["candidate"] for run in listed.records.runs}
    for k in (1, 2, 3, 4):
        best = min(
            (c for c in candidates if c["model"]["n_components"] == k and not c["degenerate"]),
            key=lambda c: c["bic"],
        )
        assert best["candidate"] in traced
    for candidate in candidates:
        assert (
            candidate["screened_only"] == (candidate["candidate"] not in traced) == (candidate["run"] is None)
        )
        assert (
            not candidate["screened_only"]
            or candidate["degenerate"]
            or candidate["bic"] > listed.result["bic"] + 5
        )
    assert 4 <= len(traced) < len(candidates) / 3
    engine.assert_bound(listed)


def test_a_screened_candidate_is_a_whole_model_with_its_own_likelihood(listed):
    for candidate in [each for each in listed.records.candidates if each["run"] is None][::6]:
        model = FittedModel(load(json.loads(json.dumps(candidate["document"]))))
        (batch,) = model.predict(listed.table, training=True).batches
        assert sum(batch["log_density"].to_pylist()) == pytest.approx(candidate["log_likelihood"])
        assert len(model.summary()["components"]) == candidate["model"]["n_components"]


@pytest.mark.parametrize(("side", "model"), [(5, {"covariance": "EII"}), (6, None)])
def test_auto_crosses_a_plateau_of_the_criterion(side, model):
    fitted = engine.fit(grid(side, 20), model)
    assert (fitted.result["model"]["n_components"], fitted.warnings) == (side**2, {})


@pytest.fixture(scope="module")
def heavy_tailed():
    return engine.fit(heavy_tails(22))


def test_a_structure_that_collapses_at_the_best_size_is_tried_with_fewer_components(heavy_tailed):
    tried = [
        each for each in views(heavy_tailed) if not each["degenerate"] or each["model"]["n_components"] == 2
    ]
    assert len({each["model"]["covariance"] for each in tried}) == 14


def test_a_collapsed_run_that_cannot_win_does_not_creep_on(heavy_tailed):
    reasons = {run["stop_reason"] for run in heavy_tailed.records.runs}
    assert reasons == {"converged", "pruned"} and "pruned" not in heavy_tailed.warnings
    engine.assert_bound(heavy_tailed)


def test_a_criterion_that_still_falls_at_the_largest_size_gets_a_warning():
    fitted = engine.fit(grid(2, 30), {"n_components": [2, 3], "covariance": "VVI"}, n_starts=3)
    assert "still falling at 3 components" in fitted.warnings["largest_size_won"]


def test_a_lowest_criterion_that_does_not_win_is_named():
    x = np.random.default_rng(0).normal(size=(30, 6))
    fitted = engine.fit(x, {"n_components": [1, 4], "covariance": "full"})
    assert fitted.result["model"]["n_components"] == 1
    assert (
        "4 components and the covariance full had the lowest BIC"
        in fitted.decisions["lowest_criterion_rejected"]
    )


def test_many_tight_components_are_all_found():
    fitted = engine.fit(grid(7, 25), {"family": "gaussian_mixture", "n_components": 49})
    assert np.bincount(fitted.predict()["label"]).tolist() == [25] * 49


@pytest.mark.parametrize("sizes", [3, "auto"])
@pytest.mark.parametrize("family", ["regression_mixture", "gaussian_mixture", "latent_class"])
def test_a_group_too_rare_for_the_sample_is_found(family, sizes, monkeypatch):
    monkeypatch.setattr(budget, "MIN_SAMPLE_ROWS", 500)
    rng, n, n_rare = np.random.default_rng(0), 20_000, 20
    x, shifts = rng.normal(size=n), rng.permutation(np.repeat([0, 8, 45], [9_980, 10_000, n_rare]))
    model = {"family": family, "n_components": sizes}
    model |= {"response_column": "y"} if family == "regression_mixture" else {}
    fitted = engine.fit({"x": x, "y": shifts + rng.normal(size=n)}, model, through_bytes=True)
    assert len(fitted.parameters["weights"]) == 3
    assert min(fitted.parameters["weights"]) == pytest.approx(n_rare / n)
    engine.assert_bound(fitted)


def test_a_slow_request_is_told_so_with_the_cheaper_ones():
    planned = engine.plan(np.random.default_rng(0).normal(size=(20_000, 300)).round(2))
    (warning,) = [each.detail for each in planned.warnings if each.code == "slow_fit"]
    assert planned.seconds > 600
    assert "one number in model.n_components" in warning
    assert engine.plan(FAITHFUL).seconds < 5
