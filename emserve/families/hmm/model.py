"""A hidden Markov model of any emission:  p(x, z) = π(z_1) Π_t A(z_(t-1), z_t) Π_t f(x_t; θ_(z_t)).

Its EM is the Baum–Welch algorithm, whose E-step is forward–backward (Rabiner, 1989).
A probability of exactly 0 in π or A is part of the structure and stays. Every other is kept above a tiny floor,
so no estimate ever turns into such a zero, and a refit on new data can still raise it.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from emserve.distributions.probabilities import ChainProbabilities
from emserve.em.component import Component
from emserve.em.data import Rows
from emserve.errors import Notice
from emserve.families.composition import Composition
from emserve.families.hmm import forecast, paths
from emserve.families.hmm.emission_cache import UniqueRows, cache_for, pack_emitted
from emserve.families.hmm.forward_backward import Chain, forward_backward, infer_states
from emserve.families.hmm.initialization import HmmInitializer
from emserve.families.hmm.packed_sequences import pack_sequences
from emserve.families.hmm.semirings import LogSumProduct, ScaledSumProduct, Semiring
from emserve.numerics import arrays, simplex
from emserve.numerics.arrays import Array, Parameters, Statistics, Sums
from emserve.search.family import Forecast

UNBUFFERED = 128  # numpy copies rows shorter than its buffer, which doubles the cost of a step
NEGLIGIBLE_COUNT = 0.05
IMPOSSIBLE = -1e300  # stands for log 0 in JSON


@dataclass(frozen=True)
class MarkovBlock:
    chain: Chain
    emitted: UniqueRows | list[Any]


class HiddenMarkov(Composition):
    unit = "sequence"
    sample_windows = 40

    def __init__(self, emission: Component, fixed: frozenset[str] = frozenset()) -> None:
        k = emission.n_components
        initial = ChainProbabilities("initial", "initial_counts", (k,), fixed)
        transitions = ChainProbabilities("transitions", "transition_counts", (k, k), fixed, axes=(0, 1))
        super().__init__([initial, transitions], emission)
        self.row_factor, self.make_initializer = emission, HmmInitializer
        # Forward–backward takes hundreds of calls, however few the rows.
        self.cost = self.cost.plus(4 * k, 25 * k + k * k / 4 + 20, 80_000)
        self._chunk_rows = max(super().block_rows // 2, 2048)

    @property
    def block_rows(self) -> int:
        """The more sequences and runs go side by side, the fewer calls a row costs."""
        return min(16 * super().block_rows, 2**16)

    def unit_bytes(self, n_rows: int, sample: Rows) -> float:
        return 8 * n_rows * (5 * self.n_components + 2 * len(self.variables) + 20)

    def pack(self, rows: Rows) -> MarkovBlock:
        assert rows.lengths is not None
        sequences, n = pack_sequences(rows.lengths, self.n_components), len(rows)
        size = -(-n // -(-n // self._chunk_rows))
        chunks = [slice(first, min(first + size, n)) for first in range(0, n, size)]
        chain = Chain(sequences, rows.weights[sequences.rows], chunks)
        return MarkovBlock(chain, pack_emitted(self.emission, rows, chain))

    def prepare(self, parameters: Parameters) -> tuple[Parameters, Any]:
        return parameters, self.prepare_rows(parameters)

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

    def diagnose(self, statistics: Statistics, parameters: Parameters) -> list[Notice]:
        notices = super().diagnose(statistics, parameters)
        unused = statistics["sizes"][0] < NEGLIGIBLE_COUNT
        if unused.any():
            detail = f"No row is in {_named(unused)}, so the data says nothing of it. Use fewer components."
            notices.append(Notice("unused_state", detail))
        # Where structural zeros leave a state only one successor, there is nothing to estimate.
        has_choice = (parameters["transitions"][0] > 0).sum(axis=1) > 1
        final = (statistics["transition_counts"][0].sum(axis=1) < NEGLIGIBLE_COUNT) & has_choice & ~unused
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
        """States are told apart by their emissions alone."""
        if emitting := {name: value for name, value in reference.items() if name in self.emission.specs}:
            return super().distances(parameters, emitting)
        return 1 - np.eye(self.n_components)

    def infer(self, parameters: Parameters, rows: Rows) -> dict[str, Array]:
        return self._states(parameters, rows, path=True)

    def smoothed(self, parameters: Parameters, rows: Rows) -> Array:
        """[K, n] each state's probability given the whole sequence."""
        return self._states(parameters, rows, path=False)["probabilities"].T

    def _states(self, parameters: Parameters, rows: Rows, path: bool) -> dict[str, Array]:
        block, emitting, transitions = (
            self.pack(rows),
            self.prepare_rows(parameters),
            parameters["transitions"],
        )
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

    def one_step_means(self, parameters: Parameters, rows: Rows, fields: dict[str, Array]) -> Array:
        if "mean" in fields:  # of a response, which is the last variable
            return np.vstack(
                [np.full_like(rows.values[:-1], np.nan), fields["mean"] - self.variables[-1].centre]
            )
        predicted = np.roll(fields["filtered_probabilities"], 1, axis=0) @ parameters["transitions"][0]
        predicted[rows.first_rows] = parameters["initial"][0]
        return (predicted @ self.component_means(parameters)).T

    def impute(self, parameters: Parameters, rows: Rows) -> Array:
        return self.emission.impute(parameters, self.emission.pack(rows), self.smoothed(parameters, rows))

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
            },
            *super().tables(parameters),
        ]


def _named(states: Array) -> str:
    return f"state{'s' * int(states.sum() > 1)} {', '.join(map(str, np.flatnonzero(states)))}"
