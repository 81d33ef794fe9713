"""Cross-validation's folds: which rows each holds out, and E-steps on the rest for several folds at once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from emserve.blocks.dependence import row_hashes
from emserve.em.data import Rows
from emserve.em.generalized import e_step_function
from emserve.em.state import RunBatch
from emserve.fitting.context import FitContext
from emserve.fitting.e_step import Passes, used_rows
from emserve.model.classes import TakesRunWeights
from emserve.model.family import Family
from emserve.model.passes import Pass
from emserve.model.selection import Candidate
from emserve.numerics import arrays, cancellation
from emserve.numerics.arrays import Array, Sums
from emserve.prediction.predictor import steps_within

# Of a held-out row's weight, this much stays. A component whose rows are all held out then fades, where it would
# otherwise turn singular and end the refit at its start.
WEIGHT_LEFT = 1e-9


@dataclass(frozen=True)
class Folds:
    """By default, whole units are dealt to the folds at random."""

    count: int
    counts_rows: bool  # the weights are frequencies
    stretch: int = 0  # if not 0, runs of so many rows go to the folds in turn
    joins_copies: bool = False  # equal rows go to one fold

    def held_out(self, numbers: Array, rows: Rows, start: int, seed: int) -> Array:
        """[folds, n] the weight that each row has in each of these folds."""
        numbers = numbers[:, None]
        if self.stretch:
            weights = rows.weights * ((start + np.arange(len(rows))) // self.stretch % self.count == numbers)
            if rows.lengths is None:
                return weights
            # Each sequence's first rows are all that is known of the initial state, so they stay.
            return weights * (steps_within(rows.lengths) >= self.stretch)
        if self.joins_copies:
            return rows.weights * (row_hashes(rows.values) % self.count == numbers)
        rng = np.random.default_rng([seed, start])
        turns = (rng.permutation(len(rows.first_rows)) + rng.integers(self.count) - numbers) % self.count
        if rows.lengths is not None:
            turns = turns.repeat(rows.lengths, axis=1)
        if self.counts_rows:  # the rows that a weight stands for are dealt in turn
            return rows.weights // self.count + np.clip(rows.weights % self.count - turns, 0, 1)
        return rows.weights * (turns == 0)

    def without(self, number: int, rows: Rows, start: int, seed: int) -> Rows:
        """The rows that a fold's refit sees."""
        return self.left(rows, self.held_out(np.array([number]), rows, start, seed)[0])

    def left(self, rows: Rows, held_out: Array) -> Rows:
        """A stretch of a sequence turns blank, as its steps must stay."""
        if self.stretch and rows.lengths is not None:
            return replace(rows, values=np.where(held_out > 0, np.nan, rows.values))
        return replace(rows, weights=_weights_left(rows, held_out))


def _weights_left(rows: Rows, held_out: Array) -> Array:
    return rows.weights - (1 - WEIGHT_LEFT) * held_out


def shares_one_e_step(family: Family) -> bool:
    """Whether the folds can go through one E-step together, which costs little more than one of them."""
    return isinstance(family, TakesRunWeights) and not family.unit.is_grouped


def fold_passes(
    context: FitContext, candidate: Candidate, folds: Folds, numbers: Array
) -> Callable[[RunBatch], Sums]:
    """Gives the sums for a batch of refits' next pass. A run's number is its fold's place in `numbers`."""
    family = context.family(candidate)
    source = context.source()
    seed = context.options.seed
    if len(numbers) > 1 and shares_one_e_step(family):
        blocks = []
        for start, stop in pairwise(source.edges(family.block_rows).tolist()):
            rows = used_rows(family, source.rows(start, stop))
            weights = _weights_left(rows, folds.held_out(numbers, rows, start, seed))
            blocks.append((family.pack(rows), weights))
        return partial(_sums_in_one_batch, family, blocks)
    passes = [
        Passes.over_source(family, source, context.threads, (seed, partial(folds.without, number)))
        for number in numbers.tolist()
    ]
    return partial(_sums_in_turn, passes)


def _sums_in_one_batch(family: Family, blocks: Sequence[tuple[Any, Array]], runs: RunBatch) -> Sums:
    """The folds share their packed rows. Each block comes with its rows' weights [folds, n]."""
    assert isinstance(family, TakesRunWeights)
    size = max(family.block_rows // blocks[0][1].shape[1], 1)  # runs that fit the processor's cache
    batches = []
    for first in range(0, len(runs), size):
        cancellation.check()
        batch = slice(first, first + size)
        e_step = e_step_function(family, runs.proposal.theta[batch], runs.proposal.posterior_theta[batch])
        parts = []
        for block, of_folds in blocks:
            weights = of_folds[runs.number[batch]]
            parts.append(e_step(family.with_run_weights(block, weights)) | {"size": weights.sum(axis=1)})
        batches.append({name: np.sum([part[name] for part in parts], axis=0) for name in parts[0]})
    # No parameter changes the Jacobian, and no one sees a refit's likelihood.
    return {**arrays.join(batches), "log_jacobian": 0.0}


def _sums_in_turn(passes: Sequence[Passes], runs: RunBatch) -> Sums:
    theta, posterior_theta = runs.proposal.theta, runs.proposal.posterior_theta
    each = [
        passes[number].total(Pass(theta[place, None], posterior_theta[place, None]))
        for place, number in enumerate(runs.number.tolist())
    ]
    return arrays.join([{name: np.atleast_1d(value) for name, value in sums.items()} for sums in each])
