"""The columns that have one kind of distribution, computed together."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from emserve.em.data import Variable
from emserve.em.emission import Accumulate
from emserve.em.parameters import ParameterSpec, ParameterSpecs, parse_parameter
from emserve.numerics.arrays import Array, Parameters, Statistics, Sums


class Part(ABC):
    """Names shared with `Emission` mean the same here, for these m columns alone. ParameterSpecs are [K, m, …]."""

    fields: ClassVar[tuple[str, ...]]  # of a column, as users see them

    specs: ParameterSpecs
    row_width: float
    row_cost: float

    def __init__(self, variables: Sequence[Variable], k: int) -> None:
        self.variables, self.n_components = variables, k
        self.shape = (k, len(variables))
        self.means = np.array([variable.mean for variable in variables])
        self.scales = np.array([variable.scale for variable in variables])
        self.floors = np.array([variable.floor for variable in variables])

    def for_all(self, values: Array) -> Array:
        """One start that gives every component these values [m]."""
        return np.broadcast_to(values, (1, *self.shape))

    @abstractmethod
    def pack(self, values: Array) -> Any: ...

    @abstractmethod
    def embed(self, values: Array) -> Array: ...

    @abstractmethod
    def pooled_estimate(self) -> Parameters: ...

    @abstractmethod
    def project(self, parameters: Parameters) -> Parameters: ...

    @abstractmethod
    def prepare(self, parameters: Parameters, log_weights: Array) -> Any: ...

    @abstractmethod
    def evaluate(self, prepared: Any, block: Any) -> tuple[Array, Accumulate]: ...

    def finalize_statistics(self, parameters: Parameters, sums: Sums) -> Statistics:
        return sums

    @abstractmethod
    def m_step(self, statistics: Statistics, previous: Parameters) -> Parameters: ...

    @abstractmethod
    def expected_log_density(self, statistics: Statistics, parameters: Parameters) -> Array: ...

    def collapsed(self, parameters: Parameters) -> Array | None:
        """[S, K, m] where the spread rests on its floor. None if the likelihood is bounded."""
        return None

    @abstractmethod
    def component_means(self, parameters: Parameters) -> Array: ...

    def impute(self, parameters: Parameters, probabilities: Array) -> Array:
        return self.component_means(parameters).T @ probabilities

    @abstractmethod
    def sample(self, parameters: Parameters, components: Array, rng: np.random.Generator) -> Array: ...

    def cdf(self, values: Array, *fields: Array) -> Array:
        """[K, n] for one numeric column, from its fields [K, 1]."""
        raise NotImplementedError

    def export(self, parameters: Parameters, column: int) -> dict[str, Any]:
        return {
            field: (parameters[field][0, :, column] + self._offset(field, column)).tolist()
            for field in self.fields
        }

    def parse(self, given: dict[str, Any], column: int, path: str) -> dict[str, tuple[int, Array]]:
        """ParameterSpec → the column's place in it and its values [1, K, …], for the fields that are given."""
        specs = {
            field: ParameterSpec(
                self.shape[:1], self.specs[field].constraint, 0, offset=self._offset(field, column)
            )
            for field in self.fields
            if given.get(field) is not None
        }
        return {
            field: (column, parse_parameter(f"{path}.{field}", spec, given[field]))
            for field, spec in specs.items()
        }

    def _offset(self, field: str, column: int) -> float:
        return float(np.broadcast_to(self.specs[field].offset, self.shape[1:])[column])


def standardized(values: Array) -> Array:
    """Rows [m, n] with mean 0 and variance 1, and 0 where missing."""
    counts = np.maximum((~np.isnan(values)).sum(axis=1, keepdims=True), 1)
    gaps = np.nan_to_num(values - np.nansum(values, axis=1, keepdims=True) / counts)
    spreads = np.sqrt((gaps**2).sum(axis=1, keepdims=True) / counts)
    return gaps / np.where(spreads > 0, spreads, 1.0)
