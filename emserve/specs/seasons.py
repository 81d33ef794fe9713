"""The `seasons` of a regression: sines and cosines of the time column, as terms."""

from dataclasses import replace
from math import isclose
from typing import Annotated, Any, Self

import numpy as np
from pydantic import Field

from emserve.em.data import Variable, Wave
from emserve.numerics.arrays import Array
from emserve.specs.base import bad_model
from emserve.specs.clock import DAY, YEAR, Frequency, Period, duration_of, steps_in
from emserve.specs.clock_detection import find_frequency
from emserve.specs.column_selection import ColumnSelector
from emserve.specs.fields import unless_null
from emserve.specs.layout import Layout
from emserve.specs.predictors import predictor_of
from emserve.specs.terms import Terms
from emserve.specs.time_zones import NEEDS_ONE_COLUMN, TimeZone, Zones
from emserve.specs.times import MICROSECONDS_IN
from emserve.tables.columns import Column, quoted

MAX_SEASONS = 8
SHORT_PERIOD = 12  # steps, up to which a season may have any shape
HARMONICS = 4  # of a longer period
# The standard deviation of a wave that the earlier terms must leave unexplained. A whole wave's is 0.71.
LEAST_SPREAD = 0.2


class Seasons(Terms):
    time_column: str | None = None
    """What `seasons` are terms of. Default: the only column of the kind `time`."""
    time_zone: TimeZone | None = unless_null()
    """Whose clock the seasons follow, such as "Europe/Berlin" or "UTC". Default: the one that the data does."""
    seasons: Annotated[list[Period], Field(max_length=MAX_SEASONS, fail_fast=True)] = []
    """Periods, such as "7d", "1y" or a number of steps. Each adds sines and cosines of the time column as terms."""

    def with_seasons(self, selector: ColumnSelector, layout: Layout) -> Layout:
        """The layout has a regression's variables. The time column joins them, unless it is a predictor already."""
        if not self.seasons:
            if self.time_zone is not None and not layout.time_zones:
                raise bad_model("time_zone", NEEDS_ONE_COLUMN)
            return layout
        column = self._time_of_seasons(selector, layout)
        variables = list(layout.variables)
        if column.name not in layout.names:
            variables.insert(0, replace(predictor_of(selector, column), has_slope=False))
        place = [variable.name for variable in variables].index(column.name)
        time = variables[place]
        if time.levels is not None or place == len(variables) - 1 or time.is_exposure:
            detail = (
                f"Seasons need dates or numbers in a column of their own, and {quoted(time.name)} is none."
            )
            raise bad_model("time_column", detail)
        if _unit_of(column, time) not in (None, YEAR):
            layout = self._in_followed_zone(selector, layout, column)
            time = replace(time, time_zone=layout.time_zone)
        values = selector.sample_of(time, column) + time.centre
        waves = _waves(self.seasons, time, values, _unit_of(column, time), layout.frequency)
        variables[place] = replace(time, waves=waves)
        detail = (
            f"The seasons are the terms {', '.join(wave.name for wave in waves)}: the first harmonics that the "
            "times tell apart. For another shape, leave out model.seasons and list columns of your own."
        )
        selector.decide("season_terms", detail, "model.seasons")
        return replace(layout, variables=tuple(variables))

    def _in_followed_zone(self, selector: ColumnSelector, layout: Layout, column: Column) -> Layout:
        """Sequences whose rows come at fixed times of day have shown their zone already."""
        if layout.frequency and not layout.frequency.runs_through_changes:
            return layout
        zones = Zones(selector, column, self.time_zone)
        followed = zones.of_values([selector.column(layout.names[-1], "model.response_column")])
        if layout.time_column is None:
            zones.decide(followed)
        return zones.applied(layout, followed)

    def resolved(self, selector: ColumnSelector, layout: Layout, **fields: Any) -> tuple[Self, Layout]:
        """Refits and groups inherit the zone, which their own rows may not show. Sequences settle it themselves."""
        if layout.time_column is None and (name := layout.zoned_column):
            zones = Zones(selector, selector.column(name, "model.time_column"), self.time_zone)
            fields["time_zone"] = zones.settled(layout.time_zones)
        return super().resolved(selector, layout, **fields)

    def _time_of_seasons(self, selector: ColumnSelector, layout: Layout) -> Column:
        if name := layout.time_column or self.time_column:
            return selector.column(name, "model.time_column")
        times = [column for column in selector.columns if column.kind == "time" and column.type != "text"]
        if len(times) != 1:
            raise bad_model(
                "time_column", "Seasons are terms of a column of times. Name it in model.time_column."
            )
        return selector.column(times[0].name, "model.time_column")


def seasonal_column(layout: Layout) -> str | None:
    return next((variable.name for variable in layout.variables if variable.waves), None)


def _unit_of(column: Column, time: Variable) -> float | None:
    """Of the variable's values, in microseconds. None for plain numbers."""
    if time.date_format:
        return DAY
    return YEAR if column.time_format == "%Y" else MICROSECONDS_IN.get(column.time_format or "")


def _waves(
    seasons: list[Period], time: Variable, values: Array, unit: float | None, frequency: Frequency | None
) -> tuple[Wave, ...]:
    """A wave is passed over if the times cannot tell it from the earlier terms, as days cannot a week's fourth."""
    are_dates = unit is not None and unit != YEAR
    if frequency is None:
        times = np.unique(np.rint(values * unit).astype(np.int64) if unit and are_dates else values)
        frequency = find_frequency(times[:-1], times[1:], are_dates, unit == YEAR)
    terms = [np.ones(len(values)), *([values - time.centre] if time.has_slope else [])]
    waves: list[Wave] = []
    for season in seasons:
        length = _length_of(season, time.name, unit, frequency)
        steps = steps_in(season, frequency) if frequency else None
        count = int(steps // 2) if steps is not None and steps <= SHORT_PERIOD else HARMONICS
        n_before = len(waves)
        for harmonic in range(1, count + 1):
            for function in ("cos", "sin"):
                name = f"{function}{harmonic}({time.name}, {season if isinstance(season, str) else f'{season:g}'})"
                wave = Wave(name, length / harmonic, is_sine=function == "sin")
                basis = np.linalg.qr(np.stack(terms, axis=1))[0]
                cells = wave.at(values)
                if np.std(cells - basis @ (basis.T @ cells)) >= LEAST_SPREAD:
                    terms.append(cells)
                    waves.append(wave)
        if len(waves) == n_before:
            detail = (
                f"Column {quoted(time.name)} cannot show the season {season!r}: its times are too far apart or span "
                "too little of it, or an earlier season has its terms. Leave it out."
            )
            raise bad_model("seasons", detail)
    return tuple(waves)


def _length_of(season: Period, name: str, unit: float | None, frequency: Frequency | None) -> float:
    """In the units of the time column's values."""
    if isinstance(season, str):
        if unit is None:
            detail = f"Column {quoted(name)} holds plain numbers, so give the season {season!r} as a number of steps."
            raise bad_model("seasons", detail)
        return duration_of(season) / unit
    if unit is None or unit == YEAR:
        return season * (frequency.step if frequency else 1)
    if frequency is None:
        detail = (
            f"Column {quoted(name)} has no regular steps, so give the season as a duration, such as '7d'."
        )
        raise bad_model("seasons", detail)
    if not frequency.dated:  # nanoseconds that are too fine for dates
        return season * frequency.step
    # A season of whole weeks or days also spans their closed slots.
    durations = [season * span / frequency.steps_in(span) for span in (7 * DAY, DAY)]
    fitting = (duration for duration in durations if isclose(frequency.steps_in(duration), season))
    return next(fitting, season * frequency.step) / unit
