"""The base of column distributions. The m columns that have one kind of distribution are computed together."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from emserve.em.component import Component
from emserve.em.data import Rows, Variable
from emserve.em.parameters import ParameterSpec, bad_init, parse_parameter, refuse_unknown
from emserve.em.prior import Prior
from emserve.errors import Notice
from emserve.numerics.arrays import Array, Parameters, Statistics, Sums, batch_size, repeat, standardized

FEWEST_ROWS = 3  # for a class that estimates variances of its own
LISTED_COLUMNS = 5


class ColumnGroup(NamedTuple):
    kind: str  # the distribution's name
    variables: Sequence[Variable]
    columns: list[int]  # their places in a row
    k: int
    fixed: bool
    is_alone: bool = False  # the model has no other columns
    events: list[int] | None = None  # of censored columns: their event columns' places among the covariates


def path_of(variable: Variable) -> str:
    return f"distributions.{variable.name}"


def fewest_counts(sizes: Array, counts: Array) -> Array:
    """[S, K] the least of each class's size and its counts [S, K, m]. A count of 0 estimates nothing, so is skipped."""
    return np.minimum(sizes, np.where(np.round(counts) > 0, counts, np.inf).min(axis=-1))


class ColumnDistribution(Component):
    """Parameters are [K, m, …]. Users see them by column, under "distributions"."""

    fields: tuple[str, ...]  # of a column
    has_variance = False  # of its own, beside the mean
    has_additive_statistics = False  # which are free of the parameters, so that a pseudo-row can join them
    prior: Prior | None = None
    _pseudo_row: Statistics | None = None

    def __init__(self, group: ColumnGroup) -> None:
        self.group, self.variables, self.n_components = group, group.variables, group.k
        self.prefix = f"{'fixed ' * group.fixed}{'censored ' * bool(group.events)}{group.kind}:"
        self.shape = (group.k, len(group.variables))
        self.means, self.scales, self.floors = np.array(
            [(v.mean, v.scale, v.floor) for v in self.variables]
        ).T

    @property
    def fixed(self) -> frozenset[str]:  # type: ignore[override]
        return frozenset(self.specs if self.group.fixed else ())

    def cells(self, rows: Rows) -> Array:
        return rows.values[self.group.columns]

    def censored(self, rows: Rows) -> Array | None:
        """[m, n] where all that is known is that the duration is at least the cell."""
        if self.group.events is None or rows.covariates is None:
            return None
        return np.asarray(rows.covariates[self.group.events] != 1)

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

    def use_prior(self, prior: Prior) -> None:
        """Each class gets one row's worth of all the data, where the statistics allow."""
        self.prior = prior
        if self.has_additive_statistics:
            shares = np.tile(prior.rows.weights / prior.rows.weights.sum(), (1, self.n_components, 1))
            prepared = self.prepare(self.pooled_estimate(), np.zeros(shares.shape[:2]))
            self._pseudo_row = self.log_density(prepared, self.pack(prior.rows))[1](shares)

    def with_prior(self, statistics: Statistics) -> Statistics:
        return statistics | {name: statistics[name] + row for name, row in (self._pseudo_row or {}).items()}

    def log_prior(self, parameters: Parameters) -> Array:
        if self._pseudo_row is None:
            return super().log_prior(parameters)
        return self.expected_log_density(repeat(self._pseudo_row, batch_size(parameters)), parameters)

    def collapsed(self, statistics: Statistics, parameters: Parameters) -> Array:
        """[S, K, m] where the variance rests on its floor."""
        return np.zeros((1, *self.shape), dtype=bool)

    def variance_rows(self, statistics: Statistics) -> Array:
        """[S, K] the rows from which each class estimates its variances."""
        return statistics["sizes"]

    def rows_needed(self, statistics: Statistics, parameters: Parameters) -> Array:
        """[S, K]"""
        return np.full(statistics["sizes"].shape, FEWEST_ROWS)

    def _degeneracy(self, statistics: Statistics, parameters: Parameters) -> tuple[Array, Array]:
        """[S, K, m] collapsed; [S, K] so few rows that a mean and a variance would only fit chance."""
        needs_rows = self.has_variance and not self.group.fixed and self.prior is None
        too_few = (
            np.round(self.variance_rows(statistics)) < self.rows_needed(statistics, parameters) * needs_rows
        )
        return self.collapsed(statistics, parameters) & (not self.group.fixed), too_few

    def degenerate(self, statistics: Statistics, parameters: Parameters) -> Array:
        collapsed, too_few = self._degeneracy(statistics, parameters)
        return np.any(collapsed.any(axis=-1) | too_few, axis=1)

    def diagnose(self, statistics: Statistics, parameters: Parameters) -> list[Notice]:
        collapsed, too_few = (flags[0] for flags in self._degeneracy(statistics, parameters))
        details, columns = [], dict(self.flagged(collapsed))
        for k in range(self.n_components):
            if k in columns:
                details.append(
                    f"Component {k} has collapsed in {columns[k]}: its variance rests on the floor, which inflates "
                    "the likelihood. Look for repeated values, or use fewer components or another distribution, "
                    "such as 'zero_inflated_lognormal' for amounts that are often 0."
                )
            elif too_few[k]:
                details.append(
                    f"Component {k} estimates its variances from {self.variance_rows(statistics)[0, k]:.1f} "
                    f"rows, and needs {self.rows_needed(statistics, parameters)[0, k]}. Use fewer components."
                )
        return [Notice("degenerate_component", detail) for detail in details]

    def flagged(self, flags: Array) -> Iterator[tuple[int, str]]:
        """Each class that has one of the flags [K, m], with the words that name its columns."""
        for k in np.flatnonzero(flags.any(axis=1)).tolist():
            names = [repr(self.variables[j].name) for j in np.flatnonzero(flags[k]).tolist()]
            yield k, f"column{'s' * (len(names) > 1)} {', '.join(names[:LISTED_COLUMNS])}"

    def without_events(self, events: Array) -> list[Notice]:
        """From each class's expected number of events [1, K, m]."""
        if self.group.events is None or self.group.fixed:
            return []
        return [
            Notice(
                "no_events",
                f"Component {k} has only censored durations in {columns}. The data shows that they are long, "
                "but not how long: read the class as those to whom the event does not happen, and ignore its "
                "parameters there.",
            )
            for k, columns in self.flagged(np.round(events[0]) == 0)
        ]

    @property
    def public_names(self) -> list[str]:
        return ["distributions"]

    def resolve_fixed(self, name: str) -> list[str]:
        return list(self.specs) if name in ("distributions", *map(path_of, self.variables)) else []

    def parse(self, given: dict[str, Any]) -> Parameters:
        """A parameter is NaN in the columns that are not given."""
        parameters: Parameters = {}
        for column, variable in enumerate(self.variables):
            entry, path = (given.get("distributions") or {}).get(variable.name, {}), path_of(variable)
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
