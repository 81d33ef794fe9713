"""Named arrays whose first axis is the start: parameters, sums and statistics all have this form."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Parameters = dict[str, Array]
Statistics = dict[str, Array]
Sums = dict[str, Any]  # values add up over blocks with `+`: arrays, numbers, or lists that join

LOG_2PI = float(np.log(2 * np.pi))


def take(arrays: dict[str, Array], starts: Array | slice | list[int]) -> dict[str, Array]:
    return {name: array[starts] for name, array in arrays.items()}


def join(groups: Sequence[dict[str, Array]]) -> dict[str, Array]:
    if len(groups) == 1:
        return groups[0]
    return {name: np.concatenate([group[name] for group in groups]) for name in groups[0]}


def choose(condition: Array, chosen: Array, otherwise: Array) -> Array:
    """`np.where` with a condition on the leading axes. The result may be one of the arrays given."""
    if np.count_nonzero(condition) == condition.size:  # a quarter of the cost of `all`
        return chosen
    return np.where(
        condition.reshape(condition.shape + (1,) * (chosen.ndim - condition.ndim)), chosen, otherwise
    )


def weighted_log(counts: Array, probabilities: Array) -> Array:
    """counts × log(probabilities), with 0 log 0 = 0."""
    return counts * np.log(np.where(counts > 0, probabilities, 1.0))


def draw(probabilities: Array, rng: np.random.Generator) -> Array:
    """One index from each row of [n, K] probabilities."""
    cumulative = np.cumsum(probabilities, axis=-1)
    return (rng.random((len(cumulative), 1)) * cumulative[:, -1:] >= cumulative[:, :-1]).sum(axis=-1)
