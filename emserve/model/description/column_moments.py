"""Each column's moments and level counts in the data's own units, within groups of rows."""

from collections.abc import Sequence

import numpy as np
from scipy.sparse import csr_array

from emserve.em.data import Variable
from emserve.numerics.arrays import Array, Sums


def numeric_places(variables: Sequence[Variable]) -> list[int]:
    return [place for place, variable in enumerate(variables) if variable.levels is None]


def origin(variable: Variable) -> float:
    """A value amid the column's own. Moments are taken about it, so that a large offset costs no digits."""
    return float(
        variable.restore(np.array(variable.mean)) if variable.transform else variable.centre + variable.mean
    )


def column_sums(variables: Sequence[Variable], values: Array, weights: Array) -> Sums:
    """From cells [d, n], and the rows' weights in each of G groups [G, n].

    "moments" [3, G, numeric columns] holds Σ w, Σ w x and Σ w x² over the observed cells, less their `origin`.
    "level_counts" [G, levels] holds Σ w for the levels of all the other columns, end to end.
    """
    numeric = numeric_places(variables)
    categorical = [place for place, variable in enumerate(variables) if variable.levels is not None]
    return {
        "moments": _moments([variables[place] for place in numeric], values[numeric], weights),
        "level_counts": _level_counts(
            [len(variables[place].levels or ()) for place in categorical], values[categorical], weights
        ),
    }


def _moments(variables: Sequence[Variable], cells: Array, weights: Array) -> Array:
    """Overwrites the cells."""
    for column, variable in zip(cells, variables, strict=True):
        if variable.transform:
            column[:] = variable.restore(column) - origin(variable)
        elif variable.mean:
            column -= variable.mean
    moments = np.empty((3, len(weights), len(cells)))
    if (missing := np.isnan(cells)).any():
        cells[missing] = 0
        moments[0] = weights @ ~missing.T
    else:
        moments[0] = weights.sum(axis=1, keepdims=True)
    moments[1] = weights @ cells.T
    moments[2] = weights @ np.square(cells, out=cells).T
    return moments


def _level_counts(n_levels: list[int], cells: Array, weights: Array) -> Array:
    if not n_levels:
        return np.empty((len(weights), 0))
    (d, n) = cells.shape
    total = sum(n_levels)
    # Missing cells go to one more level, which is dropped.
    levels = np.fmin(cells.T + (np.cumsum(n_levels) - n_levels), total).astype(int).ravel()
    indicators = csr_array((np.ones(n * d), levels, d * np.arange(n + 1)), shape=(n, total + 1))
    return (weights @ indicators)[:, :total]
