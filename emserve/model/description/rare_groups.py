"""A group too rare for the sample shows on the whole data, as rows that the fit finds far too unlikely.

Those rows are added to the sample, where they are no longer rare, and the leading candidates are searched again.
"""

from dataclasses import dataclass

import numpy as np

from emserve.em.data import Rows
from emserve.numerics.arrays import Array

MOST_ROWS = 200
FEWEST_ROWS = 5
WORTH_A_SEARCH = 50.0  # in log-likelihood


@dataclass(frozen=True)
class WorstRows:
    rows: Rows
    shortfalls: Array  # [n] of their log-densities


def lowest_expected(log_densities: Array, n_rows: int) -> float | None:
    """The lowest log-density to expect among so many rows. If the model fits, their tail is about exponential."""
    if not len(log_densities := log_densities[np.isfinite(log_densities)]):
        return None
    lower, higher = np.quantile(log_densities, [0.01, 0.05])
    return float(lower - (higher - lower) / np.log(5) * np.log(0.01 * n_rows))


def worst_rows(rows: Rows, log_densities: Array, threshold: float) -> list[WorstRows]:
    """Of one block, as a list, which adds up over blocks."""
    shortfalls = np.nan_to_num(threshold - log_densities, posinf=0) * (rows.weights > 0)
    short = np.flatnonzero(shortfalls > 0)
    chosen = np.sort(short[np.argsort(-shortfalls[short], kind="stable")[:MOST_ROWS]])
    return [WorstRows(rows.excerpt(chosen), shortfalls[chosen])] if len(chosen) else []


def rare_group(found: list[WorstRows]) -> Rows | None:
    """The worst of all blocks' rows, if they fall short by enough to be worth a component."""
    shortfalls = np.concatenate([[], *(each.shortfalls for each in found)])
    if len(shortfalls) < FEWEST_ROWS or shortfalls.sum() < WORTH_A_SEARCH:
        return None
    return Rows.joined([each.rows for each in found]).excerpt(
        np.sort(np.argsort(-shortfalls, kind="stable")[:MOST_ROWS])
    )
