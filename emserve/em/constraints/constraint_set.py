"""A model's constraints, solved once, with the M-step and the projection that follow from them.

The M-step starts from the model's own, and replaces only what the constraints disturb:
1. Specs that are fixed as wholes stay as they are.
2. Probabilities get their exact maximum.
3. Other numbers that share a term of Q with a constrained one get one Newton step.
4. Variances that have a closed form are estimated again around the result. So are covariances that are wholly equal.
"""

from collections.abc import Sequence

import numpy as np

from emserve.em.constraints.covariances import PooledCovariances
from emserve.em.constraints.equations import (
    Equation,
    as_matrix,
    constraint_equations,
    has_structure,
    own_ties,
)
from emserve.em.constraints.newton import NewtonStep
from emserve.em.constraints.numbers import MATRICES, Numbers
from emserve.em.constraints.probabilities import ConstrainedProbabilities, must_be_zero
from emserve.em.constraints.selection import Constraint, bad_constraint, cell_sets
from emserve.em.constraints.subspace import Subspace, solve
from emserve.em.constraints.whole_arrays import WholeArrays
from emserve.em.model import Parametric, Part
from emserve.em.parameters import flatten, unflatten
from emserve.errors import InvalidRequest
from emserve.numerics import linalg
from emserve.numerics.arrays import Array, Parameters, Statistics, choose
from emserve.numerics.simplex import PROBABILITY_FLOOR

MOST_NUMBERS = 10_000
TOLERANCE = 1e-9  # of a number's size
MOST_ROUNDS = 100  # of projecting onto the constraints and the model's own ranges in turn
LEAST_EIGENVALUE = 0.05  # of the correlations, in a start that the constraints made indefinite


class ConstraintSet:
    def __init__(self, model: Parametric, constraints: Sequence[Constraint]) -> None:
        """`model` is without them. Raises InvalidRequest."""
        self.numbers = numbers = Numbers(model)
        self._model = model
        self._parts = model.parts()
        self._source = constraints[0].source if len(constraints) == 1 else "model.constraints"
        arrays = model.named_arrays()
        at_start = [each for each in constraints if each.paths]
        stated = [each for each in constraints if not each.paths]
        self.sets = [each for constraint in stated for each in cell_sets(arrays, constraint)]
        self.whole = whole = WholeArrays(model, numbers, at_start, self.sets)
        newly_fixed = whole.names - model.fixed
        model.fixed |= whole.names
        self._is_fixed = numbers.within(whole.names)
        self._enforce_limit(sum(len(each.cells) for each in whole.other_sets))
        self._stated = list(constraint_equations(model, numbers, whole.other_sets))
        self.selected = np.zeros(len(numbers), bool)  # [P] the numbers that an equation involves
        self.selected[[place for equation in self._stated for place in equation.coefficients]] = True

        self.is_involved = self.selected | self._is_fixed  # [P]
        for part in self._parts_with(self.is_involved):
            masks = {name: self.is_involved[numbers.places[part.prefix + name]] for name in part.model.specs}
            fixed = frozenset(name for name in masks if part.prefix + name in whole.names)
            part.model.use_constraints({name: mask for name, mask in masks.items() if mask.any()}, fixed)

        self.is_restricted, ties = self._with_ties(self.selected)  # [P] those, and the numbers tied to them
        self.equations = [*ties, *self._stated]
        self.subspace = solve(self.equations, self.is_restricted, numbers.sizes)
        if zeros := self._implied_zeros():
            self.equations += zeros
            self.subspace = solve(self.equations, self.is_restricted, numbers.sizes)

        self._bounds = numbers.bounds()
        self._is_counted = self.is_restricted & self._in_specs("counted_specs")
        self._others = solve(self.equations, self.is_restricted & ~self._is_counted, numbers.sizes)
        self._other_bounds = self._others.free_bounds(*self._bounds)
        self._matrices = [
            name
            for name in self.names_in(self.is_restricted)
            if numbers.specs[name].constraint == "covariance"
        ]
        self._plan_probabilities()
        self._plan_newton_step(model)
        self.example = self._checked_example(model)  # [1, P] within the constraints, and of no special form
        n_unconstrained = len(solve(ties, self.is_restricted, numbers.sizes).free)
        n_removed = n_unconstrained - len(self.subspace.free)
        n_removed += sum(numbers.specs[name].n_free for name in newly_fixed)
        self.n_restrictions = n_removed - self._n_broken_symmetries(newly_fixed)

    # Which numbers are involved

    def names_in(self, chosen: Array) -> list[str]:
        """The specs that have some of the `chosen` [P] numbers."""
        return [name for name, places in self.numbers.places.items() if chosen[places].any()]

    def _in_specs(self, attribute: str) -> Array:
        """[P] whether a number's spec is among those that its part lists under this attribute."""
        names = [part.prefix + name for part in self._parts for name in getattr(part.model, attribute)]
        return self.numbers.within(set(names))

    def _parts_with(self, chosen: Array) -> list[Part]:
        names = set(self.names_in(chosen))
        return [part for part in self._parts if any(part.prefix + name in names for name in part.model.specs)]

    def _enforce_limit(self, count: int) -> None:
        if count > MOST_NUMBERS:
            problem = (
                f"involves {count:,} numbers, and at most {MOST_NUMBERS:,} can be fitted under constraints"
            )
            raise bad_constraint(self._source, f"{problem}, unless whole parameters are fixed")

    def _with_ties(self, chosen: Array) -> tuple[Array, list[Equation]]:
        """[P] the chosen numbers and all that the model ties to them, and those ties."""
        chosen = chosen.copy()
        ties = []
        for name in self.names_in(chosen):
            spec, places = self.numbers.specs[name], self.numbers.places[name]
            if has_structure(spec):
                chosen[places] = True
            elif spec.constraint == "simplex":
                chosen[places] = chosen[places].any(axis=-1, keepdims=True)
            elif spec.constraint in MATRICES:
                chosen[places] = chosen[places].any(axis=(-2, -1), keepdims=True)
            self._enforce_limit(int(chosen.sum()))
            if (own := own_ties(self.numbers, name, chosen)) is None:
                problem = (
                    f"cannot restrict {name!r} under this structure, which ties the components' volumes, shapes or "
                    "orientations, except to fix all of it at values of that structure. Use the covariance 'full', "
                    "'tied', 'diag' or 'spherical'"
                )
                raise bad_constraint(self._source, problem)
            ties += own
        return chosen, ties

    def _distributions(self, chosen: Array) -> list[Array]:
        """The places of each distribution among the chosen numbers."""
        tables = [
            self.numbers.places[name].reshape(-1, self.numbers.specs[name].shape[-1])
            for name in self.names_in(chosen & (self.numbers.ranges == "simplex"))
        ]
        return [row for table in tables for row in table[chosen[table[:, 0]]]]

    def constants(self) -> Array:
        """[P] the value of each number that cannot move, and NaN for the others."""
        constants = np.full(len(self.numbers), np.nan)
        subspace = self.subspace
        constants[subspace.places] = np.where(np.diff(subspace.basis.indptr) == 0, subspace.offset, np.nan)
        return constants

    def _implied_zeros(self) -> list[Equation]:
        """Where fixed probabilities, or fixed sums of them, leave others no room."""
        is_share = self.numbers.ranges == "simplex"
        stated = [each for each in self._stated if is_share[next(iter(each.coefficients))]]
        if not any(len(set(np.sign(list(each.coefficients.values())))) == 1 for each in stated):
            return []
        chosen = self.is_restricted & is_share
        is_zero = must_be_zero(*as_matrix(self.equations, chosen)) & np.isnan(self.constants()[chosen])
        return [
            Equation({place: 1.0}, 0.0, self._source) for place in np.flatnonzero(chosen)[is_zero].tolist()
        ]

    def _plan_probabilities(self) -> None:
        self._probabilities = None
        self._counting_parts = self._parts_with(self._is_counted)
        if rows := self._distributions(self._is_counted):
            subspace = solve(self.equations, self._is_counted, self.numbers.sizes)
            distributions = np.repeat(np.arange(len(rows)), [len(row) for row in rows])
            matrix, values = as_matrix(self.equations, self._is_counted)
            self._probabilities = ConstrainedProbabilities(subspace, distributions, matrix, values)
            self._is_moving = np.isnan(self.constants()[subspace.places])

    def _plan_newton_step(self, model: Parametric) -> None:
        numbers = self.numbers
        own_terms = np.zeros(len(numbers), int)  # [P] within each part
        terms = np.zeros(len(numbers), int)  # [P] numbered through all the parts
        for part in self._parts:
            own = part.model.q_terms()
            first = terms.max() + 1
            for name in part.model.specs:
                places = numbers.places[part.prefix + name]
                own_terms[places] = own.get(name, 0)
                terms[places] = first + own_terms[places]
        is_variance = self._in_specs("variance_specs")
        is_free = numbers.within({name for name, spec in model.specs.items() if spec.n_free} - model.fixed)
        may_join = is_free & ~is_variance & ~self._in_specs("counted_specs")
        self._covariances = PooledCovariances(numbers, self._others, self._parts_with(self.is_restricted))
        is_pooled = self._covariances.is_pooled
        stepped, ties = self._with_ties(self.is_restricted & ~self._is_counted & ~is_pooled)
        while (joining := may_join & ~stepped & np.isin(terms, terms[stepped])).any():
            stepped, ties = self._with_ties(stepped | joining)
        self.is_stepped = stepped  # [P]
        self._stepped = solve([*ties, *self._stated], stepped, numbers.sizes)
        self._newton = None
        self.takes_newton_step = len(self._stepped.free) > 0
        if self.takes_newton_step:
            self._newton = NewtonStep(
                numbers, self._stepped, self._parts_with(stepped), own_terms, self._bounds
            )
        self._refitted_parts = [
            part for part in self._parts_with(stepped & ~is_variance) if part.model.variance_specs
        ]
        refitted = [part.prefix + name for part in self._refitted_parts for name in part.model.variance_specs]
        self._is_refitted = numbers.within(set(refitted)) & is_free & ~stepped & ~is_pooled
        # [P] what the model's own M-step does not settle.
        self._waits = stepped | self._is_refitted | is_pooled

    def _checked_example(self, model: Parametric) -> Array:
        """Each constraint may be sound, and still no model satisfy them all."""
        constants = self.constants()
        (lower, upper) = self._bounds
        is_share = self.numbers.ranges == "simplex"
        lower, upper = np.where(is_share, 0, lower), np.where(is_share, 1 + TOLERANCE, upper)
        for place in np.flatnonzero((constants < lower) | (constants > upper)):
            source = next((each.source for each in self._stated if place in each.coefficients), None)
            problem = (
                f"makes a number {constants[place]:g}, outside the range from {lower[place]:.3g} to "
                f"{upper[place]:.3g} that the model and the data's precision allow"
            )
            raise bad_constraint(source or self._source, problem)
        example = self.project(self.numbers.projected(self.numbers.draw(0)))
        if not np.isfinite(example).all() or (example[0, is_share] < 0).any():
            problem = (
                "leaves no valid model: probabilities must sum to 1, covariances be positive definite, and an "
                "item's intercepts descend"
            )
            raise bad_constraint(self._source, problem)
        try:
            model.parse(model.export(unflatten(model.specs, example)))
        except InvalidRequest as error:
            problem = error.detail.removeprefix("options.init.parameters.").rstrip(".")
            raise bad_constraint(self._source, f"leaves no valid model, as {problem}") from None
        return example

    def _n_broken_symmetries(self, fixed: frozenset[str]) -> int:
        """Constraints that only choose among equivalent parameters, such as rotations, restrict nothing."""
        numbers = self.numbers
        moves = []
        example = unflatten(numbers.specs, self.example)
        for part in self._parts_with(self.is_involved):
            for symmetry in part.model.symmetries(part.own(example)):
                move = np.zeros(len(numbers))
                for name, change in symmetry.items():
                    move[numbers.places[part.prefix + name]] = change[0]
                # A spec's own count already leaves out a symmetry that moves no other spec.
                if len(symmetry) > 1 or fixed.isdisjoint(part.prefix + name for name in symmetry):
                    moves.append(move)
        if not moves:
            return 0
        of_equations = self.subspace.residuals(self.example + moves) / numbers.sizes[self.subspace.places]
        broken = np.hstack([of_equations, (moves / numbers.sizes)[:, numbers.within(fixed)]])
        return int(np.linalg.matrix_rank(broken, tol=1e-7))

    def free_subspace(self) -> Subspace:
        """Over all the numbers that are estimated."""
        estimated = {name for name, spec in self.numbers.specs.items() if spec.n_free} - self._model.fixed
        chosen, ties = self._with_ties(self.numbers.within(estimated) | self.is_restricted)
        return solve([*ties, *self.equations], chosen, self.numbers.sizes)

    def fixed_parameters(self) -> Parameters:
        """One run of the specs whose values the constraints state in full."""
        constants = unflatten(self.numbers.specs, self.constants()[None])
        return {
            name: each for name, each in constants.items() if not np.isnan(each).any()
        } | self.whole.values

    # Fitting

    def violations(self, theta: Array) -> Array:
        """[S] the distance from the constraints, in units of the numbers' sizes."""
        sizes = self.numbers.sizes
        of_equations = self.subspace.residuals(theta) / sizes[self.subspace.places]
        of_values = ((theta - self._with_stated_values(theta)) / sizes)[:, self._is_fixed]
        return np.linalg.norm(np.hstack([of_equations, of_values]), axis=1)

    def _with_stated_values(self, theta: Array) -> Array:
        theta = theta.copy()
        for name, value in self.whole.values.items():
            theta[:, self.numbers.places[name]] = value
        return theta

    def hold_at(self, theta: Array) -> Array:
        return self.violations(theta) < TOLERANCE

    def project(self, theta: Array) -> Array:
        """θ [S, P] nearby, within the constraints and the model's own ranges. NaN if there is none."""
        given = self._with_stated_values(theta)
        theta = np.where(self._is_fixed, given, self.numbers.projected(given))
        if probabilities := self._probabilities:
            ours, floored = given[:, probabilities.places], theta[:, probabilities.places]
            too_small = (ours < PROBABILITY_FLOOR / 10) & (floored > 0) & self._is_moving
            is_valid = (self.violations(given) < TOLERANCE / 1000) & ~too_small.any(axis=1)
            floored = np.maximum(floored, 0)
            theta[:, probabilities.places] = choose(is_valid, ours, probabilities.maximize(floored, floored))
        others = self._others
        if not len(others.places):
            return theta
        # The model's own range may order a spec's numbers, as an item's intercepts, so free ones give way too.
        is_beside = np.isin(self.numbers.names, self.numbers.names[others.places])
        moving = np.union1d(others.places, np.flatnonzero(is_beside & (self.numbers.ranges == "real")))
        is_done = np.zeros(len(theta), bool)
        for _ in range(MOST_ROUNDS):
            imposed = others.with_free(theta, np.clip(others.nearest_free(theta), *self._other_bounds))
            valid = self.numbers.projected(self._definite(imposed))
            changes = (valid - imposed)[:, moving] / self.numbers.sizes[moving]
            arrives = ~(abs(changes) > TOLERANCE / 100).any(axis=1)
            imposed[np.ix_(~arrives, moving)] = valid[np.ix_(~arrives, moving)]
            theta = choose(is_done, theta, imposed)
            is_done |= arrives
            if is_done.all():
                break
        return np.where(is_done[:, None], theta, np.nan)

    def _definite(self, theta: Array) -> Array:
        """Fixing single cells can leave a covariance indefinite."""
        parameters = unflatten(self.numbers.specs, theta)
        for name in self._matrices:
            is_definite = np.asarray(np.isfinite(linalg.cholesky(parameters[name])).all(axis=(-2, -1)))
            least = LEAST_EIGENVALUE * linalg.diagonal(self.numbers.sizes[self.numbers.places[name]])
            deviations = np.sqrt(np.maximum(linalg.diagonal(parameters[name]), least))
            scales = linalg.outer(deviations, deviations)
            values, axes = linalg.eigh(parameters[name] / scales)
            raised = (axes * np.maximum(values, LEAST_EIGENVALUE)[..., None, :]) @ axes.mT * scales
            parameters[name] = choose(is_definite, parameters[name], raised)
        return flatten(self.numbers.specs, parameters)

    def m_step(self, statistics: Statistics, previous: Parameters) -> Parameters:
        specs = self.numbers.specs
        estimates = self._model.m_step(statistics, previous) | {
            name: previous[name] for name in self._model.fixed
        }
        if not self._stated:
            return estimates
        unconstrained = flatten(specs, estimates)
        before = flatten(specs, previous)
        theta = np.where(self._waits, before, unconstrained)
        if probabilities := self._probabilities:
            counts = np.zeros(theta.shape)
            for part in self._counting_parts:
                for name, own in part.model.expected_counts(part.own(statistics), part.own(previous)).items():
                    counts[:, self.numbers.places[part.prefix + name]] = own
            places = probabilities.places
            theta[:, places] = probabilities.maximize(counts[:, places], before[:, places])
        if self._newton:
            theta = self._newton(statistics, theta, unconstrained)
        if self._is_refitted.any():
            parameters = unflatten(specs, theta)
            for part in self._refitted_parts:
                variances = part.model.fit_variances(part.own(statistics), part.own(parameters))
                parameters |= {part.prefix + name: value for name, value in variances.items()}
            theta = np.where(self._is_refitted, flatten(specs, parameters), theta)
        if self._covariances.is_pooled.any():
            theta = self._covariances(statistics, theta)
        return unflatten(specs, theta)
