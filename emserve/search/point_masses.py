"""Heaps of identical values, such as a stuck sensor or a default of 0, that a sound fit has to blur."""

from dataclasses import dataclass

import numpy as np

from emserve.em.data import Rows
from emserve.em.parameters import unflatten
from emserve.em.state import RunBatch
from emserve.errors import Notice
from emserve.search.family import Family

FAR_BETTER = 20.0  # in log-likelihood
FEWEST_ROWS = 8


@dataclass(frozen=True)
class PointMass:
    notice: Notice
    advantage: float  # in log-likelihood per row, of the degenerate run that sits on the point_mass


def find_point_mass(family: Family, rows: Rows, pair: RunBatch) -> PointMass | None:
    """Whether the second run, a degenerate one, beats the first on rows that share one value."""
    advantage = pair.current.objective[1] - pair.current.objective[0]
    if family.unit == "item" or not advantage > FAR_BETTER:
        return None
    sound, collapsed = (
        family.infer(unflatten(family.specs, point[None]), rows)["log_density"]
        for point in pair.current.theta
    )
    gains = np.nan_to_num(collapsed - sound) * rows.weights
    best_gain, notice = advantage / 2, None
    for variable, cells in zip(family.variables, rows.values, strict=True):
        seen = ~np.isnan(cells)
        if variable.levels is not None or not seen.any():
            continue
        values, groups = np.unique(cells[seen], return_inverse=True)
        sizes = np.bincount(groups, rows.weights[seen])
        gain_by_value = np.bincount(groups, gains[seen]) * (sizes >= FEWEST_ROWS)
        top = gain_by_value.argmax()
        if gain_by_value[top] > best_gain:
            best_gain = gain_by_value[top]
            notice = Notice(
                "heap_of_values",
                f"{sizes[top] / sizes.sum():.0%} of the rows have exactly {variable.restore(values[top]) + 0:.10g} "
                f"in column {variable.name!r}, and this fit blurs that point_mass. If the value is a default or a "
                "fault, upload it as a missing code; otherwise fit those rows apart.",
            )
    return PointMass(notice, float(advantage / rows.weights.sum())) if notice else None
