"""Every case of the conformance suite, with one parameter fixed and another shared."""

from unittest.mock import patch

import numpy as np
import pytest

from emserve.em.axes import select
from emserve.em.parameters import unflatten
from emserve.errors import InvalidRequest
from emserve.inference.coordinates import find_axes, free_coordinates
from emserve.model.selection import Candidate
from tests import engine
from tests.families.bench import Bench
from tests.families.test_conformance import CASES, bench, every_case, fit, fitted, quiet  # noqa: F401

SHARED_AXES = ("rater", "component", "factor", "column", "term")


def fixing(name, parameter):
    """Its last cell, a little away from the estimate."""
    cell = select(bench(name).family.named_arrays(), parameter, {})[-1]
    return {"parameter": parameter, **cell.labels, "value": 0.95 * cell.value_in(fitted(name).parameters)}


def sharing(name, parameter):
    """Across the first axis that varies, for the last label of every other axis."""
    cells = select(bench(name).family.named_arrays(), parameter, {})
    for axis in SHARED_AXES:
        if len(labels := list(dict.fromkeys(cell.labels.get(axis) for cell in cells))) > 1:
            others = {other: label for other, label in cells[-1].labels.items() if other != axis}
            # Columns may be in very different units, so only two of them share.
            chosen = {"column": labels[:2]} if axis == "column" else {}
            return {"parameter": parameter, **others, **chosen, "equal_across": axis}
    return None


def constrained_family(name, constraints):
    plan = fitted(name).plan
    spec = type(plan.spec).model_validate(fitted(name).result["model"] | {"constraints": constraints})
    return spec.build_constrained(plan.layout, frozenset(plan.options.fixed))


def usable(name, make):
    """One for each parameter that is free in this case."""
    found = []
    for parameter in dict.fromkeys(array.parameter for array in bench(name).family.named_arrays()):
        try:
            constraint = make(name, parameter)
            if constraint and hasattr(constrained_family(name, [constraint]), "constraints"):
                found.append(constraint)
        except InvalidRequest:
            continue
    return found


def fit_under(name, constraints):
    init = fitted(name).parameters | CASES[name].options.get("init", {}).get("parameters", {})
    return fit(name, model=CASES[name].model | {"constraints": constraints}, init={"parameters": init})


def gain_left(result):
    """The most that a Newton step along any one free direction would add to ℓ itself."""
    at = Bench(result.plan, result.table)
    family = result.plan.build(Candidate(result.plan.grid.sizes[0], result.plan.grid.structures[0]))
    theta = at.flat(family.parse(result.parameters))
    axes = find_axes(family, theta)
    coordinates = free_coordinates(family, theta, axes, np.zeros(len(axes), bool))
    steps = 1e-3 * np.eye(len(coordinates))
    points = coordinates.at(np.concatenate([0 * steps[:1], steps, -steps]))
    assert family.constraints.hold_at(points).all()
    values = at.sums(family.unconstrained.project(unflatten(family.specs, points)))["log_likelihood"]
    above, below = np.split(values[1:] - values[0], 2)
    gains = (above - below) ** 2 / 8 / np.maximum(abs(above + below), 1e-8)
    return gains[np.fmax(above, below) > 1e-9].max(initial=0)


def assert_honoured(result, arrays, constraint):
    labels = {
        axis: each for axis, each in constraint.items() if axis not in ("parameter", "value", "equal_across")
    }
    values = [cell.value_in(result.parameters) for cell in select(arrays, constraint["parameter"], labels)]
    assert set(values) == {constraint.get("value", values[0])}


@every_case
def test_a_fixed_and_a_shared_parameter_give_the_constrained_maximum(name):
    """Which two they are changes from case to case."""
    turn = len(name)
    shares = usable(name, sharing)
    constraints = [shares[turn % len(shares)]] if shares else []
    fixes = [
        each
        for each in usable(name, fixing)
        if each["parameter"] not in [c["parameter"] for c in constraints]
    ]
    constraints.append(fixes[turn % len(fixes)])

    result = fit_under(name, constraints)
    engine.assert_bound(result)
    assert result.result["converged"]
    for constraint in constraints:
        assert_honoured(result, bench(name).family.named_arrays(), constraint)
    assert result.result["n_parameters"] <= fitted(name).result["n_parameters"]
    assert result.log_likelihood < fitted(name).log_likelihood + 1e-3
    assert gain_left(result) < 1e-3


def test_every_family_has_a_case_with_a_shared_parameter():
    families = {case.model["family"] for case in CASES.values()}
    for family in families:
        assert any(usable(name, sharing) for name, case in CASES.items() if case.model["family"] == family)


def test_a_parameter_held_by_options_fixed_is_the_same_as_one_fixed_by_constraints():
    name = "regression_gaussian_missing"
    model, start = CASES[name].model, fitted(name).parameters | {"variances": [0.6, 0.9]}
    cells = [{"parameter": "variances", "component": k, "value": start["variances"][k]} for k in range(2)]
    held = fit(name, init={"parameters": start}, fixed=["variances"])
    constrained = fit(name, model=model | {"constraints": cells}, init={"parameters": start})
    assert constrained.log_likelihood == pytest.approx(held.log_likelihood, abs=1e-5)
    assert constrained.result["n_parameters"] == held.result["n_parameters"]


@pytest.mark.parametrize(
    ("constraints", "message"),
    [
        ([{"parameter": "slopes", "value": 0}], "has no parameter 'slopes'"),
        ([{"parameter": "coefficients", "term": ["x", "z"], "value": 0}], "has no term 'z'"),
        ([{"parameter": "variances", "equal_across": "term"}], "names the axis 'term'"),
        ([{"parameter": "variances", "component": 0, "equal_across": "component"}], "no two numbers"),
        ([{"parameter": "variances", "value": -1}], "outside the range"),
        ([{"parameter": "weights", "value": 0.3}], "contradicts the model"),
        (
            [{"parameter": "variances", "value": 1}, {"parameter": "variances", "component": 1, "value": 2}],
            r"constraints\[1\] contradicts model.constraints\[0\]",
        ),
    ],
)
def test_constraints_that_select_nothing_or_contradict_are_refused(constraints, message):
    name = "regression_gaussian_missing"
    with pytest.raises(InvalidRequest, match=message):
        engine.plan(fitted(name).table, CASES[name].model | {"constraints": constraints})


@pytest.mark.parametrize("code", ["VEV", "EEE"])
def test_constraints_can_fix_all_covariances_under_any_structure(code):
    """One triangle of each is enough."""
    rng = np.random.default_rng(0)
    x = np.concatenate([rng.normal(size=(60, 2)) @ [[1, 1], [0, 1]], rng.normal(6, [2, 1], (40, 2))])
    data = {"a": x[:, 0], "b": x[:, 1]}
    model = {"family": "gaussian_mixture", "n_components": 2, "covariance": code}
    given = 1.5 * np.array(engine.fit(data, model, n_starts=2).parameters["covariances"])
    cells = [
        {"parameter": "covariances", "component": k, "column": "ab"[i], "other_column": "ab"[j]}
        | {"value": given[k, i, j]}
        for k in range(2)
        for i, j in ((0, 0), (0, 1), (1, 1))
    ]
    start = {"parameters": {"covariances": given.tolist()}}
    held = engine.fit(data, model, init=start, fixed=["covariances"], n_starts=4)
    constrained = engine.fit(data, model | {"constraints": cells}, n_starts=4)
    np.testing.assert_allclose(constrained.parameters["covariances"], given, rtol=1e-12)
    assert constrained.log_likelihood == pytest.approx(held.log_likelihood, abs=1e-5)
    assert constrained.result["n_parameters"] == held.result["n_parameters"] == 5
    cells[0]["value"] *= 2
    with pytest.raises(InvalidRequest, match=r"that structure|contradicts"):
        engine.plan(data, model | {"constraints": cells})


def test_a_whole_parameter_may_have_more_numbers_than_equations_can():
    counts = np.random.default_rng(0).poisson(1, (20, 120))
    model = {"family": "multinomial_mixture", "n_components": 2}
    even = {"parameter": "probabilities", "value": 1 / 120}
    with patch("emserve.em.constraints.constraint_set.MOST_NUMBERS", 100):
        result = engine.fit(counts, model | {"constraints": [even]}, n_starts=1)
    assert np.unique(result.parameters["probabilities"]).tolist() == [1 / 120]
    assert result.result["n_parameters"] == 1
