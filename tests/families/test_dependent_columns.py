"""Categorical columns that share a joint table within each class."""

from itertools import product

import numpy as np
import pytest

import emserve
from emserve.errors import InvalidRequest
from tests.families.cases.latent_class import DEPENDENT, dependent_answers

COLUMNS = dependent_answers(np.random.default_rng(0))
ONE_START = {"n_starts": 1, "calibrate": False}


@pytest.fixture(scope="module")
def fit():
    return emserve.fit(COLUMNS, DEPENDENT, {"standard_errors": "information"})


def probability(parameters, row):
    """Of a row's observed cells, by a sum over all combinations."""
    terms, apart = np.array(parameters["weights"]), dict(row)
    for table in parameters["joint_probabilities"].values():
        cells = [apart.pop(name, None) for name in table["columns"]]
        agrees = [
            all(cell in (None, level) for cell, level in zip(cells, levels, strict=True))
            for levels in product(*table["levels"])
        ]
        terms *= np.array(table["probabilities"]) @ agrees
    for name, cell in apart.items():
        own = parameters["distributions"][name]
        terms *= 1 if cell is None else np.array(own["probabilities"])[:, own["levels"].index(cell)]
    return terms.sum()


def rows_as_levels():
    return [
        {name: None if cell is None else str(cell).lower() for name, cell in zip(COLUMNS, cells, strict=True)}
        for cells in zip(*COLUMNS.values(), strict=True)
    ]


def test_a_missing_member_is_summed_over(fit):
    expected = np.log([probability(fit.parameters, row) for row in rows_as_levels()])
    assert fit.predictions()["log_density"] == pytest.approx(expected)
    assert fit.result["log_likelihood"] == pytest.approx(expected.sum())
    assert fit.result["n_parameters"] == 1 + 2 * (3 + 7 + 5)


def test_a_missing_member_is_imputed_from_the_others(fit):
    for row, filled in zip(rows_as_levels(), fit.impute(COLUMNS)["rating"], strict=True):
        if row["rating"] is None:
            assert str(filled) == max("0123", key=lambda x: probability(fit.parameters, row | {"rating": x}))


def test_the_estimates_name_each_combination_and_each_margin(fit):
    cells = fit.estimates("joint_probabilities").to_records()
    own = [row for row in cells if (row["column"], row["component"]) == ("q0 & q1", 0)]
    assert [row["level"] for row in own] == ["false & false", "false & true", "true & false", "true & true"]
    (margin,) = [
        row
        for row in fit.estimates("probabilities").to_records()
        if (row["column"], row["component"], row["level"]) == ("q1", 0, "true")
    ]
    assert margin["estimate"] == pytest.approx(own[1]["estimate"] + own[3]["estimate"])
    assert 0.01 < margin["standard_error"] < 0.1
    assert "Joint probabilities of q0 & q1" in [table["title"] for table in fit.summary()["tables"]]


def test_the_tables_remove_the_residuals_that_called_for_them(fit):
    plain = emserve.fit(COLUMNS, DEPENDENT | {"dependent_columns": []}, ONE_START)
    assert plain.diagnostics()["bivariate_residuals"][0]["p_value"] < 0.002
    pairs = fit.diagnostics()["bivariate_residuals"]
    assert len(pairs) == 36 - 2
    assert min(pair["p_value"] for pair in pairs) > 0.01
    # Margins alone are a start.
    again = emserve.fit(COLUMNS, DEPENDENT, {"init": {"parameters": plain.parameters}})
    assert again.result["log_likelihood"] == pytest.approx(fit.result["log_likelihood"], abs=1e-3)


def test_a_start_may_lack_a_level(fit):
    wider = COLUMNS | {"rating": [9, *COLUMNS["rating"][1:]]}
    refit = emserve.fit(wider, DEPENDENT, {"init": {"parameters": fit.parameters}})
    before, after = (each.parameters["joint_probabilities"]["rating & q2"] for each in (fit, refit))
    assert np.array(after["probabilities"])[:, :8] == pytest.approx(
        np.array(before["probabilities"]), abs=0.02
    )


def test_a_cell_of_a_table_can_be_shared(fit):
    shared = {"parameter": "joint_probabilities", "level": "true & true", "equal_across": "component"}
    tied = emserve.fit(COLUMNS, DEPENDENT | {"constraints": [shared]}, ONE_START)
    first, second = tied.parameters["joint_probabilities"]["q0 & q1"]["probabilities"]
    assert first[3] == second[3]
    assert tied.result["n_parameters"] == fit.result["n_parameters"] - 1


@pytest.mark.parametrize(("value", "n_restrictions"), [(0.3, 1), (0, 2), (1, 2)])
def test_a_margin_of_a_table_can_be_fixed(fit, value, n_restrictions):
    margin = {"parameter": "probabilities", "column": "q0", "component": 0, "level": "true", "value": value}
    held = emserve.fit(COLUMNS, DEPENDENT | {"constraints": [margin]}, ONE_START)
    parameters = held.parameters
    table = parameters["joint_probabilities"]["q0 & q1"]["probabilities"]
    assert sum(table[0][2:]) == pytest.approx(value, abs=1e-12)
    assert held.result["n_parameters"] == fit.result["n_parameters"] - n_restrictions

    # No shift between two cells of one margin gains anything.
    estimate = np.array(table[0])
    for shift in ([1, -1, 0, 0], [-1, 1, 0, 0], [0, 0, 1, -1], [0, 0, -1, 1]):
        table[0] = estimate + 0.01 * np.array(shift) * estimate[np.nonzero(shift)].min()
        log_likelihood = np.log([probability(parameters, row) for row in rows_as_levels()]).sum()
        assert log_likelihood < held.result["log_likelihood"] + 1e-4


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"dependent_columns": [["q0", "q9"]]}, "is not a column of the model"),
        ({"dependent_columns": [["q0", "q1"], ["q1", "q2"]]}, "twice"),
        ({"distributions": {"rating": "ordinal"}}, "is ordinal"),
        ({"dependent_columns": [[*COLUMNS, "copy"]]}, "combinations"),
    ],
)
def test_a_table_that_cannot_be_made_is_refused(changes, cause):
    with pytest.raises(InvalidRequest, match=cause) as refusal:
        emserve.fit(COLUMNS | {"copy": np.arange(400) % 3}, DEPENDENT | changes)
    assert refusal.value.field == "model.dependent_columns"
