"""The state that a sequence begins in: one distribution, or a multinomial logit on the covariates of its first step.

Its logarithms, and the first steps' weighted posterior, are [S, K, sequences]. Constant logarithms are [S, K, 1].
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from emserve.distributions.multinomial_logit import LogitBlock, MultinomialLogit
from emserve.distributions.probabilities import ChainProbabilities
from emserve.em.component import Accumulate
from emserve.em.data import Rows, Variable
from emserve.numerics.arrays import Array, Parameters, batch_size


class ConstantFirstState(ChainProbabilities):
    def __init__(self, k: int) -> None:
        super().__init__("initial", "initial_counts", (k,))

    def pack_firsts(self, steps: Rows) -> None:
        return None

    def at_firsts(self, parameters: Parameters, firsts: Any) -> tuple[Array, Accumulate]:
        """The logarithms, and the function that takes the posterior."""
        initial = parameters[self.name]
        return np.log(initial)[..., None], lambda posterior: {
            self.counts: posterior.sum(axis=-1) * (initial > 0)
        }

    def constant(self, probabilities: Array) -> Parameters:
        return {self.name: probabilities}

    def average(self, parameters: Parameters) -> Array:
        return parameters[self.name]


class LogitFirstState(MultinomialLogit):
    def __init__(self, covariates: Sequence[Variable], places: Sequence[int], k: int) -> None:
        super().__init__("membership", "initial", covariates, places, (k,))
        self._n_covariates = len(covariates)

    def pack_firsts(self, steps: Rows) -> LogitBlock:
        """Steps that a forecast or a sample makes up may have no covariates, and then get the average."""
        firsts = replace(steps, values=steps.values[:0]).select(steps.first_rows)
        if firsts.covariates is None or len(firsts.covariates) < self._n_covariates:
            firsts = replace(firsts, covariates=np.full((self._n_covariates, len(firsts)), np.nan))
        return self.pack(firsts)

    def at_firsts(self, parameters: Parameters, firsts: Any) -> tuple[Array, Accumulate]:
        return self.log_density(self.prepare(parameters, np.zeros((batch_size(parameters), 1))), firsts)

    def average(self, parameters: Parameters) -> Array:
        return parameters["average"]


FirstState = ConstantFirstState | LogitFirstState
