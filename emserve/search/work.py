"""How a search is run: `next_round` hands out work, and `step` advances each item of it until it is done."""

from collections.abc import Sequence
from dataclasses import replace

from emserve.em.state import TraceRows
from emserve.model.passes import Pass
from emserve.search import attempts, refinement, screening, sweep
from emserve.search.context import SearchContext
from emserve.search.refinement import Refinement
from emserve.search.screening import Screening
from emserve.search.state import SearchState
from emserve.search.sweep import Work


def step(context: SearchContext, work: Work) -> tuple[Work, TraceRows | None]:
    """Make the work's starts, or one pass. Also gives the iterations that the pass completed, if they are traced."""
    if isinstance(work, Screening):
        return screening.step(context, work), None
    if work.stage == "new":
        return refinement.begin(context, work), None
    if asked := whole_pass(work):
        return refinement.advance(context, work, context.whole_sums(work.candidate, asked))
    return refinement.advance(
        context, work, context.sample_sums(work.candidate, refinement.next_pass(work), larger=True)
    )


def whole_pass(work: Refinement) -> Pass | None:
    """The next step's pass, if it is over the whole data. Workers may share it, and call `refinement.advance`."""
    if work.stage in ("new", "done") or (work.warming and work.warming.on_larger_sample):
        return None
    return refinement.next_pass(work)


def next_round(context: SearchContext, state: SearchState) -> tuple[SearchState, list[Work]]:
    """Work that can be done side by side. With none, the search is over, unless the state has a new attempt."""
    if again := attempts.with_leaders_rare_rows(context, state):
        return again, []
    state, work = sweep.next_work(context, state)
    if not work and (winner := state.winner):
        again = attempts.with_winners_rare_rows(context, state, winner) or attempts.with_prior(
            context, state, winner
        )
    return _numbering_runs(context, again or state, work)


def last_round(context: SearchContext, state: SearchState) -> tuple[SearchState, list[Work]] | None:
    """Once time is up, the leader must still have a run. None if the search had nothing left to do anyway."""
    state, work = sweep.next_work(context, state)
    if not work:
        return None
    leader = (state.ranked or state.standings)[0]
    if leader.score.traced:
        return state, []
    run = replace(sweep.traced(context, state, leader), theta_0=leader.theta, out_of_time=True)
    return _numbering_runs(context, state, [run])


def _numbering_runs(
    context: SearchContext, state: SearchState, round_: Sequence[Work]
) -> tuple[SearchState, list[Work]]:
    numbered = []
    for work in round_:
        if isinstance(work, Refinement) and work.purpose == "traced":
            work = replace(work, first_run=state.n_runs)
            budget = context.budget(work.candidate)
            # A screened optimum may need a second run.
            state = replace(state, n_runs=state.n_runs + (2 if budget.screenings else budget.n_starts + 1))
        numbered.append(work)
    return state, numbered
