"""Screening: many starts run together and are halved as they go; moves from the best then make new starts.

Nothing is recorded here. The runs worth keeping are climbed again, on the whole data, with a trace.
"""

from dataclasses import dataclass, replace

import numpy as np

from emserve.em import arrays, loop, runs
from emserve.em.arrays import Array, Parameters, Sums
from emserve.em.data import Rows
from emserve.em.family import Family, Start
from emserve.em.loop import Rules
from emserve.em.runs import Runs
from emserve.em.slots import flatten, is_complete, overlay, permute, unflatten

SAME_OPTIMUM = 0.02  # log-likelihoods closer than this are taken for one optimum
SCREENING_TOL = 1e-6
FIRST_CUT = 10  # passes; each later cut comes after twice as many
FEWEST_KEPT = 3
ELITE = 6
PARENTS = 3


@dataclass(frozen=True)
class Effort:
    n_starts: int
    n_moves: int  # in each generation after the first
    generations: int  # at most
    passes: int  # per generation, at most
    carried: int  # distinct optima that go on to the whole data


@dataclass(frozen=True)
class Exploration:
    live: Runs | None  # None once it is over
    elite: Runs | None  # the best distinct sound optima in order, then the best degenerate one
    ends: Array  # by start number: where each run ended
    scores: Array  # the same, but NaN unless it was sound
    parents: Array  # by start number: the score of the optimum that a move came from, else NaN
    generation: int = 0
    age: int = 0
    size: int = 0  # starts in this generation


@dataclass(frozen=True)
class Explorer:
    family: Family
    rules: Rules
    effort: Effort
    seed: int
    sample: Rows
    given: Parameters  # whatever `init` gave

    def _starts(self, first: int, count: int) -> list[Start]:
        return [
            Start(number, np.random.default_rng([self.seed, number]))
            for number in range(first, first + count)
        ]

    def fresh_points(self, first: int, count: int) -> Array:
        """[count, P] starting points, with the given parameters in place."""
        family = self.family
        if is_complete(family.slots, self.given):
            return flatten(family.slots, family.project(self.given))
        started = family.start_around(self.sample, self._starts(first, count), self.given)
        if self.given:
            singles = [arrays.take(started, [index]) for index in range(count)]
            if family.classes is None:
                singles = [permute(family.slots, one, family.match(one, self.given)) for one in singles]
            started = family.project(arrays.join([overlay(one, self.given) for one in singles]))
        return flatten(family.slots, started)

    def begin(self) -> Exploration:
        nothing = Exploration(None, None, np.empty(0), np.empty(0), np.empty(0))
        return _with_starts(nothing, self.fresh_points(0, self.effort.n_starts), np.nan)

    def advance(self, state: Exploration, sums: Sums) -> Exploration:
        """Take the sums of a pass over the sample at `state.live.point`."""
        assert state.live is not None
        rules = replace(self.rules, tol=max(self.rules.tol, SCREENING_TOL))
        live, _ = loop.advance(self.family, rules, state.live, sums)
        age = state.age + 1
        cuts, is_between_cuts = divmod(age, FIRST_CUT)
        going = live.stop == runs.GOING
        if age >= self.effort.passes:
            going[:] = False
        elif not is_between_cuts and cuts.bit_count() == 1:
            going &= self._survivors(live, max(state.size // (2 * cuts), FEWEST_KEPT))
        if going.all():
            return replace(state, live=live, age=age)
        state = self.retire(state, live.take(np.flatnonzero(~going)))
        if going.any():
            return replace(state, live=live.take(np.flatnonzero(going)), age=age)
        return self._next_generation(replace(state, live=None))

    def _survivors(self, live: Runs, count: int) -> Array:
        # A run that is still climbing fast is worth more than its height says.
        promise = live.log_likelihood + 3 * np.nan_to_num(
            live.fallback_terms.sum(axis=1) - live.log_likelihood
        )
        sound = runs.soundness(self.family, live)
        ranked = runs.ranking(live.changed(log_likelihood=promise), sound)
        return np.isin(np.arange(len(live)), ranked[live.stop[ranked] == runs.GOING][:count])

    def retire(self, state: Exploration, ended: Runs) -> Exploration:
        """Note where runs ended, and keep those that are among the best."""
        pool = ended if state.elite is None else runs.join([state.elite, ended])
        ends, scores = state.ends.copy(), state.scores.copy()
        ends[ended.number] = ended.log_likelihood
        scores[ended.number] = np.where(runs.soundness(self.family, ended), ended.log_likelihood, np.nan)
        sound = ~np.isnan(scores[pool.number])
        kept: list[int] = []
        for index in runs.ranking(pool, sound):
            if not sound[index]:
                kept.append(index)
                break
            if len(kept) < ELITE and (
                not kept or pool.log_likelihood[kept[-1]] - pool.log_likelihood[index] > SAME_OPTIMUM
            ):
                kept.append(index)
        return replace(state, elite=pool.take(kept), ends=ends, scores=scores)

    def _next_generation(self, state: Exploration) -> Exploration:
        """Moves from the best optima, for as long as they pay or the best has been seen only once."""
        assert state.elite is not None
        best = state.elite.log_likelihood[0]
        improved = not (state.scores[: -state.size] > best - SAME_OPTIMUM).any()
        unconfirmed = count_at_best(state, best) < 2 and state.generation < 3
        if self.given or state.generation >= self.effort.generations or not (improved or unconfirmed):
            return state
        sound = np.flatnonzero(~np.isnan(state.scores[state.elite.number]))
        parents = sound[:PARENTS] if len(sound) else np.arange(1)
        # Half of the moves come from the best; the rest are shared among the next.
        counts = np.bincount(np.resize([0, 1, 0, 2], self.effort.n_moves) % len(parents))
        points = []
        origins: list[float] = []
        for parent, count in zip(parents, counts, strict=False):
            optimum = unflatten(self.family.slots, state.elite.current[[parent]])
            if np.isfinite(state.elite.log_likelihood[parent]):
                starts = self._starts(len(state.scores) + len(origins), count)
                if (moved := self.family.vary(self.sample, optimum, starts)) is not None:
                    points.append(flatten(self.family.slots, moved))
                    origins += [state.elite.log_likelihood[parent]] * count
        return _with_starts(state, np.concatenate(points), np.array(origins)) if points else state


def _with_starts(state: Exploration, points: Array, parents: Array | float) -> Exploration:
    size = len(points)
    return replace(
        state,
        live=runs.begin(points, len(state.scores) + np.arange(size)),
        ends=np.concatenate([state.ends, np.full(size, np.nan)]),
        scores=np.concatenate([state.scores, np.full(size, np.nan)]),
        parents=np.concatenate([state.parents, np.broadcast_to(parents, size)]),
        generation=state.generation + 1,
        age=0,
        size=size,
    )


def count_at_best(state: Exploration, best: float) -> int:
    """How many starts reached this score, not counting moves that only came back to it."""
    margin = 2.5 * SAME_OPTIMUM
    return int(((abs(state.ends - best) <= margin) & ~(abs(state.parents - best) <= margin)).sum())
