"""Sums over blocks, in one fixed binary tree: threads and shards then give the very same bits."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

from emserve.em.arrays import Sums

Task = TypeVar("Task")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Subtree:
    """The sum of `size` blocks from `first` on, where size is a power of two that divides `first`."""

    first: int
    size: int
    sums: Sums


def _add(left: Sums, right: Sums) -> Sums:
    return {name: value + right[name] for name, value in left.items()}


def merge(subtrees: Iterable[Subtree]) -> list[Subtree]:
    """Join consecutive subtrees as far as the tree allows, holding only a logarithmic number at once."""
    stack: list[Subtree] = []
    for right in subtrees:
        while stack and stack[-1].size == right.size and stack[-1].first % (2 * right.size) == 0:
            left = stack.pop()
            right = Subtree(left.first, 2 * left.size, _add(left.sums, right.sums))
        stack.append(right)
    return stack


def total(subtrees: Iterable[Subtree]) -> Sums:
    first, *rest = merge(subtrees)
    sums = first.sums
    for subtree in rest:
        sums = _add(sums, subtree.sums)
    return sums


class Threads:
    """Maps in order, with few results in flight."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._pool = ThreadPoolExecutor(count, thread_name_prefix="e-step")

    def map(self, function: Callable[[Task], Result], tasks: list[Task]) -> Iterator[Result]:
        if self.count == 1 or len(tasks) == 1:
            yield from map(function, tasks)
            return
        pending: deque[Future[Result]] = deque()
        try:
            for task in tasks:
                pending.append(self._pool.submit(function, task))
                if len(pending) > 3 * self.count:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            for future in pending:
                future.cancel()

    def close(self) -> None:
        self._pool.shutdown()
