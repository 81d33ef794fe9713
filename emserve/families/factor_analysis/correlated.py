"""Factors with a covariance, and perhaps means, of their own:  z ~ N(ν, Φ).

With Φ = L Lᵀ and z = ν + L u, this is a model of independent factors u with the mean μ + Λν and the loadings ΛL,
so the E-step is the same. The factors' origin and units are free here. Constraints set them, as on Φ's diagonal.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from emserve.em.axes import NamedArray
from emserve.em.constraints.selection import Constraint
from emserve.em.data import Rows, Variable
from emserve.em.parameters import ParameterSpec, placeholder
from emserve.errors import Notice
from emserve.families.factor_analysis.gradient import CorrelatedGradient
from emserve.families.factor_analysis.initialization import ColumnsOfFactors, PrincipalComponents
from emserve.families.factor_analysis.model import FactorModel
from emserve.model.factor_scale import COVARIANCE, MEANS, StandardScaleInitializer, standard_scale
from emserve.model.family import Initializer
from emserve.model.results import RowResults
from emserve.numerics import linalg
from emserve.numerics.arrays import LOG_2PI, Array, Parameters, Statistics, batch_size

SINGULAR = 5e-3  # the share of a factor's variance that the others leave unexplained


class CorrelatedFactors(FactorModel):
    is_exploratory = False

    def __init__(
        self,
        variables: Sequence[Variable],
        k: int,
        isotropic: bool,
        factors: Mapping[str, Sequence[str]] | None,
        has_means: bool = False,
    ) -> None:
        """`factors` gives each one's columns, in a confirmatory model. Its other loadings are 0."""
        super().__init__(variables, k, isotropic)
        self.factors = factors
        self.pattern = np.ones((len(variables), k), bool)  # which loadings are estimated
        if factors:
            self.factor_names = list(factors)
            self.pattern = np.array([[v.name in own for own in factors.values()] for v in variables])
        self.is_estimated[:, 1:] &= self.pattern
        self.specs["loadings"] = replace(self.specs["loadings"], n_free=int(self.pattern.sum()))
        self.specs[COVARIANCE] = ParameterSpec(
            (k, k), "covariance", k * (k + 1) // 2, np.ones(k), component_axes=()
        )
        if has_means:
            self.specs[MEANS] = ParameterSpec((k,), "real", k, component_axes=())
        self.variance_specs = (*self.variance_specs, COVARIANCE)
        self.accelerator = CorrelatedGradient(self.floor, isotropic, None, self.pattern)

    def standard_scale(self) -> tuple[list[Constraint], list[Constraint]]:
        on_means, on_covariance = standard_scale(self.factor_names, uncorrelated=not self.factors)
        return on_means if MEANS in self.specs else [], on_covariance

    @property
    def n_parameters(self) -> int:
        return super().n_parameters - len(self.symmetries(placeholder(self.specs)))

    def symmetries(self, parameters: Parameters) -> list[Parameters]:
        """The factors become (I + E) z, for each E with a single 1 that keeps the zeros. Their origin moves too."""
        k = self.n_components
        loadings = parameters["loadings"]
        changes = []
        units = np.eye(k)
        for E in linalg.from_diagonal(units) if self.factors else np.eye(k * k).reshape(-1, k, k):
            change = {"loadings": -loadings @ E, COVARIANCE: 2 * linalg.symmetric(E @ parameters[COVARIANCE])}
            changes.append(change | ({MEANS: parameters[MEANS] @ E.T} if MEANS in self.specs else {}))
        if MEANS in self.specs:
            changes += [{MEANS: unit[None], "mean": -loadings @ unit} for unit in units]
        return changes

    def _means(self, parameters: Parameters) -> Array:
        """[S, K] ν."""
        return parameters.get(MEANS, np.zeros((batch_size(parameters), self.n_components)))

    def with_independent_factors(self, parameters: Parameters) -> Parameters:
        loadings = parameters["loadings"]
        return {
            "mean": parameters["mean"] + np.matvec(loadings, self._means(parameters)),
            "loadings": loadings @ linalg.cholesky(parameters[COVARIANCE]),
            "noise_variances": parameters["noise_variances"],
        }

    def to_own_factors(self, parameters: Parameters) -> Array:
        transform = super().to_own_factors(parameters)
        transform[:, 1:, 0] = self._means(parameters)
        transform[:, 1:, 1:] = linalg.cholesky(parameters[COVARIANCE]) @ transform[:, 1:, 1:]
        return transform

    # Fitting

    def initializer(self, rows: Rows) -> Initializer:
        arguments = rows, self.n_components, self.floor, self.isotropic
        inner = (
            ColumnsOfFactors(*arguments, self.pattern) if self.factors else PrincipalComponents(*arguments)
        )
        return StandardScaleInitializer(inner, self.specs)

    def use_prior_constants(self, constants: dict[str, Array]) -> None:
        super().use_prior_constants(constants)
        self.accelerator = CorrelatedGradient(self.floor, self.isotropic, self.prior_scales, self.pattern)

    def project(self, parameters: Parameters) -> Parameters:
        return super().project(parameters) | {"loadings": np.where(self.pattern, parameters["loadings"], 0)}

    def _factor_scatter(self, statistics: Statistics, parameters: Parameters) -> Array:
        """[S, K, K] Σ E[(z − ν)(z − ν)ᵀ]."""
        means = self._means(parameters)
        identity = np.broadcast_to(np.eye(self.n_components), (*means.shape, self.n_components))
        centring = np.concatenate([-means[..., None], identity], axis=-1)
        return centring @ statistics["factor_moments"] @ centring.mT

    def expected_log_factor_density(self, statistics: Statistics, parameters: Parameters) -> Array:
        whitening, log_determinant = linalg.whitening(parameters[COVARIANCE])
        squares = (whitening @ self._factor_scatter(statistics, parameters) * whitening).sum(axis=(1, 2))
        n = statistics["factor_moments"][:, 0, 0]
        return -(n * (self.n_components * LOG_2PI + log_determinant) + squares) / 2

    def m_step(self, statistics: Statistics, previous: Parameters) -> Parameters:
        if MEANS in self.specs and MEANS not in self.fixed:
            totals = statistics["factor_moments"][:, 0]
            previous = previous | {MEANS: totals[:, 1:] / totals[:, :1]}
        return super().m_step(statistics, previous)

    def fit_variances(self, statistics: Statistics, parameters: Parameters) -> Parameters:
        covariance = self._factor_scatter(statistics, parameters) / statistics["factor_moments"][:, :1, :1]
        return super().fit_variances(statistics, parameters) | {COVARIANCE: linalg.symmetric(covariance)}

    def q_terms(self) -> dict[str, Array | int]:
        return super().q_terms() | {COVARIANCE: len(self.variables) + 1}

    # What users see

    def _with_signs(self, parameters: Parameters, agreement: Array) -> Parameters:
        """Each factor whose `agreement` [S, K] is negative turned round."""
        signs = np.where(agreement < 0, -1.0, 1.0)
        turned = {
            "loadings": parameters["loadings"] * signs[:, None] + 0.0,  # so that no 0 is shown as −0
            COVARIANCE: parameters[COVARIANCE] * linalg.outer(signs, signs) + 0.0,
        }
        return parameters | turned | ({MEANS: parameters[MEANS] * signs} if MEANS in self.specs else {})

    def canonical_rotation(self, parameters: Parameters, given: Parameters) -> Parameters:
        """Each factor's loadings sum to a positive number."""
        return self._with_signs(parameters, parameters["loadings"].sum(axis=1))

    def align(self, parameters: Parameters, reference: Parameters) -> Parameters:
        """Confirmatory factors can only turn round. Others rotate, with their covariance and means."""
        if not self.factors:
            turn = self.rotation_onto(parameters, reference)
            return parameters | {
                "loadings": parameters["loadings"] @ turn,
                COVARIANCE: turn.mT @ parameters[COVARIANCE] @ turn,
                MEANS: np.vecmat(parameters[MEANS], turn),
            }
        products = parameters["loadings"] * reference["loadings"] / self.scales[:, None] ** 2
        return self._with_signs(parameters, products.sum(axis=1))

    def diagnose(self, statistics: Statistics, parameters: Parameters) -> list[Notice]:
        notices = super().diagnose(statistics, parameters)
        shares = 1 / linalg.diagonal(linalg.inverse(self._correlations(parameters)))
        if len(explained := np.flatnonzero(~(shares > SINGULAR))) and COVARIANCE not in self.fixed:
            names = ", ".join(repr(self.factor_names[k]) for k in explained)
            detail = (
                f"The factors {names} are all but perfectly correlated, so the data does not tell them apart. "
                "Merge them, or give them other columns."
            )
            notices.append(Notice("parameter_on_boundary", detail))
        return notices

    def _correlations(self, parameters: Parameters) -> Array:
        deviations = np.sqrt(np.diag(parameters[COVARIANCE][0]))
        return np.asarray(parameters[COVARIANCE][0] / np.outer(deviations, deviations))

    def _covariance(self, parameters: Parameters) -> Array:
        """[d, d] of the columns."""
        loadings = parameters["loadings"][0]
        return np.asarray(
            loadings @ parameters[COVARIANCE][0] @ loadings.T + np.diag(parameters["noise_variances"][0])
        )

    def infer(self, parameters: Parameters, rows: Rows) -> RowResults:
        results = super().infer(parameters, rows)
        assert results.scores is not None
        root = linalg.cholesky(parameters[COVARIANCE])[0]
        return replace(results, scores=self._means(parameters) + results.scores @ root.T)

    def infer_each(self, parameters: Parameters, rows: Rows) -> RowResults | None:
        return None

    def named_arrays(self) -> list[NamedArray]:
        names = self.factor_names
        means = [self.named_array(MEANS, factor=names)] if MEANS in self.specs else []
        zeros = frozenset((self.variables[j].name, names[k]) for j, k in np.argwhere(~self.pattern))
        return [
            *(
                replace(array, structural_zeros=zeros) if array.parameter == "loadings" else array
                for array in super().named_arrays()
            ),
            self.named_array(COVARIANCE, factor=names, other_factor=names),
            *means,
        ]

    def derived_figures(self, parameters: Parameters) -> dict[str, Any]:
        """McDonald's ω: each factor's share of the variance of the sum of its own columns."""
        explained = parameters["loadings"][0].sum(axis=0) ** 2 * np.diag(parameters[COVARIANCE][0])
        totals = np.vecdot(self.pattern.T @ self._covariance(parameters), self.pattern.T)
        return {"reliability": (explained / totals).tolist()}

    def tables(self, parameters: Parameters) -> list[dict[str, Any]]:
        names = self.factor_names
        variances = np.diag(self._covariance(parameters))
        loadings = parameters["loadings"][0] * np.sqrt(
            np.diag(parameters[COVARIANCE][0]) / variances[:, None]
        )
        uniqueness = parameters["noise_variances"][0] / variances
        by_column = [
            [variable.name, *np.where(estimated, own, np.array(None)).tolist(), 1 - share, share]
            for variable, own, estimated, share in zip(
                self.variables, loadings, self.pattern, uniqueness.tolist(), strict=True
            )
        ]
        reliabilities = self.derived_figures(parameters)["reliability"]
        by_factor = zip(names, self._correlations(parameters).tolist(), reliabilities, strict=True)
        return [
            {
                "title": "Standardised loadings",
                "columns": ["column", *names, "communality", "uniqueness"],
                "rows": by_column,
            },
            {
                "title": "Factor correlations and reliability",
                "columns": ["factor", *names, "reliability (omega)"],
                "rows": [[name, *correlations, reliability] for name, correlations, reliability in by_factor],
            },
        ]
