"""The factors of each row, given its observed cells o:

    V = (I + Λ_oᵀ Ψ_o⁻¹ Λ_o)⁻¹,    m = V Λ_oᵀ Ψ_o⁻¹ (x_o − μ_o)

Only K × K matrices are inverted, one for each pattern of missing cells, so the cost is linear in d.
"""

from dataclasses import dataclass

import numpy as np

from emserve.numerics import linalg
from emserve.numerics.arrays import LOG_2PI, Array, Parameters, Sums
from emserve.numerics.missing import find_patterns

MAX_COMPRESSED_COLUMNS = 256  # compressing costs d² a row


@dataclass(frozen=True)
class WeightedBlock:
    """Rows (1, x), each times the root of its weight. Every sum of the E-step is quadratic in them.

    Where each run has rows of its own, every array has a leading axis of runs.
    """

    ones: Array  # [n]
    cells: Array  # [n, d], 0 where missing
    patterns: Array  # [patterns, d], 1 where observed
    sizes: Array  # [patterns] their total weights
    pattern: Array | None = None  # [n]; None if nothing is missing
    seen: Array | None = None  # [n, d]


def weighted_block(values: Array, weights: Array) -> WeightedBlock:
    """From values [n, d]."""
    ones = np.sqrt(weights)
    seen = ~np.isnan(values)
    cells = np.where(seen, values, 0) * ones[:, None]
    if seen.all():
        return WeightedBlock(ones, cells, np.ones((1, values.shape[1])), weights.sum(keepdims=True))
    patterns, pattern = find_patterns(seen)
    return WeightedBlock(ones, cells, patterns.astype(float), np.bincount(pattern, weights), pattern, seen)


def compressed_blocks(values: Array, weights: Array) -> list[WeightedBlock]:
    """Complete rows are compressed to the d + 1 rows of their QR factor, which have the same sums."""
    d = values.shape[1]
    complete = ~np.isnan(values).any(axis=1)
    if d > MAX_COMPRESSED_COLUMNS or complete.sum() <= 2 * d:
        return [weighted_block(values, weights)]
    whole = weighted_block(values[complete], weights[complete])
    factor = np.asarray(np.linalg.qr(np.column_stack([whole.ones, whole.cells]), mode="r"))
    blocks = [WeightedBlock(factor[:, 0], factor[:, 1:], whole.patterns, whole.sizes)]
    gappy = ~complete & (weights > 0)
    return [*blocks, weighted_block(values[gappy], weights[gappy])] if gappy.any() else blocks


def principal_axes(parameters: Parameters) -> Array:
    """[S, K, K] the rotation that makes ΛᵀΨ⁻¹Λ diagonal and descending."""
    whitened = parameters["loadings"] / np.sqrt(parameters["noise_variances"])[..., None]
    return linalg.eigh(whitened.mT @ whitened)[1][..., ::-1]


class Whitened:
    """Parameters in units of each column's noise, on the principal axes.

    On other axes, one column with next to no noise would swamp every entry of V⁻¹.
    """

    def __init__(self, parameters: Parameters) -> None:
        self.mean = parameters["mean"]  # [S, d]
        self.spreads = np.sqrt(parameters["noise_variances"])  # [S, d]
        self.axes = principal_axes(parameters)
        self.loadings = parameters["loadings"] @ self.axes / self.spreads[..., None]  # [S, d, K]


class FactorPosterior:
    def __init__(self, model: Whitened, block: WeightedBlock) -> None:
        self._model = model
        self._block = block
        loadings = model.loadings
        count, d, k = loadings.shape
        residuals = block.cells - block.ones[..., None] * model.mean[:, None]  # [S, n, d]
        residuals /= model.spreads[:, None]
        if block.seen is None:
            precisions = (loadings.mT @ loadings)[:, None]
        else:
            residuals *= block.seen
            products = linalg.outer(loadings, loadings).reshape(count, d, k * k)
            precisions = (block.patterns @ products).reshape(count, -1, k, k)
        precisions += np.eye(k)
        self.covariances = linalg.inverse(precisions)  # [S, patterns, K, K]
        if block.seen is None:
            self.means = residuals @ loadings @ self.covariances[:, 0]  # [S, n, K]
            residuals -= self.means @ loadings.mT
        else:
            self.means = np.matvec(
                self.covariances[np.arange(count)[:, None], block.pattern], residuals @ loadings
            )
            residuals -= self.means @ loadings.mT
            residuals *= block.seen
        self._residuals = residuals
        log_noise = np.matvec(block.patterns, LOG_2PI + 2 * np.log(model.spreads))
        self._log_normalizers = -(log_noise + linalg.log_determinant(precisions)) / 2  # [S, patterns]

    def log_densities(self) -> Array:
        """[S, n], for a block of unit weights. A sum of squares does not cancel, as Woodbury's form would."""
        distances = np.vecdot(self._residuals, self._residuals) + np.vecdot(self.means, self.means)
        pattern = self._block.pattern
        return (
            self._log_normalizers if pattern is None else self._log_normalizers[:, pattern]
        ) - distances / 2

    def sums(self) -> Sums:
        """Of the whitened noise e = Ψ^-½ (x − μ − Λz) and of u = (1, z), over each column's observed cells."""
        block = self._block
        residuals = self._residuals
        loadings = self._model.loadings
        count, d, k = loadings.shape
        regressors = np.empty((count, block.ones.shape[-1], k + 1))
        regressors[..., 0], regressors[..., 1:] = block.ones, self.means
        weighted = self.covariances * block.sizes[..., None, None]
        uncertainty = (block.patterns.mT @ weighted.reshape(count, -1, k * k)).reshape(count, d, k, k)
        overall = regressors.mT @ regressors
        if block.seen is None:
            moments = overall[:, None].repeat(d, axis=1)
        else:
            products = linalg.outer(regressors, regressors).reshape(count, block.ones.shape[-1], -1)
            moments = (block.seen.mT.astype(float) @ products).reshape(count, d, k + 1, k + 1)
        moments[..., 1:, 1:] += uncertainty
        leverage = np.matvec(uncertainty, loadings)
        cross = residuals.mT @ regressors
        cross[..., 1:] -= leverage
        squares = np.einsum("snd,snd->sd", residuals, residuals)
        lengths = linalg.diagonal(overall)[:, 1:].sum(axis=1)
        overall[:, 1:, 1:] += weighted.sum(axis=1)
        return {
            "log_likelihood": np.vecdot(self._log_normalizers, block.sizes)
            - (squares.sum(axis=1) + lengths) / 2,
            "factor_moments": overall,  # [S, K + 1, K + 1] Σ E[uuᵀ] over all rows
            "moments": moments,  # [S, d, K + 1, K + 1] Σ E[uuᵀ]
            "cross": cross,  # [S, d, K + 1] Σ E[e u]
            "squares": squares,  # [S, d] Σ E[e]²
            "posterior_variance": np.vecdot(leverage, loadings),  # [S, d] Σ Var[e]
        }
