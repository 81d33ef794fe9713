"""What each rule of the search buys: every case is fitted with all the rules, and then with each switched off.

Work is a count of passes, each at its cost by the model, so it repeats exactly.
Usage: python -m benchmarks.search_rules [--seeds N] [RULE ...]
"""

import argparse
from functools import cache
from unittest.mock import patch

import numpy as np
from sklearn.datasets import load_wine

from benchmarks.default_request import SMALL
from emserve.fitting.e_step import Passes
from emserve.fitting.progress import CALLS_OF_A_PASS
from emserve.model.starts import split_merge
from emserve.model.starts.partitions import WeightedPoints
from emserve.search import (
    attempts,
    budget,
    frontier,
    recipes,
    refinement,
    screening,
    standing,
    sweep,
    warm_up,
)
from emserve.search.budget import pass_cost
from tests import engine, reference
from tests.search.simulated import (
    dense_spot,
    grid,
    heavy_tails,
    off_the_line,
    rare_groups,
    spot_among_clusters,
    spread,
    stripes,
)

WORSE = 0.1  # in BIC
SEEDS = {
    "hard": 3,
    "wine": 4,
    "few rows": 2,
    "overlap": 2,
}  # times as many, where the result varies most
GAUSSIAN = {"family": "gaussian_mixture"}


def giving(owner, name, value):
    return patch.object(owner, name, lambda *_, **__: value)


def without(rule):
    return patch.object(frontier, "RULES", [each for each in frontier.RULES if each is not rule])


def only_the_first_optimum(context, theta, n_reaching, begin=warm_up.begin):
    return begin(context, theta[:1], n_reaching[:1])


STARTS = "reference", "hard", "partitions"
SWEEPS = "shapes", "wine"
# rule: how it is switched off, and the suites on which it can act. A kind of start gives way to k-means, and that
# to bare seeds.
RULES = {
    "k_means": (patch.object(WeightedPoints, "k_means", WeightedPoints.bare_seeds), ("partitions", "shapes")),
    "bare_seeds": (
        patch.object(WeightedPoints, "bare_seeds", WeightedPoints.k_means),
        ("one cluster", "few rows"),
    ),
    "neighbourhoods": (
        patch.object(WeightedPoints, "neighbourhoods", WeightedPoints.k_means),
        ("stripes", "hard"),
    ),
    "survivors": (patch.object(screening, "survivors", lambda runs, *_: ~runs.degenerate), ("hard",)),
    "LATE_CUT": (patch.object(budget, "LATE_CUT", budget.EARLY_CUT), STARTS),
    "own_optima": (giving(recipes, "own_optima", []), ("hard", "wine")),
    "thinned": (patch.object(split_merge, "FEW_ROWS", 0), ("wine", "few rows")),
    "dense_spot": (patch.object(split_merge, "DENSE_EVERY", 1), ("spots",)),
    "patience": (giving(sweep, "patience", 1), ("hard", "wine")),
    "neighbours_optima": (giving(recipes, "neighbours_optima", []), SWEEPS),
    "far_sizes": (without(frontier.far_sizes), ("shapes",)),
    "halfway_sizes": (without(frontier.halfway_sizes), ("shapes",)),
    "adjacent_sizes": (without(frontier.adjacent_sizes), ("sweeps", "wine")),
    "equally_complex": (without(frontier.equally_complex), ("wine",)),
    "halved_collapses": (without(frontier.halved_collapses), ("shapes",)),
    "near_the_lead": (giving(sweep, "near_the_lead", []), ("sweeps", "wine")),
    "outsiders": (giving(sweep, "outsiders", []), SWEEPS),
    "CREDITED_STEPS": (patch.object(standing, "CREDITED_STEPS", 0), ("overlap",)),
    "best_run": (patch.object(warm_up, "begin", only_the_first_optimum), ("large",)),
    "anderson_step": (giving(warm_up, "anderson_step", np.array([np.nan])), ("large",)),
    "cannot_win": (giving(refinement, "cannot_win", False), ("overlap",)),
    "with_leaders_rare_rows": (giving(attempts, "with_leaders_rare_rows", None), ("large",)),
    "with_winners_rare_rows": (giving(attempts, "with_winners_rare_rows", None), ("rare",)),
}


SIMULATED = {
    "shapes": lambda: [
        (x, {})
        for x in (grid(6, 20), grid(5, 20), stripes(), heavy_tails(21), heavy_tails(22), heavy_tails(23))
    ],
    "partitions": lambda: [
        (stripes(), {"n_components": 4}),
        (stripes(1), {"n_components": 4, "covariance": "EEE"}),
        (grid(7, 25, apart=6), {"n_components": 49}),
        (dense_spot(), {"n_components": 2, "covariance": "VVV"}),
    ],
    "large": lambda: [
        (spread(2, 100_000, seed=2), {"n_components": 8}),
        (rare_groups(100_000, 20, (45, -45)), {"n_components": 4}),
        (rare_groups(100_000, 20, (45, -45, 90, -90)), {}),
    ],
    "wine": lambda: [(load_wine().data, {})],
    "few rows": lambda: [(load_wine().data, {"n_components": k, "covariance": "VVV"}) for k in (2, 3)],
    "one cluster": lambda: [
        (spread(0, 150, d=3, k=1, seed=seed), {"n_components": 2, "covariance": "VVV"}) for seed in range(12)
    ],
    "stripes": lambda: [
        (stripes(), {"n_components": 4}),
        (stripes(1), {"n_components": 4, "covariance": "EEE"}),
        (stripes(2), {}),
    ],
    "spots": lambda: [
        (spot_among_clusters(), model) for model in ({"n_components": 10, "covariance": "VVV"}, {})
    ],
    "rare": lambda: [
        (off_the_line(100_000, 15), {"n_components": 3, "covariance": each}) for each in ("VVV", "EEE")
    ],
    "overlap": lambda: [(spread(1.5, 60_000, d=4, k=4), {})],
}


@cache
def cases(suite):
    """Each is a table, a model and options."""
    if suite in SIMULATED:
        found = [(x, GAUSSIAN | model, {}) for x, model in SIMULATED[suite]()]
    elif suite == "sweeps":
        found = [(reference.FOLDER / name, GAUSSIAN, {}) for name in SMALL if name != "wine.csv"]
    else:
        chosen = [case for case in reference.all_cases() if case["hard"] == (suite == "hard")]
        found = [
            (reference.FOLDER / case["file"], reference.model_of(case), case["options"]) for case in chosen
        ]
    return [(engine.table_of(data), model, options) for data, model, options in found]


def measure(suite, n_seeds):
    """The BIC by which each fit was ranked, less twice its log-prior, and the work of all by the cost model."""
    seeds = range(SEEDS.get(suite, 1) * n_seeds)
    costs, total = [], Passes.total

    def counted(passes, asked):
        costs.append(
            len(asked.theta) * pass_cost(passes._family, passes.n_blocks * passes._largest_block)
            + CALLS_OF_A_PASS
        )
        return total(passes, asked)

    with patch.object(Passes, "total", counted):
        results = [
            engine.fit(table, model, calibrate=False, seed=seed, **options).result
            for table, model, options in cases(suite)
            for seed in seeds
        ]
    criteria = [each["bic"] + each["small_sample_penalty"] - 2 * each["log_prior"] for each in results]
    return np.array(criteria), sum(costs)


def main(rules=tuple(RULES), n_seeds=2):
    if not reference.FOLDER.is_dir():
        print(f"skipped: {reference.ABSENT}")
        return
    with_all = cache(lambda suite: measure(suite, n_seeds))
    print("| without | fits | worse | better | BIC lost | work |\n| --- | --- | --- | --- | --- | --- |")
    for rule in rules:
        switch, suites = RULES[rule]
        on = [with_all(suite) for suite in suites]
        with switch:
            off = [measure(suite, n_seeds) for suite in suites]
        losses = np.concatenate([criteria for criteria, _ in off]) - np.concatenate(
            [criteria for criteria, _ in on]
        )
        ratio = sum(work for _, work in off) / sum(work for _, work in on)
        counts = f"{len(losses)} | {(losses > WORSE).sum()} | {(losses < -WORSE).sum()}"
        print(f"| `{rule}` | {counts} | {losses.sum():,.1f} | {ratio:.2f}× |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("rules", nargs="*", default=list(RULES))
    parser.add_argument("--seeds", type=int, default=2)
    arguments = parser.parse_args()
    main(arguments.rules, arguments.seeds)
