"""The likelihood of a factor model over (μ, Λ, s), with Ψ = floor + s², where a Heywood case is a plain optimum."""

import numpy as np

from emserve.em.acceleration.lbfgs import Gradient, Lbfgs
from emserve.model.factor_scale import COVARIANCE, MEANS
from emserve.numerics import linalg
from emserve.numerics.arrays import Array, Parameters, Statistics

# The information on s vanishes with s, though the curvature of ℓ does not. This stands in for it.
BOUNDARY_CURVATURE = 0.3


class FactorGradient(Lbfgs):
    n_pairs = 8

    def __init__(self, floor: Array, isotropic: bool, prior_scales: Array | None = None) -> None:
        self._prior_scales = prior_scales
        self._floor = floor
        self._isotropic = isotropic

    def _pooled(self, by_column: Array) -> Array:
        """Columns with one noise variance move together."""
        return (
            by_column.mean(axis=1, keepdims=True).repeat(len(self._floor), 1)
            if self._isotropic
            else by_column
        )

    def gradient(self, statistics: Statistics, parameters: Parameters) -> Gradient:
        loadings, noise = parameters["loadings"], parameters["noise_variances"]
        counts = statistics["moments"][..., 0, 0]
        roots = np.sqrt(np.maximum(noise - self._floor, 0))
        # Σ (Σ_oo⁻¹)_jj over the rows.
        precisions = np.maximum(counts - statistics["posterior_variance"], 1e-12 * counts) / noise
        coefficients = statistics["cross"] / np.sqrt(noise)[..., None]
        slopes = statistics["squares"] / noise - precisions  # twice the derivative in Ψ
        if self._prior_scales is not None:
            slopes = slopes + (self._prior_scales / noise - 1) / noise
        gradient = {
            "mean": coefficients[..., 0],
            "loadings": coefficients[..., 1:],
            "noise_variances": self._pooled(roots * slopes),
        }
        information = self._pooled(
            precisions * (2 * roots**2 * precisions / np.maximum(counts, 1e-300) + BOUNDARY_CURVATURE)
        )

        def precondition(vector: Parameters) -> Parameters:
            # The inverse information is about (Ψ + ΛΛᵀ) / n. EM takes only the first term, and so is slow
            # to settle the factors' own scale wherever the noise is small or the columns are many.
            slopes = np.concatenate([vector["mean"][..., None], vector["loadings"]], axis=-1)
            steps = noise[..., None] * np.matvec(statistics["solvers"], slopes)
            steps += loadings @ (loadings.mT @ slopes) / counts.max(axis=1)[:, None, None]
            return {
                "mean": steps[..., 0],
                "loadings": steps[..., 1:],
                "noise_variances": vector["noise_variances"] / np.maximum(information, 1e-300),
            }

        return Gradient({**parameters, "noise_variances": roots}, gradient, precondition)

    def parameters_at(self, position: Parameters) -> Parameters:
        return {**position, "noise_variances": self._floor + position["noise_variances"] ** 2}


class CorrelatedGradient(FactorGradient):
    """Also over the factors' covariance Φ and any means ν, in their own numbers."""

    moves_matrices_linearly = True

    def __init__(self, floor: Array, isotropic: bool, prior_scales: Array | None, pattern: Array) -> None:
        """`pattern` [d, K] says which loadings are estimated."""
        super().__init__(floor, isotropic, prior_scales)
        self._pattern = pattern

    def gradient(self, statistics: Statistics, parameters: Parameters) -> Gradient:
        covariance = parameters[COVARIANCE]
        precision = linalg.inverse(covariance)
        # The columns' terms take the loadings of independent factors only for a rough curvature.
        of_columns = super().gradient(
            statistics, parameters | {"loadings": parameters["loadings"] @ linalg.cholesky(covariance)}
        )
        moments = statistics["factor_moments"]
        n = moments[:, :1, :1]
        means = parameters.get(MEANS, np.zeros(covariance.shape[:2]))
        totals = moments[:, 0, 1:] - n[:, 0] * means
        scatter = (
            moments[:, 1:, 1:]
            - 2 * linalg.symmetric(linalg.outer(totals, means))
            - n * linalg.outer(means, means)
        )
        gradient = of_columns.gradient | {
            "loadings": of_columns.gradient["loadings"] * self._pattern,
            COVARIANCE: precision @ (scatter - n * covariance) @ precision / 2,
            MEANS: np.matvec(precision, totals),
        }

        def precondition(vector: Parameters) -> Parameters:
            steps = of_columns.precondition(vector | {"loadings": vector["loadings"] * self._pattern})
            steps["loadings"] = steps["loadings"] * self._pattern
            steps[COVARIANCE] = 2 * linalg.symmetric(covariance @ vector[COVARIANCE] @ covariance) / n
            return steps | ({MEANS: np.matvec(covariance / n, vector[MEANS])} if MEANS in vector else {})

        position = of_columns.position | {"loadings": parameters["loadings"]}
        return Gradient(position, {name: gradient[name] for name in position}, precondition)
