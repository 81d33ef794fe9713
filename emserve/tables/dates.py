"""Dates and times in the usual spellings. A time without a zone is taken as UTC."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from emserve.tables.month_names import MONTHS, in_english
from emserve.tables.numbers import PROBE_CELLS, cast_or_none, keep_where, matches

TIMESTAMP = pa.timestamp("us")
DAY = 86_400_000_000  # microseconds

_NUMPY_UNITS = {"H": "h", "T": "m", "min": "m", "S": "s"} | {u: u for u in ("D", "h", "s", "ms", "us", "ns")}
_NAME = "(?P<name>" + "|".join(MONTHS) + r")(?:uary|ruary|ch|il|e|y|ust|t|tember|ober|ember)?\.?"
_DAY = r"(?P<day>\d\d?)(?:st|nd|rd|th|\.)?"
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
# Hours from UTC. A name that several zones share has its North American meaning, or else its commonest.
_ZONE_NAMES = {
    -10: "hst",
    -9: "akst",
    -8: "akdt pst",
    -7: "pdt mst",
    -6: "mdt cst",
    -5: "cdt est",
    -4: "edt ast",
    -3: "adt art brt",
    0: "z utc gmt wet",
    1: "west bst cet mez wat",
    2: "cest mesz eet sast cat",
    3: "eest msk eat",
    5: "pkt",
    5.5: "ist",
    7: "wib ict",
    8: "sgt hkt awst pht myt",
    9: "jst kst",
    9.5: "acst",
    10: "aest",
    10.5: "acdt",
    11: "aedt",
    12: "nzst",
    13: "nzdt",
}
_ZONES = {name: hours for hours, names in _ZONE_NAMES.items() for name in names.split()}
_YEAR = r"(?P<year>[12]\d{3})"
_QUARTER = "[qkt](?P<quarter>[1-4])"  # also kwartaal or kvartal, and trimestre
_WEEK_WORD = "(?:week|wk|[ck]?w) ?"  # also calendar week, and Kalenderwoche
_WEEK = rf"{_WEEK_WORD}(?P<week>\d\d?)"
_CLOCK = (
    r"(?:[t:]|,? +| at )(?P<hour>\d\d?)[:.](?P<minute>\d\d)(?:[:.](?P<second>\d\d(?:[.,]\d+)?))?"
    rf"[ \x{{202f}}]?(?:(?P<half>[ap])\.?m\.?)? ?(?P<zone>{'|'.join(_ZONES)})?"
    r"(?:(?P<zone_sign>[-+])(?P<zone_hour>\d\d??)(?::?(?P<zone_minute>\d\d))?)?(?: \([a-z ]+\)| utc)?"
)
# `first` and `next` are the day and the month, in an order that the spelling leaves open.
_SPELLINGS = [
    r"(?P<year>\d{4})[-/.](?P<month>\d\d?)[-/.](?P<day>\d\d?)",
    r"(?P<first>\d\d?)[-/.](?P<next>\d\d?)[-/.](?P<year>\d{4})",
    r"(?P<first>\d\d?)/(?P<next>\d\d?)/(?P<year>\d\d)",
    r"(?P<first>\d\d)[-.](?P<next>\d\d)[-.](?P<year>\d\d)",
    rf"{_WEEKDAY}{_DAY}[-/ ]?{_NAME}[-/, ]*(?P<year>\d{{4}}|\d\d)",
    rf"{_WEEKDAY}{_NAME}[- ]{_DAY}[-, ]+(?P<year>\d{{4}})",
    rf"{_YEAR}(?:[-/]|[- ]?m)(?P<month>\d\d)",
    rf"{_YEAR}m(?P<month>\d)",
    rf"(?P<month>\d\d?)[-/.]{_YEAR}",
    rf"{_NAME}(?:[-/]|,? ?)(?P<year>\d{{4}})",
    rf"{_NAME}(?:[- ]| ?')(?P<year>\d\d)",
    rf"{_YEAR}[-/ ]?{_NAME}",
    rf"{_YEAR}[-/: ]?{_QUARTER}",
    r"q(?P<quarter>[1-4])(?:[-/ ]| ?')(?P<year>[12]\d{3}|\d\d)",
    r"(?P<quarter>[1-4])(?:q|(?:st|nd|rd|th) quarter) ?(?P<year>[12]\d{3}|\d\d)",
    rf"{_YEAR}[-/ ]?{_WEEK}(?:-?(?P<weekday>[1-7]))?",
    rf"{_WEEK}[-/, ]+{_YEAR}",
]
# As `date`, C's ctime and git write it: Tue Mar  5 10:00:00 UTC 2024, with any offset after the year.
_YEAR_LAST = r"^([a-z ]+?) +(\d\d?) (\d\d:\d\d:\d\d(?: [a-z]+| [-+]\d{4})?) (\d{4})"
_COMPACT = r"^(\d{4})(\d\d)(\d\d)t(\d\d)(\d\d)(\d\d)"  # ISO 8601's basic format
# A quick test that spares most text the spellings above.
DATE_LIKE = (
    r"(?i)^(?:\d+[-/.]\d+[-/.]\d|\d{4}[-/]\d|\d+[-/]\d{4}|[01]\d\.(?:19|20)\d\d$|\d{4}[-/: ]?[mqkt]\d"
    r"|q[1-4][-/ ']+\d\d|[1-4](?:q|.. quarter) ?\d\d"
    rf"|\d{{4}}[-/ ]?{_WEEK_WORD}\d|{_WEEK_WORD}\d\d?[-/, ]+\d{{4}}|\d{{8}}t\d{{4}}"
    rf"|\d{{4}}[-/ ]?(?:{'|'.join(MONTHS)})|.{{0,16}}(?:{'|'.join(MONTHS)}).*\d\d)"
)
TIME_OF_DAY = r"(?i)^\d\d?(?::\d\d(?::\d\d(?:[.,]\d+)?)?|\.\d\d\.\d\d)(?:\W?[ap]\.?m\.?)?$"
ISO_DATE = r"^\d{4}-\d\d-\d\d"


def parse_dates(text: pa.Array, day_first: bool) -> pa.Array:
    """Timestamps; null for what is not a real date in this order of day and month."""
    if (iso := cast_or_none(text, TIMESTAMP)) is not None:
        return iso
    text = pc.utf8_lower(pc.replace_substring(text, "\u00a0", " "))
    dates = _parse_english(text, day_first)
    if dates.null_count > text.null_count:
        dates = pc.coalesce(dates, _parse_english(in_english(text), day_first))
    return dates


def _parse_english(text: pa.Array, day_first: bool) -> pa.Array:
    dates = pa.nulls(len(text), TIMESTAMP)
    text = keep_where(matches(text, DATE_LIKE), text)
    if text.null_count == len(text):
        return dates
    text = _with_clock_last(text)
    for spelling in _SPELLINGS:
        if text.null_count == len(text):
            break
        if not matches(text, f"^{spelling}").true_count:  # far quicker to compile without the clock
            continue
        parts = pc.extract_regex(text, f"^{spelling}(?:{_CLOCK})?$")
        if parts.null_count < len(parts):
            dates = pc.coalesce(dates, _assemble(parts, day_first))
            text = keep_where(parts.is_null(), text)
    return dates


def _with_clock_last(text: pa.Array) -> pa.Array:
    text = pc.replace_substring_regex(text, _YEAR_LAST, r"\1 \2 \4 \3")
    return pc.replace_substring_regex(text, _COMPACT, r"\1-\2-\3t\4:\5:\6")


def parse_offsets(text: pa.Array) -> np.ndarray:
    """By how many microseconds each time is written ahead of UTC. NaN for one without a zone or an offset."""
    text = _with_clock_last(pc.utf8_lower(pc.utf8_trim_whitespace(text)))
    parts = pc.extract_regex(text, f"{_CLOCK}$")
    fields = dict(zip(parts.type.names, parts.flatten(), strict=True))
    is_written = pc.or_(pc.not_equal(fields["zone"], ""), pc.not_equal(fields["zone_sign"], ""))
    return np.where(np.asarray(is_written.fill_null(False)), 6e7 * _zone_minutes(fields), np.nan)


def _numbers(digits: pa.Array, default: int = 0) -> np.ndarray:
    digits = keep_where(pc.not_equal(digits, ""), digits)
    return pc.replace_substring(digits, ",", ".").cast(pa.float64()).fill_null(default).to_numpy()


def _zone_minutes(fields: dict[str, pa.Array]) -> np.ndarray:
    minutes = 60 * _numbers(fields["zone_hour"]) + _numbers(fields["zone_minute"])
    is_behind = np.asarray(pc.equal(fields["zone_sign"], "-").fill_null(False))
    named = pa.array(_ZONES.values()).take(pc.index_in(fields["zone"], pa.array(_ZONES)))
    return np.where(is_behind, -minutes, minutes) + 60 * named.fill_null(0).to_numpy()


def _assemble(parts: pa.StructArray, day_first: bool) -> pa.Array:
    fields = dict(zip(parts.type.names, parts.flatten(), strict=True))
    if "first" in fields:
        order = ("day", "month") if day_first else ("month", "day")
        fields.update(zip(order, (fields["first"], fields["next"]), strict=True))

    def number(name: str, default: int = 0) -> np.ndarray:
        return _numbers(fields[name], default) if name in fields else np.full(len(parts), default)

    def holds(name: str, value: str) -> np.ndarray:
        return pc.equal(fields[name], value).fill_null(False).to_numpy(zero_copy_only=False)

    year = number("year")
    is_short = pc.utf8_length(fields["year"]).fill_null(0).to_numpy() == 2
    year = np.where(is_short, year + np.where(year < 69, 2000, 1900), year)  # as POSIX reads %y
    if "name" in fields:
        month = pc.index_in(fields["name"], pa.array(MONTHS)).fill_null(0).to_numpy() + 1
    else:
        month = 3 * number("quarter") - 2 if "quarter" in fields else number("month", 1)
    hour, minute, second = number("hour"), number("minute"), number("second")
    hour = np.where(holds("half", ""), hour, hour % 12 + 12 * holds("half", "p"))
    zone = _zone_minutes(fields)

    months = (12 * (year - 1970) + month - 1).astype(np.int64).astype("datetime64[M]")
    days = months.astype("datetime64[D]") + (number("day", 1) - 1).astype(np.int64)
    clock = np.rint(1e6 * (3600 * hour + 60 * (minute - zone) + second)).astype(np.int64)
    real = (month >= 1) & (month <= 12) & (days.astype("datetime64[M]") == months)
    if "week" in fields:  # an ISO week belongs to the year of its Thursday
        thursdays = np.busday_offset(days, number("week").astype(np.int64) - 1, "forward", "Thu")
        real = thursdays.astype("datetime64[Y]") == days.astype("datetime64[Y]")
        days = thursdays + number("weekday", 1).astype(np.int64) - 4
    real &= (hour <= 24) & (minute < 60) & (second < 61) & parts.is_valid().to_numpy(zero_copy_only=False)
    return pa.array(days.astype(np.int64) * DAY + clock, TIMESTAMP, mask=~real)


def parse_times_of_day(text: pa.Array) -> pa.Array:
    """Timestamps on 1 January 1970; null for what is not a time of day."""
    times = keep_where(matches(text, TIME_OF_DAY), text)
    return parse_dates(pc.utf8_replace_slice(times, 0, 0, "1970-01-01 "), day_first=False)


def may_hold_dates(distinct: pa.Array) -> bool:
    """A quick test, which spares most columns of text the parsing."""
    if not matches(distinct, DATE_LIKE).true_count:
        probe = pc.utf8_lower(distinct[:: len(distinct) // PROBE_CELLS + 1])
        if in_english(probe).null_count == len(probe):
            return False
    return not _are_days_without_years(distinct)


def _are_days_without_years(distinct: pa.Array) -> bool:
    """Whether cells such as Apr-21, in the file's order, run through days and not through months of years."""
    parts = pc.extract_regex(pc.utf8_lower(distinct), r"^(?P<name>\pL+)\.?[- ](?P<day>[0-2]\d|3[01])$")
    if parts.null_count:
        return False
    months = parts.field("name")
    n_same = pc.equal(months[1:], months[:-1]).true_count
    return len(months) > 2 * (len(months) - n_same) > 2


def period_starts(ordinals: pa.Array, frequency: str) -> pa.Array:
    """When pandas' periods begin. They count from the one that holds 1 January 1970, which for weeks is 1."""
    unit, _, end = frequency.lstrip("0123456789").partition("-")
    counts = ordinals.fill_null(0).to_numpy()
    end = end.lower()
    if months := {"Y": 12, "A": 12, "Q": 3, "M": 1}.get(unit):
        shift = MONTHS.index(end) - 11 if end in MONTHS else 0  # a year may end in any month
        starts = (months * counts + shift).astype("datetime64[M]").astype("datetime64[D]")
    elif unit == "W":
        starts = (7 * counts - 10 + "sunmontuewedthufrisat".find(end) // 3).astype("datetime64[D]")
    elif unit == "B":
        starts = np.busday_offset(np.datetime64("1970-01-01"), counts)
    elif unit in _NUMPY_UNITS:
        starts = counts.astype(f"datetime64[{_NUMPY_UNITS[unit]}]")
        starts = starts if unit == "D" else starts.astype("datetime64[us]")
    else:
        return ordinals
    return pa.array(starts, mask=ordinals.is_null().to_numpy(zero_copy_only=False))


def has_clock(times: pa.Array) -> bool:
    return bool((times.drop_null().cast(pa.int64()).to_numpy() % DAY).any())


def spell_times(times: pa.Array) -> pa.Array:
    """ISO 8601: 2025-04-03 for dates, 2025-04-03T12:30:00Z for timestamps."""
    if pa.types.is_date(times.type):
        return times.cast(pa.date32()).cast(pa.string())
    text = times.cast(TIMESTAMP, safe=False).cast(pa.string())
    return pc.replace_substring_regex(text, r"^(\S+) (\S+?)(?:\.0+)?$", r"\1T\2Z")
