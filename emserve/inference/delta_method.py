"""Standard errors and intervals of the shown numbers, from the covariance of the model's own parameters."""

import numpy as np
from scipy.special import expit, logit, ndtri, stdtrit

from emserve.em.parameters import unflatten
from emserve.inference.coordinates import Axes
from emserve.inference.information import Inverse
from emserve.inference.shown import Uncertainty, covered_numbers, ranges, shown_numbers
from emserve.model.family import Family
from emserve.numerics.arrays import Array

ROUNDING = 1e-13
NOTICEABLE = 0.2  # of a standard error
ON_FLAT = 3e-3  # a number with this share of its gradient along a flat direction is not identified


class DeltaMethod:
    def __init__(self, family: Family, theta: Array, neighbours: Array) -> None:
        """`neighbours` [p, 2, P] lie one step up and down each coordinate."""
        self._family = family
        self._theta = theta
        self._values = self._shown(theta[0])
        changes = [self._shown(above) - self._shown(below) for above, below in neighbours]
        jacobian = np.nan_to_num(np.reshape(changes, (len(changes), len(self._values)))).T / 2
        self._jacobian = np.where(abs(jacobian) > ROUNDING * abs(self._values[:, None]), jacobian, 0)

    def _shown(self, theta: Array) -> Array:
        """Aligning takes out what only a symmetry changes, such as the rotation of factors."""
        ours, estimate = (unflatten(self._family.specs, each) for each in (theta[None], self._theta))
        return shown_numbers(self._family, self._family.align(ours, estimate))

    def on_boundary(self, axes: Axes, held: Array) -> Array:
        """[N] the numbers that only the held axes move."""
        if not held.any():
            return np.zeros(len(self._values), bool)
        # Generic lengths, so that no two moves cancel.
        move = (held * np.random.default_rng(0).uniform(0.01, 0.02, len(held))) @ axes.directions
        return (abs(self._shown(self._theta[0] + move) - self._values) > 0) & ~self._jacobian.any(axis=1)

    def not_identified(self, inverse: Inverse) -> Array:
        """[N] the numbers that change along a flat direction.

        Either their gradient lies partly along it, or a long move along it changes them. Each test misses some.
        """
        scaled = self._jacobian / inverse.sizes
        lies_along = np.linalg.norm(scaled @ inverse.flat.T, axis=1) > ON_FLAT * np.linalg.norm(
            scaled, axis=1
        )
        moved = np.linalg.norm(self._jacobian @ inverse.flat_moves.T, axis=1)
        return lies_along | (moved > NOTICEABLE * self._errors(inverse.covariance))

    def _errors(self, covariance: Array) -> Array:
        return np.sqrt(np.maximum(np.vecdot(self._jacobian @ covariance, self._jacobian), 0))

    def uncertainty(
        self, covariance: Array, degrees_of_freedom: float | None, on_boundary: Array, not_identified: Array
    ) -> Uncertainty:
        """With `degrees_of_freedom`, the intervals use Student's t."""
        errors = np.where(on_boundary | not_identified, np.nan, self._errors(covariance))
        errors[np.isnan(self._values)] = np.nan
        quantile = ndtri(0.975) if degrees_of_freedom is None else stdtrit(degrees_of_freedom, 0.975)
        intervals = self._intervals(quantile * errors[:, None] * [-1, 1])
        covered = covered_numbers(self._family, unflatten(self._family.specs, self._theta), errors)
        of_covered = self._jacobian[covered] @ covariance @ self._jacobian[covered].T
        return Uncertainty(
            errors, intervals, on_boundary, not_identified, covered, of_covered, degrees_of_freedom
        )

    def _intervals(self, margins: Array) -> Array:
        """[N, 2], each within its number's range.

        A probability's is symmetric in its logit. That of a number which is at least 0, or at least 1 as a
        duration in steps is, is symmetric in the logarithm of its excess over that.
        """
        x = self._values[:, None]
        lowest, highest = ranges(self._family)[..., None]
        least = np.where(lowest >= 1, 1.0, 0.0)
        is_bounded = (lowest >= 0) & (x > least) & (margins != 0)
        by_logarithm = least + (x - least) * np.exp(np.minimum(margins / (x - least), 500))
        is_probability = is_bounded & (highest <= 1) & (x < 1)
        by_logit = expit(logit(x) + margins / (x * (1 - x)))
        return np.select([is_probability, is_bounded], [by_logit, by_logarithm], x + margins)
