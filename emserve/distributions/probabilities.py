"""Categorical distributions of latent variables: mixing weights, a chain's initial state and its transitions.

The M-step is the expected counts' shares, above a tiny floor, so that no estimate ever becomes an exact 0.
"""

from typing import Any

import numpy as np

from emserve.em.component import Accumulate, Component
from emserve.em.parameters import ParameterSpec, bad_init
from emserve.em.prior import Prior
from emserve.numerics import simplex
from emserve.numerics.arrays import Array, Parameters, Statistics, Sums


class Probabilities(Component):
    """One table [K, …] that sums to 1 along its last axis. The model's E-step gives the expected `counts`."""

    varies_by_row = False
    takes_prior_by_run = True
    keeps_zeros = False  # whether a given 0 is part of the model's structure
    pseudo_counts: Array | None = None  # of the prior

    def __init__(self, name: str, counts: str, shape: tuple[int, ...], axes: tuple[int, ...] = (0,)) -> None:
        self.name = name
        self.counts = counts
        self.n_components = shape[-1]
        n_free = int(np.prod(shape[:-1])) * (shape[-1] - 1)
        self.specs = {name: ParameterSpec(shape, "simplex", n_free, component_axes=axes, identifies=False)}
        self.counted_specs = [name]

    def _possible(self, table: Array) -> Array | bool:
        return table > 0 if self.keeps_zeros else True

    def prepare(self, parameters: Parameters, offsets: Array) -> Array:
        return np.log(parameters[self.name]) + offsets

    def log_density(self, prepared: Array, block: Any) -> tuple[Array, Accumulate]:
        return prepared[..., None], lambda responsibilities: {}

    def finalize_statistics(self, parameters: Parameters, sums: Sums) -> Statistics:
        return {self.counts: sums[self.counts]}

    def expected_counts(self, statistics: Statistics, parameters: Parameters) -> Parameters:
        counts = statistics[self.counts]
        if self.pseudo_counts is not None:
            counts = counts + self.pseudo_counts * self._possible(parameters[self.name])
        return {self.name: counts}

    def m_step(self, statistics: Statistics, previous: Parameters) -> Parameters:
        table = previous[self.name]
        counts = self.expected_counts(statistics, previous)[self.name]
        return {self.name: simplex.floored_shares(counts, table, self._possible(table))}

    def use_prior(self, prior: Prior) -> None:
        """One count for each distribution in the table, spread evenly."""
        if prior.kind == "weak" and self.name not in self.fixed:
            self.pseudo_counts = np.full(size := self.specs[self.name].shape[-1], 1 / size)

    def log_prior(self, parameters: Parameters) -> Array:
        if self.pseudo_counts is None:
            return super().log_prior(parameters)
        counts = self.pseudo_counts * self._possible(parameters[self.name])
        return self.expected_log_density({self.counts: counts}, parameters)

    def expected_log_density(self, statistics: Statistics, parameters: Parameters) -> Array:
        terms = statistics[self.counts] * simplex.finite_log(parameters[self.name])
        return terms.reshape(len(terms), -1).sum(axis=1)

    def project(self, parameters: Parameters) -> Parameters:
        table = parameters[self.name]
        return {self.name: simplex.raise_to_floor(table, self._possible(table))}

    def pooled_estimate(self) -> Parameters:
        shape = self.specs[self.name].shape
        return {self.name: np.full((1, *shape), 1 / shape[-1])}


class MixingWeights(Probabilities):
    warns_only_if_degenerate = True

    def __init__(self, k: int) -> None:
        super().__init__("weights", "sizes", (k,))

    def parse(self, given: dict[str, Any]) -> Parameters:
        parameters = super().parse(given)
        if any((weights <= 0).any() for weights in parameters.values()):
            raise bad_init("weights", "must be positive: a component of weight 0 could never gain a row")
        return parameters


class ChainProbabilities(Probabilities):
    keeps_zeros = True
