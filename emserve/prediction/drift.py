"""Whether shares have moved since training, by more than chance and by enough to matter.

The score is the population stability index Σ (q − p) log(q / p), which for a Gaussian column that has moved by δ
standard deviations is about δ². With n₁ and n₂ independent rows, it is χ² / (1/n₁ + 1/n₂)⁻¹ where nothing has moved.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import chdtrc, ndtri

from emserve.numerics.arrays import Array

LEAST_SCORE = 0.05  # beyond what chance adds: a move of 0.22 standard deviations
FALSE_ALARMS = 0.002  # of evaluations, over all their columns


class Drift(NamedTuple):
    score: float
    drifted: bool


def of_shares(
    before: Array, after: Array, n_before: float, n_after: float, n_tests: int, n_ordered: int = 0
) -> Drift:
    """The first `n_ordered` bins are ranges of a number."""
    if not (n_before and n_after):
        return Drift(0.0, False)
    used, noise = (before > 0) | (after > 0), 1 / n_before + 1 / n_after
    # Half a row of the smaller sample keeps an empty bin from counting for everything.
    added = 0.5 / min(n_before, n_after)
    p, q = ((shares[used] + added) / (1 + added * used.sum()) for shares in (before, after))
    score, freedom = float((q - p) @ np.log(q / p)), max(int(used.sum()) - 1, 1)
    p_value = chdtrc(freedom, score / noise)
    if n_ordered > 2:
        p_value = 2 * min(p_value, _shift_p_value(before[:n_ordered], after[:n_ordered], n_before, n_after))
    return Drift(score, bool(score - freedom * noise > LEAST_SCORE and p_value * n_tests < FALSE_ALARMS))


def _shift_p_value(before: Array, after: Array, n_before: float, n_after: float) -> float:
    """By normal scores. Against a column that moves as a whole, it needs far fewer rows than χ² does."""
    first, second = before * n_before, after * n_after
    if not (first.sum() and second.sum()):
        return 1.0
    pooled = (first + second) / (first + second).sum()
    scores = ndtri(np.clip(np.cumsum(pooled) - pooled / 2, 1e-9, 1 - 1e-9))
    scores -= pooled @ scores
    gap = scores @ (second / second.sum() - first / first.sum())
    return float(chdtrc(1, gap**2 / max(pooled @ scores**2, 1e-300) / (1 / first.sum() + 1 / second.sum())))


def of_mean(shift: float, n_before: float, n_after: float, n_tests: int) -> Drift:
    """For a fit with no histograms. `shift` is in the training data's standard deviations."""
    score, noise = shift**2, 1 / n_before + 1 / n_after
    return Drift(
        score, bool(score - noise > LEAST_SCORE and chdtrc(1, score / noise) * n_tests < FALSE_ALARMS)
    )
