"""M-steps for the 14 covariance structures  Σ_k = λ_k D_k A_k D_kᵀ , as mclust names them.

A code's letters say whether the volume λ, the shape A and the orientation D are Equal across components,
Variable, or the Identity. Codes ending in I work on variances [S, K, d] and counts per column [S, K, d];
the others on covariances [S, K, d, d] and counts [S, K]. Steps without a closed form start from `previous`.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np

from emserve.numerics import linalg
from emserve.numerics.arrays import LOG_2PI, Array, choose

CODES = ("EII", "VII", "EEI", "VEI", "EVI", "VVI", "EEE", "VEE", "EVE", "VVE", "EEV", "VEV", "EVV", "VVV")
WORDS = {"full": "VVV", "tied": "EEE", "diag": "VVI", "spherical": "VII"}

# Clipping at the floor is the exact constrained maximum for these.
_CLIPPED = ("EII", "VII", "EEI", "VVI", "EEE", "VVV")
_ALTERNATIONS = 3


def expected_log_density(counts: Array, scatters: Array, covariances: Array) -> Array:
    """[S] Σ_k E log N(x; μ_k, Σ_k), from the scatters about those means."""
    if covariances.ndim == 3:
        return -(counts * (LOG_2PI + np.log(covariances)) + scatters / covariances).sum(axis=(1, 2)) / 2
    whitening, log_dets = linalg.whitening(covariances)
    traces = np.vecdot((whitening @ scatters).reshape(len(counts), -1), whitening.reshape(len(counts), -1))
    return (np.vecdot(counts, covariances.shape[-1] * LOG_2PI + log_dets) + traces) / -2


@dataclass(frozen=True)
class Structure:
    code: str

    @classmethod
    def named(cls, name: str) -> "Structure":
        return cls(WORDS.get(name, name))

    @property
    def diagonal(self) -> bool:
        return self.code[2] == "I"

    def n_parameters(self, k: int, d: int) -> int:
        copies = {"I": 0, "E": 1, "V": k}
        sizes = (1, d - 1, d * (d - 1) // 2)
        return sum(copies[letter] * size for letter, size in zip(self.code, sizes, strict=True))

    def rows_needed(self, d: int) -> int:
        """Per component, to estimate what is its own without fitting the accidents of a few rows."""
        if self.code[2] == "V":
            return 2 * d + 1
        return 3 if "V" in self.code else 0

    def m_step(self, counts: Array, scatters: Array, previous: Array, floor: Array) -> Array:
        """Within the structure and Σ ⪰ diag(floor), with Q no lower than at `previous`."""
        covariances, at_floor = self.estimate(counts, scatters, previous, floor)
        if self.code not in _CLIPPED and len(runs := np.flatnonzero(at_floor.any(axis=1))):
            scores = [
                expected_log_density(counts[runs], scatters[runs], s[runs]) for s in (covariances, previous)
            ]
            covariances[runs] = choose(scores[0] >= scores[1], covariances[runs], previous[runs])
        return covariances

    def estimate(self, counts: Array, scatters: Array, previous: Array, floor: Array) -> tuple[Array, Array]:
        """An estimate within the structure and the floor, and [S, K] where the floor held it up."""
        covariances = self._without_floor(counts, scatters, previous)
        at_floor = np.asarray(
            ~(covariances > floor).all(axis=-1) if self.diagonal else linalg.below_floor(covariances, floor)
        )
        if at_floor.any():
            runs = at_floor.any(axis=1)
            covariances[runs] = self._on_floor(counts[runs], scatters[runs], previous[runs], floor)
        return covariances, at_floor

    def _on_floor(self, counts: Array, scatters: Array, previous: Array, floor: Array) -> Array:
        if self.code in _CLIPPED:
            covariances = self._without_floor(counts, scatters, previous)
            if self.diagonal:
                return np.maximum(covariances, floor.max() if self.code[1] == "I" else floor)
            return linalg.raise_to_floor(covariances, floor)
        # No closed form: give the scatters the floor, impose the structure, then swell the volumes to fit.
        if self.diagonal:
            covariances = self._without_floor(counts, np.maximum(scatters, counts * floor), previous)
            shortfall = (floor / covariances).max(axis=-1)[..., None]
        else:
            sizes = counts[..., None, None]
            covariances = self._without_floor(
                counts, sizes * linalg.raise_to_floor(scatters / sizes, floor), previous
            )
            share = linalg.floor_shares(covariances, floor)[0][..., -1:, None]
            shortfall = share / (1 - share)
        if self.code[0] == "E":
            shortfall = shortfall.max(axis=1, keepdims=True)
        return covariances * np.maximum(shortfall, 1)

    def _without_floor(self, counts: Array, scatters: Array, previous: Array) -> Array:
        if self.diagonal:
            return _along_axes(self.code[:2], counts, scatters, previous)
        k, d = scatters.shape[1:3]
        sizes = counts[..., None, None]
        if self.code == "VVV" or k == 1:
            return scatters / sizes
        if self.code == "EEE":
            return (scatters.sum(axis=1, keepdims=True) / sizes.sum(axis=1, keepdims=True)).repeat(k, axis=1)
        if self.code == "EVV":
            volumes = np.exp(linalg.log_determinant(scatters) / d)[..., None, None]
            return (
                scatters / volumes * (volumes.sum(axis=1, keepdims=True) / sizes.sum(axis=1, keepdims=True))
            )
        if self.code == "VEE":
            volumes = previous[..., :1, :1]
            for _ in range(_ALTERNATIONS):
                shared = (scatters / volumes).sum(axis=1, keepdims=True) / sizes.sum(axis=1, keepdims=True)
                whitening = linalg.whitening(shared)[0]
                volumes = ((whitening.mT @ whitening) * scatters).sum(axis=(-2, -1), keepdims=True) / (
                    d * sizes
                )
            return volumes * shared
        counts = counts[..., None].repeat(d, axis=-1)
        if self.code[2] == "V":
            # Each component takes its scatter's axes, longest to longest. Only volumes carry over.
            lengths, axes = linalg.eigh(scatters)
            volumes = linalg.diagonal(previous).sum(axis=-1, keepdims=True)
            variances = _along_axes(self.code[:2], counts, np.maximum(lengths, 0), volumes)
        else:
            variances, axes = _along_shared_axes(self.code[:2], counts, scatters, previous)
        return linalg.symmetric((axes * variances[..., None, :]) @ axes.mT)


def _along_axes(code: str, counts: Array, scatters: Array, previous: Array) -> Array:
    """Variances [S, K, d] along given axes, for the volume and shape in `code`."""
    if code == "EV":
        # Where missing cells make a component's counts unequal, top them up at its present variances:
        # an EM step within the M-step.
        sizes = counts.max(axis=-1, keepdims=True)
        scatters = scatters + (sizes - counts) * previous
        volumes = np.exp(np.log(scatters).mean(axis=-1, keepdims=True))
        return scatters / volumes * (volumes.sum(axis=1, keepdims=True) / sizes.sum(axis=1, keepdims=True))
    if code == "VE":
        volumes = previous[..., :1]
        for _ in range(_ALTERNATIONS):
            shape = (scatters / volumes).sum(axis=1, keepdims=True) / counts.sum(axis=1, keepdims=True)
            volumes = (scatters / shape).sum(axis=2, keepdims=True) / counts.sum(axis=2, keepdims=True)
        return volumes * shape
    pooled = {"VV": (), "EE": (1,), "VI": (2,), "EI": (1, 2)}[code]
    totals = counts.sum(axis=pooled, keepdims=True)
    variances = np.broadcast_to(scatters.sum(axis=pooled, keepdims=True) / totals, scatters.shape)
    return np.where(totals > 0, variances, previous)


def _along_shared_axes(code: str, counts: Array, scatters: Array, previous: Array) -> tuple[Array, Array]:
    """One sweep of plane rotations, each the best for its pair of axes (Jacobi's method)."""
    k, d = scatters.shape[1:3]
    # Matrices with common axes share them with any generic combination of themselves.
    blend = np.sqrt(np.arange(2, k + 2)) / linalg.diagonal(previous).sum(axis=-1)
    axes = linalg.eigh((previous * blend[..., None, None]).sum(axis=1, keepdims=True))[1]
    rotated = axes.mT @ scatters @ axes
    for p, q in _rounds(d):
        lengths = linalg.diagonal(rotated)
        precisions = 1 / _along_axes(code, counts, lengths, lengths)
        contrast = precisions[..., p] - precisions[..., q]
        # Turning axes p and q by φ changes Σ_k tr(W_k Σ_k⁻¹) to  constant + a cos 2φ + b sin 2φ.
        a = (contrast * (lengths[..., p] - lengths[..., q])).sum(axis=1, keepdims=True) / 2
        b = (contrast * rotated[..., p, q]).sum(axis=1, keepdims=True)
        angles = np.arctan2(-b, 0.0 - a) / 2
        turn = np.broadcast_to(np.eye(d), axes.shape).copy()
        turn[..., p, p] = turn[..., q, q] = np.cos(angles)
        turn[..., q, p] = np.sin(angles)
        turn[..., p, q] = -turn[..., q, p]
        axes, rotated = axes @ turn, turn.mT @ rotated @ turn
    lengths = linalg.diagonal(rotated)
    return _along_axes(code, counts, lengths, lengths), axes


@cache
def _rounds(d: int) -> list[tuple[Array, Array]]:
    """All pairs of axes, in rounds within which no axis appears twice."""
    p, q = np.triu_indices(d, 1)
    return [(p[(p + q) % d == total], q[(p + q) % d == total]) for total in np.unique((p + q) % d)]
