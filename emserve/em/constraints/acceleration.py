"""A model's L-BFGS, kept to the directions that its constraints leave free."""

import numpy as np

from emserve.em.acceleration.lbfgs import Gradient, Lbfgs
from emserve.em.constraints.constraint_set import ConstraintSet
from emserve.em.constraints.numbers import MATRICES
from emserve.em.parameters import flatten, unflatten
from emserve.numerics.arrays import Array, Parameters, Statistics


class ConstrainedLbfgs(Lbfgs):
    """A constraint on a matrix is not linear in its root. Where L-BFGS moves by that, the matrix is left to EM."""

    def __init__(self, inner: Lbfgs, constraints: ConstraintSet) -> None:
        self._inner = inner
        self.n_pairs = inner.n_pairs
        self.fixed = inner.fixed
        self._specs = constraints.numbers.specs
        self._subspace = constraints.subspace
        self._is_moved = ~np.isin(constraints.numbers.ranges[self._subspace.places], MATRICES)
        self._is_moved |= inner.moves_matrices_linearly

    def _tangent(self, vector: Parameters) -> Parameters:
        flat = flatten(self._specs, vector)
        subspace = self._subspace
        along: Array = subspace.basis @ (subspace.least_squares @ flat[:, subspace.places].T)
        flat[:, subspace.places] = np.where(self._is_moved, along.T, 0)
        return unflatten(self._specs, flat)

    def gradient(self, statistics: Statistics, parameters: Parameters) -> Gradient:
        found = self._inner.gradient(statistics, parameters)
        return Gradient(
            found.position,
            self._tangent(found.gradient),
            lambda vector: self._tangent(found.precondition(self._tangent(vector))),
        )

    def parameters_at(self, position: Parameters) -> Parameters:
        return self._inner.parameters_at(position)
