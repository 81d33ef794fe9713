"""What a model says of each row."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from emserve.em.data import Rows
from emserve.numerics.arrays import Array, Fields, Parameters, normalize


@dataclass(frozen=True, kw_only=True)
class RowResults:
    """Users see the arrays under these names and in this order. For a family of items, n counts items."""

    label: Array | None = None  # [n] the likeliest class, or −1 for noise
    probabilities: Array | None = None  # [n, K]
    noise_probability: Array | None = None  # [n]
    filtered_probabilities: Array | None = None  # [n, K] given only the rows so far
    scores: Array | None = None  # [n, K] the posterior means of continuous latent variables
    score_sd: Array | None = None  # [n, K]
    smoothed: Array | None = None  # [n, d] the signal without its observation noise
    smoothed_sd: Array | None = None  # [n, d]
    level: Array | None = None  # [n, d] the signal without its seasons
    trend: Array | None = None  # [n, d] the level's expected change to the next step
    season: Array | None = None  # [n, d] the signal less the level
    log_density: Array  # [n] given the unit's earlier rows
    mean: Array | None = None  # [n] of a response
    random_effects: Array | None = None  # [n, q]
    # [n] what `p_value` ranks in place of −log_density, which is also high wherever a state is only uncertain.
    # It is −∞ for a row that could not have been any more or less likely.
    surprise: Array | None = None
    departure: Array | None = None  # [n] a second such figure, for changes that are too slow to surprise
    # [sequences, …] the state at each sequence's end, from which later rows carry on.
    carried: Fields = field(default_factory=dict)

    @classmethod
    def of_log_joints(cls, log_joints: Array) -> "RowResults":
        """From log p(x, k) [n, K]."""
        odds = log_joints.T.copy()[None]
        totals, (log_density,) = normalize(odds, odds[0] != -np.inf)
        probabilities = (odds[0] / totals).T
        return cls(label=probabilities.argmax(axis=1), probabilities=probabilities, log_density=log_density)

    @property
    def by_row(self) -> Fields:
        """The arrays that this family shows for each row."""
        return {name: value for name, value in self._arrays.items() if name not in ("surprise", "departure")}

    @property
    def _arrays(self) -> Fields:
        return {name: value for name, value in vars(self).items() if isinstance(value, np.ndarray)}

    @property
    def surprises(self) -> Array:
        """[n]"""
        return -self.log_density if self.surprise is None else self.surprise

    @property
    def class_probabilities(self) -> Array:
        """[n, K] for a caller that knows that the family has classes."""
        assert self.probabilities is not None
        return self.probabilities

    @property
    def posterior(self) -> Array | None:
        """[n, classes], with any noise as one more class."""
        if self.probabilities is None or self.noise_probability is None:
            return self.probabilities
        return np.column_stack([self.probabilities, self.noise_probability])

    def select(self, rows: Array | slice) -> "RowResults":
        selected: dict[str, Any] = {name: value[rows] for name, value in self._arrays.items()}
        return replace(self, **selected)


class PredictsCells(ABC):
    """An emission with results of its own, such as a regression's mean response."""

    @abstractmethod
    def predict(self, parameters: Parameters, block: Any, priors: Array, results: RowResults) -> RowResults:
        """The model's results with its own, given the classes' probabilities [K, n or 1] before each row."""

    @abstractmethod
    def mean_of_each(self, parameters: Parameters, rows: Rows, priors: Array) -> Array:
        """[n] the `mean` that `predict` gives, of row i under run i. `priors` are [n, K]."""
