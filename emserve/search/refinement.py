"""One candidate on the whole data: its runs to convergence, and then a last pass that describes the best.

`next_pass` names a pass over the data, and `advance` takes its sums, which several workers may have added up.
"""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from scipy.optimize import linear_sum_assignment

from emserve.em import iteration
from emserve.em.convergence import MIN_BELOW_TOL
from emserve.em.model import LatentModel
from emserve.em.parameters import flatten, permute, unflatten
from emserve.em.state import RunBatch, Stop, TraceRows
from emserve.errors import InvalidRequest
from emserve.model.description.last_pass import find_cutoffs
from emserve.model.passes import Pass
from emserve.model.selection import Candidate
from emserve.numerics.arrays import Array, Sums, choose
from emserve.search import warm_up
from emserve.search.context import SearchContext
from emserve.search.recipes import fresh_theta
from emserve.search.standing import SAME_OPTIMUM, Optima, Standing, ranking
from emserve.search.warm_up import WarmUp

PRUNE_INTERVAL = 9  # passes
PRUNE_PATIENCE = 10  # a run is stopped if so many more intervals, each as good as its last, would not win
RESTART_GAIN = 100  # per row: a first step that gains more began from a sample unlike the data


@dataclass(frozen=True)
class Refinement:
    candidate: Candidate
    # A "screened" candidate gets one EM step at most, and a bootstrap "replicate" no description.
    purpose: Literal["traced", "screened", "replicate"]
    number: int  # of the candidate, or of the replicate
    optima: Optima | None = None  # from screening
    n_starts: int = 0  # that were screened
    n_reaching: tuple[int, ...] = ()  # how many of them reached each optimum
    theta_0: Array | None = None  # where the run begins; with neither this nor optima, the starts are fresh
    first_run: int = 0
    needed: float = -np.inf  # the log-likelihood below which this candidate cannot win
    has_sound_rival: bool = False  # so it cannot win if it is degenerate
    stage: Literal["new", "warm up", "run", "describe", "done"] = "new"
    out_of_time: bool = False  # end as soon as there is something to show
    warming: WarmUp | None = None
    is_warm: bool = False  # the warm-up has converged
    running: RunBatch | None = None
    finished: RunBatch | None = None  # once all are, in order from the best
    earlier_objective: float = np.nan  # one pruning interval ago
    order: Array | None = None  # of the best run's components, as users will see them
    described: Pass | None = None  # with the parameters in that order
    description: Sums | None = None


def begin(context: SearchContext, work: Refinement) -> Refinement:
    optima = work.optima
    if work.theta_0 is not None:
        return run_from(work, work.theta_0)
    if optima is None:
        budget = context.budget(work.candidate)
        count = 1 if work.out_of_time or budget.screenings else budget.n_starts
        return run_from(work, fresh_theta(context, Standing(work.candidate), count))
    if work.purpose == "screened" and (context.sample_is_whole or context.family(work.candidate).defers_q):
        return _describe(context, work, optima.theta, optima.order_key)
    if work.purpose == "screened" or context.sample_is_whole or work.out_of_time:
        return run_from(work, optima.theta[:1])
    return replace(
        work, stage="warm up", warming=warm_up.begin(context, optima.theta, np.array(work.n_reaching))
    )


def run_from(work: Refinement, theta: Array) -> Refinement:
    numbers = work.first_run + len(work.finished or ()) + np.arange(len(theta))
    return replace(work, stage="run", running=RunBatch.starting_at(theta, numbers), earlier_objective=np.nan)


def next_pass(work: Refinement) -> Pass:
    if work.warming:
        return Pass(work.warming.runs.proposal)
    if work.described:
        return work.described
    assert work.running is not None
    return Pass(work.running.proposal.theta, work.running.proposal.posterior_theta)


def advance(context: SearchContext, work: Refinement, sums: Sums) -> tuple[Refinement, TraceRows | None]:
    family = context.family(work.candidate)
    if work.warming:
        warming = warm_up.advance(context, family, work.warming, sums, work.needed)
        if not (warming.is_done or work.out_of_time):
            return replace(work, warming=warming), None
        work = replace(
            work, warming=None, is_warm=warming.has_converged, n_reaching=tuple(warming.n_reaching.tolist())
        )
        return run_from(work, warming.runs.proposal[:1] if warming.is_done else warming.runs.theta[:1]), None
    if work.running is None:
        return replace(work, stage="done", description=sums), None
    options = context.options.em
    if work.is_warm and work.running.passes[0] <= MIN_BELOW_TOL:
        # Plain steps are the quickest way to confirm that the warm-up has converged.
        options = replace(options, accelerate=False)
    runs, rows = iteration.advance(family, options, work.running, sums)
    if work.purpose == "screened":
        key = family.component_order_key(
            runs.current.statistics, unflatten(family.specs, runs.em_update.theta)
        )
        return _describe(context, work, runs.em_update.theta, key), None
    if runs.passes[0] == 1 and not (
        context.sample_is_whole or context.given(work.candidate) or family.defers_q
    ):
        # From a very poor start, H = ℓ − Q is lost in rounding, which would break the bound. Begin from its M-step.
        poor = runs.em_update.lower_bound - runs.current.objective > RESTART_GAIN * sums["size"]
        if poor.any():
            return run_from(work, choose(poor, runs.em_update.theta, runs.current.theta)), None
    if work.out_of_time:
        runs = runs.stopped(Stop.MAX_SECONDS)
    elif runs.passes[0] % PRUNE_INTERVAL == 0 and options.tol > 0:
        runs = runs.stopped(Stop.PRUNED, cannot_win(family, work, runs))
        if context.options.slow_tol:
            # Near a saddle the gains do not shrink, so Aitken's estimate would never meet even this tolerance.
            to_come = PRUNE_PATIENCE * (runs.current.objective - work.earlier_objective)
            runs = runs.stopped(Stop.CONVERGED, to_come <= context.options.slow_tol * sums["size"])
        work = replace(work, earlier_objective=float(runs.current.objective[0]))
    return _collect_finished(context, work, runs), rows if work.purpose == "traced" else None


def is_degenerate(model: LatentModel, runs: RunBatch) -> Array:
    return runs.failed | model.degenerate(runs.current.statistics, unflatten(model.specs, runs.current.theta))


def cannot_win(model: LatentModel, work: Refinement, run: RunBatch) -> Array:
    gain = run.current.objective - work.earlier_objective
    is_hopeless = run.current.log_likelihood + PRUNE_PATIENCE * gain < work.needed
    if work.has_sound_rival:  # a collapsed run can creep along the floor until `max_iter`
        is_hopeless |= (gain < SAME_OPTIMUM) & is_degenerate(model, run)
    return is_hopeless


def _collect_finished(context: SearchContext, work: Refinement, runs: RunBatch) -> Refinement:
    if (running := runs.stop == Stop.RUNNING).all():
        return replace(work, running=runs)
    finished = runs.take(~running).join(work.finished)
    if running.any():
        return replace(work, running=runs.take(running), finished=finished)
    family = context.family(work.candidate)
    degenerate = is_degenerate(family, finished)
    order = ranking(finished.current.objective, degenerate, finished.number)
    work = replace(work, running=None, finished=finished.take(order))
    best = finished.take(order[:1])
    if (
        (optima := work.optima)
        and work.theta_0 is not None
        and len(finished) == 1
        and not optima.degenerate[0]
    ):
        # The trace began at the start, and acceleration can take another path from there than the screening did.
        fell_short = degenerate[0] or best.current.objective[0] < optima.objective[0] - SAME_OPTIMUM
        if fell_short and best.stop[0] not in (Stop.MAX_ITER, Stop.MAX_SECONDS):
            return run_from(work, optima.theta[:1])
    if work.purpose == "replicate" or not np.isfinite(best.current.objective[0]):
        return replace(work, stage="done")
    key = family.component_order_key(best.current.statistics, unflatten(family.specs, best.current.theta))
    return _describe(context, work, best.current.theta, key)


def _describe(context: SearchContext, work: Refinement, theta: Array, order_key: Array | None) -> Refinement:
    family = context.family(work.candidate)
    given = context.given(work.candidate)
    order = np.arange(family.n_components)
    if order_key is not None and order_key.size and family.classes is None and not given:
        order = np.argsort(-order_key[0], kind="stable")
        if context.options.reference:
            with suppress(InvalidRequest):  # it has another number of components
                reference = family.parse(context.options.reference)
                order = linear_sum_assignment(family.distances(unflatten(family.specs, theta), reference))[1]
    parameters = family.canonical_rotation(
        permute(family.specs, unflatten(family.specs, theta), order), given
    )
    # Rare groups are looked for only where the sample may have missed them.
    cutoffs = find_cutoffs(
        family, parameters, context.sample, None if context.sample_is_whole else context.n_rows
    )
    described = Pass(flatten(family.specs, parameters), cutoffs=cutoffs)
    return replace(work, stage="describe", running=None, order=order, described=described)
