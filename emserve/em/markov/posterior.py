"""The posterior of the states, in plain numbers wherever those are provably exact, and else in logarithms.

With α_t the forward message and v_t = b_t β_t the backward one, on any scales:
    γ_t(i) ∝ α_t(i) (A v_(t+1))_i        ξ_t(i, j) ∝ α_t(i) A_ij v_(t+1)(j)
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from emserve.em.arrays import Array, Sums
from emserve.em.markov.algebra import Algebra, Logarithmic, Scaled
from emserve.em.markov.lanes import Lanes
from emserve.em.markov.messages import Messages, pass_messages
from emserve.em.mixture import LOG_TINY

NEGLIGIBLE = 1e-14  # a share of the posterior that paths through floored transitions may take


@dataclass(frozen=True)
class Chain:
    """The sequences of one block, by place."""

    lanes: Lanes
    weights: Array  # [n]
    chunks: Sequence[slice]  # of places, each small enough for the processor's cache


def relative_densities(
    algebra: type[Algebra], chain: Chain, log_initial: Array, log_densities_of: Callable[[int], Array]
) -> tuple[Array, Array]:
    """Densities [S, K, n] as shares of each row's highest, and the logarithm [S, n] of that.

    `log_initial` [S, K, sequences or 1] goes into the first rows. `log_densities_of` takes a chunk's number.
    """
    heads, n = chain.lanes.heads, len(chain.weights)
    log_initial = np.broadcast_to(log_initial, (*log_initial.shape[:2], len(heads)))
    densities, peaks = np.empty((*log_initial.shape[:2], n)), np.empty((len(log_initial), n))
    last_head = heads.max()
    for number, chunk in enumerate(chain.chunks):
        scores = log_densities_of(number)
        if chunk.start <= last_head:
            inside = (heads >= chunk.start) & (heads < chunk.stop)
            scores[..., heads[inside] - chunk.start] += log_initial[..., inside]
        scores -= np.max(scores, axis=1, out=peaks[:, chunk])[:, None]
        if algebra is Scaled:
            np.exp(np.maximum(scores, Scaled.LEAST_LOG_DENSITY, out=scores), out=densities[..., chunk])
        else:
            densities[..., chunk] = scores
    return densities, peaks


def chain_sums(
    algebra: Algebra, chain: Chain, densities: Array, peaks: Array, take: Callable[[int, Array], None]
) -> tuple[Sums, Array]:
    """The chain's part of the E-step, and [S] whether it is inexact. `take` gets each chunk's weighted γ."""
    lanes, weights, transitions = chain.lanes, chain.weights, algebra.transitions
    forward, backward = pass_messages(algebra, densities, lanes)
    left_over = algebra.log(algebra.plus.reduce(forward.values.take(lanes.lane_ends, axis=-1), axis=1))
    log_likelihood = ((peaks + forward.log_scales) * weights).sum(axis=-1)
    log_likelihood += (left_over * weights[lanes.lane_ends]).sum(axis=-1)

    pairs_of = _scaled_pairs if isinstance(algebra, Scaled) else _logarithmic_pairs
    back, pairs = algebra.reversed(), np.zeros(transitions.shape)
    sizes, firsts = np.zeros((2, *transitions.shape[:2]))
    for number, chunk in enumerate(chain.chunks):
        following = lanes.following[chunk]
        before, after = forward.values[..., chunk], backward.values.take(following, axis=-1)
        posterior, chunk_pairs = pairs_of(back, before, after, weights[chunk], following == len(weights))
        pairs += chunk_pairs
        sizes += posterior.sum(axis=-1)
        if chunk.start < len(lanes.lane_ends):
            heads = lanes.heads[(lanes.heads >= chunk.start) & (lanes.heads < chunk.stop)]
            firsts += posterior.take(heads - chunk.start, axis=-1).sum(axis=-1)
        take(number, posterior)

    inexact = np.zeros(len(pairs), dtype=bool)
    if isinstance(algebra, Scaled):
        leaked = Scaled.LEAST_TRANSITION * np.where(transitions < Scaled.LEAST_TRANSITION, pairs, 0)
        inexact = leaked.sum(axis=(1, 2)) > NEGLIGIBLE * weights.min(where=weights > 0, initial=1.0)
        pairs *= transitions
    return {"log_likelihood": log_likelihood, "sizes": sizes, "firsts": firsts, "moves": pairs}, inexact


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
    return posterior, before @ after.mT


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
