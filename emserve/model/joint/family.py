"""One model for each group, side by side. Their log-likelihoods add, and so do their Qs.

It is only fitted. Afterwards each group's model is stored and served by itself.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from emserve.em.acceleration.lbfgs import Lbfgs
from emserve.em.axes import NamedArray
from emserve.em.data import Rows
from emserve.em.model import Part, unsupported
from emserve.em.prior import Prior
from emserve.errors import Notice
from emserve.model.factor_scale import standard_values
from emserve.model.family import Family, Initializer
from emserve.model.joint.acceleration import JointLbfgs
from emserve.model.joint.members import Member, by_group, without_group
from emserve.model.joint.starts import JointInitializer
from emserve.model.results import RowResults
from emserve.numerics.arrays import Array, Parameters, Statistics, Sums

# The keys under which each group's exported numbers stand.
PARAMETERS = "groups"
DERIVED = "derived"
RESULT_FIELDS = ("label", "probabilities", "noise_probability", "log_density")


class JointGroups(Family):
    def __init__(self, families: Mapping[str, Family], pooled: Parameters | None = None) -> None:
        """`families` are alike, by the groups' names. `pooled` is one optimum of theirs for all the rows."""
        self.members = [Member(number, *entry) for number, entry in enumerate(families.items())]
        self.pooled = pooled
        first = self.members[0].family
        self.variables = first.variables
        self.n_components = first.n_components
        self.unit = first.unit  # type: ignore[misc]
        self.classes = first.classes
        self.has_classes = first.has_classes
        self.unimodal = first.unimodal
        self.sample_windows = first.sample_windows
        self.variant = first.variant
        self.defers_q = first.defers_q
        self.cost = first.cost._replace(step=len(families) * first.cost.step)
        self.specs = self._joined(lambda each: each.family.specs)
        self.fixed = frozenset(self._joined(lambda each: dict.fromkeys(each.family.fixed)))
        self.generalized = frozenset(self._joined(lambda each: dict.fromkeys(each.family.generalized)))
        if isinstance(first.accelerator, Lbfgs):
            self.accelerator = JointLbfgs(self.members)

    def _joined(self, arrays_of: Callable[[Member], dict[str, Any]]) -> dict[str, Any]:
        joined: dict[str, Any] = {}
        for member in self.members:
            joined |= member.named(arrays_of(member))
        return joined

    def _each(self, method: str, *arguments: dict[str, Any]) -> Iterator[Any]:
        """What that method gives for each group's share of the arguments."""
        for member in self.members:
            yield getattr(member.family, method)(*map(member.own, arguments))

    def _each_joined(self, method: str, *arguments: dict[str, Any]) -> dict[str, Any]:
        found = list(self._each(method, *arguments))
        return self._joined(lambda member: found[member.number])

    @property
    def n_parameters(self) -> int:
        return sum(member.family.n_parameters for member in self.members)

    @property
    def block_rows(self) -> int:
        return self.members[0].family.block_rows

    # Fitting

    def has_observations(self, rows: Rows) -> Array:
        return self.members[0].family.has_observations(without_group(rows))

    def n_values(self, n_cells: Array) -> float:
        return self.members[0].family.n_values(n_cells)

    def pack(self, rows: Rows) -> dict[int, Any]:
        return {number: self.members[number].family.pack(own) for number, _, own in by_group(rows)}

    def prepare(self, parameters: Parameters) -> list[Any]:
        return list(self._each("prepare", parameters))

    def e_step(self, prepared: list[Any], block: dict[int, Any]) -> Sums:
        """It has sums only for the groups in the block."""
        sums: Sums = {"log_likelihood": 0.0}
        for number, own in block.items():
            member = self.members[number]
            found = member.family.e_step(prepared[number], own)
            sums |= member.named(found) | {"log_likelihood": sums["log_likelihood"] + found["log_likelihood"]}
        return sums

    def finalize_statistics(self, parameters: Parameters, sums: Sums) -> Statistics:
        return self._each_joined("finalize_statistics", parameters, sums)

    def m_step(self, statistics: Statistics, previous: Parameters) -> Parameters:
        return self._each_joined("m_step", statistics, previous)

    def expected_log_density(self, statistics: Statistics, parameters: Parameters) -> Array:
        return np.sum(list(self._each("expected_log_density", statistics, parameters)), axis=0)

    def use_prior(self, prior: Prior) -> None:
        """Its scales come from all the rows, so a group with a stuck sensor has them too."""
        prior = replace(prior, rows=without_group(prior.rows))
        for member in self.members:
            member.family.use_prior(prior)

    def log_prior(self, parameters: Parameters) -> Array:
        return np.sum(list(self._each("log_prior", parameters)), axis=0)

    def project(self, parameters: Parameters) -> Parameters:
        return self._each_joined("project", parameters)

    def degenerate(self, statistics: Statistics, parameters: Parameters) -> Array:
        return np.any(list(self._each("degenerate", statistics, parameters)), axis=0)

    def isolated_size(self, statistics: Statistics, parameters: Parameters) -> Array:
        return np.min(list(self._each("isolated_size", statistics, parameters)), axis=0)

    def parts(self) -> list[Part]:
        return [part.within(each.prefix, each.own) for each in self.members for part in each.family.parts()]

    def initializer(self, rows: Rows) -> Initializer:
        return JointInitializer(self.members, rows, self.pooled)

    # Describing the fit

    def infer(self, parameters: Parameters, rows: Rows) -> RowResults:
        places = []
        found = []
        for number, is_own, own in by_group(rows):
            member = self.members[number]
            places.append(np.flatnonzero(is_own[rows.first_rows] if self.unit.predicts_units else is_own))
            found.append(vars(member.family.infer(member.own(parameters), own)))
        order = np.argsort(np.concatenate(places))
        names = [name for name in RESULT_FIELDS if found[0][name] is not None]
        fields: dict[str, Any] = {
            name: np.concatenate([each[name] for each in found])[order] for name in names
        }
        return RowResults(**fields)

    def mean_sums(self, parameters: Parameters, rows: Rows, results: RowResults) -> Array:
        found = []
        for number, _, own in by_group(rows):
            family = self.members[number].family
            values = self.members[number].own(parameters)
            found.append(family.mean_sums(values, own, family.infer(values, own)))
        return np.sum(found, axis=0)

    def impute(self, parameters: Parameters, rows: Rows) -> Array:
        raise unsupported("impute without a group")

    def simulate(self, parameters: Parameters, rows: Rows, rng: np.random.Generator) -> Array:
        values = np.empty(rows.values.shape)
        for number, is_own, own in by_group(rows):
            member = self.members[number]
            values[:, is_own] = member.family.simulate(member.own(parameters), own, rng)
        return values

    def sample(self, parameters: Parameters, n: int, rng: np.random.Generator) -> Rows:
        raise unsupported("draw rows without a group")

    def diagnose(self, statistics: Statistics, parameters: Parameters) -> list[Notice]:
        return [notice for found in self._each("diagnose", statistics, parameters) for notice in found]

    def component_means(self, parameters: Parameters) -> Array:
        """[groups × K, d]"""
        return np.concatenate(list(self._each("component_means", parameters)))

    # Names

    def _named(self, key: str, arrays_of: Callable[[Family], Sequence[NamedArray]]) -> list[NamedArray]:
        return [
            replace(array, path=(key, member.name, *array.path), at={"group": member.name, **array.at})
            for member in self.members
            for array in arrays_of(member.family)
        ]

    def _by_name(self, method: str, parameters: Parameters) -> dict[str, Any]:
        return dict(
            zip((member.name for member in self.members), self._each(method, parameters), strict=True)
        )

    def named_arrays(self) -> list[NamedArray]:
        return self._named(PARAMETERS, lambda family: family.named_arrays())

    def derived_arrays(self) -> list[NamedArray]:
        return self._named(DERIVED, lambda family: family.derived_arrays())

    def export(self, parameters: Parameters) -> dict[str, Any]:
        return {PARAMETERS: self._by_name("export", parameters)}

    def derived_figures(self, parameters: Parameters) -> dict[str, Any]:
        return {DERIVED: self._by_name("derived_figures", parameters)}

    def parse(self, given: dict[str, Any]) -> Parameters:
        """Where a group's factors have no scale given, they get the standard one."""
        return {
            name: value
            for each in self.members
            if (own := given.get(PARAMETERS, {}).get(each.name)) is not None
            for name, value in each.named(standard_values(each.family.specs) | each.family.parse(own)).items()
        }

    # Label switching

    def component_order_key(self, statistics: Statistics, parameters: Parameters) -> Array | None:
        keys = list(self._each("component_order_key", statistics, parameters))
        return None if keys[0] is None else np.sum(keys, axis=0)

    def distances(self, parameters: Parameters, reference: Parameters) -> Array:
        return np.sum(list(self._each("distances", parameters, reference)), axis=0)

    def canonical_rotation(self, parameters: Parameters, given: Parameters) -> Parameters:
        """Each group's classes also follow the pooled model's. Constraints undo that where they tie the numbering."""
        parameters = self._each_joined("canonical_rotation", parameters, given)
        if (pooled := self.pooled) is None or given or not self.has_classes:
            return parameters
        return self.align(parameters, self._joined(lambda _: pooled))

    def align(self, parameters: Parameters, reference: Parameters) -> Parameters:
        return self._each_joined("align", parameters, reference)

    def match(self, parameters: Parameters, reference: Parameters) -> Parameters:
        return self._each_joined("match", parameters, reference)
