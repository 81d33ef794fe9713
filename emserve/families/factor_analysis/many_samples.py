"""The rows of many data sets in one batch, for the same E-step as that of one."""

from collections.abc import Sequence
from functools import reduce

import numpy as np

from emserve.em.data import Rows
from emserve.families.factor_analysis.e_step import FactorPosterior, WeightedBlock, compressed_blocks
from emserve.model.family import Family
from emserve.model.many_passes import ManyPasses, spans
from emserve.numerics import arrays
from emserve.numerics.arrays import Array, Parameters, Sums
from emserve.numerics.reduction import add_sums


class ManySamples(ManyPasses):
    """A data set has up to two blocks: its complete rows, which are compressed, and the others."""

    def __init__(self, families: Sequence[Family], rows: Sequence[Rows]) -> None:
        super().__init__(families, rows)
        by_kind: list[dict[int, WeightedBlock]] = [{}, {}]
        for number, each in enumerate(rows):
            for block in compressed_blocks(each.values.T, each.weights):
                by_kind[block.seen is not None][number] = block
        self._blocks = [_stacked(blocks, len(rows)) for blocks in by_kind if blocks]

    def e_step(self, parameters: Parameters, sets: Array) -> Sums:
        parts = []
        for span in spans(sets, sum(block.cells[0].size for block in self._blocks)):
            prepared = self.family.prepare(arrays.take(parameters, span))
            found = [FactorPosterior(prepared, _of_runs(block, sets[span])).sums() for block in self._blocks]
            parts.append(reduce(add_sums, found))
        return arrays.join(parts)


def _stacked(blocks: dict[int, WeightedBlock], n_sets: int) -> WeightedBlock:
    """With a leading axis of data sets. Rows and patterns of zeros fill each one up, and add to no sum."""
    fields = {}
    for name, first in vars(next(iter(blocks.values()))).items():
        if first is not None:
            longest = max(len(getattr(block, name)) for block in blocks.values())
            fields[name] = np.zeros((n_sets, longest, *first.shape[1:]), first.dtype)
            for number, block in blocks.items():
                own = getattr(block, name)
                fields[name][number, : len(own)] = own
    return WeightedBlock(**fields)


def _of_runs(block: WeightedBlock, sets: Array) -> WeightedBlock:
    return WeightedBlock(**{name: each[sets] for name, each in vars(block).items() if each is not None})
