"""A modelled column that was constant in the earlier rows, and has other values in an update's."""

from dataclasses import replace
from math import sqrt
from typing import Any

import numpy as np

from emserve.em.data import Variable
from emserve.specs.base import ModelSpec
from emserve.specs.column_selection import ColumnSelector
from emserve.specs.layout import Layout


def with_moved_constants(
    spec: ModelSpec, layout: Layout, selector: ColumnSelector, parameters: dict[str, Any]
) -> tuple[Layout, dict[str, Any]]:
    """The layout in which such columns vary, and a start whose variances reach their new cells.

    Under a constant's own variance, those cells' log-densities are so low that rounding would break the bound.
    """
    moves = {each.name: move for each in layout.variables if (move := _move(each, selector))}
    if not moves:
        return layout, parameters
    variables = [
        replace(each, is_constant=False) if each.name in moves else each for each in layout.variables
    ]
    # A step of h sets a floor of h² / 12, to which the projection raises each variance.
    coarse = [replace(v, step=sqrt(12) * moves[v.name]) if v.name in moves else v for v in variables]
    family = spec.build(replace(layout, variables=tuple(coarse)))
    start = family.export(family.project(family.parse(parameters)))
    return replace(layout, variables=tuple(variables)), start


def _move(variable: Variable, selector: ColumnSelector) -> float:
    """How far the new cells lie from a constant. 0 if they are within the least change that counts."""
    if not variable.is_constant:
        return 0.0
    column = selector.column(variable.name, "data", may_be_empty=True)
    ends = np.array([column.minimum, column.maximum], dtype=float)
    distance = float(abs(variable.encode(ends) - variable.mean).max())
    return distance if distance > variable.step else 0.0
