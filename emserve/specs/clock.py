"""A regular clock: how many steps lie between two times, which times follow one, and the steps of a period."""

from dataclasses import dataclass
from functools import cached_property
from typing import Annotated

import numpy as np
from pydantic import Field

from emserve.numerics.arrays import Array
from emserve.tables.zones import HOUR, instants_of, local_times

DAY = 86_400_000_000  # microseconds
WEEK = 7 * DAY
YEAR = 365.2425 * DAY
MONTH = YEAR / 12
EVERY_DAY = "1111111"
FIRST_MONDAY = 4 * DAY  # of 1970
MOST_STEPS = 2**53
_UNITS = {"min": DAY / 1440, "h": DAY / 24, "d": DAY, "w": WEEK, "mo": MONTH, "y": YEAR}

# A duration, or a number of steps.
Period = (
    Annotated[str, Field(pattern=rf"^[1-9][0-9]{{0,5}}({'|'.join(_UNITS)})$")]
    | Annotated[int, Field(ge=2, le=10**9)]
    | Annotated[float, Field(ge=2, le=10**9)]
)


def duration_of(period: str) -> float:
    """In microseconds."""
    unit = period.lstrip("0123456789")
    return int(period.removesuffix(unit)) * _UNITS[unit]


@dataclass(frozen=True)
class Frequency:
    """How often rows come. Dates are microseconds since 1970.

    Where some days or hours never have rows, the step divides a day into slots, and only the open slots are steps.
    """

    step: float
    dated: bool = False  # its times are dates, or numbers of years
    counts_years: bool = False
    months: int = 0  # the step, if it is one of calendar months, whose lengths differ
    at_month_end: bool = False
    week: str = EVERY_DAY  # the open days, from Monday
    hours: tuple[tuple[int, int], ...] = ()  # the runs of open slots in a day; none if all are open
    phase: int = 0  # from midnight to the day's first slot
    zone: str | None = None  # whose clock the slots, days and seasons follow, unless that is UTC
    named_periods: tuple[float, ...] = ()  # in steps: the seasons that the request names
    shares_steps: bool = (
        False  # a row between two steps shares the earlier one, so that seasons keep their phase
    )

    @property
    def has_closed_slots(self) -> bool:
        return self.week != EVERY_DAY or bool(self.hours)

    @property
    def runs_through_changes(self) -> bool:
        """Whether rows keep coming at the same distances when clocks change, as they do every hour."""
        return HOUR % self.step == 0 and not self.has_closed_slots

    @property
    def _counted_zone(self) -> str | None:
        """Where rows run through a change of clocks, only a season skips or repeats an hour's steps."""
        return None if self.runs_through_changes and not self.shares_steps else self.zone

    @cached_property
    def _slots_a_day(self) -> int:
        return round(DAY / self.step)

    @cached_property
    def _open_slots(self) -> Array:
        """Of a week, ascending."""
        runs = self.hours or ((0, self._slots_a_day),)
        of_day = np.concatenate([np.arange(*run) for run in runs])
        days = np.flatnonzero([is_open == "1" for is_open in self.week])
        return (days[:, None] * self._slots_a_day + of_day).ravel()

    def slots_of(self, times: Array) -> Array:
        """The nearest slots, counted from a Monday's first."""
        return np.rint((times - FIRST_MONDAY - self.phase) / self.step).astype(np.int64)

    def _n_open_before(self, slots: Array) -> Array:
        weeks, within = np.divmod(slots, 7 * self._slots_a_day)
        return weeks * len(self._open_slots) + np.searchsorted(self._open_slots, within)

    def distances(self, earlier: Array, later: Array) -> Array:
        """In steps, not rounded. A row in a closed slot is a step of its own."""
        return self._distances(*(local_times(self._counted_zone, each) for each in (earlier, later)))

    def _distances(self, earlier: Array, later: Array) -> Array:
        distances = (later - earlier) / self.step
        if not self.has_closed_slots:
            return distances
        first = self.slots_of(earlier) + 1
        stop = np.maximum(self.slots_of(later), first)
        n_open = self._n_open_before(stop) - self._n_open_before(first)
        return distances - (stop - first - n_open)

    def n_absent(self, earlier: Array, later: Array) -> Array:
        """The steps between the times of two consecutive rows, or −1 where they share one.

        Where dates that share steps go back, as when clocks change, it is −1 less the steps that they go back.
        """
        earlier, later = (local_times(self._counted_zone, each) for each in (earlier, later))
        n_steps = np.rint(self._distances(earlier, later))
        if self.shares_steps and self.has_closed_slots:
            first, last = (self._n_open_before(self.slots_of(each) + 1) for each in (earlier, later))
            n_steps = last - first
        least = np.where(self.shares_steps & (self.dated | (later >= earlier)), -MOST_STEPS, 0)
        return np.clip(n_steps - 1, least, MOST_STEPS).astype(np.int64)

    def times_after(self, times: Array, n_steps: Array) -> Array:
        """The times so many steps later. The two arguments broadcast."""
        zone = self._counted_zone
        return instants_of(zone, self._times_after(local_times(zone, times), n_steps))

    def next_rows(self, times: Array, count: int) -> tuple[Array, Array]:
        """[m, count] twice: the times of the rows that will follow `times` [m], and how many steps later each is."""
        numbers = np.arange(1, count + 1)
        if self._counted_zone is None or not self.runs_through_changes:
            return self.times_after(times[:, None], numbers), np.tile(numbers, (len(times), 1))
        ahead = self._times_after(times[:, None], numbers)
        return ahead, 1 + self.n_absent(times[:, None], ahead)

    def _times_after(self, times: Array, n_steps: Array) -> Array:
        if self.months:
            return self._months_after(times.astype(np.int64), n_steps * self.months)
        if self.has_closed_slots:
            numbers = self._n_open_before(self.slots_of(times) + 1) + n_steps - 1
            weeks, within = np.divmod(numbers, len(self._open_slots))
            return FIRST_MONDAY + self.phase + weeks * WEEK + self._open_slots[within] * int(self.step)
        if times.dtype.kind == "i" and self.step == int(self.step):
            return times + n_steps * int(self.step)
        return times + n_steps * self.step

    def _months_after(self, times: Array, n_months: Array) -> Array:
        months, days, _ = calendar_of(times)
        months = months + n_months
        firsts = first_days(months)
        last_days = first_days(months + 1) - firsts - 1
        days = last_days if self.at_month_end else np.minimum(days, last_days)
        return (firsts + days) * DAY + times % DAY

    def steps_in(self, duration: float) -> float:
        """Closed slots are no steps, in a duration long enough to hold them."""
        if self.counts_years:
            return duration / YEAR / self.step
        steps = duration / self.step
        if self.hours and duration >= DAY:
            steps *= sum(stop - first for first, stop in self.hours) / self._slots_a_day
        if duration >= WEEK:
            steps *= self.week.count("1") / 7
        return steps

    @property
    def periods(self) -> list[float]:
        """In steps: the seasons that a model may have, those that are named first."""
        of_calendar = [self.steps_in(duration) for duration in (DAY, WEEK, YEAR)] if self.dated else []
        return [*self.named_periods, *(steps for steps in of_calendar if steps >= 2)]


def steps_in(period: str | float, frequency: Frequency | None) -> float | None:
    """Not always a whole number. None for a duration, unless the clock is regular and has dates."""
    if not isinstance(period, str):
        return float(period)
    if frequency is None or not frequency.dated:
        return None
    return round(frequency.steps_in(duration_of(period)), 9)


def first_days(months: Array) -> Array:
    """Days since 1970, from months since 1970."""
    return months.astype("datetime64[M]").astype("datetime64[D]").astype(np.int64)


def calendar_of(times: Array) -> tuple[Array, Array, Array]:
    """The months since 1970, the days since each month's first, and the days until its last."""
    days = times // DAY
    months = days.astype("datetime64[D]").astype("datetime64[M]").astype(np.int64)
    return months, days - first_days(months), first_days(months + 1) - 1 - days
