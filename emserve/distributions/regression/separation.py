"""Separation: outcomes that the predictors foretell with certainty, so that coefficients have no finite optimum."""

import numpy as np

from emserve.numerics import linalg
from emserve.numerics.arrays import Array

LONGEST_STEP = 2.0  # in η, as a root mean square over the rows; more where η is already large
# Along some direction, separated rows hold less information than this, in all or for each.
SEPARATED_TOTAL, SEPARATED_PER_ROW = 1e-2, 1e-6
ADVICE = (
    "They stop where the likelihood stopped rising: trust their signs and the predictions, not their sizes."
)


def step_length(length: Array, extent: Array) -> Array:
    """A step of this length in η, from an η of this extent, as a multiple of the longest that is trusted."""
    return length / (LONGEST_STEP + extent / 2)


def separated(gram: Array, curvature: Array, size: float) -> Array:
    """[p] which coefficients run off to infinity, from Σ x xᵀ and the curvature of Q over rows of this weight."""
    # Directions in which η varies by 1 over the rows, and their information.
    variances, axes = linalg.eigh(gram / size)
    axes = (axes / np.sqrt(abs(variances)))[:, variances > 1e-10]
    information, directions = linalg.eigh(axes.T @ curvature @ axes)
    weak = information < max(SEPARATED_TOTAL, SEPARATED_PER_ROW * size)
    parts = np.linalg.norm(axes @ directions[:, weak], axis=1)
    return (parts > 0) & (parts >= 0.2 * parts.max())
