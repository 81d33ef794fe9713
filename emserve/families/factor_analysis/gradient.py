"""The likelihood of a factor model over (μ, Λ, s), with Ψ = floor + s², where a Heywood case is a plain optimum."""

import numpy as np

from emserve.em.acceleration.lbfgs import Gradient, Lbfgs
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
