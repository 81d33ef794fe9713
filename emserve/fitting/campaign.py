"""A whole fit as savable state: waves of candidates, a fuller search of the leaders, then the bootstrap.

What comes next depends only on finished waves, so it does not matter who advanced which job, or when.
"""

from dataclasses import asdict, dataclass, replace
from math import inf
from typing import Any, Literal

from emserve.em import selection
from emserve.em.arrays import Array
from emserve.em.exploration import SAME_OPTIMUM
from emserve.em.heaps import FAR_BETTER
from emserve.em.search import Search, climbing
from emserve.em.selection import Choice, Score
from emserve.errors import FitFailed, Notice
from emserve.fitting.findings import Finding
from emserve.fitting.plan import Plan
from emserve.fitting.records import Records
from emserve.fitting.uncertainty import with_uncertainty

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
class Job:
    """The search of one candidate, or the refit of one bootstrap replicate."""

    number: int
    choice: Choice
    search: Search
    light: bool = False
    finding: Finding | None = None  # of a finished candidate
    estimate: Array | None = None  # of a finished replicate, unless it failed


@dataclass(frozen=True)
class State:
    stage: Literal["search", "bootstrap", "done"] = "search"
    jobs: tuple[Job, ...] = ()  # those still going
    scores: tuple[Score, ...] = ()  # by candidate number, once each has a first result
    best: Finding | None = None
    heap: tuple[float, Notice] | None = None  # the best criterion that a heap would have allowed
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


def absorb(plan: Plan, state: State, job: Job) -> tuple[State, Records]:
    """Take in a finished job."""
    if job.search.is_replicate:
        estimates = () if job.estimate is None else ((job.number, job.estimate),)
        return replace(state, estimates=state.estimates + estimates), Records()
    finding, criterion = job.finding, plan.options.criterion
    score = Score(job.number, job.choice, inf, sound=False, thorough=not job.light)
    if finding:
        value = finding.result[criterion] + finding.handicap
        score = replace(score, criterion=value, sound=finding.sound)
        if finding.heap and (
            not state.heap or value - 2 * finding.heap.advantage * finding.n < state.heap[0]
        ):
            state = replace(state, heap=(value - 2 * finding.heap.advantage * finding.n, finding.heap.notice))
    others = tuple(other for other in state.scores if other.candidate != job.number)
    for earlier in set(state.scores) - set(others):
        # A fuller search that did worse leaves the light one's result standing.
        if replace(earlier, criterion=earlier.criterion + SAME_OPTIMUM / 10).rank < score.rank:
            return replace(state, scores=(*others, replace(earlier, thorough=True))), Records()
        # It may not lose a lead by the width of the tolerance, since only the leader's finding is kept.
        if earlier.sound == score.sound:
            score = replace(score, criterion=min(score.criterion, earlier.criterion))
    state = replace(state, scores=(*others, score))
    if state.winner is score:
        state = replace(state, best=finding)
    return state, Records(candidates=[candidate_record(plan, job.number, job.choice, finding)])


def candidate_record(plan: Plan, number: int, choice: Choice, finding: Finding | None) -> dict[str, Any]:
    result = finding.result if finding else {}
    return {
        "candidate": number,
        "run": finding and finding.run,
        "model": plan.spec.candidate(choice).model_dump(mode="json"),
        **{name: result.get(name) for name in ("log_likelihood", "n_parameters", "aic", "bic", "icl")},
        "warnings": [asdict(notice) for notice in (finding.notices if finding else [NO_RESULT])],
        "document": finding and finding.document,
    }


def proceed(plan: Plan, state: State, out_of_time: bool = False) -> tuple[State, Records]:
    """Hand out the next jobs, once all the earlier ones have ended."""
    if state.stage == "search" and not state.jobs:
        state = _next_searches(plan, state)
    if out_of_time and state.stage == "bootstrap":
        state = replace(state, jobs=())
    elif out_of_time:
        # Searches under way wind up; a new one begins only if there would be no result without it.
        jobs = tuple(job for job in state.jobs if job.search.stage != "new") or (
            () if state.best else state.jobs[:1]
        )
        state = replace(state, jobs=jobs, cut_short=state.cut_short or len(jobs) < len(state.jobs))
    if state.jobs:
        return state, Records()
    if state.stage == "search":
        if state.best is None:
            raise FitFailed(NO_RESULT.code, NO_RESULT.detail)
        state = replace(state, stage="bootstrap")
    assert state.best is not None
    winner, n_asked = state.winner, plan.options.bootstrap or 0
    if state.n_replicates < n_asked and not out_of_time:
        numbers = range(state.n_replicates, min(state.n_replicates + REPLICATES_AT_ONCE, n_asked))
        search = climbing(Search(is_replicate=True), state.best.point)
        jobs = tuple(Job(number, winner.choice, search) for number in numbers)
        return replace(state, jobs=jobs, n_replicates=numbers.stop), Records()
    best = _finished(state, state.best)
    if n_asked:
        estimates = [estimate for _, estimate in sorted(state.estimates, key=lambda pair: pair[0])]
        best = with_uncertainty(plan.build(winner.choice), best, estimates, n_asked)
    record = candidate_record(plan, winner.candidate, winner.choice, best)
    return replace(state, stage="done", best=best, estimates=()), Records(candidates=[record])


def _next_searches(plan: Plan, state: State) -> State:
    grid, options = plan.grid, plan.options
    light = grid.screens_lightly and options.n_starts is None
    wave = selection.next_wave(grid, list(state.scores))
    wanted = [(state.n_candidates + place, choice, light) for place, choice in enumerate(wave)]
    wanted = wanted or [
        (score.candidate, score.choice, False) for score in selection.contenders(list(state.scores))
    ]
    runs_each = max(options.n_starts or 1, MOST_CARRIED) if options.tol == 0 else MOST_CARRIED
    jobs = tuple(
        Job(
            number,
            choice,
            Search(first_run=state.n_runs + place * runs_each, bar=_bar(plan, state, choice)),
            is_light,
        )
        for place, (number, choice, is_light) in enumerate(wanted)
    )
    return replace(
        state,
        jobs=jobs,
        n_candidates=state.n_candidates + len(wave),
        n_runs=state.n_runs + len(jobs) * runs_each,
    )


def _bar(plan: Plan, state: State, choice: Choice) -> float:
    """The log-likelihood that a candidate needs, to come within reach. Listed candidates all run to the end."""
    if not (plan.grid.auto_sizes or plan.grid.auto_structures) or not (state.best and state.best.sound):
        return -inf
    penalty = selection.penalty(plan.options.criterion, plan.build(choice).n_parameters, state.best.n)
    return (penalty - state.winner.criterion - selection.WITHIN_REACH) / 2


def _finished(state: State, best: Finding) -> Finding:
    """The winner, with the warnings that only the whole search can give."""
    notices, result = list(best.notices), best.result
    if state.heap and best.sound and state.heap[0] < state.winner.criterion - 2 * FAR_BETTER:
        notices.append(state.heap[1])
    if result["stop_reason"] == "max_seconds" or state.cut_short:
        result = {**result, "converged": False, "stop_reason": "max_seconds"}
        notices.append(OUT_OF_TIME)
    return replace(best, notices=notices, result=result)
