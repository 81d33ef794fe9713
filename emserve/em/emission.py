"""The distribution of a row given its component: the part that mixtures and hidden Markov models share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from emserve.em.arrays import Array, Parameters, Statistics, Sums
from emserve.em.data import Rows, Variable
from emserve.em.slots import Slots, export_slots, parse_slots
from emserve.errors import Notice

# Turns weighted responsibilities [S, K, n], which it must not change, into sums.
Accumulate = Callable[[Array], Sums]


class Emission(ABC):
    """Names shared with `Family` mean the same here. Statistics also hold "sizes" [S, K], from the owner."""

    variables: Sequence[Variable]
    n_components: int
    slots: Slots
    fixed: frozenset[str]
    row_width: float  # numbers that the kernel holds for each row
    row_cost: float
    step_cost: float = 5_000
    unimodal = True  # with one component

    def pack(self, rows: Rows) -> Any:
        return rows.values

    def embed(self, rows: Rows) -> Array:
        """[features, n] without gaps or units, in which rows of one component lie close together."""
        scales = np.array([[variable.scale] for variable in self.variables])
        means = np.array([[variable.mean] for variable in self.variables])
        return np.nan_to_num((rows.values - means) / scales)

    @abstractmethod
    def neutral(self) -> Parameters:
        """One start in which every component is a rough fit to all the data."""

    def project(self, parameters: Parameters) -> Parameters:
        return parameters

    @abstractmethod
    def prepare(self, parameters: Parameters, log_weights: Array) -> Any:
        """`log_weights` [S, K] are added to the log-densities, which here costs nothing."""

    @abstractmethod
    def evaluate(self, prepared: Any, block: Any) -> tuple[Array, Accumulate]:
        """Log-densities [S, K, n], which the caller may overwrite, and the rest of the E-step."""

    def collect(self, parameters: Parameters, sums: Sums) -> Statistics:
        return sums

    @abstractmethod
    def maximize(self, statistics: Statistics, previous: Parameters) -> Parameters: ...

    @abstractmethod
    def expected_log_density(self, statistics: Statistics, parameters: Parameters) -> Array:
        """The emission's part of Q, [S]."""

    def degenerate(self, statistics: Statistics, parameters: Parameters) -> Array:
        return np.zeros(len(statistics["sizes"]), dtype=bool)

    def diagnose(self, statistics: Statistics, parameters: Parameters) -> list[Notice]:
        return []

    @property
    def public_names(self) -> list[str]:
        """The keys of `export`."""
        return list(self.slots)

    def export(self, parameters: Parameters) -> dict[str, Any]:
        return export_slots(self.slots, parameters)

    def parse(self, given: dict[str, Any]) -> Parameters:
        """Those of its own parameters that are given. Other names are left to the owner."""
        return parse_slots(self.slots, given)

    def slots_named(self, name: str) -> list[str]:
        return [name] if name in self.slots else []

    @abstractmethod
    def impute(self, parameters: Parameters, block: Any, probabilities: Array) -> Array:
        """[d, n], given each row's posterior [K, n]."""

    @abstractmethod
    def sample(self, parameters: Parameters, components: Array, rng: np.random.Generator) -> Array:
        """[d, n], a row from each of the given components."""

    @abstractmethod
    def typical(self, parameters: Parameters) -> Array: ...

    @staticmethod
    def smoothed(rows: Rows, responsibilities: Array) -> Array:
        """Weighted, with one row's worth of all the data for each component: none starts empty or singular."""
        return (responsibilities + min(1.0, rows.weights.max()) / rows.weights.sum()) * rows.weights

    def cumulative(self, parameters: Parameters, column: int, values: Array) -> Array:
        """[K, n] the probability that a cell of this numeric column is at most each value. For forecasts."""
        raise NotImplementedError

    def level_probabilities(self, parameters: Parameters) -> dict[str, Array]:
        """Each categorical column's [K, levels]."""
        return {}

    def fit_to(self, rows: Rows, block: Any, responsibilities: Array) -> Parameters:
        """Starts from guessed responsibilities [S, K, n], with "sizes" [S, K] beside the parameters."""
        weighted = self.smoothed(rows, responsibilities)
        neutral = {name: value.repeat(len(weighted), axis=0) for name, value in self.neutral().items()}
        _, accumulate = self.evaluate(self.prepare(neutral, np.zeros(weighted.shape[:2])), block)
        sizes = weighted.sum(axis=-1)
        statistics = self.collect(neutral, {"sizes": sizes, **accumulate(weighted)})
        return {"sizes": sizes, **self.maximize(statistics, neutral)}
