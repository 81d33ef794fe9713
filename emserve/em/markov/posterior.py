"""The posterior of the states, in plain numbers wherever those are provably exact, and else in logarithms.

With α_t the forward message and v_t = b_t β_t the backward one, on any scales:
    γ_t(i) ∝ α_t(i) (A v_(t+1))_i        ξ_t(i, j) ∝ α_t(i) A_ij v_(t+1)(j)
"""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from emserve.em.arrays import Array, Sums
from emserve.em.markov.algebra import Algebra, Logarithmic, Scaled
from emserve.em.markov.lanes import Lanes
from emserve.em.markov.messages import Messages, pass_messages
from emserve.em.mixture import LOG_TINY
from emserve.em.normal.forms import weigh_rows
from emserve.em.summation import add_sums, spread

# A sweep is thousands of short calls: two at once would spend their time handing the GIL back and forth.
_SWEEPING = threading.Lock()
NEGLIGIBLE = 1e-14  # a share of the posterior that paths through floored transitions may take


@dataclass(frozen=True)
class Chain:
    """The sequences of one block, by place."""

    lanes: Lanes
    weights: Array  # [n]
    chunks: Sequence[slice]  # of places, each small enough for the processor's cache

    def beginning_in(self, chunk: slice) -> Array:
        """The sequences whose first rows are among these places."""
        heads = self.lanes.heads[: None if chunk.start < len(self.lanes.lane_ends) else 0]
        return np.flatnonzero((heads >= chunk.start) & (heads < chunk.stop))


def chain_sums(
    algebra: Algebra, chain: Chain, densities: Array, peaks: Array, tally: Callable[[int, Array], Sums]
) -> tuple[Sums, Array]:
    """The E-step's sums, and [S] whether they are inexact. `tally` takes a chunk's number and its weighted γ."""
    lanes, transitions, back = chain.lanes, algebra.transitions, algebra.reversed()
    with _SWEEPING:
        forward, backward = pass_messages(algebra, densities, lanes)
    pairs_of = _scaled_pairs if isinstance(algebra, Scaled) else _logarithmic_pairs

    def chunk_sums(number: int) -> Sums:
        chunk = chain.chunks[number]
        following, weights = lanes.following[chunk], chain.weights[chunk]
        before, after = forward.values[..., chunk], backward.values.take(following, axis=-1)
        posterior, pairs = pairs_of(back, before, after, weights, following == len(chain.weights))
        heads = lanes.heads[chain.beginning_in(chunk)] - chunk.start
        return {
            "log_likelihood": np.vecdot(peaks[:, chunk] + forward.log_scales[:, chunk], weights),
            "firsts": posterior.take(heads, axis=-1).sum(axis=-1),
            "moves": pairs,
            **tally(number, posterior),
        }

    sums = reduce(add_sums, spread(chunk_sums, list(range(len(chain.chunks)))))
    left_over = algebra.log(algebra.plus.reduce(forward.values.take(lanes.lane_ends, axis=-1), axis=1))
    sums["log_likelihood"] += np.vecdot(left_over, chain.weights[lanes.lane_ends])
    if not isinstance(algebra, Scaled):
        return sums, np.zeros(len(transitions), dtype=bool)
    leaked = np.where(transitions < Scaled.LEAST_TRANSITION, sums["moves"], 0) * Scaled.LEAST_TRANSITION
    sums["moves"] *= transitions
    return sums, leaked.sum(axis=(1, 2)) > NEGLIGIBLE * chain.weights[lanes.heads].max()


def _scaled_pairs(
    back: Algebra, before: Array, after: Array, weights: Array, last: Array
) -> tuple[Array, Array]:
    """Weighted γ, and Σ ξ_ij / A_ij."""
    posterior = back.propagate(after)
    posterior *= before
    scales = weights / posterior.sum(axis=1)
    posterior *= scales[:, None]
    scales[:, last] = 0
    after *= scales[:, None]
    # A lone start goes by the product that lets other threads run meanwhile.
    return posterior, weigh_rows(before, after[0]) if len(after) == 1 else before @ after.mT


def _logarithmic_pairs(
    back: Algebra, before: Array, after: Array, weights: Array, last: Array
) -> tuple[Array, Array]:
    """Weighted γ, and Σ ξ_ij."""
    posterior = back.propagate(after) + before
    before = before - back.rescale(posterior)
    logs, onward = np.log(back.transitions.mT), np.where(last, 0, weights)
    pairs = [
        (np.exp(before[:, [state]] + logs[:, state, :, None] + after) * onward).sum(axis=-1)
        for state in range(before.shape[1])
    ]
    # A state that cannot be reached keeps a trace of every row, so that its estimates stay finite.
    return np.exp(np.maximum(posterior, LOG_TINY)) * weights, np.stack(pairs, axis=1)


@dataclass(frozen=True)
class Inference:
    """Of one start, by place."""

    log_filtered: Array  # [K, n]
    smoothed: Array  # [K, n]
    log_density: Array  # [n] of a row given those before it, less its peak


def infer_states(transitions: Array, log_densities: Array, lanes: Lanes) -> Inference:
    """From one start's transitions [1, K, K] and relative log-densities [1, K, n]."""
    densities = np.maximum(log_densities, Scaled.LEAST_LOG_DENSITY)
    algebra: Algebra = Scaled(transitions)
    forward, backward = pass_messages(algebra, np.exp(densities, out=densities), lanes)
    del densities
    log_density = _conditional_densities(algebra, forward, lanes)
    # The filter, unlike the smoother, is exact only if no state ever depends on the floors to be possible.
    least = Scaled.LEAST_TRANSITION / NEGLIGIBLE
    if transitions.min() < least and algebra.propagate(forward.values[..., :-1]).min() < least:
        algebra = Logarithmic(transitions)
        del forward, backward
        forward, backward = pass_messages(algebra, log_densities, lanes)
        log_density = _conditional_densities(algebra, forward, lanes)

    filtered = forward.values[..., :-1]
    smoothed = algebra.reversed().propagate(backward.values).take(lanes.following, axis=-1)
    algebra.rescale(algebra.times(smoothed, filtered, out=smoothed))
    if isinstance(algebra, Scaled):
        return Inference(np.log(filtered, out=filtered)[0], smoothed[0], log_density)
    return Inference(filtered[0], np.exp(smoothed, out=smoothed)[0], log_density)


def _conditional_densities(algebra: Algebra, forward: Messages, lanes: Lanes) -> Array:
    """By how much the forward message grows at each row. It is left adding up to one."""
    totals = algebra.log(algebra.rescale(forward.values[..., :-1]))[0, 0]
    inherited = np.zeros(len(totals) + 1)
    inherited[lanes.following] = totals
    inherited[: len(lanes.lane_ends)] = 0  # a lane is entered by a message that adds up to one
    return forward.log_scales[0] + totals - inherited[:-1]
