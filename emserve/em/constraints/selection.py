"""Constraints as users state them, and the cells of the estimates table that each selects."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from emserve.em.axes import Cell, Label, NamedArray, Path, select
from emserve.errors import InvalidRequest

LISTED = 12
# Keys of `export` that hold the rest of another's numbers, or the same numbers under some structures.
FIXED_WITH = {
    "distributions": ("covariances", "joint_probabilities"),
    "covariances": ("variances",),
    "confusions": ("shared_opinions",),
}


@dataclass(frozen=True)
class Constraint:
    """It has a `value`, or `equal_across`, or `paths`."""

    parameter: str
    labels: Mapping[str, Sequence[Label]] = field(default_factory=dict)  # by axis
    value: float | None = None
    equal_across: Sequence[str] = ()
    source: str = "model.constraints"  # the field of the request, for messages
    paths: Sequence[Path] = ()  # the parts of each group's `export` that keep their starting values

    @classmethod
    def at_start(cls, name: str) -> "Constraint":
        """That for which a name in `options.fixed` is short: a key of `export`, or "distributions.<column>"."""
        is_column = name.startswith("distributions.")
        path = tuple(name.split(".", 1)) if is_column else (name,)
        return cls(name, source="options.fixed", paths=[path, *((key,) for key in FIXED_WITH.get(name, ()))])

    def keeps_start_of(self, array: NamedArray) -> bool:
        return any(path_in_group(array)[: len(path)] == path for path in self.paths)

    @property
    def components(self) -> set[int]:
        """Those that it names."""
        return {int(label) for axis in ("component", "to") for label in self.labels.get(axis, ())}

    def for_groups(self, names: Sequence[str]) -> "Constraint":
        return replace(self, labels={**self.labels, "group": names})


@dataclass(frozen=True)
class CellSet:
    """Cells that are equal: to each other, and to the constraint's value if it has one."""

    cells: list[Cell]
    constraint: Constraint

    @property
    def equates_distributions(self) -> bool:
        """Whether these are probabilities of one level, and their other levels are made equal in the same way."""
        constraint = self.constraint
        if constraint.parameter != "probabilities" or constraint.value is not None:
            return False
        if "level" in (*constraint.labels, *constraint.equal_across):
            return False
        return len({tuple(cell.array.axes.get("level", ())) for cell in self.cells}) == 1


def bad_constraint(source: str, problem: str) -> InvalidRequest:
    return InvalidRequest("invalid_constraint", f"{source} {problem}.", field=source)


def bad_fixed(name: str, problem: str) -> InvalidRequest:
    return InvalidRequest("invalid_fixed", f"options.fixed names {name!r}, {problem}.", field="options.fixed")


def path_in_group(array: NamedArray) -> Path:
    """A joint model exports each group's parameters under a key and the group's name."""
    return array.path[2:] if "group" in array.at else array.path


def cell_sets(arrays: Sequence[NamedArray], constraint: Constraint) -> list[CellSet]:
    cells = _without_structural_zeros(_selected(arrays, constraint), constraint)
    if constraint.value is not None:
        return [CellSet(cells, constraint)]
    for axis in constraint.equal_across:
        _require_axis(constraint, axis, [cell.array for cell in cells])
    by_other_labels = defaultdict(list)
    for cell in cells:
        others = frozenset(pair for pair in cell.labels.items() if pair[0] not in constraint.equal_across)
        by_other_labels[others].append(cell)
    sets = [CellSet(equal, constraint) for equal in by_other_labels.values() if len(equal) > 1]
    # With one component there is nothing to share, but that candidate must stay in a comparison of sizes.
    if not sets and any(len(_labels_of(arrays, axis)) > 1 for axis in constraint.equal_across):
        axes = " and ".join(constraint.equal_across)
        raise bad_constraint(constraint.source, f"selects no two numbers that differ only in {axes}")
    return sets


def _selected(arrays: Sequence[NamedArray], constraint: Constraint) -> list[Cell]:
    """Every label must match, so that a typing error in a list never passes."""
    own = [array for array in arrays if array.parameter == constraint.parameter]
    if not own:
        known = _listed([array.parameter for array in arrays])
        problem = f"selects nothing: the model has no parameter {constraint.parameter!r}. It has {known}"
        raise bad_constraint(constraint.source, problem)
    cells = select(own, constraint.parameter, constraint.labels)
    for axis, labels in constraint.labels.items():
        _require_axis(constraint, axis, own)
        known_labels = _labels_of(own, axis)
        for label in labels:
            if label not in known_labels:
                problem = f"{constraint.parameter!r} has no {axis} {label!r}. It has {_listed(known_labels)}"
                raise bad_constraint(constraint.source, f"selects nothing there: {problem}")
    for axis, labels in constraint.labels.items():
        found = {cell.labels[axis] for cell in cells}
        for label in labels:
            if label not in found:
                problem = f"selects nothing for the {axis} {label!r}, which lacks the other labels given"
                raise bad_constraint(constraint.source, problem)
    return cells


def _without_structural_zeros(cells: list[Cell], constraint: Constraint) -> list[Cell]:
    """A factor's equal loadings are those of its own columns. One structural zero among them would make all 0."""
    if cells[0].array.axes.keys() <= constraint.labels.keys():
        return cells
    return [cell for cell in cells if not cell.is_structural_zero] or cells


def _require_axis(constraint: Constraint, axis: str, arrays: Sequence[NamedArray]) -> None:
    axes = [name for array in arrays for name in (*array.at, *array.axes)]
    if axis not in axes:
        problem = f"names the axis {axis!r}, which {constraint.parameter!r} lacks. It has {_listed(axes)}"
        raise bad_constraint(constraint.source, problem)


def _labels_of(arrays: Sequence[NamedArray], axis: str) -> dict[Label, None]:
    """In order, without repeats."""
    labels: dict[Label, None] = {}
    for array in arrays:
        labels |= dict.fromkeys([array.at[axis]] if axis in array.at else array.axes.get(axis, ()))
    return labels


def _listed(names: Any) -> str:
    distinct = list(dict.fromkeys(names))
    shown = ", ".join(map(repr, distinct[:LISTED])) or "none"
    return f"{shown} and {len(distinct) - LISTED} more" if len(distinct) > LISTED else shown
