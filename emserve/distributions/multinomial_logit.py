"""Probabilities of latent classes that depend on covariates:  p(k | x) = exp(β_kᵀ x) / Σ_j exp(β_jᵀ x).

There may be a logit for each of several groups, as a chain has for each state that it steps from.
Inside, the coefficients sum to 0 over the classes, a form that survives renumbering them. Users see class 0 as 0.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import numpy as np
from scipy.linalg import helmert
from scipy.special import softmax

from emserve.distributions.regression import separation
from emserve.distributions.regression.design_matrix import Design
from emserve.em.axes import NamedArray
from emserve.em.component import Accumulate
from emserve.em.data import Rows, Variable
from emserve.em.generalized import NewtonComponent, with_terms
from emserve.em.many_densities import Broadcast, ManyDensities
from emserve.em.model import Cost
from emserve.em.parameters import ParameterSpec, parse_parameter
from emserve.em.pooling import places_among, scattered
from emserve.errors import Notice
from emserve.numerics import linalg, simplex
from emserve.numerics.arrays import LOG_TINY, Array, Parameters, Statistics, Sums


@dataclass(frozen=True)
class LogitBlock:
    x: Array  # [terms, n]
    complete: Array  # [n] whether a row has every covariate


class MultinomialLogit(NewtonComponent):
    """Its log-densities, and the expected counts that it accumulates, are [S, groups…, K, n].

    Beside "coefficients" [groups…, K, terms] it keeps "average" [groups…, K], the mean probabilities over the rows.
    That follows from the coefficients and the data, so it is no free parameter.
    """

    generalized = frozenset({"coefficients"})
    takes_prior_by_run = True
    sum_names = (*NewtonComponent.sum_names, "gram", "observed", "expected")

    def __init__(
        self,
        name: str,
        average_name: str,
        covariates: Sequence[Variable],
        places: Sequence[int],
        shape: tuple[int, ...],
    ) -> None:
        """Users see `name`_terms, `name`_coefficients and `average_name`. `places` are in the rows' covariates.

        `shape` is (K,), or (K, K) for a logit from each class.
        """
        self.name = name
        self.prefix = f"{name}_"
        self.average_name = average_name
        self.variables = [covariates[place] for place in places]
        self.places = list(places)
        self.design = Design(self.variables)
        self.n_components = k = shape[-1]
        p = len(self.design.terms)
        n_groups = prod(shape[:-1])
        axes = tuple(range(len(shape)))
        self.specs = {
            "average": ParameterSpec(shape, "simplex", 0, component_axes=axes, identifies=False),
            "coefficients": ParameterSpec(
                (*shape, p), "real", n_groups * (k - 1) * p, component_axes=axes, identifies=False
            ),
        }
        self._contrasts = helmert(k)  # [K − 1, K], orthonormal, and each sums to 0
        self._pairs = np.triu_indices(k, 1)
        n_pairs = len(self._pairs[0])
        self.cost = Cost(
            n_groups * (3 * k + n_pairs) + 2 * p,
            n_groups * (k * (25 + p) + n_pairs * (3 + p * p / 10)) + p * p / 2,
            4_000 + n_groups * (2_000 + 60 * (k * p) ** 2 + (k * p) ** 3 / 4),
        )

    def has_observations(self, rows: Rows) -> Array:
        assert rows.covariates is not None
        return ~np.any(np.isnan(rows.covariates[self.places]), axis=0)

    def pack(self, rows: Rows) -> LogitBlock:
        assert rows.covariates is not None
        return LogitBlock(self.design.matrix(rows.covariates[self.places]), self.has_observations(rows))

    # The E-step

    def prepare(self, parameters: Parameters, offsets: Array) -> tuple[Parameters, Array]:
        return parameters, offsets[..., None]

    @staticmethod
    def probabilities(coefficients: Array, x: Array) -> tuple[Array, Array]:
        """[…, K, n] twice: the probabilities, and their logarithms."""
        logs = coefficients @ x
        logs -= logs.max(axis=-2, keepdims=True)
        probabilities = np.exp(np.maximum(logs, LOG_TINY))
        totals = probabilities.sum(axis=-2, keepdims=True)
        probabilities /= totals
        logs -= np.log(totals)
        return probabilities, logs

    def log_density(self, prepared: tuple[Parameters, Array], block: LogitBlock) -> tuple[Array, Accumulate]:
        """Rows that lack a covariate have the average probabilities, and must get no counts."""
        parameters, offsets = prepared
        probabilities, logs = self.probabilities(parameters["coefficients"], block.x)

        def accumulate(counts: Array) -> Sums:
            if target := self.target_of(parameters):
                at_target = self.probabilities(target["coefficients"], block.x)[1]
                return {"value": np.vecdot(counts, at_target).sum(axis=-1)}
            return {
                "value": np.vecdot(counts, logs).sum(axis=-1),
                **self._derivatives(counts, probabilities, block.x),
            }

        if not block.complete.all():
            np.copyto(logs, simplex.finite_log(parameters["average"])[..., None], where=~block.complete)
        return logs + offsets, accumulate

    def many_densities(self, rows: Rows, n_sets: int) -> ManyDensities:
        return Broadcast.of_arrays(self, LogitBlock, list(vars(self.pack(rows)).values()), n_sets)

    def _derivatives(self, counts: Array, probabilities: Array, x: Array) -> Sums:
        """diag(p) − p pᵀ = Σ_(a<b) p_a p_b (e_a − e_b)(e_a − e_b)ᵀ, whose terms do not cancel near certainty."""
        totals = counts.sum(axis=-2, keepdims=True)
        (first, second) = self._pairs
        expected = totals * probabilities
        weights = np.empty((*counts.shape[:-2], 1 + len(first), counts.shape[-1]))
        weights[..., :1, :] = totals
        for pair, (a, b) in enumerate(zip(first, second, strict=True), 1):
            np.multiply(expected[..., a, :], probabilities[..., b, :], out=weights[..., pair, :])
        grams = _grams(weights, x)
        gaps = (self._contrasts[:, first] - self._contrasts[:, second]).T
        curvature = np.tensordot(grams[..., 1:, :, :], linalg.outer(gaps, gaps), (-3, 0))
        curvature = np.einsum("...ijab->...aibj", curvature)
        gradient = self._contrasts @ ((counts - expected) @ x.mT)
        size = (self.n_components - 1) * x.shape[-2]
        return {
            "gradient": gradient.reshape(*counts.shape[:-2], size),
            "curvature": curvature.reshape(*counts.shape[:-2], size, size),
            "gram": grams[..., 0, :, :],
            "counts": grams[..., 0, 0, 0],
            "observed": counts.sum(axis=-1),
            "expected": expected.sum(axis=-1),
        }

    # The M-step

    def coordinates(self, parameters: Parameters) -> Array:
        contrasts = self._contrasts @ parameters["coefficients"]
        return contrasts.reshape(*contrasts.shape[:-2], prod(contrasts.shape[-2:]))

    def _by_contrast(self, coordinates: Array) -> Array:
        return coordinates.reshape(*coordinates.shape[:-1], self.n_components - 1, len(self.design.terms))

    def parameters_at(self, coordinates: Array) -> Parameters:
        """Without the data, the probabilities of a typical row stand in for the average."""
        coefficients = self._contrasts.T @ self._by_contrast(coordinates)
        return {"average": softmax(coefficients[..., 0], axis=-1), "coefficients": coefficients}

    def relative_length(self, statistics: Statistics, step: Array) -> Array:
        gram = (statistics["gram"] / (statistics["counts"] + 1e-300)[..., None, None])[..., None, :, :]
        length, extent = (
            np.sqrt(abs(linalg.quadratic(gram, self._by_contrast(vector)).sum(axis=-1)))
            for vector in (step, statistics["origin"])
        )
        return separation.step_length(length, extent)

    def finalize_statistics(self, parameters: Parameters, sums: Sums) -> Statistics:
        """With "average" as these coefficients give it, from which its standard errors follow."""
        statistics = super().finalize_statistics(parameters, sums)
        if "expected" in sums:
            statistics["average"] = simplex.floored_shares(sums["expected"], parameters["average"])
        return statistics

    def pool_statistics(self, statistics: Statistics, earlier: Statistics) -> Statistics:
        average = simplex.floored_shares(statistics["expected"] + earlier["expected"], statistics["average"])
        return super().pool_statistics(statistics, earlier) | {"average": average}

    def convert_statistics(self, statistics: Statistics, source: Any) -> Statistics:
        terms = places_among(self.design.terms, source.design.terms)
        p = len(self.design.terms)
        n_contrasts = self.n_components - 1
        places = (p * np.arange(n_contrasts)[:, None] + terms).ravel()
        gram = scattered(statistics["gram"], terms, p, n_axes=2)
        return with_terms(statistics, places, p * n_contrasts) | {"gram": gram}

    def m_step(self, statistics: Statistics, previous: Parameters) -> Parameters:
        """The intercepts' likelihood equations make the average equal to the expected counts' shares."""
        average = simplex.floored_shares(
            statistics["expected" if self.constrained else "observed"], previous["average"]
        )
        moves = self.n_components > 1 and not self.fixed
        stepped = super().m_step(statistics, previous) if moves else previous
        return {"average": average, "coefficients": stepped["coefficients"]}

    def project(self, parameters: Parameters) -> Parameters:
        coefficients = parameters["coefficients"]
        return {
            "average": parameters["average"],
            "coefficients": coefficients - coefficients.mean(axis=-2, keepdims=True),
        }

    # Starting values

    def constant(self, probabilities: Array) -> Parameters:
        """The parameters that give every row these probabilities [S, groups…, K]."""
        coefficients = np.zeros((*probabilities.shape, len(self.design.terms)))
        coefficients[..., 0] = np.log(np.maximum(probabilities, simplex.PROBABILITY_FLOOR))
        return self.project({"average": probabilities, "coefficients": coefficients})

    def pooled_estimate(self) -> Parameters:
        return self.constant(np.full((1, *self.specs["average"].shape), 1 / self.n_components))

    def fit_to(self, block: Any, responsibilities: Array) -> Parameters:
        """No slopes: a guessed partition is often separated, and EM would never leave it."""
        sizes = responsibilities.sum(axis=-1)
        return self.constant(sizes / sizes.sum(axis=-1, keepdims=True))

    # What users see

    def diagnose(self, statistics: Statistics, parameters: Parameters) -> list[Notice]:
        if self.fixed or self.n_components == 1:
            return []
        notices = []
        for group in np.ndindex(statistics["counts"].shape[1:]):
            gram, curvature, size = (statistics[name][0][group] for name in ("gram", "curvature", "counts"))
            flags = separation.separated(np.kron(np.eye(self.n_components - 1), gram), curvature, size)
            if len(places := np.flatnonzero(self._by_contrast(flags).any(axis=0))):
                detail = (
                    f"The {self.name} model{''.join(f' from state {k}' for k in group)} is separated: the "
                    "covariates rule out a component for some rows, so the coefficients of "
                    f"{', '.join(repr(self.design.terms[j]) for j in places[:5])} have no finite best value. "
                )
                notices.append(Notice("separation", detail + separation.ADVICE))
        return notices

    @property
    def public_names(self) -> list[str]:
        return [self.average_name, f"{self.name}_terms", f"{self.name}_coefficients"]

    def named_arrays(self) -> list[NamedArray]:
        average_name, _, name = self.public_names
        classes = ("component", "to")[: len(self.specs["average"].shape)]
        logits = self.named_array(name, *classes, term=self.design.terms)
        return [
            self.named_array(average_name, *classes),
            replace(logits, is_logarithm=True, reference_axis=classes[-1]),
        ]

    def export(self, parameters: Parameters) -> dict[str, Any]:
        inner = parameters["coefficients"][0]
        raw = self.design.to_raw((inner - inner[..., :1, :]).reshape(-1, inner.shape[-1]))
        values = parameters["average"][0].tolist(), list(self.design.terms), raw.reshape(inner.shape).tolist()
        return dict(zip(self.public_names, values, strict=True))

    def parse(self, given: dict[str, Any]) -> Parameters:
        """The average alone, as a fit without covariates has it, starts every row there."""
        average_name, terms_name, name = self.public_names
        spec = self.specs["average"]
        parameters = {}
        if given.get(average_name) is not None:
            parameters["average"] = parse_parameter(average_name, spec, given[average_name])
        if given.get(name) is None:
            return self.constant(parameters["average"]) if parameters and not self.fixed else parameters
        raw = self.design.parse(given, terms_name, name, spec.shape, bool(self.fixed))
        inner = self.design.to_inner(raw).reshape(1, *spec.shape, -1)
        return self.parameters_at(self.coordinates({"coefficients": inner})) | parameters

    def tables(self, parameters: Parameters) -> list[dict[str, Any]]:
        if self.n_components == 1:
            return []
        raw = np.array(self.export(parameters)[f"{self.name}_coefficients"])
        columns = ["term", *(f"component {k}" for k in range(1, self.n_components))]
        return [
            {
                "title": f"Log-odds of {self.name}{''.join(f' from state {k}' for k in group)}, "
                + ", ".join(["against component 0", *self.design.baselines]),
                "columns": columns,
                "rows": [list(row) for row in zip(self.design.terms, *raw[group][1:].tolist(), strict=True)],
            }
            for group in np.ndindex(raw.shape[:-2])
        ]


def _grams(weights: Array, x: Array) -> Array:
    """Σ w x xᵀ […, terms, terms] from weights […, n]. All of them share each product of two terms."""
    p = x.shape[-2]
    grams = np.empty((*weights.shape[:-1], p, p))
    for j in range(p):
        products = x[..., j : j + 1, :] * x[..., : j + 1, :]
        grams[..., j, : j + 1] = grams[..., : j + 1, j] = weights @ products.mT
    return grams
