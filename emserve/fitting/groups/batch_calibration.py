"""Cross-validation of a batch of groups: all their folds' refits are runs of one batch."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from emserve.documents.profile import Profile
from emserve.em.convergence import EMOptions
from emserve.em.data import Variable
from emserve.em.parameters import flatten, unflatten
from emserve.fitting.analyses.calibration import FEWER_FOLDS, GAIN_LEFT, NUMERICAL_ERRORS, stretch_of
from emserve.fitting.analyses.folds import Folds
from emserve.fitting.analyses.held_out import (
    calibration_of,
    run_length,
    score_rows,
    subsample,
    thinned,
    with_one_more_excursion,
)
from emserve.fitting.groups.members import Member
from emserve.fitting.groups.passes import GroupPasses
from emserve.fitting.groups.planning import FEWEST_ROWS
from emserve.fitting.updates.calibration import earlier_calibration
from emserve.model.results import RowResults
from emserve.numerics import arrays
from emserve.numerics.arrays import Array, Parameters
from emserve.prediction.calibration import SURPRISE_LOG_SHARES, surprises_of
from emserve.prediction.predictor import Predictor, modelled
from emserve.prediction.simulated_ranks import SimulatedRanks
from emserve.prediction.survival import Survival

MOST_ITERATIONS = 6  # of a refit
MOSTLY_COMPLETE = 0.6  # with this share of complete rows, they alone calibrate a group


def calibrations(
    passes: GroupPasses, parameters: Parameters, profiles: Sequence[Profile], are_in_order: bool
) -> list[Any]:
    """For each group at its estimate: what prediction/calibration.py reads, or None."""
    members = passes.members
    plan = members[0].plan
    numbers = np.arange(FEWER_FOLDS)
    folds = [_folds(each, are_in_order) for each in members]
    held_out = [
        own.held_out(numbers, each.rows, 0, plan.options.seed)
        for own, each in zip(folds, members, strict=True)
    ]
    refits = _refitted(passes, parameters, folds, held_out)
    log_densities = []
    is_plain = members[0].earlier is None and members[0].rows.labels is None
    if is_plain and any(map(_is_continuous, modelled(plan.layout))):
        log_densities = [
            each.log_density
            for each in passes.many.infer(refits, np.arange(len(members)).repeat(FEWER_FOLDS))
        ]
    found = []
    for group, member in enumerate(members):
        own = None
        runs = slice(group * FEWER_FOLDS, (group + 1) * FEWER_FOLDS)
        with suppress(*NUMERICAL_ERRORS):
            if log_densities:
                own = _of_complete_rows(member, np.stack(log_densities[runs]), held_out[group], are_in_order)
            if own is None:
                fits = [
                    arrays.take(parameters, [group]),
                    *(arrays.take(refits, [run]) for run in range(runs.start, runs.stop)),
                ]
                winner, *others = (
                    Predictor(passes.many.families[group], each, profiles[group].n) for each in fits
                )
                own = _of_any_rows(member, profiles[group], winner, others, held_out[group], are_in_order)
        found.append(own)
    return found


def _folds(member: Member, are_in_order: bool) -> Folds:
    plan = member.plan
    rows = member.rows
    stretch = stretch_of(plan.spec.unit, are_in_order, len(rows), len(rows.first_rows), FEWER_FOLDS)
    return Folds(FEWER_FOLDS, plan.spec.weight_type == "frequency", stretch, plan.dependence == "copies")


def _refitted(
    passes: GroupPasses, parameters: Parameters, folds: list[Folds], held_out: list[Array]
) -> Parameters:
    """For each group in turn, one run without each fold."""
    members = passes.members
    rows = [
        own.left(member.rows, weights)
        for own, member, of_folds in zip(folds, members, held_out, strict=True)
        for weights in of_folds
    ]
    size = float(np.mean([each.totals["size"] for each in members]))
    tol = GAIN_LEFT * passes.many.family.n_parameters / (2 * (FEWER_FOLDS - 1)) / size
    theta = flatten(passes.specs, parameters).repeat(FEWER_FOLDS, axis=0)
    options = EMOptions(MOST_ITERATIONS, tol, accelerate=True)
    runs, _ = passes.of_folds(rows).run_to_end(options, theta, np.arange(len(rows)))
    return unflatten(passes.specs, runs.current.theta)


def _is_continuous(variable: Variable) -> bool:
    """One such column is enough to keep the surprises of rows from tying."""
    is_exact = not (variable.point_masses or variable.interval)
    return variable.levels is None and variable.domain in ("real", "positive") and is_exact


def _of_complete_rows(
    member: Member, log_densities: Array, held_out: Array, are_in_order: bool
) -> dict[str, Any] | None:
    """Complete rows can be ranked by their surprises, with no simulation. Both arrays are [folds, n]."""
    layout = member.plan.layout
    rows = member.rows
    if rows.log_jacobian is not None:
        log_densities = log_densities + rows.log_jacobian
    surprises = surprises_of(layout, rows, RowResults(log_density=log_densities))
    is_missing = np.isnan(rows.values)
    held_out = held_out * (np.isfinite(surprises) & ~is_missing.all(axis=0))
    used = (held_out > 0) & ~is_missing.any(axis=0)
    counts = held_out[used]
    if counts.sum() < max(MOSTLY_COMPLETE * held_out.sum(), FEWEST_ROWS):
        return None
    length = 1.0
    if are_in_order:
        counts = with_one_more_excursion(surprises[used], counts)
        length = run_length(surprises[used])
    curve = Survival.fit(surprises[used], len(modelled(layout)) / 2, counts, length)
    knots = np.interp(-SURPRISE_LOG_SHARES, -curve.log_shares, curve.values)
    return {"held_out_surprises": knots.round(4).tolist()} if np.isfinite(knots).all() else None


def _of_any_rows(
    member: Member,
    profile: Profile,
    winner: Predictor,
    refits: list[Predictor],
    held_out: Array,
    are_in_order: bool,
) -> dict[str, Any] | None:
    layout = member.plan.layout
    retained = member.earlier.retained if member.earlier else None
    rng = np.random.default_rng(member.plan.options.seed)
    scored = []
    for fold, (refit, weights) in enumerate(zip(refits, held_out, strict=True)):
        if len(own := subsample(replace(member.rows, weights=weights), 1.0, rng)):
            scored.append(score_rows(layout, refit, winner, [own, *thinned(layout, own, fold)], rng))
    found = (
        calibration_of(winner, layout, profile, arrays.join(scored), are_in_order, retained)
        if scored
        else None
    )
    if found is None and retained:
        return earlier_calibration(retained, SimulatedRanks(winner, layout, profile, None))
    return found
