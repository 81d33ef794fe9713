"""A model's parameters as small labelled tables."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice, product
from math import prod
from typing import Any

from emserve.em.axes import Cell, Label, NamedArray
from emserve.errors import TooLarge
from emserve.prediction.model import FittedModel
from emserve_service.dashboard.formatting import (
    amounts,
    component_names,
    humanize,
    number,
    numbers,
    probabilities,
)
from emserve_service.dashboard.levels import natural_order

MOST_TABLES, MOST_ROWS, MOST_COLUMNS = 18, 60, 12
MOST_NUMBERS = 200_000  # in a page that shows every table whole

_PROBABILITIES = {
    "weights",
    "mixture_weights",
    "zero_probability",
    "initial",
    "transitions",
    "probabilities",
    "confusions",
    "opinion_probabilities",
    "vote_probabilities",
}


def writer_of(parameter: str) -> Callable[[Sequence[float]], list[str]]:
    return probabilities if parameter in _PROBABILITIES else amounts if parameter == "rate" else numbers


@dataclass(frozen=True)
class ParameterTable:
    """A matrix, a vector as one row without a name, or a number as one cell without axes."""

    parameter: str
    title: str
    axes: Sequence[str]
    row_names: Sequence[str] | None
    column_names: Sequence[str]
    cells: list[list[Any]]
    whole: bool = False  # shows all its rows and columns, however many

    @property
    def is_cut(self) -> bool:
        return not self.whole and (len(self.cells) > MOST_ROWS or len(self.column_names) > MOST_COLUMNS)

    @cached_property
    def column_order(self) -> Sequence[int]:
        return natural_order(self.column_names) if "level" in self.axes else range(len(self.column_names))

    @property
    def shown_columns(self) -> Sequence[int]:
        return self.column_order if self.whole else self.column_order[:MOST_COLUMNS]

    @property
    def shown_rows(self) -> list[Sequence[str]]:
        """Numbers are written to differ between components. Other cells may have unlike units."""
        cells = self.cells if self.whole else self.cells[:MOST_ROWS]
        rows = [[row[j] for j in self.shown_columns] for row in cells]
        if "component" not in self.axes[:1]:
            return [[number(cell) for cell in row] for row in rows]
        write = writer_of(self.parameter)
        if self.row_names is None:
            return [write(rows[0])]
        return list(zip(*map(write, zip(*rows, strict=True)), strict=True))


class Wording:
    """The labels that a family declares, in the page's words."""

    def __init__(self, model: FittedModel) -> None:
        self._components = component_names(model.document.model, model.document.classes)
        self._factors = {f"factor {k}": name for k, name in enumerate(self._components)}

    def label(self, axis: str, label: Label) -> str:
        if isinstance(label, str):
            return self._factors.get(label, label) if axis.endswith("factor") else label
        return f"Component {label}" if axis == "subcomponent" else self._components[label]

    def title(self, array: NamedArray) -> str:
        if array.path[0] == "distributions":  # those go by their columns' names
            return f"{array.at['column']} · {array.parameter}"
        return " · ".join([humanize(array.parameter), *map(str, array.at.values())])


def parameter_tables(model: FittedModel) -> Iterator[ParameterTable]:
    """An array of more than two axes gives a table for each label of the earlier ones."""
    wording = Wording(model)
    for array in model.predictor.family.named_arrays():
        names = [[wording.label(axis, label) for label in labels] for axis, labels in array.axes.items()]
        axes = list(array.axes)[-2:]
        for chosen in product(*map(enumerate, names[:-2])):
            title = " · ".join([wording.title(array), *(name for _, name in chosen)])
            values = Cell(array, {}, (*array.path, *(place for place, _ in chosen))).value_in(
                model.parameters
            )
            if len(axes) == 2:
                yield ParameterTable(array.parameter, title, axes, names[-2], names[-1], values)
            elif axes:
                yield ParameterTable(array.parameter, title, axes, None, names[-1], [values])
            else:
                yield ParameterTable(array.parameter, title, axes, None, [""], [[values]])


def shown_tables(model: FittedModel, whole: bool) -> tuple[list[ParameterTable], bool]:
    """The first few tables, or all of them whole, and whether that is every table."""
    if not whole:
        tables = list(islice(parameter_tables(model), MOST_TABLES + 1))
        return tables[:MOST_TABLES], len(tables) <= MOST_TABLES
    n_numbers = sum(prod(map(len, array.axes.values())) for array in model.predictor.family.named_arrays())
    if n_numbers > MOST_NUMBERS:
        detail = f"This model has {n_numbers:,} numbers, too many for a page. Download its estimates as CSV."
        raise TooLarge("page_too_large", detail)
    return [replace(table, whole=True) for table in parameter_tables(model)], True
