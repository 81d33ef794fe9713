"""A request whose constraints bear on its groups, and the one model that it makes of them."""

from collections.abc import Sequence
from dataclasses import replace

from emserve.model.constrained import constrained
from emserve.model.family import Family
from emserve.model.joint.family import JointGroups
from emserve.model.joint.scales import scale_constraints
from emserve.numerics.arrays import Parameters
from emserve.specs.base import ModelSpec
from emserve.specs.layout import Layout


def is_joint(spec: ModelSpec) -> bool:
    return spec.group_column is not None and any(each.involves_groups for each in spec.constraints)


def build_joint(
    spec: ModelSpec,
    layout: Layout,
    fixed: frozenset[str],
    names: Sequence[str],
    pooled: Parameters | None = None,
) -> Family:
    """For one candidate's `spec`, and the layout of one group. Raises InvalidRequest."""
    model = JointGroups({name: spec.build(replace(layout, fixed=fixed)) for name in names}, pooled)
    constraints = [*spec.short_forms(layout, fixed), *spec.stated_constraints]
    if layout.has_free_scale and model.members[0].family.standard_scale()[0]:
        constraints = [*scale_constraints(model, constraints), *constraints]
    return constrained(model, constraints)
