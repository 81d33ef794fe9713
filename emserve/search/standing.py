"""What the search knows of one candidate so far."""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from emserve.em.data import Rows
from emserve.errors import Notice
from emserve.model.selection import NO_SCORE, Candidate, Score
from emserve.numerics.arrays import Array, Batch

SAME_OPTIMUM = 0.02  # objectives closer than this are taken for one optimum
AGREEING = 0.05  # starts that end this close to an optimum count as having reached it
CREDITED_STEPS = 15  # of EM, each as good as the next one
KEPT_OPTIMA = 3
KEPT_COLLAPSES = 8


@dataclass(frozen=True)
class Starts(Batch):
    owner: Array  # the place of its candidate in the screening
    number: Array  # within its candidate
    theta: Array
    parent_objective: Array  # of the candidate's own optimum from which it was made, or else NaN


@dataclass(frozen=True)
class Optima(Batch):
    """Where screening runs ended."""

    theta: Array
    objective: Array  # on the sample
    degenerate: Array
    order_key: Array  # [S, K] by which users will see the components numbered
    start: Starts


@dataclass(frozen=True)
class Standing:
    candidate: Candidate
    number: int | None = None  # as users see it; a probe has none
    data_set: int = 0
    # On the sample:
    optima: Optima | None = None  # the best distinct ones, in order; degenerate only if all are
    ends: Array = field(default_factory=lambda: np.empty(0))  # the objectives that starts reached
    n_starts: int = 0
    n_fresh: int = 0  # of those, the starts that were no moves
    screenings: int = 0  # full ones
    idle_screenings: int = 0  # the latest full ones in a row that found nothing better
    collapsed: Optima | None = None  # the highest degenerate runs that beat the optima, in order
    # On the whole data:
    score: Score = NO_SCORE
    scored_objective: float | None = None  # what the best objective on the sample was at the time
    gain: float = 0.0  # of a further EM step, for a candidate that was screened on part of the data
    fitted: Array | None = None  # [1, P] the traced result, or the optimum of an earlier attempt
    rare_rows: Rows | None = None  # that it fits far worse than any in the sample
    cause_for_prior: Notice | None = None
    reopened: bool = False  # for another full search, on another sample

    @property
    def theta(self) -> Array | None:
        """[1, P] the best parameters known."""
        return self.fitted if self.optima is None else self.optima.theta[:1]

    @property
    def objective(self) -> float:
        """The best of a run that is not degenerate."""
        return (
            -np.inf if self.optima is None or self.optima.degenerate[0] else float(self.optima.objective[0])
        )

    @property
    def hoped_criterion(self) -> float:
        """An optimum of a sample is scored after only one step on the whole data, so it is credited with more."""
        return self.score.criterion - 2 * CREDITED_STEPS * self.gain

    @property
    def is_traced(self) -> bool:
        return self.score.traced and not self.reopened

    @property
    def n_at_best(self) -> int:
        return 0 if self.optima is None else max(self.count_at(self.optima.objective[0]), 1)

    def count_at(self, objective: float) -> int:
        return int((abs(self.ends - objective) <= AGREEING).sum())

    def after(self, ended: Optima, full: bool) -> Self:
        """With the runs of one more screening. A light one stops them too soon to tell optima apart, and keeps one."""
        pool = ended.join(self.optima)
        best, *others = ranking(pool.objective, pool.degenerate, pool.start.number).tolist()
        kept = [best]
        for index in others if full else ():
            is_distinct = pool.objective[kept[-1]] - pool.objective[index] > SAME_OPTIMUM
            if len(kept) < KEPT_OPTIMA and is_distinct and not pool.degenerate[index]:
                kept.append(index)
        # A move that only came back to its optimum is no evidence for it.
        came_back = abs(ended.objective - ended.start.parent_objective) <= AGREEING
        optima = pool.take(kept) if np.isfinite(pool.objective[best]) else None
        later = replace(self, optima=optima, ends=np.append(self.ends, ended.objective[~came_back]))
        runs = ended.take(ended.degenerate).join(self.collapsed)
        highest = np.argsort(-runs.objective)[:KEPT_COLLAPSES]
        later = replace(later, collapsed=runs.take(highest[runs.objective[highest] > later.objective]))
        return replace(later, idle_screenings=0) if later.objective > self.objective + SAME_OPTIMUM else later


def ranking(objective: Array, degenerate: Array, numbers: Array) -> Array:
    """Indices from the best run to the worst.

    A degenerate run's objective only says how far it has collapsed. Such runs come last, in the order of their
    starts, of which the first is the safest.
    """
    return np.lexsort((np.where(degenerate, numbers, -objective), degenerate, ~np.isfinite(objective)))
