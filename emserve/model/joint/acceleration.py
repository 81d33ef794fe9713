"""The groups' gradients as one, for families that L-BFGS accelerates."""

from collections.abc import Iterable, Sequence
from typing import cast

from emserve.em.acceleration.lbfgs import Gradient, Lbfgs
from emserve.model.joint.members import Member
from emserve.numerics.arrays import Parameters, Statistics


class JointLbfgs(Lbfgs):
    def __init__(self, members: Sequence[Member]) -> None:
        self._members = members
        self.n_pairs = _accelerator(members[0]).n_pairs
        self.moves_matrices_linearly = _accelerator(members[0]).moves_matrices_linearly
        self.fixed = frozenset(each.prefix + name for each in members for name in each.family.fixed)

    def _joined(self, found: Iterable[Parameters]) -> Parameters:
        pairs = zip(self._members, found, strict=True)
        return {name: value for member, own in pairs for name, value in member.named(own).items()}

    def gradient(self, statistics: Statistics, parameters: Parameters) -> Gradient:
        found = [
            _accelerator(each).gradient(each.own(statistics), each.own(parameters)) for each in self._members
        ]

        def precondition(vector: Parameters) -> Parameters:
            return self._joined(found[each.number].precondition(each.own(vector)) for each in self._members)

        position = self._joined(each.position for each in found)
        return Gradient(position, self._joined(each.gradient for each in found), precondition)

    def parameters_at(self, position: Parameters) -> Parameters:
        return self._joined(_accelerator(each).parameters_at(each.own(position)) for each in self._members)


def _accelerator(member: Member) -> Lbfgs:
    """Looked up each time, since a prior or a constraint replaces it."""
    return cast(Lbfgs, member.family.accelerator)
