"""A finite mixture of any emission:  p(x) = Σ_k π_k f(x; θ_k)."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from emserve.em.data import Rows
from emserve.em.emission import Emission
from emserve.em.parameters import ParameterSpec, bad_init, parse_parameters, refuse_unknown
from emserve.errors import Notice
from emserve.numerics.arrays import Array, Parameters, Statistics, Sums, join, weighted_log
from emserve.search import partitions
from emserve.search.family import Family, Start, block_rows_for

# exp is several times slower where it underflows, and e⁻⁵⁰⁰ is as good as 0.
LOG_TINY = -500.0


@dataclass(frozen=True)
class MixtureBlock:
    weights: Array  # [n]
    allowed: Array | None  # [K, n] the components that each row's label leaves open
    emitted: Any


def normalize(scores: Array, allowed: Array | None = None) -> tuple[Array, Array]:
    """Turn log p(x, k) [S, K, n] in place into multiples of the posterior. Gives their sums, and log p(x)."""
    if allowed is not None:
        np.copyto(scores, -np.inf, where=~allowed)
    peak = scores.max(axis=1)
    scores -= peak[:, None]
    if not scores.min() >= LOG_TINY:  # several times cheaper than clipping
        np.maximum(scores, LOG_TINY, out=scores)
    np.exp(scores, out=scores)
    if allowed is not None:
        scores *= allowed
    totals = scores.sum(axis=1)
    peak += np.log(totals)
    return totals, peak


class Mixture(Family):
    def __init__(self, emission: Emission, classes: Sequence[str] | None = None) -> None:
        k = emission.n_components
        self.emission = emission
        self.variables = emission.variables
        self.n_components = k
        self.fixed = emission.fixed
        self.specs = {"weights": ParameterSpec((k,), "simplex", k - 1), **emission.specs}
        self.classes = None if classes is None else (*classes, *[None] * (k - len(classes)))
        self.block_rows = block_rows_for(emission.row_width + 2 * k)
        self.row_cost = emission.row_cost + 10 * k + 10
        self.step_cost = emission.step_cost
        self.unimodal = k == 1 and emission.unimodal
        self._served: tuple[Parameters, Any] | None = None

    def pack(self, rows: Rows) -> MixtureBlock:
        allowed = None
        if rows.labels is not None:
            allowed = (rows.labels < 0) | (rows.labels == np.arange(self.n_components)[:, None])
        return MixtureBlock(rows.weights, allowed, self.emission.pack(rows))

    def initialize(self, rows: Rows, starts: Sequence[Start]) -> Parameters:
        data = partitions.WeightedPoints(self.emission.embed(rows), rows.weights, self.n_components)
        return self._fit_to(rows, starts, data.partition)

    def split_and_merge(self, rows: Rows, optimum: Parameters, starts: Sequence[Start]) -> Parameters | None:
        if self.n_components == 1:
            return None
        data = partitions.WeightedPoints(self.emission.embed(rows), rows.weights, self.n_components)
        scores, _ = self.emission.evaluate(self.prepare(optimum), self.emission.pack(rows))
        return self._fit_to(rows, starts, partitions.SplitAndMerge(data, scores[0]).partition)

    def _fit_to(self, rows: Rows, starts: Sequence[Start], partition: partitions.Partition) -> Parameters:
        block = self.pack(rows)
        fitted = []
        for guesses in partitions.in_batches(partition, starts, self.block_rows // len(rows)):
            if rows.labels is not None:
                guesses = np.stack([partitions.agree_with_labels(guess, rows.labels) for guess in guesses])
            fitted.append(self.emission.fit_to(rows, block.emitted, guesses))
        parameters = join(fitted)
        sizes = parameters.pop("sizes")
        return {"weights": sizes / sizes.sum(axis=1, keepdims=True), **parameters}

    def project(self, parameters: Parameters) -> Parameters:
        return {**parameters, **self.emission.project(parameters)}

    def prepare(self, parameters: Parameters, source: Parameters | None = None) -> Any:
        return self.emission.prepare(parameters, np.log(parameters["weights"]))

    def e_step(self, prepared: Any, block: MixtureBlock) -> Sums:
        responsibilities, accumulate = self.emission.evaluate(prepared, block.emitted)
        totals, log_density = normalize(responsibilities, block.allowed)
        responsibilities *= np.divide(block.weights, totals, out=totals)[:, None]
        sums = accumulate(responsibilities)
        if "sizes" not in sums:
            sums["sizes"] = responsibilities.sum(axis=-1)
        log_density *= block.weights
        return {"log_likelihood": log_density.sum(axis=-1), **sums}

    def finalize_statistics(self, parameters: Parameters, sums: Sums) -> Statistics:
        return {
            "log_likelihood": sums["log_likelihood"],
            **self.emission.finalize_statistics(parameters, sums),
        }

    def m_step(self, statistics: Statistics, previous: Parameters) -> Parameters:
        sizes = statistics["sizes"]
        weights = previous["weights"] if "weights" in self.fixed else sizes / sizes.sum(axis=1, keepdims=True)
        return {"weights": weights, **self.emission.m_step(statistics, previous)}

    def expected_log_joint(self, statistics: Statistics, parameters: Parameters) -> Array:
        mixing = weighted_log(statistics["sizes"], parameters["weights"]).sum(axis=1)
        return mixing + self.emission.expected_log_density(statistics, parameters)

    def degenerate(self, statistics: Statistics, parameters: Parameters) -> Array:
        return self.emission.degenerate(statistics, parameters)

    def diagnose(self, statistics: Statistics, parameters: Parameters) -> list[Notice]:
        return self.emission.diagnose(statistics, parameters)

    def component_order_key(self, statistics: Statistics, parameters: Parameters) -> Array:
        return parameters["weights"]

    def export(self, parameters: Parameters) -> dict[str, Any]:
        named = {} if self.classes is None else {"classes": list(self.classes)}
        return {**named, "weights": parameters["weights"][0].tolist(), **self.emission.export(parameters)}

    def parse(self, given: dict[str, Any]) -> Parameters:
        refuse_unknown(given, ["weights", *self.emission.public_names, "classes"])
        parameters = parse_parameters({"weights": self.specs["weights"]}, given)
        if any((weights <= 0).any() for weights in parameters.values()):
            raise bad_init("weights", "must be positive: a component of weight 0 could never gain a row")
        return {**parameters, **self.emission.parse(given)}

    def resolve_fixed(self, name: str) -> list[str]:
        return [name] if name == "weights" else self.emission.resolve_fixed(name)

    def infer(self, parameters: Parameters, rows: Rows) -> dict[str, Array]:
        block = self.pack(rows)
        # A served model passes the same parameters every time, and for one row preparing them costs the most.
        if (served := self._served) is None or served[0] is not parameters:
            served = self._served = parameters, self.prepare(parameters)
        scores, _ = self.emission.evaluate(served[1], block.emitted)
        totals, log_density = normalize(scores, block.allowed)
        probabilities = (scores[0] / totals).T
        log_marginal = log_density[0]
        if rows.labels is not None:
            log_marginal = self.infer(parameters, replace(rows, labels=None))["log_marginal"]
        return {
            "label": probabilities.argmax(axis=1),
            "probabilities": probabilities,
            "log_density": log_density[0],
            "log_marginal": log_marginal,
        }

    def impute(self, parameters: Parameters, rows: Rows) -> Array:
        probabilities = self.infer(parameters, rows)["probabilities"]
        return self.emission.impute(parameters, self.emission.pack(rows), probabilities.T)

    def sample(self, parameters: Parameters, n: int, rng: np.random.Generator) -> Rows:
        components = rng.choice(self.n_components, size=n, p=parameters["weights"][0])
        return Rows(self.emission.sample(parameters, components, rng), np.ones(n))

    def component_means(self, parameters: Parameters) -> Array | None:
        return self.emission.component_means(parameters)
