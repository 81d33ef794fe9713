"""Mixtures of many data sets in one batch, and what they share with hidden Markov models: densities and starts."""

from collections.abc import Callable, Iterator, Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from emserve.em.data import Rows
from emserve.em.many_densities import ManyDensities, by_set, padded
from emserve.families.composition import GUESSED_AT_ONCE, Composition
from emserve.model.family import Start
from emserve.model.many_passes import ManyPasses, posterior_sums, spans, weigh
from emserve.model.results import RowResults
from emserve.model.starts.many_partitions import ManyPoints, with_new_class
from emserve.model.starts.split_merge import thinned
from emserve.numerics import arrays
from emserve.numerics.arrays import Array, Parameters, Sums

CLUSTER_EVERY = 2  # starts, where the others can go through a few random rows
# The moves that starts take in turn: from any optimum, and from one with a class that may be a chance pattern.
MOVES = ("split", "dense spot", "fresh", "split", "thinned", "dense spot", "fresh", "split")
SMALL_MOVES = (
    "any spot",
    "far spot",
    "random rows",
    "split",
    "any spot",
    "far spot",
    "random rows",
    "dense spot",
)
SMALL_SMOOTHING = 0.03  # of the usual, which would swamp the shape of a few rows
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
    def _takes_any_guess(self) -> bool:
        """Whether any responsibilities make a start. Otherwise the family's own initializer is needed."""
        is_constrained = any(part.model.constrained for part in self.family.parts())
        return self.family.starts_from_any_partition and self.padded.labels is None and not is_constrained

    def starts(self, starts: Callable[[], list[Start]], given: Parameters) -> Parameters:
        if given or not self._takes_any_guess:
            return super().starts(starts, given)
        return self._from_guesses(lambda start: self.partitions(start) + self._smoothing, starts())

    def moves(
        self, optima: Sequence[Parameters], starts: Callable[[], list[Start]], seeks_small: bool
    ) -> Parameters | None:
        if not self._takes_any_guess:
            return super().moves(optima, starts, seeks_small)
        posterior = self._posterior(self.infer(arrays.join(optima), np.arange(len(optima))))
        return self._from_guesses(
            partial(self._moved, posterior, SMALL_MOVES if seeks_small else MOVES), starts()
        )

    def _moved(self, posterior: Array, moves: Sequence[str], start: Start) -> Array:
        """[G, K, n]. A row that is partly noise counts only as far as it is in the classes."""
        move = moves[start.number % len(moves)]
        rng = start.rng
        points = self.points_for(start)
        in_classes = posterior.sum(axis=1, keepdims=True)
        smoothing = self._smoothing * in_classes
        if move == "fresh":
            return np.asarray(self.partitions(Start(int(rng.integers(2**16)), rng)) * in_classes + smoothing)
        if move == "thinned":
            return np.asarray(thinned(posterior, rng) + smoothing)
        if move == "split":
            return np.asarray(points.split_and_merge(posterior, rng) + smoothing)
        if move == "random rows":
            rows = points.random_rows(rng)
        elif move == "dense spot":
            rows = self.points.dense_spot(rng)
        else:
            rows = points.spot(posterior.shape[1], rng, favours_far=move == "far spot")
        return np.asarray(with_new_class(posterior, rows, rng) + SMALL_SMOOTHING * smoothing)

    def starts_like(self, results: Sequence[RowResults]) -> Parameters | None:
        if not self._takes_any_guess:
            return None
        posterior = self._posterior(results)
        return self._fitted([posterior + self._smoothing * posterior.sum(axis=1, keepdims=True)])

    def _from_guesses(self, guess_of: Callable[[Start], Array], starts: list[Start]) -> Parameters:
        n_sets = len(self.weights)
        count = max(GUESSED_AT_ONCE // (self.weights.size * self.family.n_components), 1)
        parts = [
            self._fitted(list(map(guess_of, starts[first : first + count])))
            for first in range(0, len(starts), count)
        ]
        found = {}
        for name, spec in self.family.specs.items():
            by_data_set = np.hstack([part[name].reshape(n_sets, -1) for part in parts])
            found[name] = by_data_set.reshape(n_sets * len(starts), *spec.shape)
        return found

    def _fitted(self, guesses: list[Array]) -> Parameters:
        """For each data set in turn, a start from each of the guesses [G, K, n]."""
        sets = np.arange(len(self.weights)).repeat(len(guesses))
        stacked = np.stack(guesses, axis=1).reshape(len(sets), *guesses[0].shape[1:])
        latent = self.latent_start(stacked, sets)
        stacked *= self.weights[sets, None]
        return latent | self.guessed_densities.fit_to(stacked, sets)

    @cached_property
    def guessed_densities(self) -> ManyDensities:
        """Of the factors that responsibilities determine."""
        return self.densities

    def latent_start(self, guesses: Array, sets: Array) -> Parameters:
        """The other factors' parameters, from guesses [S, K, n]."""
        return {}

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

    @cached_property
    def _smoothing(self) -> Array:
        """[G, 1, 1] each row's share in every class of a guess."""
        one_row = np.minimum(self.weights.max(axis=1), 1) / self.weights.sum(axis=1)
        return np.asarray(self.family.row_factor.start_smoothing * one_row)[:, None, None]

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
