"""The exact M-step of constrained probabilities, whose term of Q is Σ count × log p.

Equal cells form one class g, with the total count C_g. Each sum r, of a distribution or of a table's margin, holds
M_rg cells of that class, and its fixed cells leave it some room. At the maximum, M p = room and p_g = C_g / (Mᵀ λ)_g
for some multipliers λ.
"""

import numpy as np
from scipy.linalg import qr
from scipy.optimize import linprog
from scipy.sparse import csr_array, hstack

from emserve.em.constraints.subspace import Subspace
from emserve.numerics import linalg
from emserve.numerics.arrays import Array, choose
from emserve.numerics.simplex import PROBABILITY_FLOOR

MOST_STEPS = 60
PRECISION = 1e-12  # of a probability
TO_BOUNDARY = 0.995  # the share of the way to 0 that one step may go
LEAST_ROOM = 1e-8  # a probability that must be smaller is 0
TRACE = 1e-12  # counts in proportion to the previous values, which a distribution without rows then keeps


class ConstrainedProbabilities:
    def __init__(self, subspace: Subspace, distributions: Array, matrix: csr_array, values: Array) -> None:
        """`distributions` [n] numbers each cell's distribution, from 0. The cells solve `matrix` p = `values`."""
        self.places = subspace.places
        basis = subspace.basis
        n = len(subspace.places)
        self._is_fixed = np.diff(basis.indptr) == 0
        self._fixed = np.where(self._is_fixed, subspace.offset, 0)
        moving = np.flatnonzero(~self._is_fixed)
        class_of: dict[tuple[bytes, bytes, float], int] = {}
        classes = []
        for cell in moving:
            span = slice(*basis.indptr[cell : cell + 2])
            key = basis.indices[span].tobytes(), basis.data[span].tobytes(), round(subspace.offset[cell], 11)
            classes.append(class_of.setdefault(key, len(class_of)))
        self._members = csr_array((np.ones(len(moving)), (classes, moving)), (len(class_of), n))  # [G, n]
        self._spread = csr_array(self._members.T)
        self._cells = csr_array((np.ones(n), (distributions, np.arange(n))))  # [R, n]
        self._distributions = distributions

        sums = matrix @ self._spread
        is_sum = abs(sums).sum(axis=1) > PRECISION  # the classes have settled the other equations
        multiplicities = sums[is_sum].toarray()  # [R, G]
        rooms = (values - matrix @ self._fixed)[is_sum]
        kept = np.unique(multiplicities, axis=0, return_index=True)[1]
        multiplicities = multiplicities[kept]
        rooms = rooms[kept]
        is_coupled = multiplicities[:, (multiplicities != 0).sum(axis=0) > 1].any(axis=1)

        # A distribution that shares no class with a different one has a closed form.
        alone = multiplicities[~is_coupled]
        self._alone = csr_array(alone > 0, dtype=float)
        self._shares = csr_array((rooms[~is_coupled, None] / np.where(alone > 0, alone, np.inf)).T)

        self._coupled = np.flatnonzero(multiplicities[is_coupled].any(axis=0))
        if len(self._coupled):
            coupled = multiplicities[is_coupled][:, self._coupled]
            triangle, order = qr(coupled.T, mode="r", pivoting=True)
            independent = order[: (abs(np.diag(triangle)) > 1e-9).sum()]
            self._matrix = coupled[independent]
            self._rooms = rooms[is_coupled][independent]

    def maximize(self, counts: Array, previous: Array) -> Array:
        """[S, n] from the same. A 0 in `previous` is structural. NaN where no such probabilities were found."""
        counts = np.where(self._is_fixed, 0, counts + TRACE * previous)
        totals = (self._cells @ counts.T)[self._distributions].T
        counts = np.where(previous > 0, np.maximum(counts, PROBABILITY_FLOOR * totals), 0)
        by_class = self._members @ counts.T  # [G, S]
        values = by_class * (self._shares @ (1 / (self._alone @ by_class)))
        if len(self._coupled):
            starts = (self._members @ previous.T) / self._members.sum(axis=1)[:, None]
            multipliers = self._members @ totals.T
            values[self._coupled] = self._iterate(
                *(each[self._coupled].T for each in (by_class, starts, multipliers))
            ).T
        return np.asarray(self._fixed + (self._spread @ values).T)

    def _iterate(self, counts: Array, values: Array, multipliers: Array) -> Array:
        """Newton's method on  p z = C,  z = Mᵀ λ,  M p = room,  with p and z [S, G] kept positive."""
        matrix = self._matrix
        is_done = np.zeros(len(counts), bool)
        for _ in range(MOST_STEPS):
            system = (matrix * (values / multipliers)[:, None]) @ matrix.T
            excess = np.matvec(matrix, values + counts / multipliers) - self._rooms
            targets = np.vecmat(linalg.solve(system, excess), matrix)
            step = (counts - values * targets) / multipliers
            values = choose(is_done, values, _moved(values, step))
            multipliers = _moved(multipliers, targets - multipliers)
            is_done |= abs(step).max(axis=1) < PRECISION
            if (is_done | np.isnan(step).any(axis=1)).all():
                break
        sums_hold = abs(np.matvec(matrix, values) - self._rooms).max(axis=1) < 10 * PRECISION
        return np.where(sums_hold[:, None], values, np.nan)


def must_be_zero(matrix: csr_array, values: Array) -> Array:
    """[n] the probabilities that are 0 in every solution of `matrix` p = `values`. None, if there is no solution.

    A linear programme scales p by s, and counts the cells that reach 1:  p s = t + u,  with t ≤ 1.
    """
    n = matrix.shape[1]
    found = linprog(
        np.append(-np.ones(n), np.zeros(n + 1)),
        A_eq=hstack([matrix, matrix, csr_array(-values[:, None])]),
        b_eq=np.zeros(len(values)),
        bounds=[(0, 1)] * n + [(0, None)] * n + [(0, 1 / LEAST_ROOM)],
    )
    is_zero = found.x[:n] < 0.5 if found.success else np.ones(n, bool)
    return np.asarray(is_zero & ~is_zero.all())


def _moved(values: Array, step: Array) -> Array:
    falls = np.divide(-step, values, out=np.zeros(step.shape), where=values > 0)
    return values + step / np.maximum(falls.max(axis=1, keepdims=True) / TO_BOUNDARY, 1)
