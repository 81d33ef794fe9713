"""Column densities, whose likelihood grows without bound as a class shrinks onto one value."""

from abc import abstractmethod

import numpy as np

from emserve.distributions.column import ColumnDistribution
from emserve.em.prior import NeedsPrior
from emserve.errors import Notice
from emserve.numerics.arrays import Array, Parameters, Statistics

FEWEST_ROWS = 3  # for a class that estimates variances of its own


def fewest_counts(sizes: Array, counts: Array) -> Array:
    """[S, K] the least of each class's size and its counts [S, K, m]. A count of 0 estimates nothing, so is skipped."""
    return np.minimum(sizes, np.where(np.round(counts) > 0, counts, np.inf).min(axis=-1))


class Collapsible(ColumnDistribution):
    has_variance = True  # of its own, beside the mean

    @abstractmethod
    def collapsed(self, statistics: Statistics, parameters: Parameters) -> Array:
        """[S, K, m] where the variance rests on its floor."""

    def variance_rows(self, statistics: Statistics) -> Array:
        """[S, K] the rows from which each class estimates its variances."""
        return statistics["sizes"]

    def rows_needed(self, statistics: Statistics, parameters: Parameters) -> Array:
        """[S, K]"""
        return np.full(statistics["sizes"].shape, FEWEST_ROWS)

    def _degeneracy(self, statistics: Statistics, parameters: Parameters) -> tuple[Array, Array]:
        """[S, K, m] collapsed; [S, K] so few rows that a mean and a variance would only fit chance."""
        is_estimated = not self.fixed
        needs_rows = self.has_variance and is_estimated and self.prior is None
        too_few = np.round(self.variance_rows(statistics)) < self.rows_needed(statistics, parameters)
        for name, constrained in self.constrained.items():
            if self.specs[name].constraint == "positive":
                too_few &= ~constrained.all(axis=1)
        # A constant column rests on its floor in every class alike, which is no collapse.
        varies = np.array([not variable.is_constant for variable in self.variables])
        return self.collapsed(statistics, parameters) & varies & is_estimated, too_few & needs_rows

    def degenerate(self, statistics: Statistics, parameters: Parameters) -> Array:
        collapsed, too_few = self._degeneracy(statistics, parameters)
        return np.any(collapsed.any(axis=-1) | too_few, axis=1)

    def diagnose(self, statistics: Statistics, parameters: Parameters) -> list[Notice]:
        (collapsed,), (too_few,) = self._degeneracy(statistics, parameters)
        columns = dict(self.group.flagged(collapsed))
        details = []
        for k in range(self.n_components):
            if k in columns:
                details.append(
                    f"Component {k} has collapsed in {columns[k]}: its variance rests on the floor, which inflates "
                    "the likelihood. Look for repeated values, or use fewer components or another distribution, "
                    "such as 'zero_inflated_lognormal' for amounts that are often 0."
                )
            elif too_few[k]:
                details.append(
                    f"Component {k} estimates its variances from {self.variance_rows(statistics)[0, k]:.1f} "
                    f"rows, and needs {self.rows_needed(statistics, parameters)[0, k]}. Use fewer components."
                )
        return [NeedsPrior("degenerate_component", detail) for detail in details]
