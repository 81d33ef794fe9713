"""Columns that are independent given the component:  f(x | k) = Π_j f_j(x_j; θ_kj),  over the observed cells."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from emserve.distributions.categorical import Categorical
from emserve.distributions.column import Part
from emserve.distributions.exponential_family import Exponential, Gamma, poisson_part
from emserve.distributions.univariate_normal import Gaussian, Lognormal
from emserve.em.data import Rows, Variable
from emserve.em.emission import Accumulate, Emission
from emserve.em.parameters import bad_init, refuse_unknown
from emserve.errors import Notice
from emserve.numerics.arrays import Array, Parameters, Statistics, Sums

PARTS: dict[str, Callable[[Sequence[Variable], int], Part]] = {
    "categorical": Categorical,
    "gaussian": Gaussian,
    "poisson": poisson_part,
    "exponential": Exponential,
    "gamma": Gamma,
    "lognormal": Lognormal,
}
FEWEST_ROWS = 3  # for a component that estimates spreads of its own
LISTED_COLUMNS = 5


@dataclass(frozen=True)
class _Group:
    """A part, the columns that it covers, and the prefix that keeps its arrays apart from the others'."""

    part: Part
    kind: str
    columns: list[int]
    held: bool
    prefix: str

    def own(self, arrays: dict[str, Any]) -> dict[str, Any]:
        start = len(self.prefix)
        return {name[start:]: value for name, value in arrays.items() if name.startswith(self.prefix)}

    def named(self, arrays: dict[str, Any]) -> dict[str, Any]:
        return {self.prefix + name: value for name, value in arrays.items()}


def _path(variable: Variable) -> str:
    return f"distributions.{variable.name}"


class ColumnEmission(Emission):
    """`kinds` are the variables' distributions. The columns that `fixed` names get specs of their own."""

    def __init__(
        self, variables: Sequence[Variable], kinds: Sequence[str], k: int, fixed: frozenset[str] = frozenset()
    ) -> None:
        self.variables, self.n_components = variables, k
        members = defaultdict(list)
        for column, (variable, kind) in enumerate(zip(variables, kinds, strict=True)):
            members[kind, _path(variable) in fixed].append(column)
        self._groups = [
            _Group(
                PARTS[kind]([variables[j] for j in columns], k),
                kind,
                columns,
                held,
                f"{'held ' * held}{kind}:",
            )
            for (kind, held), columns in members.items()
        ]
        homes = {j: (group, place) for group in self._groups for place, j in enumerate(group.columns)}
        self._homes = {variable.name: homes[j] for j, variable in enumerate(variables)}
        self.specs = self._joined(lambda group: group.part.specs)
        self.fixed = fixed | {name for g in self._groups if g.held for name in g.named(g.part.specs)}
        self.row_width = sum(group.part.row_width for group in self._groups)
        self.row_cost = sum(group.part.row_cost + k for group in self._groups)
        self.step_cost = 2_000 + 150 * sum(prod(spec.shape) for spec in self.specs.values())

    def _joined(self, arrays_of: Callable[[_Group], dict[str, Any]]) -> dict[str, Any]:
        return {
            name: value for group in self._groups for name, value in group.named(arrays_of(group)).items()
        }

    def _by_column(self, values_of: Callable[[_Group], Array]) -> Array:
        """[d, …] from each group's [m, …]."""
        order = np.argsort(np.concatenate([group.columns for group in self._groups]))
        return np.concatenate([values_of(group) for group in self._groups], dtype=float)[order]

    def pack(self, rows: Rows) -> list[Any]:
        return [group.part.pack(rows.values[group.columns]) for group in self._groups]

    def embed(self, rows: Rows) -> Array:
        return np.concatenate([group.part.embed(rows.values[group.columns]) for group in self._groups])

    def pooled_estimate(self) -> Parameters:
        return self._joined(lambda group: group.part.pooled_estimate())

    def project(self, parameters: Parameters) -> Parameters:
        # The floor is for estimated probabilities: a fixed 0 stays 0.
        return self._joined(
            lambda g: (
                g.own(parameters) if g.held and g.kind == "categorical" else g.part.project(g.own(parameters))
            )
        )

    def prepare(self, parameters: Parameters, log_weights: Array) -> list[Any]:
        return [
            group.part.prepare(group.own(parameters), np.zeros(log_weights.shape) if index else log_weights)
            for index, group in enumerate(self._groups)
        ]

    def evaluate(self, prepared: list[Any], block: list[Any]) -> tuple[Array, Accumulate]:
        total, accumulators = None, {}
        for group, own, packed in zip(self._groups, prepared, block, strict=True):
            log_densities, accumulators[group.prefix] = group.part.evaluate(own, packed)
            total = log_densities if total is None else np.add(total, log_densities, out=total)
        assert total is not None
        return total, lambda responsibilities: self._joined(
            lambda g: accumulators[g.prefix](responsibilities)
        )

    def finalize_statistics(self, parameters: Parameters, sums: Sums) -> Statistics:
        return {
            "sizes": sums["sizes"],
            **self._joined(lambda g: g.part.finalize_statistics(g.own(parameters), g.own(sums))),
        }

    def m_step(self, statistics: Statistics, previous: Parameters) -> Parameters:
        return self._joined(
            lambda g: g.own(previous) if g.held else g.part.m_step(g.own(statistics), g.own(previous))
        )

    def expected_log_density(self, statistics: Statistics, parameters: Parameters) -> Array:
        return sum(
            (g.part.expected_log_density(g.own(statistics), g.own(parameters)) for g in self._groups),
            start=np.zeros(len(statistics["sizes"])),
        )

    def _collapses(self, parameters: Parameters) -> Iterator[tuple[Part, Array]]:
        """The parts that estimate spreads, each with [S, K, m] where they rest on the floor."""
        for group in self._groups:
            if not group.held and (flat := group.part.collapsed(group.own(parameters))) is not None:
                yield group.part, flat

    def _too_small(self, statistics: Statistics) -> Array:
        """[S, K]. A mean and a spread from a row or two only fit their accidents."""
        has_spreads = any(not g.held and g.kind in ("gaussian", "lognormal", "gamma") for g in self._groups)
        return np.round(statistics["sizes"]) < FEWEST_ROWS * has_spreads

    def degenerate(self, statistics: Statistics, parameters: Parameters) -> Array:
        flags = self._too_small(statistics)
        for _, flat in self._collapses(parameters):
            flags |= flat.any(axis=-1)
        return np.any(flags, axis=1)

    def diagnose(self, statistics: Statistics, parameters: Parameters) -> list[Notice]:
        collapses, notices = list(self._collapses(parameters)), []
        for k, too_small in enumerate(self._too_small(statistics)[0]):
            names = [
                repr(part.variables[j].name)
                for part, flat in collapses
                for j in np.flatnonzero(flat[0, k]).tolist()
            ]
            if names:
                detail = (
                    f"Component {k} has collapsed in column{'s' * (len(names) > 1)} "
                    f"{', '.join(names[:LISTED_COLUMNS])}: its variance rests on the floor, so the likelihood "
                    "flatters it. Look for repeated values, or use fewer components or another distribution."
                )
            elif too_small:
                detail = (
                    f"Component {k} estimates its variances from {statistics['sizes'][0, k]:.1f} rows, "
                    f"and needs {FEWEST_ROWS}. Use fewer components."
                )
            else:
                continue
            notices.append(Notice("degenerate_component", detail))
        return notices

    @property
    def public_names(self) -> list[str]:
        return ["distributions"]

    def export(self, parameters: Parameters) -> dict[str, Any]:
        return {
            "distributions": {
                name: {"type": group.kind, **group.part.export(group.own(parameters), place)}
                for name, (group, place) in self._homes.items()
            }
        }

    def parse(self, given: dict[str, Any]) -> Parameters:
        """A spec is NaN in the columns that are not given."""
        parameters: Parameters = {}
        for name, entry in (given.get("distributions") or {}).items():
            if name not in self._homes:
                raise bad_init(f"distributions.{name}", "is not a column of the model")
            group, place = self._homes[name]
            variable = group.part.variables[place]
            path = _path(variable)
            if entry.get("type", group.kind) != group.kind:
                raise bad_init(f"{path}.type", f"is {entry['type']!r}, but the model has {group.kind!r}")
            refuse_unknown(
                (f"{path}.{f}" for f in entry), (f"{path}.{f}" for f in ("type", *group.part.fields))
            )
            if (
                group.held
                and variable.levels
                and (new := variable.levels[len(entry.get("levels") or variable.levels) :])
            ):
                raise bad_init(path, f"is fixed, but has no probability for the data's level {new[0]!r}")
            for spec, (index, values) in group.named(group.part.parse(entry, place, path)).items():
                if spec not in parameters:
                    parameters[spec] = np.full((1, *self.specs[spec].shape), np.nan)
                parameters[spec][:, :, index] = values
        return parameters

    def resolve_fixed(self, name: str) -> list[str]:
        """A column that is not yet held has no specs of its own, and goes by its path until it is."""
        names: dict[str, None] = {}
        for variable in self.variables:
            if name in ("distributions", _path(variable)):
                group = self._homes[variable.name][0]
                names |= dict.fromkeys(group.named(group.part.specs) if group.held else [_path(variable)])
        return list(names)

    def impute(self, parameters: Parameters, block: list[Any], probabilities: Array) -> Array:
        return self._by_column(lambda group: group.part.impute(group.own(parameters), probabilities))

    def sample(self, parameters: Parameters, components: Array, rng: np.random.Generator) -> Array:
        return self._by_column(lambda group: group.part.sample(group.own(parameters), components, rng))

    def component_means(self, parameters: Parameters) -> Array:
        return self._by_column(lambda group: group.part.component_means(group.own(parameters)).T).T

    def cdf(self, parameters: Parameters, column: int, values: Array) -> Array:
        group, place = self._homes[self.variables[column].name]
        own = group.own(parameters)
        return group.part.cdf(values, *(own[field][0, :, place, None] for field in group.part.fields))

    def level_probabilities(self, parameters: Parameters) -> dict[str, Array]:
        return {
            variable.name: table
            for group in self._groups
            if isinstance(group.part, Categorical)
            for variable, table in zip(
                group.part.variables, group.part.probabilities(group.own(parameters)), strict=True
            )
        }
