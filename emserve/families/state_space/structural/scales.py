"""Each column on the scale on which its parts add up.

The model takes logarithms itself, and not the encoder. Candidates on both scales then share their rows, and a live
cell that drops to 0 is an alarm instead of a refused request.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from emserve.em.data import Transform, Variable
from emserve.numerics.arrays import Array

# A cell that has no logarithm is read as this share of the column's typical value.
STAND_IN_SHARE = 0.01


class Scales:
    """Cells are [d, …], and are measured from their column's mean, so that a large level costs no digits."""

    def __init__(self, variables: Sequence[Variable], transforms: Mapping[str, Transform]) -> None:
        self.names = [transforms.get(variable.name, "none") for variable in variables]
        self.is_log = np.array([name != "none" for name in self.names])
        self._shifts = np.array([float(name == "log1p") for name in self.names])[:, None]
        self._means = np.array([variable.mean for variable in variables])[:, None] + self._shifts
        slopes = 1 / np.where(self.is_log, self._means[:, 0], 1)
        self.spreads = slopes * [variable.scale for variable in variables]
        self.is_constant = np.array([variable.is_constant for variable in variables])
        self.rounding = slopes**2 * [variable.floor for variable in variables]  # a variance

    def is_outside(self, values: Array) -> Array:
        """[d, n] which cells have no logarithm."""
        return self.is_log[:, None] & (values + self._shifts <= 0)

    def cells(self, values: Array) -> Array:
        """[d, n] from the data's units."""
        cells = values - self._means
        if (logs := self.is_log).any():
            ratios = (values[logs] + self._shifts[logs]) / self._means[logs]
            # A long tail lifts the mean above the typical value.
            stand_ins = STAND_IN_SHARE / (1 + self.spreads[logs, None] ** 2)
            cells[logs] = np.log(np.where(ratios <= 0, stand_ins, ratios))
        return cells

    def log_jacobians(self, cells: Array) -> Array:
        """[d, n]"""
        jacobians = np.zeros(cells.shape)
        jacobians[self.is_log] = -cells[self.is_log] - np.log(self._means[self.is_log])
        return jacobians

    def restore(self, cells: Array) -> Array:
        """[…, d, n] back to the data's units."""
        return np.where(self.is_log[:, None], self.slopes(cells) - self._shifts, cells + self._means)

    def slopes(self, cells: Array) -> Array:
        """[…, d, n] of `restore`, which turn a small change or a standard deviation into the data's units."""
        is_log = self.is_log[:, None]
        return np.where(is_log, self._means * np.exp(np.where(is_log, cells, 0)), 1)

    def means(self, cells: Array, variances: Array) -> Array:
        """[…, d, n] in the data's units, of cells that are normal on the model's scale."""
        return self.restore(np.where(self.is_log[:, None], cells + variances / 2, cells))
