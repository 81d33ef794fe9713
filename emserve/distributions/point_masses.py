"""Columns in which some values have a probability of their own, and the other cells a density:

f(x | k) = π_kv  if x is the value v,  and otherwise  (1 − Σ_v π_kv) g(x | k).

That is a product of two emissions. One is categorical, and says which of the values a cell is, if any. The other is
that of the table with such cells missing, and sees each column as its variable's `inner` describes it.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from emserve.distributions.categorical import Categorical
from emserve.distributions.column import ColumnGroup, is_apart, path_of
from emserve.distributions.independent import Independent
from emserve.em.axes import NamedArray
from emserve.em.component import Accumulate
from emserve.em.composite import Product
from emserve.em.data import Rows, Variable
from emserve.em.many_densities import LinearForm, ManyDensities, Terms, by_set
from emserve.em.parameters import ParameterSpec, bad_init, parse_parameter
from emserve.em.prior import Prior
from emserve.numerics.arrays import Array, Parameters, Statistics, Sums, draw

FIELD = "mass_probabilities"  # [K][values]
OTHER = "other"  # the last level of an indicator


def without_point_masses(variables: Sequence[Variable]) -> list[Variable]:
    return [
        variable.inner if variable.point_masses and variable.inner else variable for variable in variables
    ]


def _level(value: float) -> str:
    return repr(float(value)).removesuffix(".0")


class Indicator(Categorical):
    """Which of its column's values a cell is."""

    def __init__(self, variables: Sequence[Variable], places: list[int], k: int, apart: bool) -> None:
        self.heaped = [variables[place] for place in places]
        indicators = [Variable(each.name, (*map(_level, each.point_masses), OTHER)) for each in self.heaped]
        super().__init__(ColumnGroup("point masses", indicators, places, k, apart))

    def cells(self, rows: Rows) -> Array:
        cells = super().cells(rows)
        for variable, row in zip(self.heaped, cells, strict=True):
            is_level = np.stack([*(row == value for value in variable.point_masses), ~np.isnan(row)])
            row[:] = np.where(is_level[-1], is_level.argmax(axis=0), np.nan)
        return cells

    def parse(self, given: dict[str, Any]) -> Parameters:
        entries = {}
        for variable in self.heaped:
            if (shares := (given.get("distributions") or {}).get(variable.name, {}).get(FIELD)) is None:
                continue
            path = f"{path_of(variable)}.{FIELD}"
            spec = ParameterSpec((self.n_components, len(variable.point_masses)), "real", 0)
            table = parse_parameter(path, spec, shares)[0]
            rest = 1 - table.sum(axis=1, keepdims=True)
            if (table < 0).any() or (rest < 0).any():
                raise bad_init(path, "must hold probabilities that sum to at most 1")
            entries[variable.name] = {"probabilities": np.hstack([table, rest]).tolist()}
        return super().parse({"distributions": entries})


class PointMasses(Product):
    def __init__(self, variables: Sequence[Variable], rest: Independent, fixed: frozenset[str]) -> None:
        """`rest` is the emission of `without_point_masses(variables)`."""
        self.places = [place for place, variable in enumerate(variables) if variable.point_masses]
        members: dict[bool, list[int]] = {}
        for place in self.places:
            members.setdefault(is_apart(variables[place], fixed), []).append(place)
        self.rest = rest
        self.indicators = [
            Indicator(variables, own, rest.n_components, apart) for apart, own in members.items()
        ]
        super().__init__([rest, *self.indicators])
        self.variables = variables

    @property
    def dependent_places(self) -> list[list[int]]:
        return self.rest.dependent_places

    def inner_rows(self, rows: Rows) -> Rows:
        values = rows.values.copy()
        for place in self.places:
            is_mass = np.isin(values[place], self.variables[place].point_masses)
            values[place] = self.rest.variables[place].encode(np.where(is_mass, np.nan, values[place]))
        return replace(rows, values=values)

    def _log_jacobian(self, inner_rows: Rows) -> Array:
        """[n] of the other cells' transforms."""
        log_jacobian = np.zeros(len(inner_rows))
        for place in self.places:
            if (inner := self.rest.variables[place]).transform:
                log_jacobian -= np.nan_to_num(inner_rows.values[place] + inner.centre)
        return log_jacobian

    def pack(self, rows: Rows) -> dict[Any, Any]:
        """Beside the factors' blocks, its own holds each row's log-Jacobian."""
        inner_rows = self.inner_rows(rows)
        blocks: dict[Any, Any] = {each: each.pack(rows) for each in self.indicators}
        return blocks | {self.rest: self.rest.pack(inner_rows), self: self._log_jacobian(inner_rows)}

    def many_densities(self, rows: Rows, n_sets: int) -> ManyDensities:
        def terms(parameters: Parameters, sets: Array) -> Terms:
            return np.ones((len(sets), self.n_components, 1)), lambda totals: {
                "mass_jacobians": totals[..., 0]
            }

        inner_rows = self.inner_rows(rows)
        factors = [f.many_densities(inner_rows if f is self.rest else rows, n_sets) for f in self.factors]
        jacobian = LinearForm(by_set(self._log_jacobian(inner_rows), n_sets), terms)
        return self._summed(factors, [jacobian], rows, n_sets)

    def log_density(self, prepared: list[Any], block: dict[Any, Any]) -> tuple[Array, Accumulate]:
        total, accumulate = super().log_density(prepared, block)
        total += block[self]
        return total, lambda weights: accumulate(weights) | {"mass_jacobians": weights @ block[self]}

    def finalize_statistics(self, parameters: Parameters, sums: Sums) -> Statistics:
        return super().finalize_statistics(parameters, sums) | {"mass_jacobians": sums["mass_jacobians"]}

    def expected_log_density(self, statistics: Statistics, parameters: Parameters) -> Array:
        return super().expected_log_density(statistics, parameters) + statistics["mass_jacobians"].sum(axis=1)

    def use_prior(self, prior: Prior) -> None:
        self.rest.use_prior(replace(prior, rows=self.inner_rows(prior.rows)))
        for each in self.indicators:
            each.use_prior(prior)

    def embed(self, rows: Rows) -> Array:
        of_indicators = [each.embed(rows) for each in self.indicators]
        return np.concatenate([self.rest.embed(self.inner_rows(rows)), *of_indicators])

    def _shares(self, parameters: Parameters, place: int) -> Array:
        """[K, values + 1] with that of the other cells last."""
        indicator = next(each for each in self.indicators if place in each.group.columns)
        return indicator.level_probabilities(indicator.own(parameters))[self.variables[place].name]

    def named_arrays(self) -> list[NamedArray]:
        arrays = self.rest.named_arrays()
        for variable in (self.variables[place] for place in self.places):
            axes: dict[str, Any] = {"component": range(self.n_components)}
            axes["level"] = list(map(_level, variable.point_masses))
            path = ("distributions", variable.name, FIELD)
            arrays.append(NamedArray(FIELD, axes, path, {"column": variable.name}))
        return arrays

    def export(self, parameters: Parameters) -> dict[str, Any]:
        exported = self.rest.export(parameters)
        for place in self.places:
            shares = self._shares(parameters, place)[:, :-1]
            exported["distributions"][self.variables[place].name][FIELD] = shares.tolist()
        return exported

    def parse(self, given: dict[str, Any]) -> Parameters:
        entries = dict(given.get("distributions") or {})
        for name in entries.keys() & {self.variables[place].name for place in self.places}:
            entries[name] = {field: value for field, value in entries[name].items() if field != FIELD}
        parameters = self.rest.parse(given | {"distributions": entries})
        for each in self.indicators:
            parameters |= each.named(each.parse(given))
        return parameters

    def _mixed(self, parameters: Parameters, place: int, inner_means: Array) -> Array:
        """[K, n] the column's mean in each class, from that of its other cells."""
        shares = self._shares(parameters, place)
        of_masses = shares[:, :-1] @ self.variables[place].point_masses
        return of_masses[:, None] + shares[:, -1:] * self.rest.variables[place].restore(inner_means)

    def class_means(self, parameters: Parameters) -> Array:
        means = self.rest.class_means(parameters)
        for place in self.places:
            means[:, place] = self._mixed(parameters, place, means[:, place, None])[:, 0]
        return means

    def impute(self, parameters: Parameters, block: Any, probabilities: Array) -> Array:
        imputed = self.rest.impute(parameters, block[self.rest], probabilities)
        certain = np.eye(self.n_components)[..., None].repeat(probabilities.shape[1], axis=-1)
        by_class = np.stack(
            [self.rest.impute(parameters, block[self.rest], one)[self.places] for one in certain]
        )
        for place, means in zip(self.places, by_class.swapaxes(0, 1), strict=True):
            terms = self._mixed(parameters, place, means) * probabilities
            imputed[place] = np.where(probabilities > 0, terms, 0).sum(axis=0)
        return imputed

    def _with_masses(self, place: int, levels: Array, inner_cells: Array) -> Array:
        """The value that each level stands for, and for the last level the inner cell."""
        masses = np.append(self.variables[place].point_masses, np.nan)[levels]
        return np.where(np.isnan(masses), self.rest.variables[place].restore(inner_cells), masses)

    def component_means(self, parameters: Parameters) -> Array:
        typical = self.rest.component_means(parameters)
        for place in self.places:
            likeliest = self._shares(parameters, place).argmax(axis=1)
            typical[:, place] = self._with_masses(place, likeliest, typical[:, place])
        return typical

    def cell_centres(self, parameters: Parameters, block: Any, classes: Array) -> Array:
        centres = self.rest.cell_centres(parameters, block[self.rest], classes)
        for place in self.places:
            likeliest = self._shares(parameters, place).argmax(axis=1)
            centres[place] = self._with_masses(place, likeliest[classes], centres[place])
        return centres

    def sample(self, parameters: Parameters, components: Array, rng: np.random.Generator) -> Array:
        return self._draw_masses(parameters, self.rest.sample(parameters, components, rng), components, rng)

    def draw_missing(
        self, parameters: Parameters, rows: Rows, components: Array, rng: np.random.Generator
    ) -> Array:
        cells = self.rest.draw_missing(parameters, self.inner_rows(rows), components, rng)
        return self._draw_masses(parameters, cells, components, rng)

    def _draw_masses(
        self, parameters: Parameters, cells: Array, components: Array, rng: np.random.Generator
    ) -> Array:
        """The inner `cells` [d, n], some of which give way to a point mass."""
        for place in self.places:
            levels = draw(self._shares(parameters, place)[components], rng)
            cells[place] = self._with_masses(place, levels, cells[place])
        return cells

    def cdf(self, parameters: Parameters, column: int, values: Array) -> Array:
        if column not in self.places:
            return self.rest.cdf(parameters, column, values)
        shares = self._shares(parameters, column)
        reached = np.array(self.variables[column].point_masses)[:, None] <= values
        others = self.rest.cdf(parameters, column, self.rest.variables[column].encode(values))
        return shares[:, :-1] @ reached + shares[:, -1:] * others

    def level_probabilities(self, parameters: Parameters) -> dict[str, Array]:
        return self.rest.level_probabilities(parameters)

    def tables(self, parameters: Parameters) -> list[dict[str, Any]]:
        rows = [
            [self.variables[place].name, _level(value), *shares]
            for place in self.places
            for value, shares in zip(
                self.variables[place].point_masses, self._shares(parameters, place).T.tolist(), strict=False
            )
        ]
        columns = ["column", "value", *(f"component {k}" for k in range(self.n_components))]
        own = {"title": "Probability of each point mass", "columns": columns, "rows": rows}
        return [*self.rest.tables(parameters), own]
