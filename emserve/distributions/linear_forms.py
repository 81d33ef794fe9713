"""The linear form of any columns with few values. Each value has an indicator, and a row in which it is the only cell.

The distribution's own E-step on those rows gives the coefficients, and takes the totals for responsibilities.
"""

import numpy as np

from emserve.em.component import Component
from emserve.em.data import Rows
from emserve.em.many_densities import MOST_FEATURES, LinearForm, Terms, by_set
from emserve.numerics.arrays import Array, Parameters


def discrete_form(
    component: Component, rows: Rows, n_sets: int, codes: Array, places: list[list[int]]
) -> LinearForm | None:
    """Each row of `codes` [m, G × n] tells apart the values of the columns at its places. None if they are many."""
    indicators: list[Array] = []
    examples = []
    for columns, own in zip(places, codes, strict=True):
        seen = np.flatnonzero(~np.isnan(own))
        values, firsts = np.unique(own[seen], return_index=True)
        if len(values) + sum(map(len, indicators)) > MOST_FEATURES:
            return None
        indicators.append(own == values[:, None])
        examples.append(np.full((len(rows.values), len(values)), np.nan))
        examples[-1][columns] = rows.values[:, seen[firsts]][columns]
    if not (cells := np.hstack(examples)).size:
        return None
    block = component.pack(Rows(cells, np.ones(cells.shape[1])))

    def terms(parameters: Parameters, sets: Array) -> Terms:
        offsets = np.zeros((len(sets), component.n_components))
        return component.log_density(component.prepare(parameters, offsets), block)

    return LinearForm(by_set(np.concatenate(indicators), n_sets).astype(float, order="C"), terms)
