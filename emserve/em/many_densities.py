"""A component's E-step where each run has a data set of its own, as the groups of a fleet do.

G data sets have one length n, and lie end to end in one `Rows`. A run's data set is known by its number, and the
runs of a batch are in the order of those numbers.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from emserve.em.data import Rows
from emserve.numerics import arrays
from emserve.numerics.arrays import Array, Parameters, Sums

if TYPE_CHECKING:
    from emserve.em.component import Component

MOST_FEATURES = 160  # of one factor's linear form. With more, another way is about as quick
STEPS_TO_MIDDLE = 4  # from the pooled model's rough estimate to a data set's own

# The rest of the E-step: turns weighted responsibilities [S, K, n], which it must not change, into sums.
Accumulate = Callable[[Array], Sums]
# Coefficients [S, K, F], and what turns the features' weighted totals [S, K, F] into sums.
Terms = tuple[Array, Accumulate]


class Densities(NamedTuple):
    """Of one pass. It goes a span of runs at a time, so that the work stays in the processor's cache."""

    of_span: Callable[[slice], tuple[Array, Accumulate]]  # as `Component.log_density`
    finish: Callable[[Sums], Sums] = dict  # the component's sums, from those of all the spans joined


class ManyDensities(ABC):
    takes_turns = False  # so its cost grows with the number of data sets, however small they are

    def __init__(self, component: "Component") -> None:
        self.component = component

    @abstractmethod
    def at(self, parameters: Parameters, sets: Array) -> Densities:
        """`sets` [S] are the runs' data sets."""

    @abstractmethod
    def fit_to(self, responsibilities: Array, sets: Array) -> Parameters:
        """As `Component.fit_to`, with as many runs for each data set."""


def padded(sets: Sequence[Rows]) -> Rows:
    """The data sets at one length, end to end. A short one repeats its rows, without weight."""
    lengths = np.array([len(each) for each in sets])[:, None]
    steps = np.arange(lengths.max())
    places = np.cumsum(lengths)[:, None] - lengths + steps % lengths
    rows = Rows.joined(sets).select(places.ravel())
    return replace(rows, weights=rows.weights * (steps < lengths).ravel())


def by_set(values: Array, n_sets: int) -> Array:
    """[m, G × n] → [G, m, n], and [G × n] → [G, 1, n]."""
    return values.reshape(len(np.atleast_2d(values)), n_sets, values.shape[-1] // n_sets).swapaxes(0, 1)


def runs_by_set(sets: Array) -> Iterator[tuple[int, slice]]:
    """Each data set that has runs, and those runs."""
    edges = np.append(np.flatnonzero(np.diff(sets, prepend=-1)), len(sets))
    return ((int(sets[first]), slice(first, stop)) for first, stop in pairwise(edges.tolist()))


class InTurn(ManyDensities):
    """For any component: its own E-step on each data set in turn."""

    takes_turns = True

    def __init__(self, component: "Component", rows: Rows, n_sets: int) -> None:
        super().__init__(component)
        n = len(rows) // n_sets
        self._block = cache(lambda number: component.pack(rows.select(slice(number * n, (number + 1) * n))))

    def at(self, parameters: Parameters, sets: Array) -> Densities:
        def of_span(span: slice) -> tuple[Array, Accumulate]:
            of_runs = arrays.take(parameters, span)
            parts = [
                (runs, *_evaluated(self.component, arrays.take(of_runs, runs), self._block(number)))
                for number, runs in runs_by_set(sets[span])
            ]
            return np.concatenate([scores for _, scores, _ in parts]), lambda weights: arrays.join(
                [accumulate(weights[runs]) for runs, _, accumulate in parts]
            )

        return Densities(of_span)

    def fit_to(self, responsibilities: Array, sets: Array) -> Parameters:
        fit_to = self.component.fit_to
        return arrays.join(
            [fit_to(self._block(number), responsibilities[runs]) for number, runs in runs_by_set(sets)]
        )


class Broadcast(ManyDensities):
    """For a component whose own E-step takes a block with a leading axis of runs."""

    def __init__(self, component: "Component", block_of: Callable[[Array], Any]) -> None:
        """`block_of` gives that block for the runs' data sets."""
        super().__init__(component)
        self._block_of = block_of

    @classmethod
    def of_arrays(
        cls, component: "Component", make: Callable[..., Any], fields: Sequence[Array | None], n_sets: int
    ) -> "Broadcast":
        """Where `make` puts a block together from these fields, whose last axis is the row."""
        stacked = [None if each is None else np.ascontiguousarray(by_set(each, n_sets)) for each in fields]
        return cls(component, lambda sets: make(*(None if each is None else each[sets] for each in stacked)))

    def at(self, parameters: Parameters, sets: Array) -> Densities:
        return Densities(
            lambda span: _evaluated(self.component, arrays.take(parameters, span), self._block_of(sets[span]))
        )

    def fit_to(self, responsibilities: Array, sets: Array) -> Parameters:
        return self.component.fit_to(self._block_of(sets), responsibilities)


def _evaluated(component: "Component", parameters: Parameters, block: Any) -> tuple[Array, Accumulate]:
    offsets = np.zeros((arrays.batch_size(parameters), component.n_components))
    return component.log_density(component.prepare(parameters, offsets), block)


class LinearForm(NamedTuple):
    """Log-densities that are linear in a few features of a row:  log f(x | k) = c_k(θ) · t(x).

    The sums then follow from the features' weighted totals, so two matrix products make the E-step.
    """

    features: Array  # [G, F, n]
    terms: Callable[[Parameters, Array], Terms]  # for runs of these data sets

    @classmethod
    def joined(cls, forms: Sequence["LinearForm"]) -> "LinearForm":
        """Of the sum of their log-densities."""
        edges = np.cumsum([form.features.shape[1] for form in forms])[:-1]
        all_terms = [form.terms for form in forms]

        def terms(parameters: Parameters, sets: Array) -> Terms:
            coefficients, accumulators = zip(*(each(parameters, sets) for each in all_terms), strict=True)

            def sums(totals: Array) -> Sums:
                pairs = zip(accumulators, np.split(totals, edges, axis=-1), strict=True)
                return {name: value for accumulate, own in pairs for name, value in accumulate(own).items()}

            return np.concatenate(coefficients, axis=-1), sums

        return cls(np.concatenate([form.features for form in forms], axis=1, dtype=float), terms)

    def within(self, factor: "Component") -> "LinearForm":
        """A factor's form, under the names that its arrays have in a composite."""
        own_terms = self.terms

        def terms(parameters: Parameters, sets: Array) -> Terms:
            coefficients, accumulate = own_terms(factor.own(parameters), sets)
            return coefficients, lambda totals: factor.named(accumulate(totals))

        return self._replace(terms=terms)

    def at(self, parameters: Parameters, sets: Array) -> Densities:
        coefficients, sums_of = self.terms(parameters, sets)
        k, n_features = coefficients.shape[1:]
        n = self.features.shape[-1]

        # Comparisons of a few numbers are quicker in a list.
        numbers = sets.tolist()

        def of_span(span: slice) -> tuple[Array, Accumulate]:
            features = self._shared_features(numbers[span])
            scores = coefficients[span].reshape(len(features), -1, n_features) @ features

            def accumulate(weights: Array) -> Sums:
                totals = weights.reshape(len(features), -1, n) @ features.mT
                return {"totals": totals.reshape(-1, k, n_features)}

            return scores.reshape(-1, k, n), accumulate

        return Densities(of_span, lambda sums: sums_of(sums["totals"]))

    def _shared_features(self, sets: list[int]) -> Array:
        """Those of each run, or only once for each data set where all have as many runs."""
        count = sets.count(sets[0])
        if sets[::count] == sets[count - 1 :: count]:
            sets = sets[::count]
        are_adjacent = sets == list(range(sets[0], sets[0] + len(sets)))  # which saves a copy
        return self.features[slice(sets[0], sets[-1] + 1) if are_adjacent else sets]


class Linear(ManyDensities):
    """For a component with a linear form."""

    def __init__(self, component: "Component", form: LinearForm) -> None:
        super().__init__(component)
        self.form = form
        self._middle: Parameters | None = None

    def at(self, parameters: Parameters, sets: Array) -> Densities:
        return self.form.at(parameters, sets)

    def fit_to(self, responsibilities: Array, sets: Array) -> Parameters:
        """The pooled estimate may be far from a data set's rows, so the first guess also finds their middle."""
        n_sets, n_features, n = self.form.features.shape
        sizes = responsibilities.sum(axis=-1)
        totals = responsibilities.reshape(n_sets, -1, n) @ self.form.features.mT
        totals = totals.reshape(*sizes.shape, n_features)
        if self._middle is None:
            firsts = slice(None, None, len(sets) // n_sets)
            evened = [
                np.broadcast_to(each.mean(axis=1, keepdims=True), each.shape)[firsts]
                for each in (sizes, totals)
            ]
            self._middle = arrays.repeat(self.component.pooled_estimate(), n_sets)
            for _ in range(STEPS_TO_MIDDLE):
                self._middle = self._m_step(self._middle, sets[firsts], *evened)
        return self._m_step(arrays.take(self._middle, sets), sets, sizes, totals)

    def _m_step(self, parameters: Parameters, sets: Array, sizes: Array, totals: Array) -> Parameters:
        sums = {"sizes": sizes} | self.form.terms(parameters, sets)[1](totals)
        return self.component.m_step(self.component.finalize_statistics(parameters, sums), parameters)


class Summed(ManyDensities):
    """For a product of factors, whose log-densities add."""

    def __init__(self, component: "Component", factors: Sequence[ManyDensities]) -> None:
        super().__init__(component)
        self._factors = factors
        self.takes_turns = any(each.takes_turns for each in factors)

    def at(self, parameters: Parameters, sets: Array) -> Densities:
        found = [each.at(each.component.own(parameters), sets) for each in self._factors]

        def of_span(span: slice) -> tuple[Array, Accumulate]:
            (total, *others), accumulators = zip(*(each.of_span(span) for each in found), strict=True)
            for term in others:
                total += term
            return total, lambda weights: {
                f"{place}:{name}": value
                for place, accumulate in enumerate(accumulators)
                for name, value in accumulate(weights).items()
            }

        def finish(sums: Sums) -> Sums:
            joined: Sums = {}
            for place, (factor, each) in enumerate(zip(self._factors, found, strict=True)):
                joined |= factor.component.named(each.finish(arrays.without_prefix(f"{place}:", sums)))
            return joined

        return Densities(of_span, finish)

    def fit_to(self, responsibilities: Array, sets: Array) -> Parameters:
        fitted = (each.component.named(each.fit_to(responsibilities, sets)) for each in self._factors)
        return {name: value for own in fitted for name, value in own.items()}
