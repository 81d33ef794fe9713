"""Screening: many starts run together and are halved as they go; moves from the best then make new starts.

Nothing is recorded here. The runs worth keeping are climbed again, on the whole data, with a trace.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from emserve.em import iteration
from emserve.em.convergence import EMOptions
from emserve.em.data import Rows
from emserve.em.parameters import flatten, is_complete, overlay, unflatten
from emserve.em.state import RunBatch, Stop
from emserve.numerics import arrays
from emserve.numerics.arrays import Array, Parameters, Sums
from emserve.search.family import Family, Initializer, Start
from emserve.search.ranking import is_nondegenerate, ranking

SAME_OPTIMUM = 0.02  # log-likelihoods closer than this are taken for one optimum
SCREENING_TOL = 1e-6
FIRST_CUT = 10  # passes; each later cut comes after twice as many
FEWEST_KEPT = 3
KEPT_OPTIMA = 6
PARENTS = 3


@dataclass(frozen=True)
class SearchBudget:
    n_starts: int
    n_moves: int  # in each generation after the first
    generations: int  # at most
    passes: int  # per generation, at most
    carried: int  # distinct optima that go on to the whole data


@dataclass(frozen=True)
class Screening:
    live: RunBatch | None  # None once it is over
    best_optima: RunBatch | None  # the best distinct sound optima in order, then the best degenerate one
    theta_0: Array  # by start number
    ends: Array  # by start number: where each run finished
    scores: Array  # the same, but NaN unless it was sound
    parents: Array  # by start number: the score of the optimum that a move came from, else NaN
    generation: int = 0
    age: int = 0
    size: int = 0  # starts in this generation


@dataclass(frozen=True)
class Multistart:
    family: Family
    rules: EMOptions
    budget: SearchBudget
    seed: int
    sample: Rows
    given: Parameters  # whatever `init` gave

    @cached_property
    def _initializer(self) -> Initializer:
        return self.family.initializer(self.sample)

    def _starts(self, first: int, count: int) -> list[Start]:
        return [
            Start(number, np.random.default_rng([self.seed, number]))
            for number in range(first, first + count)
        ]

    def fresh_points(self, first: int, count: int) -> Array:
        """[count, P] starting points, with the given parameters in place."""
        family = self.family
        if is_complete(family.specs, self.given):
            return flatten(family.specs, family.project(self.given))
        started = self._initializer.fresh(self._starts(first, count), self.given)
        if self.given:
            singles = [arrays.take(started, [index]) for index in range(count)]
            if family.classes is None:
                singles = [family.match(one, self.given) for one in singles]
            started = family.project(arrays.join([overlay(one, self.given) for one in singles]))
        return flatten(family.specs, started)

    def begin(self) -> Screening:
        points = self.fresh_points(0, self.budget.n_starts)
        nothing = Screening(None, None, np.empty((0, points.shape[1])), np.empty(0), np.empty(0), np.empty(0))
        return _with_starts(nothing, points, np.nan)

    def advance(self, state: Screening, sums: Sums) -> Screening:
        """Take the sums of a pass over the sample at `state.live.proposal.theta`."""
        assert state.live is not None
        rules = replace(self.rules, tol=max(self.rules.tol, SCREENING_TOL))
        live, _ = iteration.advance(self.family, rules, state.live, sums)
        age = state.age + 1
        cuts, is_between_cuts = divmod(age, FIRST_CUT)
        running = live.stop == Stop.RUNNING
        if age >= self.budget.passes:
            running[:] = False
        elif not is_between_cuts and cuts.bit_count() == 1:
            running &= self._survivors(live, max(state.size // (2 * cuts), FEWEST_KEPT))
        if running.all():
            return replace(state, live=live, age=age)
        state = self.record_finished(state, live.take(np.flatnonzero(~running)))
        if running.any():
            return replace(state, live=live.take(np.flatnonzero(running)), age=age)
        return self._next_generation(replace(state, live=None))

    def _survivors(self, live: RunBatch, count: int) -> Array:
        # A run that is still climbing fast is worth more than its height says.
        promise = live.current.objective + 3 * np.nan_to_num(
            live.em_update.lower_bound - live.current.objective
        )
        sound = is_nondegenerate(self.family, live)
        ranked = ranking(promise, sound)
        return np.isin(np.arange(len(live)), ranked[live.stop[ranked] == Stop.RUNNING][:count])

    def record_finished(self, state: Screening, finished: RunBatch) -> Screening:
        """Note where runs finished, and keep those that are among the best."""
        pool = finished if state.best_optima is None else state.best_optima.join(finished)
        ends, scores = state.ends.copy(), state.scores.copy()
        ends[finished.number] = finished.current.objective
        scores[finished.number] = np.where(
            is_nondegenerate(self.family, finished), finished.current.objective, np.nan
        )
        sound = ~np.isnan(scores[pool.number])
        kept: list[int] = []
        for index in ranking(pool.current.objective, sound):
            if not sound[index]:
                kept.append(index)
                break
            if len(kept) < KEPT_OPTIMA and (
                not kept or pool.current.objective[kept[-1]] - pool.current.objective[index] > SAME_OPTIMUM
            ):
                kept.append(index)
        return replace(state, best_optima=pool.take(kept), ends=ends, scores=scores)

    def _next_generation(self, state: Screening) -> Screening:
        """Moves from the best optima, for as long as they pay or the best has been seen only once."""
        assert state.best_optima is not None
        best = state.best_optima.current.objective[0]
        improved = not (state.scores[: -state.size] > best - SAME_OPTIMUM).any()
        unconfirmed = count_at_best(state, best) < 2 and state.generation < 3
        if self.given or state.generation >= self.budget.generations or not (improved or unconfirmed):
            return state
        sound = np.flatnonzero(~np.isnan(state.scores[state.best_optima.number]))
        parents = sound[:PARENTS] if len(sound) else np.arange(1)
        # Half of the moves come from the best; the rest are shared among the next.
        counts = np.bincount(np.resize([0, 1, 0, 2], self.budget.n_moves) % len(parents))
        points = []
        origins: list[float] = []
        for parent, count in zip(parents, counts, strict=False):
            optimum = unflatten(self.family.specs, state.best_optima.current.theta[[parent]])
            if np.isfinite(state.best_optima.current.objective[parent]):
                starts = self._starts(len(state.scores) + len(origins), count)
                if (moved := self._initializer.moves(optimum, starts)) is not None:
                    points.append(flatten(self.family.specs, moved))
                    origins += [state.best_optima.current.objective[parent]] * count
        return _with_starts(state, np.concatenate(points), np.array(origins)) if points else state


def _with_starts(state: Screening, points: Array, parents: Array | float) -> Screening:
    size = len(points)
    return replace(
        state,
        live=RunBatch.starting_at(points, len(state.scores) + np.arange(size)),
        theta_0=np.concatenate([state.theta_0, points]),
        ends=np.concatenate([state.ends, np.full(size, np.nan)]),
        scores=np.concatenate([state.scores, np.full(size, np.nan)]),
        parents=np.concatenate([state.parents, np.broadcast_to(parents, size)]),
        generation=state.generation + 1,
        age=0,
        size=size,
    )


def count_at_best(state: Screening, best: float) -> int:
    """How many starts reached this score, not counting moves that only came back to it."""
    margin = 2.5 * SAME_OPTIMUM
    return int(((abs(state.ends - best) <= margin) & ~(abs(state.parents - best) <= margin)).sum())
