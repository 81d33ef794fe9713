"""The EM loop, for a batch of runs at once, as pure functions over state that can be saved.

`RunBatch.proposal` names the parameters of the next pass over the data; `advance` takes that pass's sums.
A pass at θ gives ℓ(θ) and the posterior's statistics, hence H = ℓ(θ) − Q(θ), the M-step's θ⁺ and Q(θ⁺).
The iteration is complete, and its bound is checked, when the following pass gives ℓ(θ⁺).
"""

from dataclasses import dataclass

import numpy as np

from emserve.em.parameters import flatten, unflatten
from emserve.em.safeguard import MAX_SLOWNESS, accelerated, steered
from emserve.em.state import (
    BOUND_VIOLATED,
    CONVERGED,
    DEGENERATE,
    EXTRAPOLATED,
    MAX_ITER,
    RUNNING,
    STABILIZED,
    START,
    STEP,
    RunBatch,
    TraceRows,
)
from emserve.numerics.arrays import Array, Statistics, Sums, choose
from emserve.search.family import Family

TOTALS = ("size", "log_jacobian")  # among a pass's sums: of the data alone, and the same for every start
ROUNDING = 1e-9  # the bound holds to within this × (1 + |ℓ| + |H|)
CALM_ITERATIONS = 3  # in a row, which spans a whole cycle of the accelerator
MAX_HALVINGS = 30


@dataclass(frozen=True)
class EMOptions:
    max_iter: int
    tol: float
    accelerate: bool


def advance(family: Family, rules: EMOptions, runs: RunBatch, sums: Sums) -> tuple[RunBatch, TraceRows]:
    """Take the sums of a pass at `runs.proposal`. Every run given must still be going."""
    specs, phase = family.specs, runs.phase
    here = unflatten(specs, runs.proposal)
    statistics = family.finalize_statistics(here, {name: sums[name] for name in sums if name not in TOTALS})
    probing = phase == EXTRAPOLATED

    # An extrapolation may have left the structure, so its M-step starts from θ_t.
    previous = unflatten(specs, choose(probing, runs.theta, runs.proposal)) if probing.any() else here
    maximized = family.m_step(statistics, previous)
    proposal = flatten(specs, maximized)
    log_likelihood = sums["log_likelihood"] + sums["log_jacobian"]
    proposal_terms = np.empty((len(runs), 2))
    proposal_terms[:, 0] = family.expected_log_joint(statistics, maximized) + sums["log_jacobian"]
    proposal_terms[:, 1] = sums["log_likelihood"] - family.expected_log_joint(statistics, here)

    terms = runs.terms
    if family.defers_q:
        terms = np.stack([sums["deferred_q"] + sums["log_jacobian"], terms[:, 1]], axis=1)
    elbo = terms.sum(axis=1)
    # A tenth of the promised slack, so that rounding in a reader's own check cannot tip a row over it.
    slack = 0.1 * ROUNDING * (1 + abs(log_likelihood) + abs(terms[:, 1]))
    bounded = (elbo >= runs.log_likelihood - slack) & (elbo <= log_likelihood + 9 * slack)
    accepted = np.isfinite(log_likelihood) & ((phase == START) | (bounded & ~probing))
    iteration = runs.iteration + (accepted & (phase != START))
    all_accepted = accepted.all()
    taken = slice(None) if all_accepted else accepted
    steps = TraceRows(
        runs.number[taken],
        iteration[taken],
        phase[taken] == STABILIZED,
        terms[taken],
        log_likelihood[taken],
        runs.proposal[taken],
    )

    kept = statistics
    if runs.statistics and not all_accepted:
        kept = {name: choose(accepted, value, runs.statistics[name]) for name, value in statistics.items()}
    moved = runs.changed(
        theta=choose(accepted, runs.proposal, runs.theta),
        statistics=kept,
        initial_log_likelihood=np.where(phase == START, log_likelihood, runs.initial_log_likelihood),
        log_likelihood=np.where(accepted, log_likelihood, runs.log_likelihood),
        elbo=np.where(accepted, elbo, runs.elbo),
        iteration=iteration,
        passes=runs.passes + 1,
        em_update=choose(accepted, proposal, runs.em_update),
        em_update_terms=choose(accepted, proposal_terms, runs.em_update_terms),
        **(_convergence(runs, accepted, log_likelihood, rules.tol * sums["size"]) if rules.tol else {}),
    )

    # By default the next point is the plain M-step from θ_t: also after a probe or a leap that failed.
    upcoming = moved.changed(
        proposal=moved.em_update,
        phase=np.full(len(runs), STEP),
        posterior_theta=moved.theta,
        terms=moved.em_update_terms,
        halvings=np.zeros(len(runs), dtype=int),
    )
    if rules.accelerate:
        upcoming = accelerated(family, runs, upcoming, accepted, proposal, proposal_terms)
        if family.gradient_model:
            upcoming = steered(family, runs, upcoming, accepted, rules.tol * sums["size"])
    stop = np.where(iteration >= rules.max_iter, MAX_ITER, RUNNING)
    if rules.tol > 0:
        # The slower the run, the more cycles can pass before a leap shows what is left.
        stop[upcoming.n_below_tol >= CALM_ITERATIONS + 2 * np.floor(np.log2(upcoming.slowness))] = CONVERGED
    upcoming = upcoming.changed(stop=stop)
    if not all_accepted and (failed := ~accepted & (phase <= STEP)).any():
        upcoming = _after_failure(family, runs, upcoming, failed, statistics)
    return upcoming, steps


def _convergence(runs: RunBatch, accepted: Array, log_likelihood: Array, wanted: Array) -> dict[str, Array]:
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
        "n_below_tol": np.where(accepted, (runs.n_below_tol + 1) * settled, runs.n_below_tol),
    }


def _after_failure(
    family: Family, before: RunBatch, runs: RunBatch, failed: Array, statistics: Statistics
) -> RunBatch:
    """A plain step broke the bound or gave no number: shorten a Newton step, or end the run at θ_t."""
    retry = failed & family.defers_q & (before.phase == STEP) & (before.halvings < MAX_HALVINGS)
    collapsed = ~np.isfinite(statistics["log_likelihood"] + before.terms.sum(axis=1))
    collapsed |= family.degenerate(statistics, unflatten(family.specs, before.proposal))
    return runs.changed(
        stop=np.where(failed & ~retry, np.where(collapsed, DEGENERATE, BOUND_VIOLATED), runs.stop),
        proposal=choose(retry, (before.theta + before.proposal) / 2, runs.proposal),
        halvings=np.where(retry, before.halvings + 1, 0),
    )
