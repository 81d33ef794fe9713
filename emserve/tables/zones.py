"""Time zones: which ones a column's offsets allow, and the way between instants and the times on a local clock.

Times are microseconds since 1970. A zone is a name of the IANA database, or a fixed offset such as "+01:00".
"""

import re
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from functools import cache
from zoneinfo import ZoneInfo, available_timezones

import numpy as np
import pyarrow as pa

from emserve.numerics.arrays import Array
from emserve.tables.dates import DAY, TIMESTAMP, parse_dates, parse_offsets

MINUTE = 60_000_000
HOUR = 60 * MINUTE
PROBED_CELLS = 500
# One zone for each of the main sets of dates on which clocks change.
MAIN_ZONES = ("Europe/Berlin", "America/New_York", "Australia/Sydney", "Pacific/Auckland", "America/Santiago")
# Offsets do not name their zone. Most places that change their clocks, or lately did, keep the time of one of these.
CHANGING_ZONES = (
    *MAIN_ZONES,
    *(f"Europe/{city}" for city in ("London", "Athens", "Istanbul")),
    *(f"America/{city}" for city in ("Chicago", "Denver", "Los_Angeles", "Anchorage", "Halifax", "St_Johns")),
    *(f"America/{city}" for city in ("Mexico_City", "Sao_Paulo", "Asuncion")),
    *("Australia/Adelaide", "Atlantic/Azores", "Africa/Cairo", "Asia/Jerusalem", "Asia/Tehran"),
)

_FIXED = re.compile(r"([-+])([01]\d|2[0-3]):([0-5]\d)")
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)
_KNOWN_TIMES = (-700_000 * DAY, 2_900_000 * DAY)  # within the years 1 to 9999 of Python's dates
_names = cache(available_timezones)


def is_zone(name: str) -> bool:
    return bool(_FIXED.fullmatch(name)) or name in _names()


def is_utc(zone: str) -> bool:
    return zone in ("UTC", "Etc/UTC", "+00:00")


@cache
def _rules(zone: str) -> tzinfo:
    if not (fixed := _FIXED.fullmatch(zone)):
        return ZoneInfo(zone)
    sign, hours, minutes = fixed.groups()
    return timezone(timedelta(hours=int(sign + hours), minutes=int(sign + minutes)))


def _offset(zone: str, instant: int) -> int:
    moment = _EPOCH + min(max(instant, _KNOWN_TIMES[0]), _KNOWN_TIMES[1]) * _MICROSECOND
    return (moment.astimezone(_rules(zone)).utcoffset() or timedelta()) // _MICROSECOND


def offsets_at(zone: str, instants: Array) -> Array:
    """By how much the local clock is ahead of UTC. Only on a day when it changes is each time looked up."""
    flat = instants.ravel().astype(np.int64)
    days, day_of_time = np.unique(flat // DAY, return_inverse=True)
    at_starts = np.array([_offset(zone, day * DAY) for day in days.tolist()], dtype=np.int64)
    at_ends = np.array([_offset(zone, (day + 1) * DAY) for day in days.tolist()], dtype=np.int64)
    offsets = at_starts[day_of_time]
    if (may_differ := (at_starts != at_ends)[day_of_time]).any():
        minutes, minute_of_time = np.unique(flat[may_differ] // MINUTE, return_inverse=True)
        offsets[may_differ] = np.array([_offset(zone, each * MINUTE) for each in minutes.tolist()])[
            minute_of_time
        ]
    return offsets.reshape(instants.shape)


def local_times(zone: str | None, instants: Array) -> Array:
    return instants if zone is None else instants + offsets_at(zone, instants)


def instants_of(zone: str | None, local: Array) -> Array:
    """A time that the clock shows twice is the first. One that it skips is read with the offset from before."""
    if zone is None:
        return local
    before = offsets_at(zone, local - DAY)
    after = offsets_at(zone, local + DAY)
    is_after = (offsets_at(zone, local - before) != before) & (offsets_at(zone, local - after) == after)
    return local - np.where(is_after, after, before)


def is_shown_twice(local: Array) -> Array:
    """Whether the clocks of some zone show each of these times twice, because they are set back."""
    is_twice = np.zeros(len(local), dtype=bool)
    for zone in CHANGING_ZONES:
        is_twice |= local_times(zone, instants_of(zone, local) + HOUR) == local
    return is_twice


def spell_offset(offset: int) -> str:
    hours, minutes = divmod(abs(offset) // MINUTE, 60)
    return f"{'-' if offset < 0 else '+'}{hours:02}:{minutes:02}"


def zones_of(cells: pa.Array, declared: str | None = None) -> list[str]:
    """The zones in which these times may be written, a fixed offset first. Empty if they have no offsets.

    `declared` is the zone of timestamps. Offsets that no one zone explains give UTC.
    """
    declared = declared or getattr(cells.type, "tz", None)
    if declared and not _FIXED.fullmatch(declared):
        return [declared if is_zone(declared) else "UTC"]
    cells = cells.drop_null()
    cells = cells.take(np.linspace(0, len(cells) - 1, min(len(cells), PROBED_CELLS)).astype(int))
    if declared and pa.types.is_timestamp(cells.type):
        instants = np.asarray(cells.cast(TIMESTAMP, safe=False).cast(pa.int64()))
        offsets = offsets_at(declared, instants)
    elif cells.type == pa.string():
        instants, offsets = _written_offsets(cells)
    else:
        return []
    if not len(instants):
        return []
    fixed = [spell_offset(int(offsets[0]))] if offsets.min() == offsets.max() else []
    pairs = list(zip(instants.tolist(), offsets.tolist(), strict=True))
    changing = [zone for zone in CHANGING_ZONES if all(_offset(zone, at) == offset for at, offset in pairs)]
    return [*filter(is_zone, fixed), *changing] or ["UTC"]


def _written_offsets(text: pa.Array) -> tuple[Array, Array]:
    """The instants and the offsets of the cells that have one."""
    offsets = parse_offsets(text)
    if not (has_offset := ~np.isnan(offsets)).any():
        return np.empty(0, dtype=int), np.empty(0, dtype=int)
    readings = (parse_dates(text, day_first) for day_first in (True, False))
    instants = min(readings, key=lambda dates: dates.null_count)
    has_offset &= np.asarray(instants.is_valid())
    return np.asarray(instants.filter(has_offset).cast(pa.int64())), offsets[has_offset].astype(np.int64)


def shared_zones(earlier: Sequence[str], later: Sequence[str]) -> list[str]:
    """Those that two parts of a column both allow. A part with no offsets has no say."""
    if not (earlier and later):
        return [*earlier, *later]
    return [zone for zone in earlier if zone in later] or ["UTC"]
