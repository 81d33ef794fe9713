"""The fields of families in which rows are the steps of sequences."""

from dataclasses import replace
from typing import Any, ClassVar, Self

from emserve.em.data import Rows, Unit
from emserve.specs.base import Components, bad_model
from emserve.specs.clock import DAY, Frequency, Period, steps_in
from emserve.specs.column_selection import ColumnSelector
from emserve.specs.fields import unless_null
from emserve.specs.layout import Layout
from emserve.specs.time_columns import FIELD, TimeColumns
from emserve.specs.time_zones import NEEDS_ONE_COLUMN, TimeZone, Zones
from emserve.specs.times import LEADING_ROWS, leading_pairs
from emserve.tables.columns import quoted

WEEKDAYS = ("Mondays", "Tuesdays", "Wednesdays", "Thursdays", "Fridays", "Saturdays", "Sundays")
DURATIONS = {"day": DAY, "hour": DAY // 24, "minute": 60_000_000}


class Sequences(Components):
    """For families in which rows are the steps of sequences."""

    unit: ClassVar[Unit] = Unit.SEQUENCE

    sequence_column: str | None = None
    """Tells sequences apart. Default: the table is one sequence."""
    time_column: str | None = None
    """Orders the rows. Default: a column of the kind `time`, else the file's order."""
    time_of_day_column: str | None = None
    """Times of day, or hours, that go with the dates in `time_column`. Default: the only one, if dates repeat."""
    time_zone: TimeZone | None = unless_null()
    """Whose clock days and seasons follow, such as "Europe/Berlin" or "UTC". Default: the one that the data does."""

    def modelled_columns(self) -> list[str]:
        """Those that the request names as such."""
        return self.columns or []

    def named_seasons(self) -> list[Period]:
        """Those that the hidden state keeps track of, whose phase must outlast a long gap."""
        return []

    def claim_roles(self, selector: ColumnSelector) -> Layout:
        layout = super().claim_roles(selector)
        single = True
        if self.sequence_column is not None:
            single = selector.key(self.sequence_column, "sequence_column").n_distinct == 1
        layout = replace(layout, unit_column=self.sequence_column, single_sequence=single)
        if self.group_column not in (None, self.sequence_column):  # the clock must see each sequence apart
            layout = replace(layout, nested_in=self.group_column)
        taken = {*self.modelled_columns(), self.sequence_column, self.weight_column}
        for field, name in (
            ("time_column", self.time_column),
            ("time_of_day_column", self.time_of_day_column),
        ):
            if name is not None:
                selector.column(name, f"model.{field}")
                if name in taken:
                    selector.role(name, field)  # which refuses a column's second role
        columns = TimeColumns(selector, layout, self.modelled_columns(), self.time_zone)
        if self.time_column is None:
            layout = columns.chosen(self.time_of_day_column)
        else:
            layout = columns.named(self.time_column, self.time_of_day_column)
        for name in layout.time_columns:
            selector.set_aside(name, FIELD)  # it may still be named as a predictor or a covariate
        if frequency := layout.frequency:
            periods = filter(None, (steps_in(season, frequency) for season in self.named_seasons()))
            layout = replace(layout, frequency=replace(frequency, named_periods=tuple(periods)))
        return layout

    def resolved(self, selector: ColumnSelector, layout: Layout, **fields: Any) -> tuple[Self, Layout]:
        self._say_what_orders_rows(selector, layout)
        # A time_column that is named may not repeat, so one with ties is left to be chosen again.
        time_column = None if layout.allows_ties else layout.time_column
        times = {"time_column": time_column, "time_of_day_column": layout.time_of_day_column}
        if layout.has_dates and len(layout.time_columns) == 1:
            zones = Zones(selector, selector.column(layout.time_columns[0], FIELD), self.time_zone)
            layout = self._in_followed_clock(selector, layout, zones)
            times["time_zone"] = zones.settled(layout.time_zones)
        elif self.time_zone is not None:
            raise bad_model("time_zone", NEEDS_ONE_COLUMN)
        return super().resolved(selector, layout, **times, **fields)

    def _in_followed_clock(self, selector: ColumnSelector, layout: Layout, zones: Zones) -> Layout:
        """Times that run through a change of clocks do not show their zone, and only seasons depend on it."""
        frequency = layout.frequency
        if frequency and frequency.shares_steps and frequency.runs_through_changes:
            modelled = [selector.column(name, "model.columns") for name in layout.names]
            layout = layout.in_zones(zones.of_values(modelled))
        has_waves = any(variable.waves for variable in layout.variables)
        if has_waves or (frequency and (frequency.shares_steps or not frequency.runs_through_changes)):
            zones.decide(layout.time_zones)
        return layout

    def _say_what_orders_rows(self, selector: ColumnSelector, layout: Layout) -> None:
        names = " and ".join(map(quoted, layout.time_columns))
        frequency = layout.frequency
        if not names:
            used = {*layout.inputs(training=True), *layout.keys}
            unused = [column for column in selector.columns if column.name not in used]
            if any(column.kind == "time" or self.columns is None for column in unused):
                detail = (
                    "No column gives each row a time of its own, so the rows are taken as they come, from the "
                    "oldest to the newest. If a column orders them, name it in model.time_column."
                )
                selector.decide("clock", detail, FIELD)
        elif frequency is None:
            detail = (
                f"Rows are in the order of {names}, which is no regular clock, so each row is one step, however "
                "long after the last. For a regular clock, name one in model.time_column."
            )
            selector.decide("clock", detail, FIELD)
        elif frequency.has_closed_slots or not self._clock_goes_without_saying(selector, layout):
            detail = (
                f"Rows are in the order of {names}. {_described(frequency)} Name another clock in {FIELD}."
            )
            selector.decide("clock", detail, FIELD)

    def _clock_goes_without_saying(self, selector: ColumnSelector, layout: Layout) -> bool:
        """Whether the request names it, or it neither moves a row nor takes a column from the model."""
        if self.time_column is not None:
            return layout.time_columns == [self.time_column]
        is_checked = self.columns is not None and selector.table.n_rows <= LEADING_ROWS
        return is_checked and not leading_pairs(selector.table, layout).ever_falls

    def most_components(self, sample: Rows) -> tuple[int, str]:
        return len(sample), "rows"


def _described(frequency: Frequency) -> str:
    closed = [day for day, is_open in zip(WEEKDAYS, frequency.week, strict=True) if is_open == "0"]
    if frequency.hours:
        closed.append("some times of day")
    sentence = f"One step is {_step_in_words(frequency)}."
    return f"{sentence} Always absent, and so no steps: {', '.join(closed)}." if closed else sentence


def _step_in_words(frequency: Frequency) -> str:
    if not frequency.dated:
        return f"{frequency.step:g}"
    count = frequency.step / 1e6
    unit = "second"
    if frequency.counts_years:
        count = frequency.step
        unit = "year"
    elif frequency.months:
        count = frequency.months
        unit = "month"
    elif whole := [name for name, length in DURATIONS.items() if frequency.step % length == 0]:
        count = frequency.step / DURATIONS[whole[0]]
        unit = whole[0]
    return f"1 {unit}" if count == 1 else f"{count:g} {unit}s"
