"""The likelihood-ratio test of nested fits."""

from functools import cache

import numpy as np
import pytest
from scipy import stats

import emserve
from emserve.errors import InvalidRequest

QUICK = {"n_starts": 3, "calibrate": False}


@cache
def data():
    rng = np.random.default_rng(0)
    x, z = rng.normal(size=(2, 160))
    is_high = rng.random(160) < 0.4
    answers = {name: (rng.random(160) < np.where(is_high, 0.9, 0.15)).astype(int) for name in "abcd"}
    return {"x": x, "z": z, "y": rng.normal(x + 0.2 * z), "site": rng.choice(["p", "q"], 160), **answers}


def fit(model, columns=None, **options):
    return emserve.fit(columns or data(), model, QUICK | options, progress=False)


LINE = {"family": "regression_mixture", "n_components": 1, "response_column": "y", "columns": ["x", "z"]}
NORMAL = {"family": "gaussian_mixture", "n_components": 1, "columns": ["x", "y", "z"]}
CLASSES = {
    "family": "latent_class",
    "n_components": 2,
    "columns": list("abcd"),
    "distributions": "categorical",
}


def fixing(term):
    return LINE | {"constraints": [{"parameter": "coefficients", "term": term, "value": 0}]}


@pytest.mark.parametrize("smaller", [fixing("z"), LINE | {"columns": ["x"]}], ids=["constraint", "term"])
def test_a_dropped_predictor_gives_the_statistic_of_least_squares(smaller):
    x = np.column_stack([np.ones(160), data()["x"], data()["z"]])
    squares = [np.linalg.lstsq(x[:, :p], data()["y"])[1][0] for p in (2, 3)]
    statistic = 160 * np.log(squares[0] / squares[1])
    expected = {
        "statistic": statistic,
        "degrees_of_freedom": 1,
        "p_value": stats.chi2.sf(statistic, 1),
        "reason": None,
    }
    assert fit(smaller).comparison(fit(LINE)) == fit(LINE).comparison(fit(smaller)) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("smaller", "larger", "df"),
    [
        (NORMAL | {"covariance": "diag"}, NORMAL, 3),
        (NORMAL, NORMAL | {"group_column": "site"}, 9),
        (CLASSES, CLASSES | {"membership_columns": ["x"]}, 1),
        (
            LINE,
            LINE
            | {"group_column": "site", "constraints": [{"parameter": "variances", "equal_across": "group"}]},
            3,
        ),
    ],
    ids=["structure", "groups", "covariate", "shared"],
)
def test_other_kinds_of_restriction_are_nested(smaller, larger, df):
    found = fit(smaller).comparison(fit(larger))
    assert found["degrees_of_freedom"] == df and 0 <= found["p_value"] < 1


def test_a_number_fixed_at_the_end_of_its_range_has_no_p_value():
    zero = {"parameter": "probabilities", "column": "a", "component": 0, "level": "1", "value": 0}
    found = fit(CLASSES | {"constraints": [zero]}).comparison(fit(CLASSES))
    assert found["statistic"] > 0 and found["p_value"] is None and "end of its range" in found["reason"]


@pytest.mark.parametrize(
    ("smaller", "larger", "message"),
    [
        (fixing(["x", "intercept"]), fixing("z"), r"constraints\[0\] does not hold"),
        (LINE | {"columns": ["x"]}, LINE | {"columns": ["z", "a"]}, "that the larger lacks"),
        (NORMAL, NORMAL | {"covariance": "diag", "group_column": "site"}, "lacks something"),
        (NORMAL, NORMAL | {"n_components": 2}, "1 and 2 components"),
        (NORMAL | {"columns": ["x", "y"]}, NORMAL, "that the larger lacks"),
        (LINE, LINE, "same number"),
        (LINE, NORMAL, "families"),
    ],
    ids=["constraints", "terms", "structure", "sizes", "columns", "same", "families"],
)
def test_fits_that_are_not_nested_are_refused(smaller, larger, message):
    with pytest.raises(InvalidRequest, match=message):
        fit(smaller).comparison(fit(larger))


def test_fits_to_other_rows_are_refused():
    with pytest.raises(InvalidRequest, match="'y' has other cells"):
        fit(fixing("z"), data() | {"y": data()["y"] + 1}).comparison(fit(LINE))


@pytest.mark.parametrize(
    "smaller", [{}, {"subject_column": "who", "random_effects": ["x"]}], ids=["none", "slope"]
)
def test_an_added_random_effect_has_no_p_value(smaller):
    who = np.arange(160) % 20
    columns = data() | {"who": who, "y": data()["y"] + np.sin(who)}
    larger = LINE | {"subject_column": "who", "random_effects": ["intercept", "x"]}
    found = fit(LINE | smaller, columns).comparison(fit(larger, columns))
    assert found["statistic"] > 10
    assert found["degrees_of_freedom"] == (2 if smaller else 3)
    assert found["p_value"] is None and "random effect" in found["reason"]
