"""Whether Rubin's 95% interval holds the truth as often as it claims, with 40% of a column missing at random."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import expit, stdtrit

import emserve
from benchmarks.report import report

ROWS = 300
OPTIONS = {"calibrate": False, "n_starts": 2}


def normal(rng):
    x = rng.normal(size=ROWS)
    return {"x": x, "y": 0.6 * x + rng.normal(0, 0.8, ROWS)}


def two_clusters(rng):
    cluster = rng.choice([-1, 1], ROWS)
    x = 0.8 * cluster + rng.normal(0, 0.4, ROWS)
    return {"x": x, "y": 2 * cluster - 0.5 * x + rng.normal(0, 1, ROWS)}


def answers(rng):
    chances = rng.choice([0.2, 0.8], ROWS)
    return {name: (rng.random(ROWS) < chances).astype(int) for name in ("x", "a", "b", "c", "y")}


def wide(rng):
    """Three clusters in 30 correlated columns. The model has 1,487 parameters, and draws by the bootstrap."""
    cluster = rng.integers(-1, 2, 3 * ROWS)
    cells = rng.normal(0, 0.8, (29, len(cluster))) + rng.normal(0, 0.6, len(cluster))
    y = cluster + 0.5 * cells[0] + 0.3 * cells[1] + rng.normal(0, 0.8, len(cluster))
    cells[2:8] += 5 * cluster
    return {"x": cells[0], **{f"x{place}": cells[place] for place in range(1, 29)}, "y": y}


class Case(NamedTuple):
    generate: Callable
    model: dict
    centre: float = 0.0  # the true mean of both x and y
    data_sets: int = 400
    draws: int = 20


CASES = {
    "one Gaussian": Case(normal, {"family": "gaussian_mixture", "n_components": 1}),
    "two clusters": Case(two_clusters, {"family": "gaussian_mixture", "n_components": 2}),
    "latent classes": Case(answers, {"family": "latent_class", "n_components": 2}, centre=0.5),
    "30 columns": Case(wide, {"family": "gaussian_mixture", "n_components": 3}, data_sets=200, draws=5),
}


def covers(tables, truth):
    """Rubin's rules for the mean of `tables` [draws, rows], with Barnard and Rubin's degrees of freedom."""
    n_draws, n_rows = tables.shape
    means = tables.mean(axis=1)
    within = tables.var(axis=1, ddof=1).mean() / n_rows
    between = (1 + 1 / n_draws) * means.var(ddof=1)
    share = between / (within + between)
    observed = (n_rows - 1) * n_rows / (n_rows + 2) * (1 - share)
    df = 1 / (share**2 / (n_draws - 1) + 1 / observed)
    return abs(means.mean() - truth) <= stdtrit(df, 0.975) * np.sqrt(within + between)


def coverage(case):
    covered = []
    for seed in range(case.data_sets):
        rng = np.random.default_rng(seed)
        data = case.generate(rng)
        is_missing = rng.random(len(data["x"])) < 0.8 * expit(2 * (data["x"] - case.centre))
        data["y"] = np.where(is_missing, None, data["y"]).tolist()
        filled = emserve.fit(data, case.model, OPTIONS).impute(data, draws=case.draws, seed=seed)
        covered.append(covers(filled["y"].astype(float).reshape(case.draws, -1), case.centre))
    return np.mean(covered)


def main():
    for name, case in CASES.items():
        share = coverage(case)
        measure = f"Coverage of a mean, {name}, {case.data_sets} data sets × {case.draws} draws"
        report(measure, f"{share:.1%}", "92–98%", 0.92 <= share <= 0.98)
