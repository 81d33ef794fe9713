"""The EM loop, for a batch of runs at once, as pure functions over state that can be saved.

`Runs.point` names the parameters of the next pass over the data; `advance` takes that pass's sums.
A pass at θ gives ℓ(θ) and the posterior's statistics, hence H = ℓ(θ) − Q(θ), the M-step's θ⁺ and Q(θ⁺).
The iteration is complete, and its bound is checked, when the following pass gives ℓ(θ⁺).
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace

import numpy as np

from emserve.em import arrays, quasi_newton
from emserve.em.acceleration import extrapolate
from emserve.em.arrays import Array, Statistics, Sums, choose
from emserve.em.family import Family
from emserve.em.slots import flatten, unflatten

# What a run's `point` is.
START, STEP, PROBE, LEAP = range(4)  # θ_0; an M-step; an extrapolation; the M-step from an extrapolation

STOP_REASONS = (None, "converged", "max_iter", "max_seconds", "degenerate", "bound_violated", "pruned")
GOING, CONVERGED, MAX_ITER, MAX_SECONDS, DEGENERATE, BOUND_VIOLATED, PRUNED = range(7)

TOTALS = ("size", "log_jacobian")  # among a pass's sums: of the data alone, and the same for every start
ROUNDING = 1e-9  # the bound holds to within this × (1 + |ℓ| + |H|)
CALM_ITERATIONS = 3  # in a row, which spans a whole cycle of the accelerator
MAX_SLOWNESS = 1e4
MAX_HALVINGS = 30


@dataclass(frozen=True)
class Rules:
    max_iter: int
    tol: float
    accelerate: bool


@dataclass(frozen=True)
class Runs:
    """Every field has a leading axis of runs. Parameters are flat, [S, P]."""

    number: Array
    origin: Array  # θ_0
    current: Array  # θ_t, the last parameters whose bound was checked
    statistics: Statistics  # of the E-step at θ_t
    initial_log_likelihood: Array
    log_likelihood: Array
    elbo: Array
    iteration: Array
    passes: Array
    stop: Array
    point: Array
    phase: Array
    source: Array  # the parameters whose posterior gave `point`
    terms: Array  # [S, 2] Q and H of `point`
    fallback: Array  # the plain M-step from θ_t, for when a leap is refused
    fallback_terms: Array
    halvings: Array
    reach: Array  # the longest leap now allowed
    slowness: Array  # 1 / (1 − λ), as the accelerator has seen it of late
    gain: Array  # of the last iteration if it was plain, else NaN
    remaining: Array  # the estimated gain still to come
    calm: Array
    history: Array  # of the quasi-Newton accelerator, else empty

    def __len__(self) -> int:
        return len(self.number)

    def take(self, runs: Array | list[int]) -> "Runs":
        taken = {name: getattr(self, name)[runs] for name in _ARRAY_FIELDS}
        return Runs(statistics=arrays.take(self.statistics, runs), **taken)

    def stopped(self, reason: int) -> "Runs":
        return replace(self, stop=np.where(self.stop == GOING, reason, self.stop))


_ARRAY_FIELDS = [field.name for field in fields(Runs) if field.name != "statistics"]


@dataclass(frozen=True)
class Steps:
    """The iterations that one pass completed. A run's start appears as iteration 0, with NaN for Q and H."""

    number: Array
    iteration: Array
    accelerated: Array
    terms: Array
    log_likelihood: Array
    parameters: Array


def join(batches: Sequence[Runs]) -> Runs:
    joined = {name: np.concatenate([getattr(runs, name) for runs in batches]) for name in _ARRAY_FIELDS}
    return Runs(statistics=arrays.join([runs.statistics for runs in batches]), **joined)


def begin(points: Array, numbers: Array) -> Runs:
    size = len(points)
    zeros, unknown, no_terms = np.zeros(size, dtype=int), np.full(size, np.nan), np.full((size, 2), np.nan)
    return Runs(
        number=numbers,
        origin=points,
        current=points,
        statistics={},
        initial_log_likelihood=unknown,
        log_likelihood=unknown,
        elbo=unknown,
        iteration=zeros,
        passes=zeros,
        stop=zeros,
        point=points,
        phase=zeros,
        source=points,
        terms=no_terms,
        fallback=points,
        fallback_terms=no_terms,
        halvings=zeros,
        reach=np.full(size, 4.0),
        slowness=np.ones(size),
        gain=unknown,
        remaining=unknown,
        calm=zeros,
        history=np.empty((size, 0)),
    )


def advance(family: Family, rules: Rules, runs: Runs, sums: Sums) -> tuple[Runs, Steps]:
    """Take the sums of a pass at `runs.point`. Every run given must still be going."""
    slots, phase = family.slots, runs.phase
    here = unflatten(slots, runs.point)
    statistics = family.collect(here, {name: sums[name] for name in sums if name not in TOTALS})
    probing = phase == PROBE

    # An extrapolation may have left the structure, so its M-step starts from θ_t.
    previous = unflatten(slots, choose(probing, runs.current, runs.point)) if probing.any() else here
    maximized = family.maximize(statistics, previous)
    proposal = flatten(slots, maximized)
    log_likelihood = sums["log_likelihood"] + sums["log_jacobian"]
    proposal_terms = np.empty((len(runs), 2))
    proposal_terms[:, 0] = family.expected_log_joint(statistics, maximized) + sums["log_jacobian"]
    proposal_terms[:, 1] = sums["log_likelihood"] - family.expected_log_joint(statistics, here)

    terms = runs.terms
    if family.lagged:
        terms = np.stack([sums["lagged_q"] + sums["log_jacobian"], terms[:, 1]], axis=1)
    elbo = terms.sum(axis=1)
    # A tenth of the promised slack, so that rounding in a reader's own check cannot tip a row over it.
    slack = 0.1 * ROUNDING * (1 + abs(log_likelihood) + abs(terms[:, 1]))
    bounded = (elbo >= runs.log_likelihood - slack) & (elbo <= log_likelihood + 9 * slack)
    accepted = np.isfinite(log_likelihood) & ((phase == START) | (bounded & ~probing))
    iteration = runs.iteration + (accepted & (phase != START))
    steps = Steps(
        runs.number[accepted],
        iteration[accepted],
        phase[accepted] == LEAP,
        terms[accepted],
        log_likelihood[accepted],
        runs.point[accepted],
    )

    kept = statistics
    if runs.statistics and not accepted.all():
        kept = {name: choose(accepted, value, runs.statistics[name]) for name, value in statistics.items()}
    moved = replace(
        runs,
        current=choose(accepted, runs.point, runs.current),
        statistics=kept,
        initial_log_likelihood=np.where(phase == START, log_likelihood, runs.initial_log_likelihood),
        log_likelihood=np.where(accepted, log_likelihood, runs.log_likelihood),
        elbo=np.where(accepted, elbo, runs.elbo),
        iteration=iteration,
        passes=runs.passes + 1,
        fallback=choose(accepted, proposal, runs.fallback),
        fallback_terms=choose(accepted, proposal_terms, runs.fallback_terms),
        **_convergence(runs, accepted, log_likelihood, rules.tol * sums["size"]),
    )

    # By default the next point is the plain M-step from θ_t: also after a probe or a leap that failed.
    upcoming = replace(
        moved,
        point=moved.fallback,
        phase=np.full(len(runs), STEP),
        source=moved.current,
        terms=moved.fallback_terms,
        halvings=np.zeros(len(runs), dtype=int),
    )
    if rules.accelerate:
        upcoming = _accelerated(family, runs, upcoming, accepted, proposal, proposal_terms)
        if family.terrain:
            upcoming = _steered(family, runs, upcoming, accepted, rules.tol * sums["size"])
    stop = np.where(iteration >= rules.max_iter, MAX_ITER, GOING)
    if rules.tol > 0:
        stop[upcoming.calm >= CALM_ITERATIONS] = CONVERGED
    upcoming = replace(upcoming, stop=stop)
    failed = ~accepted & (phase <= STEP)
    if failed.any():
        upcoming = _after_failure(family, runs, upcoming, failed, statistics)
    return upcoming, steps


def _convergence(runs: Runs, accepted: Array, log_likelihood: Array, wanted: Array) -> dict[str, Array]:
    """Gains shrink by a steady ratio ρ near an optimum, which leaves gain × ρ / (1 − ρ) to come (Aitken).

    Just after a leap the fast directions hide the slow one, so the accelerator's estimate counts too.
    """
    gain = log_likelihood - runs.log_likelihood
    plain = runs.phase == STEP
    aitken = 1 / np.maximum(1 - gain / runs.gain, 1 / MAX_SLOWNESS)
    remaining = np.where(plain, gain * np.fmax(aitken, runs.slowness), gain)
    settled = (remaining <= wanted) | (gain <= 4e-15 * abs(log_likelihood))
    return {
        "gain": np.where(accepted, np.where(plain, gain, np.nan), runs.gain),
        "remaining": np.where(accepted, remaining, runs.remaining),
        "calm": np.where(accepted, (runs.calm + 1) * settled, runs.calm),
    }


def _accelerated(
    family: Family, before: Runs, runs: Runs, accepted: Array, proposal: Array, proposal_terms: Array
) -> Runs:
    """Leap from the probes that passed the guard, and probe ahead of the runs that just took a plain step."""
    # The guard is on the ELBO that follows, not on ℓ at the probe, which may lie outside the structure.
    probed = before.phase == PROBE
    leaping = probed & (proposal_terms.sum(axis=1) >= runs.log_likelihood)
    point = np.where(leaping[:, None], proposal, runs.point)
    phase = np.where(leaping, LEAP, STEP)
    refused = (probed & ~leaping) | ((before.phase == LEAP) & ~accepted)
    reach = np.where(refused, np.maximum(runs.reach / 8, 2), runs.reach)
    slowness = runs.slowness.copy()

    ready = np.flatnonzero(accepted & (before.phase == STEP))
    if len(ready) and not family.terrain:
        path = (before.current[ready], runs.current[ready], proposal[ready])
        probes, wanted = extrapolate(family.slots, path, reach[ready])
        useful = (wanted > 1.25) & np.isfinite(probes).all(axis=1)
        if foreseen := family.foresee(runs.statistics, unflatten(family.slots, runs.current)):
            ahead = unflatten(family.slots, choose(useful, probes, proposal[ready]))
            probes = flatten(family.slots, ahead | arrays.take(foreseen, ready))
            useful = np.isfinite(probes).all(axis=1)
        point[ready[useful]] = probes[useful]
        phase[ready[useful]] = PROBE
        slowness[ready] = np.fmin(np.fmax(wanted, 0.8 * slowness[ready]), MAX_SLOWNESS)
        # Twice the leap now tried: a success may go further, and a refusal falls to a quarter of it.
        grown = np.where(wanted >= reach[ready], 2 * reach[ready], reach[ready])
        reach[ready] = np.minimum(grown, MAX_SLOWNESS)
    return replace(
        runs,
        point=point,
        phase=phase,
        source=choose(leaping, before.point, runs.source),
        terms=choose(leaping, proposal_terms, runs.terms),
        reach=reach,
        slowness=slowness,
    )


def _steered(family: Family, before: Runs, runs: Runs, accepted: Array, wanted: Array) -> Runs:
    """Probe ahead of every run that has just moved. None has converged while its probe promises a gain."""
    assert family.terrain is not None
    history = runs.history if runs.history.size else quasi_newton.empty_history(family.terrain, runs.point)
    refused = (before.phase >= PROBE) & ~accepted & (runs.phase == STEP)
    reach = np.where(before.phase == START, 0.5, np.where(refused, before.reach / 4, before.reach))
    if not accepted.any():
        return replace(runs, history=history, reach=reach)
    course = quasi_newton.steer(
        family.terrain, family.slots, family.fixed, runs.statistics, runs.current, history, reach,
        leapt=before.phase == LEAP,
    )  # fmt: skip
    probing = accepted & (runs.iteration > 1) & (course.promise > 0) & np.isfinite(course.probes).all(axis=1)
    restless = accepted & (course.promise > np.maximum(wanted, 4e-15 * abs(runs.log_likelihood)))
    return replace(
        runs,
        point=choose(probing, course.probes, runs.point),
        phase=np.where(probing, PROBE, runs.phase),
        history=choose(accepted, course.history, history),
        reach=np.where(accepted, course.reach, reach),
        calm=np.where(restless, 0, runs.calm),
    )


def _after_failure(family: Family, before: Runs, runs: Runs, failed: Array, statistics: Statistics) -> Runs:
    """A plain step broke the bound or gave no number: shorten a Newton step, or end the run at θ_t."""
    retry = failed & family.lagged & (before.phase == STEP) & (before.halvings < MAX_HALVINGS)
    collapsed = ~np.isfinite(statistics["log_likelihood"] + before.terms.sum(axis=1))
    collapsed |= family.degenerate(statistics, unflatten(family.slots, before.point))
    return replace(
        runs,
        stop=np.where(failed & ~retry, np.where(collapsed, DEGENERATE, BOUND_VIOLATED), runs.stop),
        point=choose(retry, (before.current + before.point) / 2, runs.point),
        halvings=np.where(retry, before.halvings + 1, 0),
    )


def soundness(family: Family, runs: Runs) -> Array:
    """[S] whether each run is free of any collapse or breach."""
    broken = (runs.stop == DEGENERATE) | (runs.stop == BOUND_VIOLATED)
    return ~broken & ~family.degenerate(runs.statistics, unflatten(family.slots, runs.current))


def ranking(runs: Runs, sound: Array) -> Array:
    """Indices from the best run to the worst: sound before degenerate, then by likelihood."""
    return np.lexsort((-np.nan_to_num(runs.log_likelihood, nan=-np.inf), ~sound))
