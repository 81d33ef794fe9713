"""One request's predictions under a fit with groups. Each model scores its rows as a table of their own."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from emserve.blocks.partition import NO_GROUP, Part
from emserve.blocks.units import group_and_unit
from emserve.errors import Notice
from emserve.limits import reserve_cells
from emserve.numerics.arrays import Array
from emserve.prediction.columns import struct_of
from emserve.prediction.continuation import STATE_LEFT_OUT, Resume
from emserve.prediction.groups.lookup import GroupModels
from emserve.prediction.groups.routing import (
    POOLED,
    GroupNotices,
    in_order,
    naming_rows,
    parts_by_model,
    present,
)
from emserve.prediction.model import selected
from emserve.prediction.row_errors import CheckedTable
from emserve.tables.columns import quoted
from emserve.tables.table import Table
from emserve.tables.writing import flat_table
from emserve.wire import ERROR_CODE, ERROR_DETAIL

NUMBERS_AT_ONCE = 2**21


class GroupPredictions:
    def __init__(
        self,
        model: GroupModels,
        table: Table,
        training: bool,
        keep: Sequence[str],
        resume: Resume,
        explain: int,
        unreadable: Mapping[int, Notice] | None,
    ) -> None:
        self._model = model
        self._table = table
        self._training = training
        self._keep = selected(table, keep)
        self._explain = explain
        self._unit = model.pooled.predictor.family.unit
        self._states = model.states(False if training else resume)
        layout = model.pooled.layout
        self._names = present(table, [*model.used_columns, *layout.inputs(training), *self._keep])
        self._groups = model.positions_of_rows(table)
        self._checked = None if unreadable is None else CheckedTable(table, layout, self._keep, unreadable)
        if self._checked is None:
            table.refuse_strays([*layout.inputs(training), *layout.keys, *self._keep], layout.missing_codes)
        reserve_cells("scoring", table.n_rows * model.pooled.row_width)
        self._notices = GroupNotices()
        self.warnings: list[Notice] = []
        self.state: dict[str, Any] = {}

    def batches(self, flat: bool) -> Iterator[pa.Table]:
        """Single rows go a span at a time. A sequence, a subject or an item may have rows anywhere."""
        n_rows = self._table.n_rows
        width = len(self._names) + self._model.n_components + 4 * min(self._explain, len(self._names))
        size = n_rows if self._unit.is_grouped else max(NUMBERS_AT_ONCE // width, 1)
        schema = None
        for first in range(0, n_rows, size):
            found = self._scored(slice(first, min(first + size, n_rows)))
            schema = schema or found.schema
            found = found if found.schema == schema else _conformed(found, schema)
            yield flat_table(found) if flat and not self._keep else found
        self.warnings += [*self._new_groups(), *self._notices.merged()]
        if self._unit.is_ordered:
            self.state.update(self._states.state() or {})
            if not self.state and STATE_LEFT_OUT.code not in {each.code for each in self.warnings}:
                self.warnings.append(STATE_LEFT_OUT)

    def _scored(self, span: slice) -> pa.Table:
        model = self._model
        whole = Part(self._table.read(self._names, span.start, span.stop), np.arange(span.start, span.stop))
        numbers = model.numbers[self._groups[span]]
        faults = {}
        if self._checked:
            faults = {span.start + row: error for row, error in self._checked.errors(span).items()}
        tables, places = [], []
        is_left = np.ones(len(numbers), dtype=bool)
        if not (self._explain or (self._training and self._unit.is_ordered)):
            stacked = np.where(np.isin(whole.rows, list(faults)), POOLED, numbers)
            if self._unit.is_ordered:  # a stack takes one step of a sequence
                stacked[np.bincount(numbers - POOLED)[numbers - POOLED] > 1] = POOLED
            for rows, found in model.stack.score(whole, self._table, stacked, self._states):
                tables.append(self._as_a_model_gives(found, whole.cells, rows))
                places.append(whole.rows[rows])
                is_left[rows] = False
        if is_left.any():
            left = whole if is_left.all() else Part(whole.cells.filter(is_left), whole.rows[is_left])
            for number, part in parts_by_model(left.table(self._table), self._names, numbers[is_left]):
                part = Part(part.cells, left.rows[part.rows])
                tables.append(self._of_one_model(number, part, faults))
                places.append(part.rows)
        if self._unit.predicts_units:  # items come group by group
            places = [np.arange(sum(each.num_rows for each in tables))]
        return in_order(tables, places, model.n_components)

    def _as_a_model_gives(self, found: pa.Table, cells: pa.Table, rows: Array) -> pa.Table:
        found = found.append_column("pooled", pa.repeat(False, len(rows)))
        for name in (ERROR_CODE, ERROR_DETAIL) if self._checked else ():
            found = found.append_column(name, pa.nulls(len(rows), pa.string()))
        if self._keep:
            kept = Part(cells.take(rows), rows).table(self._table).read(self._keep)
            found = found.append_column("kept", struct_of(kept))
        return found

    def _of_one_model(self, number: int, part: Part, faults: Mapping[int, Notice]) -> pa.Table:
        """`faults` are those of single cells, by row of the whole table."""
        name = self._model.name_of(number)
        unreadable = None
        if self._checked:
            unreadable = {place: faults[row] for place, row in enumerate(part.rows.tolist()) if row in faults}
        with naming_rows(part):
            predictions = self._model.model(number).predict(
                self._model.table_for(number, part, self._table, self._keep),
                training=self._training,
                keep=self._keep,
                resume=self._states.of(name),
                explain=self._explain,
                unreadable=unreadable,
            )
            found = pa.concat_tables(predictions.batches, promote_options="permissive")
        self._notices.add(name, predictions.warnings, part)
        if self._unit.is_ordered:
            self._states.update(name, predictions.state)
        if unreadable is not None:
            found = _with_errors_renumbered(found, part, {each.detail for each in unreadable.values()})
        if self._unit.predicts_units:
            found = _with_groups_of_items(found, name)
        if self._model.document.classes:
            found = _with_class_column(found)
        names = found.schema.names
        place = min((names.index(each) for each in (ERROR_CODE, "kept") if each in names), default=len(names))
        return found.add_column(place, "pooled", pa.repeat(number == POOLED, found.num_rows))

    def _new_groups(self) -> list[Notice]:
        if self._training or not len(rows := np.flatnonzero(self._groups == NO_GROUP)):
            return []
        detail = (
            f"{len(rows):,} of the rows, such as row {rows[0] + 1}, have a value of {quoted(self._model.group_column)} "
            "that the fit never saw, or none. They get the pooled model. Refit to give a new group its own."
        )
        return [Notice("new_group", detail)]


def _with_errors_renumbered(found: pa.Table, part: Part, already: set[str]) -> pa.Table:
    if ERROR_DETAIL not in found.schema.names or found[ERROR_DETAIL].null_count == found.num_rows:
        return found
    details = [
        detail if detail is None or detail in already else part.renumbered(detail)
        for detail in found[ERROR_DETAIL].to_pylist()
    ]
    return found.set_column(
        found.schema.names.index(ERROR_DETAIL), ERROR_DETAIL, pa.array(details, pa.string())
    )


def _with_class_column(found: pa.Table) -> pa.Table:
    """A group of another size has no class names, and a reply has the same columns whichever groups it holds."""
    names = found.schema.names
    if "class" in names or "label" not in names:
        return found
    return found.add_column(names.index("label") + 1, "class", pa.nulls(found.num_rows, pa.string()))


def _with_groups_of_items(found: pa.Table, group: str | None) -> pa.Table:
    """Two groups may each have an item of one name."""
    if group is not None:
        return found.add_column(0, "group", pa.repeat(group, found.num_rows))
    groups, items = zip(*map(group_and_unit, found["item"].to_pylist()), strict=True)
    found = found.set_column(found.schema.names.index("item"), "item", pa.array(items, pa.string()))
    return found.add_column(0, "group", pa.array(groups, pa.string()))


def _conformed(found: pa.Table, schema: pa.Schema) -> pa.Table:
    """A later span may lack a column that only some groups' models give."""
    names = set(found.schema.names)
    columns = [
        found[each.name] if each.name in names else pa.nulls(found.num_rows, each.type) for each in schema
    ]
    return pa.Table.from_arrays(columns, schema=schema)
