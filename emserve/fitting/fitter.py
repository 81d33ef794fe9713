"""RunBatch a plan in rounds of tasks. A task is a pure piece of work, which any worker can do or do again.

A task either advances whole subfits for a while, or sums some blocks for one pass of one subfit (a shard).
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, lru_cache
from itertools import pairwise
from math import inf
from pathlib import Path
from time import perf_counter
from typing import Any, Self

import numpy as np

from emserve.blocks.rows import open_source
from emserve.blocks.source import Source
from emserve.em.convergence import EMOptions
from emserve.em.parameters import flatten, is_complete, unflatten
from emserve.em.state import Stop
from emserve.errors import Notice
from emserve.fitting import progress
from emserve.fitting.e_step import Passes
from emserve.fitting.plan import Plan
from emserve.fitting.records import Records
from emserve.fitting.result import build_result
from emserve.fitting.snapshots import snapshot_header
from emserve.fitting.state import FitState, Subfit, record_result, schedule_next
from emserve.numerics import reduction
from emserve.numerics.arrays import Sums
from emserve.numerics.cancellation import Check, cancellable_by
from emserve.numerics.reduction import Subtree
from emserve.numerics.threads import Threads, single_threaded_blas
from emserve.search.budget import plain_budget, search_budget
from emserve.search.candidate import Pass, Searcher
from emserve.search.multistart import Multistart
from emserve.search.ranking import is_nondegenerate
from emserve.search.selection import Candidate
from emserve.tables.table import Table

LOCAL_SLICE = 0.1  # seconds
SHARED_SLICE = 1.0  # long enough to pay for a round of messages
SHARDING_PAYS = 1e9  # nanoseconds a pass
LONGEST_TASK = 3e9


@dataclass(frozen=True)
class TimeSlice:
    subfits: tuple[Subfit, ...]
    clock: float  # the fit's computing time so far
    seconds: float


@dataclass(frozen=True)
class SliceResult:
    subfits: tuple[Subfit, ...]  # those that moved
    records: Records
    seconds: float


@dataclass(frozen=True)
class Shard:
    choice: Candidate
    replicate: int | None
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
    # Freeing one large array raises glibc's thresholds, so that a block's temporaries stay in the point_mass
    # instead of being mapped, and faulted in page by page, on every pass.
    np.empty(30 * 2**20, np.uint8)


class Fitter:
    def __init__(self, plan: Plan, table: Table, cache_dir: Path | None, threads: int) -> None:
        _tune_process()
        self._plan, self._table, self._cache_dir = plan, table, cache_dir
        self._threads = Threads(plan.options.threads or threads)
        self._family = lru_cache(maxsize=32)(plan.build)
        self._passes = lru_cache(maxsize=1)(self._open_passes)
        self._searcher = lru_cache(maxsize=1)(self._open_searcher)

    def __enter__(self) -> Self:
        single_threaded_blas.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        self._threads.close()
        single_threaded_blas.__exit__()
        self._passes.cache_clear()
        self._searcher.cache_clear()
        self.__dict__.pop("_source", None)

    @cached_property
    def _source(self) -> Source:
        return open_source(self._table, self._plan.layout, self._plan.spec.unit, True, self._cache_dir)

    def _open_passes(self, choice: Candidate, replicate: int | None) -> Passes:
        resampling = None if replicate is None else (self._plan.options.seed, replicate)
        return Passes(self._family(choice), self._source, self._threads, resampling)

    def _open_searcher(self, choice: Candidate, light: bool) -> Searcher:
        options, family = self._plan.options, self._family(choice)
        given, n_starts = family.parse(self._plan.init), options.n_starts
        if is_complete(family.specs, given) or (family.unimodal and n_starts is None):
            budget = plain_budget(1)
        elif n_starts is not None and (n_starts == 1 or options.tol == 0):
            budget = plain_budget(n_starts)
        else:
            budget = search_budget(family, self._table.n_rows, n_starts, light)
        passes = self._passes(choice, None)
        rules = EMOptions(options.max_iter, options.tol, options.accelerate)
        return Searcher(
            Multistart(family, rules, budget, options.seed, passes.sample, given), passes.sample_is_whole
        )

    def begin(self) -> FitState:
        return schedule_next(self._plan, FitState())[0]

    def next_tasks(self, state: FitState, workers: int = 1) -> list[TimeSlice] | list[Shard]:
        if not state.subfits:
            return []
        subfit = state.subfits[0]
        if (n_shards := self._n_shards(subfit, workers)) > 1:
            asked = self._searcher(subfit.choice, subfit.light).next_pass(subfit.search)
            n_blocks = self._passes(subfit.choice, _replicate(subfit)).n_blocks
            edges = [n_blocks * index // n_shards for index in range(n_shards + 1)]
            return [Shard(subfit.choice, _replicate(subfit), asked, *pair) for pair in pairwise(edges)]
        # Only a fit that has already shown itself slow is worth spreading.
        count = min(workers, len(state.subfits)) if state.seconds > SHARED_SLICE / 2 else 1
        seconds = LOCAL_SLICE if count == 1 else SHARED_SLICE
        return [TimeSlice(state.subfits[index::count], state.seconds, seconds) for index in range(count)]

    def _n_shards(self, subfit: Subfit, workers: int) -> int:
        if subfit.search.stage not in ("trace", "describe"):
            return 1
        wanted = self._plan.options.shards
        if wanted is None:
            cost = self._family(subfit.choice).cost.row * self._table.n_rows / self._threads.count
            # Even a lone worker splits a very long pass, since other fits get their turn between tasks.
            wanted = max(workers, min(int(cost / LONGEST_TASK), 1024)) if cost >= SHARDING_PAYS else 1
        return (
            wanted if wanted == 1 else min(wanted, self._passes(subfit.choice, _replicate(subfit)).n_blocks)
        )

    def compute(self, task: TimeSlice | Shard, check: Check = lambda: None) -> SliceResult | ShardResult:
        started = perf_counter()
        with np.errstate(all="ignore"), cancellable_by(check):
            if isinstance(task, TimeSlice):
                return self._advance_subfits(task)
            passes = self._passes(task.choice, task.replicate)
            return ShardResult(
                passes.subtrees(task.asked, range(task.first, task.stop)), perf_counter() - started
            )

    def _advance_subfits(self, task: TimeSlice) -> SliceResult:
        started, records, moved = perf_counter(), Records(), []
        time_limit = self._plan.options.max_seconds or inf
        for subfit in task.subfits:
            before, searcher = subfit, self._searcher(subfit.choice, subfit.light)
            pausing = False
            while subfit.search.stage != "done" and not pausing:
                if task.clock + perf_counter() - started >= time_limit:
                    subfit = replace(subfit, search=replace(subfit.search, out_of_time=True))
                if subfit.search.stage == "new":
                    subfit = replace(subfit, search=searcher.begin(subfit.search))
                else:
                    sums = self._passes(subfit.choice, _replicate(subfit)).total(
                        searcher.next_pass(subfit.search)
                    )
                    subfit = self._advance(subfit, sums, records, task.clock + perf_counter() - started)
                # A pass that may be worth sharding is left for `next_tasks` to place.
                pausing = perf_counter() - started >= task.seconds or self._n_shards(subfit, workers=2) > 1
            moved.append(self._record_runs(before, subfit, records))
            if pausing or subfit.search.out_of_time:
                break
        return SliceResult(tuple(moved), records, perf_counter() - started)

    def _advance(self, subfit: Subfit, sums: Sums, records: Records, clock: float) -> Subfit:
        search, steps = self._searcher(subfit.choice, subfit.light).advance(subfit.search, sums)
        if steps is not None and not search.is_replicate:
            records.add_steps(steps, snapshot_header(self._plan, subfit.choice), clock)
        return replace(subfit, search=search)

    def _record_runs(self, before: Subfit, subfit: Subfit, records: Records) -> Subfit:
        """Record where a subfit's runs stand, and if it has finished, attach what it found."""
        search = subfit.search
        if search.is_replicate:
            return subfit
        records.add_runs(before.search, search, subfit.number, snapshot_header(self._plan, subfit.choice))
        if search.stage != "done":
            return subfit
        finding = build_result(
            self._plan, subfit.choice, self._searcher(subfit.choice, subfit.light), search, self._source
        )
        return replace(subfit, finding=finding)

    def reduce(
        self, state: FitState, results: Sequence[SliceResult | ShardResult]
    ) -> tuple[FitState, Records]:
        seconds = state.seconds + sum(result.seconds for result in results)
        out_of_time = seconds >= (self._plan.options.max_seconds or inf)
        with np.errstate(all="ignore"):
            moved, records = self._moved(state, results, seconds, out_of_time)
            subfits = [moved.get(subfit.number, subfit) for subfit in state.subfits]
            state = replace(
                state,
                subfits=tuple(subfit for subfit in subfits if subfit.search.stage != "done"),
                seconds=seconds,
            )
            for subfit in subfits:
                if subfit.search.stage == "done":
                    state, noted = record_result(self._plan, state, self._with_estimate(state, subfit))
                    records += noted
                    if subfit.finding and state.best is subfit.finding:
                        state = replace(state, leader=progress.leading_row(subfit))
            state, noted = schedule_next(self._plan, state, out_of_time)
        fraction = max(state.fraction, progress.fraction(self._plan, state))
        return replace(state, fraction=fraction), records + noted

    def _moved(
        self, state: FitState, results: Sequence[SliceResult | ShardResult], seconds: float, out_of_time: bool
    ) -> tuple[dict[int, Subfit], Records]:
        if slices := [result for result in results if isinstance(result, SliceResult)]:
            moved = {subfit.number: subfit for result in slices for subfit in result.subfits}
            return moved, sum((result.records for result in slices), Records())
        before, records = state.subfits[0], Records()
        sums = reduction.total(
            tree for result in results if isinstance(result, ShardResult) for tree in result.subtrees
        )
        subfit = self._advance(
            replace(before, search=replace(before.search, out_of_time=out_of_time)), sums, records, seconds
        )
        return {subfit.number: self._record_runs(before, subfit, records)}, records

    def _with_estimate(self, state: FitState, subfit: Subfit) -> Subfit:
        """A replicate counts if it converged, and is no more degenerate than the winner."""
        finished, family = subfit.search.finished, self._family(subfit.choice)
        if not (subfit.search.is_replicate and state.best and finished):
            return subfit
        converged = finished.stop[0] == (Stop.CONVERGED if self._plan.options.tol else Stop.MAX_ITER)
        if not converged or (state.best.sound and not is_nondegenerate(family, finished)[0]):
            return subfit
        estimate, reference = (
            unflatten(family.specs, point) for point in (finished.current.theta, state.best.theta)
        )
        return replace(subfit, estimate=flatten(family.specs, family.align(estimate, reference)))

    def progress(self, state: FitState) -> dict[str, Any]:
        return {
            "fraction": state.fraction,
            "stage": progress.stage(self._plan, state),
            **progress.leader(state),
        }

    def outcome(self, state: FitState) -> Outcome:
        best = state.best
        assert state.stage == "done" and best is not None
        result = {**best.result, "parameters": best.document["parameters"]}
        return Outcome(result, best.notices, best.run, state.winner.candidate)


def _replicate(subfit: Subfit) -> int | None:
    return subfit.number if subfit.search.is_replicate else None
