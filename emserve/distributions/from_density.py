"""Columns of a `Distribution`, fitted by Newton's method on finite differences of its log-density."""

from collections.abc import Mapping
from itertools import combinations
from typing import Any, cast

import numpy as np

from emserve.distributions.collapse import Collapsible
from emserve.distributions.column import ColumnGroup
from emserve.distributions.density import Density, pooled_fit
from emserve.distributions.distinct_cells import DistinctCells
from emserve.distributions.newton_columns import positive_definite
from emserve.distributions.plugin import Distribution
from emserve.em.component import Accumulate
from emserve.em.data import Rows
from emserve.em.generalized import NewtonComponent
from emserve.em.model import Cost
from emserve.em.parameters import Constraint, ParameterSpec
from emserve.numerics import linalg
from emserve.numerics.arrays import Array, Parameters, Statistics, Sums, choose

# Both are in units of each coordinate.
DIFFERENCE = 1e-4
LONGEST_STEP = 2.0


class DensityColumns(Collapsible, NewtonComponent):
    """Coordinates are [S, K, m, p]."""

    unimodal = False
    can_pool = False  # a quadratic model knows nothing of where a support ends
    start_steps = 10
    sum_names = ("value", "counts", "sizes")

    def __init__(self, distribution: type[Distribution], group: ColumnGroup) -> None:
        super().__init__(group)
        self.density = Density(distribution)
        self.fields = tuple(distribution.parameters)
        n_groups = group.k * len(group.variables)
        p = len(self.fields)
        self.specs = {
            name: ParameterSpec(self.shape, cast(Constraint, kind), n_groups, self.scales)
            for name, kind in distribution.parameters.items()
        }
        self._closed_form = self.density.has("statistics")
        self.generalized = frozenset(() if self._closed_form else self.fields)
        self._continuous = distribution.support not in ("count", "binary")
        self.has_variance = self._continuous and p > 1
        self.cost = Cost(4 * n_groups, 10 * n_groups * (2 + p * (p + 3) / 2), 3_000 * n_groups)

    def use_constraints(self, constrained: Mapping[str, Array], fixed: frozenset[str]) -> None:
        """A distribution's own estimate knows nothing of them, and its statistics do not give Q's derivatives."""
        super().use_constraints(constrained, fixed)
        self._closed_form &= bool(fixed)

    def _pooled(self) -> Array:
        """[2, m, p] each column's rough coordinates, and their units."""
        return np.stack([pooled_fit(self.density, v) for v in self.variables], axis=1)

    def coordinates(self, parameters: Parameters) -> Array:
        return self.density.coordinates(parameters) / self._pooled()[1]

    def parameters_at(self, coordinates: Array) -> Parameters:
        return self.density.parameters(coordinates * self._pooled()[1])

    def relative_length(self, statistics: Statistics, step: Array) -> Array:
        return abs(step).max(axis=-1) / LONGEST_STEP

    def project(self, parameters: Parameters) -> Parameters:
        """Probabilities keep away from 0 and 1."""
        clipped = self.density.parameters(self.density.coordinates(parameters))
        return {
            f: np.where(np.isclose(clipped[f], parameters[f], 1e-9, 0), parameters[f], clipped[f])
            for f in self.fields
        }

    def pooled_estimate(self) -> Parameters:
        return {
            name: self.for_all(values) for name, values in self.density.parameters(self._pooled()[0]).items()
        }

    def fit_to(self, block: DistinctCells, responsibilities: Array) -> Parameters:
        """Without the smoothing, which would stretch every class's support over all the data."""
        own = responsibilities > 0.01 * responsibilities.max(axis=1, keepdims=True)
        return super().fit_to(block, responsibilities * own)

    def pack(self, rows: Rows) -> DistinctCells:
        return DistinctCells(self.cells(rows))

    def prepare(self, parameters: Parameters, offsets: Array) -> tuple[Array, Array | None, Array]:
        target = self.target_of(parameters)
        return (
            self.density.coordinates(parameters),
            self.density.coordinates(target) if target else None,
            offsets,
        )

    def log_density(self, prepared: Any, block: DistinctCells) -> tuple[Array, Accumulate]:
        at, target, offsets = prepared
        values = [block.values[span] for span in block.spans]
        tables = [self.density.log_density(x, at[:, :, j]) for j, x in enumerate(values)]

        def accumulate(responsibilities: Array) -> Sums:
            by_value = block.tally(responsibilities)
            columns = []
            for j, (x, table, span) in enumerate(zip(values, tables, block.spans, strict=True)):
                weights = by_value[..., span]
                if target is None:
                    columns.append(self._column_sums(j, x, at[:, :, j], table, weights))
                else:
                    columns.append({"value": _total(weights, self.density.log_density(x, target[:, :, j]))})
            return {name: np.stack([sums[name] for sums in columns], axis=2) for name in columns[0]}

        return block.look_up(np.concatenate(tables, axis=-1), offsets), accumulate

    def _column_sums(self, column: int, x: Array, at: Array, table: Array, weights: Array) -> Sums:
        sums = {"value": _total(weights, table), "counts": weights.sum(axis=-1)}
        if self._closed_form:
            features = self.density.call(
                "statistics", lambda each: np.stack(each, axis=-1, dtype=float), x.copy()
            )
            return sums | {"moments": weights @ features}
        steps = DIFFERENCE * np.diag(self._pooled()[1, column])
        stencil = [*steps, *-steps, *(first + second for first, second in combinations(steps, 2))]
        changes = [_total(weights, self.density.log_density(x, at + step) - table) for step in stencil]
        return sums | {"changes": np.stack(changes, axis=-1)}

    def finalize_statistics(self, parameters: Parameters, sums: Sums) -> Statistics:
        statistics = NewtonComponent.finalize_statistics(self, parameters, sums)
        if "moments" in sums:
            statistics["moments"] = sums["moments"]
        if "changes" in sums:
            gradient, statistics["curvature"] = _derivatives(
                sums["changes"], sums["counts"], len(self.fields)
            )
            # A collapsed class would only go on collapsing.
            statistics["gradient"] = gradient * ~self.collapsed(statistics, parameters)[..., None]
        return statistics

    def m_step(self, statistics: Statistics, previous: Parameters) -> Parameters:
        if not self._closed_form:
            return super().m_step(statistics, previous)
        means = np.moveaxis(statistics["moments"], -1, 0) / statistics["counts"]
        estimate = self.density.call("estimate", self.density.coordinates, *means)
        moves = np.isfinite(estimate).all(axis=-1) & ~self.collapsed(statistics, previous)
        return {
            name: choose(moves, value, previous[name])
            for name, value in self.density.parameters(estimate).items()
        }

    def collapsed(self, statistics: Statistics, parameters: Parameters) -> Array:
        """Where the density is narrower than the step in which cells were recorded. A probability never is."""
        steps = np.minimum(np.sqrt(12 * self.floors), 1)
        return (statistics["value"] > -np.log(steps) * statistics["counts"] + 1e-9) & self._continuous

    def _first_run(self, parameters: Parameters) -> Parameters:
        return {name: parameters[name][0] for name in self.fields}

    def component_means(self, parameters: Parameters) -> Array:
        if not self.density.has("mean"):
            return super().component_means(parameters)
        return self.density.array("mean", self.shape, **self._first_run(parameters))

    def impute(self, parameters: Parameters, block: DistinctCells, probabilities: Array) -> Array:
        if block.is_complete:  # so no mean is needed
            return super().impute(parameters, block, probabilities)
        return self.density.array("mean", self.shape, **self._first_run(parameters)).T @ probabilities

    def sample(self, parameters: Parameters, components: Array, rng: np.random.Generator) -> Array:
        by_row = {name: values[components].T for name, values in self._first_run(parameters).items()}
        return self.density.array("sample", (self.shape[1], len(components)), rng, **by_row)

    def cdf(self, parameters: Parameters, column: int, values: Array) -> Array:
        fields = dict(zip(self.fields, self.fields_of(parameters, column), strict=True))
        x = values if self._continuous else np.floor(values)
        shares = self.density.array("cdf", (self.n_components, len(x)), x, **fields)
        # Outside the support, a formula need not hold.
        is_below = (x < 0) & (self.density.distribution.support != "real")
        return np.where(is_below, 0, np.where(np.isnan(shares), x > self.means[column], shares))


def _total(weights: Array, values: Array) -> Array:
    """A value without weight counts as 0, even if it is infinite."""
    return np.vecdot(weights, np.where(weights > 0, values, 0))


def _derivatives(changes: Array, counts: Array, p: int) -> tuple[Array, Array]:
    """The gradient, and a positive definite curvature, from Q's changes over the stencil."""
    forward, backward = changes[..., :p], changes[..., p : 2 * p]
    hessian = linalg.from_diagonal(np.nan_to_num(forward + backward, nan=0, neginf=0))
    first, second = np.triu_indices(p, 1)
    mixed = changes[..., 2 * p :] - forward[..., first] - forward[..., second]
    hessian[..., first, second] = hessian[..., second, first] = np.nan_to_num(
        mixed, nan=0, posinf=0, neginf=0
    )
    # A parameter at an end of the support may only move inwards.
    inside = np.isfinite(forward) & np.isfinite(backward)
    inwards = np.fmax(forward, 0) - np.fmax(backward, 0)
    gradient = np.where(inside, (forward - backward) / 2, inwards) / DIFFERENCE
    hessian = np.where(
        linalg.outer(inside, inside), hessian / DIFFERENCE**2, counts[..., None, None] * np.eye(p)
    )
    return gradient, positive_definite(hessian, 1e-6 * counts)
