"""Named arrays whose first axis is the run: parameters, sums and statistics all have this form."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Parameters = dict[str, Array]
Statistics = dict[str, Array]
Fields = dict[str, Array]  # of predictions; their first axis is the row
Sums = dict[str, Any]  # values add up over blocks with `+`: arrays, numbers, or lists that join

LOG_2PI = float(np.log(2 * np.pi))
LOG_TINY = -500.0  # exp is several times slower where it underflows, and e⁻⁵⁰⁰ is as good as 0


class Batch:
    """A frozen dataclass of arrays, named arrays or other batches, which all have a leading axis of runs."""

    def __len__(self) -> int:
        return len(next(iter(vars(self).values())))

    def changed(self, **changes: Any) -> Self:
        """`dataclasses.replace` at a tenth of its cost, which shows on small data."""
        batch = object.__new__(type(self))
        vars(batch).update(vars(self), **changes)
        return batch

    def take(self, runs: Array | list[int]) -> Self:
        return _map(lambda array: array[runs], self)

    def join(self, other: Self | None) -> Self:
        return self if other is None else _map(lambda *pair: np.concatenate(pair), self, other)

    @classmethod
    def joined(cls, batches: Sequence[Self]) -> Self:
        return _map(lambda *each: np.concatenate(each), *batches)

    def where(self, condition: Array, otherwise: Self) -> Self:
        if (count := np.count_nonzero(condition)) in (0, len(condition)):
            return self if count else otherwise
        return _map(lambda *pair: np.where(_leading(condition, pair[0]), *pair), self, otherwise)


def _map(function: Callable[..., Array], first: Any, *others: Any) -> Any:
    if isinstance(first, np.ndarray):
        return function(first, *others)
    if isinstance(first, Batch):
        return first.changed(**_map(function, vars(first), *map(vars, others)))
    return {name: _map(function, value, *[other[name] for other in others]) for name, value in first.items()}


def _leading(condition: Array, array: Array) -> Array:
    return condition.reshape(condition.shape + (1,) * (array.ndim - condition.ndim))


def batch_size(arrays: dict[str, Array]) -> int:
    return len(next(iter(arrays.values())))


def repeat(arrays: dict[str, Array], count: int) -> dict[str, Array]:
    return {name: array.repeat(count, axis=0) for name, array in arrays.items()}


def with_prefix(prefix: str, arrays: dict[str, Any]) -> dict[str, Any]:
    return {prefix + name: value for name, value in arrays.items()}


def without_prefix(prefix: str, arrays: dict[str, Any], shared: str | None = None) -> dict[str, Any]:
    """Those whose names have the prefix, and the `shared` one."""
    return {
        name.removeprefix(prefix): v
        for name, v in arrays.items()
        if name.startswith(prefix) or name == shared
    }


def take(arrays: dict[str, Array], runs: Array | slice | list[int]) -> dict[str, Array]:
    return {name: array[runs] for name, array in arrays.items()}


def join(groups: Sequence[dict[str, Array]]) -> dict[str, Array]:
    if len(groups) == 1:
        return groups[0]
    return {name: np.concatenate([group[name] for group in groups]) for name in groups[0]}


def choose(condition: Array, chosen: Array, otherwise: Array) -> Array:
    """`np.where` with a condition on the leading axes. The result may be one of the arrays given."""
    if np.count_nonzero(condition) == condition.size:  # a quarter of the cost of `all`
        return chosen
    return np.where(_leading(condition, chosen), chosen, otherwise)


def draw(probabilities: Array, rng: np.random.Generator) -> Array:
    """One index from each row of [n, K] probabilities."""
    cumulative = np.cumsum(probabilities, axis=-1)
    return (rng.random((len(cumulative), 1)) * cumulative[:, -1:] >= cumulative[:, :-1]).sum(axis=-1)


def normalize(log_joints: Array, allowed: Array | None = None) -> tuple[Array, Array]:
    """Turn log p(x, k) [S, K, n] in place into the posterior times a divisor. Gives that [S, n], and log p(x)."""
    if allowed is not None:
        np.copyto(log_joints, -np.inf, where=~allowed)
    peak = log_joints.max(axis=1)
    log_joints -= peak[:, None]
    if not log_joints.min() >= LOG_TINY:  # several times cheaper than clipping
        np.maximum(log_joints, LOG_TINY, out=log_joints)
    np.exp(log_joints, out=log_joints)
    if allowed is not None:
        log_joints *= allowed
    totals = log_joints.sum(axis=1)
    peak += np.log(totals)
    return totals, peak


def weigh_rows(weights: Array, features: Array) -> Array:
    """Σ over rows of weights [S, K, n] × features [F, n], or each run's own [S, F, n]."""
    if len(weights) == 1 and features.ndim == 2:
        return np.dot(weights[0], features.T)[None]  # unlike `@`, releases the GIL for a small output
    return weights @ features.mT


def standardized(values: Array) -> Array:
    """Each of m variables [m, n] with mean 0 and variance 1, and 0 where missing."""
    counts = np.maximum((~np.isnan(values)).sum(axis=1, keepdims=True), 1)
    gaps = np.nan_to_num(values - np.nansum(values, axis=1, keepdims=True) / counts)
    spreads = np.sqrt((gaps**2).sum(axis=1, keepdims=True) / counts)
    return gaps / np.where(spreads > 0, spreads, 1.0)


def spread_over(n: int, count: int) -> Array:
    """`count` of n places in ascending order, the same each time."""
    return np.sort(np.random.default_rng(0).permutation(n)[:count])
