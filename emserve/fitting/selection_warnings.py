"""Warnings and decisions about the winner that follow from the other candidates, or from runs that lost."""

from collections.abc import Iterator, Sequence

from emserve.errors import Decision, Notice
from emserve.fitting.context import FitContext
from emserve.fitting.determining_column import determining_column
from emserve.fitting.heap_warnings import heap_warnings
from emserve.fitting.result import CandidateResult
from emserve.model.selection import Candidate, Score
from emserve.search.standing import Standing


def selection_warnings(
    context: FitContext, standings: Sequence[Standing], best: CandidateResult
) -> Iterator[Notice]:
    grid = context.options.grid
    name = context.options.criterion.upper()
    scores = {each.candidate: each.score for each in standings}
    if cause := context.cause_for_prior:
        detail = (
            "Maximum likelihood fails on this data, so every candidate was fitted with the weak prior, and the "
            f"parameters are the posterior mode. The cause: {cause.detail} For maximum likelihood all the same, set "
            "model.prior to 'none'."
        )
        yield Decision("prior_used", detail, "model.prior")
    if not best.score.degenerate:
        yield from heap_warnings(context, standings, best)

    if context.plan.has_default_family and not context.plan.layout.label_column:
        yield from determining_column(best.document.summary)

    lowest = min(scores, key=lambda candidate: _raw(scores[candidate]))
    if _raw(scores[lowest]) < _raw(best.score) - 0.01:
        why = (
            "it is degenerate, which inflates its likelihood"
            if scores[lowest].degenerate
            else "it has so many parameters for so little data that the criterion rewards chance patterns"
        )
        detail = (
            f"{_named(lowest)} had the lowest {name}, {_raw(scores[lowest]):,.1f} against the winner's "
            f"{_raw(best.score):,.1f}, but lost: {why}. Its own warnings are among the candidates. "
            "To have it all the same, name its fields in the model."
        )
        yield Decision("lowest_criterion_rejected", detail, "model.n_components")
    if len(grid.sizes) > 1 and grid.larger_possible and best.candidate.k == grid.sizes[-1]:
        detail = (
            f"The {name} is still falling at {best.candidate.k} components, the largest size tried, so more may "
            "be better. List larger sizes in model.n_components."
        )
        yield Notice("largest_size_won", detail)


def _raw(score: Score) -> float:
    return score.criterion - score.small_sample_penalty


def _named(candidate: Candidate) -> str:
    if candidate.structure and candidate.structure.startswith("{"):  # the JSON of the fields that it settles
        return f"The model {candidate.structure}"
    structure = f" and the covariance {candidate.structure}" if candidate.structure else ""
    noun = "components" if candidate.k > 1 else "component"
    return f"The model with {candidate.k} {noun}{structure}"
