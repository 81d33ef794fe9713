"""P(X ≥ x) from a sample: the observed shares, and a gamma tail where the sample thins out and beyond it.

A Gaussian row's surprise is a constant plus a gamma variable of shape d / 2, and −log of a p-value is one of shape 1.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from scipy.special import gammaincc, gammainccinv, gammaln

from emserve.numerics.arrays import Array

EVEN_KNOTS, TAIL_KNOTS = 40, 70
TOP_KNOTS = 11  # so many of the largest values are all knots
TAIL_COUNT = 64  # the least number of values that the tail is fitted to, in a sample of four times as many
QUARTILE = 0.6745  # of the standard normal
_BEYOND = np.append(np.geomspace(0.25, 500, 16), 1e15)  # past the largest value, in units of the tail's scale


@dataclass(frozen=True)
class Survival:
    values: Array  # ascending
    log_shares: Array

    def log_share(self, values: Array) -> Array:
        return np.interp(values, self.values, self.log_shares, left=0)

    @property
    def sample_size(self) -> float:
        """n, since the least value has the share n / (n + 1)."""
        return float(1 / np.expm1(-self.log_shares[0]))

    def largest(self, count: int) -> Array:
        """Up to `TOP_KNOTS` of the sample's distinct values, ascending. If it has fewer, the least is repeated."""
        values = self.values[: -len(_BEYOND)]
        return values[np.maximum(np.arange(len(values) - count, len(values)), 0)]

    @classmethod
    def of_document(cls, stored: dict[str, Any]) -> "Survival":
        return cls(np.array(stored["values"]), np.array(stored["log_shares"]))

    def document(self) -> dict[str, Any]:
        return {"values": self.values.tolist(), "log_shares": self.log_shares.tolist()}

    @classmethod
    def fit(
        cls, sample: Array, shape: float, weights: Array | None = None, run_length: float = 1
    ) -> "Survival":
        """`sample` is finite, and `weights` count its values. Where they come in runs, the tail needs more of them."""
        values, places = np.unique(-sample, return_inverse=True)
        values, counts = -values, np.bincount(places, weights)  # from the largest
        at_least = np.maximum(np.cumsum(counts), 1)
        n = at_least[-1] + 1  # with the new value, which is as likely to fall in any gap between these

        tail_count = max(2 * np.sqrt(n), TAIL_COUNT * run_length)
        n_tail = int(np.searchsorted(at_least, min(n / 4, tail_count), side="right"))
        n_tail = min(n_tail, len(values) - 1)
        threshold = values[n_tail]
        start = shape
        scale = 1.0
        if n_tail:  # the gamma that has the sample's share above the threshold, and its mean excess
            share = at_least[n_tail - 1] / n
            excess = ((values[:n_tail] - threshold) * counts[:n_tail]).sum() / counts[:n_tail].sum()
            start = gammainccinv(shape, share)
            scale = excess / (shape * gammaincc(shape + 1, start) / share - start)

        knots = np.unique(np.searchsorted(at_least[:-1], _knot_counts(at_least[-1])))
        log_shares = np.log(at_least[knots] / n)
        tail = knots[knots < n_tail]
        offsets = _BEYOND * max(scale, 1)
        wanted = np.concatenate([values[tail], values[:1], values[0] + offsets])
        log_tail = _log_gamma_survival(shape, start + (wanted - threshold) / scale)
        # The curve smooths the few largest values, but stays within the quartiles of each one's true share.
        lower, upper = np.log(_quartiles(at_least[tail]) / n)
        log_shares[: len(tail)] = np.minimum(np.maximum(log_tail[: len(tail)], lower), upper)

        # A discrete row's tail is at least its own probability, so the curve falls by at most 1 for each nat.
        falls = np.maximum(log_tail[len(tail) + 1 :] - log_tail[len(tail)], -offsets)
        log_shares = np.append(log_shares[::-1], log_shares[0] + falls)
        return cls(np.append(values[knots[::-1]], values[0] + offsets), np.minimum.accumulate(log_shares))

    @np.errstate(divide="ignore")
    def joined(self, ratio: float, sample: Array, shape: float, weights: Array) -> "Survival":
        """With another sample, which has 1 / `ratio` times the weight of the one behind this curve.

        Counts are added at the knots. A fit to the curve's own quantiles would drift over many updates.
        """
        size = self.sample_size
        kept = min(ratio * weights.sum(), size)
        weights = weights * (kept / (ratio * weights.sum()))
        new = Survival.fit(sample, shape, weights / min(weights.max(), 1))
        body = np.union1d(self.values[: -len(_BEYOND)], new.values[: -len(_BEYOND)])
        leading = new if weights.sum() > kept else self
        offsets = leading.values[-len(_BEYOND) :] - leading.values[-len(_BEYOND) - 1]
        values = np.append(body, body[-1] + offsets)

        log_counts = np.minimum(self.log_share(values) + np.log(size + 1), np.log(size))
        # The larger sample's curve stands for the one new value too, which may lie beyond all the others.
        if leading is new:
            of_new = np.minimum(new.log_share(values) + np.log1p(weights.sum()), np.log(weights.sum()))
        else:
            order = np.argsort(sample)
            at_least = np.append(np.cumsum(weights[order][::-1])[::-1], 0)
            beyond = np.minimum(log_counts, 0) + np.log1p(-kept / size)
            of_new = np.logaddexp(np.log(at_least[np.searchsorted(sample[order], values)]), beyond)
        n = kept + weights.sum()
        log_counts = np.logaddexp(log_counts + np.log(kept / size), of_new)
        log_counts[0] = np.log(n)
        return _with_fewer_knots(values, np.minimum.accumulate(log_counts) - np.log1p(n))


@dataclass(frozen=True)
class Survivals:
    """Many curves [curves, knots]. A short one repeats its last knot."""

    values: Array
    shares: Array  # their logarithms

    @classmethod
    def of_documents(cls, stored: Sequence[dict[str, Any]]) -> "Survivals":
        width = max(len(each["values"]) for each in stored)
        found = np.empty((2, len(stored), width))
        for place, each in enumerate(stored):
            knots = np.array([each["values"], each["log_shares"]])
            found[:, place] = knots[:, np.minimum(np.arange(width), knots.shape[1] - 1)]
        return cls(*found)

    def log_shares(self, curves: Array, values: Array) -> Array:
        """As `Survival.log_share`, of each value [n] on its own curve."""
        n_below = (self.values[curves] <= values[:, None]).sum(axis=1)
        above = np.clip(n_below, 1, self.values.shape[1] - 1)
        low, high = self.values[curves, above - 1], self.values[curves, above]
        way = np.clip(np.nan_to_num((values - low) / (high - low)), 0, 1)
        first, second = self.shares[curves, above - 1], self.shares[curves, above]
        return np.where(n_below > 0, first + way * (second - first), 0)


def _with_fewer_knots(values: Array, log_shares: Array) -> Survival:
    """Drops the knot that its neighbours predict best, until there are as few as in a fitted curve."""
    n_last = TOP_KNOTS + len(_BEYOND)
    while len(values) > EVEN_KNOTS + TAIL_KNOTS + n_last:
        along = (values[1:-1] - values[:-2]) / (values[2:] - values[:-2])
        errors = abs(log_shares[:-2] + along * (log_shares[2:] - log_shares[:-2]) - log_shares[1:-1])
        least = 1 + (errors * (values[2:] - values[:-2]))[:-n_last].argmin()
        values, log_shares = np.delete(values, least), np.delete(log_shares, least)
    return Survival(values, log_shares)


@lru_cache(maxsize=8)
def _knot_counts(n: float) -> Array:
    return np.concatenate(
        [np.linspace(1, n, EVEN_KNOTS), np.geomspace(1, n, TAIL_KNOTS), 1 + np.arange(TOP_KNOTS)]
    )


def _quartiles(counts: Array) -> Array:
    """[2, n] of the gamma distribution of each shape, as Wilson and Hilferty approximate it."""
    return counts * (1 - 1 / (9 * counts) + np.array([[-QUARTILE], [QUARTILE]]) / (3 * np.sqrt(counts))) ** 3


def _log_gamma_survival(shape: float, x: Array) -> Array:
    """Where the share underflows, the first term of its expansion for large x stands in."""
    shares = gammaincc(shape, x)
    return np.where(
        shares > 1e-300, np.log(np.maximum(shares, 1e-300)), (shape - 1) * np.log(x) - x - gammaln(shape)
    )
