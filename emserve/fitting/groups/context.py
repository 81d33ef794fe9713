"""What the work on a fit's groups shares, and how a group's result becomes its row."""

from dataclasses import dataclass
from functools import cached_property
from math import ceil
from typing import Any

import numpy as np

from emserve.blocks.rows import open_source
from emserve.documents.groups import own_fields
from emserve.documents.model import ModelDocument, dump
from emserve.em import iteration
from emserve.errors import Decision, Notice
from emserve.fitting.e_step import Passes
from emserve.fitting.groups.data import TrainingGroups
from emserve.fitting.groups.planning import FEWEST_ROWS
from emserve.fitting.groups.totals import LOG_LIKELIHOOD, Totals, trace_at_rest
from emserve.fitting.plan import Plan
from emserve.fitting.records import Record
from emserve.fitting.result import CandidateResult
from emserve.fitting.updates.groups import EarlierGroups
from emserve.model.description.last_pass import Cutoffs, e_step_sums
from emserve.model.passes import Pass
from emserve.model.selection import Candidate
from emserve.numerics.arrays import Array
from emserve.numerics.threads import Threads
from emserve.tables.table import Table

STILL_POOLED = Notice("group_pooled", "This group has no new rows. The pooled model still serves it.")


@dataclass(frozen=True)
class GroupResult:
    row: Record  # of the table of groups
    totals: Totals


class GroupsContext:
    def __init__(self, plan: Plan, groups: TrainingGroups, pooled: CandidateResult, threads: Threads) -> None:
        self.plan = plan
        self.groups = groups
        self.pooled = pooled
        self.threads = threads
        self.earlier = EarlierGroups(plan.retained)
        self.own_plans: dict[int, tuple[Plan, Table]] = {}  # by rank, from a batch until the group's own fit

    @cached_property
    def pooled_document(self) -> dict[str, Any]:
        return dump(self.pooled.document)

    def candidate_of(self, model: dict[str, Any]) -> Candidate:
        """From those fields of a group's model that may differ from the pooled model's."""
        pooled = self.pooled.candidate
        return Candidate(model.get("n_components", pooled.k), model.get("covariance", pooled.structure))

    def is_too_small(self, rank: int) -> bool:
        if self.earlier.has_model(self.groups.names[rank]):
            return False
        return bool(self.groups.sizes[rank] < FEWEST_ROWS and self.plan.layout.weight_column is None)

    def fitted(
        self,
        rank: int,
        document: ModelDocument | dict[str, Any],
        figures: dict[str, Any],
        n: float,
        trace: Array,
        notices: list[Notice],
    ) -> GroupResult:
        """A group with a model of its own: a whole document, or the fields that it does not take from the pooled."""
        stored = dump(document) if isinstance(document, ModelDocument) else document
        k = (self.pooled.document.model | stored["model"]).get("n_components")
        own = own_fields(stored, self.pooled_document)
        return self._result(
            rank, own, k if isinstance(k, int) else self.pooled.candidate.k, figures, n, trace, notices
        )

    def left_unfitted(self, rank: int, reason: str) -> GroupResult:
        """In an update, a group that has a model keeps it."""
        if not self.earlier.has_model(self.groups.names[rank]):
            return self.left_pooled(rank, reason)
        notice = Notice("group_not_updated", f"{reason} It keeps its earlier model, without its new rows.")
        return self.unchanged(rank, [notice])

    def unchanged(self, rank: int, notices: list[Notice]) -> GroupResult:
        """A group of the earlier fit that gains no rows."""
        own = self.earlier.unchanged(self.groups.names[rank])
        trace = trace_at_rest(0.0, log_prior=own.figures.get("retained_log_likelihood", 0.0))
        if own.document is None:
            notices = [*notices, STILL_POOLED]
            return self._result(rank, None, self.pooled.candidate.k, own.figures, own.n, trace, notices)
        return self.fitted(rank, own.document, own.figures, own.n, trace, notices)

    def left_pooled(self, rank: int, reason: str) -> GroupResult:
        """A group that gets the pooled model. Its log-likelihood is that of its rows under that model."""
        plan = self.plan
        theta = self.pooled.theta
        family = plan.build(self.pooled.candidate)
        table = self.groups.partition.part(rank).table(self.groups.table)
        source = open_source(table, plan.layout, plan.spec.unit, training=True)
        sums = Passes.over_source(family, source, self.threads, None).total(Pass(theta, cutoffs=Cutoffs()))
        posterior = iteration.e_step(family, theta, e_step_sums(sums))
        trace = trace_at_rest(posterior.log_likelihood[0], np.nan_to_num(posterior.entropy[0]))
        notice = Notice("group_pooled", f"{reason} The pooled model serves it.")
        figures = {"n_rows": int(sums["n_rows"])}
        return self._result(rank, None, self.pooled.candidate.k, figures, float(sums["n"]), trace, [notice])

    def _result(
        self,
        rank: int,
        document: dict[str, Any] | None,
        n_components: int,
        figures: dict[str, Any],
        n: float,
        trace: Array,
        notices: list[Notice],
    ) -> GroupResult:
        name = self.groups.names[rank]
        row = {
            "position": int(self.groups.positions[rank]),
            "group": name,
            "n_rows": ceil(figures.get("effective_rows", figures["n_rows"])),
            "n_components": n_components,
            "log_likelihood": float(trace[-1, LOG_LIKELIHOOD]),
            "pooled": document is None,
            "warnings": [{"code": each.code, "detail": each.detail} for each in notices if _is_warning(each)],
            "document": document,
        }
        return GroupResult(row, Totals.of_group(name, trace, figures, n, notices))


def _is_warning(notice: Notice) -> bool:
    """What a group chose shows in its parameters. That it needed a prior or is stuck sets it apart."""
    return (
        not isinstance(notice, Decision) or notice.field == "model.prior" or notice.code == "constant_column"
    )
