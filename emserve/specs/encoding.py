"""Between a table's cells and the numbers that a family works on."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from emserve.em.data import Rows, Variable
from emserve.errors import InvalidRequest, Notice
from emserve.numerics.arrays import Array
from emserve.specs.layout import Layout
from emserve.tables.cells import as_levels, as_numbers
from emserve.tables.columns import Column, quoted
from emserve.tables.levels import match_levels
from emserve.tables.numbers import cast_or_none

# Which cells lie outside a domain, or outside what a transform takes, and what is expected instead.
_OUTSIDE: dict[str, tuple[Callable[[Array], Array], str]] = {
    "positive": (lambda x: x <= 0, "a number above 0"),
    "nonnegative": (lambda x: x < 0, "a number that is not negative"),
    "count": (lambda x: (x < 0) | (x > np.floor(x)), "a count: 0, 1, 2, …"),
    "binary": (lambda x: (x < 0) | (x > np.floor(x)) | (x > 1), "0 or 1"),
    "log": (lambda x: x <= 0, "a number above 0 for the transform 'log' ('log1p' takes 0)"),
    "log1p": (lambda x: x <= -1, "a number above -1 for the transform 'log1p'"),
}
EXAMPLES = 5
NO_LABEL = ""  # JSON and Parquet keep an empty string, which names no class


def numbers_of(
    cells: pa.ChunkedArray | Array, variable: Variable, missing_codes: Sequence[str] = (), first_row: int = 0
) -> Array:
    """Checked, transformed and centred."""
    values = cells
    if not isinstance(cells, np.ndarray):
        values = as_numbers(cells, variable.name, missing_codes=missing_codes, first_row=first_row)
    for rule in (variable.domain, variable.transform):
        if rule in _OUTSIDE and (outside := _OUTSIDE[rule][0](values)).any():
            row = int(outside.argmax())
            raise InvalidRequest(
                "value_out_of_range",
                f"Column {quoted(variable.name)} has {values[row]:g} in row {first_row + row + 1}, "
                f"where the model needs {_OUTSIDE[rule][1]}. Correct the cell, or make it missing.",
            )
    if variable.transform:
        values = np.log(values) if variable.transform == "log" else np.log1p(values)
    return values - variable.centre


def decode(variable: Variable, values: Array) -> pa.Array:
    """Cells in the data's own terms, null where NaN."""
    missing = np.isnan(values)
    if variable.levels is not None:
        return pa.array(variable.levels, pa.string()).take(
            pa.array(np.nan_to_num(values).astype(int), mask=missing)
        )
    values = variable.restore(values)
    return pa.array(values, mask=~np.isfinite(values))


def fill_cells(
    variable: Variable, cells: pa.ChunkedArray, values: Array, missing_codes: Sequence[str]
) -> pa.Array:
    """The cells, with `values` in place of the missing ones. Levels take the cells' type where they can."""
    filling = decode(variable, values)
    if variable.levels is None:
        given = as_numbers(cells, variable.name, missing_codes=missing_codes)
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

    def __init__(self, layout: Layout, training: bool) -> None:
        self.layout, self.training = layout, training
        self._unseen: dict[str, dict[str, int]] = defaultdict(dict)
        self._missing_levels: dict[str, int] = {}  # the level that a column's missing cells stand for

    def recover_levels(self, columns: dict[str, Column]) -> None:
        """A word such as "-" is a level among text but missing among numbers, and a column may be either."""
        for name, column in columns.items():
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
        layout, n = self.layout, batch.num_rows
        cells = dict(zip(batch.schema.names, batch.columns, strict=True))
        variables, d = [*layout.variables, *layout.covariates], len(layout.variables)
        values = np.full((len(variables), n), np.nan)
        log_jacobian = None
        for place, variable in zip(values, variables, strict=True):
            if variable.name not in cells:
                continue
            if variable.levels is not None:
                place[:] = self._codes(cells[variable.name], variable.name)
                continue
            place[:] = numbers_of(
                cells[variable.name], variable, layout.missing_codes.get(variable.name, ()), first_row
            )
            if variable.transform:  # d log x / dx = 1 / x, whose logarithm is minus the transformed value
                log_jacobian = (0 if log_jacobian is None else log_jacobian) - np.nan_to_num(
                    place + variable.centre
                )
        weights, labels = np.ones(n), None
        if self.training and layout.weight_column is not None:
            weights = (
                weights_of(cells[layout.weight_column], layout.weight_column, first_row) * layout.weight_scale
            )
        if self.training and layout.label_column is not None:
            labels = self.labels_of(cells[layout.label_column])
        return Rows(
            values[:d], weights, labels, log_jacobian, covariates=values[d:] if layout.covariates else None
        )

    def labels_of(self, cells: pa.ChunkedArray) -> Array:
        assert self.layout.label_column is not None
        return np.nan_to_num(self._codes(cells, self.layout.label_column, [NO_LABEL]), nan=-1)

    @cached_property
    def _levels(self) -> dict[str | None, pa.Array]:
        layout, variables = self.layout, [*self.layout.covariates, *self.layout.variables]
        levels = [(layout.label_column, layout.classes), *((v.name, v.levels) for v in variables)]
        return {name: pa.array(known, pa.string()) for name, known in levels if known is not None}

    def _codes(self, cells: pa.ChunkedArray, name: str, also_missing: Sequence[str] = ()) -> Array:
        levels = as_levels(cells, missing_codes=[*self.layout.missing_codes.get(name, ()), *also_missing])
        codes = match_levels(levels.chunk(0), self._levels[name], name, cells.type == pa.string())
        if name in self._missing_levels:
            codes = pc.if_else(levels.chunk(0).is_null(), self._missing_levels[name], codes)
        if codes.null_count > (0 if name in self._missing_levels else levels.null_count):
            unseen = self._unseen[name]
            for entry in pc.value_counts(levels.filter(codes.is_null()).drop_null()).to_pylist():
                level = entry["values"] if len(unseen) < EXAMPLES or entry["values"] in unseen else "…"
                unseen[level] = unseen.get(level, 0) + entry["counts"]
        return codes.cast(pa.float64()).to_numpy(zero_copy_only=False)

    def notices(self) -> list[Notice]:
        return [
            Notice(
                "unseen_level",
                f"Column {quoted(name)} has levels that the fit never saw ({', '.join(map(quoted, unseen))}) in "
                f"{sum(unseen.values()):,} of the rows. They count as missing; refit to learn them.",
            )
            for name, unseen in self._unseen.items()
        ]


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
