"""The ways to get log-densities and moments from a block of filled rows x [d, n].

An expanded form writes the log-density as a linear function of [1, x, products of x], so one matrix product
serves all components, and another gives their moments. It cancels when a component is tight and far from
the centre, and has too many features when d is large. A centred form then subtracts each mean first.
Moments are Σ w, Σ w y and Σ w y yᵀ (or its diagonal), where y is x in an expanded form and x − μ in a centred one.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

import numpy as np

from emserve.numerics import cancellation, linalg
from emserve.numerics.arrays import LOG_2PI, Array, weigh_rows

Moments = tuple[Array, Array, Array]


@dataclass(frozen=True)
class Normals:
    """The components of some runs, ready for one form."""

    centred: bool
    means: Array  # [S, K, d]
    precisions: Array  # [S, K, d, d], or [S, K, d] if diagonal
    whitening: Array | None  # [S, K, d, d]
    log_normalizers: Array  # [S, K], or per column [S, K, d] if diagonal
    log_weights: Array  # [S, K]
    coefficients: Array | None = None  # [S, K, features]


@cache
def pairs(d: int) -> tuple[Array, Array, Array, Array]:
    """The upper triangle's rows and columns, [d, d] each entry's place in it, and its factor in −xᵀPx / 2."""
    rows, columns = np.triu_indices(d)
    places = np.empty((d, d), dtype=int)
    places[rows, columns] = places[columns, rows] = np.arange(len(rows))
    return rows, columns, places, np.where(rows == columns, -0.5, -1.0)


def full_normals(
    means: Array, whitening: Array, log_dets: Array, log_weights: Array, centred: bool
) -> Normals:
    d = means.shape[-1]
    precisions = whitening.mT @ whitening
    log_normalizers = -(d * LOG_2PI + log_dets) / 2
    coefficients = None
    if not centred:
        rows, columns, _, factors = pairs(d)
        linear = np.matvec(precisions, means)
        constant = log_weights + log_normalizers - np.vecdot(linear, means) / 2
        quadratic = precisions[..., rows, columns] * factors
        coefficients = np.concatenate([constant[..., None], linear, quadratic], axis=-1)
    return Normals(centred, means, precisions, whitening, log_normalizers, log_weights, coefficients)


def diagonal_normals(means: Array, variances: Array, log_weights: Array, centred: bool) -> Normals:
    log_normalizers = -(LOG_2PI + np.log(variances)) / 2
    return Normals(centred, means, 1 / variances, None, log_normalizers, log_weights)


class FullExpanded:
    def __init__(self, normals: Normals, x: Array) -> None:
        d, n = x.shape
        self._normals = normals
        self._x = x
        self._gathered: dict[int, Array] = {}
        self._features = features = np.empty((1 + d + d * (d + 1) // 2, n))
        features[0] = 1
        features[1 : 1 + d] = x
        stop = 1 + d
        for row in range(d):
            start = stop
            stop = stop + d - row
            np.multiply(features[1 + row], features[1 + row : 1 + d], out=features[start:stop])

    def log_densities(self) -> Array:
        return self._normals.coefficients @ self._features

    def moments(self, weights: Array) -> Moments:
        d = len(self._x)
        sums = weigh_rows(weights, self._features)
        return sums[..., 0], sums[..., 1 : 1 + d], sums[..., 1 + d :].take(pairs(d)[2], axis=-1)

    def gradient(self, column: int, rows: Array) -> Array:
        assert self._normals.coefficients is not None
        self._gathered[column] = gathered = self._x.take(rows, axis=1)
        gradient = self._normals.precisions[:, :, column] @ gathered
        gradient -= self._normals.coefficients[..., 1 + column, None]
        return gradient

    def weigh(self, weights: Array, column: int, rows: Array) -> Array:
        return weigh_rows(weights, self._gathered[column])


class FullCentred:
    # Below this share of its component's largest weight, a row cannot change a sum of doubles.
    NEGLIGIBLE = 1e-24
    PANEL = 32
    WIDE = 2**15  # numbers per component from which it pays to go through the components one by one
    MOST_HELD = 2**22  # deviations of one run; beyond this, each component's are made when needed

    def __init__(self, normals: Normals, x: Array, observed: Array | None) -> None:
        self._normals = normals
        self._x = x
        self._observed = observed
        self._held: Array | None = None
        if normals.means.shape[1] * x.size <= self.MOST_HELD:
            self._held = self._deviations()

    def _deviations(self, index: tuple[int, ...] = (), rows: Array | None = None) -> Array:
        """x − μ, [S, K, d, n], or [d, n] of the indexed component. With `rows`, it is a copy."""
        if self._held is not None:
            return self._held[index] if rows is None else self._held[index].take(rows, axis=-1)
        means = self._normals.means[index]
        deviations = (self._x if rows is None else self._x.take(rows, axis=1)) - means[..., None]
        if self._observed is not None:
            deviations *= self._observed if rows is None else self._observed.take(rows, axis=1)
        return deviations

    def _components(self) -> Iterator[tuple[int, ...]]:
        for index in np.ndindex(self._normals.means.shape[:2]):
            cancellation.check()
            yield index

    def _distances(self, whitening: Array, deviations: Array) -> Array:
        whitened = np.empty_like(deviations)
        for top in range(0, len(self._x), self.PANEL):  # the whitening is triangular
            panel, left = slice(top, top + self.PANEL), slice(top + self.PANEL)
            np.matmul(whitening[..., panel, left], deviations[..., left, :], out=whitened[..., panel, :])
        return np.einsum("...dn,...dn->...n", whitened, whitened)

    def log_densities(self) -> Array:
        normals = self._normals
        assert normals.whitening is not None
        if self._held is not None:
            log_densities = self._distances(normals.whitening, self._held)
        else:
            log_densities = np.empty(normals.means.shape[:2] + self._x.shape[1:])
            for index in self._components():
                log_densities[index] = self._distances(normals.whitening[index], self._deviations(index))
        log_densities *= -0.5
        log_densities += (normals.log_normalizers + normals.log_weights)[..., None]
        return log_densities

    def moments(self, weights: Array) -> Moments:
        means = self._normals.means
        counts = weights.sum(axis=-1)
        if (deviations := self._held) is not None and self._x.size < self.WIDE:
            second = linalg.symmetric((deviations * weights[:, :, None]) @ deviations.mT)
            return counts, np.matvec(deviations, weights), second
        first, second = np.empty(means.shape), np.empty(means.shape + means.shape[-1:])
        for index in self._components():
            rows = np.flatnonzero(~(weights[index] < self.NEGLIGIBLE * weights[index].max()))
            roots = np.sqrt(weights[index][rows])
            scaled = self._deviations(index, rows)
            scaled *= roots
            first[index], second[index] = np.dot(scaled, roots), np.dot(scaled, scaled.T)
        return counts, first, second

    def gradient(self, column: int, rows: Array) -> Array:
        return np.vecmat(self._normals.precisions[:, :, column], self._deviations(rows=rows))

    def weigh(self, weights: Array, column: int, rows: Array) -> Array:
        return np.matvec(self._deviations(rows=rows), weights)


class DiagonalExpanded:
    """Missing cells are summed out, so with any of them the count Σ w is per column, [S, K, d]."""

    def __init__(self, normals: Normals, x: Array, observed: Array | None) -> None:
        d, n = x.shape
        self._normals = normals
        self._complete = observed is None
        self._features = features = np.empty((2 * d + 1 + (0 if observed is None else d), n))
        features[:d] = x
        np.square(features[:d], out=features[d : 2 * d])
        features[2 * d] = 1
        if observed is not None:
            features[2 * d + 1 :] = observed

    def log_densities(self) -> Array:
        normals = self._normals
        linear = normals.precisions * normals.means
        constants = normals.log_normalizers - linear * normals.means / 2
        log_weights = normals.log_weights[..., None]
        tail = (
            [log_weights + constants.sum(axis=-1, keepdims=True)]
            if self._complete
            else [log_weights, constants]
        )
        return np.concatenate([linear, normals.precisions / -2, *tail], axis=-1) @ self._features

    def moments(self, weights: Array) -> Moments:
        d = self._normals.means.shape[-1]
        sums = weigh_rows(weights, self._features)
        counts = sums[..., 2 * d :].repeat(d, axis=-1) if self._complete else sums[..., 2 * d + 1 :]
        return counts, sums[..., :d], sums[..., d : 2 * d]


class DiagonalCentred:
    def __init__(self, normals: Normals, x: Array, observed: Array | None) -> None:
        self._normals = normals
        self._observed = np.ones_like(x) if observed is None else observed.astype(float)
        self._deviations = (x - normals.means[..., None]) * self._observed
        self._squares = self._deviations**2

    def log_densities(self) -> Array:
        normals = self._normals
        log_normalizers = normals.log_normalizers @ self._observed + normals.log_weights[..., None]
        return log_normalizers - np.vecmat(normals.precisions, self._squares) / 2

    def moments(self, weights: Array) -> Moments:
        return (
            weights @ self._observed.T,
            np.matvec(self._deviations, weights),
            np.matvec(self._squares, weights),
        )


class OwnRows:
    """A centred form for complete rows x [S, d, n], of which each run has its own."""

    def __init__(self, normals: Normals, x: Array) -> None:
        self._normals = normals
        self._deviations = x[:, None] - normals.means[..., None]

    def log_densities(self) -> Array:
        normals = self._normals
        if normals.whitening is None:
            distances = np.vecmat(normals.precisions, self._deviations**2)
            return (normals.log_normalizers.sum(axis=-1) + normals.log_weights)[..., None] - distances / 2
        whitened = normals.whitening @ self._deviations
        distances = np.einsum("skdn,skdn->skn", whitened, whitened)
        return (normals.log_normalizers + normals.log_weights)[..., None] - distances / 2

    def moments(self, weights: Array) -> Moments:
        deviations = self._deviations
        counts = weights.sum(axis=-1)
        first = np.matvec(deviations, weights)
        if self._normals.whitening is None:
            return np.broadcast_to(counts[..., None], first.shape), first, np.matvec(deviations**2, weights)
        return counts, first, linalg.symmetric((deviations * weights[:, :, None]) @ deviations.mT)
