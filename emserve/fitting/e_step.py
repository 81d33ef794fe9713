"""Passes over the data: packs blocks, keeps what fits a budget, and sums them on a pool of threads."""

import threading
from contextlib import nullcontext
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import cached_property
from itertools import islice, pairwise
from typing import Any

import numpy as np
from scipy.sparse import issparse

from emserve.blocks.source import Source
from emserve.em.data import Rows
from emserve.em.generalized import e_step_function
from emserve.em.parameters import unflatten
from emserve.numerics import arrays, cancellation, reduction
from emserve.numerics.arrays import Sums
from emserve.numerics.reduction import Subtree
from emserve.numerics.threads import Threads
from emserve.search.budget import sample_rows
from emserve.search.candidate import Pass
from emserve.search.family import Family
from emserve.search.summary_statistics import describe

KEPT_BYTES = 128 * 2**20
WORTH_A_THREAD = 2e5  # nanoseconds; below this, threads only contend for the interpreter


@dataclass(frozen=True)
class Block:
    packed: Any
    n_rows: int
    totals: Sums  # "size" and "log_jacobian", which no parameter changes


def used_rows(family: Family, rows: Rows) -> Rows:
    """A single row with nothing to say gets no weight. In a sequence it is still a step."""
    if family.unit != "row" or (informative := family.has_observations(rows)).all():
        return rows
    return replace(rows, weights=rows.weights * informative)


def make_block(family: Family, rows: Rows) -> Block:
    rows = used_rows(family, rows)
    weights = rows.weights[rows.first_rows] if family.unit == "item" else rows.weights
    log_jacobian = 0.0 if rows.log_jacobian is None else float((rows.log_jacobian * rows.weights).sum())
    return Block(family.pack(rows), len(rows), {"size": float(weights.sum()), "log_jacobian": log_jacobian})


class Passes:
    """For one family on one weighting of the data: as given, or a bootstrap replicate's."""

    def __init__(
        self, family: Family, source: Source, threads: Threads, resampling: tuple[int, int] | None = None
    ) -> None:
        self._family, self._source, self._threads = family, source, threads
        self._resampling = resampling  # the seed and the replicate's number
        self.edges = source.edges(family.block_rows).tolist()
        self.n_blocks = len(self.edges) - 1
        self._largest_block = int(np.diff(self.edges).max())
        self.sample_is_whole = sample_rows(family, source.n_rows) >= source.n_rows
        self._kept: dict[int, Block] = {}
        self._kept_bytes = 0
        self._lock = threading.Lock()

    @cached_property
    def sample(self) -> Rows:
        family = self._family
        return used_rows(
            family, self._source.sample(sample_rows(family, self._source.n_rows), family.sample_windows)
        )

    @cached_property
    def _sample_blocks(self) -> list[Block]:
        family, sample = self._family, self.sample
        if sample.lengths is not None:
            return [make_block(family, sample)]
        size = family.block_rows
        return [make_block(family, sample.select(slice(i, i + size))) for i in range(0, len(sample), size)]

    def _rows(self, number: int) -> Rows:
        rows = self._source.rows(self.edges[number], self.edges[number + 1])
        if self._resampling is None:
            return rows
        return rows.resampled(np.random.default_rng([*self._resampling, number]))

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
        return reduction.total(self.subtrees(asked))

    def subtrees(self, asked: Pass, numbers: range | None = None) -> list[Subtree]:
        """The sums of the numbered blocks (default: all), joined as far as the summation tree allows."""
        on_sample = asked.kind == "sample" and not self.sample_is_whole
        numbers = numbers or range(len(self._sample_blocks) if on_sample else self.n_blocks)
        if asked.kind == "describe":
            parameters = unflatten(self._family.specs, asked.points)

            def work(task: tuple[int, int]) -> Sums:
                return describe(self._family, parameters, self._rows(task[0]), asked.edges)

            n_batches, block_rows = 1, self._largest_block
        else:
            get_block = self._sample_blocks.__getitem__ if on_sample else self._block
            block_rows = self._sample_blocks[0].n_rows if on_sample else self._largest_block
            prepared = self._prepare(asked, block_rows)
            n_batches = len(prepared)

            def work(task: tuple[int, int]) -> Sums:
                block = get_block(task[0])
                return {**prepared[task[1]](block.packed), "totals": block.totals}

        def quietly(task: tuple[int, int]) -> Sums:
            cancellation.check()
            with np.errstate(all="ignore"), self._threads.share_pool() if len(tasks) == 1 else nullcontext():
                return work(task)

        tasks = [(number, batch) for number in numbers for batch in range(n_batches)]
        cost = self._family.cost.row * block_rows * len(asked.points) / n_batches
        results = self._threads.map(quietly, tasks) if cost > WORTH_A_THREAD else map(quietly, tasks)

        def leaf(number: int) -> Subtree:
            batches = list(islice(results, n_batches))
            totals, *_ = [batch.pop("totals", {}) for batch in batches]
            return Subtree(number, 1, {**arrays.join(batches), **totals})

        return reduction.merge(map(leaf, numbers))

    def _prepare(self, asked: Pass, block_rows: int) -> list[Any]:
        """Starts go through a block in batches that fit the processor's cache."""
        family, count = self._family, len(asked.points)
        n_batches = -(-count // max(family.block_rows // block_rows, 1))
        edges = [count * index // n_batches for index in range(n_batches + 1)]
        return [
            e_step_function(
                family, asked.points[start:stop], None if asked.sources is None else asked.sources[start:stop]
            )
            for start, stop in pairwise(edges)
        ]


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
