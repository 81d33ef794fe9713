"""Numbers that are points in time: years, 20180101 and Unix times."""

import re
from datetime import datetime
from math import isclose, sqrt

from emserve.tables.columns import Column, TimeFormat
from emserve.tables.kinds.names import words_of
from emserve.tables.kinds.row_order import RowOrder

YEARS = (1800, 2100)
NAMED_YEARS = (1000, 2200)
MOST_WAVES = 12
FEWEST_DATES = 8  # so many numbers are hardly all dates by chance
# Unix seconds: 1985 to 2065 where the name says so, and otherwise 2001 to 2039.
NAMED_UNIX_TIMES = (5e8, 3e9)
UNIX_TIMES = (1e9, 2.2e9)
NARROW_SPAN = 0.1  # of their size, which is about five years

_CALENDAR: dict[int, TimeFormat] = {
    6: "%Y%m",
    8: "%Y%m%d",
    10: "%Y%m%d%H",
    12: "%Y%m%d%H%M",
    14: "%Y%m%d%H%M%S",
}
_PER_SECOND: dict[TimeFormat, float] = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}
_YEAR = re.compile(r".*(year|jahr|jaar|年|年份|年度)|yr|fy|yyyy|a[nñ]o|anno|ann[eé]e|år|rok|год|vuosi|yıl")
_TIME = re.compile(
    r".*(date|time|stamp|datum|zeit|日期|时间|日付)|t|ts|dt|at|epoch|unix|utc|clock|created|updated|modified|"
    r"fecha|дата|yyyymm(dd)?|ymd"
)
_SPAN = re.compile(r"quarter|month|week|day|period|step")


def names_time(name: str) -> bool:
    return any(pattern.fullmatch(word) for word in words_of(name) for pattern in (_TIME, _SPAN, _YEAR))


def _names_instants(name: str) -> bool:
    """Names such as bytes_per_day and sales_last_year are of amounts."""
    words = words_of(name)
    return "per" not in words and (any(map(_TIME.fullmatch, words)) or (len(words) == 1 and names_time(name)))


def time_format(column: Column, order: RowOrder) -> TimeFormat | None:
    """How a column of numbers writes times. None if its numbers are no times."""
    low = column.minimum
    high = column.maximum
    if column.type not in ("integer", "number") or low is None or high is None:
        return None
    if NAMED_YEARS[0] <= low and high <= NAMED_YEARS[1]:
        return "%Y" if _holds_years(column, low, high, order) else None
    if low < NAMED_YEARS[0]:
        return None
    is_named = names_time(column.name)
    written = _CALENDAR.get(len(str(int(low)))) if column.type == "integer" else None
    is_telling = is_named or len(set(order.examples)) >= FEWEST_DATES
    if written and is_telling and all(_is_date(number, written) for number in (low, high, *order.examples)):
        return written
    is_named = _names_instants(column.name)
    first, last = NAMED_UNIX_TIMES if is_named else UNIX_TIMES
    for unit, per_second in _PER_SECOND.items():
        if first * per_second <= low and high <= last * per_second:
            if (_PER_SECOND.keys() - {unit}) & set(words_of(column.name)):
                return None  # time_ns of about 10⁹ is a duration
            # A population, or a sum of money, may have the size of Unix seconds.
            is_narrow = high - low < NARROW_SPAN * low and (order.is_sorted or unit != "s")
            return unit if is_named or order.is_regular or is_narrow else None
    return None


def counts_time(column: Column, n_rows: int, order: RowOrder) -> bool:
    """Whether its plain numbers are a clock, as 0.0, 0.1, 0.2, … under the name `time` are. A few are waves."""
    if not order.is_regular or (column.n_distinct or n_rows) <= MOST_WAVES or column.declared.is_categorical:
        return False
    # Sorted durations have even steps too, but they do not fill their range evenly.
    span = (column.maximum or 0) - (column.minimum or 0)
    return isclose(column.std or 0, span / sqrt(12), rel_tol=0.1) and _names_instants(column.name)


def _holds_years(column: Column, low: float, high: float, order: RowOrder) -> bool:
    words = words_of(column.name)
    if any(map(_YEAR.fullmatch, words)) and "per" not in words:
        # Hours a year have the size of years too.
        return len(words) == 1 or (low >= YEARS[0] and high <= YEARS[1])
    if low < YEARS[0] or high > YEARS[1]:
        return False
    return order.is_regular or (order.is_sorted and names_time(column.name))


def _is_date(number: float, written: str) -> bool:
    digits = str(int(number))
    try:
        date = datetime.strptime(digits, written)
    except ValueError:
        return False
    return YEARS[0] <= date.year <= YEARS[1] and date.strftime(written) == digits
