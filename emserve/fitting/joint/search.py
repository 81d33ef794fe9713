"""The joint model's search and analyses. They are those of any fit, on another model and other rows."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any, cast

from emserve.blocks.joint import JointSource, joint_table
from emserve.blocks.partition import Part
from emserve.documents.profile import Profile
from emserve.em.parameters import unflatten
from emserve.errors import InvalidRequest
from emserve.families.registry import parse_model
from emserve.fitting.constraint_checks import grid_within_constraints
from emserve.fitting.context import FitContext, Population
from emserve.fitting.fitter import Fitter
from emserve.fitting.groups.own_fit import plan_for
from emserve.fitting.joint.planning import layout_of_one_group
from emserve.fitting.plan import Plan
from emserve.fitting.result import CandidateResult
from emserve.model.family import Family
from emserve.model.joint.family import PARAMETERS, JointGroups
from emserve.model.selection import Candidate, Grid
from emserve.numerics.arrays import Parameters
from emserve.prediction.profile import build_profile
from emserve.specs.base import ModelSpec
from emserve.specs.joint import build_joint
from emserve.tables.table import Table


class JointPlan(Plan):
    """Its layout is that of one group."""

    joint_groups: list[str]
    pooled_candidate: Any = None
    pooled_optimum: Any = None

    def build(self, candidate: Candidate) -> Family:
        spec = self.spec.for_candidate(candidate)
        fixed = frozenset(self.options.fixed)
        pooled = self.pooled_optimum if candidate == self.pooled_candidate else None
        return build_joint(spec, self.layout, fixed, self.joint_groups, pooled)


def joint_plan(plan: Plan, pooled: CandidateResult, names: list[str], table: Table) -> JointPlan:
    """From the pooled model's plan and result."""
    starts = plan.group_starts or {}
    model = plan.model | plan.group_choices
    choices = [each["model"] for each in starts.values()]
    if choices and all(each == choices[0] for each in choices):
        model |= choices[0]
    grid = plan.grid
    if model | {"prior": None} != plan.model | {"prior": None}:  # a refit, whose groups had another size
        grid = plan_for(model, plan, {}, table, fixed=[]).grid
    grid = grid_within_constraints(
        parse_model(model), plan.layout, grid, frozenset(plan.options.fixed), names
    )
    optimum: Parameters = unflatten(plan.build(pooled.candidate).specs, pooled.theta)
    fields = plan.field_values | {
        "model": model,
        "grid": grid,
        "layout": layout_of_one_group(plan.spec, plan.layout),
        "joint_groups": names,
        "init": _joint_init(plan, parse_model(model), grid, names),
        "reference": {PARAMETERS: dict.fromkeys(names, pooled.document.parameters)},
        "pooled_candidate": pooled.candidate,
        "pooled_optimum": optimum,
    }
    return JointPlan(**fields)


def _joint_init(plan: Plan, spec: ModelSpec, grid: Grid, names: list[str]) -> dict[str, Any]:
    """In a refit each group's earlier parameters, and otherwise the request's. Empty unless every group has some."""
    starts = plan.group_starts or {}
    if not plan.init or (starts and grid.n_candidates > 1):
        return {}
    chosen = spec.for_candidate(Candidate(grid.sizes[0], grid.structures[0]))
    family = chosen.build(layout_of_one_group(spec, plan.layout))
    given = {
        name: _first_valid(family, [starts.get(name, {}).get("parameters"), plan.init]) for name in names
    }
    return {PARAMETERS: given} if all(given.values()) else {}


def _first_valid(family: Family, offered: Sequence[dict[str, Any] | None]) -> dict[str, Any] | None:
    """A refit may have changed what the parameters must be."""
    for parameters in filter(None, offered):
        known = {name: value for name, value in parameters.items() if name in family.public_names}
        with suppress(InvalidRequest):
            family.parse(known)
            return known
    return None


class JointContext(FitContext):
    @cached_property
    def _profiles(self) -> list[Profile]:
        plan = self.plan
        counts_rows = self.plan.spec.weight_type == "frequency"
        return [
            build_profile(each.table, each, counts_rows, plan.profile.constants, plan.dependence)
            for each in cast(JointSource, self.source()).members
        ]

    def populations(self, candidate: Candidate) -> list[Population]:
        source = cast(JointSource, self.source())
        members = cast(JointGroups, self.family(candidate)).members
        return [
            Population(member.family, own, profile, member.name, int(start), member.own)
            for member, own, profile, start in zip(
                members, source.members, self._profiles, source.starts, strict=False
            )
        ]


class JointSearch(Fitter):
    context_type = JointContext

    def __init__(
        self,
        plan: JointPlan,
        parts: Sequence[Part],
        tables: Sequence[Table],
        whole: Table,
        folder: Path | None,
        threads: int,
    ) -> None:
        """`parts` and `tables` are the groups' rows of the `whole` table."""
        table = joint_table(parts, whole)
        super().__init__(plan, table, folder, threads)
        self._source = cache(partial(JointSource, tables, table, plan.layout, plan.spec.unit, folder))
