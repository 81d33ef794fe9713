"""Categorical columns:  P(x = l | k) = p_kl,  with every estimated p above a tiny floor."""

from collections import defaultdict
from typing import Any

import numpy as np

from emserve.distributions.column import ColumnGroup, path_of
from emserve.distributions.indicators import Indicators, RadixEncoder
from emserve.distributions.pseudo_row import PseudoRowPrior
from emserve.em.component import Accumulate
from emserve.em.data import Rows
from emserve.em.model import Cost
from emserve.em.parameters import ParameterSpec, bad_init, parse_parameter
from emserve.em.pooling import places_among, scattered
from emserve.numerics import simplex
from emserve.numerics.arrays import Array, Parameters, Statistics, Sums

_POWER_ITERATIONS = 3


class Categorical(PseudoRowPrior):
    """Columns with the same number of levels share a parameter [K, columns, levels]."""

    fields = ("levels", "probabilities")

    def __init__(self, group: ColumnGroup) -> None:
        super().__init__(group)
        variables, k = group.variables, group.k
        self._n_levels = [len(variable.levels or ()) for variable in variables]
        members: dict[int, list[int]] = defaultdict(list)
        self._places = []  # each column's table, and its place there
        for column, count in enumerate(self._n_levels):
            members[count].append(column)
            self._places.append((list(members).index(count), len(members[count]) - 1))
        self.table_shapes = [(k, len(columns), count) for count, columns in members.items()]
        self.specs = {
            f"probabilities_{count}": ParameterSpec(
                (k, len(columns), count), "simplex", k * len(columns) * (count - 1)
            )
            for count, columns in members.items()
        }
        # All levels lie end to end, parameter by parameter.
        order = np.concatenate(list(members.values()))
        counts = np.array(self._n_levels)[order]
        self._first_levels = (np.cumsum(counts) - counts)[np.argsort(order)]
        self._column_of_level = order.repeat(counts)
        self._level_edges = np.cumsum([0, *(count * len(columns) for count, columns in members.items())])
        self._encoder = RadixEncoder(self._n_levels, self._first_levels)
        self.cost = Cost(self._encoder.n_groups + 2 * k, self._encoder.n_groups * (4 + k) + 3 * k)

    def pack(self, rows: Rows) -> Indicators:
        return self._encoder.indicators(self.cells(rows))

    def embed(self, rows: Rows) -> Array:
        """The leading principal components of the indicators, with a missing cell at its column's mean."""
        values = self.cells(rows)
        indicators = self.pack(rows)
        columns = self._column_of_level
        observed = (~np.isnan(values)).astype(float)
        shares = (
            indicators.tally(np.ones((values.shape[1], 1)))
            / np.maximum(observed.sum(axis=1), 1)[columns, None]
        )

        def scores(axes: Array) -> Array:
            centres = np.zeros((len(values), axes.shape[1]))
            np.add.at(centres, columns, shares * axes)
            return indicators.look_up(axes) - observed.T @ centres

        size = min(len(columns), 2 * self.n_components + 12)
        axes = np.random.default_rng(0).standard_normal((len(columns), size))
        for _ in range(_POWER_ITERATIONS):
            points = scores(axes)
            axes = np.linalg.qr(indicators.tally(points) - shares * (observed @ points)[columns])[0]
        return np.sqrt(2) * scores(axes).T  # an even yes or no then weighs as much as a standardised number

    def pooled_estimate(self) -> Parameters:
        return {name: np.full((1, *spec.shape), 1 / spec.shape[-1]) for name, spec in self.specs.items()}

    def project(self, parameters: Parameters) -> Parameters:
        return {name: simplex.raise_to_floor(parameters[name]) for name in self.specs}

    def probability_tables(self, parameters: Parameters) -> list[Array]:
        """[S, K, columns, levels] for each number of levels."""
        return [parameters[name] for name in self.specs]

    def log_tables(self, parameters: Parameters) -> list[Array]:
        return [simplex.finite_log(table) for table in self.probability_tables(parameters)]

    def count_tables(self, statistics: Statistics) -> list[Array]:
        pieces = np.split(self.with_prior(statistics)["counts"], self._level_edges[1:-1], axis=-1)
        return [counts.reshape(-1, *shape) for counts, shape in zip(pieces, self.table_shapes, strict=True)]

    def convert_statistics(self, statistics: Statistics, source: Any) -> Statistics:
        places = np.empty(len(source._column_of_level), dtype=int)
        for column, (ours, theirs) in enumerate(zip(self.variables, source.variables, strict=True)):
            first = source._first_levels[column]
            own = places_among(ours.levels or (), theirs.levels)
            places[first : first + len(own)] = self._first_levels[column] + own
        return {"counts": scattered(statistics["counts"], places, len(self._column_of_level))}

    def _logarithms(self, parameters: Parameters) -> Array:
        """[S, K, levels]"""
        flat = [table.reshape(*table.shape[:2], -1) for table in self.log_tables(parameters)]
        return np.concatenate(flat, axis=-1)

    def prepare(self, parameters: Parameters, offsets: Array) -> tuple[Array, Array]:
        logarithms = self._logarithms(parameters)
        return np.ascontiguousarray(logarithms.reshape(offsets.size, -1).T), offsets[..., None]

    def log_density(self, prepared: tuple[Array, Array], block: Indicators) -> tuple[Array, Accumulate]:
        by_level, offsets = prepared
        shape = (*offsets.shape[:2], -1)

        def accumulate(responsibilities: Array) -> Sums:
            counts = block.tally(np.ascontiguousarray(responsibilities.reshape(offsets.size, -1).T))
            return {"counts": np.ascontiguousarray(counts.T).reshape(shape)}

        return np.add(block.look_up(by_level).T.reshape(shape), offsets, order="C"), accumulate

    @property
    def counted_specs(self) -> list[str]:  # type: ignore[override]
        return [name for name, spec in self.specs.items() if spec.constraint == "simplex"]

    def expected_counts(self, statistics: Statistics, parameters: Parameters) -> Parameters:
        return dict(zip(self.counted_specs, self.count_tables(statistics), strict=True))

    def m_step(self, statistics: Statistics, previous: Parameters) -> Parameters:
        return {
            name: simplex.floored_shares(counts, previous[name])
            for name, counts in zip(self.specs, self.count_tables(statistics), strict=True)
        }

    def expected_log_density(self, statistics: Statistics, parameters: Parameters) -> Array:
        return (statistics["counts"] * self._logarithms(parameters)).sum(axis=(1, 2))

    def level_probabilities(self, parameters: Parameters) -> dict[str, Array]:
        tables = self.probability_tables(parameters)
        return {
            v.name: tables[table][0, :, place]
            for v, (table, place) in zip(self.variables, self._places, strict=True)
        }

    def component_means(self, parameters: Parameters) -> Array:
        return np.stack(
            [table.argmax(axis=1) for table in self.level_probabilities(parameters).values()], axis=1
        )

    def impute(self, parameters: Parameters, block: Any, probabilities: Array) -> Array:
        return np.stack(
            [
                (probabilities.T @ table).argmax(axis=1)
                for table in self.level_probabilities(parameters).values()
            ]
        )

    def sample(self, parameters: Parameters, components: Array, rng: np.random.Generator) -> Array:
        # Component k's cumulative probabilities lie between k and k + 1, so one search serves all.
        draws = components + rng.random((self.shape[1], len(components)))
        for cells, table in zip(draws, self.level_probabilities(parameters).values(), strict=True):
            edges = np.minimum(table.cumsum(axis=1), 1) + np.arange(len(table))[:, None]
            levels = np.searchsorted(edges.ravel(), cells, side="right") - components * table.shape[1]
            cells[:] = np.clip(levels, 0, table.shape[1] - 1)
        return draws

    def export_column(self, parameters: Parameters, column: int) -> dict[str, Any]:
        table, place = self._places[column]
        levels = list(self.variables[column].levels or ())
        return {
            "levels": levels,
            "probabilities": self.probability_tables(parameters)[table][0, :, place].tolist(),
        }

    def parse_column(self, given: dict[str, Any], column: int) -> dict[str, tuple[int, Array]]:
        if given.get("probabilities") is None:
            return {}
        levels = list(self.variables[column].levels or ())
        path = path_of(self.variables[column])
        known = given.get("levels") or levels
        if known != levels[: len(known)]:
            raise bad_init(f"{path}.levels", "must be a list of distinct strings")
        if self.fixed and len(known) < len(levels):
            raise bad_init(
                path, f"is fixed, but has no probability for the data's level {levels[len(known)]!r}"
            )
        spec = ParameterSpec((self.n_components, len(known)), "simplex", 0)
        table = parse_parameter(f"{path}.probabilities", spec, given["probabilities"])
        return {
            f"probabilities_{len(levels)}": (
                self._places[column][1],
                simplex.with_new_levels(table, len(levels)),
            )
        }
