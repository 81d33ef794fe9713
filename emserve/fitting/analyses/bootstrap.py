"""Standard errors and percentile intervals, from refits of the winner on resampled units.

Its pieces are, in order: the search for parameters on a boundary, the probes for what is not identified, the
replicates, and the profiles of the parameters on a boundary. Each result begins with the name of its task.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from emserve.em.data import Rows
from emserve.errors import Notice
from emserve.fitting.analyses.base import Analysis, refit_step, refitted
from emserve.fitting.analyses.standard_errors import axes_at_once
from emserve.fitting.analyses.uncertainty import with_uncertainty
from emserve.fitting.context import FitContext
from emserve.fitting.plan import Plan
from emserve.fitting.result import CandidateResult
from emserve.fitting.state import FitState, Piece
from emserve.inference import boundary, replicates
from emserve.inference.coordinates import find_axes
from emserve.inference.design import Design
from emserve.inference.information import NO_LOSS, Objective
from emserve.model.family import Family
from emserve.model.passes import Pass
from emserve.numerics.arrays import Array

PASSES_PER_REPLICATE = 20
N_PROBES = len(replicates.DISPLACEMENTS)
FIRST_REPLICATE = 1 + N_PROBES
PROFILES_AT_ONCE = 16
MOST_PROFILES = 1024


@dataclass(frozen=True)
class Resampling:
    design: Design
    replicate: int

    def __call__(self, rows: Rows, start: int, seed: int) -> Rows:
        return self.design.resampled(rows, start, seed, self.replicate)


class Bootstrap(Analysis):
    name = "bootstrap"

    def n_passes(self, plan: Plan, family: Family) -> float:
        options = plan.options
        if not options.bootstrap:
            return 0
        passes = min(options.max_iter, PASSES_PER_REPLICATE) if options.tol else options.max_iter
        return (options.bootstrap + N_PROBES) * passes + family.n_parameters

    def n_pieces(self, context: FitContext, state: FitState) -> int:
        return _first_profile(context) + len(_profile_batches(state))

    def piece(self, context: FitContext, state: FitState, number: int) -> Piece:
        piece = super().piece(context, state, number)
        if number < _first_profile(context):
            return piece
        ends = _profile_batches(state)[number - _first_profile(context)]
        return replace(piece, value={"ends": ends, "n": state.winner.n})

    def step(self, context: FitContext, piece: Piece) -> Piece:
        if piece.number == 0:
            return _find_boundaries(context, piece)
        if piece.number < FIRST_REPLICATE:
            return _probe(context, piece)
        if piece.number >= _first_profile(context):
            return _profile(context, piece)
        refit = refit_step(context, piece, Resampling(context.design, piece.number - FIRST_REPLICATE))
        if refit.stage != "done":
            return piece.going_on(refit)
        found = refitted(context, piece, refit)
        return piece.done(found and ("replicate", *found))

    def finish(self, context: FitContext, state: FitState, results: list[Any]) -> CandidateResult:
        """A replicate counts if it converged, and is no more degenerate than the winner."""
        best = state.winner
        n_asked = context.plan.options.bootstrap or 0
        notices = context.design.notices()
        points = [
            theta
            for theta, degenerate in _of("replicate", results)
            if best.score.degenerate or not degenerate
        ]
        if n_failed := n_asked - len(points):
            advice = (
                f"A resample of so few {context.design.noun}s often holds too little to fit."
                if notices
                else "Use fewer components, or raise max_iter or max_seconds."
            )
            detail = (
                f"{n_failed} of {n_asked} bootstrap replicates collapsed or did not converge in time, and are "
                f"left out, so the intervals may be too narrow. {advice}"
            )
            notices.append(Notice("replicates_failed", detail))
        figures = best.figures | {"replicates": {"succeeded": len(points), "failed": n_failed}}
        best = replace(best, figures=figures, notices=best.notices + notices)
        if len(points) < 2:
            return best
        family = context.family(best.candidate)
        axes = find_axes(family, best.theta)
        probes = [replicates.Probe(*found) for found in _of("probe", results)]
        boundaries = _boundaries(len(axes), results)
        return with_uncertainty(
            family, best, replicates.from_replicates(family, best.theta, axes, points, probes, boundaries)
        )


def _of(task: str, results: list[Any]) -> list[Any]:
    return [found for name, *found in results if name == task]


def _first_profile(context: FitContext) -> int:
    return FIRST_REPLICATE + (context.plan.options.bootstrap or 0)


def _profile_batches(state: FitState) -> list[Array]:
    """The ends to be profiled, once they are known."""
    return [
        ends[first : first + PROFILES_AT_ONCE]
        for ends, _ in _of("boundaries", [result for number, result in state.results if number == 0])
        for first in range(0, min(len(ends), MOST_PROFILES), PROFILES_AT_ONCE)
    ]


def _boundaries(n_axes: int, results: list[Any]) -> replicates.Boundaries:
    single, joint, profiled = np.zeros((3, n_axes), bool)
    for ends, singular in _of("boundaries", results):
        single[ends[:, 0]] = True
        joint |= singular
    profiles = _of("profile", results)
    for ends, _ in profiles:
        profiled[ends[:, 0]] = True
    return replicates.Boundaries(single, joint, profiled, [extremes for _, extremes in profiles])


def _objective(context: FitContext, piece: Piece) -> Objective:
    passes = context.passes(piece.candidate, None)
    return Objective(context.family(piece.candidate), lambda theta: passes.total(Pass(theta)))


def _find_boundaries(context: FitContext, piece: Piece) -> Piece:
    """Gives the ends that single numbers are at, and [m] the axes of singular matrices."""
    family = context.family(piece.candidate)
    objective = _objective(context, piece)
    axes = find_axes(family, piece.theta)
    first, ends = piece.value or (0, np.empty((0, 2), int))
    stop = first + axes_at_once(family, context.n_rows)
    found = boundary.reachable_ends(objective, piece.theta, axes, np.arange(len(axes))[first:stop])
    ends = np.concatenate([ends, found])
    if stop < len(axes):
        return piece.going_on((stop, ends))
    return piece.done(("boundaries", *boundary.split_ends(family, piece.theta, axes, ends)))


def _probe(context: FitContext, piece: Piece) -> Piece:
    """Gives the fields of a `Probe`, unless the run ended at another optimum."""
    family = context.family(piece.candidate)

    def start() -> Array:
        axes = find_axes(family, piece.theta)
        return replicates.displaced(family, piece.theta, axes, piece.number - 1, context.options.seed)

    refit = refit_step(context, piece if piece.value else replace(piece, theta=start()), None)
    if refit.stage != "done":
        return piece.going_on(refit)
    if (found := refitted(context, piece, refit)) is None:
        return piece.done(None)
    at_estimate, at_end = _objective(context, piece)(np.concatenate([piece.theta, found[0]]))
    tolerated = max(context.options.em.tol * max(context.design.total_weight, context.n_rows), NO_LOSS)
    gap = float(abs(at_estimate - at_end))
    return piece.done(("probe", start(), found[0], gap + tolerated) if gap <= 10 * tolerated else None)


def _profile(context: FitContext, piece: Piece) -> Piece:
    """Gives the ends whose profiles were followed far enough, and [2, N] the shown numbers' extremes along them."""
    family = context.family(piece.candidate)
    design = context.design
    ends = piece.value["ends"]
    # Rows of one cluster, or a sampling weight, count in ℓ as more evidence than they may be.
    fall = boundary.FALL * design.total_weight / design.n_units
    axes = find_axes(family, piece.theta)
    profiles = boundary.Profiles(_objective(context, piece), piece.theta, axes, ends, fall)
    saved = piece.value.get("state")
    state = profiles.step(boundary.ProfileState(**saved) if saved else profiles.start(piece.value["n"]))
    if not state.is_done:
        return piece.going_on(piece.value | {"state": vars(state)})
    points = np.concatenate([piece.theta, state.farthest[state.bounded], profiles.at_the_ends()])
    values = replicates.shown_at(family, points)
    return piece.done(
        ("profile", ends[state.bounded], np.stack([np.fmin.reduce(values), np.fmax.reduce(values)]))
    )
