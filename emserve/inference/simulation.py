"""Data sets drawn from a fitted model, with the real one's units, covariates and missing cells."""

from dataclasses import replace

import numpy as np

from emserve.em.data import Rows
from emserve.model.family import Family
from emserve.numerics.arrays import Parameters


def simulated(family: Family, parameters: Parameters, rows: Rows, rng: np.random.Generator) -> Rows:
    """Rows drawn from the model. They lack log-Jacobians, which cancel from a ratio of likelihoods."""
    rows = _repeated(rows)
    values = np.where(np.isnan(rows.values), np.nan, family.simulate(parameters, rows, rng))
    return replace(rows, values=values, log_jacobian=None)


def _repeated(rows: Rows) -> Rows:
    """A unit of weight 3 stands for three, each of which gets cells of its own. One of weight 0 stays as it is."""
    firsts = rows.first_rows
    if (counts := np.maximum(rows.weights[firsts].round().astype(int), 1)).max() == 1:
        return rows
    lengths = np.diff(firsts, append=len(rows)).repeat(counts)
    places = np.arange(lengths.sum()) + (firsts.repeat(counts) - np.cumsum(lengths) + lengths).repeat(lengths)
    repeated = rows.select(places, None if rows.lengths is None else lengths)
    return replace(repeated, weights=np.minimum(repeated.weights, 1))
