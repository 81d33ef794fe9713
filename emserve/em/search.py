"""One candidate's search, as savable state: explore on a sample, climb on the whole data, describe the best.

`next_pass` names a pass over the data, and `advance` takes its sums. Who does the summing is not its concern.
"""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from emserve.em import loop, runs
from emserve.em.arrays import Array, Sums, choose
from emserve.em.description import density_edges
from emserve.em.exploration import Exploration, Explorer, count_at_best
from emserve.em.heaps import Heap, find_heap
from emserve.em.runs import Runs, Steps
from emserve.em.slots import flatten, permute, unflatten

# A run is given up when this many more stretches of passes, each as good as its last, would still not win.
PATIENCE = 10
STRETCH = 9
WILD_GAIN = 100  # per row, in a first step: the start was made from a sample unlike the data


@dataclass(frozen=True)
class Pass:
    kind: Literal["sample", "whole", "describe"]
    points: Array  # [S, P]
    sources: Array | None = None  # [S, P] for families whose Q lags
    edges: Array | None = None  # of the histogram of log-densities


@dataclass(frozen=True)
class Search:
    stage: Literal["new", "explore", "climb", "describe", "done"] = "new"
    first_run: int = 0
    bar: float = -np.inf  # the log-likelihood below which this candidate cannot win
    hurried: bool = False  # out of time: end as soon as there is something to show
    is_replicate: bool = False  # of the bootstrap, which wants only the parameters
    exploration: Exploration | None = None
    going: Runs | None = None
    ended: Runs | None = None  # once the climb is over, in order from the best
    marks: Array | None = None  # each run's log-likelihood one stretch ago
    at_best: Array | None = None  # for each run, how many starts reached its optimum
    heap: Heap | None = None
    order: Array | None = None  # the best run's components, as users will see them
    best: Array | None = None  # [1, P] its parameters in that order
    edges: Array | None = None
    description: Sums | None = None


@dataclass(frozen=True)
class Searcher:
    explorer: Explorer
    sample_is_whole: bool

    def begin(self, search: Search) -> Search:
        explorer = self.explorer
        if explorer.effort.generations == 0:
            return climbing(search, explorer.fresh_points(0, explorer.effort.n_starts))
        if search.hurried:
            return climbing(search, explorer.fresh_points(0, 1))
        return replace(search, stage="explore", exploration=explorer.begin())

    def next_pass(self, search: Search) -> Pass:
        if search.stage == "describe":
            assert search.best is not None
            return Pass("describe", search.best, edges=search.edges)
        batch = search.exploration.live if search.exploration else search.going
        assert batch is not None
        kind: Literal["sample", "whole"] = "sample" if search.exploration else "whole"
        return Pass(kind, batch.point, batch.source if self.explorer.family.lagged else None)

    def advance(self, search: Search, sums: Sums) -> tuple[Search, Steps | None]:
        if search.stage == "describe":
            return replace(search, stage="done", description=sums), None
        if search.exploration:
            exploration = self.explorer.advance(search.exploration, sums)
            if exploration.live is None or search.hurried:
                return self._carry_on(search, exploration), None
            return replace(search, exploration=exploration), None
        assert search.going is not None
        batch, steps = loop.advance(self.explorer.family, self.explorer.rules, search.going, sums)
        may_restart = not (self.sample_is_whole or self.explorer.given or self.explorer.family.lagged)
        if may_restart and batch.passes[0] == 1:
            # So poor a start leaves its entropy to rounding, which would break the bound. Its M-step is θ_0.
            gain = batch.fallback_terms.sum(axis=1) - batch.log_likelihood
            if (wild := gain > WILD_GAIN * sums["size"]).any():
                points = choose(wild, batch.fallback, batch.origin)
                return replace(search, going=runs.begin(points, batch.number)), None
        if search.hurried:
            batch = batch.stopped(runs.MAX_SECONDS)
        elif self._prunes and batch.passes[0] % STRETCH == 0:
            search, batch = self._prune(search, batch)
        return self._sort_out(search, batch), steps

    def _carry_on(self, search: Search, exploration: Exploration) -> Search:
        """Climb from the best optima. Where the sample is the data, from their starts, to trace all the way."""
        explorer = self.explorer
        if exploration.live is not None and (exploration.live.statistics or exploration.elite is None):
            exploration = explorer.retire(exploration, exploration.live)
        elite = exploration.elite
        assert elite is not None
        n_sound = int((~np.isnan(exploration.scores[elite.number])).sum())
        heap = None
        if 0 < n_sound < len(elite):
            heap = find_heap(explorer.family, explorer.sample, elite.take([0, n_sound]))
        # On a sample, optima that differ by less than its noise may swap places on the whole data.
        close = elite.log_likelihood >= elite.log_likelihood[0] - max(np.sqrt(len(explorer.sample)), 20)
        carried = elite.take(np.arange(max(min(n_sound, explorer.effort.carried, close[:n_sound].sum()), 1)))
        from_start = self.sample_is_whole and not search.hurried
        return replace(
            climbing(search, carried.origin if from_start else carried.current),
            at_best=np.array([max(count_at_best(exploration, score), 1) for score in carried.log_likelihood]),
            heap=heap,
        )

    @property
    def _prunes(self) -> bool:
        return self.explorer.rules.tol > 0 and (self.explorer.family.dear_passes or not self.sample_is_whole)

    def _prune(self, search: Search, batch: Runs) -> tuple[Search, Runs]:
        assert search.marks is not None
        rivals = batch if search.ended is None else runs.join([batch, search.ended])
        bar = rivals.log_likelihood[runs.soundness(self.explorer.family, rivals)].max(initial=search.bar)
        places = batch.number - search.first_run
        if self.sample_is_whole:  # the first run retraces the best path of the screening, plateaus and all
            bar = np.where(places == 0, search.bar, bar)
        hopeless = batch.log_likelihood + PATIENCE * (batch.log_likelihood - search.marks[places]) < bar
        marks = search.marks.copy()
        marks[places] = batch.log_likelihood
        stop = np.where(hopeless & (batch.stop == runs.GOING), runs.PRUNED, batch.stop)
        return replace(search, marks=marks), batch.changed(stop=stop)

    def _sort_out(self, search: Search, batch: Runs) -> Search:
        going = batch.stop == runs.GOING
        if going.all():
            return replace(search, going=batch)
        ended = batch.take(np.flatnonzero(~going))
        ended = ended if search.ended is None else runs.join([search.ended, ended])
        if going.any():
            return replace(search, going=batch.take(np.flatnonzero(going)), ended=ended)
        family = self.explorer.family
        ended = ended.take(runs.ranking(ended, runs.soundness(family, ended)))
        if search.is_replicate or not np.isfinite(ended.log_likelihood[0]):
            return replace(search, stage="done", going=None, ended=ended)
        best, order = unflatten(family.slots, ended.current[:1]), np.arange(family.n_components)
        prominence = family.prominence(ended.take([0]).statistics, best)
        if prominence is not None and family.classes is None and not self.explorer.given:
            order = np.argsort(-prominence[0], kind="stable")
        best = family.orient(permute(family.slots, best, order), self.explorer.given)
        edges = density_edges(family, best, self.explorer.sample)
        return replace(
            search,
            stage="describe",
            going=None,
            ended=ended,
            order=order,
            best=flatten(family.slots, best),
            edges=edges,
        )


def climbing(search: Search, points: Array) -> Search:
    count = len(points)
    return replace(
        search,
        stage="climb",
        exploration=None,
        going=runs.begin(points, search.first_run + np.arange(count)),
        marks=np.full(count, np.nan),
        at_best=np.ones(count, dtype=int),
    )
