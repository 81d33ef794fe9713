"""Constraints beside the other features of an analysis: open forms, ordinal columns and confirmatory factors."""

from functools import cache

import numpy as np
import pytest
from scipy import stats

from emserve.errors import InvalidRequest
from emserve.inference.comparison import Compared, comparison
from tests import engine

ITEMS = ["a", "b", "c"]
SCALE = ["Strongly disagree", "Disagree", "Neutral", "Agree", "Strongly agree"]
ORDINAL = {"family": "latent_class", "columns": ITEMS, "distributions": "ordinal", "n_components": 2}


@cache
def data():
    rng = np.random.default_rng(0)
    is_high = rng.random(300) < 0.4
    answers = {name: rng.binomial(4, np.where(is_high, 0.8, 0.25)) for name in ITEMS}
    x = rng.normal(size=300)
    return {
        **{name: [SCALE[each] for each in cells] for name, cells in answers.items()},
        "site": rng.choice(["p", "q"], 300),
        "x": x,
        "z": rng.normal(size=300),
        "visits": rng.negative_binomial(1, 1 / (1 + np.exp(1 + 0.5 * x))),
        "spend": rng.lognormal(4 * is_high, 1),
    }


def fit(model, *constraints):
    return engine.fit(data(), model | {"constraints": list(constraints)}, n_starts=2)


def equal(parameter, across, **labels):
    return {"parameter": parameter, "equal_across": across, **labels}


def compared(*fits):
    return comparison(*(Compared(each.trained, each.result) for each in fits))


def test_an_ordinal_column_that_all_classes_share_is_independent_of_the_others():
    shared = fit(ORDINAL, equal("probabilities", "component", column="c"))
    engine.assert_bound(shared)
    others = fit(ORDINAL | {"columns": ["a", "b"]})
    counts = np.unique(data()["c"], return_counts=True)[1]
    assert shared.log_likelihood == pytest.approx(
        others.log_likelihood + counts @ np.log(counts / 300), abs=1e-3
    )
    assert shared.result["n_parameters"] == others.result["n_parameters"] + 4


def test_groups_that_share_ordinal_columns_differ_as_by_a_covariate():
    shared = fit(ORDINAL | {"group_column": "site"}, equal("probabilities", "group"))
    by_covariate = fit(ORDINAL | {"membership_columns": ["site"]})
    assert shared.log_likelihood == pytest.approx(by_covariate.log_likelihood, abs=1e-3)
    assert shared.result["n_parameters"] == by_covariate.result["n_parameters"]


def test_one_probability_of_an_ordinal_column_is_refused_with_the_remedy():
    with pytest.raises(InvalidRequest, match="make the column 'categorical'"):
        fit(ORDINAL, equal("probabilities", "component", column="c", level="Agree"))


def test_default_fits_with_and_without_a_constraint_can_be_compared():
    model = {"columns": ITEMS, "n_components": 2}
    free, shared = fit(model), fit(model, equal("probabilities", "component", column="c"))
    assert set(shared.result["model"]["distributions"].values()) == {"ordinal"}
    found = compared(free, shared)
    assert found["degrees_of_freedom"] == 1
    assert found["p_value"] == pytest.approx(stats.chi2.sf(found["statistic"], 1))


def test_a_zero_coefficient_leaves_the_distribution_of_a_count_open():
    model = {"family": "regression_mixture", "n_components": 1, "response_column": "visits"}
    zero = fit(model | {"columns": ["x", "z"]}, {"parameter": "coefficients", "term": "z", "value": 0})
    assert zero.result["model"]["distribution"] == "negative_binomial"
    assert zero.log_likelihood == pytest.approx(fit(model | {"columns": ["x"]}).log_likelihood, abs=1e-3)


@pytest.mark.parametrize(
    ("constraint", "transforms"),
    [
        ({"parameter": "weights", "component": 0, "value": 0.6}, {"spend": "log"}),
        ({"parameter": "means", "column": "x", "value": 0}, {"spend": "log"}),
        ({"parameter": "means", "column": "spend", "component": 0, "value": 1.5}, {}),
    ],
    ids=["weights", "another column", "its own value"],
)
def test_a_scale_is_chosen_unless_a_value_is_stated_in_it(constraint, transforms):
    model = {"columns": ["spend", "x"], "n_components": 2, "covariance": "diag", "transforms": "auto"}
    assert engine.plan(data(), model | {"constraints": [constraint]}).spec.transforms == transforms


def test_equal_loadings_of_a_factor_are_those_of_its_own_columns():
    model = {"family": "factor_analysis", "factors": {"f": ITEMS, "g": ["x", "visits"]}}
    plan = engine.plan(data(), model | {"constraints": [equal("loadings", "column", factor="f")]})
    family = plan.spec.build_constrained(plan.layout, frozenset())
    (loadings,) = [each for each in family.constraints.sets if each.constraint.parameter == "loadings"]
    assert [cell.labels["column"] for cell in loadings.cells] == ITEMS


@pytest.mark.parametrize("value", [0, 3])
def test_the_other_intercepts_of_an_item_make_room_for_a_fixed_one(value):
    model = {"family": "item_response", "columns": ITEMS}
    fitted = fit(model, {"parameter": "intercepts", "column": "a", "level": "Disagree", "value": value})
    engine.assert_bound(fitted)
    intercepts = fitted.parameters["intercepts"][0]
    assert fitted.result["converged"] and intercepts[1] == value and (np.diff(intercepts) < 0).all()


def test_a_confirmatory_heywood_case_converges_and_is_named():
    rng = np.random.default_rng(0)
    # The first column's correlations are too high for any positive noise variance.
    correlations = np.array([[1, 0.8, 0.8, 0.3], [0.8, 1, 0.5, 0.2], [0.8, 0.5, 1, 0.2], [0.3, 0.2, 0.2, 1]])
    columns = dict(zip("abcd", rng.multivariate_normal(np.zeros(4), correlations, 200).T, strict=True))
    model = {"family": "factor_analysis", "factors": {"f": list("abcd")}}
    fitted = engine.fit(columns, model, n_starts=1, max_iter=50)
    assert fitted.result["converged"]
    assert "'a'" in fitted.warnings["heywood_case"]


@pytest.mark.parametrize(
    ("parameter", "family"), [("variance", "latent_class"), ("variances", "gaussian_mixture")]
)
def test_an_open_family_is_one_that_has_the_constrained_parameter(parameter, family):
    constraints = [{"parameter": parameter, "equal_across": "component"}]
    assert engine.plan(data(), {"columns": ["x", "z"], "constraints": constraints}).family == family
