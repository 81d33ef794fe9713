"""When an accelerated run probes ahead, and the guard that decides whether it leaps there."""

import numpy as np

from emserve.em import arrays, quasi_newton
from emserve.em.acceleration import extrapolate
from emserve.em.arrays import Array, choose
from emserve.em.family import Family
from emserve.em.runs import LEAP, PROBE, START, STEP, Runs
from emserve.em.slots import flatten, unflatten

MAX_SLOWNESS = 1e4


def accelerated(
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
            useful = np.asarray(np.isfinite(probes).all(axis=1))
        point[ready[useful]] = probes[useful]
        phase[ready[useful]] = PROBE
        slowness[ready] = np.fmin(np.fmax(wanted, 0.95 * slowness[ready]), MAX_SLOWNESS)
        # Twice the leap now tried: a success may go further, and a refusal falls to a quarter of it.
        grown = np.where(wanted >= reach[ready], 2 * reach[ready], reach[ready])
        reach[ready] = np.minimum(grown, MAX_SLOWNESS)
    return runs.changed(
        point=point,
        phase=phase,
        source=choose(leaping, before.point, runs.source),
        terms=choose(leaping, proposal_terms, runs.terms),
        reach=reach,
        slowness=slowness,
    )


def steered(family: Family, before: Runs, runs: Runs, accepted: Array, wanted: Array) -> Runs:
    """Probe ahead of every run that has just moved. None has converged while its probe promises a gain."""
    assert family.terrain is not None
    history = runs.history if runs.history.size else quasi_newton.empty_history(family.terrain, runs.point)
    refused = (before.phase >= PROBE) & ~accepted & (runs.phase == STEP)
    reach = np.where(before.phase == START, 0.5, np.where(refused, before.reach / 4, before.reach))
    if not accepted.any():
        return runs.changed(history=history, reach=reach)
    course = quasi_newton.steer(
        family.terrain, family.slots, family.fixed, runs.statistics, runs.current, history, reach,
        leapt=before.phase == LEAP,
    )  # fmt: skip
    probing = accepted & (runs.iteration > 1) & (course.promise > 0) & np.isfinite(course.probes).all(axis=1)
    restless = accepted & (course.promise > np.maximum(wanted, 4e-15 * abs(runs.log_likelihood)))
    return runs.changed(
        point=choose(probing, course.probes, runs.point),
        phase=np.where(probing, PROBE, runs.phase),
        history=choose(accepted, course.history, history),
        reach=np.where(accepted, course.reach, reach),
        calm=np.where(restless, 0, runs.calm),
    )
