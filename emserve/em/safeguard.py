"""When an accelerated run probes ahead, and the guard that decides whether it leaps there."""

import numpy as np

from emserve.em import lbfgs
from emserve.em.parameters import flatten, unflatten
from emserve.em.squarem import extrapolate
from emserve.em.state import EXTRAPOLATED, STABILIZED, START, STEP, RunBatch
from emserve.numerics import arrays
from emserve.numerics.arrays import Array, choose
from emserve.search.family import Family

MAX_SLOWNESS = 1e4


def accelerated(
    family: Family, before: RunBatch, runs: RunBatch, accepted: Array, update: Array, update_terms: Array
) -> RunBatch:
    """Leap from the probes that passed the guard, and probe ahead of the runs that just took a plain step."""
    # The guard is on the ELBO that follows, not on ℓ at the probe, which may lie outside the structure.
    probed = before.phase == EXTRAPOLATED
    leaping = probed & (update_terms.sum(axis=1) >= runs.log_likelihood)
    point = np.where(leaping[:, None], update, runs.proposal)
    phase = np.where(leaping, STABILIZED, STEP)
    refused = (probed & ~leaping) | ((before.phase == STABILIZED) & ~accepted)
    reach = np.where(refused, np.maximum(runs.reach / 8, 2), runs.reach)
    slowness = runs.slowness.copy()

    ready = np.flatnonzero(accepted & (before.phase == STEP))
    if len(ready) and not family.gradient_model:
        path = (before.theta[ready], runs.theta[ready], update[ready])
        probes, wanted = extrapolate(family.specs, path, reach[ready])
        useful = (wanted > 1.25) & np.isfinite(probes).all(axis=1)
        if foreseen := family.newton_proposal(runs.statistics, unflatten(family.specs, runs.theta)):
            ahead = unflatten(family.specs, choose(useful, probes, update[ready]))
            probes = flatten(family.specs, ahead | arrays.take(foreseen, ready))
            useful = np.asarray(np.isfinite(probes).all(axis=1))
        point[ready[useful]] = probes[useful]
        phase[ready[useful]] = EXTRAPOLATED
        slowness[ready] = np.fmin(np.fmax(wanted, 0.95 * slowness[ready]), MAX_SLOWNESS)
        # Twice the leap now tried: a success may go further, and a refusal falls to a quarter of it.
        grown = np.where(wanted >= reach[ready], 2 * reach[ready], reach[ready])
        reach[ready] = np.minimum(grown, MAX_SLOWNESS)
    return runs.changed(
        proposal=point,
        phase=phase,
        posterior_theta=choose(leaping, before.proposal, runs.posterior_theta),
        terms=choose(leaping, update_terms, runs.terms),
        reach=reach,
        slowness=slowness,
    )


def steered(family: Family, before: RunBatch, runs: RunBatch, accepted: Array, wanted: Array) -> RunBatch:
    """Probe ahead of every run that has just moved. None has converged while its probe promises a gain."""
    assert family.gradient_model is not None
    history = runs.history if runs.history.size else lbfgs.empty_history(family.gradient_model, runs.proposal)
    refused = (before.phase >= EXTRAPOLATED) & ~accepted & (runs.phase == STEP)
    reach = np.where(before.phase == START, 0.5, np.where(refused, before.reach / 4, before.reach))
    if not accepted.any():
        return runs.changed(history=history, reach=reach)
    course = lbfgs.steer(
        family.gradient_model, family.specs, family.fixed, runs.statistics, runs.theta, history, reach,
        leapt=before.phase == STABILIZED,
    )  # fmt: skip
    probing = accepted & (runs.iteration > 1) & (course.promise > 0) & np.isfinite(course.probes).all(axis=1)
    restless = accepted & (course.promise > np.maximum(wanted, 4e-15 * abs(runs.log_likelihood)))
    return runs.changed(
        proposal=choose(probing, course.probes, runs.proposal),
        phase=np.where(probing, EXTRAPOLATED, runs.phase),
        history=choose(accepted, course.history, history),
        reach=np.where(accepted, course.reach, reach),
        n_below_tol=np.where(restless, 0, runs.n_below_tol),
    )
