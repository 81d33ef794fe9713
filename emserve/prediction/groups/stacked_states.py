"""The states of many groups as arrays, where each group is one sequence and takes one step."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from emserve.blocks.unit_source import UnitSource
from emserve.documents.groups import Group, Stored
from emserve.model.sequences import SequenceFamily
from emserve.numerics import arrays
from emserve.numerics.arrays import Array, Fields
from emserve.prediction.continuation import STATE_KEYS, are_possible, fingerprint_of
from emserve.prediction.groups.states import GroupStates
from emserve.prediction.live_tail import LiveTail
from emserve.prediction.model import FittedModel
from emserve.prediction.sequence_alarms import TAIL


def is_one_sequence(document: Stored) -> bool:
    return bool(document.get("sequences")) and document["sequences"]["names"] == [None]


@dataclass(frozen=True)
class Step:
    """Of the groups whose rows directly follow their states. Its arrays and lists have an entry for each."""

    units: Array
    carried: Fields
    tail: LiveTail
    groups: list[str]
    next_states: list[dict[str, Any]]  # which lack their `states`
    request: GroupStates

    def finish(self, final: Fields, log_p: Array, is_scored: Array) -> Array:
        """The rows' log p by their live tails. Gives the groups that are scored their new states."""
        log_p, tails = self.tail.follow(-log_p, log_p, np.ones(len(log_p), dtype=int), self.carried[TAIL])
        listed = {name: each[:, None].tolist() for name, each in (final | {TAIL: tails}).items()}
        for place in np.flatnonzero(is_scored).tolist():
            state = self.next_states[place]
            state["states"] = {name: each[place] for name, each in listed.items()}
            self.request.update(self.groups[place], state)
        return log_p


class StackedStates:
    """It reads and writes each group's state as `Continuation` does, and leaves to that any that it would refuse."""

    def __init__(self, pooled: FittedModel, groups: Sequence[Group], documents: Sequence[Stored]) -> None:
        assert isinstance(pooled.predictor.family, SequenceFamily)
        self._family = pooled.predictor.family
        self._names = [group.name for group in groups]
        self._fingerprints = [fingerprint_of(each["parameters"], pooled.layout) for each in documents]
        self._n_rows = np.array([each["n"] for each in documents])
        ends = [each["sequences"] for each in documents]
        self._last_times = [each["last_times"][0] if each["last_times"] else None for each in ends]
        self._training = _stacked([each["states"] for each in ends], list(ends[0]["states"]))
        self._training[TAIL] = LiveTail(None, self._n_rows).start

    def step(self, request: GroupStates, ranks: Array, source: UnitSource, units: Array) -> Step | None:
        """The groups of these ranks have the rows of these units. None if there is no such step to take."""
        if request.resume is None:
            return None
        listed = ranks.tolist()
        given = [request.states.get(self._names[rank]) for rank in listed]
        last_times = [self._last_times[rank] if request.resume else None for rank in listed]
        carried = arrays.take(self._training, ranks)
        if not request.resume:
            carried = {name: np.full_like(each, np.nan) for name, each in carried.items()}
        if sent := [place for place, state in enumerate(given) if state is not None]:
            if not (states := self._parsed([given[place] for place in sent], ranks[sent].tolist())):
                return None
            for name, each in states.items():
                carried[name][sent] = each
            last_times = [
                state["last_times"][0] if state else time
                for state, time in zip(given, last_times, strict=True)
            ]
        if not len(kept := np.flatnonzero(_follow_directly(source, units, last_times))):
            return None
        times = [None] * len(kept) if source.times is None else source.times[units[kept]].tolist()
        next_states = [
            {
                "model": self._fingerprints[listed[place]],
                "follows_training": state["follows_training"] if (state := given[place]) else request.resume,
                "sequences": [None],
                "last_times": [time],
            }
            for place, time in zip(kept.tolist(), times, strict=True)
        ]
        names = [self._names[rank] for rank in ranks[kept].tolist()]
        tail = LiveTail(None, self._n_rows[ranks[kept]])
        return Step(units[kept], arrays.take(carried, kept), tail, names, next_states, request)

    def _parsed(self, given: list[Any], ranks: list[int]) -> Fields | None:
        try:
            for state, rank in zip(given, ranks, strict=True):
                (time,) = state["last_times"]
                if not (
                    state.keys() == STATE_KEYS
                    and state["model"] == self._fingerprints[rank]
                    and state["sequences"] == [None]
                    and isinstance(state["follows_training"], bool)
                    and (time is None or abs(time) < 2**63)
                ):
                    return None
            states = _stacked([state["states"] for state in given], list(self._training))
        except (KeyError, TypeError, ValueError, OverflowError):
            return None
        has_shapes = all(each.shape[1:] == self._training[name].shape[1:] for name, each in states.items())
        return states if has_shapes and are_possible(self._family, states) else None


def _stacked(states: list[dict[str, Any]], names: list[str]) -> Fields:
    """From the states of one sequence each. Raises ValueError if one has more."""
    return {name: np.array([each[name] for each in states], dtype=float).squeeze(axis=1) for name in names}


def _follow_directly(source: UnitSource, units: Array, last_times: list[float | None]) -> Array:
    """[units] whether each one's row comes after its last, with no step absent between them."""
    timed = [place for place, time in enumerate(last_times) if time is not None]
    if not timed:
        return np.ones(len(units), dtype=bool)
    early = source.follow_on(units[timed], np.array([last_times[place] for place in timed]))
    return np.asarray((source.absent_before[units] == 0) & ~np.isin(units, early))
