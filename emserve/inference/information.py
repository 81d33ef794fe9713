"""The observed information, for any family.

By Fisher's identity the score at θ is the gradient of Q(· | θ) there. So differences of Q give the score with no
further pass over the data, and differences of the score give the information in two passes for each parameter.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from emserve.em.model import LatentModel
from emserve.em.parameters import flatten, unflatten
from emserve.inference.coordinates import Coordinates, is_in_range
from emserve.numerics import arrays, cancellation
from emserve.numerics.arrays import Array, Statistics, Sums

RUNS_AT_ONCE = 64
NUMBERS_AT_ONCE = 2**19
NO_LOSS = 1e-3  # in ℓ: a parameter that can go to its boundary at so little cost is as good as on it
# A step of differencing lowers Q by about this much for each row, far above its rounding, or by the most in all.
STEP_PER_ROW = 1e-7
LARGEST_STEP = 1e-3
# Of a step, in units of its parameter's size.
FIRST_LENGTH = 1e-4
MAX_LENGTH = 1e-2
# Eigenvalues of the information, as shares of what it would be with nothing latent. Weak ones are checked.
WEAK = 1e-3
NEGLIGIBLE = 1e-7
UNBOUNDED = 2.0  # a standard error, in units of its parameter's size, beyond which ℓ may not fall at all


@dataclass(frozen=True)
class Objective:
    """ℓ plus the log-prior, on the whole data."""

    model: LatentModel
    sums: Callable[[Array], Sums]  # a pass at θ [S, P]
    has_q: bool = (
        True  # whether the statistics give Q's gradient. If not, ℓ stands in for Q, at a pass a point
    )

    def __call__(self, theta: Array) -> Array:
        def value(runs: Array) -> Array:
            return self.sums(runs)["log_likelihood"] + self.model.log_prior(unflatten(self.model.specs, runs))

        return _in_batches(value, theta, RUNS_AT_ONCE)

    def statistics(self, theta: Array) -> Statistics:
        return self.model.finalize_statistics(unflatten(self.model.specs, theta), self.sums(theta))

    def surrogate(self, statistics: Statistics, theta: Array) -> Array:
        """[S] Q plus the log-prior, from one run's statistics. It has the objective's gradient at that run's θ."""
        if not self.has_q:
            return self(theta)

        def value(runs: Array) -> Array:
            parameters = unflatten(self.model.specs, runs)
            repeated = arrays.repeat(statistics, len(runs))
            return self.model.expected_log_density(repeated, parameters) + self.model.log_prior(parameters)

        size = theta.shape[1] + sum(each.size for each in statistics.values())
        return _in_batches(value, theta, max(NUMBERS_AT_ONCE // size, 1))


def _in_batches(function: Callable[[Array], Array], theta: Array, size: int) -> Array:
    values = np.empty(len(theta))
    for first in range(0, len(theta), size):
        cancellation.check()
        values[first : first + size] = function(theta[first : first + size])
    return values


@dataclass(frozen=True)
class Steps:
    """How far to step along each coordinate, and what Q does over one such step."""

    lengths: Array  # [p]
    gradient: Array
    curvature: Array


def find_steps(objective: Objective, coordinates: Coordinates, n: float) -> Steps | None:
    """Steps that suit each parameter's precision, whatever its units. None if Q ignores a parameter that ℓ has."""
    statistics = objective.statistics(coordinates.theta)
    units = np.eye(len(coordinates))
    centre = objective.surrogate(statistics, coordinates.theta)
    wanted = min(STEP_PER_ROW * n, LARGEST_STEP)
    lengths = np.full(len(units), FIRST_LENGTH)
    for attempt in range(3):
        above, below = (
            objective.surrogate(statistics, coordinates.at(sign * lengths * units)) for sign in (1, -1)
        )
        curvature = 2 * centre - above - below
        if attempt < 2:
            lengths = np.fmin(lengths * np.sqrt(wanted / abs(curvature)), MAX_LENGTH)
    if objective.has_q and (ignored := (above == centre) & (below == centre)).any():
        values = objective(np.concatenate([coordinates.theta, coordinates.at((lengths * units)[ignored])]))
        if (abs(values[1:] - values[0]) > 1e-3 * wanted).any():
            return None
    is_rounding = ~(abs(curvature) > 1e-14 * abs(centre))
    return Steps(lengths, (above - below) / 2, np.where(is_rounding, wanted, abs(curvature)))


def information_row(objective: Objective, coordinates: Coordinates, i: int) -> tuple[Array, Array]:
    """Row i of the information from its diagonal on, and θ [2, P] one step up and down coordinate i."""
    model = objective.model
    later = coordinates.units(np.arange(i, len(coordinates)))
    centres = np.stack([later[0], -later[0]])
    slopes = []
    theta = coordinates.at(centres)
    statistics = objective.statistics(theta)
    for run, centre in enumerate(centres):
        points = coordinates.at(centre + np.concatenate([later, -later]))
        above, below = np.split(objective.surrogate(arrays.take(statistics, [run]), points), 2)
        slopes.append((above - below) / 2)
    # A parameter that is not free, but follows from the others and the data, is among the statistics.
    derived = {
        name: statistics[name] for name in statistics.keys() & model.specs if not model.specs[name].n_free
    }
    return (slopes[1] - slopes[0]) / 2, flatten(model.specs, unflatten(model.specs, theta) | derived)


@dataclass(frozen=True)
class Inverse:
    covariance: Array  # [p, p] of φ, with whatever is not identified held where it is
    sizes: Array  # [p] of one step along each coordinate, in standard errors with nothing latent
    flat: Array  # [m, p] unit directions of φ × sizes, along which the data says nothing
    flat_moves: Array  # [m, p] the same as φ, long enough to change some parameter by its own size
    remaining_gain: float  # in the objective, by a Newton step


def invert(objective: Objective, coordinates: Coordinates, steps: Steps, information: Array) -> Inverse:
    sizes = np.sqrt(steps.curvature)
    finite = np.isfinite(information)
    # At an end of its density's support, a parameter has no derivative.
    usable = np.diag(finite) & np.isfinite(steps.gradient)
    usable &= finite[:, usable].all(axis=1)
    scaled = np.where(np.outer(usable, usable), information, 0) / np.outer(sizes, sizes)
    values, vectors = np.linalg.eigh(scaled)
    directions = vectors.T / sizes  # the objective's curvature along each is its eigenvalue
    slopes = directions @ np.where(usable, steps.gradient, 0)
    strong = values > WEAK
    newton = (slopes[strong] / values[strong]) @ directions[strong]

    def losses(moves: Array) -> Array:
        """[2, m] how far the objective falls from its maximum, on either side. Beyond a range it has no value."""
        points = coordinates.at(newton + np.concatenate([0 * newton[None], moves, -moves]))
        found = objective(points)
        in_range = is_in_range(objective.model, points[1:])
        return np.where(in_range, found[0] - found[1:], np.inf).reshape(2, -1)

    identified = values > NEGLIGIBLE
    # Along a curved ridge, what is left of the gradient passes for curvature. It is gone after a Newton step.
    if len(weak := np.flatnonzero(identified & ~strong)):
        for n_steps in (2, 4):
            lengths = n_steps / abs(directions[weak]).max(axis=1)
            ratios = losses(directions[weak] * lengths[:, None]).sum(axis=0) / (values[weak] * lengths**2)
            identified[weak] &= abs(ratios - 1) < 0.3
    roots = directions[identified] / np.sqrt(values[identified, None])
    remaining = float(((slopes[identified] ** 2) / values[identified]).sum() / 2)
    roots, unbounded = _without_unbounded(roots, steps.lengths, losses)
    flat = np.concatenate([directions[~identified], unbounded])
    along = flat * sizes
    reach = abs(flat * steps.lengths).max(axis=1, initial=0, keepdims=True)
    return Inverse(
        roots.T @ roots, sizes, along / np.linalg.norm(along, axis=1, keepdims=True), flat / reach, remaining
    )


def _without_unbounded(roots: Array, lengths: Array, losses: Callable[[Array], Array]) -> tuple[Array, Array]:
    """Splits the rows of a covariance's root [m, p] into those to keep and those along which ℓ does not fall.

    Under separation there is some curvature, but the objective goes on rising on one side. Turning the root to its
    principal axes, in units of the parameters' sizes, keeps such a direction apart from the well determined ones.
    """
    if not (np.linalg.norm(roots * lengths, axis=0) > UNBOUNDED).any():
        return roots, roots[:0]
    roots = np.linalg.svd(roots * lengths, full_matrices=False)[0].T @ roots
    unbounded = abs(roots * lengths).max(axis=1) > UNBOUNDED
    if unbounded.any():
        unbounded[unbounded] = (losses(roots[unbounded]) < 10 * NO_LOSS).any(axis=0)
    return roots[~unbounded], roots[unbounded]
