"""Probabilities estimated from counts, above a tiny floor so that no new row is ever impossible."""

import numpy as np

from emserve.em.arrays import Array

PROBABILITY_FLOOR = 1e-10


def floored_shares(counts: Array, previous: Array) -> Array:
    """The p ≥ floor that maximises Σ counts × log p along the last axis. Without counts, `previous` stays."""
    totals = counts.sum(axis=-1, keepdims=True)
    shares = np.divide(counts, totals, out=np.zeros(counts.shape), where=totals != 0)
    held = np.zeros(counts.shape, dtype=bool)
    # Raising some shares lowers the others, which may take more of them below the floor.
    while (sinking := (shares < PROBABILITY_FLOOR) & (totals != 0)).any():
        held |= sinking
        free = np.where(held, 0.0, shares)
        room = 1 - PROBABILITY_FLOOR * held.sum(axis=-1, keepdims=True)
        lowered = free * (room / np.maximum(free.sum(axis=-1, keepdims=True), PROBABILITY_FLOOR))
        raised = np.where(held, PROBABILITY_FLOOR, lowered)
        shares = np.where(sinking.any(axis=-1, keepdims=True), raised, shares)
    return np.where(totals != 0, shares, previous)


def raise_to_floor(probabilities: Array) -> Array:
    """The nearest probabilities above the floor. Those above it keep their bits."""
    below = (probabilities < PROBABILITY_FLOOR).any(axis=-1, keepdims=True)
    return np.where(below, floored_shares(probabilities, probabilities), probabilities)
