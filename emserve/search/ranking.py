"""Which run is best. The likelihood of most mixtures is unbounded, so it is not always the highest."""

import numpy as np

from emserve.em.model import LatentModel
from emserve.em.parameters import unflatten
from emserve.em.state import RunBatch, Stop
from emserve.numerics.arrays import Array


def is_nondegenerate(model: LatentModel, runs: RunBatch) -> Array:
    broken = (runs.stop == Stop.DEGENERATE) | (runs.stop == Stop.BOUND_VIOLATED)
    return ~broken & ~model.degenerate(runs.current.statistics, unflatten(model.specs, runs.current.theta))


def ranking(objective: Array, nondegenerate: Array) -> Array:
    """Indices from the best run to the worst."""
    return np.lexsort((-np.nan_to_num(objective, nan=-np.inf), ~nondegenerate))
