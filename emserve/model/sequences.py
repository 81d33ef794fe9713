"""What a family of sequences adds: it carries on from a state, and forecasts."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any

from emserve.em.data import Rows, Unit
from emserve.model.family import Family
from emserve.model.results import RowResults
from emserve.numerics.arrays import Array, Fields, Parameters


@dataclass(frozen=True)
class Forecast:
    mean: Array  # [sequences, steps, d] of the modelled variables, NaN for a categorical one
    median: Array
    lower: Array
    upper: Array
    probabilities: Array | None = None  # [sequences, steps, K]
    level_probabilities: dict[str, Array] | None = None  # variable → [sequences, steps, levels]


class SequenceFamily(Family):
    """It implements `one_step_means`, `forecast`, `unit_bytes`, `after_gap` and `is_possible`.

    Its `infer` starts from `Rows.carried`, and ends in `RowResults.carried`.
    """

    unit = Unit.SEQUENCE
    carries_cells = False  # its state can hold cells of rows before the last, as they were given

    @abstractmethod
    def one_step_means(self, parameters: Parameters, rows: Rows, results: RowResults) -> Array:
        """[d, n] each numeric cell's mean given its sequence's earlier rows, or NaN if it is not modelled."""

    @abstractmethod
    def forecast(
        self, parameters: Parameters, carried: Fields, steps: int, coverage: float, future: Rows | None = None
    ) -> Forecast:
        """The steps that follow each sequence's final state. `future` has `steps` rows for each in turn."""

    @abstractmethod
    def unit_bytes(self, n_rows: int, sample: Rows) -> float:
        """Rough memory for the E-step on a sequence this long, which is held whole."""

    def state_tables(self, carried: Fields) -> list[dict[str, Any]]:
        """For the summary, as `tables` are: what the training sequences' last states say."""
        return []

    def future_columns(self, steps: int) -> dict[str, int]:
        """The given columns that a forecast depends on, each with the number of steps ahead that need it."""
        return {}

    @abstractmethod
    def after_gap(self, parameters: Parameters, carried: Fields, n_steps: Array) -> Fields:
        """The states after `n_steps` [sequences] ≥ 1 rows with no cells, at a cost of about log n_steps.

        If the clock `shares_steps`, −1 asks for the state from which the same step comes again, and −1 − k for
        that from which the seasons of k steps earlier do.
        """

    @abstractmethod
    def is_possible(self, carried: Fields) -> bool:
        """Whether `infer` could end in these states. A caller sent them, finite and in the right shapes."""
