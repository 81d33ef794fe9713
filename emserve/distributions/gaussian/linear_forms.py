"""Normal log-densities as linear functions of features, where each run has a data set of its own.

They are the expanded forms of kernels.py, with each data set's features about its own centre. Cells are [G, d, n].
"""

from collections.abc import Callable

import numpy as np

from emserve.distributions.gaussian import kernels
from emserve.em.many_densities import MOST_FEATURES, LinearForm, by_set
from emserve.numerics import linalg
from emserve.numerics.arrays import LOG_2PI, Array, Sums

MOST_CORRELATED = 16  # columns

NormalTerms = tuple[Array, Callable[..., Sums]]


def normal_form(cells: Array, n_sets: int, diagonal: bool, names: tuple[str, str]) -> LinearForm | None:
    """`names` are those of the means and the covariances."""
    if (normals := normals_of(cells, n_sets, diagonal)) is None:
        return None
    means, covariances = names
    return LinearForm(normals.features, lambda at, sets: normals.terms(at[means], at[covariances], sets))


def normals_of(cells: Array, n_sets: int, diagonal: bool) -> "DiagonalNormals | FullNormals | None":
    """From cells [d, G × n]. None if they need many features."""
    cells = by_set(cells, n_sets)
    if diagonal:
        return DiagonalNormals(cells)
    if (
        cells.shape[1] > MOST_CORRELATED
        or np.sum(n_features(patterns_of(cells)[0].sum(axis=1))) > MOST_FEATURES
    ):
        return None
    return FullNormals(cells)


def _centred(cells: Array) -> tuple[Array, Array]:
    """The centres [G, d], and the cells about them, with 0 where missing."""
    is_seen = ~np.isnan(cells)
    filled = np.where(is_seen, cells, 0)
    centres = filled.sum(axis=-1) / np.maximum(is_seen.sum(axis=-1), 1)
    return centres, (filled - centres[..., None]) * is_seen


class DiagonalNormals:
    """The features are 1, x and x² for each observed cell."""

    def __init__(self, cells: Array) -> None:
        self._centres, x = _centred(cells)
        self.features = np.concatenate([~np.isnan(cells), x, x**2], axis=1)
        self.indicators = np.arange(cells.shape[1])  # the features that are 0 or 1

    def log_normalizers(self, variances: Array) -> Array:
        """[S, K, indicators] their coefficients in a row's log-density at a distance of 0."""
        return -(LOG_2PI + np.log(variances)) / 2

    def terms(self, means: Array, variances: Array, data_sets: Array) -> NormalTerms:
        shifts = means - self._centres[data_sets, None]
        constants = -(LOG_2PI + np.log(variances) + shifts**2 / variances) / 2

        def moments(totals: Array, sizes: Array | None = None) -> Sums:
            counts, linear, squares = np.split(totals, 3, axis=-1)
            first = linear - counts * shifts
            second = squares - shifts * (linear + first)
            return {"counts": counts, "first": first, "second": second, "centred": np.ones(len(totals))}

        return np.concatenate([constants, shifts / variances, -0.5 / variances], axis=-1), moments


def patterns_of(cells: Array) -> tuple[Array, Array]:
    """[patterns, d] which cells are observed, and [G, n] each row's pattern. There are under 63 columns."""
    is_seen = ~np.isnan(cells)
    bits = 1 << np.arange(cells.shape[1])
    if is_seen.all():
        return np.ones((1, len(bits)), dtype=bool), np.zeros(cells[:, 0].shape, dtype=int)
    codes, places = np.unique(bits @ is_seen, return_inverse=True)
    return codes[:, None] & bits > 0, places.reshape(len(cells), -1)


def n_features(n_cells: Array | int) -> Array | int:
    """Of a pattern with so many observed cells."""
    return (n_cells + 1) * (n_cells + 2) // 2


class FullNormals:
    """Each pattern of observed cells has features of its own: 1, those cells, and their products."""

    def __init__(self, cells: Array) -> None:
        self._centres, centred = _centred(cells)
        patterns, places = patterns_of(cells)
        self._observed = [np.flatnonzero(pattern) for pattern in patterns]
        edges = np.cumsum([n_features(len(observed)) for observed in self._observed])
        self.features = np.empty((len(cells), edges[-1], cells.shape[-1]))
        self.indicators = np.append(0, edges[:-1])
        for place, own in enumerate(np.split(self.features, edges[:-1], axis=1)):
            m = len(self._observed[place])
            own[:, 0] = places == place
            x = np.multiply(centred[:, self._observed[place]], own[:, :1], out=own[:, 1 : 1 + m])
            for feature, (row, column) in enumerate(zip(*kernels.pairs(m)[:2], strict=True), 1 + m):
                np.multiply(x[:, row], x[:, column], out=own[:, feature])

    def log_normalizers(self, covariances: Array) -> Array:
        found = np.zeros((*covariances.shape[:2], len(self._observed)))
        for place, observed in enumerate(self._observed):
            if len(observed):
                log_dets = linalg.log_determinant(covariances[..., observed[:, None], observed])
                found[..., place] = -(len(observed) * LOG_2PI + log_dets) / 2
        return found

    def terms(self, means: Array, covariances: Array, data_sets: Array) -> NormalTerms:
        shifts = means - self._centres[data_sets, None]
        marginals = [_Marginal(shifts, covariances, observed) for observed in self._observed]
        edges = np.cumsum([n_features(len(observed)) for observed in self._observed])[:-1]

        def moments(totals: Array, sizes: Array | None = None) -> Sums:
            """Missing cells' own variance goes by the patterns' `sizes`, where the totals have other weights."""
            sizes = totals[..., self.indicators] if sizes is None else sizes
            by_pattern = zip(
                marginals, np.split(totals, edges, axis=-1), np.moveaxis(sizes, -1, 0), strict=True
            )
            found = [each.moments(own, size) for each, own, size in by_pattern]
            counts, first, second = map(sum, zip(*found, strict=True))
            return {"counts": counts, "first": first, "second": second, "centred": np.ones(len(totals))}

        return np.concatenate([each.coefficients for each in marginals], axis=-1), moments


class _Marginal:
    """The components' distributions of one pattern's observed cells."""

    def __init__(self, means: Array, covariances: Array, observed: Array) -> None:
        self._covariances = covariances
        self._observed = observed
        self._means = means[..., observed]
        self.coefficients = np.zeros((*means.shape[:2], 1))
        self._precisions = np.zeros((*means.shape[:2], 0, 0))
        if len(observed):
            whitening = linalg.whitening(covariances[..., observed[:, None], observed])
            normals = kernels.full_normals(self._means, *whitening, np.zeros(1), centred=False)
            assert normals.coefficients is not None
            self.coefficients = normals.coefficients
            self._precisions = normals.precisions

    def moments(self, totals: Array, sizes: Array) -> kernels.Moments:
        """About the means, and of all d cells: a missing one counts by its regression on the observed ones."""
        m = len(self._observed)
        means = self._means
        counts, linear = totals[..., 0], totals[..., 1 : 1 + m]
        first = linear - counts[..., None] * means
        second = totals[..., 1 + m :][..., kernels.pairs(m)[2]]
        second -= linalg.outer(means, linear) + linalg.outer(first, means)
        if m == self._covariances.shape[-1]:
            return counts, first, second
        shared = self._covariances[..., self._observed]
        slopes = shared @ self._precisions
        unexplained = self._covariances - slopes @ shared.mT
        second = slopes @ second @ slopes.mT + sizes[..., None, None] * unexplained
        return counts, np.matvec(slopes, first), second
