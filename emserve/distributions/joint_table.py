"""Categorical columns with one table in each class:  P(x₁ = l₁, …, x_m = l_m | k) = p_kc,  for each combination c.

A row's probability is the sum over the combinations that agree with its observed cells. The E-step shares the row
among those, in proportion to p.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from emserve.distributions.categorical import Categorical
from emserve.distributions.column import ColumnGroup, path_of
from emserve.distributions.linear_forms import discrete_form
from emserve.distributions.pseudo_row import PseudoRowPrior
from emserve.em.axes import NamedArray
from emserve.em.component import Accumulate, Component
from emserve.em.data import Rows
from emserve.em.many_densities import LinearForm
from emserve.em.model import Cost
from emserve.em.parameters import ParameterSpec, bad_init, parse_parameter, refuse_unknown
from emserve.em.pooling import places_among, scattered
from emserve.numerics import simplex
from emserve.numerics.arrays import Array, Parameters, Statistics, Sums, draw

JOINT = "joint_probabilities"
SEPARATOR = " & "  # between the names of a table's columns, and between the levels of a combination
LEAST_PROBABILITY = 1e-300


@dataclass(frozen=True)
class Patterns:
    """The distinct ways in which a block's rows answer the columns, or leave them missing."""

    of_rows: Array  # [n]
    agreeing: csr_array  # [patterns, combinations] 1 where no observed cell differs
    members: csr_array  # [patterns, n] 1 for each row that has an observed cell


class JointTable(PseudoRowPrior):
    """Users see each column's margin under "distributions", and the table under "joint_probabilities"."""

    fields = Categorical.fields
    counted_specs = (JOINT,)

    def __init__(self, group: ColumnGroup) -> None:
        super().__init__(group)
        self.prefix = f"table {group.columns[0]}:"
        self._margins = Categorical(group)
        self._names = [variable.name for variable in group.variables]
        self.name = SEPARATOR.join(self._names)
        self._levels = [list(variable.levels or ()) for variable in group.variables]
        self._n_levels = [len(levels) for levels in self._levels]
        self._labels = [SEPARATOR.join(levels) for levels in product(*self._levels)]
        # [m, combinations] each column's level. The last column's changes fastest.
        self._combinations = np.indices(self._n_levels).reshape(len(self._names), -1)
        size = len(self._labels)
        self.specs = {JOINT: ParameterSpec((group.k, size), "simplex", group.k * (size - 1))}
        self.cost = Cost(1 + 2 * group.k, 5 + 6 * group.k)

    def pack(self, rows: Rows) -> Patterns:
        digits = np.fmax(self.cells(rows) + 1, 0).astype(int)  # 0 where a cell is missing
        codes = np.ravel_multi_index(tuple(digits), [count + 1 for count in self._n_levels])
        _, firsts, of_rows = np.unique(codes, return_index=True, return_inverse=True)
        agreeing = np.ones((len(firsts), len(self._labels)), dtype=bool)
        for own, levels in zip(digits[:, firsts, None], self._combinations, strict=True):
            agreeing &= (own == 0) | (own == levels + 1)
        seen = np.flatnonzero(codes)
        members = csr_array((np.ones(len(seen)), (of_rows[seen], seen)), shape=(len(firsts), len(rows)))
        return Patterns(of_rows, csr_array(agreeing).astype(float), members)

    def embed(self, rows: Rows) -> Array:
        """The columns weigh as much as one, so that no start makes a class of their dependence."""
        return self._margins.embed(rows) / np.sqrt(len(self._names))

    def pooled_estimate(self) -> Parameters:
        return {JOINT: np.full((1, *self.specs[JOINT].shape), 1 / len(self._labels))}

    def project(self, parameters: Parameters) -> Parameters:
        return {JOINT: simplex.raise_to_floor(parameters[JOINT])}

    def linear_form(self, rows: Rows, n_sets: int) -> LinearForm | None:
        """The columns depend on each other, so a value is a combination."""
        codes = np.unique(np.nan_to_num(self.cells(rows), nan=-1), axis=1, return_inverse=True)[1]
        return discrete_form(self, rows, n_sets, codes.reshape(1, -1), [self.group.columns])

    def prepare(self, parameters: Parameters, offsets: Array) -> tuple[Array, Array]:
        return parameters[JOINT], offsets[..., None]

    def log_density(self, prepared: tuple[Array, Array], block: Patterns) -> tuple[Array, Accumulate]:
        table, offsets = prepared
        shape = (*table.shape[:2], -1)
        by_pattern = block.agreeing @ table.reshape(offsets.size, -1).T  # [patterns, S K]

        def accumulate(responsibilities: Array) -> Sums:
            totals = block.members @ responsibilities.reshape(offsets.size, -1).T
            ratios = block.agreeing.T @ (totals / np.maximum(by_pattern, LEAST_PROBABILITY))
            return {"counts": np.multiply(table, ratios.T.reshape(shape), order="C")}

        logarithms = np.add(simplex.finite_log(by_pattern).T.reshape(shape), offsets, order="C")
        return logarithms.take(block.of_rows, axis=-1), accumulate

    def convert_statistics(self, statistics: Statistics, source: Any) -> Statistics:
        return {"counts": scattered(statistics["counts"], self._places_of(source._levels), len(self._labels))}

    def _places_of(self, levels: list[list[str]]) -> Array:
        """Where the combinations of these levels of each column are among all."""
        codes = [places_among(own, wanted) for own, wanted in zip(self._levels, levels, strict=True)]
        return np.ravel_multi_index(np.ix_(*codes), self._n_levels).ravel()

    def use_constraints(self, constrained: Mapping[str, Array], fixed: frozenset[str]) -> None:
        super().use_constraints(constrained, fixed)
        self._margins.fixed = fixed  # which parses the margins that stand for a table

    def q_terms(self) -> dict[str, Array | int]:
        return {JOINT: np.arange(self.n_components)[:, None]}

    def expected_counts(self, statistics: Statistics, parameters: Parameters) -> Parameters:
        return {JOINT: self.with_prior(statistics)["counts"]}

    def m_step(self, statistics: Statistics, previous: Parameters) -> Parameters:
        return {JOINT: simplex.floored_shares(self.with_prior(statistics)["counts"], previous[JOINT])}

    def expected_log_density(self, statistics: Statistics, parameters: Parameters) -> Array:
        return (statistics["counts"] * simplex.finite_log(parameters[JOINT])).sum(axis=(1, 2))

    # Predictions, for one run

    def _margin(self, tables: Array, column: int) -> Array:
        """[n, levels] from [n, combinations]."""
        return tables @ np.eye(self._n_levels[column])[self._combinations[column]]

    def level_probabilities(self, parameters: Parameters) -> dict[str, Array]:
        return {name: self._margin(parameters[JOINT][0], column) for column, name in enumerate(self._names)}

    def component_means(self, parameters: Parameters) -> Array:
        margins = self.level_probabilities(parameters).values()
        return np.stack([margin.argmax(axis=1) for margin in margins], axis=1)

    def _given_cells(self, parameters: Parameters, block: Patterns, probabilities: Array) -> Array:
        """[n, combinations] given each row's observed cells, and its classes' probabilities [K, n]."""
        table = parameters[JOINT][0]
        of_cells = np.maximum(block.agreeing @ table.T, LEAST_PROBABILITY)[block.of_rows]
        return ((probabilities.T / of_cells) @ table) * block.agreeing[block.of_rows].toarray()

    def impute(self, parameters: Parameters, block: Patterns, probabilities: Array) -> Array:
        tables = self._given_cells(parameters, block, probabilities)
        return np.stack([self._margin(tables, column).argmax(axis=1) for column in range(len(self._names))])

    cell_centres = Component.cell_centres  # they depend on the row's other cells

    def sample(self, parameters: Parameters, components: Array, rng: np.random.Generator) -> Array:
        drawn = np.empty(len(components), dtype=int)
        for k, table in enumerate(parameters[JOINT][0]):
            own = np.flatnonzero(components == k)
            drawn[own] = rng.choice(len(table), len(own), p=table)
        return self._combinations[:, drawn].astype(float)

    def draw_missing(
        self, parameters: Parameters, rows: Rows, components: Array, rng: np.random.Generator
    ) -> Array:
        tables = self._given_cells(parameters, self.pack(rows), np.eye(self.n_components)[:, components])
        return self._combinations[:, draw(tables / tables.sum(axis=1, keepdims=True), rng)].astype(float)

    # What users see

    @property
    def public_names(self) -> list[str]:
        return ["distributions", JOINT]

    def named_arrays(self) -> list[NamedArray]:
        axes: dict[str, Any] = {"component": range(self.n_components), "level": self._labels}
        return [NamedArray(JOINT, axes, (JOINT, self.name, "probabilities"), {"column": self.name})]

    def export_table(self, parameters: Parameters) -> dict[str, Any]:
        return {
            "columns": list(self._names),
            "levels": [list(levels) for levels in self._levels],
            "probabilities": parameters[JOINT][0].tolist(),
        }

    def export_column(self, parameters: Parameters, column: int) -> dict[str, Any]:
        margin = self._margin(parameters[JOINT][0], column)
        return {"levels": list(self._levels[column]), "probabilities": margin.tolist()}

    def parse(self, given: dict[str, Any]) -> Parameters:
        """The table overrules the margins. From margins alone, the columns begin independent."""
        margins = self._margins.parse(given)
        if (entry := (given.get(JOINT) or {}).get(self.name)) is not None:
            return {JOINT: self._parse_table(entry)}
        if not margins:
            return {}
        unknown = {name: np.full((1, *spec.shape), np.nan) for name, spec in self._margins.specs.items()}
        by_column = self._margins.level_probabilities(unknown | margins).values()
        table = np.ones(self.specs[JOINT].shape)
        for variable, margin, levels in zip(self.variables, by_column, self._combinations, strict=True):
            if np.isnan(margin).any():
                raise bad_init(path_of(variable), "is needed, as a column that depends on it is given")
            table *= margin[:, levels]
        return {JOINT: table[None]}

    def _parse_table(self, entry: dict[str, Any]) -> Array:
        """[1, K, combinations]. Those with a level that the entry lacks begin rare."""
        path = f"{JOINT}.{self.name}"
        fields = ("columns", "levels", "probabilities")
        refuse_unknown((f"{path}.{name}" for name in entry), (f"{path}.{name}" for name in fields))
        if entry.get("columns") not in (None, self._names):
            raise bad_init(f"{path}.columns", f"must be the model's, in its order: {self._names!r:.1000}")
        known = entry.get("levels") or self._levels
        if not self._are_among_levels(known):
            raise bad_init(f"{path}.levels", f"must list each column's levels: {self._levels!r:.1000}")
        places = self._places_of(known)
        new = np.setdiff1d(np.arange(len(self._labels)), places)
        if self.fixed and len(new):
            raise bad_init(path, f"is fixed, but has no probability for the data's {self._labels[new[0]]!r}")
        spec = ParameterSpec((self.n_components, len(places)), "simplex", 0)
        table = parse_parameter(f"{path}.probabilities", spec, entry.get("probabilities"))
        return simplex.with_new_levels(table, len(self._labels)).take(np.argsort([*places, *new]), axis=-1)

    def _are_among_levels(self, given: Any) -> bool:
        if not isinstance(given, list) or len(given) != len(self._levels):
            return False
        return all(
            isinstance(levels, list) and 0 < len(levels) == sum(level in levels for level in own)
            for levels, own in zip(given, self._levels, strict=True)
        )

    def tables(self, parameters: Parameters) -> list[dict[str, Any]]:
        shares = parameters[JOINT][0].T.tolist()
        rows = [[*levels, *own] for levels, own in zip(product(*self._levels), shares, strict=True)]
        columns = [*self._names, *(f"component {k}" for k in range(self.n_components))]
        return [{"title": f"Joint probabilities of {self.name}", "columns": columns, "rows": rows}]


def check_given_tables(given: dict[str, Any], names: list[str]) -> None:
    """A table that the model lacks passes only if its margins are given, as in a refit with other tables."""
    tables = given.get(JOINT) or {}
    if not isinstance(tables, dict) or not all(isinstance(entry, dict) for entry in tables.values()):
        raise bad_init(JOINT, 'must map each table\'s name to an object with "probabilities"')
    margins = list(given.get("distributions") or ())
    for name in tables.keys() - set(names):
        columns = tables[name].get("columns")
        if not isinstance(columns, list) or any(column not in margins for column in columns):
            raise bad_init(f"{JOINT}.{name}", f"is not a table of the model, which has {names!r:.1000}")
