"""Passes over the data: packs blocks, keeps what fits a budget, and sums them on a pool of threads."""

import threading
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, fields, is_dataclass, replace
from itertools import islice
from typing import Any, Self

import numpy as np
from scipy.sparse import issparse

from emserve.blocks.source import Source
from emserve.em.data import Rows
from emserve.em.generalized import e_step_function
from emserve.em.parameters import unflatten
from emserve.model.description.last_pass import describe
from emserve.model.family import Family
from emserve.model.passes import Pass
from emserve.numerics import arrays, cancellation, reduction
from emserve.numerics.arrays import Sums
from emserve.numerics.reduction import Subtree
from emserve.numerics.threads import Threads

KEPT_BYTES = 128 * 2**20
WORTH_A_THREAD = 2e5  # nanoseconds; below this, threads only contend for the interpreter

# Gives a block other weights, from the place of its first row and the fit's seed. It is hashable, for caches.
Reweighting = Callable[[Rows, int, int], Rows]


@dataclass(frozen=True)
class Block:
    packed: Any
    n_rows: int
    totals: Sums  # "size" and "log_jacobian", which no parameter changes


def used_rows(family: Family, rows: Rows) -> Rows:
    """A single row with nothing to say gets no weight. In a sequence it is still a step."""
    if family.unit.is_grouped or (informative := family.has_observations(rows)).all():
        return rows
    return replace(rows, weights=rows.weights * informative)


def block_totals(family: Family, rows: Rows) -> Sums:
    """Of `used_rows`."""
    log_jacobian = 0.0
    if rows.log_jacobian is not None:
        log_jacobian = float((rows.log_jacobian * rows.weights * family.has_observations(rows)).sum())
    return {"size": float(rows.prediction_weights(family.unit).sum()), "log_jacobian": log_jacobian}


def make_block(family: Family, rows: Rows) -> Block:
    rows = used_rows(family, rows)
    return Block(family.pack(rows), len(rows), block_totals(family, rows))


class Passes:
    """For one family on one set of rows: the data, its sample, or a bootstrap replicate."""

    def __init__(
        self, family: Family, edges: list[int], rows: Callable[[int], Rows], threads: Threads
    ) -> None:
        """`rows` gives a block by its number."""
        self._family = family
        self._rows = rows
        self._threads = threads
        self.n_blocks = len(edges) - 1
        self._largest_block = int(np.diff(edges).max())
        # So many runs fit the processor's cache.
        self._runs_at_once = max(family.block_rows // self._largest_block, 1)
        self._kept: dict[int, Block] = {}
        self._kept_bytes = 0
        self._lock = threading.Lock()

    @classmethod
    def over_source(
        cls, family: Family, source: Source, threads: Threads, resampling: tuple[int, Reweighting] | None
    ) -> Self:
        """`resampling` is the seed, and what it seeds."""
        edges = source.edges(family.block_rows).tolist()

        def rows(number: int) -> Rows:
            block = source.rows(edges[number], edges[number + 1])
            return resampling[1](block, edges[number], resampling[0]) if resampling else block

        return cls(family, edges, rows, threads)

    @classmethod
    def over_rows(cls, family: Family, rows: Rows, threads: Threads) -> Self:
        if rows.lengths is not None:
            return cls(family, [0, len(rows)], lambda _: rows, threads)
        edges = [*range(0, len(rows), family.block_rows), len(rows)]
        return cls(family, edges, lambda number: rows.select(slice(*edges[number : number + 2])), threads)

    def _block(self, number: int) -> Block:
        if block := self._kept.get(number):
            return block
        block = make_block(self._family, self._rows(number))
        size = _private_bytes(block.packed) if self.n_blocks > 1 else 0  # a lone block is in use throughout
        with self._lock:
            if self._kept_bytes + size <= KEPT_BYTES and number not in self._kept:
                self._kept[number] = block
                self._kept_bytes += size
        return block

    def total(self, asked: Pass) -> Sums:
        is_brief = self.n_blocks == 1 and self._largest_block * self._family.cost.row < WORTH_A_THREAD
        if is_brief and asked.cutoffs is None and len(asked.theta) <= self._runs_at_once:
            cancellation.check()
            block = self._block(0)  # on small data, the general way would cost a tenth of the pass
            return (
                e_step_function(self._family, asked.theta, asked.posterior_theta)(block.packed) | block.totals
            )
        return reduction.total(self.subtrees(asked))

    def subtrees(self, asked: Pass, numbers: range | None = None) -> list[Subtree]:
        """The sums of the numbered blocks (default: all), joined as far as the summation tree allows."""
        family = self._family
        numbers = numbers or range(self.n_blocks)
        count = len(asked.theta)
        n_batches = -(-count // self._runs_at_once)
        if cutoffs := asked.cutoffs:
            parameters = unflatten(family.specs, asked.theta)

            def work(task: tuple[int, int]) -> Sums:
                return describe(family, parameters, self._rows(task[0]), cutoffs)
        else:
            batches = [slice(count * i // n_batches, count * (i + 1) // n_batches) for i in range(n_batches)]
            earlier = asked.posterior_theta
            e_steps = [
                e_step_function(family, asked.theta[runs], None if earlier is None else earlier[runs])
                for runs in batches
            ]

            def work(task: tuple[int, int]) -> Sums:
                block = self._block(task[0])
                return {**e_steps[task[1]](block.packed), "totals": block.totals}

        def quietly(task: tuple[int, int]) -> Sums:
            cancellation.check()
            with np.errstate(all="ignore"), self._threads.share_pool() if len(tasks) == 1 else nullcontext():
                return work(task)

        tasks = [(number, batch) for number in numbers for batch in range(n_batches)]
        cost = family.cost.row * self._largest_block * count / n_batches
        results = self._threads.map(quietly, tasks) if cost > WORTH_A_THREAD else map(quietly, tasks)

        def leaf(number: int) -> Subtree:
            batches = list(islice(results, n_batches))
            totals, *_ = [batch.pop("totals", {}) for batch in batches]
            return Subtree(number, 1, {**arrays.join(batches), **totals})

        return reduction.merge(map(leaf, numbers))


def _private_bytes(value: Any) -> int:
    """What a packed block holds beyond views of the source's cache."""
    if isinstance(value, np.ndarray):
        owner = value.base if isinstance(value.base, np.ndarray) else value
        return value.nbytes if owner.flags.owndata else 0
    if issparse(value):
        value = [value.data, value.indices]
    if is_dataclass(value):
        value = [getattr(value, field.name) for field in fields(value)]
    if isinstance(value, dict):
        value = list(value.values())
    return sum(map(_private_bytes, value)) if isinstance(value, list | tuple) else 0
