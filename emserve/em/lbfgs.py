"""Probes by limited-memory BFGS, in place of SQUAREM, for families whose EM has many slow directions at once.

Where a variance heads for 0, EM freezes every parameter tied to it, and no single step length suits them all.
The E-step's statistics also give the gradient of ℓ, so curvature can be learnt along the path at no extra pass.
A probe is only a proposal: the loop's guard decides, and every stored iteration ends with an M-step.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from emserve.em.parameters import ParameterSpecs, flatten, unflatten
from emserve.numerics import linalg
from emserve.numerics.arrays import Array, Parameters, Statistics

STILL_STEEP = 0.9  # a step that kept this share of its slope was far too short
MAX_REACH = 1e4


@dataclass(frozen=True)
class Gradient:
    position: Parameters  # in coordinates without constraints, shaped like the specs
    gradient: Parameters  # of ℓ there
    precondition: Callable[[Parameters], Parameters]  # multiplies by a rough inverse of the information


class GradientModel(ABC):
    """The likelihood of a family, as a function to be climbed."""

    memory: int  # how many steps' curvature is kept

    @abstractmethod
    def gradient(self, statistics: Statistics, parameters: Parameters) -> Gradient:
        """From the statistics of the E-step at these parameters."""

    @abstractmethod
    def parameters_at(self, position: Parameters) -> Parameters:
        """Valid parameters, within the floors."""


@dataclass(frozen=True)
class LbfgsStep:
    probes: Array  # [S, P]
    promise: Array  # [S] the gain in ℓ that each is expected to bring
    history: Array  # [S, 1 + memory, 2, P] the position and gradient, then their changes, newest first
    reach: Array  # [S] the multiple of the quasi-Newton step


def steer(
    gradient_model: GradientModel,
    specs: ParameterSpecs,
    fixed: frozenset[str],
    statistics: Statistics,
    points: Array,
    history: Array,
    reach: Array,
    leapt: Array,
) -> LbfgsStep:
    """The next probes from `points` [S, P], which those that `leapt` have reached by way of a probe."""
    free = np.concatenate([np.full(np.prod(spec.shape), name not in fixed) for name, spec in specs.items()])
    slope = gradient_model.gradient(statistics, unflatten(specs, points))
    position, gradient = flatten(specs, slope.position), np.where(free, flatten(specs, slope.gradient), 0)

    step, change = position - history[:, 0, 0], history[:, 0, 1] - gradient
    curvature, rise = np.vecdot(step, change), np.vecdot(step, history[:, 0, 1])
    curved = curvature > 1e-6 * abs(rise)  # false at the start, where the history is NaN
    history = history.copy()
    history[curved, 2:] = history[curved, 1:-1]
    history[curved, 1] = np.stack([step, change], axis=1)[curved]
    history[:, 0] = np.stack([position, gradient], axis=1)
    steep = curvature < (1 - STILL_STEEP) * rise
    grown = np.where(steep, np.minimum(4 * reach, MAX_REACH), np.minimum(3 * reach, 1))
    reach = np.where(leapt, grown, reach)

    def precondition(vector: Array) -> Array:
        return np.where(free, flatten(specs, slope.precondition(unflatten(specs, vector))), 0)

    direction = _direction(history[:, 1:, 0], history[:, 1:, 1], gradient, precondition)
    probes = flatten(
        specs, gradient_model.parameters_at(unflatten(specs, position + reach[:, None] * direction))
    )
    return LbfgsStep(np.where(free, probes, points), reach * np.vecdot(direction, gradient), history, reach)


def empty_history(gradient_model: GradientModel, points: Array) -> Array:
    history = np.zeros((len(points), 1 + gradient_model.memory, 2, points.shape[1]))
    history[:, 0] = np.nan
    return history


def _direction(
    steps: Array, changes: Array, gradient: Array, precondition: Callable[[Array], Array]
) -> Array:
    """BFGS's two loops over the pairs [S, memory, P], each written as one triangular system."""
    products = np.tril(steps @ changes.mT)
    curvatures = linalg.diagonal(products)
    sizes = np.sqrt(np.where(curvatures > 0, curvatures, 1))
    scales = linalg.outer(sizes, sizes)
    solver = linalg.inverse(np.tril(products / scales, -1) + np.eye(steps.shape[1])) / scales
    shares = np.matvec(solver, np.matvec(steps, gradient))
    direction = precondition(gradient - np.vecmat(shares, changes))
    corrections = np.vecmat(curvatures * shares - np.matvec(changes, direction), solver)
    return direction + np.vecmat(corrections, steps)
