"""Draws of a fit's parameters by the Bayesian bootstrap (Rubin, 1981). Its work grows only as that of EM does.

Each draw refits the model with random weights on the units. Where the rows are a sample, the refit's distance from the
sample's optimum is shortened to suit all the rows, and laid off from the estimate.
"""

from dataclasses import replace
from functools import cached_property

import numpy as np

from emserve.em.data import Rows
from emserve.em.parameters import unflatten
from emserve.em.single_run import run_on_block
from emserve.em.state import RunBatch
from emserve.inference.coordinates import constrained_theta, projected, unconstrained_theta
from emserve.model.family import Family
from emserve.numerics.arrays import Array, Parameters

MOST_ITERATIONS = 50
TOLERANCE = 0.05  # in ℓ. A refit that stops sooner has not moved far enough where most is missing
# Fewer sequences than this are cut into pieces, which stand in for independent units.
ENOUGH_UNITS = 100
SHORTEST_PIECE = 25  # steps


class BootstrapDraws:
    def __init__(self, family: Family, theta: Array, rows: Rows, scale: float, is_sampled: bool) -> None:
        """The `rows` stand for `scale` times as many. `is_sampled` says that their weights are not frequencies."""
        self._family = family
        self._theta = theta
        self._rows = rows
        self._units = _in_pieces(rows) if family.unit.is_ordered else rows
        self._scale = scale
        self._is_sampled = is_sampled

    def _refit(self, rows: Rows, factors: Array | float, start: Array) -> RunBatch:
        block = self._family.pack(replace(rows, weights=self._scale * factors * rows.weights))
        return run_on_block(self._family, block, start, MOST_ITERATIONS, self._scale * TOLERANCE)

    @cached_property
    def remaining_gain(self) -> float:
        run = self._refit(self._rows, 1.0, self._theta)
        return float((run.current.objective - run.initial_log_likelihood - run.initial_log_prior)[0])

    @cached_property
    def _centre(self) -> Array:
        """The units' own optimum. It is not the estimate if they are a sample, or pieces."""
        return self._refit(self._units, 1.0, self._theta).current.theta

    def draw(self, rng: np.random.Generator) -> Parameters:
        family = self._family
        units = self._units
        weights = units.weights[units.first_rows]
        # A frequency of w is w units, whose exponential weights add up to a gamma variable.
        counts = np.ones(len(weights)) if self._is_sampled else np.where(weights > 0, weights, 1)
        factors = rng.gamma(counts) / counts
        if units.lengths is not None:
            factors = factors.repeat(units.lengths)
        refitted = self._refit(units, factors, self._centre).current.theta
        error = unconstrained_theta(family, refitted) - unconstrained_theta(family, self._centre)
        drawn = unconstrained_theta(family, self._theta) + np.nan_to_num(error) / np.sqrt(self._scale)
        return unflatten(family.specs, projected(family, constrained_theta(family, drawn)))


def _in_pieces(rows: Rows) -> Rows:
    assert rows.lengths is not None
    if len(rows.lengths) >= ENOUGH_UNITS:
        return rows
    n_pieces = np.maximum(rows.lengths // max(SHORTEST_PIECE, len(rows) // ENOUGH_UNITS), 1)
    edges = (
        np.linspace(0, length, count + 1, dtype=int)
        for length, count in zip(rows.lengths, n_pieces, strict=True)
    )
    return replace(rows, lengths=np.concatenate([np.diff(each) for each in edges]))
