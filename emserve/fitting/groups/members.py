"""The groups of a batch: each one's rows, and what its model takes from those rows alone."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Any

import numpy as np

from emserve.blocks.rows import open_source
from emserve.blocks.unit_source import UnitSource
from emserve.blocks.units import group_and_unit
from emserve.documents.model import ModelDocument
from emserve.documents.profile import Profile
from emserve.em.data import Rows
from emserve.errors import InvalidRequest
from emserve.fitting.analyses.calibration import NUMERICAL_ERRORS
from emserve.fitting.e_step import block_totals, used_rows
from emserve.fitting.groups.context import GroupsContext
from emserve.fitting.groups.own_fit import own_plan
from emserve.fitting.groups.planning import FEWEST_ROWS, LARGEST_GROUP
from emserve.fitting.plan import Plan
from emserve.fitting.updates.memory import converted_memory, discounted_memory
from emserve.fitting.updates.retained import Retained
from emserve.model.description.last_pass import size_sums
from emserve.model.family import Family
from emserve.model.results import RowResults
from emserve.model.selection import Candidate
from emserve.numerics.arrays import Array, Parameters, Sums
from emserve.prediction.predictor import modelled
from emserve.specs.dummies import with_questions
from emserve.specs.encoding import Encoder

HEAP_SHARE = 0.04  # of a group's rows
MOST_ABSENT = 0.1  # of a group's steps. With more, it may have another clock than the pooled model


@dataclass
class Optimum:
    candidate: Candidate
    parameters: Parameters
    criterion: float
    is_confirmed: bool = False  # by another run
    may_be_chance: bool = False  # one of its classes adds little
    results: RowResults | None = None  # of its group's rows, once they were needed


@dataclass(frozen=True)
class Earlier:
    """What an update has of a group's earlier rows."""

    document: ModelDocument
    profile: Profile  # discounted
    retained: Retained


@dataclass(eq=False)
class Member:
    rank: int
    rows: Rows  # one that the model cannot use has no weight
    plan: Plan  # the pooled model's, or else with a layout and a grid of the group's own
    family: Callable[[Candidate], Family]
    stored: dict[str, Any] = field(default_factory=dict)  # where its layout differs from the pooled model's
    ends: dict[str, Any] = field(default_factory=dict)  # as `Source.ends`
    earlier: Earlier | None = None
    start: Optimum | None = None  # in a refit. It fixes the numbers of the group's components
    best: Optimum | None = None  # a degenerate optimum is never kept
    priors: dict[Any, Any] = field(default_factory=dict)  # a cache of its priors and their constants

    @property
    def _any_family(self) -> Family:
        return self.family(Candidate(self.plan.grid.sizes[0], self.plan.grid.structures[-1]))

    @cached_property
    def sizes(self) -> Sums:
        return size_sums(self._any_family, self.rows)

    @property
    def _continuous_cells(self) -> Array:
        """[columns, n] of those that have a density."""
        variables = modelled(self.plan.layout)
        has_density = [
            each.levels is None and each.domain in ("real", "positive") and not each.point_masses
            for each in variables
        ]
        return self.rows.values[-len(variables) :][has_density]

    @property
    def is_stuck(self) -> bool:
        """Whether a column with a density has only one value, which takes a layout of the group's own."""
        cells = self._continuous_cells
        return bool((np.fmin.reduce(cells, axis=1) == np.fmax.reduce(cells, axis=1)).any())

    @cached_property
    def has_heap(self) -> bool:
        """Whether many rows share a value in such a column. A narrow class there is an optimum that few starts find."""
        ordered = np.sort(self._continuous_cells)
        count = max(int(HEAP_SHARE * len(self.rows)), FEWEST_ROWS)
        return bool((ordered[:, count:] == ordered[:, :-count]).any())

    @cached_property
    def totals(self) -> Sums:
        return block_totals(self._any_family, self.rows)


def members_of(context: GroupsContext, ranks: Sequence[int]) -> list[Member]:
    """Those of these consecutive groups that a batch can serve."""
    if context.plan.spec.groups_share_layout:
        return list(_in_pooled_layout(context, ranks))
    members = []
    for rank in ranks:
        with suppress(InvalidRequest, *NUMERICAL_ERRORS):  # its own fit will say why
            if not context.is_too_small(rank):
                plan, table = own_plan(context, rank)
                source = open_source(table, plan.layout, plan.spec.unit, training=True)
                if source.n_rows <= LARGEST_GROUP:  # absent steps count too
                    members.append(Member(rank, source.sample(LARGEST_GROUP, 1), plan, cache(plan.build)))
    return members


def _in_pooled_layout(context: GroupsContext, ranks: Sequence[int]) -> Iterator[Member]:
    plan = context.plan
    families = cache(plan.build)
    family = families(context.pooled.candidate)
    split = _units if family.unit.is_grouped else _single_rows
    for rank, (rows, stored, ends) in zip(ranks, split(context, family, ranks), strict=True):
        member = Member(rank, used_rows(family, rows), plan, families, stored, ends)
        if not member.rows.weights.any() or _has_another_clock(context, rank, rows):
            continue
        if context.earlier.has_model(context.groups.names[rank]):
            is_served = _with_memory(context, member)
        else:
            _with_own_figures(member)
            is_served = _has_enough_rows(member) and not member.is_stuck and family.suits(member.rows)
        if is_served:
            yield member


def _has_enough_rows(member: Member) -> bool:
    return bool(member.rows.weights.sum() >= FEWEST_ROWS and member.sizes["n"] > 0)


def _with_own_figures(member: Member) -> None:
    """Those that a fit of the group alone would take from its rows, beside the columns' scales."""
    spec, layout = member.plan.spec, member.plan.layout
    if spec.weight_type == "sampling":
        rows = member.rows
        counted = rows.weights if spec.unit.is_ordered else rows.weights[rows.first_rows]
        _scale_weights(member, layout.weight_scale * np.count_nonzero(counted) / float(counted.sum()))
    if _has_enough_rows(member):
        _change_layout(
            member,
            spec.layout_of_group(replace(layout, fixed=frozenset(member.plan.options.fixed)), member.rows),
        )


def _scale_weights(member: Member, scale: float) -> None:
    weights = member.rows.weights * (scale / member.plan.layout.weight_scale)
    member.rows = replace(member.rows, weights=weights)
    member.stored["weight_scale"] = scale


def _change_layout(member: Member, changes: dict[str, Any]) -> None:
    if not changes:
        return
    plan = member.plan
    layout = replace(plan.layout, **changes)
    grid = plan.grid
    if (sizes := plan.spec.sizes(layout)) != plan.spec.sizes(plan.layout):
        grid = replace(grid, sizes=tuple(sizes or ()))
    member.plan = plan.model_copy(update={"layout": layout, "grid": grid})
    member.family = cache(member.plan.build)
    member.stored |= changes


def _with_memory(context: GroupsContext, member: Member) -> bool:
    """False unless the group's earlier model is one of maximum likelihood, with the pooled model's columns."""
    plan, groups = context.plan, context.earlier
    document = groups.document(context.groups.names[member.rank])
    is_plain = document.model["prior"] == "none" and not groups.changes(plan.model)
    if not (is_plain and document.memory and document.layout.variables == groups.pooled_layout.variables):
        return False
    if plan.spec.weight_type == "sampling":
        _scale_weights(member, document.layout.weight_scale)
    if (box := document.layout.noise_box) is not None:
        _change_layout(member, {"noise_box": box})
    memory = document.memory
    if (
        document.layout.variables != plan.layout.variables
        or document.layout.covariates != plan.layout.covariates
    ):
        family = member.family(context.candidate_of(document.model))
        memory = converted_memory(memory, family, document.build()[0])
    profile = replace(document.profile, n=groups.weight * document.profile.n)
    retained = Retained(
        weight=groups.weight,
        memory=discounted_memory(memory, groups.weight),
        calibration=document.calibration,
        sequences=document.sequences,
        ratio=profile.n / float(member.rows.weights.sum()),
    )
    member.earlier = Earlier(document, profile, retained)
    return True


_Split = Iterator[tuple[Rows, dict[str, Any], dict[str, Any]]]


def _edges(context: GroupsContext, ranks: Sequence[int]) -> Array:
    """Where each group's rows begin in the batch's table, and then the end."""
    return np.append(0, np.cumsum(context.groups.sizes[ranks[0] : ranks[-1] + 1]))


def _single_rows(context: GroupsContext, family: Family, ranks: Sequence[int]) -> _Split:
    layout = context.plan.layout
    table = context.groups.partition.parts(ranks[0], ranks[-1] + 1).table(context.groups.table)
    cells = with_questions(table, layout.dummies, layout.missing_codes).read(layout.inputs(training=True))
    rows = Encoder(layout, training=True).encode(cells)
    edges = _edges(context, ranks).tolist()
    return ((rows.select(slice(*edges[place : place + 2])), {}, {}) for place in range(len(ranks)))


def _units(context: GroupsContext, family: Family, ranks: Sequence[int]) -> _Split:
    """A group's own model knows nothing of the group column."""
    layout = context.plan.layout
    table = context.groups.partition.parts(ranks[0], ranks[-1] + 1).table(context.groups.table)
    source = open_source(table, layout, family.unit, training=True)
    assert isinstance(source, UnitSource)
    # Units come in order of first appearance, and so group by group.
    units = np.searchsorted(source.first_input_rows(slice(None)), _edges(context, ranks)).tolist()
    starts = np.append(0, np.cumsum(source.lengths))[units].tolist()
    ends = source.ends()
    ends["names"] = [group_and_unit(name)[1] for name in ends["names"]]
    for place in range(len(ranks)):
        own = slice(*units[place : place + 2])
        stored: dict[str, Any] = {"nested_in": None, "unit_column": layout.nested_in and layout.unit_column}
        if family.unit.is_ordered:
            stored["single_sequence"] = own.stop - own.start == 1
        rows = source.rows(*starts[place : place + 2])
        yield rows, stored, {name: values and values[own] for name, values in ends.items()}


def _has_another_clock(context: GroupsContext, rank: int, rows: Rows) -> bool:
    """As has a device that reports once an hour, among others that report each minute."""
    if context.groups.sizes[rank] >= (1 - MOST_ABSENT) * len(rows):
        return False
    with suppress(InvalidRequest, *NUMERICAL_ERRORS):
        is_same = own_plan(context, rank)[0].layout.frequency == context.plan.layout.frequency
        return not is_same or len(rows) > LARGEST_GROUP
    return True
