"""SQUAREM: from three points of an EM path, a leap to where the path is heading."""

import numpy as np

from emserve.em import linalg
from emserve.em.arrays import Array, Parameters
from emserve.em.slots import Slot, Slots, flatten, unflatten


def to_coordinates(slots: Slots, parameters: Parameters) -> Parameters:
    """Coordinates without units, in which every point is a valid set of parameters."""
    return {name: _to_coordinates(slots[name], value) for name, value in parameters.items()}


def from_coordinates(slots: Slots, coordinates: Parameters) -> Parameters:
    return {name: _from_coordinates(slots[name], value) for name, value in coordinates.items()}


def _to_coordinates(slot: Slot, value: Array) -> Array:
    if slot.geometry == "positive":
        return np.log(value) / 2
    if slot.geometry == "simplex":
        # Under a logarithm, probabilities on their way to 0 would dominate the step. Zeros stay zeros.
        return np.sqrt(value)
    if slot.geometry == "covariance":
        return linalg.cholesky(value) / np.asarray(slot.scale)[..., None]
    return value / slot.scale


def _from_coordinates(slot: Slot, value: Array) -> Array:
    if slot.geometry == "positive":
        return np.exp(2 * value)
    if slot.geometry == "simplex":
        squares = value**2
        return squares / squares.sum(axis=-1, keepdims=True)
    if slot.geometry == "covariance":
        factor = value * np.asarray(slot.scale)[..., None]
        return factor @ factor.mT
    return value * slot.scale


def extrapolate(slots: Slots, path: tuple[Array, Array, Array], reach: Array) -> tuple[Array, Array]:
    """The leap from each start's path [S, P] × 3, at most `reach` long, and the length that it asked for.

    That length estimates 1 / (1 − λ), where λ is EM's rate of convergence. A length of 1 is plain EM.
    """
    coordinates = flatten(slots, to_coordinates(slots, unflatten(slots, np.concatenate(path))))
    first, second, third = coordinates.reshape(3, len(reach), -1)
    step = second - first
    bend = third - second - step
    wanted = np.sqrt((step**2).sum(axis=1) / (bend**2).sum(axis=1))
    length = np.minimum(wanted, reach)[:, None]
    leap = unflatten(slots, first + 2 * length * step + length**2 * bend)
    return flatten(slots, from_coordinates(slots, leap)), wanted
