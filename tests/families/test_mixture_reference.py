"""Real data with noise, membership covariates or subjects, from a request with no options of its own."""

import json

import pytest

from tests import engine, reference

FIELDS = {"noise_component", "membership_columns", "subject_column"}


def test_a_default_request_reaches_the_best_known_optima():
    folder = reference.path("models")
    cases = [
        case for case in json.loads((folder / "cases.json").read_text()) if case["model"].keys() & FIELDS
    ]
    assert cases
    for case in cases:
        table, name = engine.table_of(folder / case["file"]), case["name"]
        fitted = engine.fit(table, case["model"])
        assert fitted.log_likelihood == pytest.approx(case["log_likelihood"], abs=0.05), name
        assert fitted.result["n_parameters"] == case["n_parameters"], name
        engine.assert_bound(fitted)
        given = engine.fit(table, case["model"], init={"parameters": case["parameters"]}, max_iter=1)
        assert given.initial_log_likelihood == pytest.approx(case["log_likelihood"], abs=1e-4), name
