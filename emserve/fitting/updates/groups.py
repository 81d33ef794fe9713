"""The groups of the fit that an update starts from. Each has its own memory, whether or not it has new rows."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from emserve.documents.groups import group_document
from emserve.documents.model import ModelDocument, load
from emserve.fitting.updates.memory import discounted_memory
from emserve.fitting.updates.request import MAY_CHANGE
from emserve.fitting.updates.retained import Retained
from emserve.model.description.last_pass import criteria_n
from emserve.specs.layout import Layout


@dataclass(frozen=True)
class Unchanged:
    """A group's model after an update that gave it no rows."""

    document: ModelDocument | None  # None if the pooled model serves it
    figures: dict[str, Any]
    n: float


class EarlierGroups:
    """There are none unless the fit is an update."""

    def __init__(self, retained: Retained | None) -> None:
        self._pooled = (retained and retained.pooled) or {}
        self._groups = {group.name: group for group in retained.groups} if retained else {}
        self.weight = retained.weight if retained else 0.0
        self.names = list(self._groups)

    @cached_property
    def pooled_layout(self) -> Layout:
        return load(self._pooled).layout

    def has_model(self, name: str) -> bool:
        return name in self._groups and self._groups[name].document is not None

    def document(self, name: str) -> ModelDocument:
        return group_document(self._groups[name], self._pooled)

    def changes(self, model: dict[str, Any]) -> list[str]:
        """The fields in which an update's pooled `model` differs from the earlier one."""
        return [name for name in MAY_CHANGE if model[name] != self._pooled["model"].get(name)]

    def unchanged(self, name: str) -> Unchanged:
        """Its rows count for less, as every group's do."""
        figures = {"n_rows": 0, "effective_rows": self.weight * self._groups[name].n_rows}
        if not self.has_model(name):
            return Unchanged(None, figures, 0.0)
        document = self.document(name)
        if document.memory is None:
            return Unchanged(document, figures, 0.0)
        memory = discounted_memory(document.memory, self.weight)
        family = document.spec.build_constrained(document.layout, frozenset(memory.fixed))
        expected = family.expected_log_density(memory.statistics.arrays(), family.parse(document.parameters))
        description = memory.description.arrays()
        figures |= {
            "effective_rows": float(description["n_rows"]),
            "n_parameters": family.n_parameters,
            "retained_log_likelihood": float(expected[0]) + memory.entropy,
        }
        profile = replace(document.profile, n=self.weight * document.profile.n)
        return Unchanged(replace(document, memory=memory, profile=profile), figures, criteria_n(description))
