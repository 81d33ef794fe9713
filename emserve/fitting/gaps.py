"""Gaps in a sequence's times, which a model that takes one row for one step would pass over in silence."""

import numpy as np

from emserve.em.arrays import Array
from emserve.errors import Notice
from emserve.tables.columns import quoted

DAY = 86_400_000_000  # microseconds
LONGEST_HOLIDAY = 2  # working days


class GapSurvey:
    def __init__(self, dated: bool) -> None:
        self._dated = dated
        self._count = 0
        self._first_row: int | None = None

    def add(self, earlier: Array, later: Array, rows: Array) -> None:
        """The times of pairs of consecutive steps, and the table's row of each later one."""
        if not len(rows):
            return
        steps = later - earlier
        usual = np.quantile(steps, 0.5, method="lower")
        gaps = steps > 1.5 * usual
        if self._dated and DAY / 2 < usual < 2 * DAY:
            before, after = ((times // DAY).astype("datetime64[D]") for times in (earlier, later))
            if np.is_busday(after).all():
                gaps &= np.busday_count(before, after) > 1 + LONGEST_HOLIDAY
        self._count += int(gaps.sum())
        if self._first_row is None and gaps.any():
            self._first_row = int(rows[gaps.argmax()]) + 1

    def notices(self, column: str) -> list[Notice]:
        if not self._count:
            return []
        detail = (
            f"Column {quoted(column)} has gaps ({self._count:,} in all, the first before row {self._first_row}), "
            "but each row counts as one step. Add rows with empty cells for the missing times."
        )
        return [Notice("time_gaps", detail)]
