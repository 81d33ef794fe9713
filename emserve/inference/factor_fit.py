"""A factor model against a Gaussian with any covariance, and against one with none.

EM fits those two to the same cells, so rows with missing ones count as they do in the model.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np
from scipy.special import chdtrc

from emserve.distributions.gaussian.covariance_structures import Structure
from emserve.distributions.gaussian.distribution import SINGULAR, MultivariateNormal
from emserve.errors import Notice
from emserve.families.mixture import Mixture
from emserve.inference.bivariate import listed_pairs
from emserve.inference.training import Training
from emserve.model.residuals import ImpliesCovariance
from emserve.numerics import linalg
from emserve.numerics.arrays import Array, Parameters

MOST_COLUMNS = 500
MAX_PASSES = 200
LEAST_GAIN = 1e-5


@dataclass(frozen=True)
class Baselines:
    """One set of rows under a factor model and under the two Gaussians."""

    n: float
    log_likelihood: float
    saturated: float  # ℓ
    independent: float  # ℓ
    means: Array  # [2, d] the saturated model's, and the factor model's
    covariances: Array  # [2, d, d] likewise

    @property
    def srmr(self) -> float:
        """The root mean square of the residual covariances and means, in the columns' standard deviations."""
        deviations = np.sqrt(np.diag(self.covariances[0]))
        of_covariances = np.subtract(*self.covariances) / np.outer(deviations, deviations)
        of_means = np.subtract(*self.means) / deviations
        residuals = np.append(of_covariances[np.triu_indices(len(deviations))], of_means)
        return float(np.sqrt(np.mean(residuals**2)))


def factor_fit(training: Training, notices: list[Notice]) -> tuple[dict[str, Any] | None, list[Any] | None]:
    """The goodness of fit, and the bivariate residuals."""
    if (found := baselines(training)) is None:
        detail = (
            f"χ² compares the model with the columns' full covariance, which needs at most {MOST_COLUMNS} columns, "
            "more rows than columns, and no column that is a function of others. This data does not determine it."
        )
        notices.append(Notice("not_computed", detail))
        return None, None
    family = training.family
    fit = fit_indices(
        [found], training.n_parameters, None if is_confirmatory(training) else family.n_components
    )
    residuals = _rows_by_pair(training) * _squared_scores(*found.covariances)
    return fit, listed_pairs(family.variables, residuals, np.ones(residuals.shape))


def is_confirmatory(training: Training) -> bool:
    """Whether it is a factor model with restrictions, for which Bartlett's correction does not hold."""
    family = training.family
    return isinstance(family, ImpliesCovariance) and (
        not family.is_exploratory or bool(training.spec.constraints)
    )


def baselines(training: Training) -> Baselines | None:
    """None if the saturated model has no maximum."""
    assert isinstance(training.family, ImpliesCovariance)
    n = 0.0
    log_likelihood = 0.0
    for block in training.scored():
        n += block.weights.sum()
        log_likelihood += block.weights @ np.nan_to_num(block.results.log_density)
    if len(training.family.variables) > min(MOST_COLUMNS, n - 2):
        return None
    mean, implied = training.family.implied_moments(training.parameters)
    start = {"weights": np.ones((1, 1)), "means": mean[None, None]}
    saturated = _gaussian(training, "VVV", start | {"covariances": implied[None, None]})
    independent = saturated and _gaussian(
        training, "VVI", start | {"variances": np.diag(implied)[None, None]}
    )
    if not (saturated and independent):
        return None
    means = np.stack([saturated[1]["means"][0, 0], mean])
    covariances = np.stack([saturated[1]["covariances"][0, 0], implied])
    return Baselines(float(n), float(log_likelihood), saturated[0], independent[0], means, covariances)


def fit_indices(
    groups: Sequence[Baselines], n_parameters: int, n_exploratory: int | None = None
) -> dict[str, Any]:
    """Over independent groups of rows. With a number of exploratory factors, χ² has Bartlett's correction."""
    d = groups[0].means.shape[1]
    n = sum(each.n for each in groups)
    chi_square = max(2 * sum(each.saturated - each.log_likelihood for each in groups), 0)
    null_chi_square = 2 * sum(each.saturated - each.independent for each in groups)
    df = len(groups) * d * (d + 3) // 2 - n_parameters
    null_df = len(groups) * d * (d - 1) // 2
    rmsea_size = n
    if n_exploratory is not None:
        null_size = n - 1 - (2 * d + 5) / 6
        chi_square = max(chi_square * (null_size - 2 * n_exploratory / 3) / n, 0)
        null_chi_square *= null_size / n
        rmsea_size = n - 1
    fit: dict[str, Any] = {
        "chi_square": float(chi_square),
        "degrees_of_freedom": df,
        **dict.fromkeys(("p_value", "rmsea", "tli", "cfi")),
        "srmr": sum(each.n * each.srmr for each in groups) / n,
    }
    if df > 0:
        null_ratio = null_chi_square / max(null_df, 1)
        misfit = max(chi_square - df, 0)
        fit["p_value"] = float(chdtrc(df, chi_square))
        fit["rmsea"] = float(np.sqrt(len(groups) * misfit / df / rmsea_size))
        fit["tli"] = float((null_ratio - chi_square / df) / (null_ratio - 1)) if null_ratio > 1 else None
        fit["cfi"] = float(1 - misfit / max(misfit, null_chi_square - null_df)) if misfit else 1.0
    return fit


def _rows_by_pair(training: Training) -> Array:
    """[d, d] the weight of the rows that have both cells."""
    counts = np.zeros(())
    for _, rows in training.blocks():
        seen = ~np.isnan(rows.values)
        counts = counts + (seen * rows.weights) @ seen.T
    return counts


def _squared_scores(covariance: Array, implied: Array) -> Array:
    """[d, d] for one row: the squared score of a covariance between two columns' noise, over its variance."""
    precision = np.linalg.inv(implied)
    scores = precision @ (covariance - implied) @ precision
    diagonal = np.diag(precision)
    return scores**2 / (np.outer(diagonal, diagonal) + precision**2)


def _gaussian(training: Training, structure: str, parameters: Parameters) -> tuple[float, Parameters] | None:
    """ℓ at its maximum, and where that is. None if it has no maximum."""
    variables = [replace(variable, step=0.0) for variable in training.family.variables]  # and so no floor
    model = Mixture(MultivariateNormal(variables, 1, Structure(structure)))
    before = -np.inf
    for _ in range(MAX_PASSES):
        prepared = model.prepare(parameters)
        used = (
            replace(rows, weights=rows.weights * model.has_observations(rows))
            for _, rows in training.blocks()
        )
        sums = reduce(
            lambda total, more: {name: total[name] + more[name] for name in total},
            (model.e_step(prepared, model.pack(rows)) for rows in used),
        )
        statistics = model.finalize_statistics(parameters, sums)
        value = float(sums["log_likelihood"][0])
        if not np.isfinite(value) or _is_singular(parameters):
            return None
        if value - before < LEAST_GAIN:
            return value, parameters
        parameters = model.m_step(statistics, parameters)
        before = value
    return None


def _is_singular(parameters: Parameters) -> bool:
    return (
        "covariances" in parameters
        and not linalg.unexplained_shares(parameters["covariances"]).min() > SINGULAR
    )
