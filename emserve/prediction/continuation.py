"""Where sequences ended, for new rows and forecasts to carry on from: in training, or in a caller's `state`."""

import hashlib
import json
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from emserve.blocks.unit_source import UnitSource
from emserve.documents.model import SequenceEnds
from emserve.errors import InvalidRequest, Notice
from emserve.model.family import Family
from emserve.model.sequences import SequenceFamily
from emserve.numerics.arrays import Array, Fields
from emserve.prediction.live_tail import LiveTail
from emserve.prediction.sequence_alarms import TAIL, TAILS
from emserve.specs.layout import Layout
from emserve.tables.columns import quoted
from emserve.tables.levels import match_levels

Resume = bool | dict[str, Any] | None  # the API's `continue`

STATE_KEYS = {"model", "follows_training", "sequences", "last_times", "states"}
ZONES = "time_zones"  # in a state whose rows have ruled out some of the fit's
# A state must fit in the next request, beside its rows.
MOST_STATE_VALUES, MOST_NAME_BYTES = 1_800_000, 8 * 2**20
STATE_LEFT_OUT = Notice(
    "state_left_out",
    "There are too many sequences for a `state` that could be sent back, so the reply has none. "
    "To get one, send fewer sequences at a time.",
)


@dataclass(frozen=True)
class FinalStates:
    names: list[str | None]
    states: Fields  # [sequences, …]
    last_times: list[float | None]

    @classmethod
    def of_training(cls, stored: SequenceEnds, tails: Fields) -> "FinalStates":
        """Every sequence begins with the same `tails`."""
        states = {name: np.array(value, dtype=float) for name, value in stored.states.items()}
        states |= {
            name: np.broadcast_to(tail, (len(stored.names), len(tail))) for name, tail in tails.items()
        }
        times: list[float | None] = [*stored.last_times] if stored.last_times else [None] * len(stored.names)
        return cls(stored.names, states, times)

    @cached_property
    def _places(self) -> dict[str | None, int]:
        return {name: place for place, name in enumerate(self.names)}

    def places_of(self, names: list[str | None], column: str) -> Array:
        """−1 for a name that is not among these."""
        places = np.array([self._places.get(name, -1) for name in names])
        if (places < 0).any() and None not in names:
            own, known = pa.array(names, pa.string()), pa.array(self.names, pa.string())
            return match_levels(own, known, column, is_text=True).fill_null(-1).to_numpy()
        return places


class Continuation:
    """One request's sequences: each carries on from the caller's state, else from training, else starts afresh."""

    def __init__(
        self,
        family: SequenceFamily,
        training: FinalStates,
        fingerprint: str,
        time_zones: tuple[str, ...],
        resume: Resume,
        scores_training: bool = False,
    ) -> None:
        """The training sequences themselves begin as they did in the fit, and not as new ones do."""
        self._scores_training = scores_training
        self._family = family
        self._training = training
        self._fingerprint = fingerprint
        self._fits_zones = self._zones = time_zones
        self._given = None
        self._follows_training = bool(resume)
        if isinstance(resume, dict):
            self._given = self._parse(resume)
            self._follows_training = resume["follows_training"]
        self._known_as: dict[int, str | None] = {}  # sequences whose names were spelt otherwise before

    def _parse(self, state: dict[str, Any]) -> FinalStates:
        if isinstance(state.get("model"), str) and state["model"] != self._fingerprint:
            raise another_fits_state()
        try:
            # A state that was stored without its tail has learnt nothing yet.
            sent = {TAIL: self._training.states[TAIL][[0] * len(state["sequences"])], **state["states"]}
            states = {name: np.array(sent[name], dtype=float) for name in self._training.states}
            given = FinalStates(state["sequences"], states, state["last_times"])
            self._zones = tuple(state.get(ZONES, self._fits_zones))
            if (
                state.keys() - {ZONES} == STATE_KEYS
                and set(self._zones) <= set(self._fits_zones)
                and isinstance(state["follows_training"], bool)
                and self._is_valid(given)
            ):
                return given
        except (KeyError, TypeError, ValueError, OverflowError):
            pass
        raise invalid_state()

    def _is_valid(self, given: FinalStates) -> bool:
        names, times = given.names, given.last_times
        return (
            isinstance(names, list)
            and set(map(type, names)) <= {str, type(None)}
            and len(set(names)) == len(names) == len(times)
            and all(time is None or abs(time) < 2**63 for time in times)
            and all(
                states.shape == (len(names), *self._training.states[name].shape[1:])
                for name, states in given.states.items()
            )
            and are_possible(self._family, given.states)
        )

    @property
    def ends(self) -> FinalStates:
        """What a forecast without data follows."""
        return self._given or self._training

    def in_known_zones(self, layout: Layout) -> Layout:
        return layout if self._zones == self._fits_zones else layout.in_zones(self._zones)

    @property
    def needs_names(self) -> bool:
        """Whether rows must say which sequence they continue."""
        return self._follows_training or (self._given is not None and None not in self._given.names)

    def carried_into(self, unit_source: UnitSource) -> tuple[Fields, list[Notice]]:
        """For each sequence, the last state of the earlier sequence of its name, or NaN if there was none."""
        sources = [each for each in (self._given, self._follows_training and self._training) if each]
        if self._scores_training:
            return {}, []
        names = self._names(unit_source)
        notices = []
        carried = {
            name: np.full((len(names), *ends.shape[1:]), np.nan)
            for name, ends in self._training.states.items()
        }
        if not sources:
            return carried, []
        new = np.arange(len(names))
        for source in sources:
            places = source.places_of(
                [names[unit] for unit in new], unit_source.encoder.layout.unit_column or ""
            )
            units = new[places >= 0]
            new = new[places < 0]
            places = places[places >= 0]
            for name, states in source.states.items():
                carried[name][units] = states[places]
            self._known_as |= {
                u: source.names[p] for u, p in zip(units.tolist(), places.tolist(), strict=True)
            }
            notices += self._overlaps(
                unit_source, units, [source.last_times[place] for place in places], source
            )
            if not len(new):
                return carried, notices
        where = " or ".join("the state" if each is self._given else "the training data" for each in sources)
        detail = (
            f"{len(new):,} of the sequences, such as {quoted(names[new[0]] or '')}, were not in {where}, "
            "so they start afresh."
        )
        return carried, [Notice("new_sequence", detail), *notices]

    def _names(self, unit_source: UnitSource) -> list[str | None]:
        names = unit_source.names.to_pylist()
        return (
            list(self._training.names)
            if names == [None] and unit_source.encoder.layout.single_sequence
            else names
        )

    def _overlaps(
        self, unit_source: UnitSource, units: Array, times: list[float | None], source: FinalStates
    ) -> list[Notice]:
        timed = [place for place, time in enumerate(times) if time is not None]
        if not timed or not len(
            early := unit_source.follow_on(units[timed], np.array([times[p] for p in timed]))
        ):
            return []
        code, last, way_out = (
            ("overlaps_training", "training row", "set continue to false")
            if source is self._training
            else ("overlaps_state", "scored row", "send the state from before that row")
        )
        detail = (
            f"Row {early.min() + 1} is no later than the last {last} of its sequence, yet it is scored as "
            f"the step after it. Send only later rows, or {way_out}."
        )
        return [Notice(code, detail)]

    def state_after(self, unit_source: UnitSource, final: Fields) -> dict[str, Any] | None:
        """The sequences of these rows, and those of the given state that had none. None if they are too many."""
        n_values = 2 + sum(_n_json_values(states.shape[1:]) for states in final.values())
        if (
            len(unit_source.names) * n_values > MOST_STATE_VALUES
            or unit_source.names.nbytes > MOST_NAME_BYTES
        ):
            return None
        names = [self._known_as.get(unit, name) for unit, name in enumerate(self._names(unit_source))]
        times = unit_source.ends()["last_times"] or [None] * len(names)
        if given := self._given:
            moved = set(names)
            idle = [place for place, name in enumerate(given.names) if name not in moved]
            names += [given.names[place] for place in idle]
            times += [given.last_times[place] for place in idle]
            final = {name: np.concatenate([value, given.states[name][idle]]) for name, value in final.items()}
        if len(names) * n_values > MOST_STATE_VALUES:
            return None
        zones = unit_source.encoder.layout.time_zones
        return {
            "model": self._fingerprint,
            "follows_training": self._follows_training,
            "sequences": names,
            "last_times": times,
            "states": {name: states.tolist() for name, states in final.items()},
            **({} if zones == self._fits_zones else {ZONES: list(zones)}),
        }


def fingerprint_of(parameters: dict[str, Any], layout: Layout) -> str:
    """It tells fits apart in the service and offline alike, where a model has no id."""
    content = json.dumps([parameters, layout.names], sort_keys=True)
    return hashlib.sha256(content.encode()).hexdigest()[:20]


def are_possible(family: SequenceFamily, states: Fields) -> bool:
    """Whether rows could have led to these states, which a caller sent."""
    return (
        all(np.isfinite(each).all() for each in states.values())
        and family.is_possible(states)
        and all(LiveTail.is_possible(states[name]) for name in TAILS if name in states)
    )


def another_fits_state() -> InvalidRequest:
    detail = (
        "This state comes from another fit, as it does once an alias has moved. Send it to the fit that "
        "gave it, or score the sequences' recent rows with continue false for a new state."
    )
    return InvalidRequest("state_of_another_fit", detail, field="continue")


def invalid_state() -> InvalidRequest:
    detail = "`continue` is true, false, or the `state` of an earlier prediction, sent back unchanged."
    return InvalidRequest("invalid_state", detail, field="continue")


def _n_json_values(shape: tuple[int, ...]) -> int:
    """Of an array: its numbers, and the lists that hold them."""
    return 1 + int(np.cumprod(shape).sum())


def check_continuation(family: Family, layout: Layout, resume: Resume) -> None:
    if resume not in (None, False) and not family.unit.is_ordered:
        raise InvalidRequest(
            "unsupported", "Only sequence families can continue. Leave it out.", field="continue"
        )
    if resume is None and layout.single_sequence:
        raise InvalidRequest(
            "continue_required",
            'The fit had one sequence. Say "continue": true if these rows follow its last row, or false if they '
            "begin a new sequence.",
            field="continue",
        )
