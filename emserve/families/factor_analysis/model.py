"""Factor analysis:  x = μ + Λ z + ε,  z ~ N(0, I),  ε ~ N(0, Ψ),  with Ψ diagonal, or σ² I.

Given z the columns are independent, so missing cells are summed out, and the M-step is one regression on (1, z)
for each column, over the rows that have it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import combinations
from typing import Any

import numpy as np

from emserve.em.axes import NamedArray
from emserve.em.conditioning import conditional_noise
from emserve.em.data import Rows, Variable
from emserve.em.means import constant_mean_sums, is_transformed, normal_means
from emserve.em.model import Cost
from emserve.em.parameters import ParameterSpec, bad_init
from emserve.em.prior import Prior, log_variance_prior
from emserve.errors import Notice
from emserve.families.factor_analysis.e_step import (
    FactorPosterior,
    WeightedBlock,
    Whitened,
    compressed_blocks,
    principal_axes,
    weighted_block,
)
from emserve.families.factor_analysis.gradient import FactorGradient
from emserve.families.factor_analysis.initialization import PrincipalComponents
from emserve.families.factor_analysis.many_samples import ManySamples
from emserve.families.factor_analysis.rotation import Method, correlations, explained, rotation_matrix
from emserve.model.factor_scale import COVARIANCE, MEANS
from emserve.model.family import Family, Initializer, Rotatable
from emserve.model.many_passes import ManyPasses
from emserve.model.residuals import ImpliesCovariance
from emserve.model.results import RowResults
from emserve.numerics import linalg
from emserve.numerics.arrays import LOG_2PI, Array, Parameters, Statistics, Sums
from emserve.numerics.parallel_analysis import Eigenvalues

# Shares of a column's variance. Below the first, float64 cannot keep the bound. Without the second, the rounding
# of a column that is mostly one value, such as a rare 0/1 answer, would exceed all its variance.
FLOOR_SHARES = (1e-6, 0.005)
SUITED_FLOOR = 0.01  # the largest share of a group's variance that a floor from all the groups may be
AT_FLOOR = 2.0  # times the floor: a converged run ends near it, not always on it
COLLAPSED = 0.25  # of one dimension of noise, which the data lacks and only the floor supplies
NAMED_COLUMNS = 10
FURTHER_EIGENVALUES = 5  # shown beyond those of the factors


def ledermann_bound(d: int, isotropic: bool) -> int:
    """The most factors that have no more parameters than the d (d + 1) / 2 entries of a covariance."""
    return d - 1 if isotropic else int(d + 0.5 - np.sqrt(2 * d + 0.25))


class FactorModel(Family, Rotatable, ImpliesCovariance):
    is_exploratory = True
    takes_prior_by_run = True
    prior_scales: Array | None = None  # s² of the noise variances
    variance_specs: Sequence[str] = ("noise_variances",)

    def __init__(
        self,
        variables: Sequence[Variable],
        k: int,
        isotropic: bool,
        rotation: Method | None = None,
        eigenvalues: Eigenvalues | None = None,
    ) -> None:
        """`eigenvalues` are those that chose k, for the summary."""
        d = len(variables)
        self.rotation = rotation
        self._eigenvalues = eigenvalues
        self._last_rotation = b"", np.eye(k)
        self.variables = variables
        self.n_components = k
        self.isotropic = isotropic
        self.scales = np.array([variable.scale for variable in variables])
        self.floor = np.clip([v.floor for v in variables], *np.outer(FLOOR_SHARES, self.scales**2))
        if isotropic:
            self.floor[:] = max(self.floor.min(), 1e-20 * self.scales.max() ** 2)
        centres = np.array([variable.centre for variable in variables])
        self.specs = {
            "mean": ParameterSpec((d,), "real", d, self.scales, centres, component_axes=()),
            "loadings": ParameterSpec(
                (d, k), "real", d * k - k * (k - 1) // 2, self.scales[:, None], component_axes=()
            ),
            "noise_variances": ParameterSpec((d,), "positive", 1 if isotropic else d, component_axes=()),
        }
        self.factor_names = [f"factor {number}" for number in range(k)]
        # [d, 1 + k] for the coefficients of each column's regression on (1, z).
        self.is_estimated = np.ones((d, 1 + k), bool)
        self.accelerator = FactorGradient(self.floor, isotropic)
        self.cost = Cost(2 * d + (k + 1) ** 2, d * (5 + k / 2) + 30 * k, 50_000 + d * (1_000 + 100 * k**2))

    def use_constraints(self, constrained: Mapping[str, Array], fixed: frozenset[str]) -> None:
        super().use_constraints(constrained, fixed)
        self.is_estimated[:, 0] &= "mean" not in fixed
        self.is_estimated[:, 1:] &= "loadings" not in fixed

    def pack(self, rows: Rows) -> list[WeightedBlock]:
        return compressed_blocks(rows.values.T, rows.weights)

    def initializer(self, rows: Rows) -> Initializer:
        return PrincipalComponents(rows, self.n_components, self.floor, self.isotropic)

    def project(self, parameters: Parameters) -> Parameters:
        noise = parameters["noise_variances"]
        if self.isotropic and (noise != noise[:, :1]).any():
            noise = noise.mean(axis=1, keepdims=True)
        return {**parameters, "noise_variances": np.maximum(noise, self.floor)}

    def with_independent_factors(self, parameters: Parameters) -> Parameters:
        """Those of the same density, with factors that are N(0, I)."""
        return parameters

    def implied_moments(self, parameters: Parameters) -> tuple[Array, Array]:
        parameters = self.with_independent_factors(parameters)
        loadings = parameters["loadings"][0]
        return parameters["mean"][0], loadings @ loadings.T + np.diag(parameters["noise_variances"][0])

    def to_own_factors(self, parameters: Parameters) -> Array:
        """[S, K + 1, K + 1] takes (1, z) from the principal axes, on which the E-step works, to the parameters' own."""
        axes = principal_axes(self.with_independent_factors(parameters))
        transform = np.tile(np.eye(self.n_components + 1), (len(axes), 1, 1))
        transform[:, 1:, 1:] = axes
        return transform

    def prepare(self, parameters: Parameters) -> Whitened:
        return Whitened(self.with_independent_factors(parameters))

    def e_step(self, prepared: Whitened, blocks: list[WeightedBlock]) -> Sums:
        parts = [FactorPosterior(prepared, block).sums() for block in blocks]
        return {name: sum(part[name] for part in parts) for name in parts[0]}

    def many_passes(self, families: Sequence[Any], rows: Sequence[Rows]) -> ManyPasses:
        return ManySamples(families, rows)

    def suits(self, rows: Rows) -> bool:
        variances = np.nanvar(rows.values[~np.isnan(rows.values).all(axis=1)], axis=1)
        return len(variances) == len(self.floor) and bool((self.floor <= SUITED_FLOOR * variances).all())

    def finalize_statistics(self, parameters: Parameters, sums: Sums) -> Statistics:
        """Back on the parameters' own axes, and with those parameters, from which the noise is measured."""
        size = self.n_components + 1
        axes = self.to_own_factors(parameters)
        moments = axes[:, None] @ sums["moments"] @ axes.mT[:, None]
        used = linalg.outer(self.is_estimated, self.is_estimated) & (moments[..., :1, :1] > 0)
        return {
            **{name: sums[name] for name in ("squares", "posterior_variance")},
            "factor_moments": axes @ sums["factor_moments"] @ axes.mT,
            "moments": moments,
            "solvers": linalg.inverse(np.where(used, moments, np.eye(size))) * used,
            "cross": sums["cross"] @ axes.mT,
            "coefficients": _coefficients(parameters),
            "noise": parameters["noise_variances"],
        }

    def _scatters(self, statistics: Statistics, coefficients: Array) -> Array:
        """[S, d] Σ E[(x − μ − Λz)²]."""
        noise = statistics["noise"]
        shift = (coefficients - statistics["coefficients"]) / np.sqrt(noise)[..., None]
        change = np.vecdot(shift, np.matvec(statistics["moments"], shift) - 2 * statistics["cross"])
        return noise * (statistics["squares"] + statistics["posterior_variance"] + change)

    def use_prior(self, prior: Prior) -> None:
        self.use_prior_constants({"scales": prior.variances_within(prior.rows.values, self.floor)})

    def prior_constants(self) -> dict[str, Array]:
        assert self.prior_scales is not None
        return {"scales": self.prior_scales.reshape(1, -1)}

    def use_prior_constants(self, constants: dict[str, Array]) -> None:
        self.prior_scales = constants["scales"]
        self.accelerator = FactorGradient(self.floor, self.isotropic, self.prior_scales)

    def log_prior(self, parameters: Parameters) -> Array:
        if self.prior_scales is None:
            return super().log_prior(parameters)
        return log_variance_prior(parameters["noise_variances"], self.prior_scales)

    def _likeliest_noise(self, statistics: Statistics, coefficients: Array) -> Array:
        """Without regard to the floor. A column that no row has keeps its value."""
        scatters = self._scatters(statistics, coefficients)
        counts = statistics["moments"][..., 0, 0]
        if self.prior_scales is not None:
            scatters = scatters + self.prior_scales
            counts = counts + 1
        if self.isotropic:
            scatters, counts = scatters.sum(axis=1, keepdims=True), counts.sum(axis=1, keepdims=True)
        return np.where(counts > 0, scatters / counts, statistics["noise"])

    def m_step(self, statistics: Statistics, previous: Parameters) -> Parameters:
        shift = (
            np.matvec(statistics["solvers"], statistics["cross"]) * np.sqrt(statistics["noise"])[..., None]
        )
        coefficients = statistics["coefficients"] + shift
        parameters = previous | {"mean": coefficients[..., 0], "loadings": coefficients[..., 1:]}
        return parameters | self.fit_variances(statistics, parameters)

    def fit_variances(self, statistics: Statistics, parameters: Parameters) -> Parameters:
        noise = self._likeliest_noise(statistics, _coefficients(parameters))
        return {"noise_variances": np.maximum(noise, self.floor)}

    def q_terms(self) -> dict[str, Array | int]:
        columns = 1 + np.arange(len(self.variables))
        return {"mean": columns, "loadings": columns[:, None], "noise_variances": len(columns) + 1 + columns}

    def objective_by_term(self, statistics: Statistics, parameters: Parameters) -> Array:
        """The factors' summand, and then each column's."""
        misfits = self._misfits(statistics, parameters)
        if self.prior_scales is not None:
            noise = parameters["noise_variances"]
            misfits += np.log(noise) + self.prior_scales / noise
        return np.column_stack([self.expected_log_factor_density(statistics, parameters), -misfits / 2])

    def symmetries(self, parameters: Parameters) -> list[Parameters]:
        """A small rotation in the plane of each two factors."""
        loadings = parameters["loadings"]
        units = np.eye(self.n_components)
        turns = (np.outer(a, b) - np.outer(b, a) for a, b in combinations(units, 2))
        return [{"loadings": loadings @ turn} for turn in turns]

    def _misfits(self, statistics: Statistics, parameters: Parameters) -> Array:
        """[S, d] −2 Σ E log p(x | z)."""
        noise = parameters["noise_variances"]
        counts = statistics["moments"][..., 0, 0]
        return (
            counts * (LOG_2PI + np.log(noise)) + self._scatters(statistics, _coefficients(parameters)) / noise
        )

    def expected_log_density(self, statistics: Statistics, parameters: Parameters) -> Array:
        misfit = self._misfits(statistics, parameters).sum(axis=1)
        return self.expected_log_factor_density(statistics, parameters) - misfit / 2

    def expected_log_factor_density(self, statistics: Statistics, parameters: Parameters) -> Array:
        """[S] Σ E log p(z)."""
        squares = linalg.diagonal(statistics["factor_moments"])
        return -(self.n_components * LOG_2PI * squares[:, 0] + squares[:, 1:].sum(axis=1)) / 2

    def degenerate(self, statistics: Statistics, parameters: Parameters) -> Array:
        """A Heywood case keeps ℓ bounded, so it is not degenerate. Columns that determine each other do not."""
        lacking = np.maximum(1 - self._likeliest_noise(statistics, _coefficients(parameters)) / self.floor, 0)
        if "noise_variances" in self.constrained:  # a column's own residuals are then not its estimate
            lacking = lacking * (parameters["noise_variances"] < AT_FLOOR * self.floor)
        return (lacking.sum(axis=1) > COLLAPSED) & ("noise_variances" not in self.fixed)

    def diagnose(self, statistics: Statistics, parameters: Parameters) -> list[Notice]:
        notices = []
        flat = np.flatnonzero(parameters["noise_variances"][0] < AT_FLOOR * self.floor)
        names = ", ".join(repr(self.variables[j].name) for j in flat[:NAMED_COLUMNS])
        if len(flat) > NAMED_COLUMNS:
            names += f" and {len(flat) - NAMED_COLUMNS} more"
        if len(flat) and "noise_variances" not in self.fixed:
            advice = "Use fewer factors, or leave out a column that is nearly a copy of another."
            if self.degenerate(statistics, parameters)[0]:
                advice = (
                    "The data has no noise there at all, which inflates the likelihood. Leave out "
                    "columns that are functions of each other, or use fewer factors."
                )
            detail = (
                f"The noise variance of {names} rests on its floor: the factors leave nothing unexplained."
            )
            notices.append(Notice("heywood_case", f"{detail} {advice}"))
        return notices

    def moment_probes(self, parameters: Parameters, n: int) -> Array:
        """[n] generic sums of the columns' means and covariances, in their own scales."""
        left, right, of_means = (
            np.random.default_rng(0).standard_normal((3, n, len(self.scales))) / self.scales
        )
        loadings = parameters["loadings"][0]
        covariance = parameters[COVARIANCE][0] if COVARIANCE in parameters else np.eye(self.n_components)
        means = parameters["mean"][0] + (loadings @ parameters[MEANS][0] if MEANS in parameters else 0)
        common = (left @ loadings @ covariance * (right @ loadings)).sum(axis=1)
        return np.asarray(common + (left * right) @ parameters["noise_variances"][0] + of_means @ means)

    def canonical_rotation(self, parameters: Parameters, given: Parameters) -> Parameters:
        """The principal axes, with each factor's largest standardised loading positive, unless `init` set the axes."""
        if "loadings" in given:
            return parameters
        loadings = parameters["loadings"]
        if "loadings" not in self.constrained:
            loadings = loadings @ principal_axes(parameters)
        largest = abs(loadings / self.scales[:, None]).argmax(axis=1, keepdims=True)
        return {**parameters, "loadings": loadings * np.copysign(1, np.take_along_axis(loadings, largest, 1))}

    def rotation_onto(self, parameters: Parameters, reference: Parameters) -> Array:
        """[S, K, K] that which brings the standardised loadings nearest to the reference's (Procrustes)."""
        ours, theirs = (each["loadings"] / self.scales[:, None] for each in (parameters, reference))
        left, _, right = np.linalg.svd(ours.mT @ theirs)
        return np.asarray(left @ right)

    def align(self, parameters: Parameters, reference: Parameters) -> Parameters:
        return {**parameters, "loadings": parameters["loadings"] @ self.rotation_onto(parameters, reference)}

    def parse(self, given: dict[str, Any]) -> Parameters:
        parameters = super().parse(given)
        varies = not all(variable.is_constant for variable in self.variables)
        if varies and "loadings" in parameters and not parameters["loadings"].any():
            raise bad_init("loadings", "are all 0, from where EM cannot move. Give others, or leave them out")
        return parameters

    def _rotation_matrix(self, parameters: Parameters) -> Array:
        """The parameters stay unrotated. What users see of the factors goes through this."""
        loadings = _standardised(parameters)
        key = loadings.tobytes()
        last = self._last_rotation
        if self.rotation and key != last[0]:
            last = self._last_rotation = key, rotation_matrix(loadings, self.rotation)
        return last[1]

    def infer(self, parameters: Parameters, rows: Rows) -> RowResults:
        model = self.prepare(parameters)
        posterior = FactorPosterior(model, weighted_block(rows.values.T, np.ones(len(rows))))
        return RowResults(
            scores=posterior.means[0] @ model.axes[0].T, log_density=posterior.log_densities()[0]
        )

    def infer_each(self, parameters: Parameters, rows: Rows) -> RowResults | None:
        if self.rotation:  # each model's takes a search
            return None
        model = self.prepare(parameters)
        ones = np.ones((len(rows), 1))
        block = WeightedBlock(ones, rows.values.T[:, None], np.ones((1, len(rows.values))), ones)
        posterior = FactorPosterior(model, block)
        scores = np.matvec(model.axes, posterior.means[:, 0])
        return RowResults(scores=scores, log_density=posterior.log_densities()[:, 0])

    def rotated_scores(self, parameters: Parameters, scores: Array) -> Array:
        return scores @ np.linalg.inv(self._rotation_matrix(parameters)).T if self.rotation else scores

    def mean_sums(self, parameters: Parameters, rows: Rows, results: RowResults) -> Array:
        parameters = self.with_independent_factors(parameters)
        variances = (parameters["loadings"] ** 2).sum(axis=-1) + parameters["noise_variances"]
        means = normal_means(self.variables, parameters["mean"], variances)
        return constant_mean_sums(self.variables, means, rows.weights[None])

    def impute(self, parameters: Parameters, rows: Rows) -> Array:
        """A missing cell has the variance λᵀ V λ + ψ, where V⁻¹ = I + Σ λ λᵀ / ψ over the row's observed cells."""
        centres = self.cell_centres(parameters, rows, None)
        if not is_transformed(self.variables).any():
            return centres
        loadings = self.prepare(parameters).loadings[0]
        products = linalg.outer(loadings, loadings)  # [d, K, K]
        precisions = np.eye(self.n_components) + np.tensordot(~np.isnan(rows.values.T), products, 1)
        explained = np.tensordot(linalg.inverse(precisions), products, ([1, 2], [1, 2]))
        return normal_means(self.variables, centres.T, (explained + 1) * parameters["noise_variances"]).T

    def cell_centres(self, parameters: Parameters, rows: Rows, classes: Array | None) -> Array:
        scores = self.infer(parameters, rows).scores
        assert scores is not None
        return parameters["mean"].T + parameters["loadings"][0] @ scores.T

    def draw_missing(self, parameters: Parameters, rows: Rows, rng: np.random.Generator) -> Array:
        def centres_of(values: Array) -> Array:
            return self.cell_centres(parameters, replace(rows, values=values), None)

        drawn = self.sample(parameters, len(rows), rng).values
        return centres_of(rows.values) + conditional_noise(drawn, rows.values, centres_of)

    def sample(self, parameters: Parameters, n: int, rng: np.random.Generator) -> Rows:
        parameters = self.with_independent_factors(parameters)
        common = parameters["loadings"][0] @ rng.standard_normal((self.n_components, n))
        noise = np.sqrt(parameters["noise_variances"]).T * rng.standard_normal(common.shape)
        return Rows(parameters["mean"].T + common + noise, np.ones(n))

    def describe_rotation(self, parameters: Parameters) -> dict[str, Any] | None:
        if not self.rotation:
            return None
        matrix = self._rotation_matrix(parameters)
        return {
            "method": self.rotation,
            "loadings": (_standardised(parameters) @ matrix).tolist(),
            "factor_correlations": correlations(matrix).tolist(),
        }

    def named_arrays(self) -> list[NamedArray]:
        return [
            self.named_array("mean", "column"),
            self.named_array("loadings", "column", factor=self.factor_names),
            self.named_array("noise_variances", "column"),
        ]

    def derived_arrays(self) -> list[NamedArray]:
        return [self.named_array("reliability", factor=self.factor_names)]

    def derived_figures(self, parameters: Parameters) -> dict[str, Any]:
        """McDonald's ω: each factor's share of the variance of the columns' sum."""
        explained = parameters["loadings"][0].sum(axis=0) ** 2
        return {"reliability": (explained / (explained.sum() + parameters["noise_variances"].sum())).tolist()}

    def tables(self, parameters: Parameters) -> list[dict[str, Any]]:
        loadings, noise = parameters["loadings"][0], parameters["noise_variances"][0]
        variances = np.vecdot(loadings, loadings) + noise
        matrix = self._rotation_matrix(parameters)
        standardised = _standardised(parameters)
        factors = self.factor_names
        by_column = np.column_stack(
            [standardised @ matrix, 1 - noise / variances, noise / variances]
        ).tolist()
        # One noise variance ties the model to the data's units, so its shares are of the total in those units.
        shares = (
            explained(loadings, matrix) / variances.sum()
            if self.isotropic
            else explained(standardised, matrix) / len(noise)
        )
        by_factor = np.column_stack([shares, shares.cumsum()]).tolist()
        tables = [
            {
                "title": "Standardised loadings" + (f" ({self.rotation})" if self.rotation else ""),
                "columns": ["column", *factors, "communality", "uniqueness"],
                "rows": [[v.name, *row] for v, row in zip(self.variables, by_column, strict=True)],
            },
            {
                "title": "Variance explained",
                "columns": ["factor", "share", "cumulative share"],
                "rows": [[name, *row] for name, row in zip(factors, by_factor, strict=True)],
            },
        ]
        if eigenvalues := self._eigenvalues:
            pairs = list(zip(eigenvalues.observed, eigenvalues.by_chance, strict=True))
            shown = pairs[: self.n_components + FURTHER_EIGENVALUES]
            tables.append(
                {
                    "title": "Parallel analysis of the eigenvalues",
                    "columns": ["number", "eigenvalue", "by chance"],
                    "rows": [[str(number), *pair] for number, pair in enumerate(shown, 1)],
                }
            )
        if self.rotation in ("promax", "oblimin"):
            rows = [[name, *row] for name, row in zip(factors, correlations(matrix).tolist(), strict=True)]
            tables.append({"title": "Factor correlations", "columns": ["factor", *factors], "rows": rows})
        return tables


def _standardised(parameters: Parameters) -> Array:
    """[d, K] one run's correlations between columns and factors."""
    loadings = parameters["loadings"][0]
    return loadings / np.sqrt(np.vecdot(loadings, loadings) + parameters["noise_variances"][0])[:, None]


def _coefficients(parameters: Parameters) -> Array:
    """[S, d, K + 1] of each column's regression on (1, z)."""
    return np.concatenate([parameters["mean"][..., None], parameters["loadings"]], axis=-1)
