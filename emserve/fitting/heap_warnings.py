"""A value that many rows share, such as a stuck sensor's or a default of 0, and that the winner smooths over."""

from collections.abc import Iterator, Sequence

import numpy as np

from emserve.em.data import Variable
from emserve.em.parameters import unflatten
from emserve.errors import Notice
from emserve.fitting.context import FitContext
from emserve.fitting.result import CandidateResult
from emserve.model.selection import Candidate
from emserve.numerics.arrays import Array
from emserve.search.standing import Standing

FAR_BETTER = 40.0  # in the criterion
FEWEST_ROWS = 8  # on the value


def heap_warnings(
    context: FitContext, standings: Sequence[Standing], best: CandidateResult
) -> Iterator[Notice]:
    """If a collapsed run beat the winner by far, and owes most of its lead to rows that share one value."""
    collapses = [(each.candidate, each.collapsed.theta[:1]) for each in standings if each.collapsed]
    if not collapses or context.family(best.candidate).unit.predicts_units:
        return
    to_beat = context.criterion_on_sample(best.candidate, best.theta) - FAR_BETTER
    sound = _log_densities(context, best.candidate, best.theta)
    for candidate, theta in collapses:
        if context.criterion_on_sample(candidate, theta) < to_beat:
            gains = np.nan_to_num(_log_densities(context, candidate, theta) - sound) * context.sample.weights
            if notice := _heap(context, candidate, gains):
                yield notice
                return


def _log_densities(context: FitContext, candidate: Candidate, theta: Array) -> Array:
    family = context.family(candidate)
    return family.infer(unflatten(family.specs, theta), context.sample).log_density


def _heap(context: FitContext, candidate: Candidate, gains: Array) -> Notice | None:
    """`gains` [n] are the collapsed run's over the winner."""
    rows = context.sample
    best_gain = gains.sum() / 2
    notice = None
    for variable, cells in zip(context.family(candidate).variables, rows.values, strict=True):
        seen = ~np.isnan(cells)
        # Only a density can grow without limit. Levels and counts have probabilities, which are at most 1.
        if variable.levels is not None or variable.domain in ("count", "binary") or not seen.any():
            continue
        values, groups = np.unique(cells[seen], return_inverse=True)
        sizes = np.bincount(groups, rows.weights[seen])
        gain_by_value = np.bincount(groups, gains[seen]) * (sizes >= FEWEST_ROWS)
        top = gain_by_value.argmax()
        if gain_by_value[top] > best_gain:
            best_gain = gain_by_value[top]
            notice = _warning(variable, values[top], sizes[top] / sizes.sum())
    return notice


def _warning(variable: Variable, cell: Array, share: float) -> Notice:
    # Centring and the transform leave rounding errors, which would show in a 0.
    value = 0.0 if abs(variable.restore(cell)) < 1e-12 * variable.scale else variable.restore(cell)
    otherwise = "name it in model.point_masses, which 'latent_class' and 'hmm' have"
    return Notice(
        "heap_of_values",
        f"{share:.0%} of the rows have exactly {value:.10g} in column {variable.name!r}, and this fit smooths "
        f"over them. If the value is a default or a fault, upload it as a missing code; otherwise {otherwise}.",
    )
