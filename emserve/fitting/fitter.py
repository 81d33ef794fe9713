"""Runs a plan in rounds of tasks. A task is a pure piece of work, which any worker can do or do again.

A task is either a time slice, which advances some of the round's work for a while, or a shard of one pass.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import pairwise
from math import inf
from pathlib import Path
from time import perf_counter
from typing import Any, Self

import numpy as np

from emserve.blocks.rows import open_source
from emserve.em.state import TraceRows
from emserve.errors import Notice
from emserve.fitting import progress
from emserve.fitting.analyses import ANALYSES
from emserve.fitting.context import FitContext
from emserve.fitting.plan import Plan
from emserve.fitting.records import Records
from emserve.fitting.result import CandidateResult, build_result
from emserve.fitting.schedule import record_result, schedule_next
from emserve.fitting.snapshots import snapshot_header
from emserve.fitting.state import FitState, Piece
from emserve.model.passes import Pass
from emserve.model.selection import Candidate
from emserve.numerics import reduction
from emserve.numerics.cancellation import Check, cancellable_by
from emserve.numerics.reduction import Subtree
from emserve.numerics.threads import Threads, single_threaded_blas
from emserve.search import refinement
from emserve.search.context import Attempt
from emserve.search.refinement import Refinement
from emserve.search.sweep import Work
from emserve.search.work import step, whole_pass
from emserve.tables.table import Table

LOCAL_SLICE = 0.1  # seconds
SHARED_SLICE = 1.0  # long enough to pay for a round of messages
SHARDING_PAYS = 1e9  # nanoseconds a pass
LONGEST_TASK = 3e9
ESTIMATE_EVERY = 0.2  # seconds of computing


@dataclass(frozen=True)
class TimeSlice:
    attempt: Attempt
    work: dict[int, Work | Piece]
    clock: float  # the fit's computing time so far
    seconds: float


@dataclass(frozen=True)
class SliceResult:
    work: dict[int, Work | Piece]  # that moved
    results: dict[int, CandidateResult | None]  # of the refinements among it that are done
    records: Records
    seconds: float


@dataclass(frozen=True)
class Shard:
    attempt: Attempt
    candidate: Candidate
    asked: Pass
    first: int
    stop: int


@dataclass(frozen=True)
class ShardResult:
    subtrees: list[Subtree]
    seconds: float


@dataclass(frozen=True)
class Outcome:
    result: dict[str, Any]
    warnings: list[Notice]
    run: int
    candidate: int


@cache
def _tune_process() -> None:
    # Freeing one large array raises glibc's thresholds, so that a block's temporaries stay in the heap
    # instead of being mapped, and faulted in page by page, on every pass.
    np.empty(30 * 2**20, np.uint8)


class Fitter:
    context_type = FitContext

    def __init__(self, plan: Plan, table: Table, cache_dir: Path | None, threads: int) -> None:
        _tune_process()
        self._plan = plan
        self._n_rows = table.n_rows
        self._threads = Threads(plan.options.threads or threads)
        self._time_limit = plan.options.max_seconds or inf
        self._source: Any = cache(partial(open_source, table, plan.layout, plan.spec.unit, True, cache_dir))
        self._last_context: FitContext | None = None

    def __enter__(self) -> Self:
        single_threaded_blas.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        self._threads.close()
        single_threaded_blas.__exit__()
        self._close_context()
        self._source.cache_clear()

    def _close_context(self) -> None:
        """Its caches refer back to it, so its blocks would otherwise wait for the garbage collector."""
        if self._last_context:
            vars(self._last_context).clear()
        self._last_context = None

    def context(self, attempt: Attempt) -> FitContext:
        if self._last_context is None or self._last_context.attempt.number != attempt.number:
            self._close_context()
            self._last_context = self.context_type(
                self._plan, attempt, self._n_rows, self._source, self._threads
            )
        return self._last_context

    def end_soon(self) -> None:
        """As if `max_seconds` had been reached."""
        self._time_limit = 0.0

    def begin(self) -> FitState:
        return self._scheduled(FitState(seconds_remaining=self._plan.seconds), out_of_time=False)[0]

    def _scheduled(self, state: FitState, out_of_time: bool) -> tuple[FitState, Records]:
        records = Records()
        while True:
            state, more = schedule_next(self.context(state.search.attempt), state, out_of_time)
            records += more
            if state.work or state.stage == "done":
                return state, records

    def next_tasks(self, state: FitState, workers: int = 1) -> list[TimeSlice] | list[Shard]:
        if not (items := list(state.work.items())):
            return []
        attempt = state.search.attempt
        if shards := self._shards(self.context(attempt), items[0][1], workers):
            return shards
        # Only a fit that has already shown itself slow is worth spreading.
        is_slow = state.seconds > SHARED_SLICE / 2 and (state.seconds_remaining or inf) > SHARED_SLICE
        count = min(workers, len(items)) if is_slow else 1
        seconds = LOCAL_SLICE if count == 1 else SHARED_SLICE
        return [TimeSlice(attempt, dict(items[i::count]), state.seconds, seconds) for i in range(count)]

    def _shards(self, context: FitContext, work: Work | Piece, workers: int) -> list[Shard]:
        """The work's next pass in parts, if it is worth splitting."""
        if not (isinstance(work, Refinement) and (asked := whole_pass(work))):
            return []
        if (count := self._plan.options.shards) is None:
            cost = context.family(work.candidate).cost.row * self._n_rows / self._threads.count
            # Even a lone worker splits a very long pass, since other fits get their turn between tasks.
            count = max(workers, min(int(cost / LONGEST_TASK), 1024)) if cost >= SHARDING_PAYS else 1
        if count == 1 or (n_blocks := context.passes(work.candidate, None).n_blocks) == 1:
            return []
        count = min(count, n_blocks)
        edges = [n_blocks * index // count for index in range(count + 1)]
        return [Shard(context.attempt, work.candidate, asked, *pair) for pair in pairwise(edges)]

    def compute(self, task: TimeSlice | Shard, check: Check = lambda: None) -> SliceResult | ShardResult:
        started = perf_counter()
        context = self.context(task.attempt)
        with np.errstate(all="ignore"), cancellable_by(check):
            if isinstance(task, TimeSlice):
                return self._run_slice(context, task)
            subtrees = context.passes(task.candidate, None).subtrees(task.asked, range(task.first, task.stop))
            return ShardResult(subtrees, perf_counter() - started)

    def _run_slice(self, context: FitContext, task: TimeSlice) -> SliceResult:
        started = perf_counter()
        moved = SliceResult({}, {}, Records(), 0.0)
        for place, before in task.work.items():
            work = before
            is_pausing = False
            while work.stage != "done" and not is_pausing:
                if task.clock + perf_counter() - started >= self._time_limit:
                    work = replace(work, out_of_time=True)
                if isinstance(work, Piece):
                    work = ANALYSES[work.analysis].step(context, work)
                else:
                    work, rows = step(context, work)
                    self._record_steps(moved, work, rows, task.clock + perf_counter() - started)
                # A pass that may be worth sharding is left for `next_tasks` to place.
                is_pausing = perf_counter() - started >= task.seconds or bool(
                    self._shards(context, work, workers=2)
                )
            self._record_work(context, moved, place, before, work)
            if is_pausing or work.out_of_time:
                break
        return replace(moved, seconds=perf_counter() - started)

    def _join_shards(
        self, context: FitContext, state: FitState, shards: list[ShardResult], clock: float
    ) -> SliceResult:
        """What a time slice would have given, had it made this one pass."""
        place, before = next(iter(state.work.items()))
        assert isinstance(before, Refinement)
        sums = reduction.total(tree for each in shards for tree in each.subtrees)
        work, rows = refinement.advance(context, replace(before, out_of_time=clock >= self._time_limit), sums)
        moved = SliceResult({}, {}, Records(), 0.0)
        self._record_steps(moved, work, rows, clock)
        self._record_work(context, moved, place, before, work)
        return moved

    def _record_steps(self, moved: SliceResult, work: Work, rows: TraceRows | None, clock: float) -> None:
        if rows is not None and isinstance(work, Refinement):
            moved.records.add_steps(rows, snapshot_header(self._plan, work.candidate), clock)

    def _record_work(
        self, context: FitContext, moved: SliceResult, place: int, before: Work | Piece, work: Work | Piece
    ) -> None:
        moved.work[place] = work
        if isinstance(work, Refinement) and isinstance(before, Refinement):
            if work.purpose == "traced":
                moved.records.add_runs(before, work, snapshot_header(self._plan, work.candidate))
            if work.stage == "done":
                moved.results[place] = build_result(context, work)

    def reduce(
        self, state: FitState, results: Sequence[SliceResult | ShardResult]
    ) -> tuple[FitState, Records]:
        context = self.context(state.search.attempt)
        earlier = state.seconds
        seconds = earlier + sum(result.seconds for result in results)
        slices = [result for result in results if isinstance(result, SliceResult)]
        with np.errstate(all="ignore"):
            if shards := [result for result in results if isinstance(result, ShardResult)]:
                slices = [self._join_shards(context, state, shards, seconds)]
            records = sum((each.records for each in slices), Records())
            work = state.work | {place: item for each in slices for place, item in each.work.items()}
            found = {place: result for each in slices for place, result in each.results.items()}
            going = {place: item for place, item in work.items() if item.stage != "done"}
            state = replace(state, work=going, seconds=seconds)
            for place in sorted(work.keys() - going.keys()):
                state, more = record_result(context, state, work[place], found.get(place))
                records += more
            state, more = self._scheduled(state, out_of_time=seconds >= self._time_limit)
        if state.stage == "done":
            state = replace(state, fraction=1.0, seconds_remaining=0.0)
        elif seconds // ESTIMATE_EVERY > earlier // ESTIMATE_EVERY:
            state = self._with_estimates(state, n_workers=len(results))
        return state, records + more

    def _with_estimates(self, state: FitState, n_workers: int) -> FitState:
        """The cost model says what share of the work is done, and the clock corrects its scale."""
        done, total = progress.work_done(
            self._plan, state, self._n_rows, self.context(state.search.attempt).family
        )
        remaining = (total - done) * (state.seconds + 0.05 * total) / (done + 0.05 * total)
        remaining = min(remaining, max(self._time_limit - state.seconds, 0))
        fraction = max(state.fraction, min(state.seconds / (state.seconds + remaining), 0.99))
        return replace(state, fraction=fraction, seconds_remaining=round(remaining / n_workers, 1))

    def progress(self, state: FitState) -> dict[str, Any]:
        return {
            "fraction": state.fraction,
            "stage": progress.stage(self._plan, state),
            "seconds_remaining": state.seconds_remaining,
            **progress.leader(state),
        }

    def outcome(self, state: FitState) -> Outcome:
        best = state.best
        assert state.stage == "done" and best is not None and best.run is not None
        return Outcome(
            {**best.figures, "parameters": best.document.parameters}, best.notices, best.run, best.number
        )
