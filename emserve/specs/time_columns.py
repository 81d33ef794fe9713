"""Which columns order the rows of sequences, and the clock that they follow."""

from collections.abc import Collection
from dataclasses import replace

from emserve.specs.base import bad_model
from emserve.specs.clock_detection import find_frequency
from emserve.specs.column_selection import ColumnSelector
from emserve.specs.kinds import NUMERIC
from emserve.specs.layout import Layout
from emserve.specs.time_zones import Zones
from emserve.specs.times import Pairs, holds_numbers, leading_pairs
from emserve.tables.cells import one_array
from emserve.tables.columns import Column
from emserve.tables.durations import HOUR, SECONDS

# Columns of whole numbers that tell apart the rows of one year or day: their names, and their largest values.
DATE_PARTS = {"quarter": (("quarter", "qtr"), 4), "month": (("month", "mon"), 12), "day": (("day",), 31)}
HOUR_NAMES = ("hour", "hr")
FIELD = "model.time_column"
NEEDS_DATES = "Times of day need dates. Name those in time_column."


class TimeColumns:
    def __init__(
        self, selector: ColumnSelector, layout: Layout, modelled: Collection[str], zone: str | None
    ) -> None:
        """`layout` has the sequence column. The `modelled` columns are no clock, unless they are named as one."""
        self._selector = selector
        self._zone = zone
        codes = {column.name: column.missing_codes for column in selector.columns if column.missing_codes}
        self._layout = replace(layout, missing_codes=codes)
        taken = {*modelled, *layout.unit_columns, layout.weight_column}
        self._free = [column for column in selector.columns if column.name not in taken]

    def named(self, name: str, time_of_day: str | None) -> Layout:
        column = self._selector.column(name, FIELD)
        dates = [each for each in self._free if each.type == "datetime"]
        may_follow_dates = time_of_day is None and _holds_times_of_day(column) and len(dates) == 1
        if may_follow_dates and leading_pairs(self._selector.table, self._ordered_by(dates[0])).often_tie:
            column = dates[0]
            time_of_day = name
        return self._with_frequency(*self._completed(column, time_of_day))

    def chosen(self, time_of_day: str | None) -> Layout:
        """The columns of the kind `time` are tried, dates first. Without one that serves, there is no time column."""
        times = [column for column in self._free if column.kind == "time" and column.name != time_of_day]
        dates = [column for column in times if column.type == "datetime"]
        complete = [column for column in times if not (column.n_missing or column.stray)]
        complete.sort(key=lambda column: column.type != "datetime")
        tried = [(column, *self._completed(column, time_of_day)) for column in complete]
        # Times of day begin again at midnight, so the table's order stands unless they only fall.
        tried = [each for each in tried if not _holds_times_of_day(each[0]) or not each[2].ever_rises]
        # Plain numbers may begin again too, as 2350 and 0 do.
        tried = [each for each in tried if not self._only_counts(each[0]) or each[2].are_sorted]
        distinct = [(layout, pairs) for _, layout, pairs in tried if not pairs.often_tie]
        if distinct:
            return self._with_frequency(*next((each for each in distinct if each[1].are_sorted), distinct[0]))
        if len(dates) == 1:  # its missing or repeated dates will be refused by row
            return self.named(dates[0].name, time_of_day)
        if time_of_day is not None:
            raise bad_model("time_of_day_column", NEEDS_DATES)
        for _, layout, pairs in tried:
            if not pairs.are_tied.all() and pairs.are_sorted:
                return replace(layout, allows_ties=True)
        return self._layout

    def _only_counts(self, column: Column) -> bool:
        """Whether it is a time only by its name and its even steps."""
        return column.type in NUMERIC and not column.time_format and column.name not in self._selector.kinds

    def _ordered_by(self, column: Column) -> Layout:
        time_format = column.time_format if column.kind == "time" and column.time_format != "%Y" else None
        if time_format == "ns" and (self._selector.sample[column.name].to_numpy() % 1000).any():
            time_format = None  # dates are whole microseconds
        first_cells = one_array(self._selector.table.read([column.name], 0, 100)[0]).drop_null()
        has_dates = time_format is not None or not holds_numbers(first_cells)
        return replace(self._layout, time_column=column.name, time_format=time_format, has_dates=has_dates)

    def _completed(self, column: Column, time_of_day: str | None) -> tuple[Layout, Pairs]:
        """Where a column repeats its times, others may tell the rows apart: a year's months, or a date's hours."""
        table = self._selector.table
        layout = replace(self._ordered_by(column), time_of_day_column=time_of_day)
        pairs = leading_pairs(table, layout)
        if not pairs.often_tie:
            return layout, pairs
        finer = layout
        if column.time_format == "%Y" and (parts := self._date_parts()):
            finer = replace(layout, date_parts=parts, has_dates=True)
            if not (found := leading_pairs(table, finer)).often_tie:
                return finer, found
        times_of_day = [each.name for each in self._free if each is not column and _tells_hours(each)]
        if finer.has_dates and time_of_day is None and len(times_of_day) == 1:
            finer = replace(finer, time_of_day_column=times_of_day[0])
            if column.type == "datetime" or not leading_pairs(table, finer).often_tie:
                return finer, leading_pairs(table, finer)
        return layout, pairs

    def _date_parts(self) -> dict[str, str]:
        parts = {
            part: column.name
            for part, (names, largest) in DATE_PARTS.items()
            for column in self._free
            if _is_named_number(column, names, 1, largest)
        }
        parts.pop("quarter" if "month" in parts else "day", None)
        return parts

    def _with_frequency(self, layout: Layout, pairs: Pairs) -> Layout:
        if layout.time_of_day_column is not None and not layout.has_dates:
            raise bad_model("time_of_day_column", NEEDS_DATES)
        column = self._selector.column(str(layout.time_column), FIELD)
        pairs = pairs.untied
        if layout.has_dates and len(layout.time_columns) == 1:
            zones = Zones(self._selector, column, self._zone)
            followed, frequency = zones.of_steps(pairs)
            return zones.applied(replace(layout, frequency=frequency), followed)
        frequency = find_frequency(pairs.earlier, pairs.later, layout.has_dates, column.time_format == "%Y")
        return replace(layout, frequency=frequency)


def _holds_times_of_day(column: Column) -> bool:
    if column.unit == SECONDS:  # times in the small hours read as durations
        return (column.maximum or 0) <= 24 * HOUR
    return column.kind == "time" and column.type == "text"


def _tells_hours(column: Column) -> bool:
    return _holds_times_of_day(column) or _is_named_number(column, HOUR_NAMES, 0, 24)


def _is_named_number(column: Column, names: Collection[str], least: int, largest: int) -> bool:
    is_within = least <= (column.minimum or 0) and (column.maximum or 0) <= largest
    return column.type == "integer" and column.name.lower() in names and is_within and not column.n_missing
