"""Gaussian components:  x | k ~ N(μ_k, Σ_k),  with Σ_k in one of the 14 structures and above a floor."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.special import ndtr

from emserve.distributions.gaussian import e_step
from emserve.distributions.gaussian.covariance_structures import Structure, expected_log_density
from emserve.distributions.gaussian.linear_forms import normal_form
from emserve.distributions.gaussian.prior import NormalPrior
from emserve.em.axes import NamedArray
from emserve.em.component import Accumulate, Component
from emserve.em.conditioning import conditional_noise
from emserve.em.data import Rows, Variable
from emserve.em.many_densities import Broadcast, Linear, ManyDensities
from emserve.em.means import mixed_mean, normal_means
from emserve.em.model import Cost
from emserve.em.parameters import ParameterSpec, parse_parameter, parse_parameters
from emserve.em.prior import NeedsPrior, Prior
from emserve.errors import Notice
from emserve.numerics import linalg
from emserve.numerics.arrays import Array, Parameters, Statistics, Sums

# A column with a smaller share of its own variance is, to float64, a function of the others.
SINGULAR = 1e-11
_PROJECTION_ROUNDS = 20
# A small cluster is plainly there if it has so many rows, and lies so many widths from every large one.
FEWEST_ISOLATED, ISOLATION = 3, 4.0
# With more covariance parameters for each row, overfitting locks every row into the component where it starts.
MOST_PARAMETERS_PER_ROW = 3
NEAR_FLOOR = 0.499  # of floor / (floor + variance)


class MultivariateNormal(Component):
    """`covariance_name` is "variances" [K, d] or "covariances" [K, d, d], as the structure needs."""

    prior: NormalPrior | None = None
    takes_prior_by_run = True
    warns_only_if_degenerate = True

    def __init__(self, variables: Sequence[Variable], k: int, structure: Structure) -> None:
        d = len(variables)
        self.variables = variables
        self.n_components = k
        self.structure = structure
        self.floor = np.array([variable.floor for variable in variables])
        self.scales = np.array([variable.scale for variable in variables])
        centres = np.array([variable.centre for variable in variables])
        n_free = structure.n_parameters(k, d)
        self.covariance_name = "variances" if structure.diagonal else "covariances"
        self._covariance_specs = {
            "covariances": ParameterSpec((k, d, d), "covariance", n_free, self.scales),
            "variances": ParameterSpec((k, d), "positive", n_free),
        }
        self.specs = {
            "means": ParameterSpec((k, d), "real", k * d, self.scales, centres),
            self.covariance_name: self._covariance_specs[self.covariance_name],
        }
        self.variance_specs = [self.covariance_name]
        if not structure.diagonal:
            self.quadratic_spec = "means"
            self.covariance_spec = "covariances"
        features = 2 * d if structure.diagonal else d * (d + 3) / 2
        centred = not structure.diagonal and e_step.has_too_many_features(k, d)
        width, row = (k * d, k * d * (2 + d / 12)) if centred else (features, features * (0.7 + k / 8))
        if not structure.diagonal and (n_missing := sum(variable.missing_share for variable in variables)):
            # Missing cells add hundreds of short calls to a block, which hold the GIL: larger blocks dilute them.
            width = width / 2.5
            row = row + 20 * k * n_missing * (1 + n_missing)
        step = 2_000 + k * (20 * d if structure.diagonal else 2_000 + 60 * d**2 + d**3)
        self.cost = Cost(width, row, step + k * d * (1_000 + d**3 / 4) * (structure.code in ("EVE", "VVE")))
        self._rows_needed = structure.rows_needed(d)
        self.fewest_rows = k * self._rows_needed
        if structure.code[2] == "V" and self._rows_needed:
            self.fewest_rows_to_rank = max(n_free // MOST_PARAMETERS_PER_ROW, self.fewest_rows)

    def use_constraints(self, constrained: Mapping[str, Array], fixed: frozenset[str]) -> None:
        super().use_constraints(constrained, fixed)
        if self.covariance_name in fixed:
            self._rows_needed = 0
            self.fewest_rows = 0

    @property
    def dependent_places(self) -> list[list[int]] | None:
        return [] if self.structure.diagonal else None

    def pack(self, rows: Rows) -> e_step.NormalBlock:
        return e_step.pack(self.cells(rows), self.structure.diagonal)

    def embed(self, rows: Rows) -> Array:
        # A spherical covariance is spherical in the data's own units, so all columns then share a scale.
        scales = self.scales.max() if self.structure.code[1] == "I" else self.scales[:, None]
        return np.nan_to_num((rows.values - [[variable.mean] for variable in self.variables]) / scales)

    def pooled_estimate(self) -> Parameters:
        shape = self.specs["means"].shape
        variances = np.maximum(self.scales**2, 2 * self.floor)
        if self.structure.code[1] == "I":
            variances[:] = variances.max()
        variances = np.broadcast_to(variances, (1, *shape))
        return {
            "means": np.broadcast_to([variable.mean for variable in self.variables], (1, *shape)),
            self.covariance_name: variances if self.structure.diagonal else linalg.from_diagonal(variances),
        }

    def project(self, parameters: Parameters) -> Parameters:
        """The structure's best fit to data that had these very covariances."""
        given = covariances = parameters[self.covariance_name]
        counts = np.ones(given.shape[: 3 if self.structure.diagonal else 2])
        for _ in range(_PROJECTION_ROUNDS):
            before = covariances
            covariances = self.structure.estimate(counts, given, covariances, self.floor)[0]
            if np.allclose(covariances, before, rtol=1e-12, atol=0):
                break
        return {"means": parameters["means"], self.covariance_name: covariances}

    def prepare(self, parameters: Parameters, offsets: Array) -> e_step.Prepared:
        return e_step.prepare(parameters["means"], parameters[self.covariance_name], offsets)

    def log_density(self, prepared: e_step.Prepared, block: e_step.NormalBlock) -> tuple[Array, Accumulate]:
        evaluation = e_step.Evaluation(prepared, block)

        def accumulate(responsibilities: Array) -> Sums:
            sums = evaluation.moments(responsibilities)
            return sums if self.structure.diagonal else {**sums, "sizes": sums["counts"]}

        return evaluation.log_densities(), accumulate

    def cells(self, rows: Rows) -> Array:
        return rows.values

    def many_densities(self, rows: Rows, n_sets: int) -> ManyDensities:
        form = normal_form(self.cells(rows), n_sets, self.structure.diagonal, ("means", self.covariance_name))
        return Linear(self, form) if form else self._on_own_rows(rows, n_sets, lambda block: block)

    def _on_own_rows(
        self, rows: Rows, n_sets: int, block_of: Callable[[e_step.NormalBlock], Any]
    ) -> ManyDensities:
        if np.isnan(cells := self.cells(rows)).any():
            return super().many_densities(rows, n_sets)
        return Broadcast.of_arrays(
            self, lambda x: block_of(e_step.NormalBlock(x, None, None)), [cells], n_sets
        )

    def finalize_statistics(self, parameters: Parameters, sums: Sums) -> Statistics:
        return {"sizes": sums["sizes"], **e_step.finalize_statistics(parameters["means"], sums)}

    def pool_statistics(self, statistics: Statistics, earlier: Statistics) -> Statistics:
        return e_step.pool_statistics(statistics, earlier)

    def effective_counts(self, statistics: Statistics) -> Array:
        """What the scatters are averaged over."""
        return statistics["counts"]

    def use_prior(self, prior: Prior) -> None:
        self.prior = NormalPrior.of(prior, self.n_components, self.floor, self.structure.diagonal)

    def prior_constants(self) -> dict[str, Array]:
        assert self.prior is not None
        return {"scatter": self.prior.scatter[None, None], "mean": np.reshape(self.prior.mean, (1, 1, -1))}

    def use_prior_constants(self, constants: dict[str, Array]) -> None:
        assert self.prior is not None
        self.prior = replace(self.prior, scatter=constants["scatter"], mean=constants["mean"])

    def log_prior(self, parameters: Parameters) -> Array:
        if self.prior is None:
            return super().log_prior(parameters)
        return self.prior.log_density(parameters["means"], parameters[self.covariance_name])

    def m_step(self, statistics: Statistics, previous: Parameters) -> Parameters:
        means = statistics["centres"]
        if "means" in self.fixed:
            means = previous["means"]
        elif self.prior:
            means = self.prior.mode_of_means(statistics["counts"], means)
        return {"means": means} | self.fit_variances(statistics, previous | {"means": means})

    def quadratic(self, statistics: Statistics, parameters: Parameters) -> tuple[Array, Array]:
        counts, best = statistics["counts"], statistics["centres"]
        if self.prior:
            best = self.prior.mode_of_means(counts, best)
            counts = counts + self.prior.shrinkage
        curvature = counts[..., None, None] * linalg.inverse(parameters["covariances"])
        return np.matvec(curvature, best - parameters["means"]), curvature

    def covariance_sums(self, statistics: Statistics, parameters: Parameters) -> tuple[Array, Array]:
        means = parameters["means"]
        counts = self.effective_counts(statistics)
        scatters = e_step.scatters_about(statistics, means)
        if self.prior:
            return counts + self.prior.count, scatters + self.prior.scatters_about(means)
        return counts, scatters

    def fit_variances(self, statistics: Statistics, parameters: Parameters) -> Parameters:
        counts, scatters = self.covariance_sums(statistics, parameters)
        covariances = parameters[self.covariance_name]
        if self.covariance_name not in self.fixed:
            covariances = self.structure.m_step(counts, scatters, covariances, self.floor)
        return {self.covariance_name: covariances}

    def q_terms(self) -> dict[str, Array | int]:
        k, d = self.specs["means"].shape
        if self.structure.diagonal:
            cells = np.arange(k * d).reshape(k, d)
            return {"means": 1 + cells, "variances": 1 + k * d + cells}
        classes = np.arange(k)[:, None]
        return {"means": 1 + classes, "covariances": 1 + k + classes[..., None]}

    def expected_log_density(self, statistics: Statistics, parameters: Parameters) -> Array:
        scatters = e_step.scatters_about(statistics, parameters["means"])
        return expected_log_density(
            self.effective_counts(statistics), scatters, parameters[self.covariance_name]
        )

    def _collapses(self, statistics: Statistics, parameters: Parameters) -> tuple[Array, Array]:
        """[S, K] twice: on the floor or singular; too few rows for a covariance of its own."""
        sizes = statistics["sizes"]
        covariances = parameters[self.covariance_name]
        if self.covariance_name in self.fixed:
            return np.zeros(sizes.shape, dtype=bool), np.zeros(sizes.shape, dtype=bool)
        scatters = e_step.scatters_about(statistics, parameters["means"])
        counts = self.effective_counts(statistics)
        # A constant column rests on its floor in every component alike, which is no collapse.
        lift = np.where([variable.is_constant for variable in self.variables], 2 * self.floor, 0)
        if lift.any():
            scatters = scatters + (
                counts * lift if self.structure.diagonal else counts[..., None, None] * np.diag(lift)
            )
        singular = self.structure.estimate(counts, scatters, covariances, self.floor)[1]
        too_few_rows = np.round(sizes) < self._rows_needed
        if (constrained := self.constrained.get(self.covariance_name)) is not None:
            # Such a class's own scatter is not its estimate.
            constrained = constrained.reshape(self.n_components, -1)
            at_floor = linalg.floor_shares(self.covariances(parameters), self.floor)[0][..., -1] > NEAR_FLOOR
            singular = np.where(constrained.any(axis=1), at_floor, singular)
            too_few_rows &= ~constrained.all(axis=1)
        if not self.structure.diagonal:
            singular |= linalg.unexplained_shares(covariances).min(axis=-1) < SINGULAR
        return (
            (singular & ~too_few_rows, np.zeros_like(too_few_rows))
            if self.prior
            else (singular, too_few_rows)
        )

    def degenerate(self, statistics: Statistics, parameters: Parameters) -> Array:
        singular, too_few_rows = self._collapses(statistics, parameters)
        return np.asarray((singular | too_few_rows).any(axis=1))

    def isolated_size(self, statistics: Statistics, parameters: Parameters) -> Array:
        sizes = statistics["sizes"]
        means = parameters["means"]
        small = np.round(sizes) < self._rows_needed
        sizes = np.where(small & (np.round(sizes) >= FEWEST_ISOLATED), sizes, np.inf)
        if not np.isfinite(sizes).any():
            return sizes[:, 0]
        # Along the line that best separates small k from large j, in units of j's width: [S, j, k].
        covariances = self.covariances(parameters)
        gaps = means[:, None] - means[:, :, None]
        lines = gaps @ linalg.inverse(covariances)
        squares = np.vecdot(lines, gaps)
        widths = np.sqrt(np.vecdot(lines.swapaxes(1, 2) @ covariances, lines.swapaxes(1, 2)).mT / squares)
        by_chance = 4 * len(self.variables) / sizes[:, None]  # of the mean of a few rows, in many dimensions
        apart = squares - by_chance > (ISOLATION * (1 + widths)) ** 2
        isolated = (apart | small[..., None]).all(axis=1) & ~small.all(axis=1, keepdims=True)
        return np.where(isolated, sizes, np.inf).min(axis=1)

    def diagnose(self, statistics: Statistics, parameters: Parameters) -> list[Notice]:
        singular, too_few_rows = (flags[0] for flags in self._collapses(statistics, parameters))
        notices: list[Notice] = []
        for k in np.flatnonzero(singular):
            columns = self._singular_columns(parameters[self.covariance_name][0, k])
            notices.append(
                NeedsPrior(
                    "degenerate_component",
                    f"Component {k} has collapsed in {columns}: its variance rests on the floor that the "
                    "data's precision sets, which inflates the likelihood. Look for repeated values, or use "
                    "fewer components or a shared covariance.",
                )
            )
        for k in np.flatnonzero(too_few_rows & ~singular):
            notices.append(
                NeedsPrior(
                    "degenerate_component",
                    f"Component {k} estimates its own covariance from {statistics['sizes'][0, k]:.1f} rows, "
                    f"and needs {self._rows_needed}. Use fewer components, or "
                    "the covariance 'tied'.",
                )
            )
        return notices

    def _singular_columns(self, covariance: Array) -> str:
        """Names the columns that make up the direction in which a component is nearest the floor."""
        if self.structure.diagonal:
            parts = self.floor / covariance
        else:
            floor = np.maximum(self.floor, SINGULAR * linalg.diagonal(covariance))
            parts = (
                linalg.eigh(np.nan_to_num(linalg.inverse(covariance) * np.sqrt(np.outer(floor, floor))))[1][
                    :, -1
                ]
                ** 2
            )
        names = [repr(self.variables[j].name) for j in np.flatnonzero(parts >= 0.2 * parts.max()).tolist()]
        return f"column {names[0]}" if len(names) == 1 else f"columns {', '.join(names)}"

    def covariances(self, parameters: Parameters) -> Array:
        """[S, K, d, d] whatever the structure."""
        covariances = parameters[self.covariance_name]
        return linalg.from_diagonal(covariances) if self.structure.diagonal else covariances

    @property
    def public_names(self) -> list[str]:
        return ["means", "variances", "covariances"]

    def named_arrays(self) -> list[NamedArray]:
        arrays = [self.named_array(name, "component", "column") for name in ("means", "variances")]
        if not self.structure.diagonal:
            arrays.append(self.named_array("covariances", "component", "column", "other_column"))
        return arrays

    def export(self, parameters: Parameters) -> dict[str, Any]:
        covariances = parameters[self.covariance_name][0]
        return {
            "means": (parameters["means"][0] + self.specs["means"].offset).tolist(),
            "variances": (covariances if self.structure.diagonal else linalg.diagonal(covariances)).tolist(),
            "covariances": None if self.structure.diagonal else covariances.tolist(),
        }

    def parse(self, given: dict[str, Any]) -> Parameters:
        parameters = parse_parameters({"means": self.specs["means"]}, given)
        for name, spec in self._covariance_specs.items():
            if given.get(name) is not None:
                covariances = parse_parameter(name, spec, given[name])
                if name != self.covariance_name:
                    covariances = (
                        linalg.diagonal(covariances)
                        if self.structure.diagonal
                        else linalg.from_diagonal(covariances)
                    )
                return {**parameters, self.covariance_name: covariances}
        return parameters

    def _missing_cells(
        self, parameters: Parameters, block: e_step.NormalBlock
    ) -> Iterator[tuple[Array, Array, Array]]:
        no_offsets = np.zeros((1, self.n_components))
        prepared = e_step.prepare(parameters["means"], parameters[self.covariance_name], no_offsets)
        return e_step.Evaluation(prepared, block).missing_cells()

    def class_means(self, parameters: Parameters) -> Array:
        variances = parameters[self.covariance_name][0]
        if not self.structure.diagonal:
            variances = linalg.diagonal(variances)
        return normal_means(self.variables, parameters["means"][0], variances)

    def impute(self, parameters: Parameters, block: e_step.NormalBlock, probabilities: Array) -> Array:
        if block.missing is None:  # no cell says anything of another
            return super().impute(parameters, block, probabilities)
        imputed = np.zeros(block.filled.shape)
        for column, (rows, centres, variances) in enumerate(self._missing_cells(parameters, block)):
            variable = self.variables[column]
            means = normal_means([variable], centres, variances)
            imputed[column, rows] = mixed_mean(variable, means, probabilities[:, rows])
        return imputed

    def cell_centres(self, parameters: Parameters, block: e_step.NormalBlock, classes: Array) -> Array:
        found = parameters["means"][0, classes].T
        if block.missing is not None:
            for column, (rows, centres, _) in enumerate(self._missing_cells(parameters, block)):
                found[column, rows] = centres[classes[rows], np.arange(len(rows))]
        return found

    def sample(self, parameters: Parameters, components: Array, rng: np.random.Generator) -> Array:
        values = rng.standard_normal((len(self.variables), len(components)))
        for k, covariance in enumerate(parameters[self.covariance_name][0]):
            noise = values[:, components == k]
            noise = (
                np.sqrt(covariance)[:, None] * noise
                if self.structure.diagonal
                else linalg.cholesky(covariance) @ noise
            )
            values[:, components == k] = noise + parameters["means"][0, k, :, None]
        return values

    def draw_missing(
        self, parameters: Parameters, rows: Rows, components: Array, rng: np.random.Generator
    ) -> Array:
        centres, noise = self._conditional_draw(parameters, rows.values, components, rng)
        return centres + noise

    def _conditional_draw(
        self, parameters: Parameters, values: Array, components: Array, rng: np.random.Generator
    ) -> tuple[Array, Array]:
        """[d, n] twice: the missing cells' centres, and normal noise about them."""

        def centres_of(cells: Array) -> Array:
            block = e_step.pack(cells, self.structure.diagonal)
            return MultivariateNormal.cell_centres(self, parameters, block, components)

        drawn = MultivariateNormal.sample(self, parameters, components, rng)
        return centres_of(values), conditional_noise(drawn, values, centres_of)

    def standard_scores(self, parameters: Parameters, column: int, values: Array) -> Array:
        deviations = np.sqrt(self.covariances(parameters)[0, :, column, column, None])
        return (values - parameters["means"][0, :, column, None]) / deviations

    def cdf(self, parameters: Parameters, column: int, values: Array) -> Array:
        return ndtr(self.standard_scores(parameters, column, values))

    def component_means(self, parameters: Parameters) -> Array:
        return parameters["means"][0]
