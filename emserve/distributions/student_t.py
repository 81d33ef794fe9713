"""Student-t components:  u | k ~ Gamma(ν_k / 2, rate ν_k / 2)  and  x | k, u ~ N(μ_k, Σ_k / u).

Given a row's p observed cells, at the squared distance δ, u is Gamma((ν + p) / 2, rate (ν + δ) / 2).
So the normal kernel serves, with each row weighted by E u = (ν + p) / (ν + δ).
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import digamma, stdtr, zeta

from emserve.distributions.gaussian import e_step
from emserve.distributions.gaussian.covariance_structures import Structure
from emserve.distributions.gaussian.distribution import MultivariateNormal
from emserve.em.acceleration.squarem import Squarem
from emserve.em.axes import NamedArray
from emserve.em.component import Accumulate
from emserve.em.data import Rows, Variable
from emserve.em.many_densities import ManyDensities
from emserve.em.means import is_transformed, mixed_means
from emserve.em.parameters import (
    ParameterSpec,
    ParameterSpecs,
    flatten,
    parse_parameter,
    parse_parameters,
    unflatten,
)
from emserve.em.state import Acceleration, Phase, RunBatch
from emserve.errors import Notice
from emserve.numerics import linalg, special
from emserve.numerics.arrays import Array, Parameters, Statistics, Sums, choose

DF = "degrees_of_freedom"
MIN_DF, MAX_DF = 1.0, 200.0
START_DF = 10.0
MAX_DF_FACTOR = 4.0  # of one extrapolation


@dataclass(frozen=True)
class StudentBlock:
    normal: e_step.NormalBlock
    n_observed: Array  # [n], or [1] if no cell is missing


@dataclass(frozen=True)
class Prepared:
    """What depends on a row only through p is tabulated, [S, K, d + 1]."""

    normals: e_step.Prepared
    a: Array  # [S, K, 1] ν / 2
    constants: Array  # log Γ(a + p/2) − log Γ(a) − (p/2) log a
    peak_log_scales: Array  # E log u where δ = 0
    least_variances: Array  # of u − log u, where E u = 1


class MultivariateT(MultivariateNormal):
    unimodal = False
    warns_only_if_degenerate = False

    def __init__(self, variables: Sequence[Variable], k: int, structure: Structure) -> None:
        super().__init__(variables, k, structure)
        # The degrees of freedom are too loosely estimated to tell components apart.
        self.specs[DF] = ParameterSpec((k,), "positive", k, identifies=False)
        self.cost = self.cost.plus(3 * k, 15 * k, 1_500 * k)
        self.accelerator = DegreesOfFreedomSquarem()

    @property
    def dependent_places(self) -> None:
        """Even uncorrelated columns share their row's scale."""
        return None

    def pack(self, rows: Rows) -> Any:
        normal = super().pack(rows)
        counted = rows.values[:, :1] if normal.observed is None else rows.values
        return StudentBlock(normal, (~np.isnan(counted)).sum(axis=0))

    def pooled_estimate(self) -> Parameters:
        """As good as Gaussian: heavy tails here would discount a distant cluster's own rows."""
        return {**super().pooled_estimate(), DF: np.full((1, self.n_components), 1e30)}

    def fit_to(self, block: Any, responsibilities: Array) -> Parameters:
        parameters = super().fit_to(block, responsibilities)
        return {**parameters, DF: np.full(parameters[DF].shape, START_DF)}

    def project(self, parameters: Parameters) -> Parameters:
        return {
            **super().project(parameters),
            DF: np.clip(parameters[DF], MIN_DF, MAX_DF),
        }

    def prepare(self, parameters: Parameters, offsets: Array) -> Any:
        a = parameters[DF][..., None] / 2
        half_p = np.arange(len(self.variables) + 1) / 2
        shapes = a + half_p
        return Prepared(
            super().prepare(parameters, offsets),
            a,
            special.log_constant(a) - special.log_constant(shapes) + shapes * np.log1p(half_p / a) - half_p,
            digamma(shapes) - np.log(a),
            zeta(2, shapes) - 1 / shapes,
        )

    def log_density(self, prepared: Any, block: Any) -> tuple[Array, Accumulate]:
        evaluation = e_step.Evaluation(prepared.normals, block.normal)
        a = prepared.a
        p = block.n_observed
        normalizers = evaluation.log_normalizers()
        shapes = a + p / 2
        scaled_distances = np.maximum(normalizers - evaluation.log_densities(), 0) / a  # δ / ν
        log1p_distances = np.log1p(scaled_distances)

        def accumulate(responsibilities: Array) -> Sums:
            scales = (shapes / a) / (1 + scaled_distances)  # E u
            log_scales = prepared.peak_log_scales.take(p, axis=-1) - log1p_distances  # E log u
            sizes = responsibilities.sum(axis=-1)
            observed = block.normal.observed
            sums = evaluation.moments(responsibilities * scales, responsibilities)
            # Q has ½ log u for each cell, less the prior's log u. With correlations the missing cells count too.
            sums["effective_counts"], n_cells = sizes, len(self.variables)
            if self.structure.diagonal and observed is None:
                sums["effective_counts"] = sizes[..., None].repeat(n_cells, axis=-1)
            elif self.structure.diagonal:
                sums["effective_counts"], n_cells = responsibilities @ observed.T.astype(float), p
            scales -= 1
            variances = scales**2 / shapes + prepared.least_variances.take(p, axis=-1)
            return sums | {
                "sizes": sizes,
                "constants": np.vecdot(responsibilities, log_scales * (n_cells / 2 - 1)),
                "dispersions": np.vecdot(responsibilities, scales - log_scales),  # of u − 1 − log u
                "dispersion_variances": np.vecdot(responsibilities, variances),
            }

        return normalizers + prepared.constants.take(p, axis=-1) - shapes * log1p_distances, accumulate

    def many_densities(self, rows: Rows, n_sets: int) -> ManyDensities:
        n_observed = np.array([len(self.variables)])
        return self._on_own_rows(rows, n_sets, lambda normal: StudentBlock(normal, n_observed))

    def finalize_statistics(self, parameters: Parameters, sums: Sums) -> Statistics:
        names = ("effective_counts", "constants", "dispersions", "dispersion_variances")
        return super().finalize_statistics(parameters, sums) | {name: sums[name] for name in names}

    def effective_counts(self, statistics: Statistics) -> Array:
        return statistics["effective_counts"]

    def m_step(self, statistics: Statistics, previous: Parameters) -> Parameters:
        df = previous[DF]
        if DF not in self.fixed:
            shapes = special.best_shape(statistics["dispersions"] / statistics["sizes"], MAX_DF / 2)
            df = np.maximum(2 * shapes, MIN_DF)
        return {**super().m_step(statistics, previous), DF: df}

    def expected_log_density(self, statistics: Statistics, parameters: Parameters) -> Array:
        a = parameters[DF] / 2
        of_scales = statistics["sizes"] * special.log_constant(a) - a * statistics["dispersions"]
        return super().expected_log_density(statistics, parameters) + (
            of_scales + statistics["constants"]
        ).sum(axis=1)

    def diagnose(self, statistics: Statistics, parameters: Parameters) -> list[Notice]:
        notices = super().diagnose(statistics, parameters)
        if DF not in self.fixed:
            # Too few rows for a covariance all lie at about one distance, and say nothing of the tails.
            has_rows = np.round(statistics["sizes"][0]) >= self._rows_needed
            notices += [
                Notice(
                    "parameter_on_boundary",
                    f"Component {k} has the fewest degrees of freedom allowed, {MIN_DF:g}, and its rows ask for "
                    "heavier tails still. Look for codes that mean missing, or use a transform or more components.",
                )
                for k in np.flatnonzero(has_rows & (parameters[DF][0] <= MIN_DF))
            ]
        return notices

    @property
    def public_names(self) -> list[str]:
        return ["means", "scales", DF]

    def named_arrays(self) -> list[NamedArray]:
        return [
            self.named_array("means", "component", "column"),
            self.named_array("scales", "component", "column", "other_column"),
            self.named_array(DF, "component"),
        ]

    def export(self, parameters: Parameters) -> dict[str, Any]:
        return {
            "means": (parameters["means"][0] + self.specs["means"].offset).tolist(),
            "scales": self.covariances(parameters)[0].tolist(),
            DF: parameters[DF][0].tolist(),
        }

    def parse(self, given: dict[str, Any]) -> Parameters:
        parameters = parse_parameters({name: self.specs[name] for name in ("means", DF)}, given)
        if given.get("scales") is not None:
            scales = parse_parameter("scales", self._covariance_specs["covariances"], given["scales"])
            parameters[self.covariance_name] = linalg.diagonal(scales) if self.structure.diagonal else scales
        return parameters

    def class_means(self, parameters: Parameters) -> Array:
        """There is none with one degree of freedom, and the exponential of a Student-t never has one."""
        has_mean = (parameters[DF].T > 1) & ~is_transformed(self.variables)
        return np.where(has_mean, parameters["means"][0], np.nan)

    def impute(self, parameters: Parameters, block: Any, probabilities: Array) -> Array:
        """Each observed cell adds a degree of freedom to the others' distribution."""
        normal = block.normal
        if normal.missing is None:
            imputed = parameters["means"][0].T @ probabilities
        else:
            imputed = super().impute(parameters, normal, probabilities)
        if normal.observed is not None:
            is_blank = ~normal.observed.any(axis=0)
            if normal.missing is not None:
                is_blank = is_blank[normal.missing.place]
            imputed[:, is_blank] = mixed_means(
                self.variables, self.class_means(parameters), probabilities[:, is_blank]
            )
        imputed[is_transformed(self.variables)] = np.nan
        return imputed

    def cell_centres(self, parameters: Parameters, block: Any, classes: Array) -> Array:
        return super().cell_centres(parameters, block.normal, classes)

    def sample(self, parameters: Parameters, components: Array, rng: np.random.Generator) -> Array:
        means = parameters["means"]
        a = parameters[DF][0, components] / 2
        noise = super().sample({**parameters, "means": np.zeros(means.shape)}, components, rng)
        return means[0, components].T + noise / np.sqrt(rng.gamma(a, 1 / a))

    def draw_missing(
        self, parameters: Parameters, rows: Rows, components: Array, rng: np.random.Generator
    ) -> Array:
        """Given p cells at the squared distance δ, the scale u is χ²(ν + p) / (ν + δ)."""
        block = self.pack(rows)
        df = parameters[DF][0, components]
        normals = self.prepare(parameters, np.zeros((1, self.n_components))).normals
        evaluation = e_step.Evaluation(normals, block.normal)
        distances = 2 * np.maximum(evaluation.log_normalizers() - evaluation.log_densities(), 0)
        scales = rng.chisquare(df + block.n_observed) / (df + distances[0, components, np.arange(len(rows))])
        centres, noise = self._conditional_draw(parameters, rows.values, components, rng)
        return centres + noise / np.sqrt(scales)

    def cdf(self, parameters: Parameters, column: int, values: Array) -> Array:
        return stdtr(parameters[DF].T, self.standard_scores(parameters, column, values))

    def tables(self, parameters: Parameters) -> list[dict[str, Any]]:
        rows = [[k, df] for k, df in enumerate(parameters[DF][0].tolist())]
        title = f"Tails ({MIN_DF:g} is the heaviest; {MAX_DF:g} is as good as Gaussian)"
        return [{"title": title, "columns": ["component", "degrees of freedom"], "rows": rows}]


class DegreesOfFreedomSquarem(Squarem):
    """Adds a Newton step on ℓ in 1 / ν, where ℓ is nearly quadratic. EM needs about ν² iterations to get as far."""

    def extrapolate(
        self, specs: ParameterSpecs, before: RunBatch, runs: RunBatch, accepted: Array, refused: Array
    ) -> tuple[Array, Acceleration]:
        points, state = super().extrapolate(specs, before, runs, accepted, refused)
        if DF in self.fixed:
            return points, state
        statistics = runs.current.statistics
        a = unflatten(specs, runs.current.theta)[DF] / 2
        sizes = statistics["sizes"]
        slope = sizes * (np.log(a) - digamma(a)) - statistics["dispersions"]  # ∂ℓ/∂a
        information = sizes * (zeta(2, a) - 1 / a) - statistics["dispersion_variances"]  # Louis's formula
        # Where ℓ is not concave, go uphill as far as is allowed.
        shrinkage = 1 - slope / np.maximum(a * information - 2 * slope, 1e-300)
        df = np.clip(2 * a / np.clip(shrinkage, 1 / MAX_DF_FACTOR, MAX_DF_FACTOR), MIN_DF, MAX_DF)
        ahead = unflatten(specs, choose(np.isfinite(points.sum(axis=1)), points, runs.em_update.theta))
        return choose(before.phase == Phase.EM, flatten(specs, ahead | {DF: df}), points), state
