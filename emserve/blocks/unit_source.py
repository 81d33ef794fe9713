"""Rows gathered into sequences, subjects or items, however they are interleaved.

The rows go to scratch files. Memory grows only with the number of units, and with the longest of them.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from emserve.blocks.faults import RowFaults
from emserve.blocks.group_samples import ranks, thinned_subjects, windows_of_units
from emserve.blocks.scratch import scratch_array
from emserve.blocks.source import Source
from emserve.blocks.time_gaps import Gaps
from emserve.blocks.units import number_units
from emserve.em.data import Rows, Unit
from emserve.errors import Decision, InvalidRequest, Notice
from emserve.limits import Limits
from emserve.numerics.arrays import Array
from emserve.specs.clock import Frequency
from emserve.specs.encoding import Encoder
from emserve.specs.times import REPEATED_SHARE, times_of
from emserve.tables.columns import quoted
from emserve.tables.table import Table
from emserve.tables.zones import HOUR, is_shown_twice

SORTED_AT_ONCE = 2**18
FEW_REPEATS = 60  # an hour of minutes, which a small live request may hold when clocks change


class UnitSource(Source):
    """Units come in order of first appearance, and their rows in order of time.

    On a regular clock, an absent step becomes a row with no cells, which counts in `n_rows` and `lengths`.
    """

    def __init__(
        self,
        table: Table,
        encoder: Encoder,
        unit: Unit,
        folder: Path | None,
        limits: Limits | None = None,
        faults: RowFaults | None = None,
        can_jump: bool = False,
    ) -> None:
        """Where `faults` are collected, rows that repeat a time are left out, unless they are few.

        A caller that `can_jump` must itself carry each sequence across its `jumps`. For any other, a row that
        shares the step of the one before it is left out.
        """
        self._faults = faults or RowFaults()
        self.n_rows = table.n_rows
        self.encoder = encoder
        self._unit = unit
        self.table = table
        units = number_units(table, encoder.layout, unit, folder)
        self.names = units.names
        self.lengths = units.lengths
        self.unit_of_row = units.of_rows
        self._enforce_length(limits)
        self.n_left_out = 0  # of the table's rows, for a fault
        self._starts = np.append(0, np.cumsum(self.lengths))
        self._stacked = scratch_array((self.n_stacked, self.n_rows), folder)
        self.input_rows = scratch_array((self.n_rows,), folder, int)  # where each row stood in the table
        self.times: Array | None = None
        self.is_absent: Array | None = None  # [n] whether a row stands for an absent step, if any does
        self._gaps: Gaps | None = None
        self._repeated_rows = np.empty(0, dtype=int)
        # The places of the rows that share a step or go back, before the gaps are filled, and `n_absent` before each.
        self._shared = np.empty((2, 0), dtype=int)
        self._lacks_steps = False  # and not only the hour that clocks skip
        self.absent_before = np.zeros(len(self.lengths), dtype=int)  # steps since each unit's earlier rows
        self._scatter(table, units.of_rows, folder)
        frequency = encoder.layout.frequency
        if self.times is not None:
            repeats = self._sort(self.times)
            can_share = can_jump and frequency is not None and frequency.shares_steps
            if len(repeats) > max(REPEATED_SHARE * self.n_rows, FEW_REPEATS * can_share):
                self._drop_repeats(repeats)
            else:
                self._repeated_rows = self._given(repeats)
        if encoder.training and encoder.layout.weight_column is not None:
            self._check_weights()
        if unit.shares_class:
            self._check_subjects()
        if self.times is not None and frequency is not None:
            if frequency.shares_steps:
                self._find_shared_steps(frequency, can_jump)
            self._fill_gaps(self.times, frequency, can_jump, folder)
            self._enforce_length(limits)
        self._share_unit_values()

    def _enforce_length(self, limits: Limits | None) -> None:
        if limits is not None:
            subject = f"The longest {self._unit}'s number of rows"
            limits.enforce("max_sequence_rows", self.longest_unit, subject, "Split it into several")

    def _scatter(self, table: Table, unit_of_row: Array, folder: Path | None) -> None:
        """Put each row in its unit's span, in the table's order."""
        layout = self.encoder.layout
        column = layout.time_column
        cursors = self._starts[:-1].copy()
        first = 0
        inputs = [name for name in layout.inputs(self.encoder.training) if table.has(name)]
        for batch in table.batches([*dict.fromkeys([*inputs, *layout.time_columns])]):
            units = unit_of_row[first : first + batch.num_rows]
            order = np.argsort(units, kind="stable")
            ordered = units[order]
            places = np.empty_like(order)
            places[order] = cursors[ordered] + np.arange(len(units)) - np.searchsorted(ordered, ordered)
            np.add.at(cursors, units, 1)
            stacked = np.zeros((self.n_stacked, len(units)))
            self.stack(self.encoder.encode(batch, first), stacked)
            self._stacked[:, places] = stacked
            self.input_rows[places] = first + np.arange(len(units))
            if column is not None:
                times = times_of(batch, table, layout, first)
                if self.times is None:
                    self.times = scratch_array((self.n_rows,), folder, times.dtype)
                self.times[places] = times
            first += len(units)

    def _given(self, places: Array) -> Array:
        """Where these rows stood in the table as the caller gave it."""
        return self.table.given_places(self.input_rows[places])

    def _followers(self) -> Iterator[tuple[slice, Array, Array]]:
        """Span by span of whole units: the number of each row's unit in it, and the rows that follow another."""
        for start, stop in pairwise(self.edges(SORTED_AT_ONCE)):
            lengths = self.lengths[self.units_of(start, stop)]
            units = np.arange(len(lengths)).repeat(lengths)
            yield slice(start, stop), units, start + 1 + np.flatnonzero(units[1:] == units[:-1])

    def _sort(self, times: Array) -> Array:
        """Gives the places of the rows that have the time of the row before, unless the layout allows ties.

        Such rows keep the table's order, or reverse it in a unit whose times never rise. A unit whose times fall
        only where clocks are set back is in order already.
        """
        allows_ties = self.encoder.layout.allows_ties
        repeats = [np.empty(0, dtype=int)]
        for span, units, followers in self._followers():
            ordinary = self._without_setbacks(times, followers)
            if len(fallen := ordinary[times[ordinary] < times[ordinary - 1]]):
                risen = followers[times[followers] > times[followers - 1]]
                backwards = np.setdiff1d(units[fallen - span.start], units[risen - span.start])
                places = np.arange(len(units)) * np.where(np.isin(units, backwards), -1, 1)
                keys = np.where(np.isin(units, units[fallen - span.start]), times[span], 0)
                order = span.start + np.lexsort((places, keys, units))
                for column in (*self._stacked, self.input_rows, times):
                    column[span] = column[order]
                ordinary = self._without_setbacks(times, followers)
            if not allows_ties:
                repeats.append(ordinary[times[ordinary] == times[ordinary - 1]])
        return np.concatenate(repeats)

    def _without_setbacks(self, times: Array, followers: Array) -> Array:
        return followers[~self._are_set_back(times[followers - 1], times[followers])]

    def _are_set_back(self, earlier: Array, later: Array) -> Array:
        """Whether each later time comes one step after the earlier, on a local clock that was set back an hour."""
        layout = self.encoder.layout
        frequency = layout.frequency
        if frequency is None or not layout.has_dates or layout.time_zones or frequency.step > HOUR:
            return np.zeros(len(later), dtype=bool)
        may_be = abs(later + HOUR - earlier - frequency.step) < frequency.step / 2
        if may_be.any():
            may_be[may_be] = is_shown_twice(earlier[may_be]) & is_shown_twice(later[may_be])
        return np.asarray(may_be)

    def _uneven_steps(self, frequency: Frequency) -> tuple[Array, Array]:
        """The places of the rows that are not one step after the row before, and `n_absent` before each."""
        assert self.times is not None
        places, sizes = [np.empty(0, dtype=int)], [np.empty(0, dtype=int)]
        for _, _, followers in self._followers():
            n_absent = frequency.n_absent(self.times[followers - 1], self.times[followers])
            places.append(followers[n_absent != 0])
            sizes.append(n_absent[n_absent != 0])
        return np.concatenate(places), np.concatenate(sizes)

    def _find_shared_steps(self, frequency: Frequency, can_jump: bool) -> None:
        assert self.times is not None
        places, sizes = self._uneven_steps(frequency)
        shared = places[sizes < 0]
        earlier, later = self.times[shared - 1], self.times[shared]
        is_step_later = frequency.runs_through_changes & (later - earlier > 0.75 * frequency.step)
        is_on_time = is_step_later | self._are_set_back(earlier, later)
        self._repeated_rows = self._given(shared[~is_on_time])
        if can_jump:
            self._shared = np.stack([shared, sizes[sizes < 0]])
        elif len(shared):
            self._drop(np.union1d(shared, self._steps_taken_again(frequency, places[sizes < -1])))

    def _steps_taken_again(self, frequency: Frequency, setbacks: Array) -> Array:
        """The places of the rows that follow these, until the clock is past the step at which it was set back."""
        assert self.times is not None
        found = [np.empty(0, dtype=int)]
        for place in setbacks.tolist():
            unit_end = self._starts[np.searchsorted(self._starts, place, side="right")]
            following = np.arange(place, min(unit_end, place + 2 * int(HOUR / frequency.step) + 1))
            found.append(following[frequency.n_absent(self.times[[place - 1]], self.times[following]) < 0])
        return np.concatenate(found)

    def _fill_gaps(self, times: Array, frequency: Frequency, can_jump: bool, folder: Path | None) -> None:
        """An absent step has the weight, and the place in the table, of the row before it."""
        places, sizes = self._uneven_steps(frequency)
        if not (is_gap := sizes > 0).any():
            return
        after = places[is_gap]
        self._lacks_steps = bool((times[after] - times[after - 1] > 1.25 * frequency.step).any())
        self._gaps = gaps = Gaps.of(places[is_gap], sizes[is_gap], self.n_rows, frequency, can_jump)
        n_steps = self.n_rows + int(gaps.filled.sum())
        stacked = scratch_array((self.n_stacked, n_steps), folder)
        input_rows = scratch_array((n_steps,), folder, int)
        self.times = scratch_array((n_steps,), folder, times.dtype)
        self.is_absent = scratch_array((n_steps,), folder, bool)
        for start, stop in pairwise([*range(0, self.n_rows, SORTED_AT_ONCE), self.n_rows]):
            moved = gaps.moved(np.arange(start, stop + 1))
            span = slice(moved[0], moved[-1])
            counts = np.diff(moved)
            sources = np.arange(start, stop).repeat(counts)
            offsets = ranks(counts)
            self.is_absent[span] = is_absent = offsets > 0
            input_rows[span] = self.input_rows[sources]
            self.times[span] = np.where(
                is_absent, frequency.times_after(times[sources], offsets), times[sources]
            )
            stacked[:, span] = self._stacked[:, sources]
            self.empty_cells(stacked[:, span], is_absent)
        self._stacked, self.input_rows, self.n_rows = stacked, input_rows, n_steps
        self._starts = gaps.moved(self._starts)
        self.lengths = np.diff(self._starts)

    @cached_property
    def jumps(self) -> tuple[Array, Array]:
        """The places of the rows that share a step or follow a gap that is not filled, and `n_absent` before each."""
        places, sizes = self._shared
        if (gaps := self._gaps) is None:
            return places, sizes
        places = gaps.moved(np.append(places, gaps.places[gaps.are_long]))
        sizes = np.append(sizes, (gaps.sizes - gaps.filled)[gaps.are_long])
        order = np.argsort(places)
        return places[order], sizes[order]

    def _drop_repeats(self, places: Array) -> None:
        rows, twins = self._given(places), self._given(places - 1)
        order = np.argsort(rows)
        rows = rows[order]
        twins = twins[order]
        column = self.encoder.layout.time_column or ""
        self._faults.add(
            rows, lambda row: repeated_time(column, twins[np.searchsorted(rows, row - 1)] + 1, row)
        )
        self.n_left_out = len(places)
        self._drop(places)

    def _drop(self, places: Array) -> None:
        assert self.times is not None
        self.n_rows = n = self.n_rows - len(places)
        for cells in (*self._stacked, self.input_rows, self.times):
            cells[:n] = np.delete(cells, places)
        self._stacked, self.input_rows, self.times = (
            self._stacked[:, :n],
            self.input_rows[:n],
            self.times[:n],
        )
        self._starts = self._starts - np.searchsorted(places, self._starts)
        self.lengths = np.diff(self._starts)

    def _check_weights(self) -> None:
        weights = self.unstack(self._stacked).weights
        firsts = self._starts[:-1]
        uneven = np.minimum.reduceat(weights, firsts) < np.maximum.reduceat(weights, firsts)
        if uneven.any():
            row = self.input_rows[firsts[uneven.argmax()]] + 1
            raise InvalidRequest(
                "uneven_weights",
                f"Weights vary within the {self._unit} that holds row {row}. "
                f"A weight repeats a whole {self._unit}, so give all its rows the same.",
                field="model.weight_column",
            )

    def _check_subjects(self) -> None:
        """A subject or an item has one class, so one label, and one value of each covariate that bears on it."""
        layout = self.encoder.layout
        rows = self.unstack(self._stacked)
        firsts = self._starts[:-1]
        covariates = zip(layout.covariates, () if rows.covariates is None else rows.covariates, strict=True)
        checked = [(variable.name, "membership_columns", cells) for variable, cells in covariates]
        if rows.labels is not None:
            checked.append(
                (str(layout.label_column), "label_column", np.where(rows.labels < 0, np.nan, rows.labels))
            )
        for name, field, cells in checked:
            if (varies := np.fmin.reduceat(cells, firsts) < np.fmax.reduceat(cells, firsts)).any():
                self._faults.add(
                    self._given(varies.repeat(self.lengths)), partial(_varies, self._unit, name, field)
                )

    def _share_unit_values(self) -> None:
        """A unit's own value that stands on one of its rows serves them all, unless another row contradicts it."""
        layout = self.encoder.layout
        rows = self.unstack(self._stacked)
        firsts = self._starts[:-1]
        shared = set(layout.constant_in_units)
        if self._unit.shares_class:
            shared.update(variable.name for variable in layout.covariates)
        columns = [*rows.values, *(() if rows.covariates is None else rows.covariates)]
        for variable, cells in zip((*layout.variables, *layout.covariates), columns, strict=True):
            if variable.name not in shared or not (missing := np.isnan(cells)).any():
                continue
            least = np.fmin.reduceat(cells, firsts)
            values = np.where(least == np.fmax.reduceat(cells, firsts), least, np.nan)
            np.copyto(cells, values.repeat(self.lengths), where=missing)

    @property
    def n_units(self) -> int:
        return len(self.lengths)

    @property
    def longest_unit(self) -> int:
        return int(self.lengths.max())

    def notices(self) -> list[Notice]:
        gaps = (
            [self._gaps.decision(self.encoder.layout.time_column or "")]
            if self._gaps and self._lacks_steps
            else []
        )
        return gaps + [Decision(each.code, each.detail, "model.sequence_column") for each in self.repeats()]

    def repeats(self) -> list[Notice]:
        if not len(rows := self._repeated_rows):
            return []
        found = "repeat a time of their sequence. Each is a step of its own, in the table's order"
        if (frequency := self.encoder.layout.frequency) and frequency.shares_steps:
            found = "fall in the same step of the clock as the row before. They are scored, but not fitted"
        detail = (
            f"{len(rows):,} of the rows, such as row {rows.min() + 1}, {found}. "
            "Remove copies, or name the sequence_column that tells them apart."
        )
        return [Notice("repeated_times", detail)]

    def ends(self) -> dict[str, Any]:
        return {
            "names": self.names.to_pylist(),
            "last_times": None if self.times is None else self.times[self._starts[1:] - 1].tolist(),
        }

    def follow_on(self, units: Array, last_times: Array) -> Array:
        """Note any gap since these units' earlier rows. Gives the table's rows that begin too early to follow."""
        if self.times is None:
            return np.empty(0, dtype=int)
        times = self.times[self._starts[units]]
        rows = self._given(self._starts[units])
        layout = self.encoder.layout
        if layout.frequency is not None:
            self.absent_before[units] = layout.frequency.n_absent(last_times, times)
        is_early = times < last_times if layout.allows_ties else times <= last_times
        return rows[is_early & ~self._are_set_back(last_times, times)]

    def edges(self, block_rows: int) -> Array:
        firsts = np.searchsorted(self._starts, np.arange(0, self.n_rows, block_rows))
        return np.unique(np.append(self._starts[firsts], self.n_rows))

    def units_of(self, start: int, stop: int) -> slice:
        return slice(*np.searchsorted(self._starts, [start, stop]))

    def table_rows(self, start: int, stop: int) -> Array:
        return self.input_rows[start:stop]

    def first_input_rows(self, units: slice | Array) -> Array:
        return self.input_rows[self._starts[:-1][units]]

    def rows(self, start: int, stop: int) -> Rows:
        return self.unstack(self._stacked[:, start:stop], self.lengths[self.units_of(start, stop)])

    def sample(self, n_rows: int, windows: int) -> Rows:
        """Of the units that have weight. A subject has its label, whichever of its rows has that."""
        n_rows = n_rows * max(self.n_rows, self.table.n_rows) // self.table.n_rows  # absent steps come on top
        whole = self.rows(0, self.n_rows)
        firsts = self._starts[:-1]
        if n_rows >= self.n_rows:
            return whole
        weighted = np.flatnonzero(whole.weights[firsts])
        labels = None
        if self._unit is Unit.SUBJECT:
            labels = None if whole.labels is None else np.maximum.reduceat(whole.labels, firsts)
            places, lengths = thinned_subjects(self.lengths, weighted, n_rows, labels)
        else:
            places, lengths = windows_of_units(self.lengths, weighted, n_rows, windows)
        rows = self.unstack(self._stacked[:, places].copy(order="C"), lengths)
        if labels is None:
            return rows
        return replace(rows, labels=labels[np.searchsorted(firsts, places, side="right") - 1])


def repeated_time(column: str, twin: int, row: int) -> InvalidRequest:
    return InvalidRequest(
        "repeated_time",
        f"Rows {twin} and {row} have the same {quoted(column)} within one sequence, but one row is one step. "
        "Remove one, or name the sequence_column or the time_of_day_column that tells them apart.",
    )


def _varies(unit: Unit, name: str, field: str, row: int) -> InvalidRequest:
    example = ", such as that of its first visit" if unit is Unit.SUBJECT else ""
    return InvalidRequest(
        "varies_within_subject",
        f"Column {quoted(name)} varies within the {unit} that holds row {row}, but each {unit} has one class. "
        f"Give all its rows the same value{example}.",
        field=f"model.{field}",
    )
