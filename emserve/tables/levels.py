"""Matches a model's levels to cells that hold the same values in another form.

A column may be text in one file and numbers or dates in the next: "5%" is then 5, and "Apr-21" 2021-04-01.
"""

from collections import defaultdict

import pyarrow as pa
import pyarrow.compute as pc

from emserve.errors import InvalidRequest
from emserve.tables.cells import as_levels
from emserve.tables.columns import quoted
from emserve.tables.dates import parse_dates, parse_times_of_day
from emserve.tables.numbers import keep_where, matches, parse_numbers

_SHEET_TIME = r"^1899-12-31(?:T(.*)Z)?$"  # a spreadsheet's time of day, taken for a date


def match_levels(levels: pa.Array, known: pa.Array, name: str, is_text: bool) -> pa.Array:
    """Each level's place among the known ones, or null. `is_text`: the cells were not read as values."""
    places = pc.index_in(levels, known)
    if places.null_count == levels.null_count:
        return places
    distinct = pc.unique(levels).drop_null()
    candidates = defaultdict(set)
    for value, place in _values(known):
        candidates[value].add(place)
    found = [candidates.get(level, set()) for level in distinct.to_pylist()]
    if is_text:
        place_of = {level: place for place, level in enumerate(known.to_pylist())}
        for value, number in _values(distinct):
            if value in place_of:
                found[number] = found[number] | {place_of[value]}
    elif several := next((sorted(each) for each in found if len(each) > 1), None):
        raise InvalidRequest(
            "ambiguous_level",
            f"The fit has the levels {quoted(known[several[0]].as_py())} and {quoted(known[several[1]].as_py())} "
            f"in column {quoted(name)}, which this data does not tell apart. Upload the file with text={name[:60]}.",
        )
    matched = pa.array([min(each) if len(each) == 1 else None for each in found], pa.int32())
    return pc.coalesce(places, matched.take(pc.index_in(levels, distinct)))


def _values(text: pa.Array) -> set[tuple[str, int]]:
    """Each value that a cell could be read as, written as a level, with the cell's place."""
    sheet_times = keep_where(matches(text, _SHEET_TIME), text)
    since_1899 = pc.subtract(parse_dates(text, False), pa.scalar("1899-12-31").cast(pa.timestamp("us")))
    seconds = pc.divide(since_1899.cast(pa.int64()).cast(pa.float64(), safe=False), 1e6)
    times = pc.coalesce(parse_times_of_day(text), parse_dates(sheet_times, False))
    # As a number, 01.2020 lost the zeros at both its ends.
    months = pc.utf8_rpad(pc.replace_substring_regex(text, r"^(\d\.)", r"0\1"), 7, "0")
    readings = [
        parse_dates(keep_where(matches(text, r"^\d\d?\.\d+$"), months), False),
        *(parse_numbers(text, mark, unit=None) for mark in ".,"),
        *(parse_dates(text, day_first) for day_first in (True, False)),
        pc.replace_substring_regex(times.cast(pa.time64("us")).cast(pa.string()), r"\.0+$", ""),
        keep_where(matches(text, "^(?:1899-12|1900-0[12])-"), seconds),  # a spreadsheet's duration
    ]
    return {
        (value, place)
        for reading in readings
        for place, value in enumerate(as_levels(reading).to_pylist())
        if value is not None
    }
