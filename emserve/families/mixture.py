"""A finite mixture of any emission:  p(x) = Σ_k π_k f(x; θ_k).  The weights π_k may depend on covariates."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from emserve.distributions.probabilities import MixingWeights
from emserve.em.component import Component
from emserve.em.composite import Product
from emserve.em.data import Rows
from emserve.em.many_densities import by_set
from emserve.families.composition import Composition, PartitionInitializer
from emserve.families.many_compositions import ManyMixtures
from emserve.model.classes import TakesRunWeights
from emserve.model.family import Initializer
from emserve.model.many_passes import ManyPasses, weigh
from emserve.model.results import PredictsCells, RowResults
from emserve.numerics.arrays import Array, Parameters, Statistics, Sums, draw, normalize


@dataclass(frozen=True)
class MixtureBlock:
    weights: Array  # [n]
    allowed: Array | None  # [K, n] the components that each row's label leaves open
    factors: dict[Component, Any]


class Mixture(Composition, TakesRunWeights):
    def __init__(
        self,
        emission: Component,
        classes: Sequence[str] | None = None,
        initializer: Callable[[Composition, Rows], Initializer] = PartitionInitializer,
        weights: Component | None = None,
        others: Sequence[Component] = (),
    ) -> None:
        """`weights` are constant by default. `others` are any further factors of p(z)."""
        k = emission.n_components
        self.weights = weights or MixingWeights(k)
        super().__init__([self.weights, *others], emission)
        self.row_factor = Product(self.factors)
        self.warns_only_if_degenerate = all(f.warns_only_if_degenerate for f in self.factors)
        self.make_initializer = initializer
        self.classes = None if classes is None else (*classes, *[None] * (k - len(classes)))
        self.cost = self.cost.plus(2 * k, 10 * k + 10)
        self._last_prepared: tuple[Parameters, Any] | None = None

    def has_observations(self, rows: Rows) -> Array:
        observed = self.emission.has_observations(rows)
        return observed & self.weights.has_observations(rows) if self.weights.varies_by_row else observed

    def has_covariates(self, rows: Rows) -> Array:
        return (
            self.weights.has_observations(rows)
            if self.weights.varies_by_row
            else super().has_covariates(rows)
        )

    def without_covariates(self, exported: dict[str, Any]) -> Parameters | None:
        given = dict(exported)
        if given.pop("membership_coefficients", None) is None:
            return None
        given["weights"] = [float(np.mean(given["weights"]))] * len(given["weights"])
        return self.parse(given)

    def allowed(self, rows: Rows) -> Array | None:
        if rows.labels is None:
            return None
        return (rows.labels < 0) | (rows.labels == np.arange(self.n_components)[:, None])

    def pack(self, rows: Rows) -> MixtureBlock:
        return MixtureBlock(rows.weights, self.allowed(rows), self.row_factor.pack(rows))

    def with_run_weights(self, block: MixtureBlock, weights: Array) -> MixtureBlock:
        return replace(block, weights=weights)

    def prepare(self, parameters: Parameters) -> tuple[Parameters, Any]:
        return parameters, self.prepare_rows(parameters)

    def e_step(self, prepared: tuple[Parameters, Any], block: MixtureBlock) -> Sums:
        responsibilities, accumulate = self.row_factor.log_density(prepared[1], block.factors)
        sums = self.weigh(prepared[0], responsibilities, block) | accumulate(responsibilities)
        if "sizes" not in sums:
            sums["sizes"] = responsibilities.sum(axis=-1)
        return sums

    def weigh(self, parameters: Parameters, log_joints: Array, block: Any) -> Sums:
        """Turns log p(x, k) in place into weighted responsibilities. Gives the sums that are no factor's."""
        return weigh(log_joints, block.weights, block.allowed)

    def many_passes(self, families: Sequence[Any], rows: Sequence[Rows]) -> ManyPasses:
        return ManyMixtures(families, rows)

    def pack_many(self, families: Sequence[Any], rows: Rows) -> MixtureBlock:
        """What `weigh` needs, with a leading axis for the families' data sets, which lie end to end."""
        allowed = self.allowed(rows)
        n_sets = len(families)
        return MixtureBlock(
            rows.weights.reshape(n_sets, -1), None if allowed is None else by_set(allowed, n_sets), {}
        )

    def component_order_key(self, statistics: Statistics, parameters: Parameters) -> Array:
        return self.average_weights(parameters)

    def average_weights(self, parameters: Parameters) -> Array:
        """[S, K] the first of the weights' parameters."""
        return parameters[self.weights.prefix + next(iter(self.weights.specs))]

    @property
    def public_names(self) -> list[str]:
        return [*super().public_names, "classes"]

    def export(self, parameters: Parameters) -> dict[str, Any]:
        return ({} if self.classes is None else {"classes": list(self.classes)}) | super().export(parameters)

    # Predictions, for one run

    def class_priors(self, parameters: Parameters, rows: Rows) -> Array:
        """[K, n or 1] the classes' probabilities before a row's cells."""
        factor = self.weights
        if not factor.varies_by_row:
            return self.average_weights(parameters).T
        prepared = factor.prepare(factor.own(parameters), np.zeros((1, self.n_components)))
        return np.exp(factor.log_density(prepared, factor.pack(rows))[0][0])

    def classify(self, parameters: Parameters, scores: Array, block: MixtureBlock) -> RowResults:
        """From log p(x, k) [1, K, n], which it overwrites."""
        totals, (log_density,) = normalize(scores, block.allowed)
        probabilities = (scores[0] / totals).T
        return RowResults(
            label=probabilities.argmax(axis=1), probabilities=probabilities, log_density=log_density
        )

    def infer(self, parameters: Parameters, rows: Rows) -> RowResults:
        block = self.pack(rows)
        # A served model passes the same parameters every time, and for one row preparing them costs the most.
        if (last := self._last_prepared) is None or last[0] is not parameters:
            last = self._last_prepared = parameters, self.prepare_rows(parameters)
        scores, _ = self.row_factor.log_density(last[1], block.factors)
        results = self.classify(parameters, scores, block)
        if self.weights.varies_by_row:
            results.log_density[~self.weights.has_observations(rows)] = np.nan
        if not isinstance(self.emission, PredictsCells):
            return results
        priors = self.class_priors(parameters, rows)
        return self.emission.predict(parameters, block.factors[self.emission], priors, results)

    def infer_each(self, parameters: Parameters, rows: Rows) -> RowResults | None:
        is_plain = len(self.factors) == 2 and not (self.unit.is_grouped or self.weights.varies_by_row)
        if not is_plain or (log_joints := self.scores_of_each(parameters, rows)) is None:
            return None
        results = RowResults.of_log_joints(log_joints)
        return self.with_means_of_each(parameters, rows, self.average_weights(parameters), results)

    def impute(self, parameters: Parameters, rows: Rows) -> Array:
        probabilities = self.infer(parameters, rows).class_probabilities
        return self.emission.impute(parameters, self.emission.pack(rows), probabilities.T)

    def draw_missing(self, parameters: Parameters, rows: Rows, rng: np.random.Generator) -> Array:
        probabilities = self.infer(parameters, rows).class_probabilities
        components = draw(probabilities[rows.first_rows], rng).repeat(
            1 if rows.lengths is None else rows.lengths
        )
        return self.emission.draw_missing(parameters, rows, components, rng)

    def sample(self, parameters: Parameters, n: int, rng: np.random.Generator) -> Rows:
        """With covariates, the modelled columns of a population like the training data's."""
        components = rng.choice(self.n_components, size=n, p=self.average_weights(parameters)[0])
        return Rows(self.emission.sample(parameters, components, rng), np.ones(n))

    def simulate(self, parameters: Parameters, rows: Rows, rng: np.random.Generator) -> Array:
        return self.emission.simulate(parameters, rows, self.draw_classes(parameters, rows, rng), rng)

    def draw_classes(self, parameters: Parameters, rows: Rows, rng: np.random.Generator) -> Array:
        """[n]. A labelled row keeps its class."""
        drawn = draw(
            np.broadcast_to(self.class_priors(parameters, rows).T, (len(rows), self.n_components)), rng
        )
        return drawn if rows.labels is None else np.where(rows.labels < 0, drawn, rows.labels).astype(int)
