"""Runs a plan in rounds of parts. A part is a pure piece of work, which any worker can do or do again.

A part either advances whole jobs for a while, or sums some blocks for one pass of one job (a shard).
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
from threadpoolctl import threadpool_limits

from emserve.em import runs, summation
from emserve.em.arrays import Sums
from emserve.em.effort import plain_effort, search_effort
from emserve.em.exploration import Explorer
from emserve.em.interruption import Check, interruptible_by
from emserve.em.loop import Rules
from emserve.em.search import Pass, Searcher
from emserve.em.selection import Choice
from emserve.em.slots import flatten, is_complete, unflatten
from emserve.em.summation import Subtree, Threads
from emserve.errors import Notice
from emserve.fitting import campaign, progress
from emserve.fitting.campaign import Job, State
from emserve.fitting.findings import conclude
from emserve.fitting.passes import Passes
from emserve.fitting.plan import Plan
from emserve.fitting.records import Records
from emserve.fitting.row_source import open_source
from emserve.fitting.snapshots import snapshot_header
from emserve.fitting.source import Source
from emserve.tables.table import Table

LOCAL_SLICE = 0.1  # seconds
SHARED_SLICE = 1.0  # long enough to pay for a round of messages
SHARDING_PAYS = 1e9  # nanoseconds a pass
LONGEST_PART = 3e9


@dataclass(frozen=True)
class Slice:
    jobs: tuple[Job, ...]
    clock: float  # the fit's computing time so far
    seconds: float


@dataclass(frozen=True)
class Sliced:
    jobs: tuple[Job, ...]  # those that moved
    records: Records
    seconds: float


@dataclass(frozen=True)
class Shard:
    choice: Choice
    replicate: int | None
    asked: Pass
    first: int
    stop: int


@dataclass(frozen=True)
class Summed:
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
    # A pool over blocks scales; BLAS's own threads do not, and would make the bits depend on their number.
    threadpool_limits(1)
    # Freeing one large array raises glibc's thresholds, so that a block's temporaries stay in the heap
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
        return self

    def __exit__(self, *_: object) -> None:
        self._threads.close()
        self._passes.cache_clear()
        self._searcher.cache_clear()
        self.__dict__.pop("_source", None)

    @cached_property
    def _source(self) -> Source:
        return open_source(self._table, self._plan.layout, self._plan.spec.unit, True, self._cache_dir)

    def _open_passes(self, choice: Choice, replicate: int | None) -> Passes:
        resampling = None if replicate is None else (self._plan.options.seed, replicate)
        return Passes(self._family(choice), self._source, self._threads, resampling)

    def _open_searcher(self, choice: Choice, light: bool) -> Searcher:
        options, family = self._plan.options, self._family(choice)
        given, n_starts = family.parse(self._plan.init), options.n_starts
        if is_complete(family.slots, given) or (family.unimodal and n_starts is None):
            effort = plain_effort(1)
        elif n_starts is not None and (n_starts == 1 or options.tol == 0):
            effort = plain_effort(n_starts)
        else:
            effort = search_effort(family, self._table.n_rows, n_starts, light)
        passes = self._passes(choice, None)
        rules = Rules(options.max_iter, options.tol, options.accelerate)
        return Searcher(
            Explorer(family, rules, effort, options.seed, passes.sample, given), passes.sample_is_whole
        )

    def begin(self) -> State:
        return campaign.proceed(self._plan, State())[0]

    def next_parts(self, state: State, workers: int = 1) -> list[Slice] | list[Shard]:
        if not state.jobs:
            return []
        job = state.jobs[0]
        if (n_shards := self._n_shards(job, workers)) > 1:
            asked = self._searcher(job.choice, job.light).next_pass(job.search)
            n_blocks = self._passes(job.choice, _replicate(job)).n_blocks
            edges = [n_blocks * index // n_shards for index in range(n_shards + 1)]
            return [Shard(job.choice, _replicate(job), asked, *pair) for pair in pairwise(edges)]
        # Only a fit that has already shown itself slow is worth spreading.
        count = min(workers, len(state.jobs)) if state.seconds > SHARED_SLICE / 2 else 1
        seconds = LOCAL_SLICE if count == 1 else SHARED_SLICE
        return [Slice(state.jobs[index::count], state.seconds, seconds) for index in range(count)]

    def _n_shards(self, job: Job, workers: int) -> int:
        if job.search.stage not in ("climb", "describe"):
            return 1
        wanted = self._plan.options.shards
        if wanted is None:
            cost = self._family(job.choice).row_cost * self._table.n_rows / self._threads.count
            # Even a lone worker splits a very long pass, since other fits get their turn between parts.
            wanted = max(workers, min(int(cost / LONGEST_PART), 1024)) if cost >= SHARDING_PAYS else 1
        return wanted if wanted == 1 else min(wanted, self._passes(job.choice, _replicate(job)).n_blocks)

    def compute(self, part: Slice | Shard, check: Check = lambda: None) -> Sliced | Summed:
        started = perf_counter()
        with np.errstate(all="ignore"), interruptible_by(check):
            if isinstance(part, Slice):
                return self._advance_jobs(part)
            passes = self._passes(part.choice, part.replicate)
            return Summed(passes.subtrees(part.asked, range(part.first, part.stop)), perf_counter() - started)

    def _advance_jobs(self, part: Slice) -> Sliced:
        started, records, moved = perf_counter(), Records(), []
        time_limit = self._plan.options.max_seconds or inf
        for job in part.jobs:
            before, searcher = job, self._searcher(job.choice, job.light)
            pausing = False
            while job.search.stage != "done" and not pausing:
                if part.clock + perf_counter() - started >= time_limit:
                    job = replace(job, search=replace(job.search, hurried=True))
                if job.search.stage == "new":
                    job = replace(job, search=searcher.begin(job.search))
                else:
                    sums = self._passes(job.choice, _replicate(job)).total(searcher.next_pass(job.search))
                    job = self._advance(job, sums, records, part.clock + perf_counter() - started)
                # A pass that may be worth sharding is left for `next_parts` to place.
                pausing = perf_counter() - started >= part.seconds or self._n_shards(job, workers=2) > 1
            moved.append(self._noted(before, job, records))
            if pausing or job.search.hurried:
                break
        return Sliced(tuple(moved), records, perf_counter() - started)

    def _advance(self, job: Job, sums: Sums, records: Records, clock: float) -> Job:
        search, steps = self._searcher(job.choice, job.light).advance(job.search, sums)
        if steps is not None and not search.is_replicate:
            records.add_steps(steps, snapshot_header(self._plan, job.choice), clock)
        return replace(job, search=search)

    def _noted(self, before: Job, job: Job, records: Records) -> Job:
        """Record where a job's runs stand, and if it has ended, attach what it found."""
        search = job.search
        if search.is_replicate:
            return job
        records.add_runs(before.search, search, job.number, snapshot_header(self._plan, job.choice))
        if search.stage != "done":
            return job
        finding = conclude(
            self._plan, job.choice, self._searcher(job.choice, job.light), search, self._source
        )
        return replace(job, finding=finding)

    def reduce(self, state: State, results: Sequence[Sliced | Summed]) -> tuple[State, Records]:
        seconds = state.seconds + sum(result.seconds for result in results)
        out_of_time = seconds >= (self._plan.options.max_seconds or inf)
        with np.errstate(all="ignore"):
            moved, records = self._moved(state, results, seconds, out_of_time)
            jobs = [moved.get(job.number, job) for job in state.jobs]
            state = replace(
                state, jobs=tuple(job for job in jobs if job.search.stage != "done"), seconds=seconds
            )
            for job in jobs:
                if job.search.stage == "done":
                    state, noted = campaign.absorb(self._plan, state, self._with_estimate(state, job))
                    records += noted
                    if job.finding and state.best is job.finding:
                        state = replace(state, leader=progress.leading_row(job))
            state, noted = campaign.proceed(self._plan, state, out_of_time)
        fraction = max(state.fraction, progress.fraction(self._plan, state))
        return replace(state, fraction=fraction), records + noted

    def _moved(
        self, state: State, results: Sequence[Sliced | Summed], seconds: float, out_of_time: bool
    ) -> tuple[dict[int, Job], Records]:
        if slices := [result for result in results if isinstance(result, Sliced)]:
            moved = {job.number: job for result in slices for job in result.jobs}
            return moved, sum((result.records for result in slices), Records())
        before, records = state.jobs[0], Records()
        sums = summation.total(
            tree for result in results if isinstance(result, Summed) for tree in result.subtrees
        )
        job = self._advance(
            replace(before, search=replace(before.search, hurried=out_of_time)), sums, records, seconds
        )
        return {job.number: self._noted(before, job, records)}, records

    def _with_estimate(self, state: State, job: Job) -> Job:
        """A replicate counts if it converged, and is no more degenerate than the winner."""
        ended, family = job.search.ended, self._family(job.choice)
        if not (job.search.is_replicate and state.best and ended):
            return job
        finished = ended.stop[0] == (runs.CONVERGED if self._plan.options.tol else runs.MAX_ITER)
        if not finished or (state.best.sound and not runs.soundness(family, ended)[0]):
            return job
        estimate, reference = (unflatten(family.slots, point) for point in (ended.current, state.best.point))
        return replace(job, estimate=flatten(family.slots, family.align(estimate, reference)))

    def progress(self, state: State) -> dict[str, Any]:
        return {
            "fraction": state.fraction,
            "stage": progress.stage(self._plan, state),
            **progress.leader(state),
        }

    def outcome(self, state: State) -> Outcome:
        best = state.best
        assert state.stage == "done" and best is not None
        result = {**best.result, "parameters": best.document["parameters"]}
        return Outcome(result, best.notices, best.run, state.winner.candidate)


def _replicate(job: Job) -> int | None:
    return job.number if job.search.is_replicate else None
