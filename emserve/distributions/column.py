"""The base of column distributions. The m columns that have one kind of distribution are computed together."""

from collections.abc import Iterator, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np

from emserve.distributions.linear_forms import discrete_form
from emserve.em.component import Component
from emserve.em.data import Rows, Variable
from emserve.em.many_densities import Linear, LinearForm, ManyDensities
from emserve.em.parameters import ParameterSpec, bad_init, parse_parameter, refuse_unknown
from emserve.em.prior import Prior
from emserve.errors import Notice
from emserve.numerics.arrays import Array, Parameters, Statistics, Sums, standardized

LISTED_COLUMNS = 5


class ColumnGroup(NamedTuple):
    kind: str  # the distribution's name
    variables: Sequence[Variable]
    columns: list[int]  # their places in a row
    k: int
    is_apart: bool = False  # from the other columns of its kind, so that it can be fixed as whole arrays
    is_alone: bool = False  # the model has no other columns
    # Of censored columns: their event columns' places among the covariates, and the values that mark events.
    events: list[tuple[int, int]] | None = None

    @property
    def prefix(self) -> str:
        """It keeps this group's arrays apart from those of the other groups of its kind."""
        apart = "apart " if self.is_apart else ""
        censored = "censored " if self.events else ""
        rounded = "rounded " if self.variables[0].interval else ""
        return f"{apart}{censored}{rounded}{self.kind}:"

    def censored(self, rows: Rows) -> Array | None:
        """[m, n] where all that is known is that the duration is at least the cell."""
        if self.events is None or rows.covariates is None:
            return None
        return np.stack([rows.covariates[place] != marker for place, marker in self.events])

    def flagged(self, flags: Array) -> Iterator[tuple[int, str]]:
        """Each class that has one of the flags [K, m], with the words that name its columns."""
        for k in np.flatnonzero(flags.any(axis=1)).tolist():
            names = [repr(self.variables[j].name) for j in np.flatnonzero(flags[k]).tolist()]
            noun = "columns" if len(names) > 1 else "column"
            yield k, f"{noun} {', '.join(names[:LISTED_COLUMNS])}"


def path_of(variable: Variable) -> str:
    return f"distributions.{variable.name}"


def is_apart(variable: Variable, fixed: frozenset[str]) -> bool:
    """Whether `options.fixed` singles it out."""
    return path_of(variable) in fixed and "distributions" not in fixed


class ColumnDistribution(Component):
    """A distribution names its `fields`, sets their `specs`, and implements the abstract methods of `Component`.

    Parameters are [K, m, …]. Users see them by column, under "distributions", by the defaults here.
    `Collapsible` and `PseudoRowPrior` add what only some distributions need.
    """

    fields: tuple[str, ...]  # of a column
    prior: Prior | None = None
    takes_prior_by_run = True

    def __init__(self, group: ColumnGroup) -> None:
        self.group = group
        self.variables = group.variables
        self.n_components = group.k
        self.prefix = group.prefix
        self.shape = (group.k, len(group.variables))
        self.means, self.scales, self.floors = np.array(
            [(v.mean, v.scale, v.floor) for v in self.variables]
        ).T

    def q_terms(self) -> dict[str, Array | int]:
        """One for each class and column."""
        terms = np.arange(prod(self.shape)).reshape(self.shape)
        if any(spec.shape[:2] != self.shape for spec in self.specs.values()):
            return {}
        return {
            name: terms.reshape(terms.shape + (1,) * len(spec.shape[2:])) for name, spec in self.specs.items()
        }

    def cells(self, rows: Rows) -> Array:
        return rows.values[self.group.columns]

    def linear_form(self, rows: Rows, n_sets: int) -> LinearForm | None:
        """By default there is one where the columns have few values."""
        places = [[column] for column in self.group.columns]
        return None if self.group.events else discrete_form(self, rows, n_sets, self.cells(rows), places)

    def many_densities(self, rows: Rows, n_sets: int) -> ManyDensities:
        form = self.linear_form(rows, n_sets)
        return Linear(self, form) if form else super().many_densities(rows, n_sets)

    def for_all(self, values: Array) -> Array:
        """One run's parameter that gives every class these values [m]."""
        return np.broadcast_to(values, (1, *self.shape))

    def fields_of(self, parameters: Parameters, column: int) -> list[Array]:
        """Each [K, 1]."""
        return [parameters[field][0, :, column, None] for field in self.fields]

    def fields_by_row(self, parameters: Parameters, components: Array) -> list[Array]:
        """Each [m, n], for rows of these classes."""
        return [parameters[field][0, components].T for field in self.fields]

    def embed(self, rows: Rows) -> Array:
        return standardized(self.cells(rows))

    def finalize_statistics(self, parameters: Parameters, sums: Sums) -> Statistics:
        return sums

    def cell_centres(self, parameters: Parameters, block: Any, classes: Array) -> Array:
        return self.component_means(parameters)[classes].T

    def use_prior(self, prior: Prior) -> None:
        self.prior = prior

    def without_events(self, events: Array) -> list[Notice]:
        """Warnings from each class's expected number of events [1, K, m]."""
        if self.group.events is None or self.fixed:
            return []
        return [
            Notice(
                "not_identified",
                f"Component {k} has only censored durations in {columns}. The data shows that they are long, "
                "but not how long: read the class as those to whom the event does not happen, and ignore its "
                "parameters there.",
            )
            for k, columns in self.group.flagged(np.round(events[0]) == 0)
        ]

    @property
    def public_names(self) -> list[str]:
        return ["distributions"]

    def parse(self, given: dict[str, Any]) -> Parameters:
        """A parameter is NaN in the columns that are not given."""
        parameters: Parameters = {}
        for column, variable in enumerate(self.variables):
            entry = (given.get("distributions") or {}).get(variable.name, {})
            path = path_of(variable)
            if entry.get("type", self.group.kind) != self.group.kind:
                raise bad_init(f"{path}.type", f"is {entry['type']!r}, but the model has {self.group.kind!r}")
            refuse_unknown((f"{path}.{f}" for f in entry), (f"{path}.{f}" for f in ("type", *self.fields)))
            for name, (place, values) in self.parse_column(entry, column).items():
                if name not in parameters:
                    parameters[name] = np.full((1, *self.specs[name].shape), np.nan)
                parameters[name][:, :, place] = values
        return parameters

    def parse_column(self, given: dict[str, Any], column: int) -> dict[str, tuple[int, Array]]:
        """Parameter → the column's place in it and its values [1, K, …], for the fields that are given."""
        path = path_of(self.variables[column])
        return {
            field: (column, parse_parameter(f"{path}.{field}", self._spec_of(field, column), given[field]))
            for field in self.fields
            if given.get(field) is not None
        }

    def export_column(self, parameters: Parameters, column: int) -> dict[str, Any]:
        return {
            f: (parameters[f][0, :, column] + self._spec_of(f, column).offset).tolist() for f in self.fields
        }

    def _spec_of(self, field: str, column: int) -> ParameterSpec:
        offset = np.broadcast_to(self.specs[field].offset, self.shape[1:])[column]
        return ParameterSpec(self.shape[:1], self.specs[field].constraint, 0, offset=offset)
