"""How a column's numbers follow each other in the table's first rows."""

from dataclasses import dataclass

import numpy as np

from emserve.numerics.arrays import Array

LEADING_ROWS = 2_000
FEWEST_RUNS = 5
MOST = 0.8  # the share of steps or runs that makes a pattern


@dataclass(frozen=True)
class RowOrder:
    is_sorted: bool = False  # either way; a panel's clock starts again for each unit
    is_regular: bool = False  # sorted, in equal steps
    is_grouped: bool = False  # each value has several rows, and they are together
    is_numbered: bool = False  # grouped, in runs of one length, with numbers that are 1 apart
    examples: tuple[float, ...] = ()


def row_order(cells: Array) -> RowOrder:
    """From the first LEADING_ROWS cells that are not missing."""
    cells = cells[:LEADING_ROWS]
    starts = np.flatnonzero(np.append(True, cells[1:] != cells[:-1]))[: len(cells)]
    values = cells[starts]
    examples = tuple(values[:: len(values) // 20 + 1].tolist())
    if len(values) < FEWEST_RUNS:
        return RowOrder(examples=examples)
    steps = np.diff(values)
    lengths = np.diff(starts, append=len(cells))
    gaps = np.diff(np.sort(values))
    is_sorted = max(np.count_nonzero(steps > 0), np.count_nonzero(steps < 0)) >= MOST * len(steps)
    is_grouped = gaps.min() > 0 and len(values) < len(cells) and np.median(lengths) >= 2
    return RowOrder(
        is_sorted=bool(is_sorted),
        is_regular=bool(is_sorted and np.mean(np.isclose(steps, np.median(steps), rtol=1e-6, atol=0)) > 0.5),
        is_grouped=bool(is_grouped),
        # A table sorted by a measurement has runs too, but of uneven lengths, or in steps other than 1.
        is_numbered=bool(is_grouped and np.mean(lengths == np.median(lengths)) >= MOST and gaps.min() == 1),
        examples=examples,
    )
