"""One step of a chain, x_j ← Σ_i x_i A_ij, in three arithmetics. Messages are [S, K, …]."""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import ClassVar, Self

import numpy as np

from emserve.numerics.arrays import Array


class Semiring(ABC):
    zero: ClassVar[float]
    one: ClassVar[float]
    plus: ClassVar[np.ufunc]
    times: ClassVar[np.ufunc]
    over: ClassVar[np.ufunc]
    rescale_every: ClassVar[int] = 1  # steps

    def __init__(self, transitions: Array) -> None:
        self.transitions = transitions  # [S, K, K] as probabilities

    def take(self, starts: Array) -> Self:
        return type(self)(self.transitions[starts])

    def reversed(self) -> Self:
        return type(self)(self.transitions.mT)

    def rescale(self, messages: Array, axis: int | tuple[int, int] = 1) -> Array:
        """Make the messages add up to one, in place. Gives what they added up to."""
        totals = self.plus.reduce(messages, axis=axis, keepdims=True)
        self.over(messages, totals, out=messages)
        return totals

    @abstractmethod
    def log(self, values: Array) -> Array: ...

    @abstractmethod
    def propagate(self, messages: Array, out: Array | None = None) -> Array:
        """Of [S, K, segments]."""

    @abstractmethod
    def transfer(self, matrices: Array, messages: Array, out: Array) -> Array:
        """Matrices […, K, K] times messages […, K]."""


class ScaledSumProduct(Semiring):
    """Plain numbers. No transition or density is let below a floor, so nothing that matters can underflow.

    Beside two floored transitions a floored density is still negligible. Whether the paths through floored
    transitions are, the caller must check.
    """

    LEAST_TRANSITION = 1e-30
    LEAST_LOG_DENSITY = -200.0  # relative to the row's best state

    zero, one, plus, times, over = 0.0, 1.0, np.add, np.multiply, np.divide
    rescale_every = 4  # a step shrinks the total by at most LEAST_TRANSITION

    def __init__(self, transitions: Array) -> None:
        super().__init__(transitions)
        self._matrix = np.ascontiguousarray(np.maximum(transitions.mT, self.LEAST_TRANSITION))

    def log(self, values: Array) -> Array:
        return np.log(values)

    def propagate(self, messages: Array, out: Array | None = None) -> Array:
        return np.matmul(self._matrix, messages, out=out)

    def transfer(self, matrices: Array, messages: Array, out: Array) -> Array:
        return np.matvec(matrices, messages, out=out)


class LogSumProduct(Semiring):
    """Logarithms: many times slower, and exact whatever the zeros."""

    zero, one, times, over = -np.inf, 0.0, np.add, np.subtract
    plus: ClassVar[np.ufunc] = np.logaddexp

    @cached_property
    def _arrivals(self) -> list[tuple[Array, Array]]:
        """For each state its first possible source [K] and that log-probability [S, K, 1], its second, …"""
        possible = (self.transitions != 0).any(axis=0)
        sources = np.argsort(~possible, axis=0, kind="stable")[: possible.sum(axis=0).max()]
        logs, states = np.log(self.transitions), np.arange(len(possible))
        return [(source, logs[:, source, states, None]) for source in sources]

    def log(self, values: Array) -> Array:
        return values

    def propagate(self, messages: Array, out: Array | None = None) -> Array:
        (source, logs), *others = self._arrivals
        total = np.add(messages.take(source, axis=1), logs, out=out)
        for source, logs in others:
            self.plus(total, messages.take(source, axis=1) + logs, out=total)
        return total

    def transfer(self, matrices: Array, messages: Array, out: Array) -> Array:
        return self.plus.reduce(matrices + messages[..., None, :], axis=-1, out=out)


class MaxProduct(LogSumProduct):
    """The likeliest path in place of the sum over paths."""

    plus = np.maximum
