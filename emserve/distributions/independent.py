"""Groups of columns that are independent given the class:  f(x | k) = Π_g f_g(x_g; θ_kg),  over the observed cells.

Each column is a group of its own, except that the Gaussian ones may be jointly normal, and that categorical ones may
share a joint table.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import numpy as np

from emserve.distributions.column import ColumnDistribution, ColumnGroup, is_apart
from emserve.distributions.gaussian.covariance_structures import Structure
from emserve.distributions.joint_table import JOINT, JointTable, check_given_tables
from emserve.distributions.jointly_normal import JointlyNormal
from emserve.distributions.registry import find_kind
from emserve.em.axes import NamedArray
from emserve.em.composite import Product
from emserve.em.data import Rows, Variable
from emserve.em.parameters import bad_init, placeholder
from emserve.numerics.arrays import Array, Parameters

LISTED_LEVELS = 1000


Factor = ColumnDistribution | JointlyNormal


def is_jointly_normal(variable: Variable, kind: str) -> bool:
    """In a model that has a covariance structure. A rounded column stays apart."""
    return kind == "gaussian" and variable.interval is None


def _factor(group: ColumnGroup) -> ColumnDistribution:
    kind = find_kind(group.kind, group.variables[0].package)
    return (
        kind.build_rounded(group) if group.variables[0].interval and kind.build_rounded else kind.build(group)
    )


def _joint_table(variables: Sequence[Variable], names: Sequence[str], k: int) -> JointTable:
    places = list(map([variable.name for variable in variables].index, names))
    return JointTable(ColumnGroup("categorical", [variables[j] for j in places], places, k))


class Independent(Product):
    factors: Sequence[Factor]

    def __init__(
        self,
        variables: Sequence[Variable],
        kinds: Sequence[str],
        k: int,
        fixed: frozenset[str] = frozenset(),
        events: dict[str, tuple[int, int]] | None = None,
        structure: Structure | None = None,
        dependent: Sequence[Sequence[str]] = (),
    ) -> None:
        """`kinds` name the columns' distributions. The columns that `fixed` names are computed apart.

        So are censored ones. `events` gives each one's place among the covariates, and the event's value there.
        With a `structure`, the Gaussian columns are jointly normal. Each list in `dependent` has a joint table.
        """
        events = events or {}
        members = defaultdict(list)
        joint = []
        in_tables = {name for names in dependent for name in names}
        for column, (variable, kind) in enumerate(zip(variables, kinds, strict=True)):
            if structure and is_jointly_normal(variable, kind):
                joint.append(column)
            elif variable.name not in in_tables:
                is_rounded = variable.interval is not None
                members[kind, is_apart(variable, fixed), variable.name in events, is_rounded].append(column)
        groups: list[Factor] = []
        for (kind, apart, is_censored, _), js in members.items():
            own = [variables[j] for j in js]
            flags = [events[variable.name] for variable in own] if is_censored else None
            groups.append(_factor(ColumnGroup(kind, own, js, k, apart, len(js) == len(variables), flags)))
        self.joint = None
        if structure and joint:
            group = ColumnGroup("gaussian", [variables[j] for j in joint], joint, k)
            self.joint = JointlyNormal(group, structure)
            groups.append(self.joint)
        self.joint_tables = [_joint_table(variables, names, k) for names in dependent]
        groups += self.joint_tables
        super().__init__(groups)
        self.variables = variables
        places = {j: (f, place) for f in self.factors for place, j in enumerate(f.group.columns)}
        self._places = {variable.name: places[j] for j, variable in enumerate(variables)}
        n_numbers = sum(prod(spec.shape) for f in groups if f is not self.joint for spec in f.specs.values())
        self.cost = self.cost.plus(row=k * len(groups), step=2_000 + 150 * n_numbers)

    @property
    def dependent_places(self) -> list[list[int]]:
        correlated = [self.joint.group] if self.joint and not self.joint.structure.diagonal else []
        return [group.columns for group in (*correlated, *(table.group for table in self.joint_tables))]

    def _by_column(self, values_of: Callable[[Factor], Array]) -> Array:
        """[d, …] from each group's [m, …]."""
        order = np.argsort(np.concatenate([f.group.columns for f in self.factors]))
        return np.concatenate([values_of(f) for f in self.factors], dtype=float)[order]

    def named_arrays(self) -> list[NamedArray]:
        """Each field of a column has a number for each component, or for each component and level."""
        arrays = []
        for column, fields in self.export(placeholder(self.specs))["distributions"].items():
            for name, value in fields.items():
                if np.asarray(value).dtype.kind == "f":
                    levels = {"level": fields["levels"]} if np.ndim(value) == 2 else {}
                    axes = {"component": range(self.n_components), **levels}
                    arrays.append(NamedArray(name, axes, ("distributions", column, name), {"column": column}))
        arrays += [array for table in self.joint_tables for array in table.named_arrays()]
        return arrays + (self.joint.named_arrays() if self.joint else [])

    def export(self, parameters: Parameters) -> dict[str, Any]:
        columns = {
            name: {"type": f.group.kind, **f.export_column(f.own(parameters), place)}
            for name, (f, place) in self._places.items()
        }
        exported: dict[str, Any] = {"distributions": columns}
        if self.joint:
            exported |= self.joint.export(self.joint.own(parameters))
        if self.joint_tables:
            exported[JOINT] = {f.name: f.export_table(f.own(parameters)) for f in self.joint_tables}
        return exported

    def parse(self, given: dict[str, Any]) -> Parameters:
        for name in (given.get("distributions") or {}).keys() - self._places.keys():
            raise bad_init(f"distributions.{name}", "is not a column of the model")
        check_given_tables(given, [table.name for table in self.joint_tables])
        return super().parse(given)

    def impute(self, parameters: Parameters, block: Any, probabilities: Array) -> Array:
        return self._by_column(lambda f: f.impute(f.own(parameters), block[f], probabilities))

    def sample(self, parameters: Parameters, components: Array, rng: np.random.Generator) -> Array:
        return self._by_column(lambda f: f.sample(f.own(parameters), components, rng))

    def draw_missing(
        self, parameters: Parameters, rows: Rows, components: Array, rng: np.random.Generator
    ) -> Array:
        return self._by_column(lambda f: f.draw_missing(f.own(parameters), rows, components, rng))

    def component_means(self, parameters: Parameters) -> Array:
        return self._by_column(lambda f: f.component_means(f.own(parameters)).T).T

    def class_means(self, parameters: Parameters) -> Array:
        return self._by_column(lambda f: f.class_means(f.own(parameters)).T).T

    def cell_centres(self, parameters: Parameters, block: Any, classes: Array) -> Array:
        return self._by_column(lambda f: f.cell_centres(f.own(parameters), block[f], classes))

    def cdf(self, parameters: Parameters, column: int, values: Array) -> Array:
        f, place = self._places[self.variables[column].name]
        return f.cdf(f.own(parameters), place, values)

    def level_probabilities(self, parameters: Parameters) -> dict[str, Array]:
        return {name: p for f in self.factors for name, p in f.level_probabilities(f.own(parameters)).items()}

    def tables(self, parameters: Parameters) -> list[dict[str, Any]]:
        by_column = self.level_probabilities(parameters)
        rows = [
            [variable.name, level, *shares]
            for variable in self.variables
            if variable.levels
            for level, shares in zip(variable.levels, by_column[variable.name].T.tolist(), strict=True)
        ]
        title = "Probability of each level" + f" (the first {LISTED_LEVELS:,})" * (len(rows) > LISTED_LEVELS)
        columns = ["column", "level", *(f"component {k}" for k in range(self.n_components))]
        margins = [{"title": title, "columns": columns, "rows": rows[:LISTED_LEVELS]}] if rows else []
        return margins + [table for f in self.joint_tables for table in f.tables(f.own(parameters))]
