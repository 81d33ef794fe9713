"""Small groups of a large fleet, fitted together.

A group that ends without a sound optimum gets more starts, then the weak prior, and at last a fit of its own.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np

from emserve.blocks.dependence import neighbours_are_alike
from emserve.em.data import Rows
from emserve.em.parameters import flatten, is_complete, permute, unflatten
from emserve.em.prior import NeedsPrior, PriorKind
from emserve.em.state import RunBatch, Stop, TraceRows
from emserve.errors import Decision, InvalidRequest
from emserve.fitting.analyses.calibration import NOT_CALIBRATED
from emserve.fitting.groups.batch_calibration import calibrations
from emserve.fitting.groups.batch_search import BatchSearch, by_m_step
from emserve.fitting.groups.context import GroupResult, GroupsContext
from emserve.fitting.groups.cost import asked_prior, ends_in_own_fit
from emserve.fitting.groups.description import described
from emserve.fitting.groups.members import Member, Optimum, members_of
from emserve.fitting.groups.own_fit import FoundStart
from emserve.fitting.groups.passes import GroupPasses
from emserve.fitting.groups.planning import FEWEST_ROWS
from emserve.fitting.result import STOPS
from emserve.model.family import Family
from emserve.model.selection import Candidate
from emserve.numerics import arrays
from emserve.numerics.arrays import Array, Parameters
from emserve.search.refinement import is_degenerate

MORE_STARTS = 32  # for a group whose first starts all collapsed
PRIOR_USED = Decision(
    "prior_used",
    "By maximum likelihood a component collapses, so the group was fitted with the weak prior, and its parameters "
    "are the posterior mode. For maximum likelihood all the same, set model.prior to 'none'.",
    "model.prior",
)


@dataclass
class BatchResult:
    """Both are by rank. A group that is in neither is left to a search of its own."""

    results: dict[int, GroupResult] = field(default_factory=dict)
    starts: dict[int, FoundStart] = field(default_factory=dict)  # for fits of their own


def fit_together(context: GroupsContext, ranks: Sequence[int]) -> BatchResult:
    """Of consecutive groups."""
    context.own_plans.clear()
    batch = _Batch(context, members_of(context, ranks))
    alike: dict[tuple[bool, bool], list[Member]] = defaultdict(list)
    for member in batch.members:
        # Complete rows need far fewer features.
        has_gaps = member.plan.spec.groups_share_layout and bool(np.isnan(member.rows.values).any())
        alike[has_gaps, member.earlier is None].append(member)
    for members in alike.values():
        batch.fit(members)
    batch.found.results = dict(sorted(batch.found.results.items()))
    return batch.found


class _Batch:
    def __init__(self, context: GroupsContext, members: list[Member]) -> None:
        self._context = context
        self._plan = plan = context.plan
        self.members = members
        self.found = BatchResult()
        self._are_in_order = plan.dependence == "order"
        if members and not (self._are_in_order or plan.spec.unit.is_grouped):
            rows = Rows.joined([each.rows for each in members])
            self._are_in_order = len(rows) > FEWEST_ROWS and neighbours_are_alike(rows)

    def fit(self, members: list[Member]) -> None:
        plan = self._plan
        for member in members:
            member.start = self._earlier_start(member)
        # A refit's grid has only the pooled model's candidate, so it cannot serve groups that choose their own.
        can_search = plan.group_starts is None or not plan.group_choices.keys() - {"prior"}
        members = [each for each in members if each.start or (can_search and not each.earlier)]
        init = plan.init if plan.group_starts is None or plan.options.fixed else {}
        for prior, n_starts in self._attempts(members[0]) if members else ():
            done = self.found.results.keys() | self.found.starts.keys()
            left = [each for each in members if each.rank not in done]
            for member in left:
                member.best = member.start
            search = BatchSearch(replace(plan.search_options, n_starts=n_starts, init=init), prior)
            search.search([each for each in left if not each.start])
            optima = [(each, each.best) for each in left if each.best]
            if plan.spec.groups_share_layout:
                for alike, candidates in by_m_step((each, best.candidate) for each, best in optima):
                    self._finish(alike, candidates, prior, is_given=bool(init))
            else:
                for member, best in optima:
                    self._hand_on(member, best.candidate, best.parameters)

    def _hand_on(self, member: Member, candidate: Candidate, parameters: Parameters) -> None:
        self.found.starts[member.rank] = FoundStart(candidate, member.family(candidate).export(parameters))

    def _attempts(self, member: Member) -> Iterator[tuple[PriorKind | None, int | None]]:
        """The prior and the number of starts of each."""
        plan = self._plan
        asked = asked_prior(plan)
        n_starts = plan.options.n_starts if plan.group_starts is None else None
        first = asked if asked in ("weak", "conjugate") else None
        yield first, n_starts
        if member.earlier or not plan.spec.groups_share_layout:
            return
        family = member.family(self._context.pooled.candidate)
        if n_starts is None and plan.group_starts is None and not family.unimodal:
            yield first, MORE_STARTS
        if asked == "auto" and family.takes_prior_by_run:
            yield "weak", n_starts

    def _earlier_start(self, member: Member) -> Optimum | None:
        if member.earlier:
            model, parameters = member.earlier.document.model, member.earlier.document.parameters
        elif start := (self._plan.group_starts or {}).get(self._context.groups.names[member.rank]):
            model, parameters = start["model"], start["parameters"]
        else:
            return None
        candidate = self._context.candidate_of(model)
        family = member.family(candidate)
        with suppress(InvalidRequest):  # the request has changed what the parameters must be
            if is_complete(family.specs, given := family.parse(parameters)):
                return Optimum(candidate, family.project(given), 0.0)
        return None

    def _finish(
        self, members: list[Member], candidates: list[Candidate], prior: PriorKind | None, is_given: bool
    ) -> None:
        plan = self._plan
        passes = GroupPasses(members, candidates, prior)
        groups = np.arange(len(members))
        theta = flatten(passes.specs, arrays.join([each.best.parameters for each in members if each.best]))
        runs, steps = passes.run_to_end(plan.search_options.em, theta, groups)
        traces = _traces(runs, steps)
        is_sound = ~is_degenerate(passes.model(groups), runs) & np.isfinite(runs.current.objective)
        if not is_sound.any():
            return
        if not is_sound.all():
            runs = runs.take(is_sound)
            members = [members[group] for group in runs.number.tolist()]
            passes = GroupPasses(members, candidates[: len(members)], prior)
        parameters = self._numbered(passes, runs, is_given)
        if ends_in_own_fit(plan):
            for run, member in enumerate(members):
                self._hand_on(member, candidates[0], arrays.take(parameters, [run]))
            return
        descriptions = described(self._context, passes, parameters, self._are_in_order)
        found = [None] * len(members)
        if plan.options.calibrate:
            profiles = [each.profile for each in descriptions]
            found = calibrations(passes, parameters, profiles, self._are_in_order)
        may_turn_to_prior = prior is None and asked_prior(plan) == "auto"
        for run, (member, own) in enumerate(zip(members, descriptions, strict=True)):
            notices = own.notices
            if may_turn_to_prior and any(isinstance(notice, NeedsPrior) for notice in notices):
                continue
            if prior and asked_prior(plan) == "auto":
                notices.append(PRIOR_USED)
            if (stop_reason := Stop.NAMES[runs.stop[run]]) in STOPS:
                notices.append(STOPS[stop_reason])
            if plan.options.calibrate and found[run] is None:
                notices.append(NOT_CALIBRATED)
            document = own.document | {"calibration": found[run]}
            figures = own.figures | {"stop_reason": stop_reason, "n_passes": int(runs.passes[run])}
            trace = traces[runs.number[run], : runs.iteration[run] + 1]
            result = self._context.fitted(member.rank, document, figures, own.n, trace, notices)
            self.found.results[member.rank] = result

    def _numbered(self, passes: GroupPasses, runs: RunBatch, is_given: bool) -> Parameters:
        """With the components like the pooled model's where there are as many, and else from the largest."""
        family = passes.many.family
        parameters = unflatten(family.specs, runs.current.theta)
        keys = family.component_order_key(runs.current.statistics, parameters)
        reference = self._reference(family)
        given = family.parse(self._plan.init) if is_given else {}
        found = []
        for run, member in enumerate(passes.members):
            own = arrays.take(parameters, slice(run, run + 1))
            start = member.start.parameters if member.start else given
            if keys is not None and family.classes is None and family.n_components > 1 and not start:
                order = np.argsort(-keys[run], kind="stable")
                own = family.match(own, reference) if reference else permute(family.specs, own, order)
            found.append(family.canonical_rotation(own, start))
        return arrays.join(found)

    def _reference(self, family: Family) -> Parameters:
        pooled = self._context.pooled
        return family.parse(pooled.document.parameters) if pooled.candidate.k == family.n_components else {}


def _traces(runs: RunBatch, steps: list[TraceRows]) -> Array:
    """[runs, 1 + iterations, 5] as totals.py holds a trace, padded."""
    traces = np.zeros((len(runs), runs.iteration.max() + 1, 5))
    for rows in steps:
        entropy = np.nan_to_num(rows.update.entropy)  # a start has none, and is taken for a step at rest
        q = np.where(rows.iteration > 0, rows.update.expected_log_joint, rows.log_likelihood)
        figures = [q, entropy, rows.log_likelihood, rows.log_prior, rows.accelerated]
        traces[rows.number, rows.iteration] = np.column_stack(figures)
    return traces
