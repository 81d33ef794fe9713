"""The enumeration table's figures, diagnostics, rotations and outcomes."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import emserve
from emserve.errors import InvalidRequest
from emserve.inference import design
from tests import reference
from tests.inference.published import report

FEW = {"n_starts": 8}


def fit_report(case, **fields):
    return emserve.fit(reference.path(f"models/{case['file']}"), case["model"] | fields, FEW)


@pytest.mark.parametrize("name", ["values_lca2_gof", "carcinoma_lca3_gof"])
def test_latent_classes_have_the_published_figures(name):
    fit = fit_report(case := report(name))
    found = fit.diagnostics()
    figures = fit.result | found["goodness_of_fit"]
    for figure in (
        "g_squared",
        "chi_square",
        "degrees_of_freedom",
        "classification_entropy",
        "sabic",
        "caic",
    ):
        assert figures[figure] == pytest.approx(case[figure], rel=1e-4), figure
    assert [warning.code for warning in found["warnings"]] == ["sparse_table"] * name.startswith("carcinoma")


@pytest.mark.parametrize("method", ["varimax", "promax", "oblimin"])
def test_rotations_have_the_published_loadings(method):
    fit = fit_report(case := report("bfi_fa5_rotations"), rotation=method)
    ours, wanted = np.array(fit.result["rotation"]["loadings"]), np.array(case[method]["loadings"])
    matching = np.round(np.linalg.lstsq(ours, wanted)[0])  # order and signs
    assert_allclose(ours @ matching, wanted, atol=1e-3)
    correlations = matching.T @ fit.result["rotation"]["factor_correlations"] @ matching
    assert_allclose(correlations, case[method].get("factor_correlations", np.eye(5)), atol=1e-3)
    if method == "varimax":
        found = fit.diagnostics()["goodness_of_fit"]
        assert (found["chi_square"], found["degrees_of_freedom"]) == pytest.approx((case["chi_square"], 185))


def test_a_rotation_turns_the_scores_and_leaves_the_model():
    rng = np.random.default_rng(0)
    factors = rng.normal(size=(500, 2)) @ [[1, 0.5], [0, 0.87]]
    x = factors.repeat(4, axis=1) + 0.5 * rng.normal(size=(500, 8))
    x[rng.random(x.shape) < 0.05] = np.nan
    model = {"family": "factor_analysis", "n_components": 2}
    plain, rotated = (emserve.fit(x, model | more, FEW) for more in ({}, {"rotation": "oblimin"}))
    assert rotated.result["parameters"] == plain.result["parameters"]
    assert abs(np.corrcoef(rotated.predictions()["scores"].T, factors.T)[:2, 2:]).max(axis=1).min() > 0.94
    assert rotated.impute(x[:20]) == plain.impute(x[:20])
    assert rotated.summary()["tables"][0]["rows"][0][1:3] == rotated.result["rotation"]["loadings"][0]
    assert plain.diagnostics()["goodness_of_fit"]["p_value"] > 0.01
    assert emserve.fit(x, model | {"n_components": 1}, FEW).diagnostics()["goodness_of_fit"]["rmsea"] > 0.2


@pytest.fixture(scope="module")
def survey():
    """Two overlapping classes. `e` copies `d` now and then, and `spend` and `renewed` are outcomes."""
    rng = np.random.default_rng(0)
    n, second = 4000, rng.random(4000) < 0.35
    data = {name: rng.random(n) < np.where(second, 0.75, 0.25) for name in "abcd"}
    data["e"] = np.where(rng.random(n) < 0.25, data["d"], rng.random(n) < 0.5)
    data["spend"] = np.where(rng.random(n) < 0.1, np.nan, rng.normal(10 + 5 * second))
    return data | {
        "renewed": np.where(rng.random(n) < np.where(second, 0.9, 0.3), "yes", "no"),
        "noise": rng.normal(size=n),
    }


def classes_of(data, columns, **fields):
    return emserve.fit(
        data,
        {"family": "latent_class", "n_components": 2, "columns": list(columns), **fields},
        {"n_starts": 1},
    )


def test_bivariate_residuals_are_pearsons_and_point_at_the_dependent_pair(survey):
    fit = classes_of(survey, "abcde")
    pairs, found = fit.diagnostics()["bivariate_residuals"], fit.parameters
    d, e = (found["distributions"][name]["probabilities"] for name in "de")
    expected = 4000 * (d.T * found["weights"]) @ e
    observed = np.bincount(2 * survey["d"] + survey["e"])
    pearson = stats.chisquare(observed, expected.ravel()).statistic
    assert pairs[0] == {
        "columns": ["d", "e"],
        "residual": pytest.approx(pearson, rel=1e-3),
        "degrees_of_freedom": 1,
        "p_value": pytest.approx(stats.chi2.sf(pairs[0]["residual"], 1)),
    }

    twin = classes_of(
        survey | {"twin": survey["noise"] + survey["a"]}, [*"abcd", "spend", "twin"]
    ).diagnostics()
    assert twin["bivariate_residuals"][0]["columns"] == ["a", "twin"]
    assert twin["goodness_of_fit"] is None
    traits = emserve.fit(survey, {"family": "item_response", "columns": list("abcde")}).diagnostics()
    assert traits["bivariate_residuals"][0]["columns"] == ["d", "e"]
    assert traits["goodness_of_fit"]["degrees_of_freedom"] == 31 - 10


def one_class_pairs(data):
    model = {"family": "latent_class", "n_components": 1, "distributions": "categorical"}
    return emserve.fit(data, model).diagnostics()["bivariate_residuals"]


def test_a_small_residual_on_many_degrees_of_freedom_has_a_small_p_value():
    rng = np.random.default_rng(0)
    a = rng.integers(6, size=2000)
    b = np.where(rng.random(2000) < 0.07, a, rng.integers(6, size=2000))
    (pair,) = one_class_pairs({"a": a, "b": b})
    wanted = stats.chi2_contingency(stats.contingency.crosstab(a, b).count)
    assert pair["residual"] < 4
    assert pair["p_value"] == pytest.approx(wanted.pvalue, rel=1e-3)
    assert pair["p_value"] < 1e-3


def test_rare_levels_do_not_make_independent_columns_look_dependent():
    rng = np.random.default_rng(0)
    shares = 1 / np.arange(1, 31) ** 1.5
    pairs = one_class_pairs({f"c{j}": rng.choice(30, 400, p=shares / shares.sum()) for j in range(20)})
    assert np.mean([pair["p_value"] < 0.01 for pair in pairs]) < 0.03


def test_the_classification_table_includes_the_noise():
    rng = np.random.default_rng(0)
    x = np.concatenate(
        [rng.normal(size=(150, 2)), rng.normal(6, size=(100, 2)), rng.uniform(-9, 15, (50, 2))]
    )
    fit = emserve.fit(x, {"n_components": 2, "covariance": "diag", "noise_component": True}, {"n_starts": 2})
    rows, table = fit.predictions(), fit.diagnostics()["classification"]
    posterior = np.column_stack([rows["probabilities"], rows["noise_probability"]])
    assert_allclose(table, [posterior[rows["label"] == k].mean(axis=0) for k in (0, 1, -1)], atol=1e-12)


def test_a_tests_standard_error_is_that_of_its_information(survey):
    tables = emserve.fit(survey, {"family": "item_response", "columns": list("abcd")}).summary()["tables"]
    (table,) = [table for table in tables if "information" in table["columns"]]
    for _, information, error in table["rows"]:
        assert error == pytest.approx(information**-0.5)


def test_outcomes_undo_misclassification(survey):
    fit = classes_of(survey, "abcd")
    rows = fit.predictions()
    label, posterior, seen = rows["label"], rows["probabilities"], ~np.isnan(survey["spend"])
    assert_allclose(fit.diagnostics()["classification"], [posterior[label == k].mean(axis=0) for k in (0, 1)])
    spend, renewed, noise = fit.outcomes(["spend", "renewed", "noise"])["items"]
    errors = np.array([posterior[label == k].sum(axis=0) for k in (0, 1)]).T / posterior.sum(axis=0)[:, None]
    counts, y = np.linalg.inv(errors)[label[seen]], survey["spend"][seen]
    assert_allclose(spend["means"], y @ counts / counts.sum(axis=0))
    assert_allclose(spend["means"], [10, 15], atol=0.4)
    assert_allclose(renewed["shares"][:, 1], [0.3, 0.9], atol=0.04)
    assert (survey["renewed"][label == 1] == "yes").mean() < renewed["shares"][1, 1] - 0.04
    assert (renewed["degrees_of_freedom"], renewed["p_value"] < 1e-9, noise["p_value"] > 0.01) == (
        1,
        True,
        True,
    )
    assert [item["column"] for item in fit.outcomes()["items"]] == ["e", "spend", "renewed", "noise"]
    for name in ("a", "absent"):
        with pytest.raises(InvalidRequest) as refusal:
            fit.outcomes(name)
        assert refusal.value.field == "column"


def test_an_outcome_may_follow_a_membership_covariate():
    rng = np.random.default_rng(0)
    x = rng.normal(size=5000)
    second = rng.logistic(size=5000) < 1.5 * x - 0.7
    data = {name: rng.random(5000) < np.where(second, 0.75, 0.25) for name in "abcd"}
    y = 2 * x + rng.normal(size=5000)
    (found,) = classes_of(data | {"x": x, "y": y}, "abcd", membership_columns=["x"]).outcomes("y")["items"]
    assert (
        abs(found["means"] - [y[~second].mean(), y[second].mean()]) < 2.5 * found["standard_errors"]
    ).all()
    assert found["standard_errors"].max() < 0.1


def test_an_outcomes_error_includes_that_of_the_classes():
    """Against refits with one more row of each kind, whose squared effects add up to the variance."""
    kinds = np.array(list(np.ndindex(2, 2, 2, 2)))
    chances = np.array([[0.2, 0.3, 0.25, 0.1], [0.8, 0.7, 0.75, 0.9]])[:, None]
    counts = np.round(1e4 * np.array([0.6, 0.4]) @ np.where(kinds, chances, 1 - chances).prod(axis=2))
    model = {"family": "latent_class", "n_components": 2, "columns": list("abc"), "weight_column": "n"}

    def outcome(weights):
        data = dict(zip("abc", kinds.T.astype(bool), strict=False)) | {"y": 1.5 * kinds[:, 3], "n": weights}
        return emserve.fit(data, model, {"n_starts": 1, "tol": 1e-14, "calibrate": False}).outcomes("y")[
            "items"
        ][0]

    found = outcome(counts)
    effects = np.array([outcome(counts + more)["means"] - found["means"] for more in np.eye(16)])
    assert_allclose(found["standard_errors"], np.sqrt(counts @ effects**2), rtol=0.01)


def test_clusters_may_stand_in_any_order_and_span_pieces(survey, monkeypatch):
    school = np.random.default_rng(1).integers(50, size=4000)
    data = {"group": 100 * survey["a"] + survey["noise"], "spend": survey["spend"], "school": school}
    options = {"standard_errors": "sandwich", "cluster_column": "school", "n_starts": 1}
    fit = emserve.fit(data, {"columns": ["group"], "n_components": 2, "covariance": "diag"}, options)
    monkeypatch.setattr(design, "NUMBERS_AT_ONCE", 100)
    (found,) = fit.outcomes("spend")["items"]
    members = ~survey["a"] & ~np.isnan(survey["spend"])
    totals = np.bincount(school[members], survey["spend"][members] - found["means"][0]) / members.sum()
    assert found["standard_errors"][0] == pytest.approx(np.sqrt(totals @ totals * 50 / 49), rel=1e-4)


def test_a_regressions_predictor_may_drive_an_outcome():
    """The lines meet at x = 0, so that a small x passes for the larger class."""
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 2, 4000)
    is_steep = rng.random(4000) < 0.3
    outcomes = {"shared": 3 * x**2 + is_steep, "own": np.where(is_steep, 4 * x, -x)}
    data = {"x": x, "y": 3 * x * is_steep + rng.normal(size=4000)} | outcomes
    model = {"family": "regression_mixture", "response_column": "y", "columns": ["x"], "n_components": 2}
    found = emserve.fit(data, model | {"distribution": "gaussian"}, FEW).outcomes(list(outcomes))["items"]
    for item, truth in zip(found, ([4, 5], [-1, 4]), strict=True):
        assert (abs(item["means"] - truth) < 3 * item["standard_errors"]).all()
        assert item["standard_errors"].max() < 0.15


def test_a_subject_counts_once_wherever_its_rows_stand():
    rng = np.random.default_rng(0)
    subject, t = rng.permutation(np.arange(40).repeat(5)), rng.normal(size=200)
    age = rng.normal(40, 5, 40)
    data = {"id": subject, "t": t, "y": 9 * (subject < 15) + t + rng.normal(size=200), "age": age[subject]}
    model = {"family": "regression_mixture", "response_column": "y", "columns": ["t"], "subject_column": "id"}
    (found,) = emserve.fit(data, model | {"n_components": 2}, FEW).outcomes("age")["items"]
    assert_allclose(found["means"], [age[15:].mean(), age[:15].mean()])
    assert_allclose(found["standard_errors"], [stats.sem(age[15:]), stats.sem(age[:15])], rtol=0.04)


def test_one_step_residuals_show_what_a_sequence_model_misses():
    rng = np.random.default_rng(0)
    y = rng.normal(size=300).cumsum() + rng.normal(size=300)
    flat = emserve.fit({"y": y}, {"family": "hmm", "n_components": 1}).diagnostics()[
        "residual_autocorrelation"
    ]["y"]
    gaps = y - y.mean()
    assert flat[2] == pytest.approx((gaps[3:] * gaps[:-3]).mean() / gaps.var())
    level = {"transition_matrix": [[1]], "observation_matrix": [[1]]}
    fit = emserve.fit(
        {"y": y},
        {"family": "state_space"},
        {"init": {"parameters": level}, "fixed": list(level), "n_starts": 1},
    )
    found = {name: value.item() for name, value in fit.parameters.items()}
    mean, variance, residuals = found["initial_mean"], found["initial_covariance"], []
    for cell in y:
        residuals.append(cell - mean)
        gain = variance / (variance + found["observation_covariance"])
        mean, variance = mean + gain * residuals[-1], variance * (1 - gain) + found["transition_covariance"]
    lag_1 = (np.mean(np.multiply(residuals[1:], residuals[:-1])) - np.mean(residuals) ** 2) / np.var(
        residuals
    )
    assert fit.diagnostics()["residual_autocorrelation"]["y"][0] == pytest.approx(lag_1)
