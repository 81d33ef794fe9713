"""Runs a plan that has groups: the pooled model's rounds, and then rounds of pieces that any worker can advance.

Which groups a piece has follows from the data alone, and totals are added in the pieces' order. So a result does not
depend on how the work was shared.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import inf
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np

from emserve.errors import Decision, FitFailed, InvalidRequest, Notice
from emserve.fitting.analyses.calibration import NUMERICAL_ERRORS
from emserve.fitting.fitter import LOCAL_SLICE, SHARED_SLICE, Fitter, Outcome
from emserve.fitting.groups.batch import BatchResult, fit_together
from emserve.fitting.groups.context import GroupResult, GroupsContext
from emserve.fitting.groups.cost import MOST_GROUPS, batch_size
from emserve.fitting.groups.data import TrainingGroups
from emserve.fitting.groups.own_fit import FoundStart, InnerFit, OwnFit
from emserve.fitting.groups.planning import POOLED_SIZES, POOLED_TOL
from emserve.fitting.groups.totals import LOG_LIKELIHOOD, Totals
from emserve.fitting.plan import Plan
from emserve.fitting.progress import NO_LEADER
from emserve.fitting.records import Record, Records
from emserve.fitting.result import CandidateResult
from emserve.fitting.schedule import OUT_OF_TIME, PIECES_AT_ONCE
from emserve.fitting.state import FitState
from emserve.fitting.updates.groups import EarlierGroups
from emserve.numerics.cancellation import Check, cancellable_by
from emserve.search.refinement import PRUNE_INTERVAL
from emserve.tables.table import Table

POOLED_SHARE = 0.2  # of the progress, and of max_seconds
POOLED_STOPPED_SOONER = Decision(
    "pooled_tolerance",
    f"The pooled model converged slowly, so it stopped at a tolerance of {POOLED_TOL:g}. The groups' own models "
    "have the default. Name options.tol to hold both to it.",
    "options.tol",
)
POOLED_KEPT_SMALL = Decision(
    "pooled_size",
    f"The pooled model tried only the {POOLED_SIZES} smallest sizes, and has the largest of them. Each group chose "
    "among all sizes. List sizes in model.n_components to try the same ones for both.",
    "model.n_components",
)


@dataclass(frozen=True)
class GroupPiece:
    ranks: tuple[int, ...]  # of its groups that have no result yet
    is_batch: bool  # they are yet to be run together. Any that this leaves get fits of their own, in turn
    progress: InnerFit | None = None  # of the first group's own fit
    totals: Totals = field(default_factory=Totals)
    starts: dict[int, FoundStart] = field(default_factory=dict)  # by rank, for those fits


@dataclass(frozen=True)
class GroupsState:
    pooled: CandidateResult
    run: int  # the number of the groups' summed run
    seconds: float
    seconds_before: float  # the groups
    n_handed_out: int = 0  # groups
    work: dict[int, GroupPiece] = field(default_factory=dict)  # this round's, with those that are done
    totals: Totals = field(default_factory=Totals)  # of earlier rounds
    cut_short: bool = False


@dataclass(frozen=True)
class GroupSlice:
    pooled: CandidateResult
    work: dict[int, GroupPiece]
    clock: float
    seconds: float


@dataclass(frozen=True)
class GroupSliceResult:
    work: dict[int, GroupPiece]
    rows: list[Record]
    seconds: float
    cut_short: bool


class GroupFitter(Fitter):
    def __init__(self, plan: Plan, table: Table, cache_dir: Path | None, threads: int) -> None:
        super().__init__(plan, table, cache_dir, threads)
        self._table = table
        self._cache_dir = cache_dir
        self._whole_time_limit = self._time_limit
        self._time_limit *= POOLED_SHARE
        self._groups_context: GroupsContext | None = None
        self._own_fit: OwnFit | None = None

    def __exit__(self, *details: object) -> None:
        self._close_own_fit()
        super().__exit__(*details)

    def _close_own_fit(self) -> None:
        if self._own_fit:
            self._own_fit.resources.close()
        self._own_fit = None

    @cached_property
    def _groups(self) -> TrainingGroups:
        assert self._plan.spec.group_column is not None
        earlier = EarlierGroups(self._plan.retained).names
        return TrainingGroups(self._table, self._plan.spec.group_column, self._cache_dir, earlier)

    def _context_of_groups(self, pooled: CandidateResult) -> GroupsContext:
        if self._groups_context is None:
            self._close_context()
            self._source.cache_clear()
            self._groups_context = GroupsContext(self._plan, self._groups, pooled, self._threads)
        return self._groups_context

    def next_tasks(self, state: Any, workers: int = 1) -> list[Any]:
        if isinstance(state, FitState):
            return super().next_tasks(state, workers)
        items = [(place, piece) for place, piece in state.work.items() if piece.ranks]
        count = min(workers if state.seconds > SHARED_SLICE / 2 else 1, len(items))
        seconds = LOCAL_SLICE if count == 1 else SHARED_SLICE
        return [GroupSlice(state.pooled, dict(items[i::count]), state.seconds, seconds) for i in range(count)]

    def compute(self, task: Any, check: Check = lambda: None) -> Any:
        if not isinstance(task, GroupSlice):
            return super().compute(task, check)
        started = perf_counter()
        context = self._context_of_groups(task.pooled)
        moved: dict[int, GroupPiece] = {}
        rows: list[Record] = []
        out_of_time = False
        with np.errstate(all="ignore"), cancellable_by(check):
            for place, piece in task.work.items():
                while piece.ranks and not (moved and perf_counter() - started >= task.seconds):
                    check()
                    out_of_time = task.clock + perf_counter() - started >= self._whole_time_limit
                    piece, results = self._step(context, piece, out_of_time)
                    totals = sum((each.totals for each in results), piece.totals)
                    piece = moved[place] = replace(piece, totals=totals)
                    rows += [each.row for each in results]
        return GroupSliceResult(moved, rows, perf_counter() - started, out_of_time)

    def _step(
        self, context: GroupsContext, piece: GroupPiece, out_of_time: bool
    ) -> tuple[GroupPiece, list[GroupResult]]:
        if piece.ranks[0] >= len(self._groups):
            return replace(piece, ranks=()), [context.unchanged(rank, []) for rank in piece.ranks]
        if piece.is_batch and not out_of_time:
            found = BatchResult()
            # Fits of their own will find the cause, and the group that has it.
            with suppress(InvalidRequest, FitFailed, *NUMERICAL_ERRORS):
                found = fit_together(context, piece.ranks)
            left = tuple(rank for rank in piece.ranks if rank not in found.results)
            return replace(piece, ranks=left, is_batch=False, starts=found.starts), list(
                found.results.values()
            )
        if self._own_fit is None or self._own_fit.rank != piece.ranks[0]:
            self._close_own_fit()
            self._own_fit = OwnFit(context, piece.ranks[0], piece.starts.get(piece.ranks[0]))
        reached = self._own_fit.step(piece.progress, out_of_time)
        if isinstance(reached, InnerFit):
            return replace(piece, progress=reached), []
        return replace(piece, ranks=piece.ranks[1:], progress=None), [reached]

    def reduce(self, state: Any, results: Sequence[Any]) -> tuple[Any, Records]:
        if isinstance(state, FitState):
            state, records = super().reduce(state, results)
            if state.stage != "done":
                return state, records
            begun = GroupsState(state.winner, state.search.n_runs, state.seconds, state.seconds)
            return self._begin_groups(begun), records
        state = replace(
            state,
            work=state.work | {place: piece for each in results for place, piece in each.work.items()},
            seconds=state.seconds + sum(each.seconds for each in results),
            cut_short=state.cut_short or any(each.cut_short for each in results),
        )
        records = Records(groups=[row for each in results for row in each.rows])
        if not any(piece.ranks for piece in state.work.values()):
            state = self._with_next_round(state)
        if not state.work:
            records += state.totals.records(state.run, state.pooled.number, state.seconds)
        return state, records

    def _begin_groups(self, state: GroupsState) -> Any:
        return self._with_next_round(state)

    def _with_next_round(self, state: GroupsState) -> GroupsState:
        totals = sum((state.work[place].totals for place in sorted(state.work)), state.totals)
        family = self._plan.build(self._context_of_groups(state.pooled).pooled.candidate)
        first = state.n_handed_out
        work: list[GroupPiece] = []
        n_groups = len(self._groups.names)
        while first < n_groups and len(work) < PIECES_AT_ONCE:
            count = min(MOST_GROUPS, n_groups - first)  # of those without rows
            if first < len(self._groups):
                count = batch_size(self._plan, family, int(self._groups.sizes[first]))
                count = min(count, len(self._groups) - first)
            work.append(GroupPiece(tuple(range(first, first + max(count, 1))), is_batch=count > 0))
            first += len(work[-1].ranks)
        return replace(state, n_handed_out=first, work=dict(enumerate(work)), totals=totals)

    def progress(self, state: Any) -> dict[str, Any]:
        if isinstance(state, FitState):
            found = super().progress(state)
            return found | {"fraction": POOLED_SHARE * found["fraction"], "seconds_remaining": None}
        n_done = state.totals.n_groups + sum(piece.totals.n_groups for piece in state.work.values())
        share = n_done / self._plan.n_groups
        remaining = (state.seconds - state.seconds_before) * (1 - share) / share if share else inf
        found = {
            "fraction": POOLED_SHARE + (1 - POOLED_SHARE) * share,
            "stage": "groups" if state.work else "done",
            "seconds_remaining": round(remaining, 1) if share else None,
            **NO_LEADER,
        }
        if state.work:
            return found
        last = state.totals.trace[-1].tolist()
        return found | {
            "run": state.run,
            "iteration": len(state.totals.trace) - 1,
            "elbo": last[0] + last[1],
            "log_likelihood": last[LOG_LIKELIHOOD],
        }

    def outcome(self, state: Any) -> Outcome:
        pooled = state.pooled
        result = state.totals.figures(pooled.figures) | {
            "model": self._plan.model | self._plan.group_choices,
            "parameters": pooled.document.parameters,
        }
        notices = [*state.totals.fit_notices(), *map(_of_pooled_model, pooled.notices)]
        # A run's pace is first known after two intervals.
        if self._plan.search_options.slow_tol and pooled.figures["n_passes"] >= 2 * PRUNE_INTERVAL:
            notices.append(POOLED_STOPPED_SOONER)
        if self._plan.grid.sizes[-1] > self._plan.search_options.grid.sizes[-1] == pooled.candidate.k:
            notices.append(POOLED_KEPT_SMALL)
        if state.cut_short:
            result |= {"converged": False, "stop_reason": "max_seconds"}
            notices.append(OUT_OF_TIME)
        return Outcome(result, notices, state.run, pooled.number)


def _of_pooled_model(notice: Notice | Decision) -> Notice:
    return replace(notice, detail=f"In the pooled model: {notice.detail}")
