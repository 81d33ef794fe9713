"""Carries sequences across gaps that have no rows: before a request's first row, and those too long to fill."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from emserve.em.data import Rows
from emserve.model.sequences import SequenceFamily
from emserve.numerics import arrays
from emserve.numerics.arrays import Array, Fields
from emserve.prediction.predictor import Predictor, steps_within


def after_gaps(predictor: Predictor, carried: Fields, n_steps: Array) -> Fields:
    """The states after `n_steps` [sequences] absent steps, which may be 0, or negative where steps are shared."""
    if not len(moved := np.flatnonzero(n_steps)):
        return carried
    family = predictor.family
    assert isinstance(family, SequenceFamily)
    with np.errstate(all="ignore"):
        later = family.after_gap(predictor.parameters, arrays.take(carried, moved), n_steps[moved])
    carried = {name: states.copy() for name, states in carried.items()}
    for name in carried.keys() & later.keys():
        carried[name][moved] = later[name]
    return carried


def across_gaps(
    predictor: Predictor,
    function: Callable[[Rows], tuple[Fields, Fields]],
    rows: Rows,
    places: Array,
    sizes: Array,
) -> tuple[Fields, Fields]:
    """The function's results by row, and its final states, where `sizes` steps are absent before `places`.

    The parts of a sequence are taken in turn, as if each were a request that carries on from the last.
    """
    if not len(places):
        return function(rows)
    firsts = np.union1d(rows.first_rows, places)
    lengths = np.diff(firsts, append=len(rows))
    sequences = np.searchsorted(rows.first_rows, firsts, side="right") - 1
    absent_before = np.zeros(len(firsts), dtype=int)
    absent_before[np.searchsorted(firsts, places)] = sizes

    by_row: Fields = {}
    ends: Fields = {}
    parts = np.searchsorted(firsts, rows.first_rows)
    carried = rows.carried
    while len(parts):
        own = firsts[parts].repeat(lengths[parts]) + steps_within(lengths[parts])
        part = replace(rows.select(own, lengths[parts]), carried=carried)
        found, final = function(part)
        _write(found, by_row, own, len(rows))
        _write(final or predictor.infer(part).carried, ends, sequences[parts], len(rows.first_rows))
        parts = parts[parts + 1 < len(firsts)] + 1
        parts = parts[absent_before[parts] != 0]
        carried = after_gaps(predictor, arrays.take(ends, sequences[parts]), absent_before[parts])
    return by_row, ends


def _write(part: Fields, whole: Fields, places: Array, length: int) -> None:
    for name, value in part.items():
        if name not in whole:
            whole[name] = np.zeros((length, *value.shape[1:]), value.dtype)
        whole[name][places] = value
