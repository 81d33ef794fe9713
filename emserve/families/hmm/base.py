"""The parts of a hidden Markov model, and how it packs steps: all that its predictions need of it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from emserve.distributions.regression.base import Regression
from emserve.em.component import Component
from emserve.em.data import Rows, Variable
from emserve.families.composition import Composition
from emserve.families.hmm.emission_cache import UniqueRows, pack_emitted
from emserve.families.hmm.first_state import ConstantFirstState, FirstState
from emserve.families.hmm.forward_backward import Chain
from emserve.families.hmm.initialization import HmmInitializer, NestedInitializer
from emserve.families.hmm.lags import Lags
from emserve.families.hmm.packed_sequences import pack_sequences
from emserve.families.hmm.transitions import ConstantTransitions, LogitTransitions, Transitions
from emserve.model.sequences import SequenceFamily


@dataclass(frozen=True)
class MarkovBlock:
    chain: Chain
    emitted: UniqueRows | list[Any]
    leaving: list[Any]  # each chunk, as the transitions want it
    firsts: Any  # the sequences' first steps, as the first state wants them


class MarkovModel(Composition, SequenceFamily):
    make_initializer: type[HmmInitializer]

    def __init__(
        self,
        emission: Component,
        covariates: Sequence[Variable] = (),
        lags: Lags | None = None,
        initializer: type[HmmInitializer] = HmmInitializer,
        first_state: FirstState | None = None,
        constants: Sequence[str] = (),
    ) -> None:
        """The transitions depend on the `covariates`, which come first among the rows'.

        With `lags`, the emission is of their variables. The `constants` have one value in each sequence.
        """
        k = emission.n_components
        self.first_state = first_state or ConstantFirstState(k)
        self.transitions: Transitions = (
            LogitTransitions(covariates, k) if covariates else ConstantTransitions(k)
        )
        super().__init__([self.first_state, self.transitions], emission)
        self.constants = constants
        self.carries_cells = bool(lags and lags.order)
        self.lags = lags or Lags(emission.variables)
        self.variables = self.lags.given_variables
        self.row_factor = emission
        self.make_initializer = initializer
        self.starts_from_any_partition = initializer is not NestedInitializer
        # Forward–backward takes hundreds of calls, however few the rows.
        self.cost = self.cost.plus(4 * k, 25 * k + k * k / 4 + 20, 80_000)
        self._chunk_rows = max(super().block_rows // 2, 2048)

    @property
    def block_rows(self) -> int:
        """The more sequences and runs go side by side, the fewer calls a row costs."""
        return min(16 * super().block_rows, 2**17)

    def pack_steps(self, rows: Rows) -> MarkovBlock:
        assert rows.lengths is not None
        sequences = pack_sequences(rows.lengths, self.n_components)
        n = len(rows)
        size = -(-n // -(-n // self._chunk_rows))
        chunks = [slice(first, min(first + size, n)) for first in range(0, n, size)]
        chain = Chain(sequences, rows.weights[sequences.rows], chunks)
        return MarkovBlock(
            chain,
            pack_emitted(self.emission, rows, chain),
            self.transitions.pack_chain(rows, chain),
            self.first_state.pack_firsts(rows),
        )

    @property
    def predictors(self) -> Sequence[Variable]:
        return self.variables[:-1] if isinstance(self.emission, Regression) else ()

    def future_columns(self, steps: int) -> dict[str, int]:
        """The last row's covariates govern the first step ahead."""
        covariates = {v.name: steps - 1 for v in self.transitions.covariates if steps > 1}
        return covariates | {v.name: steps for v in self.predictors}
