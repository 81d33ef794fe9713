"""One generation of starts on the sample, for candidates that share an E-step, by successive halving.

Runs begin as short runs of plain EM. At cuts that lie ever twice as far apart, the worse half of each candidate's
runs are dropped. Those left after the second cut go on with acceleration. Nothing is recorded here.
"""

from dataclasses import dataclass, replace

import numpy as np

from emserve.em import iteration
from emserve.em.parameters import flatten, unflatten
from emserve.em.short_runs import ShortRuns, advance_short
from emserve.em.state import RunBatch, Stop
from emserve.numerics.arrays import Array, Batch, Statistics, take
from emserve.search.budget import CHEAP_PASS, EARLY_CUT, pass_cost
from emserve.search.context import SearchContext
from emserve.search.family import Move
from emserve.search.point_masses import find_point_mass
from emserve.search.selection import Candidate
from emserve.search.small_clusters import find_small_cluster
from emserve.search.stack import stacked
from emserve.search.standing import AGREEING, SAME_OPTIMUM, Optima, Standing

SCREENING_TOL = 1e-6  # for each row
SETTLED = SAME_OPTIMUM / 4  # so small a gain still to come ends a run, however few the rows
LIGHT_PASSES, LIGHT_GAIN = 32, 0.1  # a light search ends at so many passes, or at so small a gain
PARENTS = 3  # optima that a full search keeps
NEXT_STEPS = 3  # runs are ranked as if they took so many more steps as good as their last
HOPELESS_STEPS = 30  # and dropped if even so many would not bring them to the best


@dataclass(frozen=True)
class Donor:
    """An optimum that gives `count` starts, to its own candidate by moves, or to another."""

    candidate: Candidate
    theta: Array
    count: int
    objective: float = np.nan  # if it is the candidate's own


@dataclass(frozen=True)
class Recipe:
    standing: Standing
    n_fresh: int
    donors: tuple[Donor, ...] = ()
    target: float = -np.inf  # the objective that would bring the candidate near the lead


@dataclass(frozen=True)
class Starts(Batch):
    owner: Array  # the place of its recipe
    number: Array
    theta_0: Array
    target: Array


@dataclass(frozen=True)
class Screening:
    recipes: tuple[Recipe, ...]  # once it is done, their standings are the result
    full: bool
    stage: str = "new"  # then "screen", and "done"
    starts: Starts | None = None  # of the runs still going
    runs: ShortRuns | RunBatch | None = None
    age: int = 0  # passes
    out_of_time: bool = False


def step(context: SearchContext, screening: Screening) -> Screening:
    """Make the starts, or one pass."""
    if screening.starts is None or screening.runs is None:
        return _begin(context, screening)
    candidates = [recipe.standing.candidate for recipe in screening.recipes]
    model = stacked([context.family(each) for each in candidates], screening.starts.owner)
    runs, age = screening.runs, screening.age + 1
    options = replace(context.options.em, tol=max(context.options.em.tol, SCREENING_TOL))
    if isinstance(runs, ShortRuns):
        sums = context.sample_sums(candidates[0], runs.proposal)
        earlier_gain, (runs, statistics) = runs.gain, advance_short(model, runs, sums)
        theta, objective, gain, failed = runs.theta, runs.objective, runs.gain, runs.failed
        next_gain = gain * np.fmin(gain / earlier_gain, 1)
        stopped = failed | (gain <= options.tol * sums["size"] / HOPELESS_STEPS)
    else:
        sums = context.sample_sums(candidates[0], runs.proposal.theta, runs.proposal.posterior_theta)
        runs, _ = iteration.advance(model, options, runs, sums)
        theta, objective, statistics = runs.current.theta, runs.current.objective, runs.current.statistics
        gain, stopped = runs.em_update.lower_bound - objective, runs.stop != Stop.RUNNING
        next_gain = gain
        failed = (runs.stop == Stop.DEGENERATE) | (runs.stop == Stop.BOUND_VIOLATED)
        # The last of the runs would otherwise keep the whole generation going.
        to_come = (
            gain * np.maximum(HOPELESS_STEPS, 4 * runs.acceleration.slowness)
            + runs.acceleration.predicted_gain
        )
        known = np.array([recipe.standing.objective for recipe in screening.recipes])[screening.starts.owner]
        worth_reaching = known + np.where(objective > known - AGREEING, SAME_OPTIMUM, -AGREEING)
        stopped |= (runs.iteration > 1) & ((to_come < SETTLED) | (objective + to_come < worth_reaching))
    screening = replace(screening, runs=runs, age=age)

    budget, starts = context.budget(candidates[0]), screening.starts
    assert starts is not None
    # Acceleration takes up to three passes for a step.
    first_cut = max(budget.first_cut, 2 * EARLY_CUT * model.accelerator.needed_from_start)
    cuts, between = divmod(age, first_cut)
    is_cut = not between and cuts.bit_count() == 1
    stopped = stopped | (age >= (budget.passes if screening.full else LIGHT_PASSES)) | screening.out_of_time
    if cuts and not screening.full:
        stopped |= (gain < LIGHT_GAIN) | (objective + HOPELESS_STEPS * gain < starts.target)
    # A short run that could stop goes on with the others, which is cheaper than taking it out.
    if not (is_cut or (stopped.all() if isinstance(runs, ShortRuns) else stopped.any())):
        return screening

    parameters, degenerate = unflatten(model.specs, theta), failed | ~np.isfinite(objective)
    judged = np.flatnonzero(stopped | is_cut)
    judge = stacked([context.family(each) for each in candidates], starts.owner[judged])
    degenerate[judged] |= judge.degenerate(take(statistics, judged), take(parameters, judged))
    order_key = context.family(candidates[0]).component_order_key(statistics, parameters)
    order_key = theta[:, :0] if order_key is None else order_key
    now = Optima(
        starts.number, starts.theta_0, theta, objective, np.nan_to_num(next_gain), degenerate, order_key
    )
    screening = _cut(context, screening, now, statistics, stopped, np.nan_to_num(gain) if is_cut else None)
    if isinstance(screening.runs, ShortRuns) and cuts > 1 and options.accelerate:
        theta = screening.runs.theta
        return replace(screening, runs=RunBatch.starting_at(theta, np.arange(len(theta))))
    return screening


def _begin(context: SearchContext, screening: Screening) -> Screening:
    recipes, starts, thetas = [], None, []
    for owner, recipe in enumerate(screening.recipes):
        standing, theta, theta_0 = _make_starts(context, recipe, screening.full)
        recipes.append(replace(recipe, standing=standing, donors=()))
        numbers = len(recipe.standing.ends) + np.arange(len(theta))
        own = Starts(np.full(len(theta), owner), numbers, theta_0, np.full(len(theta), recipe.target))
        starts = own if starts is None else starts.join(own)
        thetas.append(theta)
    theta, family = np.concatenate(thetas), context.family(recipes[0].standing.candidate)
    if not len(theta):
        return replace(screening, recipes=tuple(recipes), stage="done")
    if starts and not (context.sample_is_whole and pass_cost(family, context.n_rows) < CHEAP_PASS):
        starts = starts.changed(theta_0=theta[:, :0])
    runs = RunBatch.starting_at(theta, np.arange(len(theta)))
    first_runs = runs if family.accelerator.needed_from_start else ShortRuns.starting_at(theta)
    return replace(screening, recipes=tuple(recipes), stage="screen", starts=starts, runs=first_runs)


def _make_starts(context: SearchContext, recipe: Recipe, full: bool) -> tuple[Standing, Array, Array]:
    """The standing with room for the new starts; their θ; and θ_0, which differs for an optimum that goes on."""
    standing, candidate = recipe.standing, recipe.standing.candidate
    specs, n_fresh = context.family(candidate).specs, recipe.n_fresh
    pieces: list[Array] = []
    parents = [np.nan] * n_fresh
    sources = []
    for donor in recipe.donors:
        starts = context.starts(len(standing.ends) + len(parents), donor.count)
        optimum = unflatten(context.family(donor.candidate).specs, donor.theta)
        sources.append(Move(context.initializer(donor.candidate), optimum, starts))
        parents += [donor.objective] * donor.count
    if sources and (moved := context.initializer(candidate).moves(sources)) is not None:
        pieces.append(flatten(specs, moved))
    else:
        del parents[n_fresh:]
    if not (full or pieces or n_fresh):  # the model has no moves
        parents = [np.nan] * (n_fresh := sum(donor.count for donor in recipe.donors))
    if n_fresh:
        pieces.insert(0, context.fresh_theta(candidate, standing.n_fresh, n_fresh))
    origins = list(pieces)
    if full and not standing.generations and (best := standing.theta) is not None:
        # A light search leaves its optimum unconverged.
        pieces.append(best)
        origins.append(
            standing.optima.theta_0[:1] if standing.optima and standing.optima.theta_0.size else best
        )
        parents.append(standing.objective)
    standing = replace(
        standing,
        ends=np.append(standing.ends, np.full(len(parents), np.nan)),
        parents=np.append(standing.parents, parents),
        n_fresh=standing.n_fresh + n_fresh,
        generations=standing.generations + full,
        idle=standing.idle + full,
    )
    empty = np.empty((0, sum(int(np.prod(spec.shape)) for spec in specs.values())))
    return standing, np.concatenate([empty, *pieces]), np.concatenate([empty, *origins])


def _cut(
    context: SearchContext,
    screening: Screening,
    now: Optima,
    statistics: Statistics,
    stopped: Array,
    gains: Array | None,
) -> Screening:
    """Record the runs that have stopped. With their last steps' `gains`, also drop the worse half."""
    starts, runs, recipes = screening.starts, screening.runs, list(screening.recipes)
    assert starts is not None and runs is not None
    going = ~stopped
    for owner, recipe in enumerate(recipes):
        own = np.flatnonzero(starts.owner == owner)
        if gains is not None and len(contending := own[going[own]]):
            fewest = context.budget(recipe.standing.candidate).fewest_kept if screening.full else 0
            best = np.fmax(
                recipe.standing.objective, now.objective[own][~now.degenerate[own]].max(initial=-np.inf)
            )
            going[contending] = _survivors(now.take(contending), gains[contending], best, fewest)
        if len(ended := own[~going[own]]):
            standing = _record(
                context, recipe.standing, now.take(ended), take(statistics, ended), screening.full
            )
            recipes[owner] = replace(recipe, standing=standing)
    screening = replace(screening, recipes=tuple(recipes))
    if not going.any():
        return replace(screening, stage="done", starts=None, runs=None)
    return replace(screening, starts=starts.take(going), runs=runs.take(going))


def _survivors(runs: Optima, gain: Array, best: float, fewest: int) -> Array:
    objective, degenerate = runs.objective, runs.degenerate
    places = np.argsort(ranking(objective + NEXT_STEPS * gain, degenerate, runs.number))
    hopeful = (objective + HOPELESS_STEPS * gain >= best - SAME_OPTIMUM) & ~degenerate
    hopeful |= (places == 0) & (best == -np.inf)
    return (places < fewest) | (hopeful & (places < max(len(runs) // 2, 2)))


def ranking(objective: Array, degenerate: Array, numbers: Array) -> Array:
    """Indices from the best run to the worst.

    A degenerate run's objective only says how far it has collapsed. Those go by their starts, of which the first
    is the safest.
    """
    return np.lexsort((np.where(degenerate, numbers, -objective), degenerate, ~np.isfinite(objective)))


def _record(
    context: SearchContext, standing: Standing, ended: Optima, statistics: Statistics, full: bool
) -> Standing:
    """Note where runs ended, and keep those that are among the best."""
    ends = standing.ends.copy()
    ends[ended.number] = ended.objective
    pool = ended.join(standing.optima)
    best, *others = ranking(pool.objective, pool.degenerate, pool.number).tolist()
    kept = [best]
    for index in others if full else ():
        is_distinct = pool.objective[kept[-1]] - pool.objective[index] > SAME_OPTIMUM
        if len(kept) < PARENTS and is_distinct and not pool.degenerate[index]:
            kept.append(index)
    later = replace(
        standing, optima=pool.take(kept) if np.isfinite(pool.objective[best]) else None, ends=ends
    )
    if later.objective > standing.objective + SAME_OPTIMUM:
        later = replace(later, idle=0)
    higher = np.flatnonzero(ended.degenerate & (ended.objective > later.objective))
    return (
        _note_degenerate(context, later, ended.take(higher), take(statistics, higher))
        if len(higher)
        else later
    )


def _note_degenerate(
    context: SearchContext, standing: Standing, runs: Optima, statistics: Statistics
) -> Standing:
    """Degenerate runs that beat the others may have found a small cluster, or a value that many rows share."""
    family = context.family(standing.candidate)
    found = find_small_cluster(family, context.sample, runs.theta, statistics, runs.objective)
    small_cluster = max(
        filter(None, (standing.small_cluster, found)),
        key=lambda each: each.objective - each.inflation,
        default=None,
    )
    top, point_mass = runs.objective.argmax(), standing.point_mass
    if (
        standing.optima
        and standing.objective > -np.inf
        and (not point_mass or runs.objective[top] > point_mass.objective)
    ):
        thetas = standing.optima.theta[0], runs.theta[top]
        objectives = standing.objective, runs.objective[top]
        point_mass = find_point_mass(family, context.sample, thetas, objectives) or point_mass
    return replace(standing, small_cluster=small_cluster, point_mass=point_mass)
