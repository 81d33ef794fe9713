"""A linear mixed model in each class:  y | k ~ N(X β_k, σ²_k I + Z Ψ Zᵀ)  for one subject's rows.

The random effects are integrated out, not imputed, as EM on them crawls wherever subjects differ much or little.
The M-step is one of Fisher scoring: generalised least squares for β, and a joint step in log σ² and Ψ ⪰ 0.
That reaches a singular Ψ exactly, and can leave it again.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from emserve.distributions.regression.linear import LinearRegression
from emserve.distributions.regression.mixed_e_step import Evaluation, covariance_units
from emserve.distributions.regression.random_design import RandomDesign, inverted, split, times
from emserve.distributions.regression.subjects import SubjectRegression
from emserve.em.axes import NamedArray
from emserve.em.component import Accumulate
from emserve.em.conditioning import conditional_noise
from emserve.em.data import Rows, Variable
from emserve.em.generalized import DeferredComponent, newton_step
from emserve.em.parameters import ParameterSpec, bad_init, parse_parameter
from emserve.em.prior import Prior
from emserve.errors import Notice
from emserve.numerics import linalg, semidefinite
from emserve.numerics.arrays import LOG_2PI, Array, Parameters, Statistics, Sums
from emserve.numerics.segments import Segments

COVARIANCE = "random_covariance"
LONGEST_STEP = 1.0  # in log σ²
SINGULAR = 1e-7  # share of a subject's variance, along some direction, that the random effects explain
UNDETERMINED = 1e-9  # the least eigenvalue of the variances' information, as correlations
ROUNDED = 1e-6  # how far a given covariance may be from positive semidefinite, as correlations


class MixedRegression(LinearRegression, SubjectRegression, DeferredComponent):
    """Its "variance" coordinates are the K log σ², and then Ψ as a vector, in `covariance_units`."""

    generalized = frozenset({"coefficients", "variances", COVARIANCE})
    can_pool = False  # the random effects are integrated out anew at each pass
    variance_specs = (COVARIANCE,)

    def __init__(
        self,
        variables: Sequence[Variable],
        k: int,
        random_terms: Sequence[str],
    ) -> None:
        super().__init__(variables, k)
        self.random, q, p = RandomDesign(self.design, random_terms), len(random_terms), len(self.design.terms)
        self.specs[COVARIANCE] = ParameterSpec(
            (q, q),
            "semidefinite",
            q * (q + 1) // 2,
            self.response.scale**2,
            component_axes=(),
            identifies=False,
        )
        self._q = q
        self._plain = LinearRegression(variables, k)
        self.cost = self.cost.plus(k * q * (q + p) / 4, self.cost.row + 10 * k * q * (q + p), 30_000)

    def pack(self, rows: Rows) -> Any:
        assert rows.lengths is not None
        block = super().pack(rows)
        return split(block, self.random.matrix(block), Segments(rows.lengths))

    def use_prior(self, prior: Prior) -> None:
        self._scale_prior(prior, self.pack(prior.rows).within)

    def project(self, parameters: Parameters) -> Parameters:
        covariance = linalg.symmetric(parameters[COVARIANCE])
        outside = linalg.eigh(covariance)[0][:, :1, None] < 0
        return super().project(parameters) | {
            COVARIANCE: np.where(outside, semidefinite.clipped(covariance), covariance)
        }

    # The E-step

    def log_density(self, prepared: Any, block: Any) -> tuple[Array, Accumulate]:
        parameters, offsets = prepared
        at = Evaluation(parameters, block)

        def accumulate(responsibilities: Array) -> Sums:
            if target := self.target_of(parameters):
                at_target = Evaluation(target, block)
                return {"value": np.vecdot(responsibilities, at_target.log_densities)}
            return {
                "value": np.vecdot(responsibilities, at.log_densities),
                **at.coefficient_sums(responsibilities),
                **at.variance_sums(responsibilities, covariance_units(parameters)),
            }

        return at.log_densities + offsets, accumulate

    def _variance_coordinates(self, parameters: Parameters, units: Array) -> Array:
        logs = np.log(parameters["variances"])
        inverse = linalg.inverse(units)
        return np.concatenate(
            [logs, semidefinite.to_vector(inverse @ parameters[COVARIANCE] @ inverse.mT)], axis=1
        )

    def finalize_statistics(self, parameters: Parameters, sums: Sums) -> Statistics:
        if "gradient" not in sums:
            return {"value": sums["value"]}
        names = (
            "value",
            "gram",
            "gradient",
            "curvature",
            "precision",
            "variance_gradient",
            "variance_curvature",
        )
        units = covariance_units(parameters)
        return {name: sums[name] for name in names} | {
            "units": units,
            "counts": sums["gram"][..., 0, 0],
            "origin": parameters["coefficients"],
            "variance_origin": self._variance_coordinates(parameters, units),
        }

    def expected_log_density(self, statistics: Statistics, parameters: Parameters) -> Array:
        """Exact at the E-step's parameters or its target, and elsewhere as Fisher scoring sees it."""
        value = statistics["value"]
        if "gradient" not in statistics:
            return value.sum(axis=1)
        step = parameters["coefficients"] - statistics["origin"]
        value = value + _gain(statistics["gradient"], statistics["curvature"], step)
        step = self._variance_coordinates(parameters, statistics["units"]) - statistics["variance_origin"]
        return value.sum(axis=1) + _gain(
            statistics["variance_gradient"], statistics["variance_curvature"], step
        )

    # The M-step

    def m_step(self, statistics: Statistics, previous: Parameters) -> Parameters:
        step = newton_step(
            statistics["curvature"], statistics["gradient"], np.zeros(statistics["counts"].shape)
        )
        coordinates = statistics["variance_origin"] + self._variance_step(statistics)
        v = self.n_components
        units = statistics["units"]
        variances = np.where(
            self._at_floor(coordinates[:, :v]), self.response.floor, np.exp(coordinates[:, :v])
        )
        return self.project(
            {
                "coefficients": statistics["origin"] + step,
                "variances": variances,
                COVARIANCE: linalg.symmetric(
                    units @ semidefinite.to_matrix(coordinates[:, v:], self._q) @ units.mT
                ),
            }
        )

    def _at_floor(self, log_variances: Array) -> Array:
        return log_variances <= np.log(self.response.floor) + 1e-12

    def _variance_step(self, statistics: Statistics) -> Array:
        """The σ² are profiled out, which leaves a step in Ψ alone."""
        v = self.n_components
        origin = statistics["variance_origin"]
        gradient, curvature = statistics["variance_gradient"], statistics["variance_curvature"]
        slopes = gradient[:, :v]
        bends = linalg.diagonal(curvature)[:, :v]
        crossed = curvature[:, :v, v:]
        if self.prior_scale is not None:
            ratios = self.prior_scale * np.exp(-origin[:, :v])
            slopes, bends = slopes + (ratios - 1) / 2, bends + np.maximum(ratios, 1) / 2
        at_floor = self._at_floor(origin[:, :v]) & (slopes < 0)
        inverses = np.where(at_floor | ("variances" in self.fixed) | (bends <= 0), 0, 1 / bends)
        step = np.zeros(gradient[:, v:].shape)
        if COVARIANCE not in self.fixed:
            gradient = gradient[:, v:] - np.vecmat(inverses * slopes, crossed)
            # The ridge keeps a step finite where the data cannot tell σ² from Ψ.
            curvature = (1 + 1e-10) * curvature[:, v:, v:] - crossed.mT @ (inverses[..., None] * crossed)
            step = self._covariance_step(statistics, gradient, curvature)
        of_logs = inverses * (slopes - np.matvec(crossed, step))
        lengths = np.maximum(abs(of_logs).max(axis=1, keepdims=True) / LONGEST_STEP, 1)
        return np.concatenate([of_logs, step], axis=1) / lengths

    def _covariance_step(self, statistics: Statistics, gradient: Array, curvature: Array) -> Array:
        """Newton's step in Ψ, or the best one that keeps it semidefinite."""
        origin = statistics["variance_origin"][:, self.n_components :]
        step = newton_step(curvature, gradient, np.zeros(len(origin)))
        reached = semidefinite.to_matrix(origin + step, self._q)
        if (outside := ~(linalg.eigh(reached)[0][:, 0] >= 0)).any():
            step[outside] = semidefinite.constrained_step(
                *(each[outside] for each in (origin, gradient, curvature, statistics["precision"]))
            )
        return step

    def q_terms(self) -> dict[str, Array | int]:
        return super().q_terms() | {"variances": self.n_components, COVARIANCE: self.n_components}

    def quadratic(self, statistics: Statistics, parameters: Parameters) -> tuple[Array, Array]:
        step = parameters["coefficients"] - statistics["origin"]
        curvature = statistics["curvature"]
        return statistics["gradient"] - np.matvec(curvature, step), curvature

    def fit_variances(self, statistics: Statistics, parameters: Parameters) -> Parameters:
        v = self.n_components
        origin = statistics["variance_origin"]
        units = statistics["units"]
        curvature = statistics["variance_curvature"]
        moved = np.log(parameters["variances"]) - origin[:, :v]
        gradient = statistics["variance_gradient"][:, v:] - np.vecmat(moved, curvature[:, :v, v:])
        coordinates = origin[:, v:] + self._covariance_step(statistics, gradient, curvature[:, v:, v:])
        covariance = units @ semidefinite.to_matrix(coordinates, self._q) @ units.mT
        return {COVARIANCE: self.project(parameters | {COVARIANCE: covariance})[COVARIANCE]}

    # Starting values

    def pooled_estimate(self) -> Parameters:
        return super().pooled_estimate() | {COVARIANCE: np.eye(self._q)[None] * self.response.scale**2}

    def fit_to(self, block: Any, responsibilities: Array) -> Parameters:
        """Least squares. What is left within subjects gives σ², and the random terms share the rest."""
        subjects, within = block.subjects, block.within
        parameters = self._plain.fit_to(block.whole, weights := subjects.spread(responsibilities))
        totals = parameters["variances"]
        sizes = responsibilities.sum(axis=-1)
        gram = within.gram(weights)
        moments = (weights * within.y) @ within.x.T
        lines = newton_step(gram, moments, sizes)
        squares = np.vecdot(weights, (within.y - lines @ within.x) ** 2)
        spare_rows = responsibilities @ np.maximum(block.sizes - self._q, 0)
        variances = np.where(spare_rows > len(within.x), np.minimum(squares / spare_rows, totals), totals / 2)
        between = np.vecdot(sizes, np.maximum(totals - variances, totals / 10)) / sizes.sum(axis=1)
        covariance = between[:, None, None] * np.eye(self._q) / self._q
        return self.project(parameters | {"variances": variances, COVARIANCE: covariance})

    # What users see

    def isolated_size(self, statistics: Statistics, parameters: Parameters) -> Array:
        """None is plain: so few rows are a subject or two, whose distance the random effects may explain."""
        return np.full(len(parameters["variances"]), np.inf)

    def diagnose(self, statistics: Statistics, parameters: Parameters) -> list[Notice]:
        notices = super().diagnose(statistics, parameters)
        if COVARIANCE in self.fixed:
            return notices
        curvature = statistics["variance_curvature"][0]
        terms = ", ".join(map(repr, self.random.terms))
        if "variances" in self.fixed:
            curvature = curvature[self.n_components :, self.n_components :]
        norms = np.sqrt(linalg.diagonal(curvature))
        if linalg.eigh(curvature / linalg.outer(norms, norms))[0][0] < UNDETERMINED:
            detail = (
                f"The data cannot tell the residual variance from those of the random effects of {terms}: "
                "other values fit just as well. Use fewer random effects, or more rows for each subject."
            )
            return [*notices, Notice("not_identified", detail)]
        covariance = semidefinite.to_matrix(statistics["variance_origin"][0, self.n_components :], self._q)
        root = linalg.cholesky(statistics["precision"][0] / statistics["sizes"][0].sum())
        if linalg.eigh(root.T @ covariance @ root)[0][0] < SINGULAR:
            detail = (
                f"The covariance of the random effects of {terms} is singular: a variance is 0, or a correlation ±1. "
                "The fit is valid, but subjects differ in fewer ways than the model allows. Use fewer random effects."
            )
            notices.append(Notice("parameter_on_boundary", detail))
        return notices

    @property
    def public_names(self) -> list[str]:
        return [*super().public_names, "random_terms", COVARIANCE]

    def named_arrays(self) -> list[NamedArray]:
        terms = self.random.terms
        return [*super().named_arrays(), self.named_array(COVARIANCE, term=terms, other_term=terms)]

    def export(self, parameters: Parameters) -> dict[str, Any]:
        covariance = linalg.symmetric(self.random.to_raw @ parameters[COVARIANCE][0] @ self.random.to_raw.T)
        return super().export(parameters) | {
            "random_terms": self.random.terms,
            COVARIANCE: covariance.tolist(),
        }

    def parse(self, given: dict[str, Any]) -> Parameters:
        parameters = super().parse(given | {COVARIANCE: None})
        terms = given.get("random_terms") or self.random.terms
        if not isinstance(terms, list) or sorted(map(str, terms)) != sorted(self.random.terms):
            raise bad_init("random_terms", f"must be those of the model: {', '.join(self.random.terms)}")
        if given.get(COVARIANCE) is None:
            return parameters
        raw = parse_parameter(COVARIANCE, self.specs[COVARIANCE], given[COVARIANCE])[0]
        deviations = np.sqrt(abs(raw.diagonal())) + 1e-150
        correlations = raw / deviations / deviations[:, None]
        if (
            abs(correlations - correlations.T).max() > ROUNDED
            or not linalg.eigh(correlations)[0][0] >= -ROUNDED
        ):
            raise bad_init(COVARIANCE, "is not a symmetric, positive semidefinite matrix")
        to_inner = np.linalg.inv(self.random.to_raw[[self.random.terms.index(term) for term in terms]])
        return parameters | {COVARIANCE: linalg.symmetric(to_inner @ raw @ to_inner.T)[None]}

    def tables(self, parameters: Parameters) -> list[dict[str, Any]]:
        covariance = np.array(self.export(parameters)[COVARIANCE])
        terms = self.random.terms
        deviations = np.sqrt(np.maximum(covariance.diagonal(), 0))
        products = np.outer(deviations, deviations)
        correlations = np.where(products > 0, np.clip(covariance / np.maximum(products, 1e-300), -1, 1), None)
        table = {
            "title": "Random effects of the subjects",
            "columns": ["term", "standard deviation", *(f"correlation with {term}" for term in terms)],
            "rows": [[term, float(deviations[j]), *correlations[j].tolist()] for j, term in enumerate(terms)],
        }
        return [*super().tables(parameters), table]

    # Predictions, for one run

    def _factor(self, parameters: Parameters) -> Array:
        """L with L Lᵀ = Ψ, so that the effects are L u for u ~ N(0, I)."""
        values, vectors = linalg.eigh(parameters[COVARIANCE][0])
        return vectors * np.sqrt(np.maximum(values, 0))

    def given_earlier_rows(self, parameters: Parameters, rows: Rows) -> tuple[Array, Array]:
        """After rows with A = Σ z zᵀ and c = Σ z (y − η),  u ~ N(M c, σ² M)  with  M = (σ² I + A)⁻¹."""
        assert rows.lengths is not None
        block = self._plain.pack(rows)
        subjects = Segments(rows.lengths)
        variances = parameters["variances"].T
        z = self._factor(parameters).T @ self.random.matrix(block)
        means = self.means(parameters, block)
        grams = subjects.sum_before(block.masked(z[:, None] * z))
        gains = times(inverted(grams + (variances[..., None] * np.eye(self._q))[..., None])[0], z)
        means = means + (gains * subjects.sum_before(block.masked((block.y - means)[:, None] * z))).sum(
            axis=1
        )
        variances = variances * (1 + (gains * z).sum(axis=1))
        return block.masked(-(LOG_2PI + np.log(variances) + (block.y - means) ** 2 / variances) / 2), means

    def given_all_rows(self, parameters: Parameters, rows: Rows) -> tuple[Array, Array]:
        block = self.pack(rows)
        effects = parameters[COVARIANCE][0] @ Evaluation(parameters, block).effect_scores()[0]
        effects = block.subjects.spread(effects)  # [K, q, n]
        means = self.means(parameters, block.whole) + (effects * self.random.matrix(block.whole)).sum(axis=1)
        return means, (self.random.to_raw @ effects).mT

    def simulate(
        self, parameters: Parameters, rows: Rows, components: Array, rng: np.random.Generator
    ) -> Array:
        assert rows.lengths is not None
        values = super().simulate(parameters, rows, components, rng)
        effects = self._factor(parameters) @ rng.standard_normal((self._q, len(rows.lengths)))
        values[-1] += (effects.repeat(rows.lengths, axis=1) * self.random.matrix(self._plain.pack(rows))).sum(
            axis=0
        )
        return values

    def draw_missing(
        self, parameters: Parameters, rows: Rows, components: Array, rng: np.random.Generator
    ) -> Array:
        """A subject's observed responses bear on its random effects."""

        def centres_of(values: Array) -> Array:
            means = self.given_all_rows(parameters, replace(rows, values=values))[0]
            return means[components, np.arange(len(rows))]

        values = super().draw_missing(parameters, rows, components, rng)
        values[-1] = centres_of(rows.values) + conditional_noise(values, rows.values, centres_of)[-1]
        return values


def _gain(gradient: Array, curvature: Array, step: Array) -> Array:
    return np.vecdot(gradient, step) - linalg.quadratic(curvature, step) / 2
