"""Runs a plan whose groups share parameters: the pooled model's rounds, the joint search's, and one to describe."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np

from emserve.errors import Decision, Notice
from emserve.fitting.candidate_records import candidate_record
from emserve.fitting.fitter import Fitter, Outcome
from emserve.fitting.groups.context import GroupsContext
from emserve.fitting.groups.fitter import POOLED_SHARE, GroupFitter, GroupsState
from emserve.fitting.groups.own_fit import InnerFit
from emserve.fitting.groups.totals import Totals, trace_at_rest, trace_of_run
from emserve.fitting.joint.description import described_groups
from emserve.fitting.joint.planning import joint_groups
from emserve.fitting.joint.search import JointSearch, joint_plan
from emserve.fitting.plan import Plan
from emserve.fitting.progress import NO_LEADER
from emserve.fitting.records import Record, Records
from emserve.fitting.result import CandidateResult
from emserve.fitting.state import FitState
from emserve.numerics.cancellation import Check, cancellable_by
from emserve.search.context import Attempt
from emserve.specs.joint import is_joint
from emserve.tables.table import Table

# Of the joint search, which the result shows in place of the pooled model's.
JOINT_FIGURES = (
    "model",
    "n_starts",
    "n_starts_at_best",
    "replicates",
    "classification_entropy",
    "smallest_share",
)
# Differences among groups can identify a model, as Hui and Walter's two tests in two populations.
POOLED_NOT_IDENTIFIED = Decision(
    "pooled_not_identified",
    "The pooled model, which result.parameters shows and a new group gets, is not identified by itself. "
    "Read the groups' own parameters, or the estimates.",
    "model.group_column",
)


@dataclass(frozen=True)
class JointState:
    groups: GroupsState
    search: InnerFit
    is_done: bool = False


@dataclass(frozen=True)
class JointTask:
    pooled: CandidateResult
    task: Any  # of the joint search


@dataclass(frozen=True)
class Describing:
    attempt: Attempt
    joint: CandidateResult


@dataclass(frozen=True)
class Described:
    rows: list[Record]
    of_joint: Totals  # of the groups in the joint fit
    of_pooled: Totals  # of the others
    seconds: float


def open_fitter(plan: Plan, table: Table, cache_dir: Path | None, threads: int) -> Fitter:
    kind = JointFitter if is_joint(plan.spec) else GroupFitter if plan.n_groups else Fitter
    return kind(plan, table, cache_dir, threads)


class JointFitter(GroupFitter):
    def __init__(self, plan: Plan, table: Table, cache_dir: Path | None, threads: int) -> None:
        super().__init__(plan, table, cache_dir, threads)
        self._resources = ExitStack()
        self._opened: JointSearch | None = None

    def __exit__(self, *details: object) -> None:
        self._resources.close()
        super().__exit__(*details)

    def _search(self, pooled: CandidateResult) -> JointSearch:
        if self._opened is None:
            names = joint_groups(self._plan.spec, self._plan.options, self._source())
            self._source.cache_clear()
            groups = self._context_of_groups(pooled).groups
            parts = [groups.partition.part(groups.names.index(name)) for name in names]
            tables = [groups.table_of(part) for part in parts]
            plan = joint_plan(self._plan, pooled, names, self._table)
            search = JointSearch(plan, parts, tables, self._table, self._cache_dir, self._threads.count)
            self._opened = self._resources.enter_context(search)
        return self._opened

    def _begin_groups(self, state: GroupsState) -> JointState:
        begun = replace(self._search(state.pooled).begin(), seconds=state.seconds)
        return JointState(state, InnerFit(begun, Records()))

    def next_tasks(self, state: Any, workers: int = 1) -> list[Any]:
        if isinstance(state, FitState):
            return super().next_tasks(state, workers)
        pooled = state.groups.pooled
        inner = state.search.state
        if inner.stage == "done":
            return (
                [] if state.is_done else [JointTask(pooled, Describing(inner.search.attempt, inner.winner))]
            )
        return [JointTask(pooled, task) for task in self._search(pooled).next_tasks(inner, workers)]

    def compute(self, task: Any, check: Check = lambda: None) -> Any:
        if not isinstance(task, JointTask):
            return super().compute(task, check)
        if not isinstance(task.task, Describing):
            return self._search(task.pooled).compute(task.task, check)
        with np.errstate(all="ignore"), cancellable_by(check):
            return self._describe(self._context_of_groups(task.pooled), task.task)

    def _describe(self, context: GroupsContext, task: Describing) -> Described:
        started = perf_counter()
        ranks = {name: rank for rank, name in enumerate(context.groups.names)}
        fitted = [
            context.fitted(
                ranks.pop(each.name),
                each.document,
                {"n_rows": each.n_rows, "n_parameters": 0},
                0.0,
                trace_at_rest(each.log_likelihood),
                each.notices,
            )
            for each in described_groups(self._search(context.pooled).context(task.attempt), task.joint)
        ]
        others = [context.left_pooled(rank, "This group has too few rows to fit.") for rank in ranks.values()]
        of_joint = sum((each.totals for each in fitted), Totals())
        of_pooled = sum((each.totals for each in others), Totals())
        return Described(
            [each.row for each in (*fitted, *others)], of_joint, of_pooled, perf_counter() - started
        )

    def reduce(self, state: Any, results: Sequence[Any]) -> tuple[Any, Records]:
        if isinstance(state, FitState):
            return super().reduce(state, results)
        if isinstance(results[0], Described):
            return self._finished(state, results[0])
        search = state.search.after_round(self._search(state.groups.pooled), results)
        return replace(state, search=search), Records()

    def _finished(self, state: JointState, described: Described) -> tuple[JointState, Records]:
        """The groups' figures are those of the joint run. The pooled model's document keeps what is of all groups."""
        joint = state.search.state.winner
        pooled = state.groups.pooled
        assert joint.run is not None
        trace = trace_of_run(state.search.records, joint.run)
        totals = replace(
            Totals.of_group("", trace, joint.figures, joint.n, []),
            n_groups=described.of_joint.n_groups,
            notices=described.of_joint.notices,
        )
        if uncertainty := joint.document.uncertainty:
            pooled = replace(
                pooled, document=replace(pooled.document, joint_covariance=uncertainty.covariance)
            )
        seconds = state.search.state.seconds + described.seconds
        groups = replace(state.groups, pooled=pooled, totals=totals + described.of_pooled, seconds=seconds)
        records = Records(groups=described.rows, candidates=[candidate_record(pooled)])
        records += groups.totals.records(groups.run, pooled.number, seconds)
        return JointState(groups, InnerFit(state.search.state, Records()), is_done=True), records

    def progress(self, state: Any) -> dict[str, Any]:
        if isinstance(state, FitState):
            return super().progress(state)
        if state.is_done:
            return super().progress(state.groups)
        inner = state.search.state
        return {
            "fraction": POOLED_SHARE + (0.99 - POOLED_SHARE) * inner.fraction,
            "stage": "groups",
            "seconds_remaining": inner.seconds_remaining,
            **NO_LEADER,
        }

    def outcome(self, state: Any) -> Outcome:
        pooled = state.groups.pooled
        kept = [each for each in pooled.notices if each.code != "not_identified"]
        found = super().outcome(replace(state.groups, pooled=replace(pooled, notices=kept)))
        joint = state.search.state.winner
        result = found.result | {name: joint.figures[name] for name in JOINT_FIGURES if name in joint.figures}
        said = state.groups.totals.notices.keys()
        notices = [each for each in joint.notices if each.code not in said] + self._comparison(
            state.search.state
        )
        # What the joint search has decided for itself replaces the pooled model's decision.
        decided = {each.code for each in notices if isinstance(each, Decision)}
        others = [each for each in found.warnings if each.code not in decided]
        if len(kept) < len(pooled.notices):
            others.append(POOLED_NOT_IDENTIFIED)
        return replace(found, result=result, warnings=[*notices, *others])

    def _comparison(self, state: FitState) -> list[Notice]:
        """The stored candidates are the pooled model's, so the joint ones' criteria are told here."""
        best_of_size: dict[int, float] = {}
        for standing in state.search.ranked:
            if np.isfinite(standing.score.criterion):
                best_of_size.setdefault(standing.candidate.k, standing.score.criterion)
        if len(best_of_size) < 2:
            return []
        listed = ", ".join(f"{value:,.1f} with {k}" for k, value in sorted(best_of_size.items()))
        detail = (
            f"The groups share parameters, so all have {state.winner.candidate.k} components. "
            f"The joint model's {self._plan.options.criterion.upper()} is {listed}."
        )
        return [Decision("joint_size", detail, "model.n_components")]
