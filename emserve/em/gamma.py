"""The gamma distribution of shape a and mean 1:  log p(u) = c(a) + a (log u − u + 1) − log u."""

import numpy as np
from scipy.special import digamma, gammaln, zeta

from emserve.em.arrays import LOG_2PI, Array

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
