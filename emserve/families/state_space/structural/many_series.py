"""Runs of one structure that each have rows and scales of their own, and go through the filter together."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from emserve.em.data import Rows
from emserve.families.state_space.structural.chunks import Chunks, chunks_of
from emserve.families.state_space.structural.filter import Filter, first_states
from emserve.families.state_space.structural.variances import VarianceInitializer, improved
from emserve.model.family import Start
from emserve.model.many_passes import ManyPasses
from emserve.numerics.arrays import Array, Parameters, Sums


class ManySeries(ManyPasses):
    """The first data set's model takes the M-steps of all.

    A run's variances are in units that give it that model's floors. That shifts Q by a constant, and leaves ℓ and
    every step as they are.
    """

    family: Any  # a `StructuralModel`

    def __init__(self, models: Sequence[Any], rows: Sequence[Rows]) -> None:
        super().__init__(models, rows)
        self._variances = [each.variances for each in models]
        self._units = np.stack([each.variances.floor for each in models]) / self.family.variances.floor
        self._cells = [each.scales.cells(own.values) for each, own in zip(models, rows, strict=True)]
        self._initializers = [
            VarianceInitializer(each, each.variances, cells, own)
            for each, cells, own in zip(models, self._cells, rows, strict=True)
        ]
        blocks = [each.block for each in self._initializers]
        self._counts = np.stack([block.counts for block in blocks])
        self._log_jacobians = np.array([block.log_jacobian for block in blocks])
        self._last: tuple[bytes, tuple[Chunks, Array, Array]] | None = None

    def starts(self, starts: Callable[[], list[Start]], given: Parameters) -> Parameters:
        guesses = np.concatenate([each.guesses(starts()) for each in self._initializers])
        sets = np.arange(len(self.rows)).repeat(len(guesses) // len(self.rows))
        family = self.family
        return improved(
            family, family.variances, guesses / self._units[sets], given, lambda at: self.e_step(at, sets)
        )

    def own_parameters(self, parameters: Parameters, number: int) -> Parameters:
        own: Parameters = self._variances[number].split(
            self.family.variances.joined(parameters) * self._units[number]
        )
        return own

    def _series(self, sets: Array) -> tuple[Chunks, Array, Array]:
        """The chunks of runs of these data sets, and each series' place among the runs and its weight."""
        if self._last is None or self._last[0] != sets.tobytes():
            rows = [self.rows[number] for number in sets.tolist()]
            lengths = [np.diff(own.first_rows, append=len(own)) for own in rows]
            cells = np.concatenate([self._cells[number] for number in sets.tolist()], axis=1)
            chunks = chunks_of(cells, np.concatenate(lengths))
            owners = np.arange(len(rows)).repeat(list(map(len, lengths)))
            weights = np.concatenate([own.weights[own.first_rows] for own in rows])
            self._last = sets.tobytes(), (chunks, owners[chunks.sequence], weights[chunks.sequence])
        return self._last[1]

    def e_step(self, parameters: Parameters, sets: Array) -> Sums:
        structure = self.family.structure
        units = self._units[sets]
        chunks, owners, weights = self._series(sets)
        variances = self.family.variances.joined(parameters) * units
        own = variances[owners, chunks.column]
        filtered = Filter(structure, chunks, own, first_states(structure, chunks, own))
        scores = np.zeros((2, *units.shape))
        for total, by_series in zip(scores, filtered.scores(), strict=True):
            np.add.at(total, (owners, chunks.column), weights[:, None] * by_series)
        by_chunk = weights[chunks.series] * filtered.log_densities.sum(axis=1)
        log_jacobians = self._log_jacobians[sets]
        return {
            "log_likelihood": np.bincount(owners[chunks.series], by_chunk, len(sets)) + log_jacobians,
            "scale_jacobian": log_jacobians,
            "counts": self._counts[sets],
            "squares": scores[0] * units,
            "traces": scores[1] * units,
        }
