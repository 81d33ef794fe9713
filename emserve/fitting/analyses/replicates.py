"""The likelihood ratios of a batch of data sets simulated from the smaller model.

Each screening of the search serves all the data sets at once. The first fits the smaller model, and the others the
larger. Only whether a statistic reaches the observed one matters, so further screenings go only to the data sets
that fall short of it by no more than a better optimum could make up.
"""

from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from emserve.em.data import Rows
from emserve.em.parameters import unflatten
from emserve.fitting.context import FitContext
from emserve.fitting.e_step import Passes, used_rows
from emserve.inference.simulation import simulated
from emserve.model.family import Family
from emserve.model.passes import Pass
from emserve.model.selection import Candidate
from emserve.model.starts.partitions import K_MEANS_STARTS
from emserve.numerics.arrays import Array, Sums
from emserve.search import screening
from emserve.search.budget import MOST_PASSES, Budget
from emserve.search.context import ScreeningContext
from emserve.search.recipes import Donor, Recipe
from emserve.search.screening import Screening
from emserve.search.standing import Standing

BUDGET = Budget(n_starts=4, n_moves=6, first_cut=5, passes=MOST_PASSES)  # of each screening
FRESH_OF_NULL = 3
FIRST_START = K_MEANS_STARTS  # of the larger model, whose optima need starts that vary
LEAST_REACH = 8.0  # in the statistic; optima differ by more with each parameter that a component adds
SCREENINGS_PER_GAIN, MOST_SCREENINGS = 10, 24


@dataclass(frozen=True)
class Replicates:
    null: Candidate
    alternative: Candidate
    truth: Array  # [1, P] of the smaller model
    observed: float
    numbers: Array  # [R] of the data sets
    nulls: tuple[Standing, ...] = ()  # [R]
    alternatives: tuple[Standing, ...] = ()  # [R]
    statistics: tuple[Array, ...] = ()  # [R] after each screening; NaN where the smaller model has no optimum
    work: Screening | None = None


class SimulatedSets(ScreeningContext):
    """The data sets follow from the seed, so any worker can make them again. A screening reads each one whole."""

    def __init__(self, context: FitContext, batch: Replicates) -> None:
        super().__init__(replace(context.options, init={}), context.n_rows)
        self._context = context
        self._batch = batch
        self.sample = context.sample
        self.budget = cache(lambda candidate: BUDGET)
        self._samples = cache(lambda data_set: self._simulated(data_set, context.sample, 0))
        self._passes = cache(self._open_passes)

    def build(self, candidate: Candidate) -> Family:
        return self._context.family(candidate)

    def sample_of(self, data_set: int) -> Rows:
        return self._samples(data_set)

    def screening_sums(self, candidate: Candidate, asked: Pass, data_sets: Array) -> Sums:
        parts = []
        for data_set, first, count in zip(
            *np.unique(data_sets, return_index=True, return_counts=True), strict=True
        ):
            runs = slice(first, first + count)
            own = Pass(
                asked.theta[runs], None if asked.posterior_theta is None else asked.posterior_theta[runs]
            )
            parts.append(self._passes(candidate, int(data_set)).total(own))
        # The data sets have one size, so only the sums that go by run differ.
        return {
            name: np.concatenate([part[name] for part in parts]) if np.ndim(value) else value
            for name, value in parts[0].items()
        }

    def _simulated(self, data_set: int, rows: Rows, part: int) -> Rows:
        batch = self._batch
        family = self.family(batch.null)
        rng = np.random.default_rng([self.options.seed, batch.null.k, batch.numbers[data_set], 0, part])
        return used_rows(family, simulated(family, unflatten(family.specs, batch.truth), rows, rng))

    def _open_passes(self, candidate: Candidate, data_set: int) -> Passes:
        context = self._context
        if context.sample_is_whole:
            return Passes.over_rows(self.family(candidate), self.sample_of(data_set), context.threads)
        edges = context.source().edges(self.family(self._batch.alternative).block_rows).tolist()

        def rows(number: int) -> Rows:
            return self._simulated(
                data_set, context.source().rows(edges[number], edges[number + 1]), 1 + number
            )

        return Passes(self.family(candidate), edges, rows, context.threads)


def step(sets: SimulatedSets, batch: Replicates) -> Replicates | None:
    """One step of a screening. None once every statistic is settled."""
    if not (work := batch.work or Screening(tuple(_recipes(sets, batch)), full=True)).recipes:
        return None
    if (work := screening.step(sets, work)).stage != "done":
        return replace(batch, work=work)
    found = {recipe.standing.data_set: recipe.standing for recipe in work.recipes}
    nulls = batch.nulls or tuple(found.values())
    if batch.nulls:
        alternatives = tuple(found.get(each.data_set, each) for each in batch.alternatives)
    else:
        alternatives = tuple(
            Standing(batch.alternative, data_set=each, n_fresh=FIRST_START) for each in found
        )
    null = np.array([each.objective if each.objective > -np.inf else np.nan for each in nulls])
    # The larger model holds the smaller, with a component repeated, so no statistic is below 0.
    statistics = 2 * np.maximum([each.objective for each in alternatives] - null, 0)
    return replace(
        batch, nulls=nulls, alternatives=alternatives, statistics=(*batch.statistics, statistics), work=None
    )


def _recipes(sets: SimulatedSets, batch: Replicates) -> list[Recipe]:
    if not batch.nulls:
        n_fresh = 0 if sets.family(batch.null).unimodal else FRESH_OF_NULL
        start = Standing(batch.null, fitted=batch.truth)
        return [Recipe(replace(start, data_set=place), n_fresh) for place in range(len(batch.numbers))]
    reach = LEAST_REACH + sets.family(batch.alternative).n_parameters - sets.family(batch.null).n_parameters
    recipes = []
    for place in _undecided(batch, reach).tolist():
        null, own = batch.nulls[place], batch.alternatives[place]
        # Splits of the smaller model's optimum alternate with moves from the larger's own.
        donor = own if len(batch.statistics) % 2 == 0 and own.objective > -np.inf else null
        assert donor.theta is not None
        target = null.objective + (batch.observed - reach) / 2
        recipes.append(
            Recipe(own, BUDGET.n_starts, (Donor(donor.candidate, donor.theta, BUDGET.n_moves),), target)
        )
    return recipes


def _undecided(batch: Replicates, reach: float) -> Array:
    """The places of the data sets that get another screening. `reach` is the most that the first may fall short."""
    n_done = len(batch.statistics) - 1  # screenings of the larger model
    latest = batch.statistics[-1]
    if n_done == 0:
        reach = np.inf
    elif n_done > 1:
        # What later screenings have added to the statistics says how hard the best optimum is to find.
        first = batch.statistics[1]
        added = (latest - first)[(first < batch.observed) & (first > batch.observed - reach)]
        reach = 2 * added.max() if n_done < min(SCREENINGS_PER_GAIN * added.mean(), MOST_SCREENINGS) else 0
    shortfall = batch.observed - latest
    return np.flatnonzero((shortfall > 0) & (shortfall < reach))
