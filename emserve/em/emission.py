"""The distribution of a row given its component: the part that mixtures and hidden Markov models share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from emserve.em.data import Rows, Variable
from emserve.em.parameters import ParameterSpecs, export_parameters, parse_parameters
from emserve.errors import Notice
from emserve.numerics.arrays import Array, Parameters, Statistics, Sums

# Turns weighted responsibilities [S, K, n], which it must not change, into sums.
Accumulate = Callable[[Array], Sums]


class Emission(ABC):
    """Names shared with `Family` mean the same here. Statistics also hold "sizes" [S, K], from the owner."""

    variables: Sequence[Variable]
    n_components: int
    specs: ParameterSpecs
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
    def pooled_estimate(self) -> Parameters:
        """One start in which every component is a rough fit to all the data."""

    def project(self, parameters: Parameters) -> Parameters:
        return parameters

    @abstractmethod
    def prepare(self, parameters: Parameters, log_weights: Array) -> Any:
        """`log_weights` [S, K] are added to the log-densities, which here costs nothing."""

    @abstractmethod
    def evaluate(self, prepared: Any, block: Any) -> tuple[Array, Accumulate]:
        """Log-densities [S, K, n], which the caller may overwrite, and the rest of the E-step."""

    def finalize_statistics(self, parameters: Parameters, sums: Sums) -> Statistics:
        return sums

    @abstractmethod
    def m_step(self, statistics: Statistics, previous: Parameters) -> Parameters: ...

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
        return list(self.specs)

    def export(self, parameters: Parameters) -> dict[str, Any]:
        return export_parameters(self.specs, parameters)

    def parse(self, given: dict[str, Any]) -> Parameters:
        """Those of its own parameters that are given. Other names are left to the owner."""
        return parse_parameters(self.specs, given)

    def resolve_fixed(self, name: str) -> list[str]:
        return [name] if name in self.specs else []

    @abstractmethod
    def impute(self, parameters: Parameters, block: Any, probabilities: Array) -> Array:
        """[d, n], given each row's posterior [K, n]."""

    @abstractmethod
    def sample(self, parameters: Parameters, components: Array, rng: np.random.Generator) -> Array:
        """[d, n], a row from each of the given components."""

    @abstractmethod
    def component_means(self, parameters: Parameters) -> Array: ...

    @staticmethod
    def smoothed(rows: Rows, responsibilities: Array) -> Array:
        """Weighted, with one row's worth of all the data for each component: none starts empty or singular."""
        return (responsibilities + min(1.0, rows.weights.max()) / rows.weights.sum()) * rows.weights

    def cdf(self, parameters: Parameters, column: int, values: Array) -> Array:
        """[K, n] the probability that a cell of this numeric column is at most each value. For forecasts."""
        raise NotImplementedError

    def level_probabilities(self, parameters: Parameters) -> dict[str, Array]:
        """Each categorical column's [K, levels]."""
        return {}

    def fit_to(self, rows: Rows, block: Any, responsibilities: Array) -> Parameters:
        """Starts from guessed responsibilities [S, K, n], with "sizes" [S, K] beside the parameters."""
        weighted = self.smoothed(rows, responsibilities)
        pooled_estimate = {
            name: value.repeat(len(weighted), axis=0) for name, value in self.pooled_estimate().items()
        }
        _, accumulate = self.evaluate(self.prepare(pooled_estimate, np.zeros(weighted.shape[:2])), block)
        sizes = weighted.sum(axis=-1)
        statistics = self.finalize_statistics(pooled_estimate, {"sizes": sizes, **accumulate(weighted)})
        return {"sizes": sizes, **self.m_step(statistics, pooled_estimate)}
