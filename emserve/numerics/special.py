"""Log-densities with a gamma function in them, written so that their terms do not cancel.

The gamma distribution of shape a and mean 1 has  log p(u) = c(a) + a (log u − u + 1) − log u.
"""

import numpy as np
from scipy.special import digamma, gammaln, zeta

from emserve.numerics.arrays import LOG_2PI, Array

MAX_LOG_RATIO = 200.0  # of a Poisson rate to a count: the density is 0 long before, and sums stay finite
_STIRLING_FROM = 100.0
_NEWTON_STEPS = 3


def log_constant(shape: Array) -> Array:
    """c(a) = a log a − a − log Γ(a). Its terms cancel for large a, where Stirling's series takes over."""
    series = (np.log(shape) - LOG_2PI) / 2 - (1 / 12 - (1 / 360 - 1 / (1260 * shape**2)) / shape**2) / shape
    return np.where(shape < _STIRLING_FROM, shape * np.log(shape) - shape - gammaln(shape), series)


def best_shape(spread: Array, most: float) -> Array:
    """The a ≤ `most` that maximises c(a) − a × spread, where spread is the mean of u − 1 − log u."""
    spread = np.maximum(spread, 0.25 / most)
    # Within 1.5% of the root of log a − ψ(a) = spread, which is nearly linear in 1 / a.
    shape = (3 - spread + np.sqrt((spread - 3) ** 2 + 24 * spread)) / (12 * spread)
    for _ in range(_NEWTON_STEPS):
        excess = np.log(shape) - digamma(shape) - spread
        shape = 1 / (1 / shape + excess / (shape - shape**2 * zeta(2, shape)))
    return np.minimum(shape, most)


def poisson_log_density(log_rates: Array, counts: Array) -> Array:
    """x log λ − λ − log x!, about λ = x."""
    pivots = np.maximum(counts, 1)
    logs = np.log(pivots)
    ratios = np.minimum(log_rates - logs, MAX_LOG_RATIO)
    return (
        counts * ratios - pivots * np.expm1(ratios) + np.where(counts > 0, log_constant(pivots) - logs, -1.0)
    )
