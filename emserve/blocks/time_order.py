"""Finds a table that lists its newest rows first, where no time column puts them in order."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from emserve.errors import Notice
from emserve.numerics.arrays import Array
from emserve.tables.cells import as_levels, is_numeric, is_time, one_array, to_string
from emserve.tables.columns import quoted
from emserve.tables.dates import TIMESTAMP, parse_dates, parse_times_of_day
from emserve.tables.numbers import parse_numbers
from emserve.tables.table import Table

PROBE_ROWS = 20  # that show whether a column may hold times
FALLING_SHARE = 0.8  # of a column's changes; months and hours also rise, when they wrap around
MIN_FALLS = 3  # in numbers that only their size suggests are times

# Years, 201801, 20180101, and Unix times since 1990 in seconds, milliseconds, microseconds or nanoseconds.
_TIME_RANGES = [(1500, 2200), (180001, 220012), (18000101, 22001231)] + [
    (6e8 * 1000**power, 4e9 * 1000**power) for power in range(4)
]
_TIME_NAME = re.compile(r"(?i)^t$|(?<![a-z])(?:year|quarter|month|week|day|date|time|timestamp|period|step)$")


def reverse_order_notices(table: Table, sequence_column: str | None) -> list[Notice]:
    if table.n_rows < 2:
        return []
    probe = table.read(table.names, 0, PROBE_ROWS)
    for name, cells in zip(table.names, probe.columns, strict=True):
        if name == sequence_column or not _min_falls(name, one_array(cells)):
            continue
        sample = table.sample([name] if sequence_column is None else [name, sequence_column])
        cells = one_array(sample[0])
        min_falls = _min_falls(name, cells)
        if min_falls and any(_falls(times, sample, min_falls) for times in _as_times(cells)):
            detail = (
                f"Column {quoted(name)} looks like time running backwards, but the rows are taken as they come, "
                "so the last counts as the latest. Put the oldest row first, or fit with that column as time_column."
            )
            return [Notice("reverse_order", detail)]
    return []


def _min_falls(name: str, cells: pa.Array) -> int | None:
    """How many falls show that the column runs backwards; None if it does not look like time."""
    readings = _as_times(cells)
    if not readings:
        return None
    if readings[0].dtype.kind == "M" or _TIME_NAME.search(name):
        return 1
    low, high = np.nanmin(readings[0]), np.nanmax(readings[0])
    return MIN_FALLS if any(first <= low and high <= last for first, last in _TIME_RANGES) else None


def _as_times(cells: pa.Array) -> list[Array]:
    """The column as dates or as numbers, in each way that reads most of its cells."""
    if is_time(cells.type):
        readings = [cells.cast(TIMESTAMP, safe=False)]
    elif is_numeric(cells.type):
        readings = [cells.cast(pa.float64(), safe=False)]
    else:
        text = to_string(cells)
        readings = [parse_dates(text, True), parse_dates(text, False), parse_times_of_day(text)]
        readings.append(parse_numbers(text, ".").cast(pa.float64()))
    arrays = [reading.to_numpy(zero_copy_only=False) for reading in readings]
    return [times for times in arrays if 2 * np.isfinite(times).sum() > len(times)]


def _falls(times: Array, sample: pa.Table, min_falls: int) -> bool:
    """Whether the times fall within the sequences that the sample's second column names."""
    units = np.zeros(len(times))
    if sample.num_columns > 1:
        units = pc.dictionary_encode(as_levels(sample[1]).chunk(0), "encode").indices.to_numpy()
    order = np.argsort(units, kind="stable")
    units, times = units[order], times[order]
    follows = units[1:] == units[:-1]
    n_falls, n_rises = (follows & (times[1:] < times[:-1])).sum(), (follows & (times[1:] > times[:-1])).sum()
    return bool(n_falls >= max(min_falls, FALLING_SHARE * (n_falls + n_rises)))
