"""What a mixture of Student-t components needs beyond its emission: starts that outliers cannot spoil, and speed."""

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import numpy as np
from scipy.special import digamma, zeta

from emserve.distributions.student_t import DF, MAX_DF, MIN_DF
from emserve.em.data import Rows
from emserve.families.mixture import Mixture
from emserve.numerics import arrays
from emserve.numerics.arrays import Array, Parameters, Statistics
from emserve.search.family import Start

STARTS_IN_TURN = 6  # with the outliers, then as many without: the kinds of partition repeat after so many
LONGEST_LEAP = 4.0  # as a factor on the degrees of freedom


def is_outlier(cells: Array) -> Array:
    """Which cells lie beyond the middle 90% by more than its width: about 5 standard deviations, if normal."""
    if np.isnan(cells).all():
        return np.zeros(len(cells), dtype=bool)
    low, high = np.nanquantile(cells, [0.05, 0.95])
    return ((cells < 2 * low - high) | (cells > 2 * high - low)) & (low < high)


class StudentMixture(Mixture):
    def initialize(self, rows: Rows, starts: Sequence[Start]) -> Parameters:
        return self._with_and_without_outliers(super().initialize, rows, starts)

    def split_and_merge(self, rows: Rows, optimum: Parameters, starts: Sequence[Start]) -> Parameters | None:
        split_and_merge = super().split_and_merge
        if self.n_components == 1:
            return None
        return self._with_and_without_outliers(
            lambda some, chosen: split_and_merge(some, optimum, chosen), rows, starts
        )

    @staticmethod
    def _with_and_without_outliers(
        make: Callable[[Rows, Sequence[Start]], Any], rows: Rows, starts: Sequence[Start]
    ) -> Parameters:
        """Distant rows would draw the seeds and swell the scales, unless they are a small cluster. Try both."""
        kept = ~np.any([is_outlier(cells) for cells in rows.values], axis=0)
        if kept.all() or rows.weights[kept].sum() < rows.weights.sum() / 2:
            return make(rows, starts)
        turns = np.array([start.number // STARTS_IN_TURN % 2 for start in starts])
        made = [
            make(some, list(compress(starts, turns == turn)))
            for turn, some in enumerate((rows.select(kept), rows))
            if turn in turns
        ]
        return arrays.take(arrays.join(made), np.argsort(np.argsort(turns, kind="stable")))

    def newton_proposal(self, statistics: Statistics, parameters: Parameters) -> Parameters:
        """A Newton step on ℓ in 1 / ν, where it is nearly quadratic. EM needs about ν² iterations to get there."""
        if DF in self.fixed:
            return {}
        a, sizes = parameters[DF] / 2, statistics["sizes"]
        slope = sizes * (np.log(a) - digamma(a)) - statistics["dispersions"]  # ∂ℓ/∂a
        information = sizes * (zeta(2, a) - 1 / a) - statistics["dispersion_variances"]  # Louis's formula
        # Where ℓ is not concave, go uphill as far as is allowed.
        shrinkage = 1 - slope / np.maximum(a * information - 2 * slope, 1e-300)
        df = 2 * a / np.clip(shrinkage, 1 / LONGEST_LEAP, LONGEST_LEAP)
        return {DF: np.clip(df, MIN_DF, MAX_DF)}

    def distances(self, parameters: Parameters, reference: Parameters) -> Array:
        """Degrees of freedom are estimated too loosely to tell components apart."""
        return super().distances(parameters, {name: value for name, value in reference.items() if name != DF})

    def tables(self, parameters: Parameters) -> list[dict[str, Any]]:
        rows = [[k, df] for k, df in enumerate(parameters[DF][0].tolist())]
        title = f"Tails ({MIN_DF:g} is the heaviest; {MAX_DF:g} is as good as Gaussian)"
        return [{"title": title, "columns": ["component", "degrees of freedom"], "rows": rows}]
