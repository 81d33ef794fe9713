import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats
from scipy.special import expit, log_softmax, logsumexp, softmax, xlogy

from emserve.distributions.regression.registry import build_regression
from emserve.em.data import Rows, Variable
from emserve.errors import InvalidRequest
from tests import engine, reference
from tests.families.cases.regression_mixture import TRUTH, data, model

every_distribution = pytest.mark.parametrize("distribution", TRUTH)
MEANS = {
    "gaussian": lambda linear: linear,
    "poisson": np.exp,
    "negative_binomial": np.exp,
    "bernoulli": expit,
}


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="module")
def lines():
    return engine.fit(data("gaussian")(np.random.default_rng(0)), model("gaussian"), n_starts=4)


def terms_of(columns):
    group = np.array(columns["group"])
    return np.stack([np.ones(len(group)), columns["x"], group == "b", group == "c"], axis=1)


def log_joints(columns, distribution, parameters):
    means = MEANS[distribution](terms_of(columns) @ np.transpose(parameters["coefficients"]))
    y = np.array(columns["y"], dtype=float)[:, None]
    if distribution == "gaussian":
        return np.log(parameters["weights"]) + stats.norm.logpdf(y, means, np.sqrt(parameters["variances"]))
    if distribution == "negative_binomial":
        a = np.array(parameters["dispersions"])
        return np.log(parameters["weights"]) + stats.nbinom.logpmf(y, a, a / (a + means))
    return np.log(parameters["weights"]) + getattr(stats, distribution).logpmf(y, means)


@every_distribution
def test_the_trace_matches_enumeration(rng, distribution):
    columns = data(distribution, 80)(rng)
    fitted = engine.fit(columns, model(distribution), accelerate=False, tol=0, max_iter=3, n_starts=1)
    for row in fitted.trace:
        before, after = (
            log_joints(columns, distribution, fitted.snapshot(row["iteration"] - t)) for t in (1, 0)
        )
        posterior = softmax(before, axis=1)
        q, entropy = (posterior * after).sum(), -xlogy(posterior, posterior).sum()
        expected = {
            "expected_log_joint": q,
            "entropy": entropy,
            "elbo": q + entropy,
            "log_likelihood": logsumexp(after, axis=1).sum(),
            "kl": -entropy - (posterior * log_softmax(after, axis=1)).sum(),
        }
        assert {name: row[name] for name in expected} == pytest.approx(expected, rel=1e-8, abs=1e-9)


@pytest.mark.parametrize("distribution", ["gaussian", "poisson", "bernoulli"])
def test_one_component_matches_direct_maximisation(rng, distribution):
    columns = data(distribution)(rng)
    fitted = engine.fit(columns, model(distribution, 1))
    x, y = terms_of(columns), np.array(columns["y"], dtype=float)
    best = optimize.root(
        lambda b: (y - MEANS[distribution](x @ b)) @ x, [2 * (distribution == "poisson"), 0, 0, 0]
    )
    assert fitted.parameters["terms"] == ["intercept", "x", "group[b]", "group[c]"]
    assert_allclose(fitted.parameters["coefficients"][0], best.x, rtol=1e-6)


def test_a_newton_step_that_overshoots_is_shortened(rng):
    x = np.append(rng.normal(size=400), 60)
    columns = {"x": x, "y": rng.poisson(np.exp(np.minimum(x, 2)))}
    start = {"weights": [1], "coefficients": [[0, -0.05]]}
    fitted = engine.fit(columns, model("poisson", 1), init={"parameters": start}, accelerate=False)
    engine.assert_bound(fitted)
    assert fitted.result["n_passes"] > fitted.result["n_iterations"] + 1
    assert fitted.log_likelihood == pytest.approx(engine.fit(columns, model("poisson", 1)).log_likelihood)


@every_distribution
def test_predictions_follow_from_the_parameters(rng, distribution):
    fitted, columns = (
        engine.fit(data(distribution)(rng), model(distribution), n_starts=1),
        data(distribution, 9)(rng),
    )
    parameters = fitted.parameters
    joints, predicted = log_joints(columns, distribution, parameters), fitted.predict(columns)
    means = (
        MEANS[distribution](terms_of(columns) @ np.transpose(parameters["coefficients"]))
        @ parameters["weights"]
    )
    assert_allclose(predicted["probabilities"], softmax(joints, axis=1), atol=1e-9)
    assert_allclose(predicted["log_density"], logsumexp(joints, axis=1))
    assert_allclose(predicted["mean"], means)

    del columns["y"]
    predicted = fitted.predict(columns)
    assert_allclose(predicted["mean"], means)
    assert_allclose(predicted["probabilities"], [parameters["weights"]] * 9)
    assert predicted["log_density"] == predicted["p_value"] == [None] * 9
    filled = fitted.model.impute(engine.table_of(columns))["y"].to_pylist()
    if distribution == "bernoulli":
        assert filled == ["true" if mean > 0.5 else "false" for mean in means]
    else:
        assert_allclose(filled, means)


def test_an_unseen_level_or_a_missing_predictor_gives_nulls_and_the_weights(lines):
    columns = {"x": [5.0, None], "group": ["new", "a"], "y": [9.0, None]}
    predicted = lines.predict(columns)
    assert predicted["mean"] == predicted["log_density"] == [None, None]
    assert_allclose(predicted["probabilities"], [lines.parameters["weights"]] * 2)
    assert [notice.code for notice in predicted["warnings"]] == ["unseen_level"]
    assert lines.model.impute(engine.table_of(columns)).to_pydict() == columns


def test_sampling_is_refused_with_the_reason(lines):
    with pytest.raises(InvalidRequest, match="no model of its predictors"):
        lines.model.sample(5, seed=0)


def test_incomplete_rows_are_left_out_and_counted(rng, lines):
    columns = data("gaussian")(rng)
    extra = {"x": [None, 4.0, 4.0], "group": ["a", None, "A level of no usable row"], "y": [3.0, 3.0, None]}
    fitted = engine.fit(
        {name: [*cells, *extra[name]] for name, cells in columns.items()}, model("gaussian"), n_starts=4
    )
    assert fitted.warnings["rows_left_out"].startswith("3 of the 303 rows")
    assert (fitted.result["n_rows"], fitted.parameters["terms"]) == (300, lines.parameters["terms"])
    assert fitted.result["bic"] == pytest.approx(lines.result["bic"])


@every_distribution
def test_a_predictor_offset_like_a_timestamp_does_no_harm(rng, distribution):
    columns = data(distribution)(rng)
    plain = engine.fit(columns, model(distribution), n_starts=1)
    moved = engine.fit({**columns, "x": 2e9 + 60 * columns["x"]}, model(distribution), n_starts=1)
    assert moved.log_likelihood == pytest.approx(plain.log_likelihood, abs=1e-4)
    assert_allclose(moved.predict()["mean"], plain.predict()["mean"], rtol=1e-3)


def test_fixed_coefficients_are_for_the_raw_predictors(rng):
    columns, given = data("gaussian")(rng), TRUTH["gaussian"]["coefficients"]
    options = {"init": {"parameters": {"coefficients": given}}, "fixed": ["coefficients"], "n_starts": 2}
    fitted = engine.fit(columns, model("gaussian"), **options)
    assert_allclose(fitted.parameters["coefficients"], given, atol=1e-12)
    assert fitted.result["n_parameters"] == 3
    assert fitted.log_likelihood == pytest.approx(
        logsumexp(log_joints(columns, "gaussian", fitted.parameters), 1).sum()
    )


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        (lambda c: 2e9 + 3 * c["x"], "Predictors 'x', 'extra' are collinear"),
        (lambda c: [level == "a" for level in c["group"]], "Predictors 'group', 'extra' are collinear"),
        (lambda c: [1.5] * 299 + [2.5], "Predictor 'extra' is constant over the rows"),
        (lambda c: [1.0, 2.0] + [None] * 298, "Only 2 rows"),
    ],
)
def test_predictors_that_cannot_be_told_apart_are_refused_by_name(rng, extra, message):
    columns = data("gaussian")(rng)
    columns["x"], columns["y"][-1] = columns["x"].round(2), np.nan
    with pytest.raises(InvalidRequest, match=message):
        engine.plan({**columns, "extra": extra(columns)}, model("gaussian", columns=["x", "group", "extra"]))


def test_a_table_with_hardly_a_usable_row_is_refused(rng):
    y = np.where(np.arange(30_000) < 10, rng.normal(size=30_000), np.nan)
    with pytest.raises(InvalidRequest, match="Only 10 of the 30,000 rows"):
        engine.plan({"x": rng.normal(size=30_000), "y": y}, model("gaussian"))


def test_separation_gives_finite_values_and_a_warning(rng):
    x = rng.normal(size=100)
    fitted = engine.fit({"x": x, "y": np.where(x > 0.2, "yes", "no").tolist()}, model(None, 1))
    engine.assert_bound(fitted)
    assert fitted.result["converged"]
    assert fitted.log_likelihood == pytest.approx(0, abs=1e-4)
    assert "Component 0 is separated" in fitted.warnings["separation"]
    assert_allclose(fitted.predict({"x": [-1.0, 1.0]})["mean"], [0, 1], atol=1e-9)


@pytest.mark.parametrize("distribution", ["poisson", "bernoulli"])
def test_a_level_with_only_zeros_is_named_as_separated(rng, distribution):
    columns = data(distribution)(rng)
    assert "separation" not in engine.fit(columns, model(distribution, 1)).warnings
    columns["y"] = columns["y"] * (np.array(columns["group"]) != "c")
    assert (
        "coefficients of 'group[c]' have"
        in engine.fit(columns, model(distribution, 1)).warnings["separation"]
    )


@pytest.mark.parametrize(
    ("distribution", "y", "message"),
    [
        ("poisson", [1, 2, -1, 4], "'y' has -1 in row 3"),
        ("poisson", [1, 2.5, 1, 4], "'y' has 2.5 in row 2"),
        ("bernoulli", [1, 0, 1, 2], "'y' has 2 in row 4"),
        ("bernoulli", ["a", "b", "c", "a"], "exactly two levels"),
    ],
)
def test_a_response_outside_the_distribution_is_refused(distribution, y, message):
    with pytest.raises(InvalidRequest, match=message):
        engine.plan({"x": [0.1, 0.7, 0.3, 0.2], "y": y}, model(distribution, 1))


def test_a_yes_or_no_with_few_combinations_of_predictors_is_not_identified(rng):
    fitted = engine.fit(data("bernoulli")(rng), model("bernoulli", columns=["group"]), n_starts=1)
    assert "7 parameters" in fitted.warnings["not_identified"]


def test_no_predictors_give_a_plain_mixture(rng):
    columns = {"y": rng.poisson(np.repeat([2, 9], 100))}
    plain = engine.fit(
        columns, {"family": "latent_class", "n_components": 2, "distributions": "poisson"}, n_starts=1
    )
    assert engine.fit(columns, model("poisson"), n_starts=1).log_likelihood == pytest.approx(
        plain.log_likelihood
    )


@pytest.mark.parametrize("gone", ["a", "b"])
def test_a_warm_start_keeps_its_lines_when_a_level_is_gone(lines, gone):
    columns = data("gaussian")(np.random.default_rng(1))
    columns = {name: np.array(cells)[np.array(columns["group"]) != gone] for name, cells in columns.items()}
    fitted = engine.fit(columns, warm_start=lines.model)
    expected = logsumexp(log_joints(columns, "gaussian", lines.parameters), axis=1).sum()
    assert fitted.initial_log_likelihood == pytest.approx(expected)
    assert fitted.result["converged"]


def test_a_warm_start_keeps_its_baseline_and_adds_new_levels(lines):
    columns = data("gaussian")(np.random.default_rng(1))
    columns["group"][:30] = ["A"] * 30
    assert engine.fit(columns, warm_start=lines.model).parameters["terms"] == [
        *lines.parameters["terms"],
        "group[A]",
    ]


def test_exact_lines_are_found_with_a_warning(rng):
    x = rng.normal(size=200)
    fitted = engine.fit(
        {"x": x, "y": np.where(np.arange(200) < 120, 2 * x + 1, -x)}, model("gaussian"), n_starts=12
    )
    engine.assert_bound(fitted)
    assert_allclose(fitted.parameters["coefficients"], [[1, 2], [0, -1]], atol=1e-9)
    assert "fits column 'y' exactly" in fitted.warnings["degenerate_component"]


def test_a_few_rows_that_line_up_by_chance_do_not_win(rng):
    for _ in range(3):
        fitted = engine.fit({"x": rng.normal(size=60), "y": rng.normal(size=60)}, model("gaussian", [1, 2]))
        assert fitted.result["model"]["n_components"] == 1


def test_a_component_without_some_level_warns(rng):
    columns = data("gaussian")(rng)
    known = ["one" if level == "c" or row % 2 else "two" for row, level in enumerate(columns["group"])]
    fitted = engine.fit({**columns, "known": known}, model("gaussian", label_column="known"), n_starts=1)
    assert fitted.warnings["not_identified"].startswith(
        "Component 1 has no rows with the level 'c' of 'group'"
    )


@pytest.mark.parametrize("seed", range(1, 5))
def test_a_tight_line_inside_a_wide_one_is_found_from_any_seed(seed):
    tone = {**model("gaussian"), "response_column": "tuned"}
    assert engine.fit(reference.path("tone.csv"), tone, seed=seed).log_likelihood == pytest.approx(
        145.417, abs=0.05
    )


RESPONSES = {
    "gaussian": lambda linear: stats.norm(linear, 2),
    "poisson": lambda linear: stats.poisson(np.exp(linear)),
    "negative_binomial": lambda linear: stats.nbinom(1.5, 1.5 / (1.5 + np.exp(linear))),
    "bernoulli": lambda linear: stats.bernoulli(1 / (1 + np.exp(-linear))),
}


@pytest.mark.parametrize("distribution", RESPONSES)
def test_a_responses_density_cdf_and_draws_are_scipys(distribution):
    regression, peer = (
        build_regression(distribution, [Variable("y")], 1),
        RESPONSES[distribution](0.7),
    )
    spreads = {"variances": np.array([[4.0]]), "dispersions": np.array([[1.5]])}
    parameters, values = {"coefficients": np.array([[[0.7]]]), **spreads}, np.array([-1, 0, 0.5, 1, 4])
    assert regression.response_cdf(parameters, np.full((1, 5), 0.7), values)[0] == pytest.approx(
        peer.cdf(values)
    )
    drawn = regression.draw(parameters, np.full(20_000, 0.7), np.zeros(20_000, int), np.random.default_rng(0))
    assert (drawn[:, None] <= values).mean(axis=0) == pytest.approx(peer.cdf(values), abs=0.015)
    block = regression.pack(Rows(drawn[None, :50], np.ones(50)))
    found = regression.log_density(regression.prepare(parameters, np.zeros((1, 1))), block)[0][0, 0]
    assert found == pytest.approx((peer.logpdf if distribution == "gaussian" else peer.logpmf)(drawn[:50]))


def test_one_negative_binomial_component_matches_direct_maximisation(rng):
    columns = data("negative_binomial", 100)(rng)
    fitted = engine.fit(columns, model("negative_binomial", 1))

    def loss(free):
        parameters = {"weights": [1], "coefficients": [free[:4]], "dispersions": np.exp(free[4:])}
        return -log_joints(columns, "negative_binomial", parameters).sum()

    assert fitted.log_likelihood == pytest.approx(-optimize.minimize(loss, [4, 0, 0, 0, 0]).fun, abs=1e-5)


def test_a_negative_binomial_without_overdispersion_is_the_poisson_regression():
    rng = np.random.default_rng(0)
    data = {"x": (x := rng.random(200)), "y": rng.binomial(8, 0.2 + 0.4 * x)}
    poisson, other = (
        engine.fit(
            data,
            {"family": "regression_mixture", "response_column": "y", "n_components": 1, "distribution": name},
        )
        for name in ("poisson", "negative_binomial")
    )
    assert other.result["converged"]
    assert other.log_likelihood == pytest.approx(poisson.log_likelihood, abs=1e-3)
    assert other.parameters["dispersions"][0] > 1e5
