"""The state of a batch of EM runs, which can be saved between any two passes."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from emserve.em.parameters import unflatten
from emserve.numerics import arrays
from emserve.numerics.arrays import Array, Statistics
from emserve.search.family import Family

# What a run's `proposal` is.
START, STEP, EXTRAPOLATED, STABILIZED = range(
    4
)  # θ_0; an M-step; an extrapolation; the M-step from an extrapolation

STOP_REASONS = (None, "converged", "max_iter", "max_seconds", "degenerate", "bound_violated", "pruned")
RUNNING, CONVERGED, MAX_ITER, MAX_SECONDS, DEGENERATE, BOUND_VIOLATED, PRUNED = range(7)


@dataclass(frozen=True)
class RunBatch:
    """Every field has a leading axis of runs. Parameters are flat, [S, P]."""

    number: Array
    theta_0: Array  # θ_0
    theta: Array  # θ_t, the last parameters whose bound was checked
    statistics: Statistics  # of the E-step at θ_t
    initial_log_likelihood: Array
    log_likelihood: Array
    elbo: Array
    iteration: Array
    passes: Array
    stop: Array
    proposal: Array
    phase: Array
    posterior_theta: Array  # the parameters whose posterior gave `proposal`
    terms: Array  # [S, 2] Q and H of `proposal`
    em_update: Array  # the plain M-step from θ_t, for when a leap is refused
    em_update_terms: Array
    halvings: Array
    reach: Array  # the longest leap now allowed
    slowness: Array  # 1 / (1 − λ), as the accelerator has seen it of late
    gain: Array  # of the last iteration if it was plain, else NaN
    remaining: Array  # the estimated gain still to come
    n_below_tol: Array
    history: Array  # of the quasi-Newton accelerator, else empty

    def __len__(self) -> int:
        return len(self.number)

    def take(self, runs: Array | list[int]) -> "RunBatch":
        taken = {name: getattr(self, name)[runs] for name in _ARRAY_FIELDS}
        return RunBatch(statistics=arrays.take(self.statistics, runs), **taken)

    def changed(self, **changes: Any) -> "RunBatch":
        """`dataclasses.replace` at a tenth of its cost, which shows on small data."""
        runs = object.__new__(RunBatch)
        vars(runs).update(vars(self), **changes)
        return runs

    def stopped(self, reason: int) -> "RunBatch":
        return self.changed(stop=np.where(self.stop == RUNNING, reason, self.stop))


_ARRAY_FIELDS = [field.name for field in fields(RunBatch) if field.name != "statistics"]


@dataclass(frozen=True)
class TraceRows:
    """The iterations that one pass completed. A run's start appears as iteration 0, with NaN for Q and H."""

    number: Array
    iteration: Array
    accelerated: Array
    terms: Array
    log_likelihood: Array
    parameters: Array


def join(batches: Sequence[RunBatch]) -> RunBatch:
    joined = {name: np.concatenate([getattr(runs, name) for runs in batches]) for name in _ARRAY_FIELDS}
    return RunBatch(statistics=arrays.join([runs.statistics for runs in batches]), **joined)


def begin(points: Array, numbers: Array) -> RunBatch:
    size = len(points)
    zeros, unknown, no_terms = np.zeros(size, dtype=int), np.full(size, np.nan), np.full((size, 2), np.nan)
    return RunBatch(
        number=numbers,
        theta_0=points,
        theta=points,
        statistics={},
        initial_log_likelihood=unknown,
        log_likelihood=unknown,
        elbo=unknown,
        iteration=zeros,
        passes=zeros,
        stop=zeros,
        proposal=points,
        phase=zeros,
        posterior_theta=points,
        terms=no_terms,
        em_update=points,
        em_update_terms=no_terms,
        halvings=zeros,
        reach=np.full(size, 4.0),
        slowness=np.ones(size),
        gain=unknown,
        remaining=unknown,
        n_below_tol=zeros,
        history=np.empty((size, 0)),
    )


def is_nondegenerate(family: Family, runs: RunBatch) -> Array:
    """[S] whether each run is free of any collapse or breach."""
    broken = (runs.stop == DEGENERATE) | (runs.stop == BOUND_VIOLATED)
    return ~broken & ~family.degenerate(runs.statistics, unflatten(family.specs, runs.theta))


def ranking(runs: RunBatch, sound: Array) -> Array:
    """Indices from the best run to the worst: sound before degenerate, then by likelihood."""
    return np.lexsort((-np.nan_to_num(runs.log_likelihood, nan=-np.inf), ~sound))
