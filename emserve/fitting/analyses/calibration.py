"""`options.calibrate`: the surprises of training rows under refits that never saw them, by cross-validation."""

from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import pairwise
from math import ceil
from typing import Any

import numpy as np

from emserve.em import iteration
from emserve.em.convergence import EMOptions
from emserve.em.data import Unit
from emserve.em.parameters import unflatten
from emserve.em.state import RunBatch, Stop
from emserve.errors import Notice
from emserve.fitting.analyses.base import Analysis
from emserve.fitting.analyses.folds import Folds, fold_passes, shares_one_e_step
from emserve.fitting.analyses.held_out import calibration_of, score_rows, subsample, thinned
from emserve.fitting.context import FitContext, Population
from emserve.fitting.plan import Plan
from emserve.fitting.result import CandidateResult
from emserve.fitting.state import FitState, Piece
from emserve.fitting.updates.calibration import earlier_calibration
from emserve.model.family import Family
from emserve.model.selection import Candidate
from emserve.numerics import arrays, cancellation
from emserve.numerics.arrays import Array, Fields
from emserve.prediction.predictor import Predictor
from emserve.prediction.profile import WINDOWS
from emserve.prediction.simulated_ranks import SimulatedRanks

# Fewer folds serve where each takes an E-step of its own, and for stretches, whose ends are like their neighbours.
N_FOLDS, FEWER_FOLDS = 10, 5
# Up to this size, all the folds advance as one batch. Larger data needs only as many folds as hold this many rows.
MOST_ROWS = 20_000
MOST_THINNED_ROWS = 5_000
ROWS_PER_PARAMETER = 20, 100  # the least and the most that count as ample
MOST_PASSES, TYPICAL_PASSES = 60, 10  # of a refit
# On large data a refit has not far to go, unless whole stretches of it are held out.
LARGE_DATA_PASSES, LARGE_DEPENDENT_DATA_PASSES = 3, 10
GAIN_LEFT = 0.02  # the share of a refit's expected gain, P / 2 (folds − 1), at which it stops
MANY_UNITS = 100  # fewer sequences are not held out whole
MOST_STRETCHES = 100  # of single rows

# What numpy and scipy raise on degenerate numbers. The fit itself is sound, so it ends with a warning.
NUMERICAL_ERRORS = ArithmeticError, ValueError

NOT_CALIBRATED = Notice(
    "not_calibrated",
    "Too few rows could be scored out of sample, so p_value rests on the model alone, and may flag more than its "
    "share. Use more rows, or raise max_seconds.",
)


@dataclass(frozen=True)
class Refits:
    """A piece's value. A run's number is its fold's place in `folds`."""

    folds: Array  # empty where the winner needs no refit
    running: RunBatch | None = None
    finished: RunBatch | None = None


class CrossValidation(Analysis):
    name = "calibration"

    def n_passes(self, plan: Plan, family: Family) -> float:
        if not plan.options.calibrate:
            return 0
        n_rows = plan.profile.n
        if n_rows > _ample_rows(family) and not plan.dependence:
            return min(MOST_ROWS / n_rows, 1)
        return _n_folds(n_rows) * (TYPICAL_PASSES if n_rows <= MOST_ROWS else LARGE_DATA_PASSES)

    def n_pieces(self, context: FitContext, state: FitState) -> int:
        return len(_batches_of_folds(context, state.winner))

    def piece(self, context: FitContext, state: FitState, number: int) -> Piece:
        folds = _batches_of_folds(context, state.winner)[number]
        return replace(super().piece(context, state, number), value=Refits(folds))

    def step(self, context: FitContext, piece: Piece) -> Piece:
        if piece.out_of_time:  # a refit that is cut short is still near the winner, which has seen its fold
            return piece.done(None)
        populations = context.populations(piece.candidate)
        try:
            if not len(piece.value.folds):
                return piece.done([_score_sample(context, piece, each) for each in populations])
            refits = _advance(context, piece)
            if refits.running is not None:
                return piece.going_on(refits)
            return piece.done([_score_folds(context, piece, refits, each) for each in populations])
        except NUMERICAL_ERRORS:
            return piece.done(None)

    def finish(self, context: FitContext, state: FitState, results: list[Any]) -> CandidateResult:
        """A result has each population's rows. A joint fit's calibration holds its groups', by their names."""
        best = state.winner
        plan = context.plan
        found: dict[Any, Any] = {}
        for place, population in enumerate(context.populations(best.candidate)):
            if held_out := [each[place] for each in results if each[place]]:
                winner = _predictor(context, best.candidate, best.theta, population)
                with suppress(*NUMERICAL_ERRORS):
                    found[population.name] = calibration_of(
                        winner,
                        plan.layout,
                        population.profile,
                        arrays.join(held_out),
                        plan.dependence == "order",
                        plan.retained,
                    )
        if not any(found.values()) and plan.retained:
            (population,) = context.populations(best.candidate)
            winner = _predictor(context, best.candidate, best.theta, population)
            found[None] = earlier_calibration(
                plan.retained, SimulatedRanks(winner, plan.layout, plan.profile, None)
            )
        if not any(found.values()):
            return replace(best, notices=[*best.notices, NOT_CALIBRATED])
        return replace(best, document=replace(best.document, calibration=found.get(None, found)))


def _batches_of_folds(context: FitContext, winner: CandidateResult) -> list[Array]:
    if not _may_flatter_its_rows(context, winner):
        return [np.arange(0)]
    if context.n_rows <= MOST_ROWS:
        return [np.arange(_folds(context, winner.candidate).count)]
    # One fold of a few subjects, or of a few stretches of single rows, would say little.
    has_few_units = (
        context.source().n_units < 10 * MANY_UNITS and not _folds(context, winner.candidate).stretch
    )
    return list(np.arange(N_FOLDS if has_few_units else _n_folds(context.n_rows))[:, None])


def _may_flatter_its_rows(context: FitContext, winner: CandidateResult) -> bool:
    if context.plan.dependence:
        return True
    n_rows = winner.n
    family = context.family(winner.candidate)
    if context.n_rows <= MOST_ROWS and (share := winner.figures["smallest_share"]) is not None:
        n_rows *= share * family.n_components  # a small class fits its few rows closely
    return winner.score.degenerate or any(
        n_rows * (each.source.n_rows / context.source().n_rows) < _ample_rows(each.family)
        for each in context.populations(winner.candidate)
    )


def _ample_rows(family: Family) -> float:
    """With so many, the training rows stand in for held-out ones.

    P parameters flatter each of n rows by about P / n nats. That is lost in the noise of a quantile, about 1 / √n, once
    n is P², and is of no account at a hundredth.
    """
    return float(np.clip(family.n_parameters, *ROWS_PER_PARAMETER)) * family.n_parameters


def _n_folds(n_rows: float) -> int:
    return min(ceil(N_FOLDS * MOST_ROWS / n_rows), N_FOLDS)


def _folds(context: FitContext, candidate: Candidate) -> Folds:
    plan, n_rows = context.plan, context.n_rows
    has_fewer = plan.dependence == "order" or not shares_one_e_step(context.family(candidate))
    count = FEWER_FOLDS if has_fewer and n_rows <= MOST_ROWS else N_FOLDS
    stretch = stretch_of(plan.spec.unit, plan.dependence == "order", n_rows, context.source().n_units, count)
    return Folds(count, plan.spec.weight_type == "frequency", stretch, plan.dependence == "copies")


def stretch_of(unit: Unit, are_in_order: bool, n_rows: int, n_units: int, n_folds: int) -> int:
    """How many rows in a row go to one fold. 0 where whole units are dealt at random."""
    if are_in_order:
        return max(ceil(min(n_rows, MOST_ROWS) / n_folds), n_rows // MOST_STRETCHES)
    if unit.is_ordered and n_units < MANY_UNITS:
        return min(max(n_rows // n_units // (5 * N_FOLDS), 1), 100)
    return 0


def _advance(context: FitContext, piece: Piece) -> Refits:
    """One pass of the refits that are still running."""
    refits: Refits = piece.value
    family = context.family(piece.candidate)
    count = len(refits.folds)
    folds = _folds(context, piece.candidate)
    if context.kept_for_piece[0] != (key := (piece.analysis, piece.number)):
        context.kept_for_piece = key, fold_passes(context, piece.candidate, folds, refits.folds)
    runs = refits.running or RunBatch.starting_at(piece.theta.repeat(count, axis=0), np.arange(count))

    asked = context.options.em
    most_passes = MOST_PASSES
    if context.n_rows > MOST_ROWS:
        most_passes = LARGE_DEPENDENT_DATA_PASSES if context.plan.dependence else LARGE_DATA_PASSES
    tol = GAIN_LEFT * family.n_parameters / (2 * (folds.count - 1)) / context.plan.profile.n
    options = EMOptions(asked.max_iter, max(asked.tol, tol), accelerate=True)
    runs, _ = iteration.advance(family, options, runs, context.kept_for_piece[1](runs))
    runs = runs.stopped(Stop.MAX_ITER, runs.passes >= most_passes)

    is_running = runs.stop == Stop.RUNNING
    if is_running.all():
        return replace(refits, running=runs)
    running = runs.take(is_running) if is_running.any() else None
    return Refits(refits.folds, running, runs.take(~is_running).join(refits.finished))


def _predictor(context: FitContext, candidate: Candidate, theta: Array, population: Population) -> Predictor:
    parameters = population.own(unflatten(context.family(candidate).specs, theta))
    return Predictor(population.family, parameters, population.source.table.n_rows)


def _score_sample(context: FitContext, piece: Piece, population: Population) -> Fields:
    rows = population.source.sample(MOST_ROWS, WINDOWS)
    if rows.lengths is None:
        rows = rows.select(slice(MOST_ROWS))  # examples of rare rows follow the uniform sample
    winner = _predictor(context, piece.candidate, piece.theta, population)
    rng = np.random.default_rng(0)
    size = len(rows) if rows.lengths is not None else winner.family.block_rows
    blocks = [rows.select(slice(first, first + size), rows.lengths) for first in range(0, len(rows), size)]
    return arrays.join([score_rows(context.plan.layout, winner, winner, [block], rng) for block in blocks])


def _score_folds(context: FitContext, piece: Piece, refits: Refits, population: Population) -> Fields | None:
    source = population.source
    layout = context.plan.layout
    seed = context.options.seed
    runs = refits.finished
    folds = _folds(context, piece.candidate)
    assert runs is not None
    runs = runs.take(np.isfinite(runs.current.objective))
    numbers = refits.folds[runs.number]
    winner = _predictor(context, piece.candidate, piece.theta, population)
    predictors = [
        _predictor(context, piece.candidate, theta[None], population) for theta in runs.current.theta
    ]
    n_held_out = source.table.n_rows * _n_folds(context.n_rows) / N_FOLDS
    found = []
    for start, stop in pairwise(source.edges(winner.family.block_rows).tolist()):
        block = source.rows(start, stop)
        held_out = folds.held_out(numbers, block, population.first_row + start, seed)
        for number, refit, weights in zip(numbers.tolist(), predictors, held_out, strict=True):
            cancellation.check()
            rng = np.random.default_rng([seed, start, number])
            rows = subsample(replace(block, weights=weights), MOST_ROWS / n_held_out, rng)
            if len(rows):
                fewer = subsample(rows, MOST_THINNED_ROWS / min(n_held_out, MOST_ROWS), rng)
                found.append(score_rows(layout, refit, winner, [rows, *thinned(layout, fewer, number)], rng))
    return arrays.join(found) if found else None
