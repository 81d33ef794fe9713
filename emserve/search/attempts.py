"""Whether a search must go on under other conditions: with rows that its sample lacked, or with a prior."""

from dataclasses import replace

from emserve.em.data import Rows
from emserve.numerics.arrays import spread_over
from emserve.search.context import SearchContext
from emserve.search.small_clusters import small_cluster
from emserve.search.standing import Standing
from emserve.search.state import SearchState

MOST_EARLY_ATTEMPTS, MOST_ATTEMPTS = 3, 6
EARLY_ROWS = 40  # more would draw components to mere outliers


def with_leaders_rare_rows(context: SearchContext, state: SearchState) -> SearchState | None:
    """A rare group can decide the size, so it joins the sample as soon as the leader of "auto" shows it."""
    if state.winner or not context.options.grid.auto_sizes or state.attempt.number >= MOST_EARLY_ATTEMPTS:
        return None
    if not state.ranked or (rows := state.ranked[0].rare_rows) is None:
        return None
    state = state.having(*map(_for_another_sample, state.standings))
    return _adding(state, rows.excerpt(spread_over(len(rows), EARLY_ROWS)))


def with_winners_rare_rows(
    context: SearchContext, state: SearchState, winner: Standing
) -> SearchState | None:
    """The winner and the next size are searched again, with the winner's worst-fitted rows in the sample."""
    wanted = [winner.candidate, replace(winner.candidate, k=winner.candidate.k + 1)]
    wanted = [each for each in wanted if each in context.options.grid and context.budget(each).screenings]
    if not (winner.rare_rows and wanted) or context.options.init or state.attempt.number + 1 >= MOST_ATTEMPTS:
        return None
    standings = [
        replace(_for_another_sample(each), reopened=each.candidate in wanted) for each in state.standings
    ]
    return _adding(state.having(*standings), winner.rare_rows)


def with_prior(context: SearchContext, state: SearchState, winner: Standing) -> SearchState | None:
    """The search begins again, if the request leaves the prior open and maximum likelihood has failed."""
    if not context.may_turn_to_prior or context.options.em.tol == 0 or winner.fitted is None:
        return None
    cause = winner.cause_for_prior
    # In a sample a cluster may be small by chance, unless its rows were added as rare ones.
    if not (cause or winner.score.degenerate) and (context.sample_is_whole or state.attempt.rare_rows):
        to_beat = context.criterion_on_sample(winner.candidate, winner.fitted)
        found = (small_cluster(context, each, to_beat, each is winner) for each in state.standings)
        cause = next(filter(None, found), None)
    attempt = replace(state.attempt, number=state.attempt.number + 1, cause_for_prior=cause)
    # Runs keep counting, so that a client that follows one never sees its number reused.
    return SearchState(attempt=attempt, n_runs=state.n_runs) if cause else None


def _adding(state: SearchState, rows: Rows) -> SearchState:
    attempt = state.attempt
    rows = Rows.joined([attempt.rare_rows, rows]) if attempt.rare_rows else rows
    return replace(state, attempt=replace(attempt, number=attempt.number + 1, rare_rows=rows))


def _for_another_sample(standing: Standing) -> Standing:
    """Objectives on one sample say nothing about another, but the parameters and the whole data's score stay."""
    kept = {
        name: getattr(standing, name) for name in ("number", "n_starts", "score", "gain", "cause_for_prior")
    }
    scored = None if standing.scored_objective is None else -float("inf")
    return Standing(standing.candidate, fitted=standing.theta, scored_objective=scored, **kept)
