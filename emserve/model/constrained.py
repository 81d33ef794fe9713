"""Any family under constraints: what the search, the result and its errors see of them."""

from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property
from itertools import permutations
from math import factorial
from typing import Any

import numpy as np

from emserve.em.acceleration.lbfgs import Lbfgs
from emserve.em.constraints.acceleration import ConstrainedLbfgs
from emserve.em.constraints.constraint_set import TOLERANCE, ConstraintSet
from emserve.em.constraints.selection import Constraint
from emserve.em.data import Rows
from emserve.em.parameters import flatten, permute, unflatten
from emserve.em.prior import Prior
from emserve.model.family import Family, Initializer, Move, Start
from emserve.model.joint.family import JointGroups
from emserve.model.narrowing import narrowed
from emserve.numerics.arrays import Array, Parameters, Statistics, choose

MOST_ORDERS = 24  # of the components, that are tried for a start


def constrained(family: Family, constraints: Sequence[Constraint]) -> Family:
    """The family, which must be newly built and is used up, under these constraints. Raises InvalidRequest."""
    if not constraints:
        return family
    with np.errstate(all="ignore"):
        solved = ConstraintSet(family, constraints)
    if not solved.is_involved.any():
        return family
    result = narrowed(family, Constrained)  # type: ignore[type-abstract]
    result.impose(family, solved)
    return result


class Constrained(Family):
    """A mixin, placed before a family's own class, that keeps its starts and M-steps within the constraints."""

    def impose(self, unconstrained: Family, constraints: ConstraintSet) -> None:
        self.unconstrained = unconstrained
        self.constraints = constraints
        if constraints.takes_newton_step:  # which tries each run at several points in one batch
            self.takes_prior_by_run = False
        self.named_components = _named_components(constraints)
        self._constrain_accelerator()
        self.generalized -= self.fixed
        # Where Q is known only to second order, the Newton step may overshoot. Numbers tied to it are halved with it.
        stepped = constraints.names_in(constraints.is_stepped)
        deferred = {
            part.prefix + name for part in self.parts() if part.model.defers_q for name in part.model.specs
        }
        if deferred.intersection(stepped):
            self.generalized = self.generalized.union(stepped)
        self.defers_q = self.defers_q and not deferred <= self.fixed
        self.fewest_rows = min(self.fewest_rows, max(part.model.fewest_rows for part in self.parts()))
        # These counts assume that each class has variances of its own.
        if np.isin(constraints.numbers.ranges[constraints.selected], ("positive", "covariance")).any():
            self.fewest_rows = 0
        if not self.fewest_rows:
            self.fewest_rows_to_rank = 0

    def _constrain_accelerator(self) -> None:
        """Others than L-BFGS need not keep to the equations, as the M-step from their points restores them."""
        accelerator = copy(self.accelerator)  # the default is shared among models
        accelerator.fixed = self.fixed
        if self.constraints.selected.any() and isinstance(accelerator, Lbfgs):
            is_wrapped = isinstance(accelerator, ConstrainedLbfgs)
            accelerator = accelerator if is_wrapped else ConstrainedLbfgs(accelerator, self.constraints)
        self.accelerator = accelerator

    def use_prior(self, prior: Prior) -> None:
        super().use_prior(prior)
        self._constrain_accelerator()

    def use_prior_constants(self, constants: dict[str, Array]) -> None:
        super().use_prior_constants(constants)
        self._constrain_accelerator()

    @property
    def n_parameters(self) -> int:
        return super().n_parameters - self.constraints.n_restrictions

    def m_step(self, statistics: Statistics, previous: Parameters) -> Parameters:
        return self.constraints.m_step(statistics, previous)

    def project(self, parameters: Parameters) -> Parameters:
        return unflatten(self.specs, self.constraints.project(flatten(self.specs, parameters)))

    def initializer(self, rows: Rows) -> Initializer:
        return ConstrainedInitializer(self, self.unconstrained.initializer(rows))

    def export(self, parameters: Parameters) -> dict[str, Any]:
        """Undoing the columns' centring and scaling leaves rounding errors, which users must not see here."""
        exported = super().export(parameters)
        if not self.constraints.hold_at(flatten(self.specs, parameters))[0]:
            return exported
        for each in sorted(self.constraints.sets, key=lambda each: each.constraint.value is None):
            values = [cell.value_in(exported) for cell in each.cells]
            value = each.constraint.value
            for cell in each.cells:
                cell.set_in(exported, min(values, key=lambda one: len(repr(one))) if value is None else value)
        return exported

    # Label switching

    def component_order_key(self, statistics: Statistics, parameters: Parameters) -> Array | None:
        """Named components keep their numbers, and the others take the rest in the usual order."""
        key = super().component_order_key(statistics, parameters)
        if key is None or not self.named_components:
            return key
        others = np.setdiff1d(np.arange(self.n_components), self.named_components)
        order = np.tile(np.arange(self.n_components), (len(key), 1))
        order[:, others] = others[np.argsort(-key[:, others], axis=1, kind="stable")]
        return -np.argsort(order, axis=1).astype(float)

    def distances(self, parameters: Parameters, reference: Parameters) -> Array:
        """A named component is nearest to the one of its own number."""
        distances = super().distances(parameters, reference)
        far = (1 + distances.max()) * self.n_components
        distances[self.named_components] = far
        distances[:, self.named_components] = far
        distances[self.named_components, self.named_components] = 0
        return distances

    def _if_allowed(self, changed: Parameters, parameters: Parameters, kept: frozenset[str]) -> Parameters:
        """A symmetry of the family need not be one of the constraints, nor leave the `kept` specs as they are."""
        theta = flatten(self.specs, changed)
        before = flatten(self.specs, parameters)
        is_allowed = self.constraints.hold_at(theta)
        numbers = self.constraints.numbers
        is_kept = numbers.within(kept)
        is_allowed &= (abs(theta - before) < TOLERANCE * numbers.sizes)[:, is_kept].all(axis=1)
        return unflatten(self.specs, np.where(is_allowed[:, None] & ~is_kept, theta, before))

    def canonical_rotation(self, parameters: Parameters, given: Parameters) -> Parameters:
        return self._if_allowed(
            super().canonical_rotation(parameters, given), parameters, self.constraints.whole.names
        )

    def align(self, parameters: Parameters, reference: Parameters) -> Parameters:
        return self._if_allowed(
            super().align(parameters, reference), parameters, self.constraints.whole.names
        )

    def match(self, parameters: Parameters, reference: Parameters) -> Parameters:
        """A start is matched before the parameters that keep their starting values are laid over it."""
        return self._if_allowed(super().match(parameters, reference), parameters, frozenset())


def _named_components(constraints: ConstraintSet) -> list[int]:
    """A constraint on some components' logits also names the first, which those are against."""
    named: set[int] = set()
    for each in constraints.sets:
        named |= each.constraint.components
        if each.constraint.components and each.cells[0].array.reference_axis:
            named.add(0)
    return sorted(named)


class ConstrainedInitializer(Initializer):
    """The family's own starts, with their components numbered to suit the constraints, and projected onto them."""

    def __init__(self, family: Constrained, inner: Initializer) -> None:
        self._family = family
        self.inner = inner

    def fresh(self, starts: Sequence[Start], given: Parameters) -> Parameters:
        started = self.inner.fresh(starts, self._family.constraints.fixed_parameters() | given)
        return self._within_constraints(started, starts)

    def moves(self, moves: Sequence[Move]) -> Parameters | None:
        unwrapped = [
            replace(move, donor=move.donor.inner) if isinstance(move.donor, ConstrainedInitializer) else move
            for move in moves
        ]
        if (started := self.inner.moves(unwrapped)) is None:
            return None
        return self._within_constraints(started, [start for move in moves for start in move.starts])

    def _within_constraints(self, started: Parameters, starts: Sequence[Start]) -> Parameters:
        """Two starts in three take the order nearest to the constraints. It may be poor, so the third draws one."""
        family = self._family
        if not family.has_classes or family.classes is not None:
            return family.project(started)
        theta = flatten(family.specs, started)
        is_drawn = np.array([start.number % 3 == 2 for start in starts])
        if family.named_components:
            violations = [family.constraints.violations(each) for each in self._renumbered(theta)]
            theta = self._in_orders(theta, np.argmin(np.nan_to_num(violations), axis=0)[:, None])
            drawn = [[start.rng.integers(len(self._orders))] for start in starts]
            theta = choose(is_drawn, self._in_orders(theta, np.array(drawn)), theta)
        if isinstance(family, JointGroups):
            theta = choose(is_drawn, theta, self._each_group_renumbered(theta, len(family.members)))
        return family.project(unflatten(family.specs, theta))

    def _each_group_renumbered(self, theta: Array, n_groups: int) -> Array:
        """Where groups share only their weights, say, their classes must correspond in size and not in place."""
        constraints = self._family.constraints
        places = constraints.subspace.places
        target = theta.copy()
        target[:, places] -= constraints.subspace.residuals(theta)
        scales = constraints.selected / constraints.numbers.sizes
        distances = [
            (((each - target) * scales) ** 2).reshape(len(theta), n_groups, -1).sum(axis=-1)
            for each in self._renumbered(theta)
        ]
        return self._in_orders(theta, np.argmin(np.nan_to_num(distances), axis=0))

    @cached_property
    def _orders(self) -> Array:
        """[orders, P] the places in θ from which each order of the components takes its numbers. The first is none."""
        specs = self._family.specs
        k = self._family.n_components
        if factorial(k) <= MOST_ORDERS:
            orders = list(map(np.array, permutations(range(k))))
        else:
            rng = np.random.default_rng(0)
            orders = [np.roll(np.arange(k), shift) for shift in range(k)]
            orders += [rng.permutation(k) for _ in range(MOST_ORDERS - k)]
        places = {name: own[None] for name, own in self._family.constraints.numbers.places.items()}
        return np.concatenate([flatten(specs, permute(specs, places, order)) for order in orders])

    def _renumbered(self, theta: Array) -> Iterator[Array]:
        return (theta[:, places] for places in self._orders)

    def _in_orders(self, theta: Array, chosen: Array) -> Array:
        """`chosen` [S, groups] picks an order for each run and group. The groups have equal shares of θ."""
        by_number = chosen.repeat(theta.shape[1] // chosen.shape[1], axis=1)
        return np.take_along_axis(theta, np.take_along_axis(self._orders, by_number, axis=0), axis=1)
