"""Works out a column's kind: first from what its file declares, then from its cells and its name."""

import re
from collections.abc import Callable

from emserve.tables.columns import Column, Kind
from emserve.tables.dates import TIME_OF_DAY
from emserve.tables.kinds.categories import no_answers, order_of_codes, other_spellings
from emserve.tables.kinds.identifiers import is_identifier, names_keys
from emserve.tables.kinds.names import words_of
from emserve.tables.kinds.row_order import RowOrder
from emserve.tables.kinds.scales import DICHOTOMIES, order_on, rating_order
from emserve.tables.kinds.times import counts_time, time_format

MAX_RATINGS = 12  # whole numbers with no more values than this may be ratings
MAX_COUNT_MEAN = 20  # up to here, whole numbers that begin near 0 are counts whatever their shape
MAX_SKEWED_COUNT_MEAN = 1_000
MAX_LEAST_COUNT = 10

_COUNT_WORDS = frozenset(("n", "num", "number", "count", "counts", "cnt", "#"))
_MEASURE_WORDS = frozenset(
    ("age", "years", "months", "weeks", "days", "hours", "minutes", "seconds", "duration", "percent", "pct")
)
_IS_TIME_OF_DAY = re.compile(TIME_OF_DAY).match

# Gives the number of the column's cells that hold a level.
LevelCounter = Callable[[str], int]


def with_kind(column: Column, n_rows: int, order: RowOrder, count: LevelCounter | None) -> Column:
    """The column with its kind, and with its levels as that kind has them.

    Without `count`, words for no answer stay levels. No cell changes, so a fit that has a level still finds it.
    """
    column = column.model_copy()
    declared = column.declared
    if not declared.is_categorical:
        column.time_format = time_format(column, order)
    is_plain_clock = not column.is_row_number and counts_time(column, n_rows, order)
    if column.type == "datetime" or column.time_format or is_plain_clock or _holds_times_of_day(column):
        column.kind = "time"
    elif not declared.has_order_or_labels and (column.is_row_number or is_identifier(column, n_rows, order)):
        column.kind = "identifier"
    elif column.type == "text":
        _merge_levels(column, count)
        column.kind = _sort_levels(column)
    elif declared.is_categorical:
        column.kind = _sort_levels(column)
    else:
        column.kind = _kind_of_numbers(column, n_rows)
    return column


def _holds_times_of_day(column: Column) -> bool:
    return column.type == "text" and bool(column.levels) and all(map(_IS_TIME_OF_DAY, column.levels or ()))


def _merge_levels(column: Column, count: LevelCounter | None) -> None:
    if column.levels is None:
        return
    declared = column.declared
    missing = []
    if count is not None:
        missing = [level for level in no_answers(column.levels) if level not in (declared.order or ())]
        counts = {level: count(level) for level in missing}
        column.missing_codes = [*column.missing_codes, *missing]
        column.read_as_missing = column.read_as_missing | counts
        column.n_missing += sum(counts.values())
    answers = [level for level in column.levels if level not in missing]
    if not declared.has_order_or_labels:
        column.other_spellings = other_spellings(answers)
    column.levels = [level for level in answers if level not in column.other_spellings]
    column.n_distinct = len(column.levels)


def _sort_levels(column: Column) -> Kind:
    """Puts the levels of categories in their order, and says whether it is a rank."""
    declared = column.declared
    levels = column.levels
    if not levels:
        return "nominal"
    if declared.order and set(levels) <= set(declared.order):
        column.levels = [level for level in declared.order if level in set(levels)]
        return "ordinal"
    if column.type != "text":
        labels = [declared.value_labels[level] for level in levels if level in declared.value_labels]
        return "ordinal" if declared.is_ordered or rating_order(labels) else "nominal"
    by_scale = rating_order(levels)
    by_code = order_of_codes(levels, declared.codes)
    # Codes such as 1 for Correct and 2 for Incorrect only number two answers.
    if len(levels) == 2 and (pair := by_scale or order_on(DICHOTOMIES, levels)) and len(declared.codes) <= 2:
        by_code = pair
    # The codes of an answer scale run along it, one way or the other. Otherwise they follow the alphabet.
    if by_scale and by_code not in (by_scale, by_scale[::-1]) and not declared.is_ordered:
        by_code = None
    column.levels = by_code or by_scale or levels
    return "ordinal" if by_scale or (by_code and declared.is_ordered) else "nominal"


def _kind_of_numbers(column: Column, n_rows: int) -> Kind:
    if column.type == "boolean":
        return "nominal"
    if column.declared.is_ordered and column.levels:
        return "ordinal"
    if column.type == "number":
        return "measurement"
    low = column.minimum or 0
    high = column.maximum or 0
    mean = column.mean or 0
    spread = column.std or 0
    n_values = column.n_distinct or n_rows
    words = words_of(column.name)
    if n_values <= 2 or names_keys(column.name):
        return "nominal"
    if low >= 0 and _COUNT_WORDS.intersection(words[:1] + words[-1:]) and words != ["n"]:  # N1 is an item
        return "count"
    # In a small table any column has few values, but a rating's are close together, or they repeat.
    if n_values <= MAX_RATINGS and (high - low <= MAX_RATINGS or 2 * n_values <= n_rows - column.n_missing):
        has_long_tail = low == 0 and high >= 5 and mean < 0.3 * high
        return "count" if has_long_tail and mean <= MAX_COUNT_MEAN else "ordinal"
    if low < 0 or column.unit or _MEASURE_WORDS.intersection(words):
        return "measurement"
    is_small = mean <= MAX_COUNT_MEAN and low <= min(max(spread, 1), MAX_LEAST_COUNT)
    is_skewed = low <= 1 and mean <= MAX_SKEWED_COUNT_MEAN and high > 3 * mean
    return "count" if is_small or is_skewed else "measurement"
