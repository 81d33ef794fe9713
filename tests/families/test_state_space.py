from itertools import combinations

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import block_diag
from scipy.stats import multivariate_normal, norm

from emserve.errors import EmserveError, InvalidRequest
from tests import engine, reference
from tests.families.cases.state_space import holding

NAMES = [
    "transition_matrix", "transition_covariance", "observation_matrix", "observation_covariance",
    "initial_mean", "initial_covariance",
]  # fmt: skip
LENGTHS = [7, 1, 2, 5, 9]


class Dense:
    """One sequence as a single normal vector: all its states, then all its cells."""

    def __init__(self, parameters, values):
        A, Q, C, R, mean, P = (np.array(parameters[name], dtype=float) for name in NAMES)
        self.n, self.k, self.d = n, k, d = len(values), len(A), len(C)
        walk = np.linalg.inv(np.eye(n * k) - np.kron(np.eye(n, k=-1), A))
        mixing = np.block([[walk, np.zeros((n * k, n * d))], [np.kron(np.eye(n), C) @ walk, np.eye(n * d)]])
        self.prior_mean = mixing[:, :k] @ mean
        self.prior = mixing @ block_diag(P, *[Q] * (n - 1), *[R] * n) @ mixing.T
        known = np.r_[np.full(n * k, np.nan), values.ravel()]
        self.latent, seen = np.isnan(known), ~np.isnan(known)
        marginal, misses = self.prior[np.ix_(seen, seen)], (known - self.prior_mean)[seen]
        gain = np.linalg.solve(marginal, self.prior[seen]).T
        self.mean, self.covariance = self.prior_mean + gain @ misses, self.prior - gain @ self.prior[seen]
        self.log_likelihood = multivariate_normal.logpdf(misses, cov=marginal) if seen.any() else 0

    def posterior(self):
        return multivariate_normal(self.mean[self.latent], self.covariance[np.ix_(self.latent, self.latent)])

    def state(self, t):
        return np.arange(self.k) + t * self.k

    def cells(self, t):
        return np.arange(self.d) + self.n * self.k + t * self.d

    def moments(self, places):
        return (self.covariance + np.outer(self.mean, self.mean))[np.ix_(places, places)]


def cross_entropy(mean, covariance, normal):
    return np.trace(np.linalg.solve(normal.cov, covariance)) / 2 - normal.logpdf(mean)


def dense_trace_row(sequences, old, new):
    q = entropy = likelihood = kl = 0
    for values in sequences:
        before, after = Dense(old, values), Dense(new, values)
        posterior = before.posterior()
        q -= cross_entropy(before.mean, before.covariance, multivariate_normal(after.prior_mean, after.prior))
        entropy, likelihood = entropy + posterior.entropy(), likelihood + after.log_likelihood
        kl += cross_entropy(posterior.mean, posterior.cov, after.posterior()) - posterior.entropy()
    return {
        "expected_log_joint": q,
        "entropy": entropy,
        "elbo": q + entropy,
        "log_likelihood": likelihood,
        "kl": kl,
    }


def textbook_step(sequences, parameters, fixed):
    each, new = [Dense(parameters, values) for values in sequences], dict(parameters)
    k = each[0].k

    def regress(moments, matrix, covariance):
        total = np.mean(moments, axis=0)
        B = np.array(new[matrix]) if matrix in fixed else np.linalg.solve(total[:k, :k], total[:k, k:]).T
        difference = np.c_[-B, np.eye(len(B))]
        return {matrix: B, covariance: difference @ total @ difference.T}

    new |= regress(
        [s.moments(np.r_[s.state(t), s.state(t + 1)]) for s in each for t in range(s.n - 1)], *NAMES[:2]
    )
    new |= regress([s.moments(np.r_[s.state(t), s.cells(t)]) for s in each for t in range(s.n)], *NAMES[2:4])
    if "initial_mean" not in fixed:
        new["initial_mean"] = np.mean([s.mean[:k] for s in each], axis=0)
    misses = [s.mean[:k] - new["initial_mean"] for s in each]
    new["initial_covariance"] = np.mean(
        [s.covariance[:k, :k] + np.outer(m, m) for s, m in zip(each, misses, strict=True)], axis=0
    )
    return new | {name: parameters[name] for name in fixed}


def some_parameters(k, d):
    rng = np.random.default_rng(k)

    def covariance(size):
        return np.eye(size) + np.atleast_2d(np.cov(rng.normal(size=(size, size + 2))))

    values = [0.7 * np.eye(k) + 0.2 * rng.normal(size=(k, k)), covariance(k), rng.normal(size=(d, k))]
    values += [covariance(d), rng.normal(size=k), covariance(k)]
    return {name: value.tolist() for name, value in zip(NAMES, values, strict=True)}


def ragged(d):
    """MissingPatterns, empty rows at a start, a middle and an end, and two sensors that are never seen together."""
    rng = np.random.default_rng(d)
    values = 2 * rng.normal(size=(sum(LENGTHS), d))
    values[[0, 3, 14]] = np.nan
    if d > 1:
        values[::2, 0] = values[1::2, 1] = np.nan
    return values, np.split(values, np.cumsum(LENGTHS)[:-1])


def with_runs(values, lengths=LENGTHS):
    runs = [f"run {number}" for number in np.arange(len(lengths)).repeat(lengths)]
    return {"run": runs, **{f"x{j}": cells for j, cells in enumerate(values.T)}}


def fit(data, k=None, **options):
    model = {"family": "state_space"} | ({"n_components": k} if k else {})
    if isinstance(data, dict) and "run" in data:
        model["sequence_column"] = "run"
    fitted = engine.fit(data, model, **options)
    engine.assert_bound(fitted)
    return fitted


def textbook(data, parameters, fixed=(), max_iter=1):
    return fit(
        data, init={"parameters": parameters}, fixed=list(fixed), accelerate=False, tol=0, max_iter=max_iter
    )


def noisy_walk(n=150, seed=0):
    rng = np.random.default_rng(seed)
    return rng.normal(size=n).cumsum() + 2 * rng.normal(size=n)


@pytest.mark.parametrize(("k", "d"), [(1, 1), (2, 1), (1, 3), (2, 3), (3, 2)])
def test_the_trace_matches_dense_algebra(k, d):
    values, sequences = ragged(d)
    fitted = textbook(with_runs(values), some_parameters(k, d), max_iter=2)
    assert len(fitted.trace) == 2
    for row in fitted.trace:
        old, new = fitted.snapshot(row["iteration"] - 1), fitted.snapshot(row["iteration"])
        for name, value in dense_trace_row(sequences, old, new).items():
            assert row[name] == pytest.approx(value, rel=1e-8), name


def test_the_m_step_and_the_count_are_right_whatever_is_fixed():
    (values, sequences), start = ragged(3), some_parameters(2, 3)
    counts = dict(zip(NAMES, [4, 3, 6, 6, 2, 3], strict=True))
    n_symmetries = dict(zip(NAMES, [2, 1, 0, 4, 2, 1], strict=True))
    for fixed in (chosen for size in (0, 1, 2, 6) for chosen in combinations(NAMES, size)):
        fitted = textbook(with_runs(values), start, fixed)
        for name, value in textbook_step(sequences, start, fixed).items():
            assert_allclose(fitted.parameters[name], value, rtol=1e-8, err_msg=f"{name} with {fixed}")
        # The changes of basis that keep one generic matrix, covariance or vector. None keeps two of them.
        left = [n_symmetries[name] for name in fixed if name != "observation_covariance"] or [4]
        assert fitted.result["n_parameters"] == 24 - sum(counts[name] for name in fixed) - left[0] * (
            len(left) == 1
        )


def test_one_sequence_keeps_its_initial_covariance_and_does_not_count_it():
    start = some_parameters(2, 3)
    fitted = textbook(ragged(3)[0], start)
    assert fitted.parameters["initial_covariance"] == start["initial_covariance"]
    assert fitted.result["n_parameters"] == 24 - 3 - 4


@pytest.mark.parametrize(("k", "d"), [(2, 3), (3, 2)])
def test_predictions_and_imputations_are_the_dense_conditionals(k, d):
    values, sequences = ragged(d)
    fitted = textbook(with_runs(values), some_parameters(k, d))
    parameters, C = fitted.parameters, np.array(fitted.parameters["observation_matrix"])
    steps = [(dense, t) for dense in (Dense(parameters, each) for each in sequences) for t in range(dense.n)]
    predicted = fitted.predict(with_runs(values))
    assert_allclose(predicted["scores"], [s.mean[s.state(t)] for s, t in steps], atol=1e-9)
    assert_allclose(predicted["smoothed"], [C @ s.mean[s.state(t)] for s, t in steps], atol=1e-9)
    variances = [np.diag(C @ s.covariance[np.ix_(s.state(t), s.state(t))] @ C.T) for s, t in steps]
    assert_allclose(predicted["smoothed_sd"], np.sqrt(variances), atol=1e-9)
    so_far = [
        [Dense(parameters, each[: t + 1]).log_likelihood for t in range(len(each))] for each in sequences
    ]
    assert_allclose(
        predicted["log_density"], np.concatenate([np.diff(s, prepend=0) for s in so_far]), atol=1e-9
    )
    filled = fitted.model.impute(engine.table_of(with_runs(values)))
    assert_allclose(np.column_stack(filled.columns[1:]), [s.mean[s.cells(t)] for s, t in steps], atol=1e-9)


def test_continuing_is_scoring_the_whole_sequence_and_a_new_one_starts_afresh():
    values, sequences = ragged(3)
    fitted, later = textbook(with_runs(values), some_parameters(2, 3)), values[1:6]
    data = with_runs(later, [3, 2]) | {"run": ["run 0"] * 3 + ["new"] * 2}
    continued = fitted.predict(data, resume=True)
    whole = fitted.predict(with_runs(np.r_[sequences[0], later], [10, 2]))
    for name in ("scores", "smoothed_sd", "log_density"):
        assert_allclose(continued[name], whole[name][7:], atol=1e-9)


def test_forecasts_are_the_dense_conditionals_of_rows_to_come():
    values, sequences = ragged(3)
    fitted = textbook(with_runs(values), some_parameters(2, 3))
    for seen, forecast in zip(sequences, fitted.model.forecast(3, coverage=0.8)["sequences"], strict=True):
        dense = Dense(fitted.parameters, np.r_[seen, np.full((3, 3), np.nan)])
        future = norm(dense.mean[-9:], np.sqrt(np.diag(dense.covariance)[-9:]))
        for name, share in (("lower", 0.1), ("mean", 0.5), ("upper", 0.9)):
            assert_allclose(np.ravel(forecast[name]), future.ppf(share), atol=1e-9)


def test_a_model_that_overflows_refuses_to_look_that_far():
    fitted = textbook(
        noisy_walk()[:, None], some_parameters(1, 1) | {"transition_matrix": [[1.5]]}, NAMES[:1]
    )
    for look in (lambda: fitted.model.forecast(5_000), lambda: fitted.model.sample(5_000, seed=0)):
        with pytest.raises(InvalidRequest, match="overflows at step"):
            look()


def test_a_large_level_changes_nothing():
    walk, options = noisy_walk().round(2), holding(transition_matrix=[[1]], observation_matrix=[[1]])
    near, far = (fit({"y": walk + level}, n_starts=1, **options) for level in (0, 2e9))
    assert far.result["converged"]
    assert far.log_likelihood == pytest.approx(near.log_likelihood, abs=1e-3)
    assert_allclose(
        far.parameters["observation_covariance"], near.parameters["observation_covariance"], rtol=1e-3
    )


def test_a_diffuse_start_costs_only_its_own_width():
    """Beside a noise variance of 1e-6, the textbook filter has no digits left at a width of 1e12."""
    trend = {"transition_matrix": [[1, 1], [0, 1]], "observation_matrix": [[1, 0]], "initial_mean": [0, 0]}
    data = {"y": 1e-3 * (noisy_walk() + np.arange(150))}
    wide, wider = (
        fit(data, n_starts=1, **holding(**trend, initial_covariance=(width * np.eye(2)).tolist()))
        for width in (1e7, 1e12)
    )
    assert wide.result["converged"] and wider.result["converged"]
    assert wider.log_likelihood == pytest.approx(wide.log_likelihood - np.log(1e5), abs=1e-4)


def test_the_columns_units_move_the_likelihood_by_the_jacobian():
    values = noisy_walk()[:, None] + np.random.default_rng(1).normal(size=(150, 2))
    plain, rescaled = (fit(values * units, 1, n_starts=1) for units in (1, [1e-10, 1e8]))
    assert rescaled.log_likelihood == pytest.approx(plain.log_likelihood - 150 * np.log(1e-2), abs=1e-3)


def test_the_nile_has_its_published_variances_and_levels():
    options = holding(
        transition_matrix=[[1]], observation_matrix=[[1]], initial_mean=[1120], initial_covariance=[[1e7]]
    )
    fitted = engine.fit(
        reference.path("nile.csv"), {"family": "state_space", "columns": ["flow"]}, n_starts=1, **options
    )
    assert fitted.parameters["observation_covariance"][0][0] == pytest.approx(15098.6, rel=1e-3)
    assert fitted.parameters["transition_covariance"][0][0] == pytest.approx(1469.1, rel=1e-3)
    assert_allclose(np.ravel(fitted.predict()["smoothed"])[[0, -1]], [1111.67, 798.369], rtol=1e-4)


def test_a_default_request_finds_a_trend_and_carries_it_on():
    line = 50 + 0.5 * np.arange(110)
    fitted = fit({"y": line[:100] + 2 * np.random.default_rng(0).normal(size=100)})
    assert fitted.result["converged"] and not fitted.warnings.keys() - {"best_found_once"}
    assert abs(np.ravel(fitted.predict()["smoothed"]) - line[:100]).mean() < 0.7
    (forecast,) = fitted.model.forecast(10)["sequences"]
    assert_allclose(np.ravel(forecast["mean"]), line[100:], atol=3)


@pytest.mark.parametrize("name", NAMES)
def test_any_one_parameter_can_be_held_while_the_rest_are_started_around_it(name):
    value = {"transition_matrix": [[1.0]], "observation_covariance": [[4.0]], "initial_mean": [3.0]}.get(
        name, [[1e-3]]
    )
    fitted = fit({"y": 100 + noisy_walk()}, 1, n_starts=1, **holding(**{name: value}))
    assert fitted.result["converged"] and fitted.parameters[name] == value
    assert fitted.parameters["observation_covariance"][0][0] == pytest.approx(4, rel=0.35)


def test_a_random_walk_converges_on_the_floor_and_says_so():
    steps = np.convolve(np.random.default_rng(0).normal(size=201), [1, 0.3], "valid")
    fitted = fit(
        {"y": steps.cumsum()}, n_starts=1, **holding(transition_matrix=[[1]], observation_matrix=[[1]])
    )
    assert fitted.result["converged"] and fitted.result["n_passes"] < 100
    assert fitted.parameters["transition_covariance"][0][0] == pytest.approx(
        (steps[1:] ** 2).mean(), rel=1e-3
    )
    assert "'y'" in fitted.warnings["parameter_on_boundary"]


def test_a_copied_sensor_gives_a_finite_result_that_names_both():
    walk = noisy_walk()
    data = {"a": walk, "b": noisy_walk(seed=1), "c": 2 * walk}
    fitted = engine.fit(data, {"family": "state_space", "n_components": 1, "columns": [*data]}, n_starts=1)
    engine.assert_bound(fitted)
    assert np.isfinite(fitted.log_likelihood)
    assert "'a', 'c'" in fitted.decisions["prior_used"]


def test_sequences_of_one_row_each_leave_the_transition_alone():
    start = some_parameters(1, 1)
    fitted = textbook(with_runs(noisy_walk(20)[:, None], [1] * 20), start, max_iter=3)
    assert [fitted.parameters[name] for name in NAMES[:2]] == [start[name] for name in NAMES[:2]]


def test_more_parameters_than_values_warn():
    assert "not_identified" in fit({"y": noisy_walk(6)}, 2, n_starts=1, max_iter=20).warnings


@pytest.mark.parametrize(("n_sequences", "warns"), [(1, False), (2, True), (3, False)])
def test_an_initial_covariance_from_few_sequences_warns(n_sequences, warns):
    data = with_runs(noisy_walk(60)[:, None], [60 // n_sequences] * n_sequences)
    warnings = textbook(data, some_parameters(1, 1), max_iter=3).warnings
    assert ("Fit more sequences" in warnings.get("not_identified", "")) == warns


def test_patterns_of_missing_cells_count_towards_the_memory_limit():
    rng = np.random.default_rng(0)
    values = rng.normal(size=(10_000, 200))
    model = {"family": "state_space", "n_components": 1}
    engine.plan(values, model, n_starts=1)
    with pytest.raises(EmserveError, match="estimated memory"):
        engine.plan(np.where(rng.random(values.shape) < 0.05, np.nan, values), model, n_starts=1)


def test_a_bootstrap_needs_a_fixed_basis():
    with pytest.raises(InvalidRequest, match="basis is free"):
        fit(with_runs(ragged(3)[0]), 1, bootstrap=10)


def test_a_free_basis_keeps_the_bound_at_a_large_level():
    rng = np.random.default_rng(0)
    trend = (0.3 + 0.05 * rng.normal(size=100).cumsum()).cumsum() + rng.normal(size=100)
    fitted = fit({"y": 2e9 + trend}, 2, n_starts=1, max_iter=80)
    assert fitted.parameters["observation_covariance"][0][0] == pytest.approx(1, rel=0.35)


def test_a_given_initial_covariance_in_free_units_warns():
    fitted = fit(
        {"y": noisy_walk()}, init={"parameters": {"initial_covariance": [[1e7]]}}, n_starts=1, max_iter=5
    )
    assert "Fix observation_matrix" in fitted.warnings["not_identified"]
