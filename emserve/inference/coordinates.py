"""Local coordinates φ of a model's free parameters around an estimate:  θ(φ) = project(θ̂ + φ D).

They follow from the parameters' constraints and from `project`, which imposes whatever ties one parameter to
another, as a covariance structure does. So a family needs no code for them.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import prod

import numpy as np
from scipy.linalg import qr
from scipy.sparse import block_diag, coo_array, csr_array, diags_array, vstack

from emserve.em.constraints.constraint_set import ConstraintSet
from emserve.em.constraints.subspace import solve
from emserve.em.model import Parametric
from emserve.em.parameters import ParameterSpec, flatten, from_unconstrained, to_unconstrained, unflatten
from emserve.model.constrained import Constrained
from emserve.numerics import linalg
from emserve.numerics.arrays import Array

NEARLY = 1 - 1e-6  # of the way to a boundary
DIFFERENCE = 1e-4
LEAST_SHARE = 1e-4  # smaller probabilities weigh as much in the choice of axes
INDEPENDENT = 1e-3  # a direction that keeps less of its length once it is projected is ruled out by the ties


@dataclass(frozen=True)
class Axes:
    """The ways in which the estimate can move, before any ties. A unit is about a parameter's own size."""

    directions: csr_array  # [m, P]
    to_boundary: Array  # [m, 2] the steps down and up that come close to the ends of the range; NaN if none
    groups: Array  # [m] axes of one group are on a boundary together, as those of one covariance are
    names: Array  # [m] of the specs

    def __len__(self) -> int:
        return len(self.groups)

    def together_with(self, chosen: Array | list[int]) -> Array:
        """[m] whether each is in a group with one of these axes."""
        return np.isin(self.groups, self.groups[chosen])


def find_axes(model: Parametric, theta: Array) -> Axes:
    """A spec without free parameters has none, and nor has a probability of exactly 0, which is structural."""
    groups: list[int] = []
    blocks = []
    ends = [np.empty((0, 2))]
    names = []
    for name, value in unflatten(model.specs, theta).items():
        spec = model.specs[name]
        if name in model.fixed or not spec.n_free:
            blocks.append(coo_array((0, value.size)))
            continue
        for block, to_boundary, together in _axes_of(spec, value[0]):
            first = len(groups)
            count = block.shape[0]
            groups += [first] * count if together else range(first, first + count)
            names += [name] * count
            blocks.append(coo_array(block))
            ends.append(np.broadcast_to(to_boundary, (count, 2)))
    axes = Axes(
        csr_array(block_diag(blocks)), np.concatenate(ends), np.array(groups, int), np.array(names, str)
    )
    return _within_constraints(model.constraints, theta, axes) if isinstance(model, Constrained) else axes


def _within_constraints(constraints: ConstraintSet, theta: Array, axes: Axes) -> Axes:
    """Each free number of the constraints gets one axis, in place of those that move the restricted numbers."""
    numbers = constraints.numbers
    values = theta[0]
    kept = np.flatnonzero(abs(axes.directions) @ constraints.is_restricted == 0)
    # The largest probabilities make up for changes in the others.
    is_share = numbers.ranges == "simplex"
    sizes = np.where(is_share, np.maximum(values, LEAST_SHARE), numbers.sizes)
    subspace = solve(constraints.equations, constraints.is_restricted, sizes)
    moving = np.flatnonzero(~(is_share & (values == 0))[subspace.free])
    free = subspace.free[moving]

    ranges = numbers.ranges[free]
    at = values[free]
    lengths = np.where(ranges == "real", np.maximum(abs(at), sizes[free]), numbers.sizes_at(theta)[0, free])
    ends = np.full((len(free), 2), np.nan)
    ends[ranges == "simplex", 0] = -NEARLY
    ends[ranges == "positive"] = -NEARLY, 1 / (1 - NEARLY)
    p = at[ranges == "probability"]
    ends[ranges == "probability"] = NEARLY * np.column_stack([-1 / (1 - p), 1 / p])

    own = coo_array(subspace.basis[:, moving].T)
    directions = coo_array(
        (own.data * lengths[own.row], (own.row, subspace.places[own.col])), (len(free), len(values))
    )
    return Axes(
        csr_array(vstack([axes.directions[kept], directions])),
        np.concatenate([axes.to_boundary[kept], ends]),
        np.concatenate([axes.groups[kept], len(axes) + np.arange(len(free))]),
        np.concatenate([axes.names[kept], numbers.names[free]]),
    )


def _axes_of(spec: ParameterSpec, value: Array) -> Iterator[tuple[Array, Array, bool]]:
    """Consecutive blocks of the directions, with their steps to a boundary, and whether they form a group."""
    if spec.constraint in ("covariance", "semidefinite"):
        for matrix in value.reshape(-1, *value.shape[-2:]):
            deviations = np.sqrt(abs(np.diag(matrix)) + 1e-100)
            (rows, columns) = np.triu_indices(len(matrix))
            variances, vectors = np.linalg.eigh(matrix / np.outer(deviations, deviations))
            roots = (deviations[:, None] * vectors * np.sqrt(abs(variances))).T
            directions = linalg.symmetric(linalg.outer(roots[rows], roots[columns])).reshape(len(rows), -1)
            yield directions, np.where((rows == columns)[:, None], [-NEARLY, np.nan], np.nan), True
    elif spec.constraint == "simplex":
        for shares in value.reshape(-1, value.shape[-1]):
            # The largest share makes up for a change in any other.
            moving = np.flatnonzero((shares > 0) & (np.arange(len(shares)) != shares.argmax()))
            directions = np.zeros((len(moving), len(shares)))
            directions[np.arange(len(moving)), moving] = shares[moving]
            directions[:, shares.argmax()] = -shares[moving]
            yield directions, np.array([-NEARLY, np.nan]), False
    elif spec.constraint == "probability":
        p = value.ravel()
        yield diags_array(p * (1 - p)), NEARLY * np.column_stack([-1 / (1 - p), 1 / p]), False
    elif spec.constraint == "positive":
        yield diags_array(value.ravel()), np.array([-NEARLY, 1 / (1 - NEARLY)]), False
    else:
        yield diags_array(np.maximum(abs(value), spec.scale).ravel()), np.full(2, np.nan), False


def projected(model: Parametric, theta: Array) -> Array:
    return flatten(model.specs, model.project(unflatten(model.specs, theta)))


def unconstrained_theta(model: Parametric, theta: Array) -> Array:
    """[S, P] coordinates in which no parameter can leave its range."""
    return flatten(model.specs, to_unconstrained(model.specs, unflatten(model.specs, theta)))


def constrained_theta(model: Parametric, coordinates: Array) -> Array:
    return flatten(model.specs, from_unconstrained(model.specs, unflatten(model.specs, coordinates)))


def is_in_range(model: Parametric, theta: Array) -> Array:
    """[S] whether no probability or positive number has left its range, where densities are clipped and mislead."""
    in_range = np.ones(len(theta), bool)
    for name, values in unflatten(model.specs, theta).items():
        constraint = model.specs[name].constraint
        cells = values.reshape(len(theta), -1)
        if constraint in ("positive", "probability", "simplex"):
            in_range &= (cells >= 0).all(axis=1)
        if constraint == "probability":
            in_range &= (cells <= 1).all(axis=1)
    return in_range


def places_of(model: Parametric, names: set[str]) -> Array:
    """[P] whether each number belongs to one of these specs."""
    return np.repeat(
        [name in names for name in model.specs], [prod(spec.shape) for spec in model.specs.values()]
    )


@dataclass(frozen=True)
class Coordinates:
    model: Parametric
    theta: Array  # [1, P] the estimate
    directions: csr_array  # [p, P] D
    tied: Array  # [P] the numbers that must be projected

    def __len__(self) -> int:
        return int(self.directions.shape[0])

    def at(self, points: Array) -> Array:
        """θ [S, P] at φ [S, p]."""
        theta = self.theta + points @ self.directions
        return np.where(self.tied, projected(self.model, theta), theta) if self.tied.any() else theta

    def units(self, chosen: Array) -> Array:
        """φ [len(chosen), p], one unit along each chosen coordinate."""
        return (np.asarray(chosen)[:, None] == np.arange(len(self))).astype(float)

    def scaled(self, lengths: Array) -> "Coordinates":
        return replace(self, directions=csr_array(diags_array(lengths) @ self.directions))

    def saved(self) -> tuple[Array, ...]:
        """Plain arrays, for a checkpoint."""
        return self.directions.data, self.directions.indices, self.directions.indptr, self.tied

    @classmethod
    def restored(cls, model: Parametric, theta: Array, saved: tuple[Array, ...]) -> "Coordinates":
        data, indices, starts, tied = saved
        return cls(model, theta, csr_array((data, indices, starts), (len(starts) - 1, len(tied))), tied)


def free_coordinates(model: Parametric, theta: Array, axes: Axes, held: Array) -> Coordinates:
    """Independent directions that keep the ties, and leave the `held` [m] axes where they are."""
    blocks = [csr_array((0, theta.shape[1]))]
    tied = set()
    for name in dict.fromkeys(axes.names.tolist()):
        directions = axes.directions[np.flatnonzero((axes.names == name) & ~held)]
        if directions.shape[0] and (axes.names == name).sum() > model.specs[name].n_free:
            tangents = _tangents(model, theta, name, directions.toarray())
            if len(tangents) < directions.shape[0]:
                directions = csr_array(tangents)
                tied.add(name)
        blocks.append(directions)
    return Coordinates(model, theta, csr_array(vstack(blocks)), places_of(model, tied))


def _tangents(model: Parametric, theta: Array, name: str, directions: Array) -> Array:
    """A basis of what is left of the directions once they are projected."""
    own = places_of(model, {name})
    steps = DIFFERENCE * directions
    tangents = own * (projected(model, theta + steps) - projected(model, theta - steps)) / (2 * DIFFERENCE)
    sizes = np.maximum(abs(directions[:, own]).max(axis=0), 1e-300)  # so that columns' units do not matter
    lengths = np.linalg.norm(directions[:, own] / sizes, axis=1, keepdims=True)
    triangle, order = qr((np.nan_to_num(tangents[:, own]) / sizes / lengths).T, mode="r", pivoting=True)
    rank = min(int((abs(np.diag(triangle)) > INDEPENDENT).sum()), model.specs[name].n_free)
    return tangents[np.sort(order[:rank])]
