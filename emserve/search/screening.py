"""Many starts on the sample, by successive halving, for candidates or data sets that can share a batch.

Runs begin as short runs of plain EM. At cuts that lie ever twice as far apart, the worse half of each candidate's
runs are dropped. Those left after the second cut go on with acceleration. No trace is stored.
"""

from dataclasses import dataclass, replace
from functools import reduce
from typing import Literal, NamedTuple

import numpy as np

from emserve.em import iteration
from emserve.em.convergence import EMOptions
from emserve.em.model import LatentModel
from emserve.em.parameters import unflatten
from emserve.em.short_runs import ShortRuns, advance_short
from emserve.em.state import RunBatch, Stop
from emserve.model.family import Family
from emserve.model.passes import Pass
from emserve.numerics.arrays import Array, Statistics, Sums, take
from emserve.search.budget import EARLY_CUT
from emserve.search.context import ScreeningContext
from emserve.search.recipes import Recipe, make_starts
from emserve.search.stack import stacked
from emserve.search.standing import AGREEING, SAME_OPTIMUM, Optima, Starts, ranking

SCREENING_TOL = 1e-6  # for each row
LIGHT_PASSES, LIGHT_GAIN = 32, 0.1  # a light screening ends at so many passes, or at so small a gain
NEXT_STEPS = 3  # runs are ranked as if they took so many more steps as good as their last
HOPELESS_STEPS = 30  # a run is dropped if even so many would not bring it to the best


@dataclass(frozen=True)
class Screening:
    recipes: tuple[Recipe, ...]  # once it is done, their standings are the result
    full: bool
    stage: Literal["new", "screen", "done"] = "new"
    starts: Starts | None = None  # of the runs still going
    runs: ShortRuns | RunBatch | None = None
    ended: Optima | None = None
    age: int = 0  # passes
    out_of_time: bool = False


class _Progress(NamedTuple):
    """Where one pass has left the runs, of either kind."""

    runs: ShortRuns | RunBatch
    theta: Array
    statistics: Statistics
    objective: Array
    gain: Array  # of the latest M-step
    stopped: Array


def step(context: ScreeningContext, screening: Screening) -> Screening:
    """Make the starts, or one pass."""
    if (starts := screening.starts) is None or (runs := screening.runs) is None:
        return _begin(context, screening)
    standings = [recipe.standing for recipe in screening.recipes]
    families = [context.family(each.candidate) for each in standings]
    model = stacked(families, starts.owner)
    budget = context.budget(standings[0].candidate)
    options = replace(context.options.em, tol=max(context.options.em.tol, SCREENING_TOL))
    asked = (
        Pass(runs.proposal)
        if isinstance(runs, ShortRuns)
        else Pass(runs.proposal.theta, runs.proposal.posterior_theta)
    )
    data_sets = np.array([each.data_set for each in standings])[starts.owner]
    sums = context.screening_sums(standings[0].candidate, asked, data_sets)
    if isinstance(runs, ShortRuns):
        now = _short_step(model, options, runs, sums)
    else:
        now = _accelerated_step(model, options, runs, sums, _best(screening, screening.ended)[starts.owner])
    screening = replace(screening, runs=now.runs, age=screening.age + 1)

    # Acceleration takes up to three passes for a step, so runs that begin with it are cut later.
    first_cut = (
        max(budget.first_cut, 2 * EARLY_CUT) if model.accelerator.needed_from_start else budget.first_cut
    )
    cuts, between = divmod(screening.age, first_cut)
    is_cut = not between and cuts.bit_count() == 1
    is_over = screening.out_of_time or screening.age >= (budget.passes if screening.full else LIGHT_PASSES)
    stopped = now.stopped | is_over
    if cuts:
        targets = np.array([recipe.target for recipe in screening.recipes])[starts.owner]
        stopped |= now.objective + HOPELESS_STEPS * now.gain < targets
        stopped |= (now.gain < LIGHT_GAIN) & (not screening.full)
    # A short run that could stop goes on with the others, which is cheaper than taking it out.
    if not (is_cut or (stopped.all() if isinstance(runs, ShortRuns) else stopped.any())):
        return screening

    reached = _as_optima(families, starts, now, judged=np.flatnonzero(stopped | is_cut))
    going = ~stopped
    if is_cut and going.any():
        best = _best(screening, reached.join(screening.ended))
        going[going] = survivors(reached.take(going), np.nan_to_num(now.gain[going]), best)
    ended = reached.take(~going).join(screening.ended)
    if not going.any():
        return _end(screening, ended)
    runs = now.runs.take(going)
    if isinstance(runs, ShortRuns) and cuts > 1 and options.accelerate:
        runs = RunBatch.starting_at(runs.theta, np.arange(len(runs)))
    return replace(screening, starts=starts.take(going), runs=runs, ended=ended)


def survivors(runs: Optima, gain: Array, best: Array) -> Array:
    """[S] which runs a cut leaves: the better half of each owner's, if they may still reach its `best` objective."""
    owner = runs.start.owner
    order = ranking(runs.objective + NEXT_STEPS * gain, runs.degenerate, runs.start.number)
    order = order[np.argsort(owner[order], kind="stable")]
    place = np.argsort(order) - np.searchsorted(owner, owner)  # among its owner's runs, from the best
    hopeful = (runs.objective + HOPELESS_STEPS * gain >= best[owner] - SAME_OPTIMUM) & ~runs.degenerate
    hopeful |= (place == 0) & (best[owner] == -np.inf)  # where all are degenerate, one goes on
    half = np.maximum(np.bincount(owner)[owner] // 2, 2)
    return hopeful & (place < half)


def _begin(context: ScreeningContext, screening: Screening) -> Screening:
    made = [make_starts(context, each, owner, screening.full) for owner, each in enumerate(screening.recipes)]
    standings, starts, thetas = zip(*made, strict=True)
    recipes = [
        replace(old, standing=new, donors=()) for old, new in zip(screening.recipes, standings, strict=True)
    ]
    screening = replace(screening, recipes=tuple(recipes))
    if not len(theta := np.concatenate(thetas)):
        return replace(screening, stage="done")
    is_slow = context.family(standings[0].candidate).accelerator.needed_from_start
    runs = RunBatch.starting_at(theta, np.arange(len(theta))) if is_slow else ShortRuns.starting_at(theta)
    return replace(screening, stage="screen", starts=reduce(Starts.join, starts), runs=runs)


def _end(screening: Screening, ended: Optima) -> Screening:
    recipes = list(screening.recipes)
    for owner in np.unique(ended.start.owner):
        own = ended.take(ended.start.owner == owner)
        recipes[owner] = replace(recipes[owner], standing=recipes[owner].standing.after(own, screening.full))
    return replace(screening, recipes=tuple(recipes), stage="done", starts=None, runs=None, ended=None)


def _best(screening: Screening, runs: Optima | None) -> Array:
    """[owners] the best sound objective, of earlier screenings or of these runs."""
    best = np.array([recipe.standing.objective for recipe in screening.recipes])
    if runs:
        np.fmax.at(best, runs.start.owner, np.where(runs.degenerate, -np.inf, runs.objective))
    return best


def _short_step(model: LatentModel, options: EMOptions, before: ShortRuns, sums: Sums) -> _Progress:
    runs, statistics = advance_short(model, before, sums)
    stopped = runs.failed | (runs.gain <= options.tol * sums["size"] / HOPELESS_STEPS)
    return _Progress(runs, runs.theta, statistics, runs.objective, runs.gain, stopped)


def _accelerated_step(
    model: LatentModel, options: EMOptions, before: RunBatch, sums: Sums, best: Array
) -> _Progress:
    """The last run would keep the whole screening going, so each stops once its end cannot matter."""
    runs, _ = iteration.advance(model, options, before, sums)
    objective = runs.current.objective
    gain = runs.em_update.lower_bound - objective
    to_come = gain_to_come(runs)
    # A run matters while it may reach the best optimum and so confirm it. Once there, it must be able to beat it.
    worth_reaching = best + np.where(objective > best - AGREEING, SAME_OPTIMUM, -AGREEING)
    is_settled = (to_come < SAME_OPTIMUM / 4) | (objective + to_come < worth_reaching)
    stopped = (runs.stop != Stop.RUNNING) | (is_settled & (runs.iteration > 1))
    return _Progress(runs, runs.current.theta, runs.current.statistics, objective, gain, stopped)


def gain_to_come(runs: RunBatch) -> Array:
    """[S] a hopeful guess at how far the objective of each accelerated run may still rise."""
    gain = runs.em_update.lower_bound - runs.current.objective
    n_steps = np.maximum(HOPELESS_STEPS, 4 * runs.acceleration.slowness)
    return np.asarray(gain * n_steps + runs.acceleration.predicted_gain)


def _as_optima(families: list[Family], starts: Starts, now: _Progress, judged: Array) -> Optima:
    """Only the `judged` runs are checked for degeneracy, which costs as much as an M-step."""
    parameters = unflatten(families[0].specs, now.theta)
    degenerate = now.runs.failed | ~np.isfinite(now.objective)
    model = stacked(families, starts.owner[judged])
    degenerate[judged] |= model.degenerate(take(now.statistics, judged), take(parameters, judged))
    key = families[0].component_order_key(now.statistics, parameters)
    return Optima(now.theta, now.objective, degenerate, now.theta[:, :0] if key is None else key, starts)
