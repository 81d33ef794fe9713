"""What to do next, given every candidate's standing. It depends on nothing else, so results repeat.

New candidates get a light screening and a score. Once no more join, those near the lead get full screenings, and
the finalists are traced. In an exhaustive search every candidate is a finalist, and is traced before more join.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from math import inf, sqrt

from emserve.model.selection import penalty
from emserve.search.budget import pass_cost
from emserve.search.context import SearchContext
from emserve.search.frontier import NEAR, with_new_candidates
from emserve.search.recipes import Recipe, full_recipe, light_recipe
from emserve.search.refinement import Refinement
from emserve.search.screening import Screening
from emserve.search.stack import stack_key
from emserve.search.standing import Standing
from emserve.search.state import SearchState

WITHIN_REACH = 6.0  # of the best criterion: a larger gap is strong evidence (Kass and Raftery, 1995)
MOST_NEAR = 4  # candidates near the lead that get full screenings
WORTH_RESCORING = 0.5  # a gain in the objective
CHEAP_PASS = 3e6  # nanoseconds

Work = Screening | Refinement


def next_work(context: SearchContext, state: SearchState) -> tuple[SearchState, Sequence[Work]]:
    """Work that can be done side by side, or none once this attempt is over. New candidates join the state."""
    state = judging_probes(context, state)
    after_screening = _finish if context.options.is_exhaustive else _scorings
    while not (work := _light_screenings(context, state) or after_screening(context, state)):
        if (wider := with_new_candidates(context, state)) is None:
            return state, _finish(context, state)
        state = wider
    return state, work


def _light_screenings(context: SearchContext, state: SearchState) -> Sequence[Work]:
    recipes = []
    for each in state.standings:
        if each.n_starts or each.scored_objective is not None:
            continue
        if each.number is None:  # a probe is one start, which ends at the first cut
            recipes.append(Recipe(each, 1, target=inf))
        elif not context.options.is_exhaustive:
            recipes.append(light_recipe(context, each, state.ranked, _target(context, state, each, NEAR)))
    return _in_batches(context, recipes, full=False)


def _target(context: SearchContext, state: SearchState, standing: Standing, gap: float) -> float:
    """The objective on the sample that would bring its criterion within this gap of the leader's."""
    if not state.ranked:
        return -inf
    leader = state.leader
    extra = context.family(standing.candidate).n_parameters - context.family(leader.candidate).n_parameters
    gain = (penalty(context.options.criterion, extra, state.n) - gap) / 2
    return leader.objective + gain * min(len(context.sample) / context.n_rows, 1)


def _in_batches(context: SearchContext, recipes: Iterable[Recipe], full: bool) -> list[Screening]:
    batches = defaultdict(list)
    for recipe in recipes:
        batches[stack_key(context.family(recipe.standing.candidate))].append(recipe)
    return [Screening(tuple(batch), full) for batch in batches.values()]


def judging_probes(context: SearchContext, state: SearchState) -> SearchState:
    """A probe becomes a candidate if it beats the leader on the sample. Otherwise only its size is remembered."""
    probes = [each for each in state.standings if each.number is None and each.optima]
    for probe in probes:
        leads = _criterion_on_sample(context, probe) < _criterion_on_sample(context, state.leader)
        state = state.admitting(probe) if leads else state.having(replace(probe, optima=None))
    return state


def _criterion_on_sample(context: SearchContext, standing: Standing) -> float:
    is_degenerate = standing.optima.degenerate[0] if standing.optima else standing.score.degenerate
    if is_degenerate or standing.theta is None:
        return inf
    return context.criterion_on_sample(standing.candidate, standing.theta)


def _scorings(context: SearchContext, state: SearchState) -> list[Refinement]:
    """A pass over the whole data for each optimum that is new or has improved."""
    return [
        Refinement(each.candidate, "screened", each.number, each.optima.take([0]))
        if each.optima
        else traced(context, state, each)  # no start was finite, which a run will confirm
        for each in state.standings
        if each.number is not None and not each.score.traced
        if each.scored_objective is None or each.objective > each.scored_objective + WORTH_RESCORING
    ]


def _finish(context: SearchContext, state: SearchState) -> Sequence[Work]:
    """Full screenings while any candidate needs one, and then the traces."""
    finalists = _finalists(context, state)
    # A finalist's best optimum is wanted whatever it is. A rival's matters only if it comes near the lead.
    targets = {each.candidate: -inf for each in finalists if needs_screening(context, state, each)}
    if not context.options.is_exhaustive:
        rivals = [each for each in near_the_lead(context, state) if needs_screening(context, state, each)]
        if not (targets or rivals):
            rivals = outsiders(context, state)
        targets = {each.candidate: _target(context, state, each, NEAR / 2) for each in rivals} | targets
    recipes = [full_recipe(context, state.standing(each), state.ranked, targets[each]) for each in targets]
    return _in_batches(context, recipes, full=True) or [traced(context, state, each) for each in finalists]


def _finalists(context: SearchContext, state: SearchState) -> list[Standing]:
    """Those that must be traced, and are not yet."""
    chosen = [each for each in state.standings if each.number is not None]
    if not context.options.is_exhaustive:
        chosen = _within(context, state, WITHIN_REACH) + [each for each in chosen if each.reopened]
        if context.options.traces_every_size:
            best_of_size = {each.candidate.k: each for each in reversed(state.ranked)}
            chosen += best_of_size.values()
    return list({each.candidate: each for each in chosen if not each.is_traced}.values())


def _within(context: SearchContext, state: SearchState, gap: float) -> list[Standing]:
    """The leader, and those whose criterion may come within this gap of it."""
    leader, *others = state.ranked
    # On a sample, gaps are uncertain until the leader has converged on the whole data.
    if leader.score.degenerate or not (context.sample_is_whole or leader.is_traced):
        return [leader]
    limit = leader.score.criterion + gap
    return [leader] + [each for each in others if not each.score.degenerate and each.hoped_criterion <= limit]


def near_the_lead(context: SearchContext, state: SearchState) -> list[Standing]:
    """Those whose gap a further screening may close."""
    # After one full screening, more of them rarely close more than half of NEAR.
    closest = {each.candidate for each in _within(context, state, NEAR / 2)}
    near = _within(context, state, NEAR)[:MOST_NEAR]
    return [each for each in near if not each.screenings or each.candidate in closest]


def outsiders(context: SearchContext, state: SearchState) -> list[Standing]:
    """Those further behind that get one full screening, as a light one can miss an optimum by far.

    A spare component often helps a run to find the clusters, so the leader's structure with one fewer is among them.
    Where screenings are cheap, so are the one with one more and the runner-up at the leader's size. If the leader's
    optimum was hard to find, the next best candidates then join them.
    """
    leader = state.leader
    k = leader.candidate.k
    found = [state.standing(replace(leader.candidate, k=k - 1))]
    if context.budget(leader.candidate).is_cheap:
        found.append(state.standing(replace(leader.candidate, k=k + 1)))
        found += [each for each in state.ranked[1:] if each.candidate.k == k][:1]
        if leader.screenings > 2:
            found += _within(context, state, 3 * NEAR)[: 2 * MOST_NEAR]
    return [
        each
        for each in found
        if each.optima and not each.screenings and needs_screening(context, state, each)
    ]


def needs_screening(context: SearchContext, state: SearchState, standing: Standing) -> bool:
    """Screenings go on while they find better optima."""
    if standing.is_traced or standing.screenings >= context.budget(standing.candidate).screenings:
        return False
    if not standing.screenings:
        return True
    return standing.optima is not None and standing.idle_screenings < patience(context, state, standing)


def patience(context: SearchContext, state: SearchState, standing: Standing) -> int:
    """How many screenings in a row may find nothing: the fewer, the more starts have reached the best optimum.

    The leader's optimum is the one that users get, so it gets more where that is cheap.
    """
    is_leader = standing is state.leader if state.ranked else True
    most = 4 if is_leader and context.budget(standing.candidate).is_cheap else 2
    return max(most + 1 - standing.n_at_best, 1)


def traced(context: SearchContext, state: SearchState, standing: Standing) -> Refinement:
    assert standing.number is not None
    family = context.family(standing.candidate)
    may_stop = not context.options.traces_every_size
    has_sound_rival = any(each is not standing and not each.score.degenerate for each in state.ranked)
    work = Refinement(
        standing.candidate, "traced", standing.number, has_sound_rival=may_stop and has_sound_rival
    )
    # Listed candidates all run to the end, unless it is for the second time.
    if (winner := state.winner) and not winner.score.degenerate and (may_stop or standing.reopened):
        own_penalty = penalty(context.options.criterion, family.n_parameters, state.n)
        work = replace(work, needed=(own_penalty - winner.score.criterion - NEAR) / 2)
    if (optima := standing.optima) is None:
        return replace(work, theta_0=standing.fitted)
    # On more rows, optima that differ by less than the sample's noise may swap places.
    optima = optima.take(optima.objective >= optima.objective[0] - sqrt(len(context.sample)))
    n_reaching = tuple(max(standing.count_at(each), 1) for each in optima.objective)
    work = replace(work, optima=optima, n_starts=standing.n_fresh, n_reaching=n_reaching)
    # Where it is cheap, users see the whole climb of the run that they are likely to get.
    is_cheap = context.sample_is_whole and pass_cost(family, context.n_rows) < CHEAP_PASS
    may_win = context.options.is_exhaustive or not state.ranked or standing is state.leader
    return replace(work, theta_0=optima.start.theta[:1]) if is_cheap and may_win else work
