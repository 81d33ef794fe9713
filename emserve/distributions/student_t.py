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
from emserve.distributions.gaussian.linear_forms import DiagonalNormals, FullNormals, normals_of
from emserve.em.acceleration.squarem import Squarem
from emserve.em.axes import NamedArray
from emserve.em.component import Accumulate
from emserve.em.data import Rows, Variable
from emserve.em.many_densities import Densities, InTurn, LinearForm, ManyDensities, by_set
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
from emserve.numerics.arrays import Array, Parameters, Statistics, Sums, choose, take

DF = "degrees_of_freedom"
MIN_DF, MAX_DF = 1.0, 200.0
START_DF = 10.0
MAX_DF_FACTOR = 4.0  # of one extrapolation


@dataclass(frozen=True)
class StudentBlock:
    normal: e_step.NormalBlock
    n_observed: Array  # [n], or [1] if no cell is missing


@dataclass(frozen=True)
class Tails:
    """What depends on a row only through p is tabulated, [S, K, d + 1]."""

    a: Array  # [S, K, 1] ν / 2
    constants: Array  # log Γ(a + p/2) − log Γ(a) − (p/2) log a
    peak_log_scales: Array  # E log u where δ = 0
    least_variances: Array  # of u − log u, where E u = 1


class Scales:
    """The rows' u, from their normal log-densities [S, K, n] and what those would be where δ = 0."""

    def __init__(self, tails: Tails, n_observed: Array, normalizers: Array, log_normals: Array) -> None:
        """`n_observed` is [n] or [1], or [S, 1, n] where each run has rows of its own."""
        self._tails = tails
        self._p = n_observed
        self._normalizers = normalizers
        self._shapes = tails.a + n_observed / 2
        self._scaled_distances = np.maximum(normalizers - log_normals, 0) / tails.a  # δ / ν
        self._log1p_distances = np.log1p(self._scaled_distances)

    def _by_row(self, table: Array) -> Array:
        if self._p.ndim == 1:
            return table.take(self._p, axis=-1)
        return table.take(self._p + np.arange(0, table.size, table.shape[-1]).reshape(self._tails.a.shape))

    def log_densities(self) -> Array:
        return self._normalizers + self._by_row(self._tails.constants) - self._shapes * self._log1p_distances

    def expected(self, responsibilities: Array, diagonal: bool) -> tuple[Array, Sums]:
        """E u, and the sums that depend on the rows only through u."""
        tails = self._tails
        scales = (self._shapes / tails.a) / (1 + self._scaled_distances)
        log_scales = self._by_row(tails.peak_log_scales) - self._log1p_distances  # E log u
        # Q has ½ log u for each cell, less the prior's log u. With correlations the missing cells count too.
        n_cells = self._p if diagonal else tails.constants.shape[-1] - 1
        excess = scales - 1
        variances = excess**2 / self._shapes + self._by_row(tails.least_variances)
        return scales, {
            "sizes": responsibilities.sum(axis=-1),
            "constants": np.vecdot(responsibilities, log_scales * (n_cells / 2 - 1)),
            "dispersions": np.vecdot(responsibilities, excess - log_scales),  # of u − 1 − log u
            "dispersion_variances": np.vecdot(responsibilities, variances),
        }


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
        return super().prepare(parameters, offsets), self.tails(parameters)

    def tails(self, parameters: Parameters) -> Tails:
        a = parameters[DF][..., None] / 2
        half_p = np.arange(len(self.variables) + 1) / 2
        shapes = a + half_p
        return Tails(
            a,
            special.log_constant(a) - special.log_constant(shapes) + shapes * np.log1p(half_p / a) - half_p,
            digamma(shapes) - np.log(a),
            zeta(2, shapes) - 1 / shapes,
        )

    def log_density(self, prepared: Any, block: Any) -> tuple[Array, Accumulate]:
        normals, tails = prepared
        evaluation = e_step.Evaluation(normals, block.normal)
        scales = Scales(tails, block.n_observed, evaluation.log_normalizers(), evaluation.log_densities())
        observed = block.normal.observed

        def accumulate(responsibilities: Array) -> Sums:
            expected, sums = scales.expected(responsibilities, self.structure.diagonal)
            counts = sums["sizes"]
            if self.structure.diagonal and observed is None:
                counts = counts[..., None].repeat(len(self.variables), axis=-1)
            elif self.structure.diagonal:
                counts = responsibilities @ observed.T.astype(float)
            return (
                evaluation.moments(responsibilities * expected, responsibilities)
                | sums
                | {"effective_counts": counts}
            )

        return scales.log_densities(), accumulate

    def many_densities(self, rows: Rows, n_sets: int) -> ManyDensities:
        if np.isnan(rows.values).any() and (
            normals := normals_of(rows.values, n_sets, self.structure.diagonal)
        ):
            return ManyWithGaps(self, normals, rows, n_sets)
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
        normals, _ = self.prepare(parameters, np.zeros((1, self.n_components)))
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


class ManyWithGaps(InTurn):
    """Data sets with missing cells. The normal kernel is linear in the features of each pattern of them."""

    component: MultivariateT
    takes_turns = False

    def __init__(
        self, component: MultivariateT, normals: DiagonalNormals | FullNormals, rows: Rows, n_sets: int
    ) -> None:
        super().__init__(component, rows, n_sets)
        self._normals = normals
        self._indicators = normals.features[:, normals.indicators].astype(float)
        self._n_observed = by_set((~np.isnan(rows.values)).sum(axis=0), n_sets)

    def at(self, parameters: Parameters, sets: Array) -> Densities:
        diagonal = self.component.structure.diagonal
        covariances = parameters[self.component.covariance_name]
        coefficients, moments = self._normals.terms(parameters["means"], covariances, sets)
        linear = LinearForm(self._normals.features, lambda *_: (coefficients, moments)).at(parameters, sets)
        normalizers = self._normals.log_normalizers(covariances)
        tails = vars(self.component.tails(parameters))

        def of_span(span: slice) -> tuple[Array, Accumulate]:
            log_normals, totals_of = linear.of_span(span)
            indicators = self._indicators[sets[span]]
            own = Tails(**take(tails, span))
            scales = Scales(own, self._n_observed[sets[span]], normalizers[span] @ indicators, log_normals)

            def accumulate(responsibilities: Array) -> Sums:
                expected, sums = scales.expected(responsibilities, diagonal)
                return (
                    sums | totals_of(responsibilities * expected) | {"seen": responsibilities @ indicators.mT}
                )

            return scales.log_densities(), accumulate

        def finish(sums: Sums) -> Sums:
            seen = sums.pop("seen")
            found = moments(sums.pop("totals"), seen)
            return found | sums | {"effective_counts": seen if diagonal else sums["sizes"]}

        return Densities(of_span, finish)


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
