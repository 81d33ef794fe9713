"""Hidden Markov models of many data sets in one batch. Each step of forward–backward advances all the runs.

The runs lie side by side, so arrays are [n, K, S]. A data set's sequences follow each other, and messages begin anew
at each first step. The padding of a short data set is sequences of one step, without weight.
"""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from scipy.ndimage import uniform_filter1d

from emserve.em.data import Rows
from emserve.em.many_densities import Accumulate, Densities
from emserve.families.hmm import predict
from emserve.families.hmm.base import MarkovModel
from emserve.families.hmm.initialization import WINDOWS, guessed_chain
from emserve.families.hmm.semirings import ScaledSumProduct
from emserve.families.hmm.transitions import SumsOfMessages
from emserve.families.many_compositions import ManyCompositions
from emserve.model.family import Start
from emserve.model.many_passes import spans
from emserve.model.results import RowResults
from emserve.model.starts.many_partitions import ManyPoints
from emserve.numerics import arrays, cancellation
from emserve.numerics.arrays import Array, Parameters, Sums

NUMBERS_AT_ONCE = 2**20
# Nanoseconds: of a step of all the runs; of the calls of a data set's own E-step; and what that adds to each row.
STEP_COST, CALLS_COST, ROW_COST = 12_000, 700_000, 150
# How each start looks at the rows, and which of the partitions of `ManyPoints` it takes.
GUESSES = (
    *(("values", 0), ("values", 1), ("short", 0), ("long", 0)),
    *(("values", 2), ("short", 1), ("values", 3), ("long", 1)),
)


class _Messages(NamedTuple):
    filtered: Array  # α_t, which adds up to 1
    smoothed: Array  # γ_t
    onward: Array  # v_t, on the scale on which ξ_t(i, j) = α_t(i) A_ij v_(t+1)(j). It is 0 at a first step
    log_density: Array  # [n, S] of each step, given those before it


class ManyChains(ManyCompositions):
    """For a first state without covariates."""

    family: MarkovModel

    def __init__(self, families: Sequence[MarkovModel], rows: Sequence[Rows]) -> None:
        self._steps = [families[0].lags.steps(each) for each in rows]
        super().__init__(families, rows, [each.rows for each in self._steps])
        self._is_first = np.ones(self.weights.shape, dtype=bool)
        for is_first, steps in zip(self._is_first, self._steps, strict=True):
            is_first[: len(steps.rows)] = False
            is_first[steps.rows.first_rows] = True
        leaving = self.weights * ~np.roll(self._is_first, -1, axis=1)
        self._leaving = self.family.transitions.pack_many(self.padded, leaving)
        self.rows_of_steps = [each.row_of for each in self._steps]
        self._points_of = cache(self._make_points)

    def _are_together(self, parameters: Parameters, sets: Array) -> Array:
        """[S] the runs that go side by side. The family's own recursions serve the others.

        Those are exact where a transition is as good as impossible, and quicker for a few long sequences.
        """
        transitions = self.family.transitions
        least = transitions.least_of_runs(transitions.own(parameters), self._leaving, sets)
        is_exact = least >= ScaledSumProduct.LEAST_TRANSITION
        n = self.weights.shape[1]
        in_turn = len(np.unique(sets[is_exact])) * CALLS_COST + is_exact.sum() * n * ROW_COST
        return np.asarray(is_exact & (n * STEP_COST < in_turn))

    def e_step(self, parameters: Parameters, sets: Array) -> Sums:
        together = self._are_together(parameters, sets)
        parts = [
            e_step(arrays.take(parameters, runs), sets[runs])
            for e_step, runs in ((self._e_step, together), (super().e_step, ~together))
            if runs.any()
        ]
        return arrays.take(arrays.join(parts), np.argsort(np.argsort(~together, kind="stable")))

    def _e_step(self, parameters: Parameters, sets: Array) -> Sums:
        parts = []
        for runs in spans(sets, self.family.n_components * self.weights.shape[1], NUMBERS_AT_ONCE):
            parts.append(self._sums(arrays.take(parameters, runs), sets[runs]))
        return arrays.join(parts)

    def _sums(self, parameters: Parameters, sets: Array) -> Sums:
        densities = self.densities.at(parameters, sets)
        found, accumulators, of_transitions = self._messages(parameters, sets, densities)
        weights = np.ascontiguousarray(self.weights[sets].T)[:, None]
        posterior = np.multiply(found.smoothed, weights, out=found.smoothed)
        onward = np.multiply(found.onward, weights, out=found.onward)
        firsts = np.einsum("tks,st->sk", posterior, self._is_first[sets].astype(float))
        of_spans = [
            accumulate(np.ascontiguousarray(posterior[..., span].T)) for span, accumulate in accumulators
        ]
        return densities.finish(arrays.join(of_spans)) | {
            "log_likelihood": np.einsum("ts,ts->s", found.log_density, weights[:, 0]),
            "sizes": posterior.sum(axis=0).T,
            "initial_counts": firsts * (parameters["initial"] > 0),
            **self.family.transitions.named(of_transitions(found.filtered, onward)),
        }

    def _messages(
        self, parameters: Parameters, sets: Array, densities: Densities
    ) -> tuple[_Messages, list[tuple[slice, Accumulate]], SumsOfMessages]:
        n = self.weights.shape[1]
        relative = np.empty((n, self.family.n_components, len(sets)))
        log_maxima = np.empty((n, len(sets)))
        is_first = self._is_first[sets]
        log_initial = np.log(parameters["initial"])[..., None]
        accumulators = []
        for span in self.spans(sets):
            scores, accumulate = densities.of_span(span)
            np.add(scores, log_initial[span], out=scores, where=is_first[span, None])
            peaks = scores.max(axis=1)
            scores -= peaks[:, None]
            np.maximum(scores, ScaledSumProduct.LEAST_LOG_DENSITY, out=scores)
            relative[..., span] = np.exp(scores, out=scores).T
            log_maxima[:, span] = peaks.T
            accumulators.append((span, accumulate))
        transitions = self.family.transitions
        matrices, of_transitions = transitions.along_runs(transitions.own(parameters), self._leaving, sets)
        found = _forward_backward(
            np.broadcast_to(matrices, (n, *matrices.shape[1:])), relative, np.ascontiguousarray(is_first.T)
        )
        return found._replace(log_density=found.log_density + log_maxima), accumulators, of_transitions

    def infer(self, parameters: Parameters, sets: Array) -> list[RowResults]:
        if not self._are_together(parameters, sets).all():
            return super().infer(parameters, sets)
        found = self._messages(parameters, sets, self.densities.at(parameters, sets))[0]
        results = []
        for run, number in enumerate(sets.tolist()):
            steps = self._steps[number]
            n = len(steps.rows)
            last_rows = np.append(steps.rows.first_rows[1:], n) - 1
            log_filtered = np.log(found.filtered[last_rows, :, run])
            of_steps = RowResults(
                probabilities=found.smoothed[:n, :, run],
                filtered_probabilities=found.filtered[:n, :, run],
                log_density=found.log_density[:n, run],
                carried=predict.final_states(self.family, log_filtered, steps.rows, last_rows),
            )
            own = arrays.take(parameters, slice(run, run + 1))
            results.append(predict.of_rows(self.family, own, self.rows[number], steps, of_steps))
        return results

    # Starting values

    def _make_points(self, features: str) -> ManyPoints:
        if features == "values":
            return self.points
        centred = self.embedded - self.embedded.mean(axis=-1, keepdims=True)
        averaged = self.family.make_initializer.to_average(centred.swapaxes(0, 1)).swapaxes(0, 1)
        return ManyPoints(uniform_filter1d(averaged, WINDOWS[features]), self.weights)

    def points_for(self, start: Start) -> ManyPoints:
        return self._points_of(GUESSES[start.number % len(GUESSES)][0])

    def partitions(self, start: Start) -> Array:
        cycles, turn = divmod(start.number, len(GUESSES))
        return self.points_for(start).partitions(
            self.family.n_components, GUESSES[turn][1] + 2 * cycles, start.rng
        )

    def latent_start(self, guesses: Array, sets: Array) -> Parameters:
        initial, transitions = guessed_chain(guesses, self.weights[sets, None], self._is_first[sets, None])
        factor = self.family.transitions
        return {"initial": initial} | factor.named(factor.constant(transitions))


def _forward_backward(transitions: Array, densities: Array, is_first: Array) -> _Messages:
    """From A [n, K, K, S] of the step from each row. It overwrites the densities.

    At first steps, those include the initial distribution.
    """
    has_first = np.asarray(is_first.any(axis=1))
    filtered = np.empty_like(densities)
    scales = np.empty(is_first.shape)
    for t, message in enumerate(filtered):
        cancellation.check()
        if t:
            np.einsum("ijs,is->js", transitions[t - 1], filtered[t - 1], out=message)
        if has_first[t]:
            np.copyto(message, 1.0, where=is_first[t])
        message *= densities[t]
        message /= np.add.reduce(message, out=scales[t])

    onward = np.multiply(densities, (~is_first / scales)[:, None], out=densities)
    backward = np.ones_like(densities)
    for t in range(len(densities) - 1, 0, -1):
        onward[t] *= backward[t]
        np.einsum("ijs,js->is", transitions[t - 1], onward[t], out=backward[t - 1])
        if has_first[t]:
            backward[t - 1] += is_first[t]
    return _Messages(filtered, np.multiply(backward, filtered, out=backward), onward, np.log(scales))
