"""A chain's transitions: one matrix, or a multinomial logit from each state on the covariates of the row it leaves.

log A, and the expected steps ξ, are [S, from, to] for one matrix and [S, from, to, n] for the logits.
A missing covariate counts as its mean, or as all of its levels in equal parts. The step is then a logit like any other.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from emserve.distributions.multinomial_logit import LogitBlock, MultinomialLogit
from emserve.distributions.probabilities import ChainProbabilities
from emserve.em.component import Accumulate
from emserve.em.data import Rows, Variable
from emserve.em.many_densities import by_set
from emserve.families.hmm.forward_backward import Chain
from emserve.numerics.arrays import LOG_TINY, Array, Parameters, Statistics, Sums, batch_size
from emserve.numerics.threads import parallel_map

# From α and the weighted v [n, K, S], for which ξ_t(i, j) = α_t(i) A_ij v_(t+1)(j).
SumsOfMessages = Callable[[Array, Array], Sums]


class ConstantTransitions(ChainProbabilities):
    covariates: Sequence[Variable] = ()

    def __init__(self, k: int) -> None:
        super().__init__("transitions", "transition_counts", (k, k), axes=(0, 1))

    def pack_chain(self, rows: Rows, chain: Chain) -> list[Any]:
        """What each chunk of places needs."""
        return [None] * len(chain.chunks)

    def along_chain(self, parameters: Parameters, chunks: list[Any]) -> tuple[Array, list[Accumulate]]:
        """log A by place, and for each chunk the function that takes its ξ."""
        return self.logs(parameters, None), [lambda pairs: {self.counts: pairs}] * len(chunks)

    def pack_many(self, rows: Rows, weights: Array) -> None:
        """For data sets that lie end to end, with the weights [G, n] of the steps that leave their rows."""
        return

    def least_of_runs(self, parameters: Parameters, block: Any, sets: Array) -> Array:
        """[S] a lower bound of each run's probabilities."""
        return np.asarray(parameters[self.name].min(axis=(1, 2)))

    def along_runs(self, parameters: Parameters, block: Any, sets: Array) -> tuple[Array, SumsOfMessages]:
        """A [1, K, K, S] where each run has a data set of its own, and what gives the sums."""
        matrices = parameters[self.name]

        def sums(before: Array, after: Array) -> Sums:
            return {self.counts: np.einsum("tis,tjs->sij", before[:-1], after[1:]) * matrices}

        return np.ascontiguousarray(np.moveaxis(matrices, 0, -1))[None], sums

    def logs(self, parameters: Parameters, covariates: Array | None) -> Array:
        return np.log(parameters[self.name])

    def constant(self, probabilities: Array) -> Parameters:
        return {self.name: probabilities}

    def average(self, parameters: Parameters) -> Array:
        return parameters[self.name]

    def departures(self, statistics: Statistics) -> Array:
        """[S, K] the expected number of steps from each state."""
        return statistics[self.counts].sum(axis=-1)


class LogitTransitions(MultinomialLogit):
    """The average is of the whole matrices of all steps, whichever state each step was taken from."""

    def __init__(self, covariates: Sequence[Variable], k: int) -> None:
        super().__init__("transition", "transitions", covariates, range(len(covariates)), (k, k))
        self.covariates = covariates
        self.cost = self.cost.plus(4 * k * k, 20 * k * k)  # the recursions, with a matrix for each row

    def _terms(self, covariates: Array) -> Array:
        return self.design.matrix(covariates[self.places], averages_levels=True)

    def pack(self, rows: Rows) -> LogitBlock:
        assert rows.covariates is not None
        return LogitBlock(self._terms(rows.covariates), np.ones(len(rows), dtype=bool))

    def pack_chain(self, rows: Rows, chain: Chain) -> list[tuple[LogitBlock, Array]]:
        """With the weights of the steps, of which none leaves a last row."""
        sequences = chain.sequences
        cells = replace(rows, values=rows.values[:0])
        weights = chain.weights * (sequences.following < len(rows))
        return [(self.pack(cells.select(sequences.rows[chunk])), weights[chunk]) for chunk in chain.chunks]

    def along_chain(self, parameters: Parameters, chunks: list[Any]) -> tuple[Array, list[Accumulate]]:
        found = parallel_map(lambda chunk: self._evaluated(parameters, *chunk), chunks)
        logs, accumulators = zip(*found, strict=True)
        return np.concatenate(logs, axis=-1) if len(logs) > 1 else logs[0], list(accumulators)

    def _evaluated(
        self, parameters: Parameters, block: LogitBlock, weights: Array
    ) -> tuple[Array, Accumulate]:
        logs, accumulate = self.log_density(
            self.prepare(parameters, np.zeros((batch_size(parameters), 1, 1))), block
        )

        def with_average(pairs: Array) -> Sums:
            sums = accumulate(pairs)
            if "expected" in sums:
                sums["observed"] = sums["expected"] = np.matvec(np.exp(np.maximum(logs, LOG_TINY)), weights)
            return sums

        return logs, with_average

    def pack_many(self, rows: Rows, weights: Array) -> tuple[Array, Array, Array]:
        """The terms [G, 1, p, n], their largest sizes [G, 1, 1, p], and the weights [G, 1, n]."""
        x = np.ascontiguousarray(by_set(self.pack(rows).x, len(weights)))[:, None]
        return x, abs(x).max(axis=-1)[:, None], weights[:, None]

    def least_of_runs(self, parameters: Parameters, block: Any, sets: Array) -> Array:
        largest_logit = np.vecdot(abs(parameters["coefficients"]), block[1][sets]).max(axis=(1, 2))
        return np.asarray(np.exp(-2 * largest_logit) / self.n_components)

    def along_runs(self, parameters: Parameters, block: Any, sets: Array) -> tuple[Array, SumsOfMessages]:
        """A [n, K, K, S], of the step from each row."""
        x, _, weights = block
        logs, accumulate = self._evaluated(
            parameters, LogitBlock(x[sets], np.ones(1, dtype=bool)), weights[sets]
        )
        matrices = np.exp(logs)

        def sums(before: Array, after: Array) -> Sums:
            # A data set's first row has v = 0, which rolls round to its last.
            return accumulate(before.T[:, :, None] * matrices * np.roll(after, -1, axis=0).T[:, None])

        return np.ascontiguousarray(matrices.transpose(3, 1, 2, 0)), sums

    def logs(self, parameters: Parameters, covariates: Array | None) -> Array:
        assert covariates is not None
        return self.probabilities(parameters["coefficients"], self._terms(covariates))[1]

    def average(self, parameters: Parameters) -> Array:
        return parameters["average"]

    def departures(self, statistics: Statistics) -> Array:
        return statistics["counts"]


Transitions = ConstantTransitions | LogitTransitions
