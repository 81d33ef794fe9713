"""Bivariate residuals: the association that is left between two columns which the model takes for independent.

For two categorical columns it is Pearson's X² of their table, for each degree of freedom. A numeric column enters
with its standard score in each class, in place of its levels' indicators.

Its p-value takes X² for χ²-distributed. The fit has adapted to the pair, so that errs on the large side.
"""

from collections.abc import Sequence
from itertools import combinations
from operator import itemgetter
from typing import Any

import numpy as np
from scipy.special import chdtrc

from emserve.em.data import Rows, Variable
from emserve.errors import Notice
from emserve.inference.pattern_fit import n_levels
from emserve.inference.training import Training
from emserve.model.classes import EmitsByClass
from emserve.numerics import cancellation
from emserve.numerics.arrays import Array

MOST_FEATURES = 1000
LISTED_PAIRS = 1000
NUMBERS_AT_ONCE = 2**21
NEGLIGIBLE = 1e-12  # a posterior probability
NOTABLY_SPARSE = 0.05  # rare levels that add this share to the variance of X² are allowed for


def listed_pairs(
    variables: Sequence[Variable], statistics: Array, degrees: Array, spreads: Array | float = 1.0
) -> list[dict[str, Any]]:
    """The pairs with the least p-values, the largest residual first. The arguments are [d, d].

    `spreads` are the statistics' variances over those of χ². A scaled χ² then has both moments right.
    """
    residuals = statistics / degrees
    p_values = chdtrc(degrees / spreads, statistics / spreads)
    first, second = np.nonzero(np.triu(np.isfinite(residuals), 1))
    kept = np.lexsort((-residuals[first, second], p_values[first, second]))[:LISTED_PAIRS]
    pairs = [
        {
            "columns": [variables[a].name, variables[b].name],
            "residual": float(residuals[a, b]),
            "degrees_of_freedom": int(degrees[a, b]),
            "p_value": float(p_values[a, b]),
        }
        for a, b in zip(first[kept], second[kept], strict=True)
    ]
    return sorted(pairs, key=itemgetter("residual"), reverse=True)


def bivariate_residuals(training: Training, notices: list[Notice]) -> list[dict[str, Any]] | None:
    family = training.family
    features = _Features(training.family.variables)
    modelled = family.emission.dependent_places if isinstance(family, EmitsByClass) else None
    given_class = modelled is not None
    given_trait = not family.has_classes and not family.unit.is_grouped and not features.is_number.any()
    if len(family.variables) < 2 or not (given_class or given_trait):
        return None
    if len(features.column) > MOST_FEATURES:
        detail = f"Bivariate residuals are computed for at most {MOST_FEATURES:,} levels and numeric columns in all."
        notices.append(Notice("too_many_columns", detail))
        return None
    size = len(features.column)
    training.reserve(
        "bivariate residuals", 8 * (6 * size**2 + 5 * size * min(features.block_rows, training.source.n_rows))
    )
    gaps, variances = _within_classes(training, features) if given_class else _by_margins(training, features)
    statistics = features.by_pair(np.where(variances > 0, gaps**2 / variances, 0))
    for places in modelled or ():
        statistics[np.ix_(places, places)] = np.nan  # the model has their dependence
    free = np.maximum(features.sizes - 1, 1)
    degrees = np.outer(free, free)
    return listed_pairs(family.variables, statistics, degrees, _spreads(features, variances, degrees))


def _spreads(features: "_Features", expected: Array, degrees: Array) -> Array:
    """[d, d] the variance of X² over that of χ², which rare levels raise.

    With margins p and q of r and c levels in n rows, the excess is about (Σ 1 / p − r²) (Σ 1 / q − c²) / n.
    """
    expected = np.where(features.is_number | features.is_number.T, 0, expected)
    margins = np.add.reduceat(expected, features.firsts, axis=1)  # [features, d]
    n = np.add.reduceat(margins, features.firsts)
    n_levels_seen = np.add.reduceat(margins > 0, features.firsts, dtype=float)
    unevenness = (
        n * np.add.reduceat(np.where(margins > 0, 1 / margins, 0), features.firsts) - n_levels_seen**2
    )
    excess = np.nan_to_num(unevenness * unevenness.T / n) / (2 * degrees)
    return np.where(excess > NOTABLY_SPARSE, 1 + excess, 1)


class _Features:
    """An indicator for each level of a categorical column, and a numeric column as it is."""

    def __init__(self, variables: Sequence[Variable]) -> None:
        levels = np.array([n_levels(variable) for variable in variables])
        self.sizes = np.maximum(levels, 1)
        self.firsts = np.cumsum(self.sizes) - self.sizes
        self.column = np.arange(len(levels)).repeat(self.sizes)
        self.level = np.arange(len(self.column)) - self.firsts[self.column]
        self.is_number = (levels == 0)[self.column, None]
        self.block_rows = max(NUMBERS_AT_ONCE // len(self.column), 1)

    def of(self, rows: Rows) -> tuple[Array, Array]:
        """[features, n] with 0 where missing, and [d, n] whether each cell is observed."""
        cells = rows.values[self.column]
        values = np.where(self.is_number, np.nan_to_num(cells), cells == self.level[:, None])
        return values, (~np.isnan(rows.values)).astype(float)

    def by_pair(self, terms: Array) -> Array:
        """[d, d] sums of [features, features]."""
        return np.add.reduceat(np.add.reduceat(terms, self.firsts, axis=0), self.firsts, axis=1)

    def spread(self, by_pair: Array) -> Array:
        return by_pair[np.ix_(self.column, self.column)]


def _within_classes(training: Training, features: _Features) -> tuple[Array, Array]:
    """[features, features] twice: the observed less the expected, and the scale of that gap's square."""
    moments: Any = 0.0
    for block in training.scored(features.block_rows):
        values, seen = features.of(block.rows)
        moments += np.stack([seen[features.column], values, values**2]) @ (
            block.weights[:, None] * block.posterior
        )
    means, squares = np.nan_to_num(moments[1:] / moments[0])
    deviations = np.where(features.is_number & (squares > means**2), np.sqrt(squares - means**2), 1)
    shares = np.where(features.is_number, 1, means)
    gaps, variances = np.zeros((2, len(means), len(means)))
    for block in training.scored(features.block_rows):
        values, seen = features.of(block.rows)
        for k, weights in enumerate(block.posterior.T * block.weights):
            cancellation.check()
            # Most rows are all but certainly not in a given class, and add nothing to it.
            members = np.flatnonzero(weights > NEGLIGIBLE * block.weights)
            residuals = (values[:, members] - means[:, [k]]) / deviations[:, [k]]
            residuals *= (seen[:, members] * np.sqrt(weights[members]))[features.column]
            gaps += residuals @ residuals.T
            variances += features.spread((seen * weights) @ seen.T) * np.outer(shares[:, k], shares[:, k])
    return gaps, variances


def _by_margins(training: Training, features: _Features) -> tuple[Array, Array]:
    """As `_within_classes`, without classes. Two answers' probability is the density of a row that has only those."""
    observed, totals, expected = np.zeros((3, len(features.column), len(features.column)))
    for _, rows in training.blocks(features.block_rows):
        values, seen = features.of(rows)
        observed += (values * rows.weights) @ values.T
        totals += features.spread((seen * rows.weights) @ seen.T)
    first, second = np.array(list(combinations(range(len(observed)), 2))).T
    for start in range(0, len(first), size := training.family.block_rows):
        a, b = first[start : start + size], second[start : start + size]
        cells = np.full((len(features.sizes), len(a)), np.nan)
        for each in (a, b):
            cells[features.column[each], np.arange(len(a))] = features.level[each]
        expected[a, b] = np.exp(
            training.family.infer(training.parameters, Rows(cells, np.ones(len(a)))).log_density
        )
    return observed - expected * totals, expected * totals
