"""The model document: all that is needed to serve a fitted model. `dump` writes it, and `load` reads any version.

A new field needs only a default that is right for older documents. Any other change needs a step in upgrade.py.
"""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from pydantic import TypeAdapter

from emserve.documents.memory import Memory
from emserve.documents.profile import Profile
from emserve.documents.uncertainty import StoredCovariance, StoredUncertainty
from emserve.documents.upgrade import VERSION, upgrade
from emserve.errors import InvalidRequest
from emserve.families.registry import parse_model
from emserve.model.family import Family
from emserve.numerics.arrays import Parameters
from emserve.specs.base import ModelSpec
from emserve.specs.layout import Layout

FORMAT = "emserve-model"


@dataclass(frozen=True)
class SequenceEnds:
    """Where the training sequences ended, for new rows and forecasts to carry on from."""

    names: list[str | None]
    last_times: list[int | float] | None  # dates are whole microseconds
    states: dict[str, list[Any]]  # each [sequences, …]


@dataclass(frozen=True, kw_only=True)
class ModelDocument:
    model: dict[str, Any]  # a request's `model`, with nothing left open
    layout: Layout
    parameters: dict[str, Any]  # as users see them
    order: list[int]  # for each component, its place in the run's snapshots
    summary: dict[str, Any]  # as schemas/summary.py describes it
    profile: Profile
    calibration: dict[str, Any] | None = None  # for prediction/calibration.py
    sequences: SequenceEnds | None = None
    uncertainty: StoredUncertainty | None = None
    memory: Memory | None = None  # for `init.retain`. Only a fit's winner has one
    class_names: list[str | None] | None = None  # those that a user gave the fit
    # In the pooled model of a fit with groups: the fields of the request that each group settles for itself.
    group_choices: dict[str, Any] = field(default_factory=dict)
    # In the pooled model of a joint fit: the covariance of all the groups' estimates, which are not independent.
    joint_covariance: StoredCovariance | None = None
    first_version: int = VERSION  # in which it was written, before any upgrade

    @cached_property
    def spec(self) -> ModelSpec:
        return parse_model(self.model)

    @property
    def classes(self) -> list[str | None] | None:
        """Each component's name: the one that it was given, or else its label in the data."""
        labels = self.parameters.get("classes")
        if self.class_names is None:
            return labels
        labels = labels or [None] * len(self.class_names)
        return [name or label for name, label in zip(self.class_names, labels, strict=True)]

    def build(self) -> tuple[Family, Parameters]:
        """The model's mathematics with no parameter held, and the fitted parameters as its arrays."""
        family = self.spec.build(self.layout)
        return family, family.parse(self.parameters)


_ADAPTER = TypeAdapter(ModelDocument)


def dump(document: ModelDocument) -> dict[str, Any]:
    """Plain values, ready to be written as JSON."""
    return {"format": FORMAT, "version": VERSION, **_ADAPTER.dump_python(document)}


def load(stored: Any) -> ModelDocument:
    """From what `dump` gave in this or any earlier version. Damage raises ValueError, LookupError or TypeError."""
    if not isinstance(stored, dict) or stored.get("format") != FORMAT:
        raise InvalidRequest("not_a_model", "This is not a model exported by emserve.")
    version = stored.get("version")
    if version not in range(1, VERSION + 1):
        detail = (
            f"The model has format version {version}, and this emserve reads up to {VERSION}. Upgrade it."
        )
        raise InvalidRequest("model_too_new", detail)
    return _ADAPTER.validate_python(upgrade(stored))
