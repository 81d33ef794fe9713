"""Starts for a joint model.

Where groups share much, the best start gives them all the same parameters. Where they share little, each group needs
a start from its own rows, with its components in the right order. Which it is cannot be known, so both are tried.
"""

from collections.abc import Sequence
from functools import cached_property

from emserve.em.data import Rows
from emserve.em.parameters import permute
from emserve.model.factor_scale import standard_values
from emserve.model.family import Initializer, Move, Start
from emserve.model.joint.members import Member, by_group, without_group
from emserve.numerics import arrays
from emserve.numerics.arrays import Parameters

ROWS_PER_COMPONENT = 5  # with fewer, a group's own rows give no start


class JointInitializer(Initializer):
    def __init__(self, members: Sequence[Member], rows: Rows, pooled: Parameters | None) -> None:
        self._members = members
        self._rows = rows
        self._family = family = members[0].family
        self._pooled = pooled and family.project(standard_values(family.specs) | pooled)
        self._common = family.initializer(without_group(rows))

    @cached_property
    def _own(self) -> dict[int, Initializer]:
        """An initializer for each group that has enough rows, by the group's number."""
        fewest = ROWS_PER_COMPONENT * self._family.n_components
        return {
            number: self._members[number].family.initializer(rows)
            for number, _, rows in by_group(self._rows)
            if (rows.weights > 0).sum() >= fewest
        }

    def _for_all(self, parameters: Parameters) -> Parameters:
        return {name: value for each in self._members for name, value in each.named(parameters).items()}

    def fresh(self, starts: Sequence[Start], given: Parameters) -> Parameters:
        common = self._common.fresh(starts, self._members[0].own(given))
        singles = []
        for run, start in enumerate(starts):
            one = self._pooled if self._pooled and start.number < 2 else arrays.take(common, [run])
            singles.append(
                self._for_all(one) | (self._apart(one, start, given) if start.number % 3 == 1 else {})
            )
        return arrays.join(singles)

    def _apart(self, common: Parameters, start: Start, given: Parameters) -> Parameters:
        """A start for each group from its own rows, with its components numbered as in the common start."""
        started: Parameters = {}
        for number, initializer in self._own.items():
            member = self._members[number]
            own = initializer.fresh([Start(start.number // 3, start.rng)], member.own(given))
            started |= member.named(member.family.align(own, common))
        return started

    def moves(self, moves: Sequence[Move]) -> Parameters | None:
        singles = []
        for move in moves:
            for start in move.starts:
                if (moved := self._moved(move, start)) is None:
                    return None
                singles.append(moved)
        return arrays.join(singles)

    def _moved(self, move: Move, start: Start) -> Parameters | None:
        """A start that moves one group's optimum, for all groups or only that one, or swaps its components."""
        assert isinstance(move.donor, JointInitializer)
        member = self._members[int(start.rng.integers(len(self._members)))]
        optimum = member.own(move.optimum)
        kind = start.number % 3 if move.donor is self and member.number in self._own else 0
        if kind == 0:
            moved = self._common.moves([Move(move.donor._common, optimum, [start])])
            return moved and self._for_all(moved)
        if kind == 1:
            initializer = self._own[member.number]
            moved = initializer.moves([Move(initializer, optimum, [start])])
            return moved and move.optimum | member.named(member.family.align(moved, optimum))
        if not self._family.has_classes:
            return None
        order = start.rng.permutation(self._family.n_components)
        return move.optimum | member.named(permute(member.family.specs, optimum, order))
