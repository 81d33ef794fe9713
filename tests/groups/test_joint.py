"""Groups that share parameters are one fit, in every family."""

from functools import cache

import httpx
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from typer.testing import CliRunner

import emserve
from emserve.cli import app
from emserve.errors import InvalidRequest
from emserve.families.registry import FAMILIES
from emserve.inference.groups import estimates_of
from emserve.model.selection import Candidate
from emserve.prediction.groups.model import model_of_group
from emserve.schemas.estimates import EstimatesQuery
from tests import engine
from tests.groups.test_separate import CASES, halves, joined


def shared(*parameters, **labels):
    return [{"parameter": name, "equal_across": "group", **labels} for name in parameters]


def table_of(fitted, **query):
    return estimates_of(fitted.model, EstimatesQuery(**query))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_shared_parameter_is_one_number_under_the_bound(family):
    case, data = CASES[family], joined(halves(family))
    options = case.options | {"n_starts": 1, "max_iter": 8}
    model = case.model | {"group_column": "site"}
    plan = engine.plan(data, model, **options)
    arrays = plan.build(Candidate(plan.grid.sizes[0], plan.grid.structures[0])).named_arrays()
    parameter = max(arrays, key=len).parameter
    fitted = engine.fit(data, model | {"constraints": shared(parameter)}, through_bytes=True, **options)

    engine.assert_bound(fitted)
    first, second = (
        [row["estimate"] for row in table_of(fitted, parameter=[parameter], group=name)["items"]]
        for name in "ab"
    )
    assert first == second
    assert fitted.trace[-1]["log_likelihood"] == fitted.log_likelihood
    assert sum(row["log_likelihood"] for row in fitted.groups.values()) == pytest.approx(
        fitted.log_likelihood
    )
    assert np.nansum(np.array(fitted.predict()["log_density"], float)) == pytest.approx(fitted.log_likelihood)


@cache
def shops():
    """Two kinds of customer, in other shares at each shop. The shop "tiny" has too few rows for a model."""
    rng = np.random.default_rng(0)
    shop = rng.permutation(np.repeat(["east", "west", "tiny"], [200, 150, 3]))
    is_high = rng.random(len(shop)) < np.where(shop == "east", 0.25, 0.6)
    return {"shop": shop, "x": rng.normal(4 * is_high), "y": rng.normal(size=len(shop))}


def without_tiny():
    return {name: cells[shops()["shop"] != "tiny"] for name, cells in shops().items()}


MIXTURE = {"family": "gaussian_mixture", "n_components": 2, "columns": ["x", "y"], "covariance": "full"}
BY_SHOP = MIXTURE | {"group_column": "shop", "constraints": shared("means", "covariances")}


@cache
def by_shop(**options):
    return engine.fit(without_tiny(), BY_SHOP, n_starts=4, **options)


def test_shares_by_group_are_the_group_as_a_covariate_of_membership():
    fitted = by_shop(standard_errors="information")
    other = engine.fit(
        without_tiny(), MIXTURE | {"membership_columns": ["shop"]}, n_starts=4, standard_errors="information"
    )
    assert fitted.log_likelihood == pytest.approx(other.log_likelihood, abs=1e-4)
    assert fitted.result["n_parameters"] == other.result["n_parameters"] == 12
    ours, theirs = table_of(fitted, parameter=["means"], group="west"), table_of(other, parameter=["means"])
    for figure in ("estimate", "standard_error"):
        assert_allclose(*([row[figure] for row in each["items"]] for each in (ours, theirs)), atol=2e-4)


def test_the_covariance_reaches_across_groups():
    found = table_of(by_shop(standard_errors="information"), parameter=["means"], covariance=True)
    covariance = np.array(found["covariance"])
    assert [row["group"] for row in found["items"]] == ["east"] * 4 + ["west"] * 4
    assert_allclose(covariance, np.tile(covariance[:4, :4], (2, 2)), rtol=1e-6)
    assert_allclose(np.diag(covariance) ** 0.5, [row["standard_error"] for row in found["items"]])


@pytest.mark.parametrize("options", [{"bootstrap": 24}, {"standard_errors": "sandwich"}], ids=str)
def test_errors_by_resampling_agree_with_the_information(options):
    errors = [
        [row["standard_error"] for row in table_of(each, parameter=["weights", "means"])["items"]]
        for each in (by_shop(**options), by_shop(standard_errors="information"))
    ]
    assert_allclose(*errors, rtol=0.45)


def test_a_small_group_gets_the_pooled_model_and_the_others_are_calibrated():
    fitted = engine.fit(shops(), BY_SHOP | {"n_components": [1, 2]}, n_starts=4, calibrate=True)
    assert {name: row["pooled"] for name, row in fitted.groups.items()} == {
        "east": False,
        "tiny": True,
        "west": False,
    }
    assert fitted.result["model"]["n_components"] == 2 and "joint_size" in fitted.decisions
    assert fitted.result["n_parameters"] == 12 + 11
    assert model_of_group(fitted.model, "west").document.calibration
    assert 0.05 < np.mean(np.array(fitted.predict()["p_value"]) < 0.1) < 0.15


def test_the_result_repeats_the_fit_and_a_refit_starts_at_each_groups_parameters():
    fitted = by_shop(standard_errors="information")
    again = engine.fit(without_tiny(), fitted.result["model"], n_starts=4)
    assert again.log_likelihood == pytest.approx(fitted.log_likelihood)
    refit = engine.fit(without_tiny(), warm_start=fitted, standard_errors=None)
    assert refit.initial_log_likelihood == pytest.approx(fitted.log_likelihood)
    assert refit.result["n_parameters"] == 12
    assert engine.fit(without_tiny(), MIXTURE, n_starts=4).parameters == fitted.parameters


def test_a_number_is_fixed_in_one_group_alone():
    constraint = {"parameter": "weights", "group": "west", "component": 1, "value": 0.6}
    fitted = engine.fit(
        without_tiny(), BY_SHOP | {"constraints": [*BY_SHOP["constraints"], constraint]}, n_starts=6
    )
    east, west = (model_of_group(fitted.model, name).parameters for name in ("east", "west"))
    assert west["weights"][1] == 0.6 and east["weights"][1] == pytest.approx(0.25, abs=0.06)
    assert fitted.result["n_parameters"] == 11


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"constraints": shared("means", group=["east", "north"])}, "has no group 'north'"),
        ({"constraints": shared("means", group=["east", "tiny"])}, "under 10 rows"),
        ({"constraints": shared("loadings")}, "no parameter 'loadings'"),
        ({"group_column": None}, "names the axis 'group'"),
    ],
)
def test_a_constraint_that_cannot_hold_is_refused_at_once(changes, message):
    with pytest.raises(InvalidRequest, match=message):
        engine.plan(shops(), BY_SHOP | changes)


def test_invariance_from_end_to_end(embedded_service, tmp_path):
    rng = np.random.default_rng(0)
    school = rng.choice(["north", "south"], 200)
    ability = rng.normal(school == "south")
    data = pd.DataFrame({name: rng.normal(ability) for name in "abcd"} | {"school": school})
    model = {"family": "factor_analysis", "factors": {"f": list("abcd")}, "group_column": "school"}
    scalar, options = model | {"constraints": shared("loadings", "mean")}, {"n_starts": 2}
    with emserve.Client(embedded_service.url) as client:
        free = client.fit(data, model, options)
        fit = client.fit(data, scalar, options | {"standard_errors": "information"})
        local = emserve.fit(data, scalar, options)
        assert fit.comparison(free) == pytest.approx(local.comparison(emserve.fit(data, model, options)))
        shown = CliRunner().invoke(
            app, ["comparison", fit.id, "--against", free.id, "--url", embedded_service.url]
        )
        assert "on 6 degrees of freedom, p = " in shown.stdout, shown.output
        assert fit.diagnostics()["goodness_of_fit"]["degrees_of_freedom"] == 10
        for served in (fit, emserve.load(fit.export(tmp_path / "model.json"))):
            assert served.estimates("factor_means")["estimate"][1] == pytest.approx(0.9, abs=0.35)
            assert_allclose(served.predict(data)["p_value"], local.predict(data)["p_value"])
        assert client.fit(data, options={"init": {"fit_id": fit.id}}).result["n_parameters"] == 18
        for page in ("", "/picture", "/diagnostics"):
            assert httpx.get(fit.url + page).status_code == 200, page


@pytest.mark.parametrize(("parameter", "is_identified"), [("probabilities", True), ("weights", False)])
def test_two_tests_in_two_populations_are_identified_if_their_errors_are_shared(parameter, is_identified):
    """Hui and Walter's model."""
    counts = [14, 4, 9, 528, 887, 31, 37, 367]
    data = {"site": np.repeat(list("ppppqqqq"), counts)}
    data |= {"a": np.repeat([1, 1, 0, 0] * 2, counts), "b": np.repeat([1, 0] * 4, counts)}
    model = {"family": "latent_class", "n_components": 2, "group_column": "site"}
    fitted = engine.fit(data, model | {"constraints": shared(parameter)}, n_starts=2, calibrate=False)
    assert ("not_identified" not in fitted.warnings) == is_identified
    assert "pooled_not_identified" in fitted.decisions


@cache
def two_factors():
    rng = np.random.default_rng(0)
    values = rng.normal(size=(400, 2)).repeat(3, axis=1) + rng.normal(0, 0.7, (400, 6))
    return dict(zip("abcdef", values.T, strict=True)) | {"site": np.resize(["p", "q"], 400)}


def test_exploratory_factors_with_shared_loadings_have_standard_errors():
    model = {"family": "factor_analysis", "n_components": 2, "group_column": "site"}
    model |= {"constraints": shared("loadings")}
    fitted = engine.fit(two_factors(), model, n_starts=1, standard_errors="information", calibrate=False)
    assert "not_identified" not in fitted.warnings
    assert all(0 < row["standard_error"] < 0.2 for row in table_of(fitted, parameter=["loadings"])["items"])


@pytest.mark.parametrize("is_uncorrelated", [False, True])
def test_a_factor_of_two_columns_is_identified_only_by_its_correlation(is_uncorrelated):
    zero = {"parameter": "factor_covariance", "factor": "f", "other_factor": "g", "value": 0}
    model = {"family": "factor_analysis", "factors": {"f": list("abc"), "g": list("de")}}
    model |= {"constraints": [zero] * is_uncorrelated}
    fitted = engine.fit(two_factors(), model, n_starts=1, max_iter=2, calibrate=False)
    assert ("not_identified" in fitted.warnings) == is_uncorrelated


def test_classes_of_shared_weights_correspond_by_size_and_not_by_place():
    rng = np.random.default_rng(0)
    x = rng.normal(np.repeat([0, 8, 0, 8], [30, 170, 150, 50]))
    model = {"family": "gaussian_mixture", "n_components": 2, "group_column": "site"}
    data = {"x": x, "site": np.repeat(["p", "q"], 200)}
    fitted = engine.fit(data, model | {"constraints": shared("weights")}, n_starts=2, tol=0, max_iter=5)
    weights = [row["estimate"] for row in table_of(fitted, parameter=["weights"])["items"]]
    assert weights == pytest.approx([0.8, 0.2] * 2, abs=1e-3)
