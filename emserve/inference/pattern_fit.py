"""G² and X² of the table of all answer patterns, against the saturated model."""

from math import prod
from typing import Any

import numpy as np
from scipy.special import chdtrc

from emserve.em.data import Variable
from emserve.errors import Notice
from emserve.inference.training import Training, json_values
from emserve.numerics.arrays import Array

MOST_CELLS = 2**53
FEWEST_EXPECTED = 5  # rows in a cell


def n_levels(variable: Variable) -> int:
    """0 for a number."""
    return len(variable.levels or ()) or 2 * (variable.domain == "binary")


def pattern_fit(training: Training, notices: list[Notice]) -> dict[str, Any] | None:
    layout = training.layout
    sizes = [n_levels(variable) for variable in training.family.variables]
    has_covariates = layout.covariates or layout.label_column or layout.is_regression
    if training.spec.unit.is_grouped or has_covariates or not all(sizes):
        return None
    if (n_cells := prod(sizes)) > MOST_CELLS:
        notices.append(
            Notice("sparse_table", "The answers form too many patterns for G² or X² to mean anything.")
        )
        return None
    counts: Array = np.empty(0)
    keys = np.empty(0, int)
    log_densities = np.empty(0)
    for block in training.scored():
        used = block.weights > 0
        if np.isnan(values := block.rows.values[:, used]).any():
            return None
        keys = np.append(keys, np.cumprod([1, *sizes[:-1]]) @ values.astype(int))
        keys, firsts, places = np.unique(keys, return_index=True, return_inverse=True)
        counts = np.bincount(places, np.append(counts, block.weights[used]))
        log_densities = np.append(log_densities, block.results.log_density[used])[firsts]
    n = counts.sum()
    df = n_cells - 1 - training.n_parameters
    log_ratios = np.log(counts / n) - log_densities  # of the observed counts to the expected
    g_squared, chi_square = np.maximum([2 * counts @ log_ratios, counts @ np.exp(log_ratios) - n], 0)
    # A pattern that no row has is taken to be a rare one.
    n_sparse = n_cells - int((n * np.exp(log_densities) >= FEWEST_EXPECTED).sum())
    if n_sparse > n_cells / 5 and n < 2 * FEWEST_EXPECTED * n_cells:
        detail = (
            f"{n_sparse:,} of the {n_cells:,} answer patterns are expected fewer than {FEWEST_EXPECTED} times, so G² "
            "and X² are not χ²-distributed, and p_value is unreliable. Go by the bivariate residuals, and by "
            "options.likelihood_ratio_test."
        )
        notices.append(Notice("sparse_table", detail))
    return {
        "g_squared": float(g_squared),
        "chi_square": json_values(chi_square),
        "degrees_of_freedom": df,
        "p_value": float(chdtrc(df, g_squared)) if df > 0 else None,
    }
