"""A mixture with uniform noise:  p(x) = ε / V + (1 − ε) Σ_k π_k f(x; θ_k).

Inside, the π_k sum to 1. Users see (1 − ε) π_k.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from emserve.distributions.uniform_noise import SHARES, UniformNoise
from emserve.em.component import Component
from emserve.em.composite import Product
from emserve.em.data import Rows
from emserve.em.many_densities import ManyDensities
from emserve.em.means import constant_mean_sums, mixed_mean
from emserve.em.parameters import ParameterSpec, bad_init, parse_parameter
from emserve.families.composition import PartitionInitializer
from emserve.families.many_compositions import ManyMixtures
from emserve.families.mixture import Mixture, MixtureBlock
from emserve.model.family import Start
from emserve.model.many_passes import ManyPasses
from emserve.model.results import RowResults
from emserve.model.starts.partitions import Metric, Partition, WeightedPoints, agree_with_labels
from emserve.model.starts.split_merge import SplitAndMerge, posterior
from emserve.numerics.arrays import Array, Parameters, Sums, normalize, standardized

# Shares of the rows that starts take for noise, in turn. Their number is prime to that of the partitions' strategies.
GUESSED_SHARES = (0.1, 0.5, 0.01, 0.75, 0.25, 0.03, 0.9)
START_WEIGHTS = (0.01, 0.9)  # from nearer 0 or 1, EM would take long to come back
PROBE_ROWS, NEIGHBOURS = 300, 5
STRAY_DISTANCE = 2.0  # from its neighbours, as a multiple of a typical row's


@dataclass(frozen=True)
class NoisyBlock(MixtureBlock):
    log_uniform: Array  # [n]
    unlabelled: Array | bool  # [n] the rows that may be noise


class NoisyMixture(Mixture):
    def __init__(
        self, emission: Component, classes: Sequence[str] | None, weights: Component, noise: UniformNoise
    ) -> None:
        super().__init__(
            emission, classes=classes, initializer=NoiseInitializer, weights=weights, others=[noise]
        )
        self.noise, self.unimodal, self.cost = noise, False, self.cost.plus(4, 50)

    @property
    def n_parameters(self) -> int:
        return super().n_parameters + self.noise.n_estimated

    def pack(self, rows: Rows) -> NoisyBlock:
        unlabelled = rows.labels is None or rows.labels < 0
        return NoisyBlock(
            **vars(super().pack(rows)), log_uniform=self.noise.log_uniform(rows.values), unlabelled=unlabelled
        )

    def log_noise(self, parameters: Parameters, block: NoisyBlock) -> Array:
        """[S, n] log p(x, noise)."""
        return np.where(block.unlabelled, self.noise.log_weight(parameters) + block.log_uniform, -np.inf)

    def many_passes(self, families: Sequence[Any], rows: Sequence[Rows]) -> ManyPasses:
        return ManyNoisyMixtures(families, rows)

    def pack_many(self, families: Sequence[Any], rows: Rows) -> NoisyBlock:
        """Each data set has its own box."""
        block = super().pack_many(families, rows)
        by_set = rows.values.reshape(len(rows.values), *block.weights.shape).swapaxes(0, 1)
        log_uniform = [each.noise.log_uniform(own) for each, own in zip(families, by_set, strict=True)]
        unlabelled = rows.labels is None or rows.labels.reshape(block.weights.shape) < 0
        return NoisyBlock(**vars(block), log_uniform=np.stack(log_uniform), unlabelled=unlabelled)

    def weigh(self, parameters: Parameters, log_joints: Array, block: Any) -> Sums:
        totals, log_clusters = normalize(log_joints, block.allowed)
        log_noise = self.log_noise(parameters, block)
        log_density = np.logaddexp(log_clusters, log_noise)
        in_clusters, in_noise = (
            block.weights * np.exp(each - log_density) for each in (log_clusters, log_noise)
        )
        log_joints *= (in_clusters / totals)[:, None]
        return {
            "log_likelihood": np.vecdot(log_density, block.weights),
            "noise_counts": np.stack([in_clusters.sum(axis=-1), in_noise.sum(axis=-1)], axis=1),
            "noise_log_uniform": np.vecdot(in_noise, block.log_uniform),
        }

    def export(self, parameters: Parameters) -> dict[str, Any]:
        exported = super().export(parameters)
        return exported | {"weights": (parameters[SHARES][0, 0] * np.array(exported["weights"])).tolist()}

    def parse(self, given: dict[str, Any]) -> Parameters:
        """Weights that sum to 1, as those of a fit without noise, leave the noise's weight open."""
        if given.get("weights") is None:
            return super().parse(given)
        weights = parse_parameter(
            "weights", ParameterSpec((self.n_components,), "positive", 0), given["weights"]
        )[0]
        rest = 1 - weights.sum()
        noise = self.noise.parse(given)
        if rest < -0.011 or (noise and abs(rest - noise[SHARES][0, 1]) > 0.011):
            raise bad_init("weights", "must sum to 1 less noise_weight")
        implied = {"noise_weight": rest} if not noise and rest > 1e-9 else {}
        return super().parse(given | implied | {"weights": weights / weights.sum()})

    def classify(self, parameters: Parameters, scores: Array, block: Any) -> RowResults:
        clusters = super().classify(parameters, scores, block)
        log_noise = self.log_noise(parameters, block)[0]
        log_density = np.logaddexp(clusters.log_density, log_noise)
        probabilities = clusters.class_probabilities * np.exp(clusters.log_density - log_density)[:, None]
        in_noise = np.exp(log_noise - log_density)
        likeliest = clusters.class_probabilities.argmax(axis=1)
        return RowResults(
            label=np.where(in_noise > probabilities.max(axis=1), -1, likeliest),
            probabilities=probabilities,
            noise_probability=in_noise,
            log_density=log_density,
        )

    def impute(self, parameters: Parameters, rows: Rows) -> Array:
        posterior = self.infer(parameters, rows).posterior
        assert posterior is not None
        in_clusters = posterior[:, :-1].sum(axis=1)
        among_clusters = np.where(in_clusters > 0, posterior[:, :-1].T / in_clusters, 1 / self.n_components)
        from_clusters = self.emission.impute(parameters, self.emission.pack(rows), among_clusters)
        from_noise = np.broadcast_to(self.noise.box.means(self.variables)[:, None], from_clusters.shape)
        shares = np.stack([in_clusters, posterior[:, -1]])
        pairs = zip(self.variables, np.stack([from_clusters, from_noise], axis=1), strict=True)
        return np.stack([mixed_mean(variable, means, shares) for variable, means in pairs])

    def draw_missing(self, parameters: Parameters, rows: Rows, rng: np.random.Generator) -> Array:
        in_noise = self.infer(parameters, rows).noise_probability
        assert in_noise is not None
        is_noise = rng.random(len(rows)) < in_noise
        values = super().draw_missing(parameters, rows, rng)
        values[:, is_noise] = self.noise.draw(is_noise.sum(), rng)
        return values

    def mean_sums(self, parameters: Parameters, rows: Rows, results: RowResults) -> Array:
        assert results.noise_probability is not None
        weights = np.nan_to_num(results.noise_probability) * rows.weights
        of_noise = constant_mean_sums(
            self.variables, self.noise.box.means(self.variables)[None], weights[None]
        )
        return np.concatenate([super().mean_sums(parameters, rows, results), of_noise], axis=1)

    def sample(self, parameters: Parameters, n: int, rng: np.random.Generator) -> Rows:
        rows = super().sample(parameters, n, rng)
        return replace(rows, values=self._with_noise(parameters, rows.values, True, rng))

    def simulate(self, parameters: Parameters, rows: Rows, rng: np.random.Generator) -> Array:
        unlabelled = rows.labels is None or rows.labels < 0
        return self._with_noise(parameters, super().simulate(parameters, rows, rng), unlabelled, rng)

    def _with_noise(
        self, parameters: Parameters, values: Array, allowed: Array | bool, rng: np.random.Generator
    ) -> Array:
        is_noise = (rng.random(values.shape[1]) < parameters[SHARES][0, 1]) & allowed
        values[:, is_noise] = self.noise.draw(is_noise.sum(), rng)
        return values


class ManyNoisyMixtures(ManyMixtures):
    """What a guess leaves to no class is noise."""

    def starts(self, starts: Callable[[], list[Start]], given: Parameters) -> Parameters:
        """A fresh start must find the noise first, as `NoiseInitializer` does."""
        return ManyPasses.starts(self, starts, given)

    @cached_property
    def guessed_densities(self) -> ManyDensities:
        return Product([self.family.weights, self.family.emission]).many_densities(
            self.padded, len(self.rows)
        )

    def latent_start(self, guesses: Array, sets: Array) -> Parameters:
        in_classes = np.average(guesses.sum(axis=1), axis=1, weights=self.weights[sets])
        return dict(self.family.noise.with_weight(np.clip(1 - in_classes, *START_WEIGHTS)))


class NoiseInitializer(PartitionInitializer):
    """Takes the rows with the most distant neighbours for noise, and partitions the others.

    Its guesses and scores are [K + 1, n], with the noise last.
    """

    family: NoisyMixture

    def __init__(self, family: Any, rows: Rows) -> None:
        super().__init__(family, rows.select(rows.weights > 0))
        self._dense: dict[int, tuple[Array, WeightedPoints]] = {}

    @cached_property
    def _to_neighbours(self) -> Array:
        """[n] squared distances."""
        metric = self.points.plain
        n = len(self.rows)
        probes = np.unique(np.linspace(0, n - 1, PROBE_ROWS).astype(int))
        rank = min(NEIGHBOURS, len(probes) - 1)
        distances = Metric(metric.points[:, probes]).distances(metric.points)
        return np.partition(distances, rank, axis=1)[:, rank]

    def _densest(self, count: int) -> tuple[Array, WeightedPoints]:
        if count not in self._dense:
            kept = np.sort(np.argsort(self._to_neighbours, kind="stable")[:count])
            # Distant rows set the columns' scales, so without them the scales are set anew.
            points = standardized(self.points.plain.points[:, kept])
            self._dense[count] = (
                kept,
                WeightedPoints(points, self.rows.weights[kept], self.family.n_components),
            )
        return self._dense[count]

    def _rest_as_noise(self, kept: Array, groups: Array) -> Array:
        guess = np.zeros((len(groups) + 1, len(self.rows)))
        guess[-1] = 1
        guess[:-1, kept], guess[-1, kept] = groups, 0
        return guess

    def partition(self, start: Start) -> Array:
        share = GUESSED_SHARES[start.number % len(GUESSED_SHARES)]
        fewest = 2 * self.family.n_components * (len(self.family.variables) + 1)
        kept, dense = self._densest(max(int((1 - share) * len(self.rows)), fewest))
        return self._rest_as_noise(kept, dense.partition(start))

    def tightest_partition(self, start: Start) -> Array:
        """The only start cannot try several shares. In many dimensions, distances vary so little that they tell."""
        is_near = self._to_neighbours <= STRAY_DISTANCE**2 * np.median(self._to_neighbours)
        kept, dense = self._densest(int(is_near.sum()))
        return self._rest_as_noise(kept, dense.tightest_partition(start))

    @cached_property
    def _noisy_block(self) -> NoisyBlock:
        return self.family.pack(self.rows)

    def scores(self, optimum: Parameters) -> Array:
        return np.concatenate([super().scores(optimum), self.family.log_noise(optimum, self._noisy_block)])

    def split_and_merge(self, scores: Array) -> Partition:
        """Most moves leave the noise as it is. In two of five it takes part, so that a cluster can rise from it."""
        points = self.points.plain.points
        weights = self.rows.weights
        k = self.family.n_components
        noise = np.minimum(posterior(scores)[-1], 1 - 1e-9)  # the clusters must keep some weight to divide
        among_clusters = SplitAndMerge(WeightedPoints(points, weights * (1 - noise), k), scores[:-1])
        among_all = SplitAndMerge(WeightedPoints(points, weights, k + 1), scores)

        def partition(start: Start) -> Array:
            if start.number % 5 < 3:
                return np.concatenate([among_clusters.partition(start) * (1 - noise), noise[None]])
            guess = among_all.partition(start)
            return np.roll(guess, k - (guess @ (noise * weights)).argmax(), axis=0)

        return partition

    def fit_to(self, guesses: Array) -> Parameters:
        """Noise takes no part in the smoothing either, as one distant row would swamp every covariance."""
        factor = self.family.row_factor
        weights = self.rows.weights
        labels = self.rows.labels
        clusters, noise = guesses[:, :-1], guesses[:, -1]
        if labels is not None:
            clusters = np.stack([agree_with_labels(each, labels) for each in clusters])
            noise = noise * (labels < 0)
        parameters = factor.fit_to(self.block, (clusters + self.smoothing * (1 - noise[:, None])) * weights)
        return parameters | self.family.noise.with_weight(
            np.clip(noise @ weights / weights.sum(), *START_WEIGHTS)
        )
