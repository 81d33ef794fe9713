"""A whole fit as savable state: batches of candidates, a fuller search of the leaders, then the bootstrap.

What comes next depends only on finished batches, so it does not matter who advanced which subfit, or when.
"""

from dataclasses import asdict, dataclass, replace
from math import inf
from typing import Any, Literal

from emserve.errors import FitFailed, Notice
from emserve.fitting.bootstrap import with_uncertainty
from emserve.fitting.plan import Plan
from emserve.fitting.records import Records
from emserve.fitting.result import CandidateResult
from emserve.numerics.arrays import Array
from emserve.search import selection
from emserve.search.candidate import Search, with_traced_runs
from emserve.search.multistart import SAME_OPTIMUM
from emserve.search.point_masses import FAR_BETTER
from emserve.search.selection import Candidate, Score

MOST_CARRIED = 3
REPLICATES_AT_ONCE = 128

NO_RESULT = Notice(
    "no_finite_start",
    "No start had a finite likelihood. Look for columns that are functions of each other, for extreme values, "
    "or for an init under which the data is impossible.",
)
OUT_OF_TIME = Notice(
    "not_converged", "The fit reached max_seconds and ended with the best so far. Raise options.max_seconds."
)


@dataclass(frozen=True)
class Subfit:
    """The search of one candidate, or the refit of one bootstrap replicate."""

    number: int
    choice: Candidate
    search: Search
    light: bool = False
    finding: CandidateResult | None = None  # of a finished candidate
    estimate: Array | None = None  # of a finished replicate, unless it failed


@dataclass(frozen=True)
class FitState:
    stage: Literal["search", "bootstrap", "done"] = "search"
    subfits: tuple[Subfit, ...] = ()  # those still running
    scores: tuple[Score, ...] = ()  # by candidate number, once each has a first result
    best: CandidateResult | None = None
    point_mass: tuple[float, Notice] | None = None  # the best criterion that a heap would have allowed
    n_candidates: int = 0
    n_runs: int = 0
    estimates: tuple[tuple[int, Array], ...] = ()
    n_replicates: int = 0  # handed out so far
    seconds: float = 0.0
    cut_short: bool = False
    fraction: float = 0.0
    leader: dict[str, Any] | None = None  # the last trace row of the best finished candidate

    @property
    def winner(self) -> Score:
        return min(self.scores, key=lambda score: score.rank)


def record_result(plan: Plan, state: FitState, subfit: Subfit) -> tuple[FitState, Records]:
    """Take in a finished subfit."""
    if subfit.search.is_replicate:
        estimates = () if subfit.estimate is None else ((subfit.number, subfit.estimate),)
        return replace(state, estimates=state.estimates + estimates), Records()
    finding, criterion = subfit.finding, plan.options.criterion
    score = Score(subfit.number, subfit.choice, inf, sound=False, fully_searched=not subfit.light)
    if finding:
        value = finding.result[criterion] + finding.small_sample_penalty
        score = replace(score, criterion=value, sound=finding.sound)
        if finding.point_mass and (
            not state.point_mass or value - 2 * finding.point_mass.advantage * finding.n < state.point_mass[0]
        ):
            state = replace(
                state,
                point_mass=(value - 2 * finding.point_mass.advantage * finding.n, finding.point_mass.notice),
            )
    others = tuple(other for other in state.scores if other.candidate != subfit.number)
    for earlier in set(state.scores) - set(others):
        # A fuller search that did worse leaves the light one's result standing.
        if replace(earlier, criterion=earlier.criterion + SAME_OPTIMUM / 10).rank < score.rank:
            return replace(state, scores=(*others, replace(earlier, fully_searched=True))), Records()
        # It may not lose a lead by the width of the tolerance, since only the leader's finding is kept.
        if earlier.sound == score.sound:
            score = replace(score, criterion=min(score.criterion, earlier.criterion))
    state = replace(state, scores=(*others, score))
    if state.winner is score:
        state = replace(state, best=finding)
    return state, Records(candidates=[candidate_record(plan, subfit.number, subfit.choice, finding)])


def candidate_record(
    plan: Plan, number: int, choice: Candidate, finding: CandidateResult | None
) -> dict[str, Any]:
    result = finding.result if finding else {}
    return {
        "candidate": number,
        "run": finding and finding.run,
        "model": plan.spec.for_candidate(choice).model_dump(mode="json"),
        **{name: result.get(name) for name in ("log_likelihood", "n_parameters", "aic", "bic", "icl")},
        "warnings": [asdict(notice) for notice in (finding.notices if finding else [NO_RESULT])],
        "document": finding and finding.document,
    }


def schedule_next(plan: Plan, state: FitState, out_of_time: bool = False) -> tuple[FitState, Records]:
    """Hand out the next subfits, once all the earlier ones have finished."""
    if state.stage == "search" and not state.subfits:
        state = _next_searches(plan, state)
    if out_of_time and state.stage == "bootstrap":
        state = replace(state, subfits=())
    elif out_of_time:
        # Searches under way wind up; a new one begins only if there would be no result without it.
        subfits = tuple(subfit for subfit in state.subfits if subfit.search.stage != "new") or (
            () if state.best else state.subfits[:1]
        )
        state = replace(
            state, subfits=subfits, cut_short=state.cut_short or len(subfits) < len(state.subfits)
        )
    if state.subfits:
        return state, Records()
    if state.stage == "search":
        if state.best is None:
            raise FitFailed(NO_RESULT.code, NO_RESULT.detail)
        state = replace(state, stage="bootstrap")
    assert state.best is not None
    winner, n_asked = state.winner, plan.options.bootstrap or 0
    if state.n_replicates < n_asked and not out_of_time:
        numbers = range(state.n_replicates, min(state.n_replicates + REPLICATES_AT_ONCE, n_asked))
        search = with_traced_runs(Search(is_replicate=True), state.best.theta)
        subfits = tuple(Subfit(number, winner.choice, search) for number in numbers)
        return replace(state, subfits=subfits, n_replicates=numbers.stop), Records()
    best = _finished(state, state.best)
    if n_asked:
        estimates = [estimate for _, estimate in sorted(state.estimates, key=lambda pair: pair[0])]
        best = with_uncertainty(plan.build(winner.choice), best, estimates, n_asked)
    record = candidate_record(plan, winner.candidate, winner.choice, best)
    return replace(state, stage="done", best=best, estimates=()), Records(candidates=[record])


def _next_searches(plan: Plan, state: FitState) -> FitState:
    grid, options = plan.grid, plan.options
    light = grid.screens_lightly and options.n_starts is None
    batch = selection.next_batch(grid, list(state.scores))
    wanted = [(state.n_candidates + place, choice, light) for place, choice in enumerate(batch)]
    wanted = wanted or [
        (score.candidate, score.choice, False) for score in selection.finalists(list(state.scores))
    ]
    runs_each = max(options.n_starts or 1, MOST_CARRIED) if options.tol == 0 else MOST_CARRIED
    subfits = tuple(
        Subfit(
            number,
            choice,
            Search(
                first_run=state.n_runs + place * runs_each,
                pruning_threshold=_pruning_threshold(plan, state, choice),
            ),
            is_light,
        )
        for place, (number, choice, is_light) in enumerate(wanted)
    )
    return replace(
        state,
        subfits=subfits,
        n_candidates=state.n_candidates + len(batch),
        n_runs=state.n_runs + len(subfits) * runs_each,
    )


def _pruning_threshold(plan: Plan, state: FitState, choice: Candidate) -> float:
    """The log-likelihood that a candidate needs, to come within reach. Listed candidates all run to the end."""
    if not (plan.grid.auto_sizes or plan.grid.auto_structures) or not (state.best and state.best.sound):
        return -inf
    penalty = selection.penalty(plan.options.criterion, plan.build(choice).n_parameters, state.best.n)
    return (penalty - state.winner.criterion - selection.WITHIN_REACH) / 2


def _finished(state: FitState, best: CandidateResult) -> CandidateResult:
    """The winner, with the warnings that only the whole search can give."""
    notices, result = list(best.notices), best.result
    if state.point_mass and best.sound and state.point_mass[0] < state.winner.criterion - 2 * FAR_BETTER:
        notices.append(state.point_mass[1])
    if result["stop_reason"] == "max_seconds" or state.cut_short:
        result = {**result, "converged": False, "stop_reason": "max_seconds"}
        notices.append(OUT_OF_TIME)
    return replace(best, notices=notices, result=result)
