"""Counts and waiting times. Each log-density is linear in a few features of the cell:

Poisson      x log λ − λ − log x!
exponential  log λ − λ x
gamma        a log b − log Γ(a) + (a − 1) log x − b x

So one matrix product gives all the log-densities, another the statistics, and Q is their inner product.
"""

from abc import abstractmethod
from math import prod
from typing import Any

import numpy as np
from scipy.special import gammainc, gammaln, pdtr

from emserve.distributions.collapse import Collapsible
from emserve.distributions.column import ColumnGroup
from emserve.distributions.pseudo_row import PseudoRowPrior
from emserve.em.component import Accumulate
from emserve.em.data import Rows
from emserve.em.many_densities import LinearForm, Terms, by_set
from emserve.em.model import Cost
from emserve.em.parameters import ParameterSpec
from emserve.errors import Notice
from emserve.numerics import special
from emserve.numerics.arrays import Array, Parameters, Statistics, Sums, standardized, weigh_rows

MIN_POISSON_RATE = 1e-10
MIN_HAZARD = 1e-15  # of an exponential, over the column's mean duration
LARGE_COUNT = 1e4
MAX_GAMMA_SHAPE = 1e6  # beyond it, the features' terms cancel


class ExponentialFamily(PseudoRowPrior):
    """Features are [1 where seen uncensored, then `_features`] by column, then the row's constant, then 1."""

    def __init__(self, group: ColumnGroup) -> None:
        super().__init__(group)
        k, m = self.shape
        self.units = np.where(self.means > 0, self.means, 1.0)  # terms relative to these cancel far less
        self.specs = {field: ParameterSpec(self.shape, "positive", k * m) for field in self.fields}
        n_features = (1 + len(self.fields)) * m
        self.cost = Cost(n_features, n_features * (0.7 + k / 8))

    @abstractmethod
    def _features(self, x: Array) -> tuple[list[Array], Array]:
        """One [m, n] for each field, and the part of the log-density [m, n] that has no parameter."""

    @abstractmethod
    def _coefficients(self, parameters: Parameters) -> list[Array]:
        """[S, K, m] for the 1 and for each feature."""

    @abstractmethod
    def _estimate(self, averages: Array, previous: Parameters) -> Parameters:
        """From the features' averages [fields, S, K, m]."""

    def _better(
        self, estimate: Parameters, previous: Parameters, averages: Array, bounded: Array
    ) -> Parameters:
        """Where a bound has moved the estimate, it is not quite the maximum, and the earlier one may be better."""
        if not bounded.any():
            return estimate
        ours, theirs = (
            constant + (np.array(slopes) * averages).sum(axis=0)
            for constant, *slopes in map(self._coefficients, (estimate, previous))
        )
        return {f: np.where(bounded & (theirs > ours), previous[f], estimate[f]) for f in self.fields}

    def pack(self, rows: Rows) -> Array:
        values = self.cells(rows)
        features, constants = self._features(values)
        exact = ~np.isnan(values)
        if (censored := self.group.censored(rows)) is not None:
            exact &= ~censored
        features = [exact, *features, np.nansum(constants, axis=0, keepdims=True)]
        return np.nan_to_num(np.concatenate([*features, np.ones((1, values.shape[1]))]), copy=False)

    def embed(self, rows: Rows) -> Array:
        return standardized(np.cbrt(self.cells(rows)))  # the cube root of a gamma variable is nearly normal

    def prepare(self, parameters: Parameters, offsets: Array) -> Array:
        offsets = offsets[..., None]
        return np.concatenate([*self._coefficients(parameters), np.ones_like(offsets), offsets], axis=-1)

    def log_density(self, prepared: Array, block: Array) -> tuple[Array, Accumulate]:
        return prepared @ block, lambda responsibilities: {"sums": weigh_rows(responsibilities, block)}

    def linear_form(self, rows: Rows, n_sets: int) -> LinearForm | None:
        def terms(parameters: Parameters, sets: Array) -> Terms:
            offsets = np.zeros((len(sets), self.n_components))
            return self.prepare(parameters, offsets), lambda totals: {"sums": totals}

        return LinearForm(by_set(self.pack(rows), n_sets), terms)

    def m_step(self, statistics: Statistics, previous: Parameters) -> Parameters:
        sums = self.with_prior(statistics)["sums"][..., :-2]
        by_feature = np.moveaxis(sums.reshape(*sums.shape[:2], -1, self.shape[1]), 2, 0)
        counts = by_feature[0]
        estimates = self._estimate(by_feature[1:] / counts, previous)
        return {field: np.where(counts > 0, estimates[field], previous[field]) for field in self.fields}

    def expected_log_density(self, statistics: Statistics, parameters: Parameters) -> Array:
        sums = statistics["sums"]
        return (sums * self.prepare(parameters, np.zeros(sums.shape[:2]))).sum(axis=(1, 2))


class Poisson(ExponentialFamily):
    fields = ("rate",)

    def _features(self, x: Array) -> tuple[list[Array], Array]:
        units = self.units[:, None]
        return [x - units], x * np.log(units) - units - gammaln(x + 1)

    def _coefficients(self, parameters: Parameters) -> list[Array]:
        ratios = parameters["rate"] / self.units
        logs = np.log(ratios)
        return [self.units * (logs - (ratios - 1)), logs]

    def _estimate(self, averages: Array, previous: Parameters) -> Parameters:
        return self.project({"rate": self.units + averages[0]})

    def embed(self, rows: Rows) -> Array:
        return standardized(np.sqrt(self.cells(rows)))  # its variance is much the same at any rate

    def pooled_estimate(self) -> Parameters:
        return {"rate": self.for_all(self.units)}

    def project(self, parameters: Parameters) -> Parameters:
        return {"rate": np.maximum(parameters["rate"], MIN_POISSON_RATE)}

    def component_means(self, parameters: Parameters) -> Array:
        return parameters["rate"][0]

    def cdf(self, parameters: Parameters, column: int, values: Array) -> Array:
        return np.where(values < 0, 0, pdtr(np.floor(values), *self.fields_of(parameters, column)))

    def sample(self, parameters: Parameters, components: Array, rng: np.random.Generator) -> Array:
        return rng.poisson(parameters["rate"][0, components].T).astype(float)


class LargePoisson(Poisson):
    """The linear form loses eps × x per cell. This one costs more, and sums about each component's rate."""

    has_additive_statistics = False

    def __init__(self, group: ColumnGroup) -> None:
        super().__init__(group)
        self.cost = Cost(2 * prod(self.shape), 15 * prod(self.shape))

    def pack(self, rows: Rows) -> Array:
        values = self.cells(rows)
        return np.stack([np.nan_to_num(values), ~np.isnan(values)])

    def prepare(self, parameters: Parameters, offsets: Array) -> Any:
        return parameters["rate"][..., None], offsets[..., None]

    def log_density(self, prepared: Any, block: Array) -> tuple[Array, Accumulate]:
        (rates, offsets), (x, observed) = prepared, block
        cells = special.poisson_log_density(np.log(rates), x) * observed  # [S, K, m, n]

        def accumulate(responsibilities: Array) -> Sums:
            excesses = (x - rates) * observed
            return {
                "counts": responsibilities @ observed.T,
                "excesses": np.matvec(excesses, responsibilities),
                "values": np.matvec(cells, responsibilities),
            }

        return cells.sum(axis=2) + offsets, accumulate

    def linear_form(self, rows: Rows, n_sets: int) -> LinearForm | None:
        return None

    def finalize_statistics(self, parameters: Parameters, sums: Sums) -> Statistics:
        return {**sums, "origins": parameters["rate"]}

    def pool_statistics(self, statistics: Statistics, earlier: Statistics) -> Statistics:
        origins = statistics["origins"]
        excesses = earlier["excesses"] + earlier["counts"] * (earlier["origins"] - origins)
        return {
            "origins": origins,
            "excesses": statistics["excesses"] + excesses,
            "values": statistics["values"] + self._values_at(earlier, origins),
        }

    def m_step(self, statistics: Statistics, previous: Parameters) -> Parameters:
        rates = statistics["origins"] + statistics["excesses"] / statistics["counts"]
        return self.project({"rate": np.where(statistics["counts"] > 0, rates, previous["rate"])})

    def expected_log_density(self, statistics: Statistics, parameters: Parameters) -> Array:
        return self._values_at(statistics, parameters["rate"]).sum(axis=(1, 2))

    @staticmethod
    def _values_at(statistics: Statistics, rates: Array) -> Array:
        """[S, K, m] the terms of Q."""
        logs = np.log(rates / statistics["origins"])
        gains = statistics["excesses"] * logs + statistics["counts"] * statistics["origins"] * (
            logs - np.expm1(logs)
        )
        return statistics["values"] + gains


def poisson_columns(group: ColumnGroup) -> Poisson:
    large = any(variable.mean + variable.scale > LARGE_COUNT for variable in group.variables)
    return LargePoisson(group) if large else Poisson(group)


class Exponential(ExponentialFamily, Collapsible):
    """The variance 1 / λ² has the column's floor, or a component could sit on the zeros.

    A censored cell has the log-probability −λ x, so it only lacks the first feature.
    """

    fields = ("rate",)
    has_variance = False

    def _features(self, x: Array) -> tuple[list[Array], Array]:
        return [x], np.zeros_like(x)

    def _coefficients(self, parameters: Parameters) -> list[Array]:
        return [np.log(parameters["rate"]), -parameters["rate"]]

    def _estimate(self, averages: Array, previous: Parameters) -> Parameters:
        return self.project({"rate": 1 / averages[0]})

    def pooled_estimate(self) -> Parameters:
        return self.project({"rate": self.for_all(1 / self.units)})

    def project(self, parameters: Parameters) -> Parameters:
        return {"rate": np.clip(parameters["rate"], MIN_HAZARD / self.units, self.floors**-0.5)}

    def collapsed(self, statistics: Statistics, parameters: Parameters) -> Array:
        return parameters["rate"] >= self.floors**-0.5

    def diagnose(self, statistics: Statistics, parameters: Parameters) -> list[Notice]:
        events = statistics["sums"][..., : self.shape[1]]
        return super().diagnose(statistics, parameters) + self.without_events(events)

    def component_means(self, parameters: Parameters) -> Array:
        return 1 / parameters["rate"][0]

    def cdf(self, parameters: Parameters, column: int, values: Array) -> Array:
        return -np.expm1(-self.fields_of(parameters, column)[0] * np.maximum(values, 0))

    def sample(self, parameters: Parameters, components: Array, rng: np.random.Generator) -> Array:
        return rng.exponential(self.component_means(parameters)[components].T)


class Gamma(ExponentialFamily, Collapsible):
    """The variance a / b² has the column's floor."""

    fields = ("shape", "rate")

    def _features(self, x: Array) -> tuple[list[Array], Array]:
        ratios = x / self.units[:, None]
        return [ratios, np.log(ratios)], -np.log(x)

    def _coefficients(self, parameters: Parameters) -> list[Array]:
        shapes = parameters["shape"]
        rates = parameters["rate"] * self.units
        return [special.log_constant(shapes) + shapes * (1 + np.log(rates / shapes)), -rates, shapes]

    def _most_shape(self, means: Array) -> Array:
        return np.minimum(means**2 / self.floors, MAX_GAMMA_SHAPE)

    def _estimate(self, averages: Array, previous: Parameters) -> Parameters:
        means = averages[0] * self.units
        shapes = special.best_shape(np.log(averages[0]) - averages[1], MAX_GAMMA_SHAPE)
        floored = np.minimum(shapes, self._most_shape(means))
        return self._better({"shape": floored, "rate": floored / means}, previous, averages, floored < shapes)

    def pooled_estimate(self) -> Parameters:
        shapes = (self.units / self.scales) ** 2
        return self.project({"shape": self.for_all(shapes), "rate": self.for_all(shapes / self.units)})

    def _room(self, parameters: Parameters) -> Array:
        """The largest shape that this mean allows, as a multiple of the shape."""
        return self._most_shape(parameters["shape"] / parameters["rate"]) / parameters["shape"]

    def project(self, parameters: Parameters) -> Parameters:
        room = self._room(parameters)
        return {field: parameters[field] * np.where(room < 1 - 1e-12, room, 1.0) for field in self.fields}

    def collapsed(self, statistics: Statistics, parameters: Parameters) -> Array:
        return self._room(parameters) <= 1 + 1e-9

    def component_means(self, parameters: Parameters) -> Array:
        return parameters["shape"][0] / parameters["rate"][0]

    def cdf(self, parameters: Parameters, column: int, values: Array) -> Array:
        shapes, rates = self.fields_of(parameters, column)
        return gammainc(shapes, rates * np.maximum(values, 0))

    def sample(self, parameters: Parameters, components: Array, rng: np.random.Generator) -> Array:
        shapes, rates = self.fields_by_row(parameters, components)
        # A small shape can give a draw that underflows to 0, which the model itself would refuse.
        return np.maximum(rng.gamma(shapes, 1 / rates), np.finfo(float).tiny)
