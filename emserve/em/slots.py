"""A family declares its parameters as slots; flattening, reordering, export and parsing follow from them."""

from collections.abc import Iterable
from dataclasses import dataclass
from math import prod
from typing import Any, Literal

import numpy as np

from emserve.em import linalg
from emserve.em.arrays import Array, Parameters
from emserve.errors import InvalidRequest

# A simplex sums to 1 along its last axis; a covariance is positive definite over its last two.
Geometry = Literal["real", "positive", "simplex", "covariance"]


@dataclass(frozen=True)
class Slot:
    shape: tuple[int, ...]  # without the axis of starts
    geometry: Geometry
    n_free: int
    scale: Array | float = 1.0  # a typical size (covariance: [d] standard deviations), so units do not matter
    offset: Array | float = 0.0  # added on export, which undoes the centring of columns
    component_axes: tuple[int, ...] = (0,)


Slots = dict[str, Slot]


def flatten(slots: Slots, parameters: Parameters) -> Array:
    """[starts, P]. Snapshots are stored in this form, so the order of a family's slots must never change."""
    return np.concatenate([parameters[name].reshape(len(parameters[name]), -1) for name in slots], axis=1)


def unflatten(slots: Slots, points: Array) -> Parameters:
    parameters, stop = {}, 0
    for name, slot in slots.items():
        start, stop = stop, stop + prod(slot.shape)
        parameters[name] = points[:, start:stop].reshape(len(points), *slot.shape)
    return parameters


def permute(slots: Slots, parameters: Parameters, order: Array) -> Parameters:
    """Component k of the result is component order[k] of `parameters`."""
    permuted = dict(parameters)
    for name in parameters:
        for axis in slots[name].component_axes:
            permuted[name] = permuted[name].take(order, axis=axis + 1)
    return permuted


def is_complete(names: Iterable[str], given: Parameters) -> bool:
    """Whether all these slots are given in full. `Family.parse` marks what a slot lacks with NaN."""
    return all(name in given and not np.isnan(given[name]).any() for name in names)


def overlay(parameters: Parameters, given: Parameters) -> Parameters:
    """The parameters, with whatever is given in their place."""
    return parameters | {name: np.where(np.isnan(new), parameters[name], new) for name, new in given.items()}


def placeholder(slots: Slots) -> Parameters:
    """One start with valid values of no meaning."""
    values = {}
    for name, slot in slots.items():
        ones = np.ones((1, *slot.shape))
        if slot.geometry == "covariance":
            values[name] = ones * np.eye(slot.shape[-1]) * np.square(slot.scale)
        else:
            values[name] = ones / slot.shape[-1] if slot.geometry == "simplex" else ones * slot.scale
    return values


def export_slots(slots: Slots, parameters: Parameters) -> dict[str, Any]:
    """The first start's parameters as nested lists, in the data's own units."""
    return {name: (parameters[name][0] + slot.offset).tolist() for name, slot in slots.items()}


def bad_init(name: str, problem: str) -> InvalidRequest:
    field = f"options.init.parameters.{name}"
    return InvalidRequest("invalid_init", f"{field} {problem}.", field=field)


def refuse_unknown(given: Iterable[str], known: Iterable[str]) -> None:
    known = list(known)
    for name in given:
        if name not in known:
            raise bad_init(name, f"is not a parameter of this model, which has {', '.join(known)}")


def parse_slots(slots: Slots, given: dict[str, Any]) -> Parameters:
    """Those of the slots that are given, as one start. Other names are left to the caller."""
    return {
        name: parse_slot(name, slot, given[name])
        for name, slot in slots.items()
        if given.get(name) is not None
    }


def parse_slot(name: str, slot: Slot, given: Any) -> Array:
    expected = "".join(f"[{size}]" for size in slot.shape)
    try:
        value = np.array(given)
    except ValueError:
        raise bad_init(name, f"must have the shape {expected}, but its lists differ in length") from None
    if value.shape != slot.shape:
        found = "".join(f"[{size}]" for size in value.shape) or "a single value"
        raise bad_init(name, f"must have the shape {expected}, not {found}")
    if value.dtype == object and all(type(cell) in (int, float) and abs(cell) < 1e308 for cell in value.flat):
        value = value.astype(float)  # whole numbers beyond 64 bits, as JavaScript writes 1e20
    if value.dtype.kind not in "iuf" or not np.isfinite(value).all():
        raise bad_init(name, "must hold only finite numbers")
    return _within_geometry(name, slot.geometry, value.astype(float))[None] - slot.offset


def _within_geometry(name: str, geometry: Geometry, value: Array) -> Array:
    if geometry == "positive" and (value <= 0).any():
        raise bad_init(name, f"must be positive, but holds {value.min():g}")
    if geometry == "simplex":
        totals = value.sum(axis=-1, keepdims=True)
        # Hand-typed thirds pass; stored parameters keep their bits.
        if (value < 0).any() or (abs(totals - 1) > 0.011).any():
            raise bad_init(name, "must hold probabilities that sum to 1")
        return np.where(abs(totals - 1) > 1e-14, value / totals, value)
    if geometry == "covariance":
        spreads = np.sqrt(abs(linalg.diagonal(value)))
        skew = (abs(value - value.mT) > 1e-6 * linalg.outer(spreads, spreads)).any(axis=(-2, -1))
        bad = skew | ~np.isfinite(linalg.cholesky(value)).all(axis=(-2, -1))
        if bad.any():
            place = "".join(f"[{index}]" for index in np.argwhere(bad)[0])
            raise bad_init(name + place, "is not a symmetric, positive definite matrix")
        return linalg.symmetric(value)
    return value
