"""What the parts of one search share: the request, the data, and each candidate's model."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, lru_cache
from typing import Any

import numpy as np

from emserve.em.convergence import EMOptions
from emserve.em.data import Rows
from emserve.em.parameters import is_complete
from emserve.errors import Notice
from emserve.model.family import Family, Initializer
from emserve.model.passes import Pass
from emserve.model.selection import Candidate, Grid, penalty
from emserve.numerics.arrays import Array, Sums
from emserve.search.budget import Budget, search_budget

FEW_CANDIDATES = 4  # a list of so few all get the full search
CACHED_SAMPLE_BYTES = 8 * 2**20  # over all candidates' initializers, each of which holds a few copies


@dataclass(frozen=True)
class SearchOptions:
    grid: Grid
    em: EMOptions
    criterion: str
    seed: int
    n_starts: int | None
    init: dict[str, Any]
    reference: dict[str, Any] = field(default_factory=dict)  # parameters to number the components by
    # Without it, only the winner is wanted, so a listed size that cannot win is not traced.
    compares_listed: bool = True
    slow_tol: float = 0.0  # per row: a run also ends if, at its pace, the next 90 passes would gain less

    @property
    def traces_every_size(self) -> bool:
        return self.compares_listed and not self.grid.auto_sizes

    @property
    def is_exhaustive(self) -> bool:
        """Whether every candidate that is tried gets the full search."""
        few = FEW_CANDIDATES if self.traces_every_size else 1
        return self.n_starts is not None or bool(self.init) or self.grid.n_candidates <= few

    @property
    def shares_starts(self) -> bool:
        return not self.is_exhaustive and (self.grid.auto_sizes or len(self.grid.structures) > 1)

    def budget(self, family: Family, n_rows: int) -> Budget:
        if is_complete(family.specs, family.parse(self.init)):
            return Budget(1)
        if self.n_starts is not None and self.em.tol == 0:
            return Budget(self.n_starts)
        budget = search_budget(family, n_rows, self.n_starts, self.shares_starts)
        # A move would undo a partial `init`, so only the fresh starts are screened.
        return replace(budget, screenings=min(budget.screenings, 1)) if self.init else budget


@dataclass(frozen=True)
class Attempt:
    """A fit may search more than once, each time under other conditions."""

    number: int = 0
    rare_rows: Rows | None = None  # added to the sample
    cause_for_prior: Notice | None = None  # with one, "auto" means the weak prior


class ScreeningContext(ABC):
    """All that a screening needs. It can serve many data sets at once, each known by its number."""

    sample: Rows  # of the data set, or of a typical one

    def __init__(self, options: SearchOptions, n_rows: int) -> None:
        self.options = options
        self.n_rows = n_rows
        self.family = lru_cache(maxsize=256)(self.build)
        self.given = cache(lambda candidate: self.family(candidate).parse(options.init))
        self.budget = cache(lambda candidate: options.budget(self.family(candidate), n_rows))

    @abstractmethod
    def build(self, candidate: Candidate) -> Family: ...

    @abstractmethod
    def sample_of(self, data_set: int) -> Rows: ...

    @abstractmethod
    def screening_sums(self, candidate: Candidate, asked: Pass, data_sets: Array) -> Sums:
        """A pass in which each run has its own data set. Their numbers [S] are in ascending order."""

    @cached_property
    def n_cached(self) -> int:
        return int(np.clip(CACHED_SAMPLE_BYTES // self.sample.values.nbytes, 2, 128))

    @cached_property
    def initializer(self) -> Callable[[Candidate, int], Initializer]:
        """For a candidate and a data set."""
        return lru_cache(self.n_cached)(
            lambda candidate, data_set: self.family(candidate).initializer(self.sample_of(data_set))
        )


class SearchContext(ScreeningContext):
    """What the whole search of one data set needs."""

    sample_is_whole: bool
    may_turn_to_prior: bool  # the request leaves the prior open, and this attempt has none

    @abstractmethod
    def sample_sums(self, candidate: Candidate, asked: Pass, larger: bool = False) -> Sums:
        """A pass over the sample, or over a `larger` one of MAX_SAMPLE_ROWS."""

    @abstractmethod
    def whole_sums(self, candidate: Candidate, asked: Pass) -> Sums: ...

    def sample_of(self, data_set: int) -> Rows:
        return self.sample

    def screening_sums(self, candidate: Candidate, asked: Pass, data_sets: Array) -> Sums:
        return self.sample_sums(candidate, asked)

    def criterion_on_sample(self, candidate: Candidate, theta: Array) -> float:
        sums = self.sample_sums(candidate, Pass(theta))
        n_parameters = self.family(candidate).n_parameters
        return float(
            penalty(self.options.criterion, n_parameters, sums["size"]) - 2 * sums["log_likelihood"][0]
        )
