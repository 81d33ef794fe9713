"""A fleet in each family against a loop of separate fits, in CPU seconds. Loops are scaled up from a subset."""

import time

import numpy as np
import pandas as pd
from scipy.special import expit

import emserve
from benchmarks.report import report

GROUPS, PEER_GROUPS = 200, 100
SAME_OPTIMUM = 0.05
LEAST_SHARE = 0.95  # of the groups, with a log-likelihood no lower than the peer's
FRESH_ROWS = 50
PEER_STARTS = 5
SEQUENCES = ("hmm", "state_space")


def regimes(rng, n):
    return np.cumsum(rng.random(n) < 0.06) % 2


def named(cells):
    return {f"x{j}": column for j, column in enumerate(cells.T)}


def hmm(own, rng, n):
    means = own.normal(0, 3, 2) + own.normal(0, 1.5, (2, 2))
    return named(means[regimes(rng, n)] + own.uniform(0.5, 1.5, 2) * rng.normal(size=(n, 2)))


def student_t(own, rng, n):
    means = own.normal(0, 3, 2) + own.normal(0, 3, (2, 2))
    return named(means[rng.integers(2, size=n)] + rng.normal(size=(n, 2)) / rng.gamma(2, 0.5, (n, 1)) ** 0.5)


def noisy(own, rng, n):
    centre = own.normal(0, 3, 2)
    cells = (centre + own.normal(0, 3, (2, 2)))[rng.integers(2, size=n)] + rng.normal(size=(n, 2))
    return named(np.where(rng.random((n, 1)) < 0.1, centre + rng.uniform(-15, 15, (n, 2)), cells))


def regression(own, rng, n):
    lines = own.normal(0, 2, (2, 2))[rng.integers(2, size=n)]
    x = rng.normal(size=n)
    return {"x": x, "y": lines[:, 0] + lines[:, 1] * x + 0.7 * rng.normal(size=n)}


def latent_class(own, rng, n):
    classes = rng.integers(2, size=n)
    return {
        "load": own.normal(0, 2, 2)[classes] + rng.normal(size=n),
        "errors": rng.poisson(own.uniform(1, 9, 2)[classes]),
        "mode": np.where(rng.random(n) < own.uniform(0.1, 0.9, 2)[classes], "on", "off"),
    }


def multinomial(own, rng, n):
    return named(rng.multinomial(20, own.dirichlet([3] * 5, 2)[rng.integers(2, size=n)]))


def factors(own, rng, n):
    loadings = own.uniform(0.5, 1.2, 8) * (np.arange(8) % 2 == np.arange(2)[:, None])
    return named(own.normal(size=8) + rng.normal(size=(n, 2)) @ loadings + 0.7 * rng.normal(size=(n, 8)))


def items(own, rng, n):
    chances = expit(rng.normal(size=(n, 1)) * own.uniform(0.8, 2, 10) + own.normal(0, 0.7, 10))
    return named(1 * (rng.random((n, 10)) < chances))


def votes(own, rng, n):
    item, rater = np.divmod(np.arange(5 * n), 5)
    is_right = rng.random(5 * n) < own.uniform(0.65, 0.9, 5)[rater]
    vote = (rng.random(n) < 0.4)[item] == is_right
    return {"item": item, "rater": np.array(list("abcde"))[rater], "vote": np.where(vote, "yes", "no")}


def states(own, rng, n):
    state = np.convolve(rng.normal(size=n + 59), own.uniform(0.7, 0.9) ** np.arange(60), "valid")
    return named(
        10 ** own.uniform(-1, 2) * (state[:, None] * own.uniform(0.5, 1.5, 2) + rng.normal(size=(n, 2)))
    )


TWO = {"n_components": 2}
DISTRIBUTIONS = {"load": "gaussian", "errors": "poisson", "mode": "categorical"}
REGRESSION = {"family": "regression_mixture", "response_column": "y", **TWO}
VOTES = {"family": "dawid_skene", "item_column": "item", "rater_column": "rater", "vote_column": "vote"}
# A group's rows, from the generators of its parameters and of its rows; and the model.
FLEETS = {
    "hmm": (hmm, {"family": "hmm", "covariance": "full", **TWO}),
    "student_t_mixture": (student_t, {"family": "student_t_mixture", "covariance": "full", **TWO}),
    "noise_component": (
        noisy,
        {"family": "gaussian_mixture", "covariance": "full", "noise_component": True, **TWO},
    ),
    "regression_mixture": (regression, REGRESSION),
    "shared_variance": (regression, REGRESSION | {"shared_variance": True}),
    "latent_class": (latent_class, {"family": "latent_class", "distributions": DISTRIBUTIONS, **TWO}),
    "multinomial_mixture": (multinomial, {"family": "multinomial_mixture", **TWO}),
    "factor_analysis": (factors, {"family": "factor_analysis", **TWO}),
    "item_response": (items, {"family": "item_response"}),
    "dawid_skene": (votes, VOTES),
    "state_space": (states, {"family": "state_space", "n_components": 1}),
}


def tables_of(rows_of, n_groups, n_rows=None, seed=0):
    """Of 100 to 500 rows each. Another seed gives fresh rows of the same groups."""
    sizes = np.random.default_rng(0).integers(100, 501, n_groups)
    return [
        pd.DataFrame(
            rows_of(np.random.default_rng([0, group]), np.random.default_rng([1 + seed, group]), n_rows or n)
        )
        for group, n in enumerate(sizes)
    ]


def joined(tables):
    return pd.concat([table.assign(device=group) for group, table in enumerate(tables)], ignore_index=True)


def timed(work):
    started = time.process_time()
    found = work()
    return time.process_time() - started, found


def against(title, ours, theirs, n_groups):
    """Each is CPU seconds, and the groups' log-likelihoods. Ours include the pooled model's and the calibration."""
    count = len(theirs[1])
    seconds = theirs[0] * n_groups / count
    share = np.mean(np.array(ours[1][:count]) >= np.array(theirs[1]) - SAME_OPTIMUM)
    figure = f"{seconds / ours[0]:.1f}× ({ours[0]:.1f} / {seconds:.0f} s)"
    report(title, figure, "> 1×", seconds > ours[0])
    report(f"  with ℓ no lower, of {count}", f"{share:.0%}", f"{LEAST_SHARE:.0%}", share >= LEAST_SHARE)


def hmmlearn_loop(tables):
    from hmmlearn.hmm import GaussianHMM

    def best(x):
        return max(
            GaussianHMM(2, "full", n_iter=100, random_state=seed, implementation="scaling").fit(x).score(x)
            for seed in range(PEER_STARTS)
        )

    return [best(table.to_numpy()) for table in tables]


def tick(name, fit, tables):
    """One row for each group, with `p_value` and any state that the tick before it left."""
    rows_of, model = FLEETS[name]
    is_ordered = model["family"] in SEQUENCES
    few = joined([table[:FRESH_ROWS] for table in tables])
    if is_ordered:
        single = emserve.fit(few, model | {"sequence_column": "device"}, {"n_starts": 1})
    else:
        single = emserve.fit(few.drop(columns="device"), model, {"n_starts": 1})
    rows = joined(tables_of(rows_of, len(tables), 1, seed=2))

    def seconds(fitted):
        resume = {"resume": fitted.predict(rows, resume=True).state} if is_ordered else {}
        return min(timed(lambda: fitted.predict(rows, **resume))[0] for _ in range(3))

    ours, theirs = seconds(fit), seconds(single)
    figure = f"{ours / theirs:.1f}× ({ours * 1e3:,.0f} / {theirs * 1e3:,.0f} ms)"
    report(f"{name}: one row for each group, against one model", figure, "≤ 3×", ours <= 3 * theirs)


def one_family(name, n_groups=GROUPS, n_peers=PEER_GROUPS):
    rows_of, model = FLEETS[name]
    tables = tables_of(rows_of, n_groups)
    seconds, fit = timed(lambda: emserve.fit(joined(tables), model | {"group_column": "device"}))
    ours = seconds, list(fit.groups()["log_likelihood"])
    loop = timed(lambda: [emserve.fit(table, model).result["log_likelihood"] for table in tables[:n_peers]])
    against(f"{name}: {n_groups} groups, against a loop of emserve.fit", ours, loop, n_groups)
    if name == "hmm":
        peer = timed(lambda: hmmlearn_loop(tables[:n_peers]))
        against(f"{name}: against a loop of hmmlearn with {PEER_STARTS} starts", ours, peer, n_groups)
    if name != "dawid_skene":
        tick(name, fit, tables)
    # Items have no p_value. Noise has one density, so no row of it is rarer than the noise's share.
    if name not in ("dawid_skene", "noise_component"):
        resume = {"resume": False} if model["family"] in SEQUENCES else {}
        p_values = fit.predict(joined(tables_of(rows_of, n_groups, FRESH_ROWS, seed=1)), **resume)["p_value"]
        share = np.mean(np.array(p_values, float) < 0.01)
        report(
            f"{name}: fresh rows that alarm at a nominal 1%", f"{share:.2%}", "0.5–2%", 0.005 <= share <= 0.02
        )


def main():
    for name in FLEETS:
        one_family(name)
