"""The document of a group that was fitted beside others, in the pooled model's layout."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from pydantic import TypeAdapter

from emserve.documents.memory import Memory
from emserve.documents.profile import Profile
from emserve.em.data import Rows
from emserve.fitting.groups.context import GroupsContext
from emserve.fitting.groups.planning import model_of_one_group
from emserve.fitting.summary import summarize
from emserve.fitting.updates.memory import converted_memory, entropies_of, memory_of
from emserve.model.description.last_pass import summary_sums
from emserve.model.family import Family
from emserve.model.results import RowResults
from emserve.model.selection import Candidate
from emserve.numerics.arrays import Array, Parameters, Statistics, Sums, take
from emserve.prediction.profile import profiles_of

_MEMORY = TypeAdapter(Memory)  # far quicker than `asdict`, which copies every number


@dataclass(frozen=True)
class GroupDescription:
    document: dict[str, Any]  # the fields that it does not take from the pooled model's
    profile: Profile
    figures: dict[str, Any]
    n: float


class GroupDescriber:
    def __init__(
        self, context: GroupsContext, candidate: Candidate, family: Family, are_in_order: bool, prior: str
    ) -> None:
        self._plan = plan = context.plan
        self._family = family
        self._dependence = "order" if are_in_order else plan.dependence
        model = plan.spec.for_candidate(candidate).model_dump(mode="json") | {"prior": prior}
        self._model = model_of_one_group(model)
        self._stored_family = None  # where the documents' layout is not the plan's
        if (layout := context.pooled.document.layout) != plan.layout:
            self._stored_family = plan.spec.for_candidate(candidate).build(layout)

    def described(
        self,
        parameters: Parameters,
        rows: Sequence[Rows],
        results: Sequence[RowResults],
        statistics: Statistics,
        log_likelihood: Array,
    ) -> list[GroupDescription]:
        """Each group is one run."""
        plan = self._plan
        sizes = [float(own.weights.sum()) for own in rows]
        profiles = profiles_of(plan.layout, rows, sizes, True, plan.profile.constants, self._dependence)
        entropies = entropies_of(self._family, parameters, statistics, log_likelihood).tolist()
        found = []
        for run, own in enumerate(rows):
            one = slice(run, run + 1)
            own_parameters = take(parameters, one)
            sums = summary_sums(self._family, own_parameters, own, results[run])
            sums["n_cells"] = ~np.isnan(own.values) @ own.weights
            memory = memory_of(self._family, take(statistics, one), entropies[run], sums)
            found.append(self._description(own_parameters, sums, profiles[run], memory))
        return found

    def _description(
        self, parameters: Parameters, sums: Sums, profile: Profile, memory: Memory | None
    ) -> GroupDescription:
        plan, family = self._plan, self._family
        if memory and self._stored_family:
            memory = converted_memory(memory, self._stored_family, family)
        document = {
            "model": self._model,
            "parameters": family.export(parameters),
            "order": list(range(family.n_components)),
            "summary": summarize(plan.family, family, parameters, sums),
            "profile": vars(profile)
            | {
                "columns": {name: vars(each) for name, each in profile.columns.items()},
                "constants": {name: vars(each) for name, each in profile.constants.items()},
            },
            "memory": memory and _MEMORY.dump_python(memory),
            "group_choices": {},
        }
        figures = {"n_rows": int(sums["n_rows"]), "n_parameters": family.n_parameters, "bic": 0.0}
        if "log_certainty" in sums:
            figures["icl"] = -2 * float(sums["log_certainty"])  # only its distance from the BIC is read
        return GroupDescription(document, profile, figures, float(sums["n"]))
