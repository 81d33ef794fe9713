"""Scoring a large table as ranges of rows, each of which gives what it would as a part of the whole."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from math import ceil

import numpy as np
import pyarrow as pa

from emserve.blocks.partition import renumbered
from emserve.blocks.units import number_units
from emserve.errors import InvalidRequest, Notice
from emserve.numerics.arrays import Array
from emserve.prediction.continuation import STATE_LEFT_OUT, Resume
from emserve.prediction.groups.model import GroupedModel
from emserve.prediction.model import FittedModel, Predictions, selected
from emserve.prediction.units import as_fit_reads
from emserve.row_groups import ROW_GROUP_ROWS, row_group_rows
from emserve.tables.table import Table
from emserve.tables.views import RowRange
from emserve.tables.writing import flat_table
from emserve.wire import ERROR_DETAIL


@dataclass(frozen=True)
class RangeScoring:
    model: FittedModel
    table: Table
    keep: Sequence[str]
    resume: Resume
    explain: int
    rows_fail_alone: bool

    def check(self) -> None:
        """Refuse what every range would refuse, whatever its cells are. This reads none."""
        model = self.model
        model.check_explain(self.explain)
        layout = model.layout
        table = as_fit_reads(self.table, layout)
        inputs = [
            name for name in layout.inputs(training=False) if table.has(name) or name not in layout.optional
        ]
        table.places(inputs)
        kept = selected(table, self.keep)
        if not self.rows_fail_alone:
            table.refuse_strays([*inputs, *layout.keys, *kept], layout.missing_codes)
        if isinstance(model, GroupedModel):
            table.places([model.group_column])
            model.states(self.resume)
        else:
            model.continuation(self.resume)

    def ranges(self, most: int) -> list[range]:
        """A cut never parts the rows of a sequence, a subject or an item. Those that interleave stay together."""
        n_rows = self.table.n_rows
        batch_rows = row_group_rows(len(self.table.names))
        size = batch_rows * ceil(n_rows / batch_rows / most)
        cuts = np.arange(size, n_rows, size)
        if len(cuts) and self.model.predictor.family.unit.is_grouped:
            allowed = self._cuts_between_units()
            cuts = np.unique(allowed[np.searchsorted(allowed, cuts)])
        edges = [0, *cuts[cuts < n_rows].tolist(), n_rows]
        return [range(start, stop) for start, stop in pairwise(edges)]

    def _cuts_between_units(self) -> Array:
        """Each n, ascending, such that the first n rows are whole units. The last is the number of rows."""
        n_rows = self.table.n_rows
        try:
            units = number_units(self.table, self.model.layout, "unit", None)
        except InvalidRequest:  # a row names no unit: scoring says what becomes of it
            return np.array([n_rows])
        ends = np.zeros(len(units.lengths), dtype=int)
        for start in range(0, n_rows, ROW_GROUP_ROWS):
            stop = min(start + ROW_GROUP_ROWS, n_rows)
            np.maximum.at(ends, units.of_rows[start:stop], np.arange(start, stop) + 1)
        # Units are numbered by first appearance, so the first u are whole where they fill all rows up to their end.
        counts = np.cumsum(units.lengths)
        return counts[counts == np.maximum.accumulate(ends)]

    def predict(self, rows: range) -> Predictions:
        """Flat batches, and no state. Messages number rows as the whole table does."""
        warnings: list[Notice] = []

        def batches() -> Iterator[pa.Table]:
            try:
                predictions = self.model.predict(
                    RowRange(self.table, rows),
                    keep=self.keep,
                    resume=self.resume,
                    explain=self.explain,
                    unreadable={} if self.rows_fail_alone else None,
                )
                yield from (flat_table(_with_table_numbers(batch, rows)) for batch in predictions.batches)
            except InvalidRequest as error:
                raise type(error)(error.code, renumbered(error.detail, rows), field=error.field) from None
            for warning in predictions.warnings:
                if warning.code != STATE_LEFT_OUT.code:
                    warnings.append(replace(warning, detail=renumbered(warning.detail, rows)))

        return Predictions(batches(), warnings, {})


def _with_table_numbers(batch: pa.Table, rows: range) -> pa.Table:
    place = batch.schema.get_field_index(ERROR_DETAIL)
    if place < 0 or batch[place].null_count == batch.num_rows:
        return batch
    details = [detail and renumbered(detail, rows) for detail in batch[place].to_pylist()]
    return batch.set_column(place, ERROR_DETAIL, pa.array(details, pa.string()))
