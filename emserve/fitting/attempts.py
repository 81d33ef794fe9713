"""Whether a finished search must be made again: with a prior, or with rows that its sample lacked."""

from dataclasses import replace

from emserve.errors import Notice
from emserve.fitting.context import FitContext
from emserve.fitting.records import Records
from emserve.fitting.result import CandidateResult
from emserve.fitting.state import FitState
from emserve.search.selection import Candidate, penalty
from emserve.search.standing import Standing

MOST_ATTEMPTS = 4
SIMILAR_SIZE = 1.5  # a winner with a component within this factor of a small cluster's size has found it
DEGENERACY = ("degenerate_component", "degenerate_run", "heywood_case", "noise_at_floor", "classes_switched")


def next_attempt(context: FitContext, state: FitState) -> tuple[FitState, Records] | None:
    if state.best is None:
        return None
    if again := _with_rare_rows(context, state, state.best):
        return again, Records()
    if context.plan.spec.prior != "auto" or context.prior != "none":
        return None
    if not (causes := _causes_for_a_prior(context, state, state.best)):
        return None
    attempt = replace(state.attempt, number=state.attempt.number + 1, causes_for_prior=causes)
    # Runs keep counting, so that a client that follows one never sees its number reused.
    kept = {name: getattr(state, name) for name in ("n_runs", "seconds", "fraction", "seconds_remaining")}
    return FitState(attempt=attempt, **kept), Records(supersede=True)


def _causes_for_a_prior(context: FitContext, state: FitState, best: CandidateResult) -> tuple[Notice, ...]:
    if few_votes := tuple(notice for notice in best.notices if notice.code == "few_votes"):
        return few_votes
    if best.score.degenerate:
        found = [notice for notice in best.notices if notice.code in DEGENERACY]
        return tuple(replace(each, detail=f"By maximum likelihood: {each.detail}") for each in found[:1]) or (
            Notice("degenerate_run", "By maximum likelihood, every run was degenerate."),
        )
    if not (context.sample_is_whole or context.attempt.rare_rows):
        return ()
    smallest = min((each["size"] for each in best.document["summary"]["components"]), default=0)
    sums = context.sample_sums(best.candidate, best.theta)

    def criterion(objective: float, candidate: Candidate) -> float:
        n_parameters = context.family(candidate).n_parameters
        return penalty(context.options.criterion, n_parameters, sums["size"]) - 2 * objective

    winning = criterion(sums["log_likelihood"][0] + sums["log_jacobian"], best.candidate)
    for each in state.standings:
        objective, size = each.isolated
        if smallest > SIMILAR_SIZE * size and criterion(objective, each.candidate) < winning:
            detail = (
                f"A cluster of {size:.0f} rows lies far from the others, but has too few rows for a covariance of "
                "its own by maximum likelihood."
            )
            return (Notice("degenerate_component", detail),)
    return ()


def _with_rare_rows(context: FitContext, state: FitState, best: CandidateResult) -> FitState | None:
    """Search the winner and the next size again, with the rows that it fits worst in the sample."""
    attempt = state.attempt
    if not best.rare_rows or context.options.init or attempt.number + 1 >= MOST_ATTEMPTS:
        return None
    wanted = [best.candidate, Candidate(best.candidate.k + 1, best.candidate.structure)]
    wanted = [each for each in wanted if each in context.options.grid and context.budget(each).generations]
    if not wanted:
        return None
    standings = tuple(
        Standing(
            each.candidate,
            each.number,
            score=each.score,
            fitted=each.theta,
            reopened=each.candidate in wanted,
        )
        if each.candidate in wanted or not each.is_traced
        else each
        for each in state.standings
    )
    earlier = [attempt.rare_rows] if attempt.rare_rows else []
    rare_rows = best.rare_rows.joined([*earlier, best.rare_rows])
    attempt = replace(attempt, number=attempt.number + 1, rare_rows=rare_rows)
    return replace(state, standings=standings, attempt=attempt, best=replace(best, rare_rows=None))
