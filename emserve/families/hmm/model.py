"""A hidden Markov model of any emission:  p(x, z) = π(z_1) Π_t A(z_(t-1), z_t) Π_t f(x_t; θ_(z_t)).

A probability of exactly 0 in π or A is part of the structure and stays. Every other is kept above a tiny floor,
so no estimate ever turns into such a zero, and a refit on new data can still raise it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from emserve.em.data import Rows
from emserve.em.emission import Emission
from emserve.em.parameters import ParameterSpec, parse_parameters, refuse_unknown
from emserve.errors import Notice
from emserve.families.hmm import forecast, paths
from emserve.families.hmm.emission_cache import UniqueRows, cache_for, pack_emitted
from emserve.families.hmm.forward_backward import Chain, forward_backward, infer_states
from emserve.families.hmm.initialization import HmmInitializer, guessed_chain
from emserve.families.hmm.packed_sequences import pack_sequences
from emserve.families.hmm.semirings import LogSumProduct, ScaledSumProduct, Semiring
from emserve.numerics import arrays, simplex
from emserve.numerics.arrays import Array, Parameters, Statistics, Sums, weighted_log
from emserve.search import partitions
from emserve.search.family import Family, Forecast, Start, block_rows_for

UNBUFFERED = 128  # numpy copies rows shorter than its buffer, which doubles the cost of a step
NEVER = 0.05  # an expected count below this is as good as none
IMPOSSIBLE = -1e300  # stands for log 0 in JSON


@dataclass(frozen=True)
class MarkovBlock:
    chain: Chain
    emitted: UniqueRows | list[Any]


class HiddenMarkov(Family):
    unit = "sequence"
    sample_windows = 40

    def __init__(self, emission: Emission) -> None:
        k = emission.n_components
        self.emission = emission
        self.variables = emission.variables
        self.n_components = k
        self.fixed = emission.fixed
        self._chain_specs = {
            "initial": ParameterSpec((k,), "simplex", k - 1),
            "transitions": ParameterSpec((k, k), "simplex", k * (k - 1), component_axes=(0, 1)),
        }
        self.specs = {**self._chain_specs, **emission.specs}
        # The more sequences and starts go abreast, the fewer calls a row costs.
        self.block_rows = min(16 * block_rows_for(emission.row_width + 4 * k), 2**16)
        self._chunk_rows = max(block_rows_for(emission.row_width + 4 * k) // 2, 2048)
        self.row_cost = emission.row_cost + 25 * k + k * k / 4 + 20
        self.step_cost = emission.step_cost + 80_000  # a sweep takes hundreds of calls, however few the rows
        self.row_bytes = 8 * (5 * k + 2 * len(self.variables) + 20)
        self.unimodal = k == 1 and emission.unimodal

    def pack(self, rows: Rows) -> MarkovBlock:
        assert rows.lengths is not None
        sequences, n = pack_sequences(rows.lengths, self.n_components), len(rows)
        size = -(-n // -(-n // self._chunk_rows))
        chunks = [slice(first, min(first + size, n)) for first in range(0, n, size)]
        chain = Chain(sequences, rows.weights[sequences.rows], chunks)
        return MarkovBlock(chain, pack_emitted(self.emission, rows, chain))

    def initialize(self, rows: Rows, starts: Sequence[Start]) -> Parameters:
        return self._fit_to(
            rows, starts, HmmInitializer(self.emission.embed(rows), rows, self.n_components).partition
        )

    def split_and_merge(self, rows: Rows, optimum: Parameters, starts: Sequence[Start]) -> Parameters | None:
        if self.n_components == 1:
            return None
        smoothed = self._states(optimum, rows, path=False)["probabilities"].T
        scores = self.emission.evaluate(self._emitting(optimum), self.emission.pack(rows))[0][0]
        scores += np.log(0.9 * smoothed + 0.1 * smoothed.mean(axis=1, keepdims=True) + 1e-300)
        guesser = HmmInitializer(self.emission.embed(rows), rows, self.n_components)
        return self._fit_to(rows, starts, guesser.moves(scores))

    def _fit_to(self, rows: Rows, starts: Sequence[Start], partition: partitions.Partition) -> Parameters:
        emitted, fitted = self.emission.pack(rows), []
        for guesses in partitions.in_batches(partition, starts, self._chunk_rows // len(rows)):
            initial, transitions = guessed_chain(rows, guesses)
            emitting = self.emission.fit_to(rows, emitted, guesses)
            del emitting["sizes"]
            fitted.append({"initial": initial, "transitions": transitions, **emitting})
        return arrays.join(fitted)

    def project(self, parameters: Parameters) -> Parameters:
        free = {name: parameters[name] for name in self._chain_specs if name not in self.fixed}
        floored = {name: simplex.raise_to_floor(value, possible=value > 0) for name, value in free.items()}
        return {**parameters, **floored, **self.emission.project(parameters)}

    def _emitting(self, parameters: Parameters) -> Any:
        return self.emission.prepare(parameters, np.zeros(parameters["initial"].shape))

    def prepare(self, parameters: Parameters, source: Parameters | None = None) -> tuple[Parameters, Any]:
        return parameters, self._emitting(parameters)

    def e_step(self, prepared: tuple[Parameters, Any], block: MarkovBlock) -> Sums:
        sums, inexact = self._e_step(ScaledSumProduct, prepared, block)
        if inexact.any():
            exact, _ = self._e_step(LogSumProduct, self.prepare(arrays.take(prepared[0], inexact)), block)
            sums = {name: value.copy() for name, value in sums.items()}
            for name, value in exact.items():
                sums[name][inexact] = value
        return sums

    def _e_step(
        self, semiring: type[Semiring], prepared: tuple[Parameters, Any], block: MarkovBlock
    ) -> tuple[Sums, Array]:
        (parameters, emitting), chain = prepared, block.chain
        cache, initial = cache_for(self.emission, emitting, chain, block.emitted), parameters["initial"]
        with np.errstate(all="ignore"):  # which also restores the size of the buffer
            np.setbufsize(UNBUFFERED)
            densities, peaks = cache.densities(semiring, np.log(initial)[..., None])
            sums, inexact = forward_backward(
                semiring(parameters["transitions"]), chain, densities, peaks, cache.accumulate_chunk
            )
        sums["initial_counts"] *= initial > 0
        return cache.finish(sums), inexact

    def finalize_statistics(self, parameters: Parameters, sums: Sums) -> Statistics:
        own = {name: sums[name] for name in ("log_likelihood", "initial_counts", "transition_counts")}
        return {**own, **self.emission.finalize_statistics(parameters, sums)}

    def m_step(self, statistics: Statistics, previous: Parameters) -> Parameters:
        chain = {
            name: previous[name]
            if name in self.fixed
            else simplex.floored_shares(statistics[counts], previous[name], possible=previous[name] > 0)
            for name, counts in (("initial", "initial_counts"), ("transitions", "transition_counts"))
        }
        return {**chain, **self.emission.m_step(statistics, previous)}

    def expected_log_joint(self, statistics: Statistics, parameters: Parameters) -> Array:
        return (
            weighted_log(statistics["initial_counts"], parameters["initial"]).sum(axis=1)
            + weighted_log(statistics["transition_counts"], parameters["transitions"]).sum(axis=(1, 2))
            + self.emission.expected_log_density(statistics, parameters)
        )

    def degenerate(self, statistics: Statistics, parameters: Parameters) -> Array:
        return self.emission.degenerate(statistics, parameters)

    def diagnose(self, statistics: Statistics, parameters: Parameters) -> list[Notice]:
        notices = self.emission.diagnose(statistics, parameters)
        unused = statistics["sizes"][0] < NEVER
        if unused.any():
            detail = f"No row is in {_named(unused)}, so the data says nothing of it. Use fewer components."
            notices.append(Notice("unused_state", detail))
        # Where the structure leaves one way on, there is nothing to estimate.
        has_choice = (parameters["transitions"][0] > 0).sum(axis=1) > 1
        final = (statistics["transition_counts"][0].sum(axis=1) < NEVER) & has_choice & ~unused
        if final.any() and "transitions" not in self.fixed:
            detail = (
                f"Only the last rows of sequences are in {_named(final)}, so the data does not determine the "
                "transitions from there, and forecasts that rest on them are guesses. Use longer sequences, "
                "or fewer components."
            )
            notices.append(Notice("not_identified", detail))
        return notices

    def component_order_key(self, statistics: Statistics, parameters: Parameters) -> Array:
        return statistics["sizes"]

    def distances(self, parameters: Parameters, reference: Parameters) -> Array:
        """A state is known by what it emits."""
        if emitting := {name: value for name, value in reference.items() if name in self.emission.specs}:
            return super().distances(parameters, emitting)
        return 1 - np.eye(self.n_components)

    def export(self, parameters: Parameters) -> dict[str, Any]:
        chain = {name: parameters[name][0].tolist() for name in self._chain_specs}
        return {**chain, **self.emission.export(parameters)}

    def parse(self, given: dict[str, Any]) -> Parameters:
        refuse_unknown(given, [*self._chain_specs, *self.emission.public_names])
        return {**parse_parameters(self._chain_specs, given), **self.emission.parse(given)}

    def resolve_fixed(self, name: str) -> list[str]:
        return [name] if name in self._chain_specs else self.emission.resolve_fixed(name)

    def infer(self, parameters: Parameters, rows: Rows) -> dict[str, Array]:
        return self._states(parameters, rows, path=True)

    def _states(self, parameters: Parameters, rows: Rows, path: bool) -> dict[str, Array]:
        block, emitting, transitions = self.pack(rows), self._emitting(parameters), parameters["transitions"]
        sequences = block.chain.sequences
        log_initial = np.log(parameters["initial"])[..., None]
        if (carried := rows.carried.get("carried_log_filtered")) is not None:
            ahead = LogSumProduct(transitions).propagate(
                np.where(carried <= IMPOSSIBLE, -np.inf, carried).T[None]
            )
            log_initial = np.where(np.isnan(carried[:, 0]), log_initial, ahead)
        cache = cache_for(self.emission, emitting, block.chain, block.emitted)
        log_densities, peaks = cache.densities(LogSumProduct, log_initial)
        del cache
        # A row whose density overflows must not take the others with it, so that the refusal can name it.
        broken = ~np.isfinite(peaks[0])
        log_densities[..., broken] = 0
        fields = {"label": paths.viterbi(transitions, log_densities, sequences)} if path else {}
        found = infer_states(transitions, log_densities, sequences)
        del log_densities
        found.smoothed[:, broken] = np.nan
        last = np.maximum(found.log_filtered[:, sequences.last_index].T, IMPOSSIBLE)
        if broken.any():
            last[np.logical_or.reduceat(sequences.in_row_order(broken), rows.first_rows)] = np.nan
        return {
            **fields,
            "probabilities": sequences.in_row_order(found.smoothed.T),
            "filtered_probabilities": sequences.in_row_order(
                np.exp(found.log_filtered, out=found.log_filtered).T
            ),
            "log_density": sequences.in_row_order(found.log_density + peaks[0]),
            "carried_log_filtered": last,
        }

    def impute(self, parameters: Parameters, rows: Rows) -> Array:
        smoothed = self._states(parameters, rows, path=False)["probabilities"]
        return self.emission.impute(parameters, self.emission.pack(rows), smoothed.T)

    def sample(self, parameters: Parameters, n: int, rng: np.random.Generator) -> Rows:
        states = paths.random_path(parameters["initial"][0], parameters["transitions"][0], n, rng)
        return Rows(self.emission.sample(parameters, states, rng), np.ones(n), lengths=np.array([n]))

    def forecast(
        self, parameters: Parameters, carried: dict[str, Array], steps: int, coverage: float
    ) -> Forecast:
        ahead = forecast.states_ahead(
            np.exp(carried["carried_log_filtered"]), parameters["transitions"][0], steps
        )
        return forecast.mixture_forecast(self.emission, parameters, ahead, coverage)

    def component_means(self, parameters: Parameters) -> Array:
        return self.emission.component_means(parameters)

    def tables(self, parameters: Parameters) -> list[dict[str, Any]]:
        transitions, states = parameters["transitions"][0], range(self.n_components)
        leaving = np.where(np.eye(len(states), dtype=bool), 0, transitions).sum(axis=1)
        stays = [float(1 / p) if p > len(states) * simplex.PROBABILITY_FLOOR else None for p in leaving]
        return [
            {
                "title": "Transitions",
                "columns": ["state", "initial", *(f"to {k}" for k in states), "mean stay in steps"],
                "rows": [
                    [str(k), float(parameters["initial"][0, k]), *transitions[k].tolist(), stays[k]]
                    for k in states
                ],
            }
        ]


def _named(states: Array) -> str:
    return f"state{'s' * int(states.sum() > 1)} {', '.join(map(str, np.flatnonzero(states)))}"
