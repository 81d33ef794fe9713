"""Groups that share nothing are separate fits, in every family."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from numpy.testing import assert_allclose

from emserve.errors import InvalidRequest, TooLarge
from emserve.families.registry import FAMILIES
from emserve.prediction.groups.model import model_of_group, open_model
from tests import engine
from tests.families.case import all_cases

CASES = {case.model["family"]: case for case in reversed(list(all_cases()))}
OPTIONS = {"n_starts": 1, "max_iter": 12}


def halves(family):
    """Two tables that overlap, so that both have every level, and the same names of sequences and items."""
    columns = {name: list(cells) for name, cells in CASES[family].columns().items()}
    n = len(next(iter(columns.values())))
    spans = {"a": slice(n - n // 8), "b": slice(n // 8, n)}
    return {group: {name: cells[span] for name, cells in columns.items()} for group, span in spans.items()}


def joined(tables):
    first = next(iter(tables.values()))
    columns = {name: [cell for each in tables.values() for cell in each[name]] for name in first}
    return columns | {"site": [group for group, each in tables.items() for _ in next(iter(each.values()))]}


@pytest.mark.parametrize("family", FAMILIES)
def test_separate_groups_equal_separate_fits(family):
    case, tables = CASES[family], halves(family)
    options = case.options | OPTIONS
    fitted = engine.fit(joined(tables), case.model | {"group_column": "site"}, **options)
    model = fitted.result["model"] | {"group_column": None}
    if model.get("sequence_column") == "site":
        model["sequence_column"] = None
    alone = {group: engine.fit(table, model, **options) for group, table in tables.items()}

    engine.assert_bound(fitted)
    assert fitted.trace[-1]["log_likelihood"] == fitted.log_likelihood
    for name in ("log_likelihood", "n_parameters", "n_rows"):
        assert fitted.result[name] == pytest.approx(sum(each.result[name] for each in alone.values()))
    assert [row["log_likelihood"] for row in fitted.groups.values()] == pytest.approx(
        [each.log_likelihood for each in alone.values()]
    )
    predicted = fitted.predict()
    expected = np.array([value for each in alone.values() for value in each.predict()["log_density"]], float)
    assert_allclose(np.array(predicted["log_density"], float), expected, rtol=1e-6)
    assert not any(predicted["pooled"])


def devices(sizes, seed=0):
    """Each has two clusters, 6 apart, around a place of its own. The rows are shuffled."""
    rng = np.random.default_rng(seed)
    device = rng.permutation(np.arange(len(sizes)).repeat(sizes))
    is_high = rng.random(len(device)) < np.where(device % 2, 0.3, 0.7)
    x = rng.normal(size=len(device)) + 6 * is_high
    return {"device": device + 8, "x": x, "y": rng.normal(size=len(device)) + device / 10}


MIXTURE = {"family": "gaussian_mixture", "n_components": 2, "group_column": "device"}


@cache
def troubled():
    data = devices([80, 90, 100, 4, 60])
    data["y"][data["device"] == 12] *= 1e-120
    return data, engine.fit(data, MIXTURE, n_starts=3, calibrate=True)


def test_no_group_fails_the_fit():
    data, fitted = troubled()
    assert {name: row["pooled"] for name, row in fitted.groups.items()} == {
        "8": False,
        "9": False,
        "10": False,
        "11": True,
        "12": True,
    }
    assert list(fitted.groups) == ["8", "9", "10", "11", "12"]
    assert "too small" in fitted.groups["11"]["warnings"][0]["detail"]
    assert "too small to square" in fitted.groups["12"]["warnings"][0]["detail"]
    assert "2 of the 5 groups" in fitted.warnings["group_pooled"]
    assert fitted.result["n_parameters"] == 4 * 11
    predicted = fitted.predict()
    assert predicted["pooled"] == (data["device"] > 10).tolist()
    assert sum(predicted["log_density"]) == pytest.approx(fitted.log_likelihood)


def test_the_result_has_the_pooled_parameters_and_groups_match_their_numbers():
    data, fitted = troubled()
    pooled = engine.fit(
        data, {"family": "gaussian_mixture", "n_components": 2, "columns": ["x", "y"]}, n_starts=3
    )
    assert fitted.parameters == pooled.parameters
    high = np.argmax(pooled.parameters["means"], axis=0)[0]
    for group in ("8", "9", "10"):
        assert np.argmax(model_of_group(fitted.model, group).parameters["means"], axis=0)[0] == high


def test_the_result_does_not_depend_on_sharing_or_checkpoints(monkeypatch):
    data, fitted = troubled()
    monkeypatch.setattr("emserve.fitting.groups.fitter.SHARED_SLICE", 0.0)
    shared = engine.fit(data, MIXTURE, workers=3, through_bytes=True, n_starts=3, calibrate=True)
    assert shared.result == fitted.result
    assert [row["log_likelihood"] for row in shared.trace] == [row["log_likelihood"] for row in fitted.trace]
    assert shared.model.groups == fitted.model.groups


def test_a_refit_starts_each_group_from_its_own_parameters():
    data, fitted = troubled()
    refit = engine.fit(data, None, fitted, max_iter=1, calibrate=False)
    for name in ("8", "9", "10"):
        assert refit.groups[name]["log_likelihood"] == pytest.approx(fitted.groups[name]["log_likelihood"])


def test_rows_go_to_their_groups_and_errors_name_the_callers_rows():
    _, fitted = troubled()
    rows = {"device": ["9", "77", "8", None, "9"], "x": ["0", "1", "6", "0", "oops"], "y": [0.0] * 5}
    with pytest.raises(InvalidRequest, match="row 5"):
        fitted.predict(rows)
    found = fitted.predict(rows, unreadable={}, explain=1, keep=["device"])
    assert found["pooled"][:4] == [False, True, False, True]
    assert found["kept"]["device"] == rows["device"]
    assert "row 5" in found["error_detail"][4]
    assert [each.code for each in found["warnings"]] == ["new_group"]
    own = model_of_group(fitted.model, "8").predict(engine.table_of({"x": [6.0], "y": [0.0]}))
    assert found["p_value"][2] == next(own.batches)["p_value"][0].as_py()
    with pytest.raises(InvalidRequest, match="no column 'device'"):
        fitted.predict({"x": [0.0], "y": [0.0]})


@pytest.mark.parametrize(
    ("first", "arguments"), [("0", {}), ("oops", {"unreadable": {}, "explain": 1, "keep": ["device"]})]
)
def test_a_column_that_only_later_rows_have_is_kept(monkeypatch, first, arguments):
    _, fitted = troubled()
    # The pooled model's classes have labels, and those of the groups' own models have none.
    document = fitted.model.document
    labelled = replace(document, parameters=document.parameters | {"classes": ["low", "high"]})
    monkeypatch.setattr(fitted, "model", open_model(labelled, fitted.model.groups))
    rows = {"device": ["8", "9", "77"], "x": [first, "6", "1"], "y": [0.0] * 3}
    at_once = fitted.predict(rows, **arguments)
    assert [name is None for name in at_once["class"]] == [True, True, False]
    monkeypatch.setattr("emserve.prediction.groups.predictions.NUMBERS_AT_ONCE", 1)
    assert list(fitted.predict(rows, **arguments).items()) == list(at_once.items())
    assert (
        fitted.predict({name: cells[1:2] for name, cells in rows.items()}, **arguments).keys()
        == at_once.keys()
    )


def test_rows_without_a_group_are_in_no_groups_figures():
    data = devices([40, 40])
    data["device"] = [None, None, *data["device"][2:].tolist()]
    fitted = engine.fit(data, MIXTURE | {"n_components": 1})
    assert fitted.result["n_rows"] == 78
    assert "2 of the rows" in fitted.warnings["rows_without_group"]


@pytest.mark.parametrize(
    ("changes", "options", "cause"),
    [
        ({"columns": ["x", "device"]}, {}, "no other part"),
        ({"group_column": "x"}, {}, "every row"),
        ({"group_column": "absent"}, {}, "no column"),
        ({}, {"likelihood_ratio_test": 20}, "one population"),
    ],
)
def test_refusals(changes, options, cause):
    with pytest.raises(InvalidRequest, match=cause):
        engine.plan(devices([20, 20]), MIXTURE | changes, **options)


def test_a_name_that_no_database_keeps_is_refused():
    data = devices([20, 20]) | {"device": ["a\0b", "a"] * 20}
    with pytest.raises(InvalidRequest, match="NUL character"):
        engine.plan(data, MIXTURE)


def test_the_limit_on_groups(monkeypatch):
    monkeypatch.setenv("EMSERVE_MAX_GROUPS", "2")
    with pytest.raises(TooLarge, match="EMSERVE_MAX_GROUPS"):
        engine.plan(devices([20, 20, 20]), MIXTURE)
