"""Point masses: identical values, such as a stuck sensor or a default of 0, on which a component can collapse."""

from dataclasses import dataclass

import numpy as np

from emserve.em.data import Rows
from emserve.em.parameters import unflatten
from emserve.errors import Notice
from emserve.numerics.arrays import Array
from emserve.search.family import Family

FAR_BETTER = 20.0  # in log-likelihood
FEWEST_ROWS = 8


@dataclass(frozen=True)
class PointMass:
    notice: Notice
    objective: float  # of the degenerate run that sits on it


def find_point_mass(
    family: Family, rows: Rows, thetas: tuple[Array, Array], objectives: tuple[float, float]
) -> PointMass | None:
    """Whether the second of two runs, a degenerate one, beats the first on rows that share one value."""
    advantage = objectives[1] - objectives[0]
    if family.unit == "item" or not advantage > FAR_BETTER:
        return None
    regular, collapsed = (
        family.infer(unflatten(family.specs, each[None]), rows)["log_density"] for each in thetas
    )
    gains = np.nan_to_num(collapsed - regular) * rows.weights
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
                f"in column {variable.name!r}, and this fit smooths over them. If the value is a default or a "
                "fault, upload it as a missing code; otherwise fit those rows apart.",
            )
    return PointMass(notice, float(objectives[1])) if notice else None
