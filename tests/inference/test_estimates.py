"""The estimates table: its names in every family, and its figures against independent answers."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import softmax

import emserve
from emserve.distributions import registry
from emserve.em.axes import AXES, select
from emserve.em.parameters import placeholder
from emserve.errors import InvalidRequest
from emserve.inference import shown
from emserve.model.selection import Candidate
from tests import engine
from tests.families.case import all_cases
from tests.plugins.trial_distributions import ClosedNormal

CASES = {case.name: case for case in all_cases()}


def family_of(data, model, **options):
    plan = engine.plan(data, model, **options)
    first = Candidate(plan.grid.sizes[0], plan.grid.structures[0])
    return plan.spec.for_candidate(first).build(plan.layout)


@pytest.mark.parametrize("name", CASES)
def test_every_number_has_one_name_of_its_own_before_any_fit(name):
    case = CASES[name]
    family = family_of(case.columns(), case.model, **case.options)
    cells = [cell for array in shown.tabulated_arrays(family) for cell in array.cells()]
    with np.errstate(all="ignore"):
        numbers = shown.numbers_in(shown.tabulated(family, placeholder(family.specs)))
    assert sorted((cell.path for cell in cells), key=str) == sorted((path for path, _ in numbers), key=str)
    assert len({cell.name for cell in cells}) == len(cells)
    assert {axis for cell in cells for axis in cell.labels} <= set(AXES)


def rows_of(table, **labels):
    return [row for row in table.to_records() if all(row[axis] == label for axis, label in labels.items())]


@pytest.fixture(scope="module")
def survey():
    """Three classes that `y` tells apart for certain, so their membership is a plain multinomial logit."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=600)
    odds = np.array([0.8, 0.4, 0]) + np.outer(x, [0, 0.7, -0.5])
    classes = (odds + rng.gumbel(size=odds.shape)).argmax(axis=1)
    smokes = np.where(rng.random(600) < 0.2 + 0.3 * classes, "yes", "no")
    return {"y": 30 * classes + rng.normal(size=600), "smokes": smokes, "x": x}, classes


MODEL = {"family": "latent_class", "n_components": 3, "columns": ["y", "smokes"], "membership_columns": ["x"]}


@pytest.fixture(scope="module")
def fit(survey):
    return emserve.fit(survey[0], MODEL, {"standard_errors": "information", "n_starts": 2})


def test_rows_are_selected_by_name_and_lead_to_the_exported_cells(survey, fit):
    arrays = family_of(survey[0], MODEL).named_arrays()
    cells = select(arrays, "probabilities", {"column": "smokes", "component": [0, 2], "level": "yes"})
    assert [cell.path for cell in cells] == [
        ("distributions", "smokes", "probabilities", k, 1) for k in (0, 2)
    ]
    assert cells[1].name == "probabilities[component 2, smokes = yes]"
    assert select(arrays, "weights", {"column": "smokes"}) == []
    (row,) = rows_of(fit.estimates(), parameter="probabilities", component=2, level="yes")
    assert row["estimate"] == cells[1].value_in(fit.result["parameters"])
    assert row["standard_error"] == cells[1].value_in(fit.result["standard_errors"])
    assert [row["lower"], row["upper"]] == cells[1].value_in(fit.result["intervals"])
    assert (row["term"], row["p_value"]) == (None, None)


@pytest.mark.parametrize("reference", [0, 1, 2])
def test_odds_ratios_against_any_class_are_those_of_a_multinomial_logit(survey, fit, reference):
    design = np.column_stack([np.ones(600), survey[0]["x"]])
    table = fit.estimates("membership_coefficients", reference=reference, covariance=True)
    logits = table["estimate"].reshape(3, 2)
    chances = softmax(design @ logits.T, axis=1)
    assert_allclose(design.T @ (np.eye(3)[survey[1]] - chances), 0, atol=0.02)
    assert not logits[reference].any()
    information = np.einsum("nk,kj,na,nb->kajb", chances, np.eye(3), design, design)
    information -= np.einsum("nk,nj,na,nb->kajb", chances, chances, design, design)
    free = np.ix_(*[table["component"] != reference] * 2)
    wanted = np.zeros((6, 6))
    wanted[free] = np.linalg.inv(information.reshape(6, 6)[free])
    assert_allclose(table["covariance"], wanted, atol=2e-6)
    assert_allclose(table["standard_error"], np.sqrt(np.diag(wanted)), atol=1e-5)

    ratios = fit.estimates(reference=reference, exponentiate=True)
    (row,) = rows_of(ratios, term="x", component=(reference + 1) % 3)
    place = 2 * row["component"] + 1
    slope, error = logits.flat[place], wanted[place, place] ** 0.5
    found = [row[name] for name in ("estimate", "lower", "upper")]
    assert_allclose(found, np.exp(slope + error * np.array([0, -1.96, 1.96])), rtol=1e-3)
    assert row["p_value"] == pytest.approx(2 * stats.norm.sf(abs(slope / error)), rel=0.02)
    assert sum(row["estimate"] for row in rows_of(ratios, parameter="weights")) == pytest.approx(1)


def test_a_bootstraps_covariance_agrees_with_its_errors_and_an_export_keeps_both(survey, tmp_path):
    fit = emserve.fit(survey[0], MODEL, {"bootstrap": 10, "n_starts": 2})
    table = fit.estimates(covariance=True)
    assert_allclose(np.diag(table["covariance"]), table["standard_error"] ** 2)
    assert_allclose(table["covariance"][:3, :3].sum(), 0, atol=1e-12)  # the weights sum to 1
    (against_0,) = rows_of(table, term="x", component=1)
    (against_1,) = rows_of(fit.estimates(reference=1), term="x", component=0)
    assert (against_1["lower"], against_1["upper"]) == (-against_0["upper"], -against_0["lower"])
    assert emserve.load(fit.export(tmp_path / "model.json")).estimates(covariance=True) == table


def test_a_large_model_keeps_the_covariance_of_its_logits(survey, monkeypatch):
    monkeypatch.setattr(shown, "MOST_COVERED", 4)
    fit = emserve.fit(survey[0], MODEL, {"standard_errors": "sandwich", "n_starts": 2})
    table = fit.estimates("membership_coefficients", reference=2, covariance=True)
    assert np.isfinite(table["covariance"]).all()
    row = table.to_records()[1]
    assert row["p_value"] == pytest.approx(2 * stats.t.sf(abs(row["estimate"] / row["standard_error"]), 599))
    with pytest.raises(InvalidRequest, match="leaves out weights"):
        fit.estimates(covariance=True)


def test_a_states_expected_duration_has_its_error_by_the_delta_method():
    rng = np.random.default_rng(0)
    y = 20 * (np.cumsum(rng.random(400) < 0.2) % 2) + rng.normal(size=400)
    model = {"family": "hmm", "n_components": 2, "covariance": "diag"}
    table = emserve.fit({"y": y}, model, {"standard_errors": "information", "n_starts": 2}).estimates()
    (leaving,) = rows_of(table, parameter="transitions", component=0, to=1)
    (duration,) = rows_of(table, parameter="expected_duration", component=0)
    assert duration["estimate"] == pytest.approx(1 / leaving["estimate"])
    assert duration["standard_error"] == pytest.approx(
        leaving["standard_error"] / leaving["estimate"] ** 2, 1e-3
    )
    assert_allclose(
        [duration["lower"], duration["upper"]], [1 / leaving["upper"], 1 / leaving["lower"]], 1e-3
    )


def test_a_factors_reliability_is_omega():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(500, 1)) + rng.normal(size=(500, 4))
    model = {"family": "factor_analysis", "n_components": 1}
    fit = emserve.fit(x, model, {"standard_errors": "information", "n_starts": 1})
    (row,) = fit.estimates("reliability").to_records()
    assert row["estimate"] == pytest.approx(
        1 - fit.parameters["noise_variances"].sum() / x.sum(axis=1).var(), 1e-3
    )
    # With equal loadings it is Cronbach's α, whose variance is 2 d (1 − α)² / ((d − 1) n).
    assert row["standard_error"] == pytest.approx((1 - row["estimate"]) * (8 / 3 / 500) ** 0.5, rel=0.03)


def test_a_plug_ins_fields_are_rows(survey, monkeypatch):
    monkeypatch.setitem(registry._plugins, "closed_normal", registry._plugin_kind(ClosedNormal, "trials"))
    model = {"family": "latent_class", "n_components": 1, "distributions": "closed_normal"}
    fit = emserve.fit({"x": survey[0]["x"]}, model, {"n_starts": 1})
    found = {row["parameter"]: [row["estimate"]] for row in rows_of(fit.estimates(), column="x")}
    assert found | {"type": "closed_normal"} == fit.result["parameters"]["distributions"]["x"]
    assert "standard_error" not in fit.estimates()
    for asked in ({"covariance": True}, {"reference": 0}, {"exponentiate": True}):
        with pytest.raises(InvalidRequest) as refusal:
            fit.estimates(**asked)
        assert [refusal.value.field] == list(asked)


@pytest.mark.parametrize("asked", [{"parameter": "wieghts"}, {"reference": 3}, {"reference": "keen"}])
def test_an_unknown_parameter_or_class_is_refused(fit, asked):
    with pytest.raises(InvalidRequest) as refusal:
        fit.estimates(**asked)
    assert [refusal.value.field] == list(asked)
