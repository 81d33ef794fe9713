"""Rows of A θ = b. They are found by differencing, so a model needs no code for them.

Users constrain what `export` shows, where coefficients are no longer centred and scaled. A model's own ties, such
as a shared variance or the centring of logits, show in `project`.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from emserve.em.axes import Cell, Path
from emserve.em.constraints.numbers import MATRICES, Numbers
from emserve.em.constraints.selection import CellSet, bad_constraint
from emserve.em.model import Parametric
from emserve.em.parameters import ParameterSpec, flatten, unflatten
from emserve.numerics import cancellation, linalg
from emserve.numerics.arrays import Array

NEGLIGIBLE = 1e-9  # of a number's size
LONG_STEP = 2.0**20  # of a real number's size, so that a column's large centre costs no precision
SHORT_STEP = 2.0**-5
LOG_ODDS_ROUNDING = 1e-11


@dataclass(frozen=True)
class Equation:
    """Σ coefficient × θ[place] = value."""

    coefficients: dict[int, float]  # by place
    value: float
    source: str | None = None  # the constraint that asks for it. None for a tie of the model's own


def as_matrix(equations: Sequence[Equation], chosen: Array) -> tuple[csr_array, Array]:
    """A and b of the equations among the `chosen` [P] numbers, with a column for each of those."""
    own = [each for each in equations if chosen[next(iter(each.coefficients))]]
    entries = [(row, *entry) for row, each in enumerate(own) for entry in each.coefficients.items()]
    rows, places, coefficients = zip(*entries, strict=True)
    matrix = csr_array((coefficients, (rows, places)), (len(own), len(chosen)))
    return matrix[:, chosen], np.array([each.value for each in own])


def constraint_equations(model: Parametric, numbers: Numbers, sets: Sequence[CellSet]) -> Iterator[Equation]:
    cells = list({cell.path: cell for each in sets for cell in each.cells}.values())
    forms = dict(zip((cell.path for cell in cells), _linear_forms(model, numbers, cells), strict=True))
    log_odds = _log_odds_forms(model, numbers, sets, forms)
    for each in sets:
        source, value = each.constraint.source, each.constraint.value
        if each.equates_distributions and all(cell.path in log_odds for cell in each.cells):
            own = [_not_held(model, numbers, cell, log_odds[cell.path], source) for cell in each.cells]
        else:
            own = [_checked(model, numbers, cell, forms[cell.path], source) for cell in each.cells]
        if (
            len({numbers.ranges[place] for coefficients, _ in own for place in coefficients}) > 1
            and value is None
        ):
            problem = "makes numbers equal whose ranges differ, as they belong to different distributions"
            raise bad_constraint(source, problem)
        target, target_constant = own[0] if value is None else ({}, value)
        for cell, (coefficients, constant) in zip(each.cells, own, strict=True):
            places = sorted(coefficients.keys() | target.keys())
            difference = {place: coefficients.get(place, 0.0) - target.get(place, 0.0) for place in places}
            difference = {place: each for place, each in difference.items() if each}
            if difference:
                yield Equation(difference, target_constant - constant, source)
            elif not np.isclose(constant, target_constant, rtol=NEGLIGIBLE, atol=0):
                raise bad_constraint(source, f"contradicts the model, in which {cell.name} is {constant:g}")


LinearForm = tuple[dict[int, float], float]  # a cell is Σ coefficient × θ[place] + a constant


def _checked(
    model: Parametric, numbers: Numbers, cell: Cell, form: LinearForm | None, source: str
) -> LinearForm:
    names = {str(numbers.names[place]) for place in form[0]} if form else set()
    follows = any(not numbers.specs[name].n_free and prod(numbers.specs[name].shape) > 1 for name in names)
    if form is None or follows:
        problem = (
            f"selects {cell.name}, which the model derives from other numbers, so it cannot be constrained"
        )
        if form is None and cell.array.parameter == "probabilities":
            problem += ". Make whole distributions equal, or make the column 'categorical'"
        raise bad_constraint(source, problem)
    return _not_held(model, numbers, cell, form, source)


def _not_held(model: Parametric, numbers: Numbers, cell: Cell, form: LinearForm, source: str) -> LinearForm:
    if any(numbers.names[place] in model.fixed for place in form[0]):
        raise bad_constraint(source, f"selects {cell.name}, whose whole parameter is already fixed")
    return form


def _log_odds_forms(
    model: Parametric, numbers: Numbers, sets: Sequence[CellSet], forms: dict[Path, LinearForm | None]
) -> dict[Path, LinearForm]:
    """Distributions are equal if their log-odds are. Those may be linear in θ where the probabilities are not."""
    whole = (cell for each in sets if each.equates_distributions for cell in each.cells)
    cells = list({cell.path: cell for cell in whole if forms[cell.path] is None}.values())
    found = _linear_forms(model, numbers, cells, as_log_odds=True) if cells else []
    return {cell.path: form for cell, form in zip(cells, found, strict=True) if form is not None}


def _log_odds(cell: Cell, exported: Any) -> float:
    """Against the first level."""
    first = replace(cell, path=(*cell.path[:-1], 0))
    return float(np.log(np.divide(cell.value_in(exported), first.value_in(exported))))


def _linear_forms(
    model: Parametric, numbers: Numbers, cells: list[Cell], as_log_odds: bool = False
) -> list[LinearForm | None]:
    """None for a cell that is not linear in θ."""
    value_of = _log_odds if as_log_odds else Cell.value_in
    # A long step would make a probability underflow.
    real_step = SHORT_STEP if as_log_odds else LONG_STEP
    rounding = LOG_ODDS_ROUNDING if as_log_odds else 0.0

    def values_at(theta: Array, chosen: Array) -> Array:
        exported = model.export(unflatten(model.specs, theta))
        return np.array([value_of(cells[index], exported) for index in chosen], dtype=float)

    origin = numbers.draw(0)
    everything = np.arange(len(cells))
    at_origin = values_at(origin, everything)
    steps = numbers.sizes * np.where(numbers.ranges == "real", real_step, SHORT_STEP)
    steps *= np.random.default_rng(0).uniform(1, 2, len(numbers))  # so that no two moves cancel
    coefficients: list[dict[int, float]] = [{} for _ in cells]

    def changes_from(places: Array, chosen: Array) -> Array:
        cancellation.check()
        theta = origin.copy()
        theta[0, places] += steps[places]
        changes = values_at(theta, chosen) - at_origin[chosen]
        return np.where(abs(changes) < rounding, 0.0, changes)

    # Most cells depend on one number. Two exports for each binary digit of its place tell which.
    places = np.arange(len(numbers))
    digits = 1 << np.arange(len(numbers).bit_length())
    with_one, with_zero = (
        np.array([changes_from(places[(places & digit > 0) == is_set], everything) != 0 for digit in digits])
        for is_set in (True, False)
    )
    has_one = (with_one != with_zero).all(axis=0)
    single = np.flatnonzero(has_one)
    for index, place, change in zip(
        single, digits @ with_one[:, single], changes_from(places, single), strict=True
    ):
        coefficients[index][int(place)] = _snapped(change / steps[place])

    # Halving finds the few numbers on which the others depend, without an export for each number.
    several = np.flatnonzero(~has_one & (with_one | with_zero).any(axis=0))
    pending = [(places, several)] if len(several) else []
    while pending:
        places, chosen = pending.pop()
        changes = changes_from(places, chosen)
        moved = chosen[changes != 0]
        if len(places) == 1:
            for index, change in zip(moved, changes[changes != 0], strict=True):
                coefficients[index][int(places[0])] = _snapped(change / steps[places[0]])
        elif len(moved):
            pending += [(half, moved) for half in np.array_split(places, 2)]

    other = numbers.draw(1)
    forms: list[LinearForm | None] = []
    for own, value, other_value in zip(coefficients, at_origin, values_at(other, everything), strict=True):
        terms = np.array(
            [[each * theta[0, place] for place, each in own.items()] for theta in (origin, other)]
        )
        constants = np.array([value, other_value]) - terms.sum(axis=1)
        size = abs(terms).sum()
        is_linear = abs(constants[0] - constants[1]) <= NEGLIGIBLE * (size + abs(value))
        constant = 0.0 if abs(constants[0]) <= 1e-13 * size + rounding else float(constants[0])
        forms.append((own, constant) if is_linear else None)
    return forms


def _snapped(coefficient: float) -> float:
    """Most cells are a number of θ itself, and rounding must not hide that."""
    return float(np.sign(coefficient)) if abs(abs(coefficient) - 1) < NEGLIGIBLE else float(coefficient)


def has_structure(spec: ParameterSpec) -> bool:
    """Whether it has fewer free numbers than its range alone would leave."""
    size = prod(spec.shape)
    if spec.constraint == "simplex":
        size -= size // spec.shape[-1]
    elif spec.constraint in MATRICES:
        size = size // spec.shape[-1] * (spec.shape[-1] + 1) // 2
    return spec.n_free < size


def own_ties(numbers: Numbers, name: str, chosen: Array) -> list[Equation] | None:
    """Those of one spec that bear on the `chosen` [P] numbers. None if they are not linear."""
    spec, places = numbers.specs[name], numbers.places[name]
    if has_structure(spec):
        return _structure_ties(numbers, name)
    if spec.constraint == "simplex":
        rows = places.reshape(-1, spec.shape[-1])
        return [Equation(dict.fromkeys(row.tolist(), 1.0), 1.0) for row in rows[chosen[rows].any(axis=1)]]
    if spec.constraint in MATRICES:
        matrices = places.reshape(-1, *spec.shape[-2:])
        matrices = matrices[chosen[matrices].any(axis=(1, 2))]
        above = matrices < matrices.mT
        pairs = zip(matrices[above].tolist(), matrices.mT[above].tolist(), strict=True)
        return [Equation({upper: 1.0, lower: -1.0}, 0.0) for upper, lower in pairs]
    return []


def _structure_ties(numbers: Numbers, name: str) -> list[Equation] | None:
    """With J the derivative of `project`, they are (I − J)(θ − origin) = 0."""
    spec = numbers.specs[name]
    places = numbers.places[name].ravel()
    origin = numbers.projected(numbers.draw(0))
    sizes = numbers.sizes[places]
    moves = np.zeros((len(places), len(numbers)))
    moves[np.arange(len(places)), places] = SHORT_STEP * sizes
    if spec.constraint in MATRICES:
        by_spec = unflatten(numbers.specs, moves)
        moves = flatten(numbers.specs, by_spec | {name: linalg.symmetric(by_spec[name])})
    jacobian = ((numbers.projected(origin + moves) - origin)[:, places] / (SHORT_STEP * sizes[:, None])).T
    other = origin.copy()  # in this spec alone, since centring one may shift another
    other[0, places] = numbers.draw(1)[0, places]
    error = jacobian @ (other - origin)[0, places] - (numbers.projected(other) - origin)[0, places]
    if not (abs(error) < 1e-7 * sizes).all():
        return None
    equations = []
    for size, row in zip(sizes, np.eye(len(places)) - jacobian, strict=True):
        if len(used := np.flatnonzero(abs(row) * sizes > NEGLIGIBLE * size)):
            value = float(row[used] @ origin[0, places[used]])
            coefficients = dict(zip(places[used].tolist(), row[used].tolist(), strict=True))
            equations.append(Equation(coefficients, value if abs(value) > NEGLIGIBLE * size else 0.0))
    return equations
