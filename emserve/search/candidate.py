"""One candidate's search, as savable state: explore on a sample, climb on the whole data, describe the best.

`next_pass` names a pass over the data, and `advance` takes its sums. Who does the summing is not its concern.
"""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from emserve.em import iteration
from emserve.em.parameters import flatten, permute, unflatten
from emserve.em.state import RunBatch, Stop, TraceRows
from emserve.numerics.arrays import Array, Sums, choose
from emserve.search.multistart import Multistart, Screening, count_at_best
from emserve.search.point_masses import PointMass, find_point_mass
from emserve.search.ranking import is_nondegenerate, ranking
from emserve.search.summary_statistics import density_edges

# A run is given up when this many more stretches of passes, each as good as its last, would still not win.
PATIENCE = 10
PRUNE_INTERVAL = 9
RESTART_GAIN = 100  # per row, in a first step: the start was made from a sample unlike the data


@dataclass(frozen=True)
class Pass:
    kind: Literal["sample", "whole", "describe"]
    points: Array  # [S, P]
    sources: Array | None = None  # [S, P] for families whose Q lags
    edges: Array | None = None  # of the histogram of log-densities


@dataclass(frozen=True)
class Search:
    stage: Literal["new", "screen", "trace", "describe", "done"] = "new"
    first_run: int = 0
    pruning_threshold: float = -np.inf  # the log-likelihood below which this candidate cannot win
    out_of_time: bool = False  # out of time: end as soon as there is something to show
    is_replicate: bool = False  # of the bootstrap, which wants only the parameters
    screening: Screening | None = None
    running: RunBatch | None = None
    finished: RunBatch | None = None  # once the climb is over, in order from the best
    previous_log_likelihood: Array | None = None  # each run's log-likelihood one stretch ago
    at_best: Array | None = None  # for each run, how many starts reached its optimum
    point_mass: PointMass | None = None
    order: Array | None = None  # the best run's components, as users will see them
    best: Array | None = None  # [1, P] its parameters in that order
    edges: Array | None = None
    description: Sums | None = None


@dataclass(frozen=True)
class Searcher:
    multistart: Multistart
    sample_is_whole: bool

    def begin(self, search: Search) -> Search:
        multistart = self.multistart
        if multistart.budget.generations == 0:
            return with_traced_runs(search, multistart.fresh_points(0, multistart.budget.n_starts))
        if search.out_of_time:
            return with_traced_runs(search, multistart.fresh_points(0, 1))
        return replace(search, stage="screen", screening=multistart.begin())

    def next_pass(self, search: Search) -> Pass:
        if search.stage == "describe":
            assert search.best is not None
            return Pass("describe", search.best, edges=search.edges)
        batch = search.screening.live if search.screening else search.running
        assert batch is not None
        kind: Literal["sample", "whole"] = "sample" if search.screening else "whole"
        return Pass(
            kind,
            batch.proposal.theta,
            batch.proposal.posterior_theta if self.multistart.family.defers_q else None,
        )

    def advance(self, search: Search, sums: Sums) -> tuple[Search, TraceRows | None]:
        if search.stage == "describe":
            return replace(search, stage="done", description=sums), None
        if search.screening:
            screening = self.multistart.advance(search.screening, sums)
            if screening.live is None or search.out_of_time:
                return self._promote_best(search, screening), None
            return replace(search, screening=screening), None
        assert search.running is not None
        batch, steps = iteration.advance(self.multistart.family, self.multistart.rules, search.running, sums)
        may_restart = not (self.sample_is_whole or self.multistart.given or self.multistart.family.defers_q)
        if may_restart and batch.passes[0] == 1:
            # So poor a start leaves its entropy to rounding, which would break the bound. Its M-step is θ_0.
            gain = batch.em_update.lower_bound - batch.current.objective
            if (wild := gain > RESTART_GAIN * sums["size"]).any():
                points = choose(wild, batch.em_update.theta, batch.current.theta)
                return replace(search, running=RunBatch.starting_at(points, batch.number)), None
        if search.out_of_time:
            batch = batch.stopped(Stop.MAX_SECONDS)
        elif self._prunes and batch.passes[0] % PRUNE_INTERVAL == 0:
            search, batch = self._prune(search, batch)
        return self._collect_finished(search, batch), steps

    def _promote_best(self, search: Search, screening: Screening) -> Search:
        """Climb from the best optima. Where the sample is the data, from their starts, to trace all the way."""
        multistart = self.multistart
        if screening.live is not None and (
            screening.live.current.statistics or screening.best_optima is None
        ):
            screening = multistart.record_finished(screening, screening.live)
        best_optima = screening.best_optima
        assert best_optima is not None
        n_sound = int((~np.isnan(screening.scores[best_optima.number])).sum())
        point_mass = None
        if 0 < n_sound < len(best_optima):
            point_mass = find_point_mass(multistart.family, multistart.sample, best_optima.take([0, n_sound]))
        # On a sample, optima that differ by less than its noise may swap places on the whole data.
        close = best_optima.current.objective >= best_optima.current.objective[0] - max(
            np.sqrt(len(multistart.sample)), 20
        )
        carried = best_optima.take(
            np.arange(max(min(n_sound, multistart.budget.carried, close[:n_sound].sum()), 1))
        )
        from_start = self.sample_is_whole and not search.out_of_time
        return replace(
            with_traced_runs(
                search, screening.theta_0[carried.number] if from_start else carried.current.theta
            ),
            at_best=np.array(
                [max(count_at_best(screening, score), 1) for score in carried.current.objective]
            ),
            point_mass=point_mass,
        )

    @property
    def _prunes(self) -> bool:
        return self.multistart.rules.tol > 0 and (
            self.multistart.family.prune_on_small_data or not self.sample_is_whole
        )

    def _prune(self, search: Search, batch: RunBatch) -> tuple[Search, RunBatch]:
        assert search.previous_log_likelihood is not None
        rivals = batch if search.finished is None else batch.join(search.finished)
        pruning_threshold = rivals.current.objective[is_nondegenerate(self.multistart.family, rivals)].max(
            initial=search.pruning_threshold
        )
        places = batch.number - search.first_run
        if self.sample_is_whole:  # the first run retraces the best path of the screening, plateaus and all
            pruning_threshold = np.where(places == 0, search.pruning_threshold, pruning_threshold)
        hopeless = (
            batch.current.objective
            + PATIENCE * (batch.current.objective - search.previous_log_likelihood[places])
            < pruning_threshold
        )
        previous_log_likelihood = search.previous_log_likelihood.copy()
        previous_log_likelihood[places] = batch.current.objective
        stop = np.where(hopeless & (batch.stop == Stop.RUNNING), Stop.PRUNED, batch.stop)
        return replace(search, previous_log_likelihood=previous_log_likelihood), batch.changed(stop=stop)

    def _collect_finished(self, search: Search, batch: RunBatch) -> Search:
        running = batch.stop == Stop.RUNNING
        if running.all():
            return replace(search, running=batch)
        finished = batch.take(np.flatnonzero(~running))
        finished = finished if search.finished is None else search.finished.join(finished)
        if running.any():
            return replace(search, running=batch.take(np.flatnonzero(running)), finished=finished)
        family = self.multistart.family
        finished = finished.take(ranking(finished.current.objective, is_nondegenerate(family, finished)))
        if search.is_replicate or not np.isfinite(finished.current.objective[0]):
            return replace(search, stage="done", running=None, finished=finished)
        best, order = unflatten(family.specs, finished.current.theta[:1]), np.arange(family.n_components)
        component_order_key = family.component_order_key(finished.take([0]).current.statistics, best)
        if component_order_key is not None and family.classes is None and not self.multistart.given:
            order = np.argsort(-component_order_key[0], kind="stable")
        best = family.canonical_rotation(permute(family.specs, best, order), self.multistart.given)
        edges = density_edges(family, best, self.multistart.sample)
        return replace(
            search,
            stage="describe",
            running=None,
            finished=finished,
            order=order,
            best=flatten(family.specs, best),
            edges=edges,
        )


def with_traced_runs(search: Search, points: Array) -> Search:
    count = len(points)
    return replace(
        search,
        stage="trace",
        screening=None,
        running=RunBatch.starting_at(points, search.first_run + np.arange(count)),
        previous_log_likelihood=np.full(count, np.nan),
        at_best=np.ones(count, dtype=int),
    )
