"""Requests that join several features: refits, labels, held parameters, and cells that must come back as sent."""

import numpy as np
import pytest

from emserve.errors import InvalidRequest
from emserve.tables.writing import json_rows
from tests import engine

X = np.random.default_rng(0).normal(size=(40, 2)) + 6 * (np.arange(40) % 2)[:, None]
LABELLED = {"family": "gaussian_mixture", "n_components": 2, "label_column": "kind"}


@pytest.fixture(scope="module")
def fitted():
    return engine.fit(X, {"family": "gaussian_mixture", "n_components": 2}, n_starts=1)


def with_labels(labels):
    return {"x0": X[:, 0], "x1": X[:, 1], "kind": labels}


@pytest.mark.parametrize("sizes", ["auto", [1, 2, 3]], ids=str)
def test_a_sweep_repeated_from_its_winner_keeps_that_size(fitted, sizes):
    refit = engine.fit(
        X, {"family": "gaussian_mixture", "n_components": sizes}, fitted.model, init={"fit_id": "earlier"}
    )
    assert refit.log_likelihood == pytest.approx(fitted.log_likelihood)
    assert "components_left_out" in refit.decisions


def test_an_empty_string_is_no_label():
    blank, null = (engine.fit(with_labels(["a", "b"] + [no] * 38), LABELLED, n_starts=1) for no in ("", None))
    assert blank.parameters["classes"] == ["a", "b"]
    assert blank.log_likelihood == null.log_likelihood
    assert not blank.predict()["warnings"]


def test_a_refit_without_labels_keeps_its_classes():
    first = engine.fit(with_labels(["b", "a"] * 20), LABELLED, n_starts=1)
    refit = engine.fit(with_labels([None] * 40), None, first.model, init={"fit_id": "earlier"})
    assert refit.predict()["class"] == ["b", "a"] * 20
    with pytest.raises(InvalidRequest, match="'kind' is empty"):
        engine.plan(with_labels([""] * 40), LABELLED)


def test_a_diagonal_structure_holds_variances_but_no_correlations(fitted):
    model, init = {"covariance": "diag"}, {"parameters": fitted.parameters}
    held = engine.fit(X, model, init=init, fixed=["variances"])
    assert held.parameters["variances"] == fitted.parameters["variances"]
    with pytest.raises(InvalidRequest, match="outside the model's structure"):
        engine.plan(X, model, init=init, fixed=["covariances"])


def test_more_parameters_than_values_never_win_a_sweep():
    rows = np.array([[-1.3], [-0.41], [0.2], [0.2007], [0.9], [1.9]])
    assert (
        engine.fit(rows, {"family": "gaussian_mixture", "n_components": [1, 4, 5]}, n_starts=3).result[
            "model"
        ]["n_components"]
        == 1
    )


def test_imputing_neither_changes_a_level_nor_respells_a_cell():
    data = {"agent": ["007", "007", "007", "8"], "size": ["s", "s", "s", "m"]}
    model = engine.fit(data, {"family": "latent_class", "n_components": 1}).model
    filled = model.impute(engine.table_of({"agent": [8, None], "size": [None, " m"]}))
    assert json_rows(filled)["rows"] == [["8", "s"], ["007", " m"]]


def test_a_stray_word_never_comes_back_as_null(fitted, tmp_path):
    (path := tmp_path / "new.csv").write_text("key,x0,x1\n1,0,0\n2,1,\nA3,5,5\n4,6,6\n")
    for use in (lambda table: fitted.predict(table, keep=["key"]), fitted.model.impute):
        with pytest.raises(InvalidRequest, match=r"'A3' in row 3.*text=key"):
            use(engine.table_of(path))


@pytest.mark.parametrize(
    "model",
    [
        {"family": "factor_analysis", "columns": ["x0", "x1", "x2"]},
        {"family": "latent_class", "columns": ["x0", "kind"]},
        {"family": "regression_mixture", "columns": ["x0"], "response_column": "x1"},
    ],
    ids=lambda model: model["family"],
)
def test_a_row_of_weight_zero_sets_no_scale_and_no_level(model):
    data = with_labels(["a", "b"] * 20) | {"x2": np.random.default_rng(1).normal(X[:, 0]), "w": np.ones(40)}
    extra = {"x0": 1e12, "x1": 0, "x2": 0, "kind": "z", "w": 0}
    model = {**model, "n_components": 1, "weight_column": "w"}
    plain = engine.fit(data, model, n_starts=1)
    padded = engine.fit({name: [*cells, extra[name]] for name, cells in data.items()}, model, n_starts=1)
    assert padded.result["bic"] == pytest.approx(plain.result["bic"])


@pytest.mark.parametrize("rare", ["weights", "cells", "values", "residuals"])
def test_rows_that_a_sample_misses_still_give_the_exact_fit(rare):
    rng, rows = np.random.default_rng(0), [7, 100, 33_333, 50_000, 60_000]
    x, weights = rng.normal(size=(2, 70_000)).round(4), np.full(70_000, float(rare != "weights"))
    weights[rows] = 1
    x[1] = {"weights": x[1], "cells": np.nan, "values": 0, "residuals": 2 * x[0]}[rare]
    x[1, rows] = [1.51, -2.5, 3.25, 4.52, 9.75]
    columns = ["b"] if rare == "cells" else ["a", "b"]
    model = {"family": "gaussian_mixture", "n_components": 1, "columns": columns, "weight_column": "w"}
    found = engine.fit({"a": x[0], "b": x[1], "w": weights}, model, n_starts=1)
    used = x[-len(columns) :, (weights > 0) & ~np.isnan(x[1])]
    assert found.result["converged"]
    assert found.parameters["variances"][0] == pytest.approx(used.var(axis=1), rel=1e-6)
