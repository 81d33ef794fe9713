"""A search's access to its table: the sample that it screens on, and passes over the whole data."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

from emserve.blocks.source import Source
from emserve.documents.profile import Profile
from emserve.em.data import Rows
from emserve.errors import Notice
from emserve.fitting.e_step import Passes, Reweighting, used_rows
from emserve.fitting.plan import Plan
from emserve.inference.design import Design
from emserve.model.family import Family
from emserve.model.passes import Pass
from emserve.model.priors import prior_for
from emserve.model.retaining import retaining
from emserve.model.selection import Candidate
from emserve.numerics.arrays import Parameters, Sums
from emserve.numerics.threads import Threads
from emserve.prediction.predictor import Predictor
from emserve.prediction.simulated_ranks import simulated_rows
from emserve.search.budget import MAX_SAMPLE_ROWS, sample_rows
from emserve.search.context import Attempt, SearchContext

SAMPLED_FOR_SIZE = 8  # the sample is sized for this many components, where "auto" leaves them open
SIMULATED_FOR_PRIOR = 2**12  # rows


@dataclass(frozen=True)
class Population:
    """Rows that one model serves: all of a fit's, or in a joint fit one group's."""

    family: Family
    source: Source
    profile: Profile
    name: str | None = None  # of the group
    first_row: int = 0  # among the fit's
    own: Callable[[Parameters], Parameters] = dict  # its share of the fit's parameters


class FitContext(SearchContext):
    def __init__(
        self, plan: Plan, attempt: Attempt, n_rows: int, source: Callable[[], Source], threads: Threads
    ) -> None:
        super().__init__(plan.search_options, n_rows)
        self.plan = plan
        self.attempt = attempt
        self.source = source
        self.threads = threads
        sizes = plan.grid.sizes[:SAMPLED_FOR_SIZE] if plan.grid.auto_sizes else plan.grid.sizes
        self._largest = plan.build(Candidate(sizes[-1], plan.grid.structures[-1]))
        self.sample_is_whole = sample_rows(self._largest, n_rows) >= n_rows
        self.cause_for_prior = attempt.cause_for_prior or next(iter(plan.causes_for_prior), None)
        self.prior = plan.spec.prior
        if self.prior == "auto":
            self.prior = "weak" if self.cause_for_prior else "none"
        self.may_turn_to_prior = plan.spec.prior == "auto" and self.prior == "none"
        self.kept_for_piece: tuple[Any, Any] = None, None  # a piece of an analysis, and what its steps share
        self.passes = lru_cache(maxsize=1)(self._open_passes)

    def build(self, candidate: Candidate) -> Family:
        family = self.plan.build(candidate)
        if retained := self.plan.retained:
            family = retaining(family, retained.memory.statistics.arrays(), retained.memory.entropy)
        if self.prior in ("weak", "conjugate"):
            family.use_prior(prior_for(family, self.prior, self._prior_rows))
        return family

    @cached_property
    def _prior_rows(self) -> Rows:
        """An update's rows may be too few to set a prior's scale, so rows from the earlier model stand in."""
        plan, family = self.plan, self._largest
        if plan.retained and not family.unit.predicts_units:
            earlier = Predictor(family, family.parse(plan.init), plan.profile.n)
            with suppress(ValueError):  # a mean overflows
                return simulated_rows(earlier, plan.layout, plan.profile, SIMULATED_FOR_PRIOR)
        return used_rows(self._largest, self.source().sample(MAX_SAMPLE_ROWS, self._largest.sample_windows))

    @cached_property
    def design(self) -> Design:
        spec = self.plan.spec
        return Design(
            self.source(), spec.unit, spec.weight_type == "sampling", self.plan.options.cluster_column
        )

    def populations(self, candidate: Candidate) -> list[Population]:
        return [Population(self.family(candidate), self.source(), self.plan.profile)]

    def check_identifiability(self, candidate: Candidate) -> list[Notice]:
        return self.plan.spec.check_identifiability(self.family(candidate))

    def model_of(self, candidate: Candidate) -> dict[str, Any]:
        """The request's model, with nothing left to choose."""
        return self.plan.spec.for_candidate(candidate).model_dump(mode="json") | {"prior": self.prior}

    def variant(self, **changes: Any) -> "FitContext":
        """The context of a search on the same rows, for a plan with these other fields."""
        return FitContext(self.plan.changed(**changes), self.attempt, self.n_rows, self.source, self.threads)

    @cached_property
    def sample(self) -> Rows:  # type: ignore[override]
        return self._sampled(sample_rows(self._largest, self.n_rows))

    @cached_property
    def _larger_sample(self) -> Rows:
        return self._sampled(MAX_SAMPLE_ROWS)

    def _sampled(self, n_rows: int) -> Rows:
        rows = used_rows(self._largest, self.source().sample(n_rows, self._largest.sample_windows))
        return rows if self.attempt.rare_rows is None else Rows.joined([rows, self.attempt.rare_rows])

    @cached_property
    def _sample_passes(self) -> Callable[[Candidate, bool], Passes]:
        def passes(candidate: Candidate, larger: bool) -> Passes:
            return Passes.over_rows(
                self.family(candidate), self._larger_sample if larger else self.sample, self.threads
            )

        return lru_cache(self.n_cached)(passes)

    def sample_sums(self, candidate: Candidate, asked: Pass, larger: bool = False) -> Sums:
        return self._sample_passes(candidate, larger).total(asked)

    def whole_sums(self, candidate: Candidate, asked: Pass) -> Sums:
        return self.passes(candidate, None).total(asked)

    def _open_passes(self, candidate: Candidate, reweighting: Reweighting | None) -> Passes:
        resampling = None if reweighting is None else (self.options.seed, reweighting)
        return Passes.over_source(self.family(candidate), self.source(), self.threads, resampling)
