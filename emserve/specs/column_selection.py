"""A table's columns as a family may use them: which to take, and what the mathematics must know of each."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from emserve.em.data import Domain, Transform, Variable
from emserve.errors import Decision, InvalidRequest, Notice
from emserve.limits import Limits
from emserve.numerics.arrays import Array
from emserve.specs import dummies
from emserve.specs.encoding import given_numbers, numbers_of, selected_columns, weights_of
from emserve.specs.forms import FEW_VALUES, OpenColumn, recording_step
from emserve.specs.kinds import FIELD as KINDS
from emserve.specs.kinds import NUMERIC, Kinds, scores_of, with_kinds
from emserve.specs.layout import Question
from emserve.specs.redundancy import redundant_columns
from emserve.specs.support import is_outside
from emserve.tables.cells import as_levels
from emserve.tables.columns import UNDECLARED, Column, Declared, quoted
from emserve.tables.kinds.categories import known_order
from emserve.tables.levels import match_categories
from emserve.tables.samples import ColumnSamples
from emserve.tables.table import SAMPLE_ROWS, Table

SCALES = (1e-100, 1e100)  # beyond these, variances and their products leave float64
FEWEST_CONSTANT_CELLS = 10  # before it is telling that they are equal
# The least change of a constant that counts, as a share of it or else from 0. It is well above float32's rounding.
LEAST_RELATIVE_CHANGE = 1e-5
LEAST_CHANGE = 1e-9

# Says why a family cannot use a column, or None if it can.
ExclusionRule = Callable[[Column], str | None]


def bad_column(name: str, problem: str, field: str = "model.columns") -> InvalidRequest:
    return InvalidRequest("unusable_column", f"Column {quoted(name)} {problem}.", field=field)


class ColumnSelector:
    def __init__(self, table: Table, limits: Limits, init: dict[str, Any], fixed: Sequence[str] = ()) -> None:
        self.table = table
        self.limits = limits
        self.columns = table.columns  # with the kinds that the request gives them
        self.kinds: Kinds = {}
        self.init = init  # the parameters given, whose levels and classes come first
        self.fixed = fixed
        self.notices: list[Notice] = []
        self.open_columns: dict[str, OpenColumn] = {}  # those whose form the fit will choose
        self.scales_are_open = False  # the fit may take logarithms, in which a product is a sum
        self.chosen_supports: Collection[str] = ()  # as in `Layout`, of the fit that this one carries on
        self.durations: set[str] = set()  # the columns that may be censored
        self.questions: dict[str, Question] = {}  # the table has a column for each
        self._may_repair = self._may_join = False
        self._named: Collection[str] = ()  # by the request, other than in `columns`
        self._has_weight: Array | None = None  # of the sample's rows
        self._roles: dict[str, str] = {}
        self._set_aside: set[str] = set()
        self.sample = ColumnSamples(table)
        self._weights: str | None = None  # the weight column, if it leaves rows out

    @property
    def claimed(self) -> set[str]:
        """The columns that have a role, or serve an option."""
        return self._set_aside.union(self._roles)

    def apply_repairs(
        self, as_is: bool, questions: Mapping[str, list[str]] | None, named: Collection[str]
    ) -> None:
        """`questions` are `model.dummies`. No repair takes a column that is `named`, or changes what `init` is for."""
        self._may_repair = not (as_is or self.init)
        self._may_join = self._may_repair and questions is None
        self._named = named
        for name, columns in (questions or {}).items():
            if name in self.table.names or len(set(columns)) < len(columns):
                raise dummies.bad_question(name, "must be distinct columns, under a name that no column has")
            self._join(name, columns)

    def _join(self, name: str, names: list[str]) -> None:
        columns = [self.column(each, dummies.FIELD) for each in names]
        if not self.claimed.isdisjoint(names):
            raise dummies.bad_question(name, "must serve nothing else")
        question, described = dummies.describe_question(self.table, name, columns)
        codes = {column.name: column.missing_codes for column in columns}
        self.table = dummies.JoinedTable(self.table, {name: question}, codes, {name: described})
        self.columns = [*self.columns, described]
        self.sample = ColumnSamples(self.table, self._has_weight)
        self.questions[name] = question
        self._set_aside.update(names)

    def _join_dummies(self, columns: list[Column]) -> None:
        for names in dummies.find_dummies(self.sample, columns):
            name = dummies.question_name(names)
            while self.table.has(name):
                name += "_"
            with suppress(InvalidRequest):  # rows beyond the sample have several ticks
                self._join(name, names)
        if self.questions:
            detail = dummies.describe_joins(self.questions)
            self.decide("dummies_joined", detail, dummies.FIELD)

    def _with_questions(self, names: list[str]) -> list[str]:
        """Each question stands once, where its first dummy stood."""
        question_of = {each: name for name, question in self.questions.items() for each in question.columns}
        joined: list[str] = []
        for name in (question_of.get(name, name) for name in names):
            if name not in self.questions or name not in joined:
                joined.append(name)
        return joined

    def apply_kinds(self, kinds: Kinds) -> None:
        for name in kinds:
            self.column(name, KINDS, may_be_empty=True)
        self.kinds = kinds
        self.columns = with_kinds(self.table.columns, kinds)

    def column(self, name: str, field: str, may_be_empty: bool = False) -> Column:
        try:
            column = self.columns[self.table.places([name])[0]]
            self.table.refuse_strays([name] if column.stray else [])
        except InvalidRequest as error:
            raise InvalidRequest(error.code, error.detail, field=field) from None
        if column.name != name:
            raise bad_column(name, f"is named {quoted(column.name)} in this data set. Use that name", field)
        if column.n_missing == self.table.n_rows and not may_be_empty:
            raise bad_column(name, "is empty", field)
        return column

    def role(self, name: str, field: str, may_be_empty: bool = False) -> Column:
        """Claim a column for a role, such as "weight_column". No column has two."""
        if name in self._roles:
            raise bad_column(name, f"is named twice: in {self._roles[name]} and in {field}", f"model.{field}")
        self._roles[name] = field
        return self.column(name, f"model.{field}", may_be_empty)

    def key(self, name: str, field: str) -> Column:
        """Claim a column that names units, such as sequences or raters. Each spelling is another unit."""
        column = self.role(name, field)
        if not column.other_spellings:
            return column
        levels = sorted([*(column.levels or ()), *column.other_spellings])
        return column.model_copy(update={"levels": levels, "n_distinct": len(levels), "other_spellings": {}})

    def set_aside(self, name: str, field: str) -> None:
        """The column serves an option, so it is not chosen by default. The model may still name it."""
        self._set_aside.add(self.column(name, field).name)

    def leave_out_weightless(self, name: str) -> None:
        """Rows of weight 0 are not in the data, so they must set no column's centre, scale or levels."""
        self._weights = name
        self._has_weight = weights_of(self.sample[name], name, 0) > 0
        self.sample = ColumnSamples(self.table, self._has_weight)

    def choose(
        self,
        listed: list[str] | None,
        exclusion_reason: ExclusionRule,
        allow_none: bool = False,
        *,
        joins_dummies: bool = False,
        total_is_given: bool = False,
    ) -> list[Column]:
        """The listed columns, or else all that are fit for use and have no role. Claim the roles first.

        `joins_dummies` is for models that take categories to be independent given what is hidden. With
        `total_is_given`, columns that add up to a constant all count.
        """
        names = self.table.names
        if listed is not None:
            names = [each for name in listed for each in selected_columns(self.table, name)]
        if joins_dummies and self._may_join:
            open_names = set(names).difference(self.claimed, self._named)
            self._join_dummies([c for c in self.columns if c.name in open_names and not c.stray])
        names = self._with_questions(names)
        if listed is None:
            names = self._usable(names, exclusion_reason, allow_none, total_is_given)
        chosen = [self.role(name, "columns") for name in names]
        if not chosen and not allow_none:
            raise InvalidRequest(
                "no_columns", "model.columns is empty. List at least one.", field="model.columns"
            )
        return chosen

    def _usable(
        self, names: list[str], exclusion_reason: ExclusionRule, allow_none: bool, total_is_given: bool
    ) -> list[str]:
        described = {column.name: column for column in self.columns}
        taken = self.claimed
        free = [described[name] for name in names if name not in taken]
        reasons = {column.name: self._unfit(column) or exclusion_reason(column) for column in free}
        if self._may_repair:
            suitable = [column for column in free if not (reasons[column.name] or column.stray)]
            reasons |= redundant_columns(
                self.sample, suitable, self._named, total_is_given, self.scales_are_open
            )
        if not allow_none:
            for column in self._only_constants(free):
                reasons[column.name] = exclusion_reason(column)
        usable = [name for name, reason in reasons.items() if not reason]
        left_out = "; ".join(f"{quoted(name)} ({reason})" for name, reason in reasons.items() if reason)
        if not usable and not allow_none:
            detail = (
                f"No column suits this family: {left_out}. List columns in model.columns, or change family."
            )
            if any(column.kind == "nominal" for column in free):
                detail += f" If levels have an order, list them in {KINDS}."
            raise InvalidRequest("no_columns", detail, field="model.columns")
        if left_out:
            detail = f"Left out: {left_out}. Use model.columns to choose for yourself."
            self.decide("columns_left_out", detail, "model.columns")
        return usable

    def _only_constants(self, free: list[Column]) -> list[Column]:
        """A stuck or idle metric is modelled where nothing else could be. Its one value is no category."""
        with_values = [
            c for c in free if c.kind not in ("time", "identifier") and c.n_missing < self.table.n_rows
        ]
        if not all(map(is_constant, with_values)):
            return []
        metrics = {
            column.name: column.model_copy(
                update={"kind": column.kind if column.name in self.kinds else "measurement"}
            )
            for column in with_values
            if column.type in NUMERIC and not column.holds_categories and self._has_enough_cells(column)
        }
        self.columns = [metrics.get(column.name, column) for column in self.columns]
        return list(metrics.values())

    def _has_enough_cells(self, constant: Column) -> bool:
        return self.table.n_rows - constant.n_missing >= FEWEST_CONSTANT_CELLS

    def _unfit(self, column: Column) -> str | None:
        n_rows = self.table.n_rows
        if column.n_missing == n_rows:
            return "it is empty"
        if is_constant(column):
            return "it is constant"
        if column.kind == "identifier":
            return "it is a row number" if column.is_row_number else "it is an identifier"
        if column.declared.is_weight:
            return "it is the file's weight variable"
        return None

    def warn(self, code: str, detail: str) -> None:
        self.notices.append(Notice(code, detail))

    def decide(self, code: str, detail: str, field: str) -> None:
        self.notices.append(Decision(code, detail, field))

    def numeric(
        self,
        column: Column,
        transform: Transform | None = None,
        domain: Domain = "real",
        centred: bool = True,
        may_be_constant: bool = False,
    ) -> Variable:
        """Every cell is checked against the transform and the domain, so that a bad one is named now."""
        variable = Variable(column.name, domain=domain, transform=transform, labels=self._scores(column))
        variable = replace(variable, has_words=column.type == "text" and bool(variable.labels))
        variable = replace(variable, may_be_censored=column.name in self.durations)
        variable = replace(variable, has_chosen_support=column.name in self.chosen_supports)
        if transform or domain != "real":
            self.check_cells(variable, column)
        if is_constant(column) and domain not in ("count", "binary"):
            if not (may_be_constant and column.minimum is not None and self._has_enough_cells(column)):
                raise bad_column(column.name, "is constant, so its variance would be 0. Leave it out")
            return self._constant(variable, column, centred)
        cells = self.sample_of(variable, column)
        cells = np.concatenate([cells, self._missed_values(variable, column, np.unique(cells))])
        if len(cells) < 2 or cells.min() == cells.max():  # no two rows with weight differ
            extremes = np.array([column.minimum, column.maximum])
            if column.type == "text":
                extremes = pa.chunked_array([column.levels], pa.string())
            ends = numbers_of(extremes, replace(variable, domain="real"))
            cells = np.concatenate([cells, ends])
        with np.errstate(over="ignore", invalid="ignore", under="ignore"):
            mean, scale = float(cells.mean()), float(cells.std())
        if not (SCALES[0] < scale < SCALES[1] or is_constant(column)):
            raise bad_column(column.name, "has values too large or too small to square. Change its units")
        centre = mean if centred else 0.0
        variable = replace(
            variable, step=recording_step(cells), missing_share=column.n_missing / self.table.n_rows
        )
        return replace(variable, centre=centre, mean=mean - centre, scale=scale or 1.0)

    def _constant(self, variable: Variable, column: Column, centred: bool) -> Variable:
        value = column.minimum or 0.0
        change = LEAST_RELATIVE_CHANGE * abs(value) or LEAST_CHANGE
        cell, changed = variable.encode(np.array([value, value + change])).tolist()
        step = changed - cell
        if not SCALES[0] < step < SCALES[1]:
            raise bad_column(column.name, "has values too large or too small to square. Change its units")
        detail = (
            f"Column {quoted(column.name)} is always {value:.15g}, so the model expects that value, and any other "
            "has a tiny p_value. If the column may move, refit once it has."
        )
        self.decide("constant_column", detail, "model.columns")
        centre = cell if centred else 0.0
        missing_share = column.n_missing / self.table.n_rows
        variable = replace(variable, is_constant=True, step=step, missing_share=missing_share)
        # With a scale below the floor, no prior lifts one component's variance above another's.
        return replace(variable, centre=centre, mean=cell - centre, scale=step / 4)

    def _scores(self, column: Column) -> tuple[tuple[str, str], ...]:
        """The labels of a column's numbers. Words are numbers only if they have an order."""
        if column.type in (*NUMERIC, "boolean"):
            return tuple(column.declared.value_labels.items())
        if column.type == "datetime":
            raise bad_column(column.name, "is datetime, not numeric")
        if column.kind == "identifier" or known_order(column) is None:
            try:
                self.check_cells(Variable(column.name), column)
            except InvalidRequest as error:
                hint = f"If its levels have an order, list them in {KINDS}."
                raise InvalidRequest(error.code, f"{error.detail} {hint}", field=KINDS) from None
            raise bad_column(column.name, "is text, not numeric. The family 'latent_class' takes categories")
        return tuple(scores_of(column, self.columns).items())

    def sample_of(self, variable: Variable, column: Column) -> Array:
        """The sample's observed cells, as the family would see them."""
        cells = numbers_of(self.sample[column.name], variable, column.missing_codes)
        return cells[~np.isnan(cells)]

    def _missed_values(self, variable: Variable, column: Column, seen: Array) -> Array:
        """More values, where the sample has too few distinct ones to set the column's step and variance floor."""
        missed = np.empty(0)
        is_settled = len(seen) >= min(column.n_distinct or FEW_VALUES, FEW_VALUES)
        if (
            is_settled
            or self.table.n_rows <= SAMPLE_ROWS
            or (column.type == "integer" and recording_step(seen) == 1)
        ):
            return missed
        for cells in self._cells_with_weight(column.name):
            values = numbers_of(cells, variable, column.missing_codes)
            missed = np.union1d(missed, np.setdiff1d(values[~np.isnan(values)], seen))
            if len(missed) >= FEW_VALUES:
                break
        return missed

    def _cells_with_weight(self, name: str) -> Iterator[pa.ChunkedArray]:
        for batch in self.table.batches([name, self._weights] if self._weights else [name]):
            yield batch[0].filter(weights_of(batch[1], self._weights, 0) > 0) if self._weights else batch[0]

    def check_cells(self, variable: Variable, column: Column) -> None:
        first_row = n_outside = 0
        for batch in self.table.batches([column.name]):
            values = given_numbers(batch[0], variable, column.missing_codes, first_row)
            numbers_of(values, variable, first_row=first_row)
            if variable.has_chosen_support:
                n_outside += int(is_outside(variable, values).sum())
            first_row += batch.num_rows
        if n_outside:
            detail = (
                f"In {n_outside:,} of the rows, column {quoted(column.name)} has a value that the form chosen by the "
                "earlier fit cannot take. Those cells count as missing. If such values are normal, make a new fit "
                "without init, which chooses the forms again."
            )
            self.warn("outside_support", detail)

    def gaussian(self, columns: Sequence[Column], transforms: dict[str, Transform]) -> tuple[Variable, ...]:
        """Variables for bell-shaped components."""
        for name in transforms.keys() - {column.name for column in columns}:
            raise bad_column(
                name, "has a transform, but is not a Gaussian column of the model", "model.transforms"
            )
        return tuple(
            self.numeric(column, transforms.get(column.name), may_be_constant=True) for column in columns
        )

    def levels(self, column: Column, known: Sequence[str] = ()) -> tuple[str, ...]:
        """The known levels in their order, then the column's others."""
        if column.levels is None:
            hint = f"Column {quoted(column.name)} has too many values to be categories: group them"
            self.limits.enforce(
                "max_levels", column.n_distinct or self.table.n_rows, "Its number of values", hint
            )
            raise bad_column(column.name, "holds measurements, not categories")
        levels = self._weighted(column, column.levels)
        if known:
            places = level_places(pa.array(levels, pa.string()), known, column.name, own=column.declared)
            levels = [level for level, place in zip(levels, places.to_pylist(), strict=True) if place is None]
        return tuple(dict.fromkeys([*known, *levels]))

    def _weighted(self, column: Column, levels: list[str]) -> list[str]:
        """The levels that occur in a row with weight; all of them if none does."""
        if self._weights is None:
            return levels
        found: set[str] = set()
        for cells in self._cells_with_weight(column.name):
            spellings = pc.unique(as_levels(cells)).to_pylist()
            found.update(spellings, (column.other_spellings.get(cell, cell) for cell in spellings))
            if found.issuperset(levels):
                break
        return [level for level in levels if level in found] or levels

    def categorical(self, column: Column, known: Sequence[str] = ()) -> Variable:
        labels = tuple(column.declared.value_labels.items())
        return Variable(column.name, levels=self.levels(column, known), labels=labels)


def level_places(
    levels: pa.Array,
    known: Sequence[str],
    name: str,
    labels: dict[str, str] | None = None,
    own: Declared = UNDECLARED,
) -> pa.Array:
    return match_categories(levels, pa.array(known, pa.string()), name, True, labels or {}, own)


def is_constant(column: Column) -> bool:
    return column.n_distinct == 1 or (column.minimum is not None and column.minimum == column.maximum)
