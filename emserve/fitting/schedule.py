"""From one round of a fit to the next. Each depends only on finished rounds, whoever computed them, and when."""

from dataclasses import replace

from emserve.documents.class_names import inherit_class_names
from emserve.errors import FitFailed, Notice
from emserve.fitting import progress
from emserve.fitting.analyses import ANALYSES
from emserve.fitting.candidate_records import candidate_record, record_without_model
from emserve.fitting.context import FitContext
from emserve.fitting.records import Records
from emserve.fitting.result import CandidateResult
from emserve.fitting.selection_warnings import selection_warnings
from emserve.fitting.state import FitState, Piece
from emserve.search.screening import Screening
from emserve.search.state import Finding
from emserve.search.sweep import Work
from emserve.search.work import last_round, next_round

PIECES_AT_ONCE = 128

NO_RESULT = Notice(
    "no_finite_start",
    "No start had a finite likelihood. Look for columns that are functions of each other, for extreme values, "
    "or for an init under which the data is impossible.",
)
OUT_OF_TIME = Notice(
    "not_converged", "The fit reached max_seconds and ended with the best so far. Raise options.max_seconds."
)


def record_result(
    context: FitContext, state: FitState, work: Work | Piece, result: CandidateResult | None
) -> tuple[FitState, Records]:
    """Take in finished work. Only a refinement has a `result`, and then only if some start was finite."""
    if isinstance(work, Screening):
        return replace(state, search=state.search.after_screening(work)), Records()
    if isinstance(work, Piece):
        found = () if work.value is None else ((work.number, work.value),)
        return replace(state, results=state.results + found), Records()

    finding = None
    if result:
        finding = Finding(result.score, result.gain, result.n, result.theta, result.rare_rows, result.notices)
    search, is_kept = state.search.after_refinement(context, work, finding)
    state = replace(state, search=search)
    if not is_kept:
        return state, Records()
    if result and context.plan.options.likelihood_ratio_test:
        others = (each for each in state.candidates if each.candidate != work.candidate)
        state = replace(state, candidates=(*others, replace(_without_memory(result), rare_rows=None)))
    if result and search.winner and search.winner.candidate == work.candidate:
        state = replace(state, best=result, leader=progress.leading_row(work))
    if result:
        return state, Records(candidates=[candidate_record(_without_memory(result))])
    record = record_without_model(work.number, {"model": context.model_of(work.candidate)}, [NO_RESULT])
    return state, Records(candidates=[record])


def _without_memory(result: CandidateResult) -> CandidateResult:
    """Only the winner can be updated, and it is stored again when the fit ends."""
    return replace(result, document=replace(result.document, memory=None))


def schedule_next(
    context: FitContext, state: FitState, out_of_time: bool = False
) -> tuple[FitState, Records]:
    """Hand out the next round, once the last has ended. A new attempt is left for the caller to begin."""
    if out_of_time:
        # Work under way winds up, and no other begins.
        is_search = state.stage == "search"
        started = {place: each for place, each in state.work.items() if is_search and each.stage != "new"}
        dropped_some = is_search and len(started) < len(state.work)
        state = replace(state, work=started, cut_short=state.cut_short or dropped_some)
    if state.stage == "search" and not state.work:
        before = state.search.attempt
        state = _with_next_round(context, state, out_of_time)
        if state.search.attempt.cause_for_prior != before.cause_for_prior:
            # Results without the prior cannot be compared with those to come.
            return replace(state, best=None, candidates=(), leader=None), Records(supersede=True)
        if state.search.attempt.number != before.number:
            return state, Records()
    if state.work:
        return state, Records()
    if state.best is None:
        raise FitFailed(NO_RESULT.code, NO_RESULT.detail)
    return _analyse(context, state, out_of_time)


def _analyse(context: FitContext, state: FitState, out_of_time: bool) -> tuple[FitState, Records]:
    """Hand out more pieces of the current analysis, or else end this stage and enter the next."""
    if state.stage == "search":
        best = _with_inherited_names(context, _with_search_warnings(context, state))
        others = []
    else:
        analysis = ANALYSES[state.stage]
        n_known = analysis.n_pieces(context, state)
        last = min(state.n_pieces + PIECES_AT_ONCE, n_known)
        if state.n_pieces < last and not out_of_time:
            pieces = [analysis.piece(context, state, number) for number in range(state.n_pieces, last)]
            return replace(
                state, work=dict(enumerate(pieces)), n_pieces=last, n_pieces_known=n_known
            ), Records()
        results = [result for _, result in sorted(state.results, key=lambda pair: pair[0])]
        best = analysis.finish(context, state, results)
        others = analysis.others(context, state)
    family = context.family(best.candidate)
    asked = [name for name, analysis in ANALYSES.items() if analysis.n_passes(context.plan, family)]
    stages = ["search", *asked, "done"]
    state = replace(state, stage=stages[stages.index(state.stage) + 1], best=best, n_pieces=0, results=())
    changed = [each for each in others if each.number != best.number]
    if state.stage == "done":
        changed.append(best)
    return state, Records(candidates=[candidate_record(each) for each in changed])


def _with_next_round(context: FitContext, state: FitState, out_of_time: bool) -> FitState:
    if not out_of_time:
        search, work = next_round(context, state.search)
    elif last := last_round(context, state.search):
        search, work = last
        state = replace(state, cut_short=True)
    else:
        return state
    return replace(state, search=search, work=dict(enumerate(work)))


def _with_inherited_names(context: FitContext, best: CandidateResult) -> CandidateResult:
    document = inherit_class_names(best.document, context.plan.class_names)
    if document.class_names is None:
        return best
    return replace(best, document=document, figures=best.figures | {"class_names": document.class_names})


def _with_search_warnings(context: FitContext, state: FitState) -> CandidateResult:
    """The winner, with the warnings that only the whole search can give."""
    best = state.winner
    notices = [*best.notices, *selection_warnings(context, state.search.ranked, best)]
    figures = best.figures
    if figures["stop_reason"] == "max_seconds" or state.cut_short:
        figures = {**figures, "converged": False, "stop_reason": "max_seconds"}
        notices.append(OUT_OF_TIME)
    return replace(best, notices=notices, figures=figures)
