"""Hidden Markov models against hmmlearn's faster implementation, per iteration from the same start, and a whole
default fit of a switching regression against one start of statsmodels."""

import logging
import time
import warnings
from functools import partial

import numpy as np
from hmmlearn.hmm import CategoricalHMM, GaussianHMM
from statsmodels.tsa.regime_switching.markov_regression import MarkovRegression

from benchmarks.report import report
from benchmarks.timing import compare, our_iteration, per_iteration, running_service, upload
from emserve.families.hmm.paths import random_path
from emserve.numerics.arrays import draw

TARGET = 3.5
PEER = {"implementation": "scaling", "init_params": "", "tol": -np.inf}


def chain(k, stay):
    transitions = np.full((k, k), (1 - stay) / (k - 1))
    np.fill_diagonal(transitions, stay)
    return np.full(k, 1 / k), transitions


def gaussian(n, k, d, covariance, stay=0.9, spread=2.0):
    """One sequence. Gives its columns, our model and start, and the peer's `run(iterations)`."""
    rng = np.random.default_rng(0)
    initial, transitions = chain(k, stay)
    means = spread * rng.normal(size=(k, d))
    values = means[random_path(initial, transitions, n, rng)] + rng.normal(size=(n, d))
    means += 0.15 * spread * rng.normal(size=(k, d))
    transitions = chain(k, 2 * stay - 1)[1]
    spreads = np.tile(np.eye(d), (k, 1, 1)) if covariance == "full" else np.ones((k, d))

    def peer(iterations):
        model = GaussianHMM(k, covariance, covars_prior=0, n_iter=iterations, **PEER)
        model.startprob_, model.transmat_, model.means_, model.covars_ = initial, transitions, means, spreads
        return model.fit(values)

    start = {"initial": initial, "transitions": transitions, "means": means}
    start["covariances" if covariance == "full" else "variances"] = spreads
    model = {"family": "hmm", "n_components": k, "covariance": covariance}
    columns = {f"x{j}": column for j, column in enumerate(values.T)}
    return columns, model, {name: value.tolist() for name, value in start.items()}, peer


def categorical(n_sequences, k, n_levels):
    rng = np.random.default_rng(0)
    lengths = rng.integers(50, 151, n_sequences)
    initial, transitions = chain(k, 0.9)
    emissions = rng.dirichlet(np.full(n_levels, 0.5), k)
    symbols = draw(emissions[random_path(initial, transitions, lengths.sum(), rng)], rng)
    emissions, transitions = (emissions + 1 / n_levels) / 2, chain(k, 0.8)[1]

    def peer(iterations):
        model = CategoricalHMM(k, n_features=n_levels, n_iter=iterations, **PEER)
        model.startprob_, model.transmat_, model.emissionprob_ = initial, transitions, emissions
        return model.fit(symbols[:, None], lengths)

    start = {
        "initial": initial.tolist(),
        "transitions": transitions.tolist(),
        "distributions": {"symbol": {"probabilities": emissions.tolist()}},
    }
    model = {
        "family": "hmm",
        "n_components": k,
        "distributions": "categorical",
        "sequence_column": "sequence",
    }
    return {"sequence": np.arange(n_sequences).repeat(lengths), "symbol": symbols}, model, start, peer


PROBLEMS = {
    "H1 one sequence, T=200,000 K=4 d=2": (partial(gaussian, 200_000, 4, 2, "full"), TARGET),
    "H2 2,000 sequences of 50-150, K=8, 20 levels": (partial(categorical, 2_000, 8, 20), TARGET),
    "H3 one sequence, T=50,000 K=32 d=2": (partial(gaussian, 50_000, 32, 2, "diag"), TARGET),
    "H1 with a sticky chain (0.9995) and weak emissions": (
        partial(gaussian, 200_000, 4, 2, "full", 0.9995, 0.1),
        1,
    ),
}


def switching_regression(stack, n, k, n_predictors):
    rng = np.random.default_rng(0)
    states, x = random_path(*chain(k, 0.95), n, rng), rng.normal(size=(n, n_predictors))
    betas = rng.normal(size=(k, 1 + n_predictors))[states]
    y = betas[:, 0] + np.vecdot(betas[:, 1:], x) + (0.5 + 0.4 * states) * rng.normal(size=n)
    request = {
        "data": upload(stack, np.column_stack([y, x])),
        "model": {"family": "hmm", "response_column": "x0", "n_components": k},
    }
    started = time.perf_counter()
    ours = stack.fit(request)["result"]["log_likelihood"]
    midway = time.perf_counter()
    with warnings.catch_warnings(action="ignore"):
        peer = MarkovRegression(y, k, exog=x, switching_variance=True).fit()
    name = f"Switching regression, T={n:,} K={k} d={n_predictors}"
    compare(f"{name}, whole fit, against statsmodels", midway - started, time.perf_counter() - midway, 2)
    # The peer starts its chain from the stationary distribution, where ours estimates `initial`.
    report(f"{name}: our ℓ less the peer's", f"{ours - peer.llf:+.2f}", "≥ 0", ours >= peer.llf)


def main():
    logging.getLogger("hmmlearn").setLevel(logging.ERROR)
    with running_service() as stack:
        for name, (make, target) in PROBLEMS.items():
            columns, model, start, peer = make()
            ours = our_iteration(stack, upload(stack, columns), model, start, many=65)
            compare(f"{name}, against hmmlearn", ours, per_iteration(peer, 1, 6), target)
        for n_predictors in (1, 3):
            switching_regression(stack, 10_000, 2, n_predictors)


if __name__ == "__main__":
    main()
