"""Draws of a fit's parameters from the normal approximation to their posterior. Nothing is fitted.

Its precision is the observed information in the training rows. The draws keep the constraints, and leave a
parameter where it is if it lies on a boundary or is not identified.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import numpy as np
from scipy.linalg import orth
from scipy.special import chdtri

from emserve.em.data import Rows
from emserve.em.generalized import e_step_function
from emserve.em.parameters import flatten, unflatten
from emserve.inference import boundary, information
from emserve.inference.coordinates import (
    constrained_theta,
    find_axes,
    free_coordinates,
    places_of,
    projected,
    unconstrained_theta,
)
from emserve.inference.information import Objective
from emserve.model.constrained import Constrained
from emserve.model.family import Family
from emserve.numerics import arrays, cancellation
from emserve.numerics.arrays import Array, Parameters, Sums

Q_COST = 70  # nanoseconds, for each number in θ
MOST_COST = 2e9  # nanoseconds, of the observed information
SHORT_STEP = 1e-6  # of a draw's move
# A draw is shortened while ℓ falls by more than twice what all but this share of normal draws would lose.
UNLIKELY = 1e-3
SHORTENING = 0.7
MOST_SHORTENINGS = 12


def normal_draws(
    family: Family, theta: Array, rows: Rows, is_sampled: bool, reserve: Callable[[float], None]
) -> "NormalDraws | None":
    """None if the information would cost too much. `reserve` is told how many numbers it takes.

    The rows have the weight of all the data. `is_sampled` says that their weights are not frequencies.
    """
    if not _is_affordable(family.n_parameters, Q_COST * theta.size):
        return None
    reserve(10 * theta.size**2 + 2 * len(rows) * theta.size)
    draws = NormalDraws(family, theta, rows)
    return draws if draws.approximate(is_sampled) else None


def _is_affordable(p: int, evaluation_cost: float) -> bool:
    """Each cell of the information takes a few evaluations of Q, or else as many passes."""
    return 2 * p**2 * evaluation_cost <= MOST_COST


class NormalDraws:
    def __init__(self, family: Family, theta: Array, rows: Rows) -> None:
        self.family = family
        self._theta = theta
        self._rows = rows
        self._block = family.pack(rows)
        self._objective = Objective(family, self._sums)
        self._root = np.empty((0, 0))  # of the covariance
        self._gradient = np.empty(0)
        self.remaining_gain = 0.0  # in ℓ, by a Newton step on these rows

    def _sums(self, theta: Array) -> Sums:
        family = self.family
        batches = []
        size = max(family.block_rows // len(self._rows), 1)
        for first in range(0, len(theta), size):
            cancellation.check()
            batches.append(e_step_function(family, theta[first : first + size], None)(self._block))
        total = float(self._rows.prediction_weights(family.unit).sum())
        return arrays.join(batches) | {"size": total, "log_jacobian": 0.0}

    def approximate(self, is_sampled: bool) -> bool:
        """False if Q has no gradient here, and passes in its place would cost too much."""
        family = self.family
        objective = self._objective
        theta = self._theta
        weights = self._rows.weights
        axes = find_axes(family, theta)
        ends = boundary.reachable_ends(objective, theta, axes, np.arange(len(axes)))
        self._coordinates = coordinates = free_coordinates(
            family, theta, axes, axes.together_with(ends[:, 0])
        )
        if not (p := len(coordinates)):
            return True
        if (steps := information.find_steps(objective, coordinates, weights.sum())) is None:
            if not _is_affordable(p, family.cost.row * len(weights) + family.cost.step):
                return False
            objective = replace(objective, has_q=False)
            steps = information.find_steps(objective, coordinates, weights.sum())
        assert steps is not None
        self._coordinates = coordinates = coordinates.scaled(steps.lengths)
        matrix = np.empty((p, p))
        for i in range(p):
            matrix[i, i:] = matrix[i:, i] = information.information_row(objective, coordinates, i)[0]
        inverse = information.invert(objective, coordinates, steps, matrix)
        variances, directions = np.linalg.eigh(inverse.covariance)
        self._root = (directions * np.sqrt(np.maximum(variances, 0))) @ directions.T
        if is_sampled:  # Kish's design effect of unequal weights
            self._root *= np.sqrt((weights**2).sum() * np.count_nonzero(weights)) / weights.sum()
        self._gradient = np.nan_to_num(steps.gradient, posinf=0, neginf=0)
        self.remaining_gain = inverse.remaining_gain
        return True

    def draw(self, rng: np.random.Generator) -> Parameters:
        """Along a weakly determined direction, a normal draw can land where the data rule the model out."""
        if p := len(self._coordinates):
            move = rng.standard_normal(p) @ self._root
            at_estimate = self._objective(self._theta)[0]
            for _ in range(MOST_SHORTENINGS):
                theta = self._moved(move)
                if at_estimate + self._gradient @ move - self._objective(theta)[0] <= chdtri(p, UNLIKELY):
                    return unflatten(self.family.specs, theta)
                move *= SHORTENING
        return unflatten(self.family.specs, self._theta)

    def _tangents(self, changes: Array) -> Array:
        """[S, P] changes of θ, to first order in those coordinates."""
        near = unconstrained_theta(self.family, self._theta + SHORT_STEP * changes)
        return np.nan_to_num((near - unconstrained_theta(self.family, self._theta)) / SHORT_STEP)

    @cached_property
    def _symmetries(self) -> Array:
        """[m, P] orthonormal tangents, such as the factors' rotations, along which the model stays the same."""
        family = self.family
        still = unflatten(self.family.specs, np.zeros(self._theta.shape))
        is_held = family.fixed or isinstance(family, Constrained)
        changes = [] if is_held else family.symmetries(unflatten(family.specs, self._theta))
        if not changes:
            return np.empty((0, self._theta.size))
        return orth(
            self._tangents(np.concatenate([flatten(family.specs, still | each) for each in changes])).T
        ).T

    def _moved(self, move: Array) -> Array:
        """θ [1, P], after a straight move in those coordinates."""
        specs = self.family.specs
        tangent = self._tangents(move[None] @ self._coordinates.directions)
        # A symmetry holds only to first order, so a long move along one would change the model.
        tangent -= tangent @ self._symmetries.T @ self._symmetries
        # A variance with a large relative error would explode in its logarithm.
        is_positive = places_of(self.family, {name for name in specs if specs[name].constraint == "positive"})
        tangent = np.where(is_positive, np.arcsinh(2 * tangent) / 2, tangent)
        moved = unconstrained_theta(self.family, self._theta) + tangent
        return projected(self.family, constrained_theta(self.family, moved))
