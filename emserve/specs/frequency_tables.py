"""Tables with one row for each combination of levels, and a column that says how often it occurs."""

from math import comb, prod

from emserve.specs.column_selection import ColumnSelector
from emserve.specs.kinds import require_numeric
from emserve.tables.columns import Column
from emserve.tables.table import SAMPLE_ROWS

NAMES = ("freq", "frequency", "n", "count", "counts")
FEWEST_EXPECTED_REPEATS = 4  # pairs of equal rows, if the rows were single observations


def frequency_column(
    selector: ColumnSelector, group_column: str | None, needs_numbers: bool
) -> Column | None:
    """The name is not enough. The other columns must never repeat a row, where observations would.

    They must also leave the model something to describe. Otherwise the counts are its data, like sales by day.
    """
    n_rows = selector.table.n_rows
    named = [
        column for column in selector.columns if column.name.casefold() in NAMES and _holds_counts(column)
    ]
    if len(named) != 1 or n_rows > SAMPLE_ROWS:
        return None
    others = [column for column in selector.columns if column is not named[0] and not column.is_row_number]
    described = [column for column in others if column.name != group_column]
    if len(described) < 2 or any(column.stray or not column.n_distinct for column in others):
        return None
    if needs_numbers and all(map(require_numeric, described)):
        return None
    n_combinations = prod(column.n_distinct or 1 for column in others)
    are_categories = all(column.kind in ("nominal", "ordinal") for column in others)
    is_crossed = n_combinations == n_rows and all(
        column.kind not in ("time", "identifier") for column in others
    )
    if not (are_categories or is_crossed) or comb(n_rows, 2) < FEWEST_EXPECTED_REPEATS * n_combinations:
        return None
    names = [column.name for column in others]
    distinct = selector.table.read(names).group_by(names, use_threads=False).aggregate([])
    return named[0] if distinct.num_rows == n_rows else None


def _holds_counts(column: Column) -> bool:
    is_complete = not (column.n_missing or column.stray or column.is_row_number or column.holds_categories)
    return (
        column.type == "integer" and is_complete and (column.minimum or 0) >= 0 and (column.maximum or 0) > 1
    )
