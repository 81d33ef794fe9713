"""Column distributions with exact derivatives but no closed-form M-step: a Newton step within bounds."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np

from emserve.distributions.column import ColumnDistribution, ColumnGroup
from emserve.distributions.distinct_cells import CellsOfRuns, DistinctCells
from emserve.em.component import Accumulate
from emserve.em.data import Rows
from emserve.em.generalized import LEAST_RETAINED_CURVATURE, NewtonComponent, newton_step
from emserve.em.many_densities import Broadcast, Linear, ManyDensities
from emserve.em.model import Cost
from emserve.em.parameters import ParameterSpec
from emserve.numerics import linalg
from emserve.numerics.arrays import Array, Parameters, Statistics, Sums

LONGEST_STEP = 2.0  # in each coordinate's unit
ON_BOUND = 1e-9
LEAST_CURVATURE = 1e-12  # for each row

# For each value, the log-density's p first derivatives, and the upper triangle of its second ones, row by row.
Derivatives = Callable[[], tuple[list[Array], list[Array]]]


def positive_definite(curvature: Array, least: Array) -> Array:
    """With each eigenvalue made positive and at least `least` […], so that a Newton step leads uphill."""
    values, axes = linalg.eigh(curvature)
    return (axes * np.maximum(abs(values), least[..., None])[..., None, :]) @ axes.mT


class NewtonColumns(ColumnDistribution, NewtonComponent):
    """Coordinates are [S, K, m, p]: the fields in their order, and of a positive one its logarithm."""

    real_fields: tuple[str, ...] = ()
    sum_names = (*NewtonComponent.sum_names, "sizes", "exact_counts")

    def __init__(self, group: ColumnGroup) -> None:
        super().__init__(group)
        n_groups = group.k * len(group.variables)
        p = len(self.fields)
        self.centres = np.array([variable.centre for variable in self.variables])
        positive = ParameterSpec(self.shape, "positive", n_groups)
        real = ParameterSpec(self.shape, "real", n_groups, self.scales, self.centres)
        self.specs = {field: real if field in self.real_fields else positive for field in self.fields}
        self.generalized = frozenset(self.fields)
        self.bounds = np.multiply.outer([-np.inf, np.inf], np.ones((self.shape[1], p)))  # [2, m, p]
        self.cost = Cost(6 * n_groups, 40 * p * n_groups, 5_000 * n_groups)

    @abstractmethod
    def evaluate(self, parameters: Parameters, cells: DistinctCells) -> tuple[Array, Derivatives]:
        """[S, K, u] log-densities. Their derivatives are in the coordinates' `units`."""

    def units(self, coordinates: Array) -> Array:
        """For each coordinate, a step that changes the density noticeably."""
        return np.ones(coordinates.shape)

    def prior_derivatives(self, coordinates: Array) -> tuple[Array, Array]:
        """The log-prior's gradient, and its curvature, which is diagonal."""
        return np.zeros(coordinates.shape), np.zeros(coordinates.shape)

    def coordinates(self, parameters: Parameters) -> Array:
        return np.stack(
            [parameters[f] if f in self.real_fields else np.log(parameters[f]) for f in self.fields], axis=-1
        )

    def parameters_at(self, coordinates: Array) -> Parameters:
        return {
            f: coordinates[..., i] if f in self.real_fields else np.exp(coordinates[..., i])
            for i, f in enumerate(self.fields)
        }

    def project(self, parameters: Parameters) -> Parameters:
        lowest, highest = (self.parameters_at(bound) for bound in self.bounds)
        return {f: np.clip(parameters[f], lowest[f], highest[f]) for f in self.fields}

    def on_bounds(self, coordinates: Array) -> tuple[Array, Array]:
        """Which coordinates rest on their lower bound, and which on their upper."""
        return coordinates <= self.bounds[0] + ON_BOUND, coordinates >= self.bounds[1] - ON_BOUND

    def pack(self, rows: Rows) -> DistinctCells:
        return self.block_of(DistinctCells(rows.values[self.group.columns], self.group.censored(rows)))

    def block_of(self, cells: DistinctCells) -> DistinctCells:
        """With whatever else `evaluate` needs of them."""
        return cells

    def many_densities(self, rows: Rows, n_sets: int) -> ManyDensities:
        if form := self.linear_form(rows, n_sets):
            return Linear(self, form)
        cells = rows.values[self.group.columns]
        seen = ~np.isnan(cells)
        filled = np.where(seen, cells, np.nan_to_num(np.fmax.reduce(cells, axis=1, keepdims=True), nan=1))
        censored = self.group.censored(rows)
        fields = [filled, seen, np.zeros_like(seen) if censored is None else censored]
        return Broadcast.of_arrays(self, lambda *own: self.block_of(CellsOfRuns(*own)), fields, n_sets)

    def prepare(self, parameters: Parameters, offsets: Array) -> tuple[Parameters, Array]:
        return parameters, offsets

    def log_density(self, prepared: Any, block: DistinctCells) -> tuple[Array, Accumulate]:
        parameters, offsets = prepared
        table, derivatives = self.evaluate(parameters, block)

        def accumulate(responsibilities: Array) -> Sums:
            weights = block.tally(responsibilities)
            if target := self.target_of(parameters):
                return {"value": block.column_totals(weights, self.evaluate(target, block)[0])}
            first, second = (
                np.stack([block.column_totals(weights, term) for term in terms], axis=-1)
                for terms in derivatives()
            )
            return {
                "value": block.column_totals(weights, table),
                "counts": block.column_totals(weights, 1.0),
                "exact_counts": block.column_totals(weights, ~block.censored),
                "first": first,
                "second": second,
            }

        return block.look_up(table, offsets), accumulate

    def finalize_statistics(self, parameters: Parameters, sums: Sums) -> Statistics:
        statistics = NewtonComponent.finalize_statistics(self, parameters, sums)
        if "first" in sums:
            units = self.units(statistics["origin"])
            (i, j) = np.triu_indices(len(self.fields))
            hessian = np.empty((*units.shape, len(self.fields)))
            hessian[..., i, j] = hessian[..., j, i] = sums["second"]
            statistics["gradient"] = sums["first"] / units
            statistics["curvature"] = -hessian / linalg.outer(units, units)
        return statistics

    def convert_statistics(self, statistics: Statistics, source: Any) -> Statistics:
        """With a curvature under which the quadratic model has a maximum, and so can serve as a prior."""
        units = self.units(statistics["origin"])
        scales = linalg.outer(units, units)
        least = LEAST_RETAINED_CURVATURE * statistics["counts"]
        return {"curvature": positive_definite(statistics["curvature"] * scales, least) / scales}

    def relative_length(self, statistics: Statistics, step: Array) -> Array:
        """A step also ends at the first bound in its way. If it were clipped there, it might not lead uphill."""
        origin = statistics["origin"]
        is_lowest, is_highest = self.on_bounds(origin)
        below = np.where(is_lowest, np.inf, origin - self.bounds[0])
        above = np.where(is_highest, np.inf, self.bounds[1] - origin)
        room = np.minimum(np.where(step < 0, below, above), LONGEST_STEP * self.units(origin))
        return (abs(step) / room).max(axis=-1)

    def m_step(self, statistics: Statistics, previous: Parameters) -> Parameters:
        origin, counts = statistics["origin"], statistics["counts"]
        units = self.units(origin)
        (is_lowest, is_highest) = self.on_bounds(origin)
        prior_gradient, prior_curvature = self.prior_derivatives(origin)
        gradient = (statistics["gradient"] + prior_gradient) * units
        free = ~np.where(gradient < 0, is_lowest, is_highest)
        curvature = statistics["curvature"] + linalg.from_diagonal(prior_curvature)
        curvature = curvature * linalg.outer(units * free, units * free)
        curvature = positive_definite(curvature, LEAST_CURVATURE * counts)
        step = newton_step(curvature, gradient * free, counts) * units * free
        step /= np.maximum(self.relative_length(statistics, step), 1)[..., None]
        return self.project(self.parameters_at(origin + step))
