"""Between the cells of time columns and the times that order rows: microseconds since 1970, or plain numbers."""

from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from emserve.errors import InvalidRequest
from emserve.numerics.arrays import Array
from emserve.specs.clock import DAY, calendar_of, first_days
from emserve.specs.layout import Layout
from emserve.tables.cells import (
    as_levels,
    as_times,
    as_times_of_day,
    is_numeric,
    is_time,
    one_array,
    to_string,
    without_codes,
)
from emserve.tables.columns import quoted
from emserve.tables.numbers import PLAIN_NUMBER, matches
from emserve.tables.table import Table
from emserve.tables.zones import local_times, offsets_at, spell_offset, zones_of

LEADING_ROWS = 2**17  # from which a clock is worked out
# Of the rows. So few repeat a time by accident, as when clocks change. More mean that a key is lacking.
REPEATED_SHARE = 0.02
MICROSECONDS_IN = {"s": 1e6, "ms": 1e3, "us": 1.0, "ns": 1e-3}
UNIX_FLOOR = 1e8  # seconds. Unix times lie between this and a thousand times as much
DATES = "date"  # the format of a variable whose cells are no numbers
_FULL_FORMAT = "%Y%m%d%H%M%S"
_FIRST_INSTANT = 101_000_000  # the digits after the year of 1 January, 00:00:00


def _missing_digits(time_format: str) -> int:
    return len(_FULL_FORMAT) - len(time_format)


def dates_from_numbers(numbers: Array, time_format: str) -> Array:
    """Microseconds since 1970, from Unix times or from numbers such as 20180101."""
    if time_format in MICROSECONDS_IN:
        if time_format == "ns":
            return numbers.astype(np.int64) // 1000
        return np.rint(numbers * MICROSECONDS_IN[time_format]).astype(np.int64)
    scale = 10 ** _missing_digits(time_format)
    digits = numbers.astype(np.int64) * scale + _FIRST_INSTANT % scale
    month, day, hour, minute, second = (digits // 100**place % 100 for place in range(4, -1, -1))
    days = first_days((digits // 100**5 - 1970) * 12 + month - 1) + day - 1
    return days * DAY + ((hour * 60 + minute) * 60 + second) * 1_000_000


def _numbers_from_dates(times: Array, time_format: str) -> Array:
    if time_format == "ns":
        return times * 1000
    if time_format in MICROSECONDS_IN:
        whole, rest = np.divmod(times, int(MICROSECONDS_IN[time_format]))
        return times / MICROSECONDS_IN[time_format] if rest.any() else whole
    months, days, _ = calendar_of(times)
    seconds = times % DAY // 1_000_000
    digits = months // 12 + 1970
    for part in (months % 12 + 1, days + 1, seconds // 3600, seconds // 60 % 60, seconds % 60):
        digits = digits * 100 + part
    return digits // 10 ** _missing_digits(time_format)


def holds_numbers(cells: pa.Array) -> bool:
    if is_numeric(cells.type) or is_time(cells.type):
        return is_numeric(cells.type)
    return not matches(pc.utf8_trim_whitespace(to_string(cells)), PLAIN_NUMBER).false_count


def read_dates(cells: pa.Array, name: str, time_format: str | None, first_row: int) -> Array:
    """Microseconds since 1970. Numbers are dates only in the `time_format` that the fit's column had."""
    times = as_times(cells, name, first_row=first_row)
    if not len(times) or not holds_numbers(cells):
        return times
    if time_format is None:
        detail = f"Column {quoted(name)} holds numbers, and the fit's held dates. Write dates as 2025-04-03."
        raise InvalidRequest("bad_cell", detail)
    dates = dates_from_numbers(times, time_format)
    if time_format in MICROSECONDS_IN:
        return dates
    if (is_wrong := _numbers_from_dates(dates, time_format) != times).any():
        row = int(is_wrong.argmax())
        raise InvalidRequest(
            "bad_cell",
            f"Column {quoted(name)} has {times[row]} in row {first_row + row + 1}, which is no date of the "
            f"form {time_format}.",
        )
    return dates


def days_of(cells: pa.Array, name: str, date_format: str, first_row: int, zone: str | None = None) -> Array:
    """Days since 1970 on the zone's clock, NaN where missing. `date_format` is as in `Variable`."""
    is_given = np.asarray(pc.invert(cells.is_null(nan_is_null=True)))
    if not is_given.any():
        return np.full(len(cells), np.nan)
    # A given cell stands in for the missing ones, so that a refusal has the right row's number.
    filled = cells.take(np.maximum.accumulate(np.where(is_given, np.arange(len(cells)), is_given.argmax())))
    dates = read_dates(filled, name, None if date_format == DATES else date_format, first_row)
    return np.where(is_given, local_times(zone, dates) / DAY, np.nan)


def local_unix_times(numbers: Array, zone: str) -> Array:
    """In their own unit, which their size shows. Missing ones stay so."""
    given = np.maximum(np.nan_to_num(numbers), UNIX_FLOOR)
    per_second = 1000.0 ** np.floor(np.log10(given / UNIX_FLOOR) / 3)
    offsets = offsets_at(zone, given / per_second * 1e6)
    return numbers + offsets / 1e6 * per_second


def times_of(batch: pa.Table, table: Table, layout: Layout, first_row: int) -> Array:
    cells = {
        name: without_codes(one_array(batch[name]), layout.missing_codes.get(name, ()))
        for name in layout.time_columns
    }
    name = layout.time_columns[0]
    if layout.date_parts:
        numbers = {each: as_times(cells[each], each, first_row=first_row).astype(np.int64) for each in cells}
        parts = {part: numbers[column] - 1 for part, column in layout.date_parts.items()}
        months = (numbers[name] - 1970) * 12 + 3 * parts.get("quarter", 0) + parts.get("month", 0)
        times = (first_days(months) + parts.get("day", 0)) * DAY
    elif layout.has_dates:
        times = read_dates(cells[name], name, layout.time_format, first_row)
    else:
        times = as_times(cells[name], name, first_row=first_row)
        if layout.frequency and not holds_numbers(cells[name]):
            detail = f"Column {quoted(name)} holds dates, and the fit's held numbers. Send it as it was."
            raise InvalidRequest("bad_cell", detail)
    if (of_day := layout.time_of_day_column) is not None:
        column = table.converted([of_day]).get(of_day)
        unit = column.unit if column else None
        times = times + as_times_of_day(cells[of_day], of_day, unit=unit, first_row=first_row)
    return times


def written_times(times: Array, layout: Layout) -> list[Any]:
    """As a reply has them: numbers in the form of the fit's column, and dates in ISO 8601."""
    if not layout.has_dates:
        return (times if times.dtype.kind == "i" else times.round(9)).tolist()
    times = times.astype(np.int64)
    if layout.time_format and len(layout.time_columns) == 1:
        return _numbers_from_dates(times, layout.time_format).tolist()
    unit: Literal["us", "s"] = "us" if (times % 1_000_000).any() else "s"
    if layout.writes_offsets:
        local = local_times(layout.time_zone, times)
        texts = np.datetime_as_string(local.astype("datetime64[us]"), unit=unit).tolist()
        return [
            text + spell_offset(ahead) for text, ahead in zip(texts, (local - times).tolist(), strict=True)
        ]
    is_daily = layout.frequency is not None and layout.frequency.step >= DAY and not (times % DAY).any()
    return np.datetime_as_string(times.astype("datetime64[us]"), unit="D" if is_daily else unit).tolist()


def in_zones_of(table: Table, layout: Layout) -> Layout:
    """Training rows of one offset leave the zone open. New rows of another offset show which it is."""
    name = layout.zoned_column
    if not (layout.writes_offsets or len(layout.time_zones) > 1) or name is None or not table.has(name):
        return layout
    if column := table.converted([name]).get(name):
        allowed = column.time_zones
        are_dates = column.type == "datetime" and column.n_missing < table.n_rows
    else:
        cells = one_array(table.read([name])[0])
        allowed = zones_of(cells, getattr(cells.type, "tz", None))
        are_dates = cells.null_count < len(cells) and not holds_numbers(cells)
    if layout.writes_offsets and are_dates and not allowed:
        detail = (
            f"The times in {quoted(name)} have no offset, and the fit's had one, so they may be local or in UTC. "
            "Write them as 2025-04-03T14:00+02:00, or with a Z."
        )
        raise InvalidRequest("bad_cell", detail)
    return layout.in_zones(tuple(zone for zone in layout.time_zones if zone in allowed) or layout.time_zones)


@dataclass(frozen=True)
class Pairs:
    """Of rows that follow each other in a sequence, in order of time."""

    earlier: Array
    later: Array
    ever_rises: bool  # from a sequence's row to its next in the table
    ever_falls: bool

    @property
    def are_tied(self) -> Array:
        return np.asarray(self.earlier == self.later)

    @property
    def untied(self) -> "Pairs":
        return replace(self, earlier=self.earlier[~self.are_tied], later=self.later[~self.are_tied])

    @property
    def often_tie(self) -> bool:
        return bool(self.are_tied.sum() > REPEATED_SHARE * len(self.earlier))

    @property
    def are_sorted(self) -> bool:
        """Whether the table has its rows from the oldest to the newest, or the other way."""
        return not (self.ever_rises and self.ever_falls)


def leading_pairs(table: Table, layout: Layout) -> Pairs:
    """Among the earliest rows of the first sequences. A sample, or a shuffled table's head, would be full of gaps."""
    keys = [("sequence", "ascending"), ("time", "ascending"), ("row", "ascending")]
    kept: pa.Table | None = None
    first = 0
    for batch in table.batches(layout.keys):
        sequences = pa.repeat("", batch.num_rows)
        for name in layout.unit_columns:
            sequences = pc.binary_join_element_wise(
                sequences, as_levels(batch[name]).chunk(0).fill_null(""), "\0"
            )
        times = times_of(batch, table, layout, first)
        rows = pa.table({"sequence": sequences, "time": times, "row": first + np.arange(len(times))})
        first += len(times)
        if kept is not None and kept.num_rows == LEADING_ROWS:
            is_same = pc.equal(sequences, kept["sequence"][-1])
            is_earlier = pc.and_(is_same, pc.less(rows["time"], kept["time"][-1]))
            rows = rows.filter(pc.or_(pc.less(sequences, kept["sequence"][-1]), is_earlier))
        if rows.num_rows:
            rows = rows if kept is None else pa.concat_tables([kept, rows], promote_options="permissive")
            kept = rows.sort_by(keys).slice(0, LEADING_ROWS)
    assert kept is not None
    follows = np.asarray(pc.equal(kept["sequence"][1:], kept["sequence"][:-1]), dtype=bool)
    times = kept["time"].to_numpy()
    in_table = kept.sort_by([keys[0], keys[2]])["time"].to_numpy()
    changes = np.diff(in_table)[follows]
    return Pairs(
        times[:-1][follows], times[1:][follows], bool((changes > 0).any()), bool((changes < 0).any())
    )
