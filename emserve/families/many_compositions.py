"""Mixtures of many data sets in one batch, and what they share with hidden Markov models: densities and starts."""

from collections.abc import Callable, Iterator, Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from emserve.em.data import Rows
from emserve.em.many_densities import by_set, padded
from emserve.families.composition import Composition
from emserve.model.family import Start
from emserve.model.many_passes import ManyPasses, posterior_sums, spans, weigh
from emserve.model.results import RowResults
from emserve.model.starts.many_partitions import ManyPoints
from emserve.numerics import arrays
from emserve.numerics.arrays import Array, Parameters, Sums

CLUSTER_EVERY = 2  # starts, where the others can go through a few random rows
SINGLE_LOG_TINY = -60.0  # as `LOG_TINY`, for single precision
SINGLE_ROUNDING = 1e-6  # the most that it adds to a row's log-density


class ManyCompositions(ManyPasses):
    family: Composition

    def __init__(self, families: Sequence[Composition], rows: Sequence[Rows], steps: Sequence[Rows]) -> None:
        """`steps` are the rows as the emission sees them."""
        super().__init__(families, rows)
        self.rows_of_steps: list[Array | slice] = [slice(None)] * len(rows)
        self.padded = padded(steps)
        self.weights = self.padded.weights.reshape(len(rows), -1)  # [G, n]
        self.densities = self.family.row_factor.many_densities(self.padded, len(rows))

    def spans(self, sets: Array) -> Iterator[slice]:
        return spans(sets, self.family.n_components * self.weights.shape[1])

    # Starting values

    @property
    def has_plain_starts(self) -> bool:
        """Whether any partition of the rows makes a start. Otherwise the family's own initializer is needed."""
        is_constrained = any(part.model.constrained for part in self.family.parts())
        return self.family.starts_from_any_partition and self.padded.labels is None and not is_constrained

    def starts(self, starts: Callable[[], list[Start]], given: Parameters) -> Parameters:
        if given or not self.has_plain_starts:
            return super().starts(starts, given)
        return self._by_data_set([self.fit_to(self.partitions(start)) for start in starts()])

    def moves(self, optima: Sequence[Parameters], starts: Callable[[], list[Start]]) -> Parameters | None:
        if not self.has_plain_starts:
            return super().moves(optima, starts)
        posterior = self._posterior(self.infer(arrays.join(optima), np.arange(len(optima))))
        guesses = (self.points_for(start).split_and_merge(posterior, start.rng) for start in starts())
        return self._by_data_set(list(map(self.fit_to, guesses)))

    def starts_like(self, results: Sequence[RowResults]) -> Parameters | None:
        return self.fit_to(self._posterior(results)) if self.has_plain_starts else None

    def _by_data_set(self, by_start: list[Parameters]) -> Parameters:
        return {
            name: np.stack([each[name] for each in by_start], axis=1).reshape(-1, *spec.shape)
            for name, spec in self.family.specs.items()
        }

    def _posterior(self, results: Sequence[RowResults]) -> Array:
        """[G, K, n] of the steps. Rows that are conditioned on are no steps."""
        posterior = np.zeros((len(results), self.family.n_components, self.weights.shape[1]))
        for own, each, places in zip(posterior, results, self.rows_of_steps, strict=True):
            probabilities = each.class_probabilities[places]
            own[:, : len(probabilities)] = probabilities.T
        return posterior

    def points_for(self, start: Start) -> ManyPoints:
        return self.points

    def partitions(self, start: Start) -> Array:
        """[G, K, n]"""
        k = self.family.n_components
        rng = start.rng
        if (fewest := self.family.emission.rows_to_place) and k > 1 and start.number % CLUSTER_EVERY:
            shares = fewest * np.exp(rng.uniform(0, 1.5)) / np.count_nonzero(self.weights, axis=1)
            return 1.0 * (rng.random((len(shares), k, self.weights.shape[1])) < shares[:, None, None])
        return self.points.partitions(k, start.number, rng)

    def fit_to(self, guesses: Array) -> Parameters:
        """Each class also gets a share of all its data set's rows."""
        responsibilities = guesses + self._smoothing[:, None, None]
        responsibilities *= self.weights[:, None]
        return self.densities.fit_to(responsibilities)

    @cached_property
    def _smoothing(self) -> Array:
        one_row = np.minimum(self.weights.max(axis=1), 1) / self.weights.sum(axis=1)
        return np.asarray(self.family.row_factor.start_smoothing * one_row)

    @cached_property
    def points(self) -> ManyPoints:
        return ManyPoints(self.embedded, self.weights)

    @cached_property
    def embedded(self) -> Array:
        """[G, features, n]. A missing number stands at its own data set's mean."""
        emission = self.family.emission
        n_sets, n = self.weights.shape
        if emission.means_vary_by_row:  # each data set has its own common line
            return np.stack(
                [emission.embed(self.padded.select(slice(i * n, (i + 1) * n))) for i in range(n_sets)]
            )
        if not np.isnan(self.padded.values).any():
            return by_set(emission.embed(self.padded), n_sets)
        values = self.padded.values.reshape(-1, n_sets, n)
        is_seen = ~np.isnan(values)
        means = np.nansum(values, axis=-1, keepdims=True) / is_seen.sum(axis=-1, keepdims=True)
        is_number = np.array([variable.levels is None for variable in emission.variables])[:, None, None]
        filled = np.where(~is_seen & is_number, means, values).reshape(len(values), -1)
        return by_set(emission.embed(replace(self.padded, values=filled)), n_sets)


class ManyMixtures(ManyCompositions):
    """The mixture's own `weigh` and `classify` take each run's rows."""

    family: Any  # a `Mixture`

    def __init__(self, families: Sequence[Any], rows: Sequence[Rows]) -> None:
        super().__init__(families, rows, rows)
        self._classes = self.family.pack_many(families, self.padded)
        self._is_plain = len(self.family.factors) == 2 and self.padded.labels is None
        self.rough_rounding = SINGLE_ROUNDING * self._is_plain
        self._n_versions = 1  # of each data set

    def of_folds(self, rows: Sequence[Rows]) -> ManyPasses:
        """A fold only changes the weights, so the versions of a data set share its densities."""
        folds = copy(self)
        folds.rows = rows
        folds._n_versions = len(rows) // len(self.rows)
        folds.weights = np.zeros((len(rows), self.weights.shape[1]))
        for weights, own in zip(folds.weights, rows, strict=True):
            weights[: len(own)] = own.weights
        repeated = self._block_of(np.arange(len(rows)) // folds._n_versions)
        folds._classes = replace(repeated, weights=folds.weights)
        return folds

    def _block_of(self, sets: Array | int) -> Any:
        fields = {
            name: each[sets] for name, each in vars(self._classes).items() if isinstance(each, np.ndarray)
        }
        return replace(self._classes, **fields)

    def _sums(self, parameters: Parameters, sets: Array, weigh_span: Callable[[Array, slice], Sums]) -> Sums:
        def with_sizes(scores: Array, span: slice) -> Sums:
            return weigh_span(scores, span) | {"sizes": scores.sum(axis=-1)}

        # Constant weights have a feature whose total is the size.
        has_sizes = not self.family.weights.varies_by_row
        originals = sets // self._n_versions
        densities = self.densities.at(parameters, originals)
        return posterior_sums(densities, self.spans(originals), weigh_span if has_sizes else with_sizes)

    def e_step(self, parameters: Parameters, sets: Array) -> Sums:
        def weigh_span(scores: Array, span: slice) -> Sums:
            if self._is_plain:
                return weigh(scores, self.weights[sets[span]])
            return self.family.weigh(arrays.take(parameters, span), scores, self._block_of(sets[span]))

        return self._sums(parameters, sets, weigh_span)

    def rough_e_step(self, parameters: Parameters, sets: Array) -> Sums:
        if not self._is_plain:
            return self.e_step(parameters, sets)
        return self._sums(
            parameters, sets, lambda scores, span: _weigh_roughly(scores, self.weights[sets[span]])
        )

    def infer(self, parameters: Parameters, sets: Array) -> list[RowResults]:
        densities = self.densities.at(parameters, sets)
        found: list[RowResults] = []
        for span in self.spans(sets):
            found += self._results(arrays.take(parameters, span), densities.of_span(span)[0], sets[span])
        return found

    def _results(self, parameters: Parameters, log_joints: Array, sets: Array) -> Iterator[RowResults]:
        lengths = [len(self.rows[number]) for number in sets.tolist()]
        if self._is_plain:
            totals, log_densities = arrays.normalize(log_joints)
            log_joints /= totals[:, None]
            for probabilities, log_density, n in zip(log_joints, log_densities, lengths, strict=True):
                yield RowResults(probabilities=probabilities[:, :n].T, log_density=log_density[:n])
            return
        for run, number in enumerate(sets.tolist()):
            own = self.family.classify(
                arrays.take(parameters, [run]), log_joints[[run]], self._block_of(number)
            )
            yield own.select(slice(lengths[run]))


def _weigh_roughly(log_joints: Array, weights: Array) -> Sums:
    """As `weigh`, with exp and log in single precision, which is several times quicker.

    Only differences from a row's peak are rounded, so the error does not grow with the data's scale.
    """
    log_density = log_joints.max(axis=1)
    log_joints -= log_density[:, None]
    odds = log_joints.astype(np.float32)
    np.exp(np.maximum(odds, SINGLE_LOG_TINY, out=odds), out=odds)
    divisors = odds.sum(axis=1)
    np.multiply(odds, (weights / divisors)[:, None], out=log_joints)
    log_density += np.log(divisors)
    return {"log_likelihood": np.vecdot(log_density, weights)}
