"""Passes in which each run has a data set of its own. One M-step and one bound check then serve all the runs."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import TYPE_CHECKING

import numpy as np

from emserve.em.data import Rows
from emserve.em.many_densities import Densities, runs_by_set
from emserve.model.results import RowResults
from emserve.numerics import arrays, cancellation
from emserve.numerics.arrays import Array, Parameters, Sums, normalize

if TYPE_CHECKING:
    from emserve.model.family import Family, Start

NUMBERS_IN_CACHE = 2**15


class ManyPasses:
    """For any family: its own E-step, results and starts, on each data set in turn.

    A family's subclass replaces those that it can do for all at once. `sets` [S] are the numbers of the runs' data
    sets, in ascending order. The first data set's family takes the M-steps of all.
    """

    rough_rounding = 0.0  # the most that `rough_e_step` adds to a row's log-density

    def __init__(self, families: Sequence["Family"], rows: Sequence[Rows]) -> None:
        """One of each for each data set. A row that the model cannot use has no weight."""
        self.family = families[0]
        self.families = families
        self.rows = rows
        self.block = cache(lambda number: families[number].pack(rows[number]))

    def of_folds(self, rows: Sequence[Rows]) -> "ManyPasses":
        """For E-steps on as many versions of each data set in turn, each without some of its rows."""
        count = len(rows) // len(self.rows)
        return self.family.many_passes([each for each in self.families for _ in range(count)], rows)

    def e_step(self, parameters: Parameters, sets: Array) -> Sums:
        parts = []
        for number, runs in runs_by_set(sets):
            cancellation.check()
            family = self.families[number]
            parts.append(family.e_step(family.prepare(arrays.take(parameters, runs)), self.block(number)))
        return arrays.join(parts)

    def rough_e_step(self, parameters: Parameters, sets: Array) -> Sums:
        """Good enough to rank starts."""
        return self.e_step(parameters, sets)

    def infer(self, parameters: Parameters, sets: Array) -> list[RowResults]:
        """As much of what each run says of its rows as a summary and a calibration need."""
        return [
            self.families[number].infer(arrays.take(parameters, [run]), self.rows[number])
            for run, number in enumerate(sets.tolist())
        ]

    def starts(self, starts: Callable[[], list["Start"]], given: Parameters) -> Parameters:
        """As `Initializer.fresh`, for each data set in turn. `starts` gives the same ones each time."""
        found = []
        for family, rows in zip(self.families, self.rows, strict=True):
            cancellation.check()
            found.append(family.initializer(rows).fresh(starts(), given))
        return arrays.join(found)

    def moves(
        self, optima: Sequence[Parameters], starts: Callable[[], list["Start"]], seeks_small: bool
    ) -> Parameters | None:
        """As `Initializer.moves`, from an optimum of each data set. `seeks_small` favours classes of a few rows."""
        found = []
        for family, rows, optimum in zip(self.families, self.rows, optima, strict=True):
            cancellation.check()
            if (own := family.initializer(rows).moves_from(optimum, starts())) is None:
                return None
            found.append(own)
        return arrays.join(found)

    def starts_like(self, results: Sequence[RowResults]) -> Parameters | None:
        """One for each data set, from its classes under another candidate. None if only fresh ones can be made."""
        return None

    def own_parameters(self, parameters: Parameters, number: int) -> Parameters:
        """One run's, in the units of its own data set's family."""
        return parameters


def spans(sets: Array, numbers_each: float, most: int = NUMBERS_IN_CACHE) -> Iterator[slice]:
    """Of runs that together hold at most so many numbers. Where it can, a span has all of a data set's runs."""
    count = int(np.searchsorted(sets, sets[0], side="right"))
    size = max(int(most / (numbers_each * count)), 1) * count
    for first in range(0, len(sets), size):
        cancellation.check()
        yield slice(first, first + size)


def weigh(log_joints: Array, weights: Array, allowed: Array | None = None) -> Sums:
    """Turns log p(x, k) [S, K, n] in place into the posterior times the rows' weights [n] or [S, n]."""
    totals, log_density = normalize(log_joints, allowed)
    log_joints *= np.divide(weights, totals, out=totals)[:, None]
    log_density *= weights
    return {"log_likelihood": log_density.sum(axis=-1)}


def posterior_sums(
    densities: Densities, runs: Iterator[slice], weigh_span: Callable[[Array, slice], Sums]
) -> Sums:
    """The E-step of a discrete latent variable. `weigh_span` is as `weigh`, and takes a span for the weights."""
    own = []
    of_densities = []
    for span in runs:
        scores, accumulate = densities.of_span(span)
        own.append(weigh_span(scores, span))
        of_densities.append(accumulate(scores))
    return densities.finish(arrays.join(of_densities)) | arrays.join(own)
