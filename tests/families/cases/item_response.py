import numpy as np

from tests.families.case import Case, with_missing


def answers(rng, n, slopes, n_levels):
    """Column → levels from 0, with thresholds around the middle of the abilities."""
    abilities, columns = rng.normal(size=n), {}
    for j, (slope, count) in enumerate(zip(slopes, n_levels, strict=True)):
        thresholds = np.linspace(-2, 2, count + 1)[1:-1] + rng.normal(0, 0.7)
        columns[f"q{j}"] = ((slope * abilities + rng.logistic(size=n))[:, None] > thresholds).sum(axis=1)
    return columns


def gappy_ratings(rng):
    return with_missing(rng, answers(rng, 300, [1.5, 1, -1.2, 2, 0.8], [2, 3, 4, 4, 2]))


def marks(rng):
    return answers(rng, 300, [1.2] * 6, [2] * 6)


CASES = [
    Case("items_graded_missing", {"family": "item_response"}, gappy_ratings, recovery_tolerance=0.15),
    Case("items_rasch", {"family": "item_response", "item_model": "rasch"}, marks, recovery_tolerance=0.06),
]
