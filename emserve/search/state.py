"""All that a search knows between rounds, and how finished work adds to it."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, Self

from emserve.em.data import Rows
from emserve.em.prior import NeedsPrior
from emserve.em.state import Stop
from emserve.errors import Notice
from emserve.model.selection import NO_SCORE, Candidate, Score
from emserve.numerics.arrays import Array
from emserve.search.context import Attempt, SearchContext
from emserve.search.refinement import Refinement
from emserve.search.screening import Screening
from emserve.search.standing import Standing


class Finding(NamedTuple):
    """What the search needs to know of a refinement's last pass."""

    score: Score
    gain: float
    n: float
    theta: Array
    rare_rows: Rows | None
    notices: list[Notice]


@dataclass(frozen=True)
class SearchState:
    standings: tuple[Standing, ...] = ()
    attempt: Attempt = field(default_factory=Attempt)
    n: float = 0.0  # the size of the data, once a pass has counted it
    n_runs: int = 0  # numbers given out to traced runs

    @cached_property
    def ranked(self) -> list[Standing]:
        """The candidates that have been scored on the whole data, from the best."""
        scored = [each for each in self.standings if each.scored_objective is not None]
        return sorted(scored, key=lambda each: (each.score.rank, each.number))

    @property
    def leader(self) -> Standing:
        return self.ranked[0]

    @property
    def winner(self) -> Standing | None:
        """The best of the traced candidates that have a result."""
        return next((each for each in self.ranked if each.score.traced and each.fitted is not None), None)

    def standing(self, candidate: Candidate) -> Standing:
        return next((each for each in self.standings if each.candidate == candidate), Standing(candidate))

    def having(self, *changed: Standing) -> Self:
        standings = {each.candidate: each for each in (*self.standings, *changed)}
        return replace(self, standings=tuple(standings.values()))

    def admitting(self, *new: Standing) -> Self:
        """With these candidates numbered, so that they will be scored and users will see them."""
        first = sum(each.number is not None for each in self.standings)
        return self.having(*(replace(each, number=number) for number, each in enumerate(new, first)))

    def after_screening(self, screening: Screening) -> Self:
        return self.having(*(recipe.standing for recipe in screening.recipes))

    def after_refinement(
        self, context: SearchContext, work: Refinement, found: Finding | None
    ) -> tuple[Self, bool]:
        """Also says whether this is now the candidate's result. `found` is None if no start was finite."""
        before = self.standing(work.candidate)
        standing = replace(before, scored_objective=before.objective)
        if traced := work.purpose == "traced":
            standing = replace(standing, optima=None, reopened=False)
        score = found.score if found else replace(NO_SCORE, traced=traced)
        # A later search of a candidate counts only if it did better, but a traced result replaces a screened one.
        if (
            before.scored_objective is not None
            and before.score.traced == traced
            and before.score.rank <= score.rank
        ):
            return self.having(standing), False
        if found is None:
            return self.having(replace(standing, score=score, fitted=None)), True
        standing = replace(standing, score=score, gain=found.gain, rare_rows=found.rare_rows)
        if work.finished:
            # A given number of steps from a given start ends at no optimum, so its collapse proves nothing.
            is_unfinished = context.options.init and work.finished.stop[0] == Stop.MAX_ITER
            cause = next((each for each in found.notices if isinstance(each, NeedsPrior)), None)
            standing = replace(standing, fitted=found.theta, cause_for_prior=None if is_unfinished else cause)
        return replace(self.having(standing), n=found.n), True
