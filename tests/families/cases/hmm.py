import numpy as np
from scipy.special import softmax

from emserve.families.hmm.paths import random_path
from tests.families.case import Case, with_missing

TRANSITIONS = np.array([[0.85, 0.15], [0.3, 0.7]])


def regimes(rng, lengths=(100, 1, 60, 2, 45, 30, 70, 12, 40)):
    state = np.concatenate([random_path(np.array([0.5, 0.5]), TRANSITIONS, n, rng) for n in lengths])
    noise = rng.normal(size=(2, len(state)))
    return {
        "unit": np.arange(len(lengths)).repeat(lengths),
        "a": 10 + 2.0 * state + noise[0],
        "b": -5 + 0.1 * (1.5 * state + 0.6 * noise[0] + noise[1]),
        "count": rng.poisson(2 + 3 * state),
        "wait": rng.gamma(3, 1 + state),
        "kind": np.where(rng.random(len(state)) < 0.2 + 0.5 * state, "high", "low"),
    }


def gappy_regimes(rng):
    return with_missing(rng, regimes(rng), names=["a", "b", "count", "wait", "kind"])


def case(name, data, simulated=None, **fields):
    model = {"family": "hmm", "n_components": 2, "sequence_column": "unit", **fields}
    return Case(name, model, data, simulate=simulated or simulate, recovery_tolerance=0.08)


def simulate(fitted, n):
    """Many sequences, since one says next to nothing of the initial distribution."""
    pieces = [fitted.model.sample(n // 400, seed).to_pydict() for seed in range(400)]
    columns = {name: [cell for piece in pieces for cell in piece[name]] for name in pieces[0]}
    return {"unit": np.arange(400).repeat(n // 400), **columns}


def driven(rng, lengths=(150, 1, 90, 2, 70, 30, 3, 60), parameters=None):
    """A switching autoregression with a predictor `x`, whose transitions depend on `push`."""
    parameters = parameters or DRIVEN
    betas, logits = np.array(parameters["coefficients"]), np.array(parameters["transition_coefficients"])
    lengths = np.array(lengths)
    n, firsts = lengths.sum(), np.cumsum(lengths) - lengths
    x, push, y = rng.normal(size=(3, n))
    transitions = softmax(logits @ [np.ones(n), push], axis=1)
    state = random_path(
        np.array(parameters["initial"]), transitions, n, rng, np.r_[firsts, (firsts + 1)[lengths > 1]]
    )
    for t in np.setdiff1d(np.arange(n), firsts):
        y[t] = betas[state[t]] @ [1, x[t], y[t - 1]] + y[t] * np.sqrt(parameters["variances"][state[t]])
    count = rng.poisson(np.exp(0.3 + state * (1.5 + 0.4 * x)))
    return {"unit": np.arange(len(lengths)).repeat(lengths), "x": x, "push": push, "y": y, "count": count}


def two_humps(rng):
    data = regimes(rng)
    state = np.concatenate(
        [random_path(np.array([0.5, 0.5]), TRANSITIONS, n, rng) for n in np.bincount(data["unit"])]
    )
    a = 4.0 * state + 8 * (rng.random(len(state)) < 0.35) + rng.normal(size=len(state))
    return with_missing(rng, {"unit": data["unit"], "a": a}, 0.05, ["a"])


def counts_given_x(fitted, n):
    rng, found = (
        np.random.default_rng(1),
        {name: np.array(value) for name, value in fitted.parameters.items()},
    )
    state = random_path(found["initial"], found["transitions"], n, rng, np.arange(0, n, 50))
    x, betas = rng.normal(size=n), found["coefficients"][state]
    return {"unit": np.arange(n) // 50, "x": x, "count": rng.poisson(np.exp(betas[:, 0] + betas[:, 1] * x))}


DRIVEN = {
    "initial": [0.5, 0.5],
    "coefficients": [[0.0, 1.0, 0.6], [2.0, -1.0, -0.2]],
    "variances": [0.3, 0.8],
    "transition_coefficients": [[[0, 0], [-1.5, 1.0]], [[0, 0], [1.0, -0.8]]],
}
MIXED = {"a": "gaussian", "count": "poisson", "wait": "gamma", "kind": "categorical"}

CASES = [
    case("hmm_full", regimes, columns=["a", "b"], covariance="full"),
    case("hmm_tied_missing", gappy_regimes, columns=["a", "b"], covariance="tied"),
    case("hmm_columns_missing", gappy_regimes, columns=list(MIXED), distributions=MIXED),
    case("hmm_mixtures_missing", two_humps, columns=["a"], covariance="diag", components_per_state=2),
    case(
        "hmm_poisson_regression",
        lambda rng: with_missing(rng, driven(rng), 0.05, ["x", "count"]),
        counts_given_x,
        response_column="count",
        columns=["x"],
        distribution="poisson",
    ),
    case(
        "hmm_lags_and_transition_covariates",
        driven,
        lambda fitted, n: driven(np.random.default_rng(1), [25] * (n // 25), fitted.parameters),
        response_column="y",
        columns=["x"],
        lags=1,
        transition_columns=["push"],
    ),
]
