"""A fitted model, served from its document alone. The service and `emserve.load` both use this class."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from emserve.blocks.faults import RowFaults
from emserve.documents.model import ModelDocument
from emserve.em.data import Rows
from emserve.em.model import unsupported
from emserve.errors import InvalidRequest, Notice
from emserve.limits import CELL_BYTES, Limits, reserve, reserve_cells
from emserve.model.sequences import SequenceFamily
from emserve.numerics import arrays
from emserve.numerics.arrays import Array, Fields
from emserve.prediction.batches import BlockResult, Scoring
from emserve.prediction.columns import (
    explanation_columns,
    overflows,
    refuse_first,
    with_errors,
)
from emserve.prediction.constants import ConstantChanges
from emserve.prediction.continuation import (
    STATE_LEFT_OUT,
    Continuation,
    FinalStates,
    Resume,
    check_continuation,
    fingerprint_of,
)
from emserve.prediction.forecasts import forecast_sequences
from emserve.prediction.imputation import Draws, completed, drawn_cells, expected_cells, of_one_type
from emserve.prediction.item_errors import ItemErrors
from emserve.prediction.predictor import Predictor, modelled
from emserve.prediction.rare_cells import joined
from emserve.prediction.row_errors import CheckedTable
from emserve.prediction.row_fields import RowFields
from emserve.prediction.units import as_fit_reads
from emserve.specs.dummies import dummies_of
from emserve.specs.encoding import decode, selected_columns
from emserve.specs.layout import Layout
from emserve.tables.table import Table


@dataclass(frozen=True)
class Predictions:
    batches: Iterator[pa.Table]
    # These are complete once the batches are exhausted.
    warnings: list[Notice]
    state: dict[str, Any]  # empty unless the rows are sequences


class FittedModel:
    def __init__(self, document: ModelDocument, limits: Limits | None = None) -> None:
        """`limits` bound the memory of scoring, where a process serves many callers."""
        spec = document.spec
        self.document = document
        self._limits = limits
        self.family: str = spec.family
        self.parameters = document.parameters
        self.layout = document.layout
        self.profile = document.profile
        self.columns = spec.shown_columns(self.layout)
        self.input_columns = self.layout.source_names(spec.input_columns(self.layout))
        self.used_columns = [*self.layout.inputs(training=False), *self.layout.keys, *self.profile.constants]
        self.used_columns += self.layout.source_names(self.layout.dummies)
        if self.layout.label_column is not None:
            self.used_columns.append(self.layout.label_column)
        self.counts_rows = spec.weight_type == "frequency"
        self._family, self._parameters = document.build()
        self.predictor = Predictor(self._family, self._parameters, self.profile.n)
        self._row_fields = RowFields(self.predictor, document)
        self._ends = None
        if document.sequences and (alarms := self._row_fields.alarms):
            self._ends = FinalStates.of_training(document.sequences, alarms.first_tails)
        self.calibration = self._row_fields.calibration

    @cached_property
    def row_width(self) -> float:
        """About how many numbers it takes to score a row."""
        return max(self._family.cost.width, len(self.layout.variables) + self._family.n_components)

    @cached_property
    def level_bytes(self) -> tuple[int, int]:
        """The most text that the model can write in one row: of its variables' levels, and of its class."""
        lists = [*(variable.levels for variable in self.layout.variables), self.document.classes]
        *levels, label = (max(len(str(name).encode()) for name in names or [""]) for names in lists)
        return sum(levels), label

    def summary(self) -> dict[str, Any]:
        return self.document.summary | {"component_noun": self.document.spec.component_noun}

    def check_explain(self, explain: int) -> None:
        if explain and self._family.unit.predicts_units:
            detail = "This family scores items, whose rows have no density of their own. Leave out explain."
            raise InvalidRequest("unsupported", detail, field="explain")

    def explanation_size(self, count: int) -> tuple[int, int]:
        """The most cells and bytes of text that the model can write to explain one row."""
        sizes = [
            len(variable.name.encode()) + 2 * max(len(level.encode()) for level in variable.levels or [""])
            for variable in (modelled(self.layout) if count else ())
        ]
        return 4 * len(sizes[:count]), sum(sorted(sizes, reverse=True)[:count])

    @cached_property
    def _fingerprint(self) -> str:
        return fingerprint_of(self.parameters, self.layout)

    def continuation(self, resume: Resume, training: bool = False) -> Continuation | None:
        """None unless the rows are sequences."""
        check_continuation(self._family, self.layout, resume)
        if self.document.sequences is None or self._ends is None:
            return None
        assert isinstance(self._family, SequenceFamily)
        return Continuation(
            self._family, self._ends, self._fingerprint, self.layout.time_zones, resume, training
        )

    def scoring(
        self,
        table: Table,
        continuation: Continuation | None,
        weighted: bool = False,
        missing_codes: Mapping[str, list[str]] | None = None,
    ) -> Scoring:
        """Of new rows. If `weighted`, they have their weights where the table has that column.

        `missing_codes` take the place of the fit's own.
        """
        table = as_fit_reads(table, self.layout)
        layout = (
            self.layout if missing_codes is None else replace(self.layout, missing_codes=dict(missing_codes))
        )
        if weighted and self.layout.weight_column and table.has(self.layout.weight_column):
            return self._scoring(replace(layout, label_column=None), table, True, continuation)
        return self._scoring(layout, table, False, continuation)

    def _scoring(
        self,
        layout: Layout,
        table: Table,
        training: bool,
        continuation: Continuation | None,
        explain: int = 0,
        faults: RowFaults | None = None,
    ) -> Scoring:
        # To explain a row is to score a copy for each cell.
        n_copies = len(layout.variables) if explain else 1
        reserve_cells("scoring", table.n_rows * n_copies * self.row_width)
        scoring = Scoring(self.predictor, layout, table, training, continuation, faults)
        if self._limits and (unit_source := scoring.unit_source):
            n_bytes = 0.0
            if isinstance(self._family, SequenceFamily):
                n_bytes = self._family.unit_bytes(
                    unit_source.longest_unit, unit_source.sample(1000, windows=1)
                )
            if explain:  # every row's state, and a few numbers for each of its cells
                states = self._ends.states.values() if self._ends else ()
                per_row = sum(each[0].size for each in states) + 8 * len(layout.variables)
                n_bytes += 8 * unit_source.longest_unit * per_row
            purpose = f"a sequence of {unit_source.longest_unit:,} rows"
            hint = "Send it in parts that continue each other, score it with the exported model"
            self._limits.reserve_whole(purpose, n_bytes, hint)
        return scoring

    def predict(
        self,
        table: Table,
        *,
        training: bool = False,
        keep: Sequence[str] = (),
        resume: Resume = None,
        explain: int = 0,
        unreadable: Mapping[int, Notice] | None = None,
        flat: bool = False,
    ) -> Predictions:
        """`training` rows keep their labels, and their sequences start afresh.

        With `unreadable`, the rows that could not even be read, a row that cannot be scored fails only itself.
        If `flat`, a field of several numbers a row comes as that many columns.
        """
        table = as_fit_reads(table, self.layout)
        keep = selected(table, keep)
        per_item = self._family.unit.predicts_units
        self.check_explain(explain)
        checked = None if unreadable is None else CheckedTable(table, self.layout, keep, unreadable)
        scored = checked or table
        continuation = self.continuation(False if training else resume, training)
        scored.refuse_strays(keep, self.layout.missing_codes)
        faults = checked.unit_faults if checked else None
        label_column = self.layout.label_column
        has_labels = not training and not per_item and label_column is not None and table.has(label_column)
        layout = replace(self.layout, weight_column=None) if has_labels else self.layout
        scoring = self._scoring(layout, scored, training or has_labels, continuation, explain, faults)
        constants = ConstantChanges(self.profile, self.layout, scored)
        of_block = partial(self._row_fields.of_block, explain=explain, training=training)
        unit_source = scoring.unit_source
        item_errors = (
            ItemErrors(checked, unit_source.unit_of_row) if checked and unit_source and per_item else None
        )

        warnings: list[Notice] = []
        state: dict[str, Any] = {}

        def batches() -> Iterator[pa.Table]:
            flagged: Counter[str] = Counter()
            for span, fields in scoring.apply(of_block, per_item):
                errors = _row_errors(checked, span, fields) if checked and not per_item else None
                changes = constants.in_rows(span)
                of_constants = changes.of_rows if changes else 0.0
                outside = scoring.outside_support.in_rows(span, fields.get("imputed"))
                failed = errors.failed if errors else None
                columns = self._row_fields.columns(fields, flagged, flat, failed, of_constants, outside)
                if per_item and unit_source:
                    columns = {"item": unit_source.names[span].cast(pa.string()), **columns}
                if explain:
                    columns |= explanation_columns(
                        self.layout, fields, scored, span, joined(changes, outside)
                    )
                if errors:
                    span = errors.given
                    columns = with_errors(columns, span.stop - span.start, errors.scored, errors.by_row)
                elif item_errors:
                    columns = item_errors.of_items(span, columns)
                else:
                    refuse_first(overflows(fields, span.start))
                if keep:
                    columns["kept"] = scoring.kept(table, keep, span)
                yield pa.Table.from_arrays(list(columns.values()), list(columns))
            if item_errors:
                yield from map(pa.table, item_errors.of_rows_left_out(columns, table, keep))
            warnings.extend([*scoring.notices(), *constants.notices()])
            warnings.extend(self._row_fields.notices(flagged))
            if continuation and unit_source:
                state.update(continuation.state_after(unit_source, scoring.final_states) or {})
                warnings.extend([] if state else [STATE_LEFT_OUT])

        return Predictions(batches(), warnings, state)

    def impute(
        self, table: Table, resume: Resume = None, draws: Draws | None = None, group: str | None = None
    ) -> pa.Table:
        """The table, with the model's columns filled in and every other cell as it was; with `draws`, that many.

        `group` is the one whose own model this is.
        """
        filler = drawn_cells(draws, self.document, group) if draws else expected_cells(self.predictor)

        def fill(rows: Rows) -> BlockResult:
            missing = ~np.isfinite(rows.values)
            values = np.where(missing, filler(rows), rows.values)
            return BlockResult({"values": values.transpose(2, 0, 1), "missing": missing.T}, {})

        names = table.names
        table = as_fit_reads(table, self.layout)
        table.refuse_strays(names, self.layout.missing_codes)  # they would come back as null
        if draws:
            reserve("draws", CELL_BYTES * draws.count * table.n_rows * len({*names, *self.layout.names}))
        label_column = self.layout.label_column
        # Draws that ignored a known class would weaken its relation to the cells.
        has_labels = draws is not None and label_column is not None and table.has(label_column)
        layout = replace(self.layout, weight_column=None) if has_labels else self.layout
        scoring = self._scoring(layout, table, has_labels, self.continuation(resume))
        filled = arrays.join([fields for _, fields in scoring.apply(fill)])
        cells = pa.table(table.read(names).columns, names)
        tables = [
            completed(self.layout, cells, values, filled["missing"].T)
            for values in filled["values"].transpose(1, 2, 0)
        ]
        return pa.concat_tables(of_one_type(tables))

    def sample(self, n: int, seed: int) -> pa.Table:
        reserve_cells("scoring", n * self.row_width)
        with np.errstate(all="ignore"):
            rows = self._family.sample(self._parameters, n, np.random.default_rng(seed))
            columns = {
                v.name: decode(v, values)
                for v, values in zip(self.layout.variables, rows.values, strict=True)
            }
        for variable in self.layout.variables:
            if variable.domain in ("count", "binary") and variable.levels is None:
                columns[variable.name] = columns[variable.name].cast(pa.int64())
        for name, question in self.layout.dummies.items():
            if name in columns:
                columns |= dummies_of(question, columns.pop(name))
        if self._family.unit.predicts_units and self.layout.unit_column and rows.lengths is not None:
            columns = {
                self.layout.unit_column: np.arange(len(rows.lengths)).repeat(rows.lengths) + 1,
                **columns,
            }
        return pa.table(columns)

    def forecast(
        self,
        steps: int,
        table: Table | None = None,
        resume: Resume = None,
        coverage: float = 0.95,
        reply_limits: Limits | None = None,
        future: Table | None = None,
    ) -> dict[str, Any]:
        """After the rows of `table`, or else after the state in `resume` or the training sequences."""
        if self._ends is None:
            raise unsupported("forecast")
        warnings: list[Notice] = []
        if table is None:
            if resume is False:
                detail = "Without data, a forecast continues the training sequences. Leave out continue, or send data."
                raise InvalidRequest("unsupported", detail, field="continue")
            continuation = self.continuation(True if resume is None else resume)
            assert continuation is not None
            ends = continuation.ends
            layout = continuation.in_known_zones(self.layout)
        else:
            scoring = self.scoring(table, self.continuation(resume))
            assert scoring.unit_source is not None
            next(scoring.apply(lambda rows: BlockResult({}, self.predictor.infer(rows).carried)))
            last = scoring.unit_source.ends()
            times = last["last_times"] or [None] * len(last["names"])
            ends = FinalStates(last["names"], scoring.final_states, times)
            layout = self.layout.in_zones(scoring.unit_source.encoder.layout.time_zones)
            warnings = scoring.notices()
            refuse_first(overflows(ends.states, 0, "Sequence"))
        found = forecast_sequences(self.predictor, layout, ends, steps, coverage, future, reply_limits)
        return found | {"warnings": warnings}


def selected(table: Table, keep: Sequence[str]) -> list[str]:
    names = list(dict.fromkeys(each for name in keep for each in selected_columns(table, name)))
    table.places(names)
    return names


class _RowErrors(NamedTuple):
    given: slice  # the caller's rows that a piece of the result stands for
    scored: Array  # where the piece's rows are among those
    by_row: dict[int, Notice]

    @property
    def failed(self) -> Array:
        return np.isin(self.scored, list(self.by_row))


def _row_errors(checked: CheckedTable, span: slice, fields: Fields) -> _RowErrors:
    given, scored = checked.given_rows(span)
    return _RowErrors(given, scored, overflows(fields, given.start, places=scored) | checked.errors(given))
