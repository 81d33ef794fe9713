"""Dates and times in the usual spellings. A time without a zone is taken as UTC."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from emserve.tables.numbers import cast_or_none, keep_where, matches

TIMESTAMP = pa.timestamp("us")
DAY = 86_400_000_000  # microseconds
MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")

_NAME = "(?P<name>" + "|".join(MONTHS) + r")(?:uary|ruary|ch|il|e|y|ust|t|tember|ober|ember)?\.?"
_DAY = r"(?P<day>\d\d?)(?:st|nd|rd|th|\.)?"
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
_CLOCK = (
    r"(?:(?:t|,? +)(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d(?:\.\d+)?))? ?(?P<half>[ap]m)?"
    r" ?(?:z|utc|gmt)?(?:(?P<zone_sign>[-+])(?P<zone_hour>\d\d):?(?P<zone_minute>\d\d)?)?)?"
)
# `first` and `next` are the day and the month, in an order that the spelling leaves open.
_SPELLINGS = [
    r"(?P<year>\d{4})[-/.](?P<month>\d\d?)[-/.](?P<day>\d\d?)",
    r"(?P<first>\d\d?)[-/.](?P<next>\d\d?)[-/.](?P<year>\d{4})",
    r"(?P<first>\d\d?)/(?P<next>\d\d?)/(?P<year>\d\d)",
    r"(?P<first>\d\d)[-.](?P<next>\d\d)[-.](?P<year>\d\d)",
    rf"{_WEEKDAY}{_DAY}[-/ ]?{_NAME}[-/, ]*(?P<year>\d{{4}}|\d\d)",
    rf"{_WEEKDAY}{_NAME}[- ]{_DAY}[-, ]+(?P<year>\d{{4}})",
    r"(?P<year>[12]\d{3})[-/](?P<month>\d\d)",
    r"(?P<month>\d\d?)/(?P<year>[12]\d{3})",
    rf"{_NAME}[- ](?P<year>\d{{4}})",
]
# A quick test that spares most text the spellings above.
DATE_LIKE = rf"(?i)^(?:\d+[-/.]\d+[-/.]\d|\d{{4}}[-/]\d|\d+/\d{{4}}|.{{0,16}}(?:{'|'.join(MONTHS)}).*\d\d)"
ISO_DATE = r"^\d{4}-\d\d-\d\d"


def parse_dates(text: pa.Array, day_first: bool) -> pa.Array:
    """Timestamps; null for what is not a real date in this order of day and month."""
    if (iso := cast_or_none(text, TIMESTAMP)) is not None:
        return iso
    dates = pa.nulls(len(text), TIMESTAMP)
    text = pc.utf8_lower(keep_where(matches(text, DATE_LIKE), text))
    for spelling in _SPELLINGS:
        if text.null_count == len(text):
            break
        parts = pc.extract_regex(text, f"^{spelling}{_CLOCK}$")
        if parts.null_count < len(parts):
            dates = pc.coalesce(dates, _assemble(parts, day_first))
            text = keep_where(parts.is_null(), text)
    return dates


def _assemble(parts: pa.StructArray, day_first: bool) -> pa.Array:
    fields = dict(zip(parts.type.names, parts.flatten(), strict=True))
    if "first" in fields:
        order = ("day", "month") if day_first else ("month", "day")
        fields.update(zip(order, (fields["first"], fields["next"]), strict=True))

    def number(name: str) -> np.ndarray:
        digits = keep_where(pc.not_equal(fields[name], ""), fields[name])
        return digits.cast(pa.float64()).fill_null(0).to_numpy()

    def holds(name: str, value: str) -> np.ndarray:
        return pc.equal(fields[name], value).fill_null(False).to_numpy(zero_copy_only=False)

    year = number("year")
    year = np.where(year < 100, year + np.where(year < 69, 2000, 1900), year)  # as POSIX reads %y
    if "name" in fields:
        month = pc.index_in(fields["name"], pa.array(MONTHS)).fill_null(0).to_numpy() + 1
    else:
        month = number("month")
    day = number("day") if "day" in fields else np.ones(len(parts))
    hour, minute, second = number("hour"), number("minute"), number("second")
    hour = np.where(holds("half", ""), hour, hour % 12 + 12 * holds("half", "pm"))
    zone = (60 * number("zone_hour") + number("zone_minute")) * np.where(holds("zone_sign", "-"), -1, 1)

    months = (12 * (year - 1970) + month - 1).astype(np.int64).astype("datetime64[M]")
    days = months.astype("datetime64[D]") + (day - 1).astype(np.int64)
    clock = np.rint(1e6 * (3600 * hour + 60 * (minute - zone) + second)).astype(np.int64)
    real = (month >= 1) & (month <= 12) & (days.astype("datetime64[M]") == months)
    real &= (hour <= 24) & (minute < 60) & (second < 61) & parts.is_valid().to_numpy(zero_copy_only=False)
    return pa.array(days.astype(np.int64) * DAY + clock, TIMESTAMP, mask=~real)


def has_clock(times: pa.Array) -> bool:
    return bool((times.drop_null().cast(pa.int64()).to_numpy() % DAY).any())


def spell_times(times: pa.Array) -> pa.Array:
    """ISO 8601: 2025-04-03 for dates, 2025-04-03T12:30:00Z for timestamps."""
    if pa.types.is_date(times.type):
        return times.cast(pa.date32()).cast(pa.string())
    text = times.cast(TIMESTAMP, safe=False).cast(pa.string())
    return pc.replace_substring_regex(text, r"^(\S+) (\S+?)(?:\.0+)?$", r"\1T\2Z")
