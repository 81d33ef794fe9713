"""A finite mixture of any emission:  p(x) = Σ_k π_k f(x; θ_k)."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from emserve.distributions.probabilities import MixingWeights
from emserve.em.component import Component
from emserve.em.composite import Product
from emserve.em.data import Rows
from emserve.families.composition import Composition, PartitionInitializer
from emserve.numerics.arrays import Array, Parameters, Statistics, Sums, normalize
from emserve.search.family import Initializer


@dataclass(frozen=True)
class MixtureBlock:
    weights: Array  # [n]
    allowed: Array | None  # [K, n] the components that each row's label leaves open
    factors: dict[Component, Any]


class Mixture(Composition):
    def __init__(
        self,
        emission: Component,
        fixed: frozenset[str] = frozenset(),
        classes: Sequence[str] | None = None,
        initializer: Callable[[Composition, Rows], Initializer] = PartitionInitializer,
    ) -> None:
        k = emission.n_components
        super().__init__([MixingWeights(k, fixed)], emission)
        self.row_factor, self.make_initializer = Product(self.factors), initializer
        self.classes = None if classes is None else (*classes, *[None] * (k - len(classes)))
        self.cost = self.cost.plus(2 * k, 10 * k + 10)
        self._last_prepared: tuple[Parameters, Any] | None = None

    def pack(self, rows: Rows) -> MixtureBlock:
        allowed = None
        if rows.labels is not None:
            allowed = (rows.labels < 0) | (rows.labels == np.arange(self.n_components)[:, None])
        return MixtureBlock(rows.weights, allowed, self.row_factor.pack(rows))

    def prepare(self, parameters: Parameters) -> Any:
        return self.prepare_rows(parameters)

    def e_step(self, prepared: Any, block: MixtureBlock) -> Sums:
        responsibilities, accumulate = self.row_factor.log_density(prepared, block.factors)
        totals, log_density = normalize(responsibilities, block.allowed)
        responsibilities *= np.divide(block.weights, totals, out=totals)[:, None]
        sums = accumulate(responsibilities)
        if "sizes" not in sums:
            sums["sizes"] = responsibilities.sum(axis=-1)
        log_density *= block.weights
        return {"log_likelihood": log_density.sum(axis=-1), **sums}

    def component_order_key(self, statistics: Statistics, parameters: Parameters) -> Array:
        return parameters["weights"]

    @property
    def public_names(self) -> list[str]:
        return [*super().public_names, "classes"]

    def export(self, parameters: Parameters) -> dict[str, Any]:
        return ({} if self.classes is None else {"classes": list(self.classes)}) | super().export(parameters)

    def infer(self, parameters: Parameters, rows: Rows) -> dict[str, Array]:
        block = self.pack(rows)
        # A served model passes the same parameters every time, and for one row preparing them costs the most.
        if (last := self._last_prepared) is None or last[0] is not parameters:
            last = self._last_prepared = parameters, self.prepare(parameters)
        scores, _ = self.row_factor.log_density(last[1], block.factors)
        totals, (log_density,) = normalize(scores, block.allowed)
        probabilities = (scores[0] / totals).T
        unlabelled = rows.labels is not None and self.infer(parameters, replace(rows, labels=None))
        fields = {
            "label": probabilities.argmax(axis=1),
            "probabilities": probabilities,
            "log_density": log_density,
            "log_marginal": unlabelled["log_marginal"] if unlabelled else log_density,
        }
        return self.emission.predict(
            parameters, block.factors[self.emission], parameters["weights"].T, fields
        )

    def impute(self, parameters: Parameters, rows: Rows) -> Array:
        probabilities = self.infer(parameters, rows)["probabilities"]
        return self.emission.impute(parameters, self.emission.pack(rows), probabilities.T)

    def sample(self, parameters: Parameters, n: int, rng: np.random.Generator) -> Rows:
        components = rng.choice(self.n_components, size=n, p=parameters["weights"][0])
        return Rows(self.emission.sample(parameters, components, rng), np.ones(n))
