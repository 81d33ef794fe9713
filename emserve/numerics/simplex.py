"""Probabilities estimated from counts, above a tiny floor so that no new row is ever impossible."""

import numpy as np

from emserve.numerics.arrays import Array

PROBABILITY_FLOOR = 1e-10
NEW_LEVELS_SHARE = 0.01  # of the probability, at the start, for the levels that `init` does not know


def floored_shares(counts: Array, previous: Array, possible: Array | bool = True) -> Array:
    """The p ≥ floor that maximises Σ counts × log p along the last axis. Without counts, `previous` stays.

    What is not `possible` must have no counts, and stays 0.
    """
    totals = counts.sum(axis=-1, keepdims=True)
    shares = np.divide(counts, totals, out=np.zeros(counts.shape), where=totals != 0)
    if shares.min() >= PROBABILITY_FLOOR:
        return shares
    at_floor = np.zeros(counts.shape, dtype=bool)
    # Raising some shares lowers the others, which may take more of them below the floor.
    while (below := (shares < PROBABILITY_FLOOR) & (totals != 0) & possible).any():
        at_floor |= below
        free = np.where(at_floor, 0.0, shares)
        room = 1 - PROBABILITY_FLOOR * at_floor.sum(axis=-1, keepdims=True)
        lowered = free * (room / np.maximum(free.sum(axis=-1, keepdims=True), PROBABILITY_FLOOR))
        raised = np.where(at_floor, PROBABILITY_FLOOR, lowered)
        shares = np.where(below.any(axis=-1, keepdims=True), raised, shares)
    return np.where(totals != 0, shares, previous)


def raise_to_floor(probabilities: Array, possible: Array | bool = True) -> Array:
    """The nearest probabilities above the floor. Those above it keep their bits."""
    below = ((probabilities < PROBABILITY_FLOOR) & possible).any(axis=-1, keepdims=True)
    return np.where(below, floored_shares(probabilities, probabilities, possible), probabilities)


def finite_log(probabilities: Array) -> Array:
    """A zero, which an extrapolation or a fixed value may bring, must not make Q or a prediction infinite."""
    return np.log(np.maximum(probabilities, 1e-300))


def with_new_levels(probabilities: Array, n_levels: int) -> Array:
    """Widened along the last axis."""
    if not (n_new := n_levels - probabilities.shape[-1]):
        return probabilities
    added = np.full((*probabilities.shape[:-1], n_new), NEW_LEVELS_SHARE / n_new)
    return np.concatenate([probabilities * (1 - NEW_LEVELS_SHARE), added], axis=-1)
