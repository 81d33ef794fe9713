"""Where the training sequences ended, for new rows and forecasts to carry on from."""

from typing import Any

import numpy as np
import pyarrow as pa

from emserve.blocks.groups import GroupedSource
from emserve.blocks.time_gaps import Frequency
from emserve.errors import InvalidRequest, Notice
from emserve.numerics import arrays
from emserve.numerics.arrays import Array
from emserve.search.family import Family
from emserve.specs.layout import Layout
from emserve.tables.columns import quoted
from emserve.tables.levels import match_levels


class FinalStates:
    def __init__(self, stored: dict[str, Any]) -> None:
        self.names: list[str | None] = stored["names"]
        self.states = {name: np.array(value) for name, value in stored["states"].items()}
        self.frequency = stored["cadence"] and Frequency(**stored["cadence"])
        self._last_times = stored["last_times"] and np.array(stored["last_times"])
        self._places = {name: place for place, name in enumerate(self.names)}

    def carried_into(self, groups: GroupedSource) -> tuple[dict[str, Array], list[Notice]]:
        """For each sequence, the last state of the training sequence of its name, or NaN if there was none."""
        names, notices = groups.names.to_pylist(), []
        places = np.array([0 if name is None else self._places.get(name, -1) for name in names])
        if (places < 0).any():
            known, own = pa.array(self.names, pa.string()), groups.names.cast(pa.string())
            places = (
                match_levels(own, known, groups.encoder.layout.group_column or "", is_text=True)
                .fill_null(-1)
                .to_numpy()
            )
        carried = arrays.take(self.states, places)
        for states in carried.values():
            states[places < 0] = np.nan
        if len(new := np.flatnonzero(places < 0)):
            detail = (
                f"{len(new):,} of the sequences, such as {quoted(names[new[0]])}, were not in the training data, "
                "so they start afresh."
            )
            notices.append(Notice("new_sequence", detail))
        known = np.flatnonzero(places >= 0)
        if self._last_times is not None and len(
            early := groups.follow_on(known, self._last_times[places[known]])
        ):
            detail = (
                f"Row {early.min() + 1} is no later than the last training row of its sequence, yet it is scored as "
                "the step after it. Send only later rows, or set continue to false."
            )
            notices.append(Notice("overlaps_training", detail))
        return carried, notices


def check_continuation(family: Family, layout: Layout, resume: bool | None) -> None:
    if resume and family.unit != "sequence":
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
