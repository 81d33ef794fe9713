"""Draws of a fit's parameters by refitting, whose work grows only as that of EM does.

Each draw refits the model with random weights on the units: the Bayesian bootstrap (Rubin, 1981). A few sequences are
too few units for that, and their pieces are not independent. So the model simulates them: the parametric bootstrap.
Where the rows are a sample, the refit's error is shortened to suit all the rows, and laid off from the estimate.
"""

from dataclasses import replace
from functools import cached_property

import numpy as np

from emserve.em.data import Rows
from emserve.em.parameters import unflatten
from emserve.em.single_run import run_on_block
from emserve.em.state import RunBatch
from emserve.inference.coordinates import constrained_theta, projected, unconstrained_theta
from emserve.inference.simulation import simulated
from emserve.model.family import Family
from emserve.numerics.arrays import Array, Parameters

MOST_ITERATIONS = 50
TOLERANCE = 0.05  # in ℓ. A refit that stops sooner has not moved far enough where most is missing
FEWEST_WEIGHED_SEQUENCES = 100


class BootstrapDraws:
    def __init__(self, family: Family, theta: Array, rows: Rows, scale: float, is_sampled: bool) -> None:
        """The `rows` stand for `scale` times as many. `is_sampled` says that their weights are not frequencies."""
        self._family = family
        self._theta = theta
        self._rows = rows
        self._scale = scale
        self._is_sampled = is_sampled
        weights = rows.weights[rows.first_rows]
        # A frequency of w is w units.
        self._counts = np.ones(len(weights)) if is_sampled else np.where(weights > 0, weights, 1)

    def _refit(self, rows: Rows, factors: Array | float, start: Array) -> RunBatch:
        block = self._family.pack(replace(rows, weights=self._scale * factors * rows.weights))
        return run_on_block(self._family, block, start, MOST_ITERATIONS, self._scale * TOLERANCE)

    @cached_property
    def _own_fit(self) -> RunBatch:
        """Of the rows as they are. Its optimum is not the estimate if they are a sample."""
        return self._refit(self._rows, 1.0, self._theta)

    @property
    def remaining_gain(self) -> float:
        run = self._own_fit
        return float((run.current.objective - run.initial_log_likelihood - run.initial_log_prior)[0])

    def draw(self, rng: np.random.Generator) -> Parameters:
        family = self._family
        are_few = family.unit.is_ordered and self._counts.sum() < FEWEST_WEIGHED_SEQUENCES
        start = self._theta if are_few else self._own_fit.current.theta
        run = self._refit_simulated(rng) if are_few else self._refit(self._rows, self._factors(rng), start)
        error = unconstrained_theta(family, run.current.theta) - unconstrained_theta(family, start)
        drawn = unconstrained_theta(family, self._theta) + np.nan_to_num(error) / np.sqrt(self._scale)
        return unflatten(family.specs, projected(family, constrained_theta(family, drawn)))

    def _factors(self, rng: np.random.Generator) -> Array:
        """[n] of the rows' weights. The exponential weights of several units add up to a gamma variable."""
        factors = rng.gamma(self._counts) / self._counts
        return factors if self._rows.lengths is None else factors.repeat(self._rows.lengths)

    def _refit_simulated(self, rng: np.random.Generator) -> RunBatch:
        rows = self._rows
        factors: Array | float = 1.0
        if self._is_sampled:  # a sequence is then simulated once, whatever its weight
            factors = rows.weights
            rows = replace(rows, weights=np.ones(len(rows)))
        parameters = unflatten(self._family.specs, self._theta)
        return self._refit(simulated(self._family, parameters, rows, rng), factors, self._theta)
