"""The E-step of K normal components on one block: the right form for each run, and any missing cells."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from emserve.distributions.gaussian import kernels
from emserve.distributions.gaussian.kernels import Normals
from emserve.distributions.gaussian.missing import ConditionalGaussian, MissingPatterns, group_by_pattern
from emserve.numerics import linalg
from emserve.numerics.arrays import Array, Statistics, Sums

# An expanded form's relative error is about eps × κ, with κ = |μ|ᵀ|Σ⁻¹||μ| for centred columns.
MAX_ERROR_AMPLIFICATION = 2e4

Prepared = list[tuple[Array | slice, Normals]]  # which runs, and their components


@dataclass(frozen=True)
class NormalBlock:
    # [d, n] with 0 for missing cells, in the order of `missing` if there are any. [S, d, n] if each run has its own.
    filled: Array
    observed: Array | None  # [d, n], None if all are
    missing: MissingPatterns | None


def pack(values: Array, diagonal: bool) -> NormalBlock:
    missing = np.isnan(values)
    if not missing.any():
        return NormalBlock(values, None, None)
    filled = np.where(missing, 0.0, values)
    if diagonal:
        return NormalBlock(filled, ~missing, None)
    patterns = group_by_pattern(missing)
    return NormalBlock(filled.take(patterns.order, axis=1), ~missing.take(patterns.order, axis=1), patterns)


def has_too_many_features(k: int, d: int) -> bool:
    return d > max(4 * k, 12) or d > 96


def prepare(means: Array, covariances: Array, log_weights: Array) -> Prepared:
    """`covariances` are covariances [S, K, d, d], or variances [S, K, d]."""
    if covariances.ndim == 3:
        centred = ~((means**2 / covariances).sum(axis=-1).max(axis=-1) <= MAX_ERROR_AMPLIFICATION)
        return [
            (runs, kernels.diagonal_normals(means[runs], covariances[runs], log_weights[runs], form))
            for runs, form in _by_form(centred)
        ]
    whitening, log_dets = linalg.whitening(covariances)
    reach = np.matvec(abs(whitening), abs(means))
    amplification = np.vecdot(reach, reach).max(axis=-1)
    centred = ~(amplification <= MAX_ERROR_AMPLIFICATION) | has_too_many_features(*means.shape[1:])
    return [
        (
            runs,
            kernels.full_normals(means[runs], whitening[runs], log_dets[runs], log_weights[runs], form),
        )
        for runs, form in _by_form(centred)
    ]


def _by_form(centred: Array) -> list[tuple[Array | slice, bool]]:
    if np.count_nonzero(centred) in (0, len(centred)):
        return [(slice(None), bool(centred[0]))]
    return [(np.flatnonzero(centred), True), (np.flatnonzero(~centred), False)]


class Evaluation:
    """The components of every run on one block. Arrays [S, K, n] are in the block's own row order."""

    def __init__(self, prepared: Prepared, block: NormalBlock) -> None:
        if block.filled.ndim == 3:
            prepared = [(runs, replace(normals, centred=True)) for runs, normals in prepared]
        self._prepared = prepared
        self._block = block
        self._forms: list[Any] = [_form(normals, block, runs) for runs, normals in prepared]
        self._conditionals = [
            None if block.missing is None else ConditionalGaussian(block.missing, normals.precisions, form)
            for (_, normals), form in zip(prepared, self._forms, strict=True)
        ]

    def _gather(self, pieces: list[Array]) -> Array:
        if len(pieces) == 1:
            return pieces[0]
        return np.concatenate(pieces)[np.argsort(np.concatenate([runs for runs, _ in self._prepared]))]

    def _unsorted(self, pieces: list[Array]) -> Array:
        missing = self._block.missing
        return self._gather(pieces) if missing is None else self._gather(pieces).take(missing.place, axis=-1)

    def log_densities(self) -> Array:
        """Of the observed cells, plus the log-weights."""
        pieces = [form.log_densities() for form in self._forms]
        for piece, conditional in zip(pieces, self._conditionals, strict=True):
            if conditional:
                conditional.correct_log_densities(piece)
        return self._unsorted(pieces)

    def log_normalizers(self) -> Array:
        """What `log_densities` would be at a Mahalanobis distance of 0. It broadcasts to [S, K, n]."""
        pieces = []
        observed = self._block.observed
        for (_, normals), conditional in zip(self._prepared, self._conditionals, strict=True):
            piece = normals.log_normalizers
            if normals.whitening is None:
                piece = piece.sum(axis=-1, keepdims=True) if observed is None else piece @ observed
            elif conditional:
                piece = piece[..., None].repeat(self._block.filled.shape[1], axis=-1)
                conditional.correct_normalizers(piece)
            else:
                piece = piece[..., None]
            pieces.append(piece + normals.log_weights[..., None])
        return self._unsorted(pieces)

    def moments(self, weights: Array, responsibilities: Array | None = None) -> Sums:
        """Moments under `weights`. Missing cells' own variance goes by `responsibilities`, if they differ."""
        if missing := self._block.missing:
            weights = weights.take(missing.order, axis=-1)
            responsibilities = (
                weights if responsibilities is None else responsibilities.take(missing.order, axis=-1)
            )
        pieces = []
        for (runs, normals), form, conditional in zip(
            self._prepared, self._forms, self._conditionals, strict=True
        ):
            counts, first, second = form.moments(weights[runs])
            if conditional and responsibilities is not None:
                conditional.correct_moments(first, second, weights[runs], responsibilities[runs])
            pieces.append((counts, first, second, np.full(len(counts), float(normals.centred))))
        counts, first, second, centred = (self._gather(list(piece)) for piece in zip(*pieces, strict=True))
        return {"counts": counts, "first": first, "second": second, "centred": centred}

    def missing_cells(self) -> Iterator[tuple[Array, Array, Array]]:
        """Under one run, for each correlated column: the rows that lack it, and its means and variances [K, rows]."""
        normals = self._prepared[0][1]
        conditional = self._conditionals[0]
        missing = self._block.missing
        assert conditional and missing
        moments = zip(conditional.means_by_column(), conditional.variances_by_column(), strict=True)
        for column, (offsets, variances) in enumerate(moments):
            origins = normals.means[0, :, column, None] * normals.centred
            yield missing.order[missing.rows_of_column[column]], offsets[0] + origins, variances[0]


def _form(normals: Normals, block: NormalBlock, runs: Array | slice) -> Any:
    if block.filled.ndim == 3:
        return kernels.OwnRows(normals, block.filled[runs])
    if normals.whitening is None:
        diagonal_form = kernels.DiagonalCentred if normals.centred else kernels.DiagonalExpanded
        return diagonal_form(normals, block.filled, block.observed)
    if normals.centred:
        return kernels.FullCentred(normals, block.filled, block.observed)
    return kernels.FullExpanded(normals, block.filled)


def finalize_statistics(means: Array, sums: Sums) -> Statistics:
    """From summed moments to "counts" [S, K] (diagonal: [S, K, d]), "centres", and "scatters" about them."""
    counts, first, second = sums["counts"], sums["first"], sums["second"]
    origins = means * (sums["centred"] > 0)[:, None, None]
    if second.ndim == 3:
        # A column that a component never observes keeps its mean.
        shifts = np.where(counts > 0, first / counts, means - origins)
        return {
            "counts": counts,
            "centres": origins + shifts,
            "scatters": np.maximum(second - first * shifts, 0),
        }
    shifts = np.where(counts[..., None] > 0, first / counts[..., None], means - origins)
    scatters = linalg.symmetric(second - linalg.outer(first, shifts))
    return {"counts": counts, "centres": origins + shifts, "scatters": scatters}


def pool_statistics(statistics: Statistics, earlier: Statistics) -> Statistics:
    """The centres of two sets of rows together, and the scatters about them."""
    counts = statistics["counts"] + earlier["counts"]
    shares = np.where(counts > 0, statistics["counts"] / counts, 1.0).reshape(*counts.shape[:2], -1)
    centres = earlier["centres"] + shares * (statistics["centres"] - earlier["centres"])
    scatters = scatters_about(statistics, centres) + scatters_about(earlier, centres)
    return {"centres": centres, "scatters": scatters}


def scatters_about(statistics: Statistics, means: Array) -> Array:
    if means is statistics["centres"]:
        return statistics["scatters"]
    gaps = statistics["centres"] - means
    if statistics["scatters"].ndim == 3:
        return statistics["scatters"] + statistics["counts"] * gaps**2
    return statistics["scatters"] + statistics["counts"][..., None, None] * linalg.outer(gaps, gaps)
