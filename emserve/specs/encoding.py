"""Between a table's cells and the numbers that a family works on."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import count, takewhile

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from emserve.em.data import Rows, Variable
from emserve.errors import InvalidRequest, Notice
from emserve.numerics.arrays import Array
from emserve.specs.layout import Layout
from emserve.specs.support import lacks_zero, outside_domain
from emserve.specs.times import days_of, local_unix_times
from emserve.tables.cells import as_levels, as_numbers, one_array, without_codes
from emserve.tables.columns import UNDECLARED, Column, Declared, quoted
from emserve.tables.levels import NO_ANSWER, labels_to_codes, match_categories, match_levels
from emserve.tables.numbers import cast_or_none
from emserve.tables.table import Table

EXAMPLES = 5
UNSEEN = np.inf  # stands for a level that the fit never saw. No number is encoded as this
NO_LABEL = ""  # JSON and Parquet keep an empty string, which names no class


def numbers_of(
    cells: pa.ChunkedArray | Array, variable: Variable, missing_codes: Sequence[str] = (), first_row: int = 0
) -> Array:
    """Checked, transformed and centred. A cell that a chosen form cannot take is missing."""
    values = cells
    if not isinstance(cells, np.ndarray):
        values = given_numbers(cells, variable, missing_codes, first_row)
    for outside, expected in outside_domain(variable, values):
        if not outside.any():
            continue
        if not variable.has_chosen_support:
            row = int(outside.argmax())
            raise InvalidRequest(
                "value_out_of_range",
                f"Column {quoted(variable.name)} has {values[row]:g} in row {first_row + row + 1}, "
                f"where the model needs {expected}. Correct the cell, or make it missing: upload the file "
                f"with missing={variable.name[:60]}:{values[row]:.15g} (inline, send null).",
            )
        values = np.where(outside, np.nan, values)
    if lacks_zero(variable):
        values = np.where(values == 0, np.nan, values)
    return variable.encode(values)


def given_numbers(
    cells: pa.ChunkedArray, variable: Variable, missing_codes: Sequence[str] = (), first_row: int = 0
) -> Array:
    """In the data's own units. A label stands for its code."""
    if variable.date_format:
        dates = without_codes(one_array(cells), missing_codes)
        return days_of(dates, variable.name, variable.date_format, first_row, variable.time_zone)
    coded = labels_to_codes(cells, dict(variable.labels))
    numbers = as_numbers(coded, variable.name, missing_codes=missing_codes, first_row=first_row)
    return local_unix_times(numbers, variable.time_zone) if variable.time_zone else numbers


def log_jacobian_of(variables: Sequence[Variable], values: Array) -> Array | None:
    """[n], None without transforms. d log x / dx = 1 / x, whose logarithm is minus the transformed value."""
    terms = [
        -np.nan_to_num(cells + v.centre) for v, cells in zip(variables, values, strict=True) if v.transform
    ]
    return sum(terms[1:], terms[0]) if terms else None


def decode(variable: Variable, values: Array) -> pa.Array:
    """Cells in the data's own terms, null where NaN."""
    missing = np.isnan(values)
    if variable.levels is not None:
        return pa.array(variable.levels, pa.string()).take(
            pa.array(np.nan_to_num(values).astype(int), mask=missing)
        )
    values = variable.restore(values)
    return pa.array(values, mask=~np.isfinite(values))


def as_filling(variable: Variable, values: Array) -> pa.Array:
    """As `decode`, but a column of ordered words gets the word whose number is nearest."""
    if not variable.has_words:
        return decode(variable, values)
    numbers, words = zip(*variable.labels, strict=True)
    nearest = abs(variable.restore(values)[:, None] - np.array(numbers, dtype=float)).argmin(axis=1)
    return pa.array(words, pa.string()).take(pa.array(nearest, mask=np.isnan(values)))


def fill_cells(
    variable: Variable, cells: pa.ChunkedArray, values: Array, missing_codes: Sequence[str]
) -> pa.Array:
    """The cells, with `values` in place of the missing ones. Levels take the cells' type where they can."""
    if variable.date_format:  # only a predictor, which is never filled
        return one_array(cells)
    filling = decode(variable, values)
    if variable.levels is None:
        given = given_numbers(cells, variable, missing_codes)
        if variable.has_words and (cells.type == pa.string() or cells.null_count == len(cells)):
            return pc.if_else(np.isnan(given), as_filling(variable, values), cells.cast(pa.string()))
        return pc.coalesce(pa.array(given, mask=np.isnan(given)), filling)
    levels = as_levels(cells, missing_codes=missing_codes)
    if cells.type == pa.string():
        return pc.if_else(levels.is_null(), filling, cells)
    filled = pc.coalesce(levels, filling)
    typed = None if pa.types.is_null(cells.type) else cast_or_none(filled, cells.type)
    # A cast can turn one level into another: "007" into 7, "1" into true.
    return typed if typed is not None and as_levels(typed).equals(filled) else filled


class Encoder:
    """Turns batches of one table into rows, and remembers the levels that the model has never seen."""

    def __init__(self, layout: Layout, training: bool, marks_unseen: bool = False) -> None:
        """Unless it marks them as UNSEEN, a variable's unseen levels are missing."""
        self.layout = layout
        self.training = training
        self._marks_unseen = marks_unseen
        self._unseen: dict[str, dict[str, int]] = defaultdict(dict)
        self.outside_support: set[str] = set()  # the columns that have had a cell outside a chosen support
        self._missing_levels: dict[str, int] = {}  # the level that a column's missing cells stand for
        self._declared: dict[str, Declared] = {}  # by the table that is encoded

    def recover_levels(self, columns: dict[str, Column]) -> None:
        """A word such as "-" is a level among text but missing among numbers, and a column may be either."""
        for name, column in columns.items():
            self._declared[name] = column.declared
            lost = column.read_as_missing
            if not lost or name not in self._levels:
                continue
            known = self._levels[name].to_pylist()
            if not (words := [word for word in lost if word in known and word not in column.missing_codes]):
                continue
            if lost[words[0]] < column.n_missing:
                raise InvalidRequest(
                    "ambiguous_level",
                    f"{quoted(words[0])} is one of the fit's levels in column {quoted(name)}, but this data set "
                    f"reads it as missing. Upload the file with text={name[:60]} and default_missing=false.",
                )
            self._missing_levels[name] = known.index(words[0])

    def encode(self, batch: pa.Table, first_row: int = 0) -> Rows:
        """A variable that the batch lacks is missing throughout."""
        cells = dict(zip(batch.schema.names, batch.columns, strict=True))
        return self._encode_columns(cells, batch.num_rows, first_row)

    def encode_numbers(self, names: list[str], numbers: Array) -> Rows | None:
        """From [names, n]. None if a column has levels, dates, or codes for missing cells."""
        layout = self.layout
        variables = (*layout.variables, *layout.covariates)
        if self.training or layout.missing_codes or any(v.levels or v.date_format for v in variables):
            return None
        if len(names) == len(variables) and not layout.covariates and all(map(_is_only_centred, variables)):
            return Rows(numbers - np.array([v.centre for v in variables])[:, None], np.ones(numbers.shape[1]))
        return self._encode_columns(dict(zip(names, numbers, strict=True)), numbers.shape[1], 0)

    def _encode_columns(self, cells: Mapping[str, pa.ChunkedArray | Array], n: int, first_row: int) -> Rows:
        layout = self.layout
        variables = [*layout.variables, *layout.covariates]
        d = len(layout.variables)
        values = np.full((len(variables), n), np.nan)
        for place, variable in enumerate(variables):
            if (column := cells.get(name := variable.name)) is None:
                continue
            if variable.levels is None:
                given = self.given_numbers(column, variable, first_row)
                values[place] = numbers_of(given, variable, first_row=first_row)
                if variable.has_chosen_support and (np.isnan(values[place]) > np.isnan(given)).any():
                    self.outside_support.add(name)
            else:
                values[place] = self._codes(
                    column, name, UNSEEN if self._marks_unseen and place < d else np.nan
                )
        for name, (place, marker) in layout.events.items():
            if name in cells and lacks_zero(self._variables[name]):
                self._refuse_events_at_zero(name, cells[name], values[d + place] == marker, first_row)
        log_jacobian = log_jacobian_of(layout.variables, values[:d])
        weights = np.ones(n)
        labels = None
        if self.training and layout.weight_column is not None:
            weights = (
                weights_of(cells[layout.weight_column], layout.weight_column, first_row) * layout.weight_scale
            )
        if self.training and layout.label_column is not None:
            labels = self.labels_of(cells[layout.label_column])
        return Rows(
            values[:d], weights, labels, log_jacobian, covariates=values[d:] if layout.covariates else None
        )

    def given_numbers(self, cells: pa.ChunkedArray | Array, variable: Variable, first_row: int) -> Array:
        """In the data's own units."""
        if isinstance(cells, np.ndarray):
            return cells
        if (own := self._declared.get(variable.name, UNDECLARED)).holds_labels:
            cells = labels_to_codes(labels_to_codes(cells, dict(variable.labels)), own.value_labels)
        return given_numbers(cells, variable, self.layout.missing_codes.get(variable.name, ()), first_row)

    def _refuse_events_at_zero(
        self, name: str, cells: pa.ChunkedArray | Array, is_event: Array, first_row: int
    ) -> None:
        if not isinstance(cells, np.ndarray):
            cells = given_numbers(cells, self._variables[name], self.layout.missing_codes.get(name, ()))
        if (at_zero := is_event & (cells == 0)).any():
            raise InvalidRequest(
                "value_out_of_range",
                f"Column {quoted(name)} has an event at 0 in row {first_row + at_zero.argmax() + 1}, where the model "
                "needs a number above 0. Give it a small duration, such as half the unit that it is recorded in.",
            )

    def labels_of(self, cells: pa.ChunkedArray) -> Array:
        assert self.layout.label_column is not None
        return np.nan_to_num(self._codes(cells, self.layout.label_column, np.nan, [NO_LABEL]), nan=-1)

    @cached_property
    def _levels(self) -> dict[str | None, pa.Array]:
        layout = self.layout
        variables = [*self.layout.covariates, *self.layout.variables]
        levels = [(layout.label_column, layout.classes), *((v.name, v.levels) for v in variables)]
        return {name: pa.array(known, pa.string()) for name, known in levels if known is not None}

    @cached_property
    def _variables(self) -> dict[str, Variable]:
        return {variable.name: variable for variable in (*self.layout.covariates, *self.layout.variables)}

    def _places(self, levels: pa.Array, name: str, is_text: bool) -> pa.Array:
        variable = self._variables.get(name) or Variable(name)
        own = self._declared.get(name, UNDECLARED)
        if variable.is_key and not (variable.labels or own.value_labels):
            return match_levels(levels, self._levels[name], name, is_text)
        return match_categories(levels, self._levels[name], name, is_text, dict(variable.labels), own)

    def _codes(
        self, cells: pa.ChunkedArray, name: str, unseen_as: float, also_missing: Sequence[str] = ()
    ) -> Array:
        levels = as_levels(cells, missing_codes=[*self.layout.missing_codes.get(name, ()), *also_missing])
        codes = self._places(levels.chunk(0), name, cells.type == pa.string())
        if codes.null_count > levels.null_count:
            unknown = pc.unique(levels.filter(codes.is_null())).drop_null().to_pylist()
            levels = as_levels(levels, missing_codes=list(filter(NO_ANSWER.fullmatch, unknown)))
        if name in self._missing_levels:
            codes = pc.if_else(levels.chunk(0).is_null(), self._missing_levels[name], codes)
        numbers = codes.cast(pa.float64()).to_numpy(zero_copy_only=False)
        if codes.null_count > (0 if name in self._missing_levels else levels.null_count):
            numbers = np.where(np.isnan(numbers) & np.asarray(levels.is_valid()), unseen_as, numbers)
            unseen = self._unseen[name]
            for entry in pc.value_counts(levels.filter(codes.is_null()).drop_null()).to_pylist():
                level = entry["values"] if len(unseen) < EXAMPLES or entry["values"] in unseen else "…"
                unseen[level] = unseen.get(level, 0) + entry["counts"]
        return numbers

    def notices(self) -> list[Notice]:
        return [
            Notice(
                "unseen_level",
                f"Column {quoted(name)} has levels that the fit never saw ({', '.join(map(quoted, unseen))}) in "
                f"{sum(unseen.values()):,} of the rows. They count as missing, but "
                "lower a row's log_density and p_value, so rank such rows by those. Refit to learn them.",
            )
            for name, unseen in self._unseen.items()
        ]


def _is_only_centred(variable: Variable) -> bool:
    return variable.domain == "real" and not (variable.transform or variable.inner)


def selected_columns(table: Table, name: str) -> list[str]:
    """A column of lists became name[0], name[1], …, and its name stands for them all."""
    elements = takewhile(table.has, (f"{name}[{place}]" for place in count()))
    return [name] if table.has(name) else list(elements) or [name]


def weights_of(cells: pa.ChunkedArray, name: str, first_row: int) -> Array:
    weights = numbers_of(cells, Variable(name, domain="nonnegative"), first_row=first_row)
    if (missing := np.isnan(weights)).any():
        raise InvalidRequest(
            "missing_weight",
            f"Column {quoted(name)} has no weight in row {first_row + missing.argmax() + 1}. "
            "Give it one: 0 leaves the row out.",
            field="model.weight_column",
        )
    return weights
