import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import logsumexp, softmax, xlogy

from emserve.errors import InvalidRequest
from tests import engine
from tests.families.cases.multinomial_mixture import MODEL, TOPICS, documents


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def log_joints(x, parameters):
    """[n, K] of each row's observed cells, given their total."""
    joints = np.tile(np.log(parameters["weights"]), (len(x), 1))
    for (i, k), _ in np.ndenumerate(joints):
        seen = ~np.isnan(x[i])
        p = np.array(parameters["probabilities"][k])[seen]
        joints[i, k] += stats.multinomial.logpmf(x[i, seen], x[i, seen].sum(), p / p.sum())
    return joints


def test_the_trace_matches_enumeration(rng):
    x = documents(rng, 15)[0]
    fitted = engine.fit(x, MODEL, accelerate=False, tol=0, max_iter=2, n_starts=1)
    for t, row in enumerate(fitted.trace):
        before, after = (log_joints(x, fitted.snapshot(step)) for step in (t, t + 1))
        posterior = softmax(before, axis=1)
        counts = posterior.T @ x
        assert_allclose(fitted.snapshot(t + 1)["probabilities"], counts / counts.sum(axis=1, keepdims=True))
        assert row["expected_log_joint"] == pytest.approx((posterior * after).sum())
        assert row["entropy"] == pytest.approx(-xlogy(posterior, posterior).sum())
        assert row["log_likelihood"] == pytest.approx(logsumexp(after, axis=1).sum())


def test_a_missing_cell_is_left_out_of_the_total_and_imputed_in_proportion(rng):
    x = documents(rng, 30)[0].astype(float)
    x[::3, 0] = x[::4, 4] = np.nan
    fitted = engine.fit(x, MODEL | {"columns": [f"x{j}" for j in range(6)]}, n_starts=2)
    joints, p = log_joints(x, fitted.parameters), np.array(fitted.parameters["probabilities"])
    assert fitted.log_likelihood == pytest.approx(logsumexp(joints, axis=1).sum())
    expected = softmax(joints[3]) @ (p[:, 0] / (1 - p[:, 0])) * np.nansum(x[3])
    assert fitted.model.impute(fitted.table)["x0"][3].as_py() == pytest.approx(expected)


def test_documents_are_sorted_by_topic_whatever_their_length(rng):
    x, topics = documents(rng, 400)
    fitted = engine.fit(x, MODEL | {"n_components": [1, 2, 3]}, n_starts=4)
    assert fitted.result["n_parameters"] == 11
    assert (np.array(fitted.predict()["label"]) == topics).mean() > 0.95
    assert_allclose(fitted.parameters["probabilities"], TOPICS, atol=0.02)


def test_a_covariate_may_decide_the_topic(rng):
    x, topics = documents(rng, 400)
    data = {f"w{j}": cells for j, cells in enumerate(x.T)} | {"year": rng.normal(topics)}
    fitted = engine.fit(data, MODEL | {"membership_columns": ["year"]}, n_starts=4)
    assert fitted.parameters["membership_coefficients"][1][1] == pytest.approx(1, abs=0.3)


@pytest.mark.parametrize(
    ("columns", "message"), [(["a"], "at least two"), (["a", "b"], "0.5 in row 2.*a count")]
)
def test_bad_columns_are_refused(columns, message):
    with pytest.raises(InvalidRequest, match=message):
        engine.plan({"a": [1, 2, 5], "b": [3, 0.5, 1]}, MODEL | {"columns": columns})
