"""The documents and warnings of groups that were fitted together, in the pooled model's layout."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from pydantic import TypeAdapter

from emserve.documents.memory import Memory
from emserve.documents.model import SequenceEnds
from emserve.documents.profile import Profile
from emserve.em.parameters import flatten
from emserve.errors import Notice
from emserve.fitting.groups.context import GroupsContext
from emserve.fitting.groups.members import Member
from emserve.fitting.groups.passes import GroupPasses
from emserve.fitting.groups.planning import model_of_one_group
from emserve.fitting.residual_warnings import residual_warnings
from emserve.fitting.summary import summarize
from emserve.fitting.updates.memory import (
    converted_memory,
    earlier_log_likelihood,
    entropies_of,
    memory_of,
    with_earlier_rows,
)
from emserve.fitting.updates.profile import joined_profile
from emserve.fitting.updates.sequences import joined_ends
from emserve.model.description.last_pass import criteria_n, final_states, summary_sums
from emserve.model.residuals import HasPairResiduals
from emserve.numerics.arrays import Array, Parameters, Sums, take
from emserve.prediction.predictor import modelled
from emserve.prediction.profile import cells_of, profile_weights, profiles_of, variables_of
from emserve.specs.layout import Layout
from emserve.tables.columns import quoted

# Far quicker than `asdict`, which copies every number.
_MEMORY, _LAYOUT = TypeAdapter(Memory), TypeAdapter(Layout)


@dataclass(frozen=True)
class GroupDescription:
    document: dict[str, Any]  # the fields that it does not take from the pooled model's
    profile: Profile
    figures: dict[str, Any]
    n: float
    notices: list[Notice]


def described(
    context: GroupsContext, passes: GroupPasses, parameters: Parameters, are_in_order: bool
) -> list[GroupDescription]:
    """Each group is one run, and all have one candidate."""
    plan = context.plan
    spec = plan.spec.for_candidate(passes.candidates[0])
    groups = np.arange(len(passes.members))
    expected = passes.sums(flatten(passes.specs, parameters), groups)
    model = passes.model(groups)
    statistics = model.finalize_statistics(parameters, expected)
    entropies = entropies_of(model, parameters, statistics, expected["log_likelihood"]).tolist()
    results = passes.many.infer(parameters, groups)
    profiles = _profiles(context, passes.members, are_in_order)
    stored_layout = context.pooled.document.layout
    stored_family = spec.build(stored_layout) if stored_layout != plan.layout else None
    stored_model = model_of_one_group(spec.model_dump(mode="json") | {"prior": passes.prior or "none"})
    of_candidate = [*spec.check_identifiability(passes.many.family), *spec.decisions(passes.candidates[0])]
    found = []
    for group, member in enumerate(passes.members):
        one = slice(group, group + 1)
        family = passes.many.families[group]
        model = passes.model(groups[one])
        own = take(parameters, one)
        own_statistics = take(statistics, one)
        sums = summary_sums(family, own, member.rows, results[group]) | member.sizes
        notices = [] if model.warns_only_if_degenerate else model.diagnose(own_statistics, own)
        notices += [*of_candidate, *residual_warnings(family, sums), *_of_unknown_columns(member)]
        if isinstance(family, HasPairResiduals):
            notices += family.pair_warnings(own, member.rows, plan.spec.weight_type == "sampling")
        figures = {"n_rows": sums["n_rows"], "n_parameters": family.n_parameters, "bic": 0.0}
        if member.earlier:
            sums = with_earlier_rows(model, own, sums, member.earlier.retained.memory)
            figures["effective_rows"] = float(sums["n_rows"])
            figures["retained_log_likelihood"] = earlier_log_likelihood(model, own)
        if "log_certainty" in sums:
            figures["icl"] = -2 * float(sums["log_certainty"])  # the totals read only ICL − BIC
        memory = memory_of(model, own_statistics, entropies[group], sums)
        if memory and stored_family:
            memory = converted_memory(memory, stored_family, family)
        document = {
            "model": stored_model,
            "parameters": family.export(own),
            "order": list(range(family.n_components)),
            "summary": summarize(plan.family, family, own, sums),
            "profile": _dumped(profiles[group]),
            "memory": memory and _MEMORY.dump_python(replace(memory, fixed=plan.options.fixed)),
            "sequences": _ends(member, sums),
            "group_choices": {},
        }
        if member.stored:
            layout = replace(stored_layout, **member.stored)
            document["layout"] = _LAYOUT.dump_python(layout, include=set(member.stored))
        found.append(GroupDescription(document, profiles[group], figures, criteria_n(sums), notices))
    return found


def _profiles(context: GroupsContext, members: Sequence[Member], are_in_order: bool) -> list[Profile]:
    plan = context.plan
    layout = plan.layout
    rows = [each.rows for each in members]
    sizes = [float(profile_weights(layout, each).sum()) for each in rows]
    counts_rows = plan.spec.weight_type == "frequency"
    dependence = "order" if are_in_order else plan.dependence
    profiles = profiles_of(layout, rows, sizes, counts_rows, plan.profile.constants, dependence)
    return [
        joined_profile(each.earlier.profile, each.earlier.document.layout, own, layout, each.rows)
        if each.earlier
        else own
        for each, own in zip(members, profiles, strict=True)
    ]


def _dumped(profile: Profile) -> dict[str, Any]:
    return vars(profile) | {
        "columns": {name: vars(each) for name, each in profile.columns.items()},
        "constants": {name: vars(each) for name, each in profile.constants.items()},
    }


def _ends(member: Member, sums: Sums) -> dict[str, Any] | None:
    if not (states := {name: each.tolist() for name, each in final_states(sums).items()}):
        return None
    earlier = member.earlier.retained.sequences if member.earlier else None
    return vars(joined_ends(SequenceEnds(**member.ends, states=states), earlier))


def _of_unknown_columns(member: Member) -> list[Notice]:
    """A fit of the group alone would refuse a column without values, and a given one that never varies."""
    if member.earlier:
        return []
    layout = member.plan.layout
    cells = cells_of(member.rows)
    is_empty = np.asarray(np.isnan(cells).all(axis=1))
    notices = []
    if is_empty.any():
        detail = "The group has no value in {}, so its parameters there mean nothing. Refit once it has some."
        notices.append(_not_identified(detail, layout, is_empty))
    if layout.is_regression or layout.covariates:
        is_given = [each not in modelled(layout) and not each.is_exposure for each in variables_of(layout)]
        is_constant = is_given & (np.fmin.reduce(cells, axis=1) == np.fmax.reduce(cells, axis=1))
        if is_constant.any():
            detail = "The group has one value in {}, so its coefficients there mean nothing. Refit once it has more."
            notices.append(_not_identified(detail, layout, is_constant))
    return notices


def _not_identified(detail: str, layout: Layout, flags: Array) -> Notice:
    variables = variables_of(layout)
    names = ", ".join(quoted(variables[place].name) for place in np.flatnonzero(flags).tolist())
    return Notice("not_identified", detail.format(names))
