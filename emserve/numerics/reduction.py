"""Sums over blocks, in one fixed binary tree: threads and shards then give the very same bits."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from dataclasses import dataclass
from typing import TypeVar

from emserve.numerics import cancellation
from emserve.numerics.arrays import Sums

Task = TypeVar("Task")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Subtree:
    """The sum of `size` blocks from `first` on, where size is a power of two that divides `first`."""

    first: int
    size: int
    sums: Sums


def add_sums(left: Sums, right: Sums) -> Sums:
    return {name: value + right[name] for name, value in left.items()}


def merge(subtrees: Iterable[Subtree]) -> list[Subtree]:
    """Join consecutive subtrees as far as the tree allows, holding only a logarithmic number at once."""
    stack: list[Subtree] = []
    for right in subtrees:
        while stack and stack[-1].size == right.size and stack[-1].first % (2 * right.size) == 0:
            left = stack.pop()
            right = Subtree(left.first, 2 * left.size, add_sums(left.sums, right.sums))
        stack.append(right)
    return stack


def total(subtrees: Iterable[Subtree]) -> Sums:
    first, *rest = merge(subtrees)
    sums = first.sums
    for subtree in rest:
        sums = add_sums(sums, subtree.sums)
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
                pending.append(self._pool.submit(copy_context().run, function, task))
                if len(pending) > 3 * self.count:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            for future in pending:
                future.cancel()

    @contextmanager
    def share_pool(self) -> Iterator[None]:
        """Let `parallel_map` use these threads, while the caller itself works on the only task there is."""
        token = _spare_threads.set(self)
        try:
            yield
        finally:
            _spare_threads.reset(token)

    def close(self) -> None:
        self._pool.shutdown()


_spare_threads: ContextVar[Threads | None] = ContextVar("spare_threads", default=None)


def parallel_map(function: Callable[[Task], Result], tasks: list[Task]) -> Iterator[Result]:
    """For work within one block, such as a long sequence: in order, on threads that have no block of their own."""

    def checked(task: Task) -> Result:
        cancellation.check()
        return function(task)

    threads = _spare_threads.get()
    return threads.map(checked, tasks) if threads else map(checked, tasks)
