"""What mixtures and hidden Markov models share: a discrete latent class, and any emission given that class."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from emserve.em.component import Component
from emserve.em.composite import Composite
from emserve.em.data import Rows
from emserve.model.classes import EmitsByClass
from emserve.model.family import Family, Initializer, Move, Start
from emserve.model.results import PredictsCells, RowResults
from emserve.model.starts.partitions import Partition, WeightedPoints, agree_with_labels
from emserve.model.starts.split_merge import SplitAndMerge, posterior
from emserve.numerics import arrays, cancellation
from emserve.numerics.arrays import Array, Parameters

GUESSED_AT_ONCE = 2**19  # numbers
FEW_CLASSES = 4


class Composition(Family, Composite, EmitsByClass):
    has_classes = True
    starts_from_any_partition = True  # of the rows, into as many sets as it has classes
    row_factor: Component  # the factors that are evaluated at each row
    make_initializer: Callable[["Composition", Rows], Initializer]

    def __init__(self, latent: Sequence[Component], emission: Component) -> None:
        """`latent` are the factors of p(z), and `emission` is p(x | z)."""
        super().__init__([*latent, emission])
        self.emission = emission
        self.variables = emission.variables
        self.accelerator = emission.accelerator
        self.n_components = emission.n_components
        self.has_many_optima = self.n_components > FEW_CLASSES or emission.rows_to_place > 0
        self.unimodal = self.n_components == 1 and emission.unimodal

    def initializer(self, rows: Rows) -> Initializer:
        return self.make_initializer(self, rows)

    def has_observations(self, rows: Rows) -> Array:
        return self.emission.has_observations(rows)

    def n_values(self, n_cells: Array) -> float:
        return self.emission.n_values(n_cells)

    def component_means(self, parameters: Parameters) -> Array:
        return self.emission.component_means(parameters)

    def cell_centres(self, parameters: Parameters, rows: Rows, classes: Array | None) -> Array:
        assert classes is not None
        return self.emission.cell_centres(parameters, self.emission.pack(rows), classes)

    def mean_sums(self, parameters: Parameters, rows: Rows, results: RowResults) -> Array:
        weights = np.nan_to_num(results.class_probabilities.T) * rows.weights
        return self.emission.mean_sums(parameters, rows, weights)

    def scores_of_each(self, parameters: Parameters, rows: Rows) -> Array | None:
        """[n, K] the row factor's log-densities, of row i under run i. None if that takes a call for each."""
        densities = self.row_factor.many_densities(rows, len(rows))
        if densities.takes_turns:
            return None
        return densities.at(parameters, np.arange(len(rows))).of_span(slice(None))[0][..., 0]

    def with_means_of_each(
        self, parameters: Parameters, rows: Rows, priors: Array, results: RowResults
    ) -> RowResults:
        """With any response's mean, from the classes' probabilities [n, K] before each row."""
        if not isinstance(self.emission, PredictsCells):
            return results
        return replace(results, mean=self.emission.mean_of_each(parameters, rows, priors))

    def prepare_rows(self, parameters: Parameters) -> object:
        return self.row_factor.prepare(
            parameters, np.zeros((arrays.batch_size(parameters), self.n_components))
        )


class PartitionInitializer(Initializer):
    """Guesses which rows belong together, and takes an M-step from each guess."""

    def __init__(self, family: Composition, rows: Rows) -> None:
        self.family = family
        self.rows = rows
        self.block = family.row_factor.pack(rows)
        self._last_scores = b"", np.empty(0)

    @cached_property
    def points(self) -> WeightedPoints:
        return WeightedPoints(
            self.family.emission.embed(self.rows), self.rows.weights, self.family.n_components
        )

    def partition(self, start: Start) -> Array:
        return self.points.partition(start)

    def tightest_partition(self, start: Start) -> Array:
        return self.points.tightest_partition(start)

    def scores(self, optimum: Parameters) -> Array:
        """[K, n] log p(x, k)."""
        return self.family.row_factor.log_density(self.family.prepare_rows(optimum), self.block)[0][0]

    def split_and_merge(self, scores: Array) -> Partition:
        return SplitAndMerge(self.points, scores).partition

    def fit_to(self, guesses: Array) -> Parameters:
        """From responsibilities [S, K, n]."""
        factor = self.family.row_factor
        weights = self.rows.weights
        if self.rows.labels is not None:
            guesses = np.stack([agree_with_labels(guess, self.rows.labels) for guess in guesses])
        return factor.fit_to(self.block, (guesses + self.smoothing) * weights)

    @cached_property
    def smoothing(self) -> float:
        """Each row's share in every class. Many classes are each far tighter than the data, and take less."""
        weights = self.rows.weights
        dilution = min(FEW_CLASSES / self.family.n_components, 1) ** 2
        return float(
            self.family.row_factor.start_smoothing * dilution * min(1.0, weights.max()) / weights.sum()
        )

    def fresh(self, starts: Sequence[Start], given: Parameters) -> Parameters:
        is_wide = len(self.rows) < self.family.fewest_rows_to_rank  # the first start is then the only one
        first = self.tightest_partition if is_wide else self.partition
        return self._from_partitions([(self.partition if start.number else first, start) for start in starts])

    def moves(self, moves: Sequence[Move]) -> Parameters | None:
        """Any optimum's responsibilities make a start, whatever its structure or size."""
        if self.family.n_components == 1:
            return None
        partitions = [self._partition_for(move) for move in moves]
        return self._from_partitions(
            [(each, start) for each, move in zip(partitions, moves, strict=True) for start in move.starts]
        )

    def _partition_for(self, move: Move) -> Partition:
        donor = move.donor
        assert isinstance(donor, PartitionInitializer)
        # One optimum is often asked for by many candidates in turn.
        key = b"".join(value.tobytes() for value in move.optimum.values())
        if donor._last_scores[0] != key:
            donor._last_scores = key, donor.scores(move.optimum)
        scores = donor._last_scores[1]
        if donor.family is not self.family and donor.family.n_components == self.family.n_components:
            return lambda _: posterior(scores)
        return self.split_and_merge(scores)

    def _from_partitions(self, wanted: list[tuple[Partition, Start]]) -> Parameters:
        size = max(int(GUESSED_AT_ONCE / (self.family.cost.width * len(self.rows))), 1)
        fitted = []
        for first in range(0, len(wanted), size):
            cancellation.check()
            fitted.append(
                self.fit_to(np.stack([partition(start) for partition, start in wanted[first : first + size]]))
            )
        return arrays.join(fitted)
