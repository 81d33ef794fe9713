import pyarrow as pa
import pytest

from emserve.blocks.time_order import reverse_order_notices
from emserve.tables.dates import MONTHS
from emserve.tables.table import MemoryTable

LABELS = {
    "two years": [2020 + step // 6 for step in range(12)],
    "minutes": [201801010000 + step for step in range(12)],
    "weeks": [f"2021-W{step + 1}" for step in range(12)],
    "seasons": [f"{1995 + step}/{(96 + step) % 100:02}" for step in range(12)],
    "fiscal years": [f"FY{1995 + step}" for step in range(12)],
    "months": list(MONTHS),
    "days": [f"{step + 1}-Jan" for step in range(12)],
}


def notices(cells):
    return [notice.code for notice in reverse_order_notices(MemoryTable(pa.table({"x": cells})), None)]


@pytest.mark.parametrize("labels", LABELS.values(), ids=LABELS)
def test_labels_that_are_no_dates_still_show_the_order(labels):
    assert (notices(labels), notices(labels[::-1])) == ([], ["reverse_order"])


@pytest.mark.parametrize(
    "cells", [[90, 80, 70, 60], [2010, 1990], ["d", "c", "b", "a"], [True, False]], ids=str
)
def test_other_falling_values_are_no_times(cells):
    assert not notices(cells)
