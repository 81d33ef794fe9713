"""Principal components of the data, under many guesses at each column's noise."""

from collections.abc import Sequence

import numpy as np

from emserve.em.data import Rows
from emserve.numerics import linalg
from emserve.numerics.arrays import Array, Parameters, join
from emserve.search.family import Start

POWER_ROUNDS = 2
SPARE_AXES = 4


def principal_starts(
    rows: Rows, starts: Sequence[Start], k: int, floor: Array, isotropic: bool
) -> Parameters:
    seen = ~np.isnan(rows.values) * rows.weights  # [d, n]
    counts = np.maximum(seen.sum(axis=1), 1e-300)
    cells = np.nan_to_num(rows.values)
    mean = np.vecdot(cells, seen) / counts
    # Its product with its own transpose is the covariance, shrunk off the diagonal by the missing cells.
    root = (cells - mean[:, None]) * np.sqrt(seen / counts[:, None])
    variances = np.maximum(np.vecdot(root, root), 2 * floor)
    d = len(mean)
    if root.shape[1] > 2 * d and d < 8 * len(starts) * k:
        root = np.asarray(np.linalg.qr(root.T, mode="r")).T

    def one(start: Start) -> Parameters:
        if isotropic:
            guess = np.full(d, variances.min())
        else:
            # Local optima differ mostly in which columns they explain in full, so some guesses are small.
            guess = variances * (
                start.rng.uniform(0.15, 1, d) ** (1 + start.number % 3) if start.number else 1
            )
        spreads = np.sqrt(guess)[:, None]
        loadings = _leading_components(root / spreads, k, start.rng) * spreads
        left = np.maximum(variances - np.vecdot(loadings, loadings), 0)
        noise = np.full(d, left.mean() + 0.05 * guess[0]) if isotropic else left + 0.05 * guess
        return {
            "mean": mean[None],
            "loadings": loadings[None],
            "noise_variances": np.maximum(noise, floor)[None],
        }

    return join([one(start) for start in starts])


def _leading_components(root: Array, k: int, rng: np.random.Generator) -> Array:
    """[d, k] by subspace iteration, whose cost is linear in d. They are a little short, to leave some noise."""
    basis = rng.standard_normal((len(root), k + SPARE_AXES))
    for _ in range(POWER_ROUNDS):
        basis = np.linalg.qr(root @ (root.T @ basis))[0]
    projected = basis.T @ root
    values, vectors = linalg.eigh(projected @ projected.T)
    # EM can never revive a factor whose loadings are all 0.
    return basis @ vectors[:, -k:] * np.sqrt(0.9 * np.maximum(values[-k:], 1e-3))
