"""Forecasts. h steps ahead the states have the probabilities α Aʰ, and a row is their mixture of emissions."""

from collections.abc import Callable
from functools import partial

import numpy as np

from emserve.em.component import Component
from emserve.em.data import Rows
from emserve.numerics.arrays import Array, Parameters
from emserve.search.family import Forecast

_FARTHEST = int(np.float64(1e150).view(np.int64))


def states_ahead(filtered: Array, transitions: Array, steps: int) -> Array:
    """[sequences, steps, K] from [sequences, K], with the horizon doubled at each round."""
    ahead, power = (filtered @ transitions)[:, None], transitions
    while ahead.shape[1] < steps:
        ahead = np.concatenate([ahead, ahead[:, : steps - ahead.shape[1]] @ power], axis=1)
        power = power @ power
        power /= power.sum(axis=1, keepdims=True)
    return ahead


def mixture_forecast(
    emission: Component, parameters: Parameters, probabilities: Array, coverage: float
) -> Forecast:
    # Far ahead every step has the same mixture, which need be solved only once.
    flat = probabilities.reshape(-1, probabilities.shape[-1])
    _, distinct, places = np.unique(flat.round(14), axis=0, return_index=True, return_inverse=True)
    mixtures = flat[distinct].T
    empty = Rows(np.full((len(emission.variables), len(distinct)), np.nan), np.ones(len(distinct)))
    figures = np.full((3, *empty.values.shape), np.nan)
    means = emission.impute(parameters, emission.pack(empty), mixtures)
    for column, variable in enumerate(emission.variables):
        if variable.levels is None:
            cdf = partial(emission.cdf, parameters, column)
            bounds = [_quantiles(cdf, mixtures, (1 + side * coverage) / 2) for side in (-1, 1)]
            figures[:, column] = means[column], *bounds
    mean, lower, upper = figures.mT[:, places.reshape(probabilities.shape[:2])]
    by_level = {
        name: probabilities @ table for name, table in emission.level_probabilities(parameters).items()
    }
    return Forecast(mean, lower, upper, probabilities, by_level)


def _quantiles(cdf: Callable[[Array], Array], weights: Array, share: float) -> Array:
    """The least x [n] with Σ_k weights[k] F_k(x) ≥ share.

    Doubles are ordered like their bits, so bisecting those needs no bracket and lands exactly on a count.
    """

    def number(ranks: Array) -> Array:
        return np.copysign(abs(ranks).view(float), ranks)

    low, high = np.full(weights.shape[1], -_FARTHEST), np.full(weights.shape[1], _FARTHEST)
    while (low + 1 < high).any():
        middle = (low >> 1) + (high >> 1) + (low & high & 1)
        reached = (weights * cdf(number(middle))).sum(axis=0) >= share
        low, high = np.where(reached, low, middle), np.where(reached, middle, high)
    return number(high)
