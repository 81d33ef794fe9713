"""The clock that a table follows: UTC, or a local one that daylight saving moves.

Offsets in the cells only say where the times were written. Shops follow that clock, but the sun and many machines do
not, and a log in UTC may record people who follow another. So the data decides wherever it spans a change of clocks.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated

import numpy as np
from pydantic import AfterValidator, Field
from scipy.ndimage import uniform_filter1d
from scipy.special import ndtri, stdtr

from emserve.numerics.arrays import Array
from emserve.specs.base import bad_model
from emserve.specs.clock import DAY, Frequency
from emserve.specs.clock_detection import find_frequency
from emserve.specs.column_selection import ColumnSelector
from emserve.specs.layout import Layout
from emserve.specs.times import MICROSECONDS_IN, Pairs, days_of
from emserve.tables.cells import as_numbers, one_array, without_codes
from emserve.tables.columns import Column, quoted
from emserve.tables.zones import HOUR, MAIN_ZONES, is_utc, is_zone, local_times, offsets_at

FIELD = "model.time_zone"
NEEDS_ONE_COLUMN = (
    "A time zone is for a clock or seasons whose dates and times are in one column. Leave it out."
)
MOST_ROWS = 2**20  # that are compared, from the table's first
MOST_COLUMNS = 4
MOST_HOURS = 20 * 365 * 24  # up to the latest
LAGS = (7 * 24, 14 * 24)  # in hours: whole weeks, so that weekdays match
# In standard errors: the evidence that overrules a column's own zone, and that gives one to a column without.
AGAINST_OWN_ZONE = 2.0
FOR_OTHER_ZONE = 3.0


def _checked_zone(name: str) -> str:
    if not is_zone(name):
        raise ValueError("is no time zone. Give a name such as Europe/Berlin, or UTC")
    return name


TimeZone = Annotated[str, Field(max_length=64), AfterValidator(_checked_zone)]


class Zones:
    """Chooses for one column of dates. Each choice is a tuple as in `Layout.time_zones`."""

    def __init__(self, selector: ColumnSelector, column: Column, named: str | None) -> None:
        self._selector = selector
        self._column = column
        self._named = named
        self._own = tuple(column.time_zones)
        self._holds_instants = bool(self._own) or column.time_format in MICROSECONDS_IN
        self._is_local = bool(self._own) and not is_utc(self._own[0])
        if named and not is_utc(named) and not self._holds_instants:
            detail = (
                f"The times in {quoted(column.name)} have no offset. If they are local, leave out time_zone. "
                "If they are in UTC, write them with a Z."
            )
            raise bad_model("time_zone", detail)

    @property
    def _default(self) -> tuple[str, ...]:
        return (self._named,) if self._named else self._own

    def _rivals(self, first: int, last: int) -> list[str]:
        """The zones whose clocks change between these times, and which the data may follow."""
        if self._named:
            return []
        days = np.append(np.arange(max(first, last - MOST_HOURS * HOUR), last, 7 * DAY), last)
        zones = self._own[:1] if self._is_local else MAIN_ZONES
        return [zone for zone in zones if np.ptp(offsets_at(zone, days))]

    def of_steps(self, pairs: Pairs) -> tuple[tuple[str, ...], Frequency | None]:
        """With the frequency on that clock. Rows at the same local times of day follow the local clock."""
        best = self._default
        frequency, n_even = _steps_on(best, pairs)
        has_times_of_day = (pairs.later % DAY).any()
        is_unaffected = frequency is not None and frequency.step <= HOUR and not frequency.has_closed_slots
        if n_even == len(pairs.later) or not (has_times_of_day or self._is_local) or is_unaffected:
            return best, frequency
        rivals = self._rivals(int(pairs.earlier.min()), int(pairs.later.max()))
        for zone in ["UTC"] if rivals and self._is_local else rivals:
            other, n_other = _steps_on((zone,), pairs)
            if n_other > n_even and other and (other.step > HOUR or other.has_closed_slots):
                best = (zone,)
                frequency = other
                n_even = n_other
        return best, frequency

    def of_values(self, columns: Sequence[Column]) -> tuple[str, ...]:
        """The clock on which these columns are most like themselves a week or two before."""
        if self._named:
            return self._default
        hours, series = self._by_hour(columns)
        rivals = self._rivals(int(hours[0]), int(hours[-1])) if len(hours) else []
        gains = {zone: _gain(offsets_at(zone, hours) // HOUR, series) for zone in rivals}
        if not gains:
            return self._default
        best = max(gains, key=gains.__getitem__)
        if self._is_local:
            return ("UTC",) if gains[best] < -AGAINST_OWN_ZONE else self._default
        return (best,) if gains[best] > FOR_OTHER_ZONE else self._default

    def _by_hour(self, columns: Sequence[Column]) -> tuple[Array, Array]:
        """[hours] their starts, and [columns, hours] each one's mean, less that of the day around it."""
        time = self._column
        columns = [each for each in columns if each.type in ("number", "integer")][:MOST_COLUMNS]
        cells = self._selector.table.read([time.name, *(each.name for each in columns)], 0, MOST_ROWS)
        dates = without_codes(one_array(cells[0]), time.missing_codes)
        hours = np.floor(24 * days_of(dates, time.name, time.time_format or "date", 0) + 1e-6)
        is_used = hours > np.nanmax(hours, initial=-np.inf) - MOST_HOURS
        if not columns or not np.diff(hours[is_used] % 24).any():
            return np.empty(0), np.empty(0)
        first = int(hours[is_used].min())
        places = hours[is_used].astype(np.int64) - first
        series = []
        for column, own in zip(columns, cells.columns[1:], strict=True):
            values = as_numbers(own, column.name, missing_codes=column.missing_codes)[is_used]
            means = np.bincount(places, np.nan_to_num(values)) / np.bincount(places, ~np.isnan(values))
            is_seen = ~np.isnan(means)
            usual = uniform_filter1d(np.nan_to_num(means), 24) / uniform_filter1d(1.0 * is_seen, 24)
            series.append((means - usual) / (column.std or 1))
        return (first + np.arange(places.max() + 1)) * HOUR, np.array(series)

    def applied(self, layout: Layout, zones: tuple[str, ...]) -> Layout:
        return replace(layout.in_zones(zones), writes_offsets=self._is_local)

    def settled(self, zones: tuple[str, ...]) -> str | None:
        """The `time_zone` that repeats this choice, where one can."""
        is_settled = self._holds_instants and len(zones) == 1 and (self._is_local or not is_utc(zones[0]))
        return self._named or (zones[0] if is_settled else None)

    def decide(self, zones: tuple[str, ...]) -> None:
        name = quoted(self._column.name)
        is_in_utc = not zones or is_utc(zones[0])
        if self._named or (is_in_utc and not self._is_local):
            return
        if is_in_utc:
            found = f"The data does not move with the daylight saving of {name}, so its days are those of UTC"
        elif not self._is_local:
            found = f"The data moves with the daylight saving of {zones[0]}, so its days do too"
        elif len(zones) > 1:
            found = f"Days are those of the clock of {name}, at {zones[0]} until new rows have another offset"
        else:
            found = f"Days are those of the clock of {name}, which keeps the time of {zones[0]}"
        self._selector.decide("time_zone", f"{found}. Name another clock in {FIELD}.", FIELD)


def _steps_on(zones: tuple[str, ...], pairs: Pairs) -> tuple[Frequency | None, int]:
    """The frequency on that clock, and how many of the pairs are one step apart to within half an hour."""
    zone = zones[0] if zones and not is_utc(zones[0]) else None
    earlier = local_times(zone, pairs.earlier)
    later = local_times(zone, pairs.later)
    rises = later > earlier
    frequency = find_frequency(earlier[rises], later[rises], are_dates=True, are_years=False)
    if frequency is None:
        return None, 0
    misses = frequency.times_after(earlier, np.ones(1, dtype=int)) - later
    return frequency, int(np.count_nonzero(abs(misses) < min(HOUR, frequency.step) / 2))


def _gain(offsets: Array, series: Array) -> float:
    """By how many standard errors the weeks after a change of clocks match those before it better in local time.

    `offsets` [hours] are in hours, and `series` is [columns, hours].
    """
    gains = np.zeros(len(offsets))
    for lag in LAGS:
        later = lag + np.flatnonzero(offsets[lag:] != offsets[:-lag])
        same_in_utc = later - lag
        same_locally = np.maximum(same_in_utc + offsets[later] - offsets[same_in_utc], 0)
        errors_in_utc = abs(series[:, later] - series[:, same_in_utc])
        local_errors = abs(series[:, later] - series[:, same_locally])
        gains[later] += np.nansum(errors_in_utc - local_errors, axis=0)
    by_day = np.add.reduceat(gains, np.arange(0, len(gains), 24))
    by_day = by_day[by_day != 0]
    if len(by_day) < 2:
        return 0.0
    # Days count as independent. They are few, so Student's t is brought to the normal scale.
    t = by_day.mean() / by_day.std(ddof=1) * np.sqrt(len(by_day))
    return float(-np.sign(t) * ndtri(stdtr(len(by_day) - 1, -abs(t))))
