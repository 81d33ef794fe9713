"""Specs that are fixed as wholes. They need no equations and no Newton step, so any size or structure will do.

They are found by a round trip, so a model needs no code for them: a part of `export` holds the specs that `parse`
recovers from that part alone.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cached_property
from math import prod
from typing import Any

import numpy as np

from emserve.em.axes import NamedArray, Path
from emserve.em.constraints.numbers import Numbers
from emserve.em.constraints.selection import CellSet, Constraint, bad_fixed, path_in_group
from emserve.em.model import Parametric
from emserve.em.parameters import flatten, unflatten
from emserve.errors import InvalidRequest
from emserve.numerics.arrays import Parameters

ROUNDING = 1e-7  # of a number's size
# Undoing the centring of timestamps can cost real numbers many digits. Those that `parse` makes up are further off.
LOST_PRECISION = 0.1


class WholeArrays:
    def __init__(
        self, model: Parametric, numbers: Numbers, at_start: Sequence[Constraint], sets: Sequence[CellSet]
    ) -> None:
        """Those that keep their starting values, and those to which the `sets` give values. Raises InvalidRequest."""
        self._model = model
        self._numbers = numbers
        self.at_start = self._kept_at_start(at_start)  # the specs behind each name in options.fixed
        self.names: frozenset[str] = frozenset().union(*self.at_start.values())
        self.values: Parameters = {}  # one run of those whose values are stated
        self.other_sets = list(sets)  # what is left for equations
        for arrays in self._stated_arrays(sets):
            if (values := self._stated_values(arrays, sets)) and self.names.isdisjoint(values):
                self.values |= values
                self.names |= values.keys()
                paths = {array.path for array in arrays}
                self.other_sets = [
                    replace(each, cells=cells)
                    for each in self.other_sets
                    if (cells := [cell for cell in each.cells if cell.array.path not in paths])
                ]

    @cached_property
    def _arrays(self) -> list[NamedArray]:
        return self._model.named_arrays()

    @cached_property
    def _example(self) -> Parameters:
        """A valid model of no special form."""
        return unflatten(self._numbers.specs, self._numbers.projected(self._numbers.draw(0)))

    @cached_property
    def _exported(self) -> dict[str, Any]:
        return self._model.export(self._example)

    def _parsed(self, exported: dict[str, Any], paths: Collection[Path]) -> Parameters:
        """From those parts alone. Empty if they mean nothing by themselves."""
        try:
            return self._model.parse(_pruned(exported, paths))
        except InvalidRequest:
            return {}

    def _recovered(self, paths: Collection[Path]) -> tuple[set[str], set[str]]:
        """The specs that those parts of `export` hold in full, and those that they hold in full or in part."""
        whole, touched = set(), set()
        for name, found in self._parsed(self._exported, paths).items():
            spec = self._numbers.specs[name]
            tolerance = ROUNDING if spec.constraint in ("covariance", "simplex") else LOST_PRECISION
            is_near = abs(found - self._example[name]) <= tolerance * self._numbers.sizes_of(name)
            if not (is_near | np.isnan(found)).all():
                continue
            if spec.constraint == "simplex" and not spec.n_free and prod(spec.shape) > 1:
                return set(), set()  # probabilities that follow from covariates
            touched.add(name)
            if is_near.all():
                whole.add(name)
        return whole, touched

    def _paths_of(self, *constraints: Constraint) -> set[Path]:
        """In every group."""
        roots = {array.path[: -len(path_in_group(array))] for array in self._arrays}
        return {root + path for root in roots for each in constraints for path in each.paths}

    def _kept_at_start(self, constraints: Sequence[Constraint]) -> dict[str, set[str]]:
        found = {each.parameter: self._recovered(self._paths_of(each))[1] for each in constraints}
        # Several columns may make up a spec between them.
        whole = self._recovered(self._paths_of(*constraints))[0] if constraints else set()
        for name, specs in sorted(found.items(), key=lambda entry: bool(entry[1])):
            if not (specs and specs <= whole):
                keys = dict.fromkeys(str(path_in_group(array)[0]) for array in self._arrays)
                holdable = [
                    key for key in keys if self._recovered(self._paths_of(Constraint.at_start(key)))[0]
                ]
                problem = "which is not a parameter that this model can hold as a whole"
                raise bad_fixed(name, f"{problem}. It can hold {', '.join(map(repr, holdable))}")
        return found

    def _stated_arrays(self, sets: Sequence[CellSet]) -> list[list[NamedArray]]:
        """By their key in `export`: the arrays that constraints give values, and do not tie to others."""
        valued = {
            cell.array.path for each in sets if each.constraint.value is not None for cell in each.cells
        }
        tied = {cell.array.path for each in sets if each.constraint.value is None for cell in each.cells}
        by_key = defaultdict(list)
        for array in self._arrays if valued else ():
            by_key[array.at.get("group"), path_in_group(array)[0]].append(array)
        alike: dict[str | int, list[NamedArray]] = defaultdict(list)  # all groups' at once
        for (_, key), arrays in by_key.items():
            if all(array.path in valued and array.path not in tied for array in arrays):
                alike[key] += arrays
        return list(alike.values())

    def _stated_values(self, arrays: Sequence[NamedArray], sets: Sequence[CellSet]) -> Parameters:
        """Of the specs behind these arrays. Empty unless the values are complete and make a valid model."""
        paths = {array.path for array in arrays}
        stated = [
            (cell, each.constraint.value) for each in sets for cell in each.cells if cell.array.path in paths
        ]
        by_path = {cell.path: value for cell, value in stated}
        # Cells that are equal in the example are equal in any model, as are a covariance's two triangles.
        by_example = {_rounded(cell.value_in(self._exported)): value for cell, value in stated} | {0.0: 0.0}
        exported = self._model.export(self._example)
        for cell in (cell for array in arrays for cell in array.cells()):
            value = by_path.get(cell.path, by_example.get(_rounded(cell.value_in(exported))))
            if value is None:
                return {}
            cell.set_in(exported, value)
        names = self._recovered(paths)[0]
        values = {name: value for name, value in self._parsed(exported, paths).items() if name in names}

        # Within any other model, they must give those cells their values.
        specs = self._numbers.specs
        other = self._numbers.projected(flatten(specs, unflatten(specs, self._numbers.draw(1)) | values))
        reached = self._model.export(unflatten(specs, other))
        found, wanted = np.array([(cell.value_in(reached), value) for cell, value in stated], float).T
        return values if np.allclose(found, wanted, ROUNDING, ROUNDING * abs(wanted).max()) else {}


def _rounded(value: float | None) -> float | None:
    return value and float(f"{value:.13g}")


def _pruned(exported: Any, paths: Collection[Path]) -> Any:
    """Only the entries on these paths. A list is kept whole."""
    if not isinstance(exported, dict) or () in paths:
        return exported
    rests = defaultdict(set)
    for first, *rest in paths:
        rests[first].add(tuple(rest))
    return {key: _pruned(exported[key], own) for key, own in rests.items() if key in exported}
