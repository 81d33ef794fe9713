"""SQUAREM: from three points of an EM path, a leap to where the path is heading."""

import numpy as np

from emserve.em.parameters import ParameterSpec, ParameterSpecs, flatten, unflatten
from emserve.numerics import linalg
from emserve.numerics.arrays import Array, Parameters


def to_unconstrained(specs: ParameterSpecs, parameters: Parameters) -> Parameters:
    """Coordinates without units, in which every point is a valid set of parameters."""
    return {name: _to_unconstrained(specs[name], value) for name, value in parameters.items()}


def from_unconstrained(specs: ParameterSpecs, coordinates: Parameters) -> Parameters:
    return {name: _from_unconstrained(specs[name], value) for name, value in coordinates.items()}


def _to_unconstrained(spec: ParameterSpec, value: Array) -> Array:
    if spec.constraint == "positive":
        return np.log(value) / 2
    if spec.constraint == "simplex":
        # Under a logarithm, probabilities on their way to 0 would dominate the step. Zeros stay zeros.
        return np.sqrt(value)
    if spec.constraint == "covariance":
        return linalg.cholesky(value) / np.asarray(spec.scale)[..., None]
    return value / spec.scale


def _from_unconstrained(spec: ParameterSpec, value: Array) -> Array:
    if spec.constraint == "positive":
        return np.exp(2 * value)
    if spec.constraint == "simplex":
        squares = value**2
        return squares / squares.sum(axis=-1, keepdims=True)
    if spec.constraint == "covariance":
        factor = value * np.asarray(spec.scale)[..., None]
        return factor @ factor.mT
    return value * spec.scale


def extrapolate(specs: ParameterSpecs, path: tuple[Array, Array, Array], reach: Array) -> tuple[Array, Array]:
    """The leap from each start's path [S, P] × 3, at most `reach` long, and the length that it asked for.

    That length estimates 1 / (1 − λ), where λ is EM's rate of convergence. A length of 1 is plain EM.
    """
    coordinates = flatten(specs, to_unconstrained(specs, unflatten(specs, np.concatenate(path))))
    first, second, third = coordinates.reshape(3, len(reach), -1)
    step = second - first
    bend = third - second - step
    wanted = np.sqrt((step**2).sum(axis=1) / (bend**2).sum(axis=1))
    length = np.minimum(wanted, reach)[:, None]
    leap = unflatten(specs, first + 2 * length * step + length**2 * bend)
    return flatten(specs, from_unconstrained(specs, leap)), wanted
