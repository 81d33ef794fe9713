"""Unrestricted models of many data sets, whose sequences go through the smoother side by side."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from emserve.em.data import Rows
from emserve.em.parameters import from_unconstrained, to_unconstrained
from emserve.families.state_space.collapse import series_of, side_by_side
from emserve.model.family import Family, Start
from emserve.model.many_passes import ManyPasses, spans
from emserve.numerics import arrays
from emserve.numerics.arrays import Array, Parameters, Sums

NUMBERS_AT_ONCE = 2**21


class ManySystems(ManyPasses):
    """The first data set's model takes the M-steps of all. Each column is in units that give it that model's scale.

    Every sequence is a run of the E-step, and a data set's sums are those of its sequences.
    """

    def __init__(self, families: Sequence[Family], rows: Sequence[Rows]) -> None:
        super().__init__(families, rows)
        scales = np.array([[variable.scale for variable in each.variables] for each in families])
        ratios = scales[0] / scales
        self._log_jacobians = np.vecdot(
            np.log(ratios), [~np.isnan(each.values) @ each.weights for each in rows]
        )
        self._sequences = [
            series_of(replace(own, values=own.values * ratio[:, None]).excerpt(first + np.arange(length)))
            for own, ratio in zip(rows, ratios, strict=True)
            for first, length in zip(own.first_rows, np.diff(own.first_rows, append=len(own)), strict=True)
        ]
        self._counts = np.array([len(each.first_rows) for each in rows])
        self._lengths = np.array([len(each.cells) for each in self._sequences])

    def e_step(self, parameters: Parameters, sets: Array) -> Sums:
        counts = self._counts[sets]
        firsts = np.cumsum(counts) - counts
        runs = np.arange(len(sets)).repeat(counts)
        sequences = (np.cumsum(self._counts) - self._counts)[sets][runs] + np.arange(len(runs)) - firsts[runs]
        order = np.argsort(-self._lengths[sequences], kind="stable")  # so that little is padding
        parts = []
        numbers_each = self.family.cost.width * self._lengths.max()
        for span in spans(np.arange(len(runs)), numbers_each, NUMBERS_AT_ONCE):
            series = side_by_side([self._sequences[each] for each in sequences[order[span]].tolist()])
            parts.append(
                self.family.e_step(self.family.prepare(arrays.take(parameters, runs[order[span]])), series)
            )
        by_sequence = arrays.take(arrays.join(parts), np.argsort(order))
        sums = {name: np.add.reduceat(value, firsts) for name, value in by_sequence.items()}
        return sums | {"log_likelihood": sums["log_likelihood"] + self._log_jacobians[sets]}

    def starts(self, starts: Callable[[], list[Start]], given: Parameters) -> Parameters:
        found = [
            _in_units_of(self.family, family, family.initializer(rows).fresh(starts(), given))
            for family, rows in zip(self.families, self.rows, strict=True)
        ]
        return self.family.project(arrays.join(found))

    def own_parameters(self, parameters: Parameters, number: int) -> Parameters:
        return _in_units_of(self.families[number], self.family, parameters)


def _in_units_of(target: Family, source: Family, parameters: Parameters) -> Parameters:
    return from_unconstrained(target.specs, to_unconstrained(source.specs, parameters))
