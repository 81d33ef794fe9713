import numpy as np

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


def case(name, data, **fields):
    model = {"family": "hmm", "n_components": 2, "sequence_column": "unit", **fields}
    return Case(name, model, data, simulate=simulate, recovery_tolerance=0.08)


def simulate(fitted, n):
    """Many sequences, since one says next to nothing of the initial distribution."""
    pieces = [fitted.model.sample(n // 400, seed).to_pydict() for seed in range(400)]
    columns = {name: [cell for piece in pieces for cell in piece[name]] for name in pieces[0]}
    return {"unit": np.arange(400).repeat(n // 400), **columns}


MIXED = {"a": "gaussian", "count": "poisson", "wait": "gamma", "kind": "categorical"}

CASES = [
    case("hmm_full", regimes, columns=["a", "b"], covariance="full"),
    case("hmm_tied_missing", gappy_regimes, columns=["a", "b"], covariance="tied"),
    case("hmm_columns_missing", gappy_regimes, columns=list(MIXED), distributions=MIXED),
]
