"""How well a model fits the rows that it was fitted to. Whatever its family has no meaning for is None."""

from dataclasses import asdict
from typing import Any

import numpy as np

from emserve.errors import Notice
from emserve.inference.bivariate import bivariate_residuals
from emserve.inference.factor_fit import factor_fit
from emserve.inference.pattern_fit import pattern_fit
from emserve.inference.training import Training, class_table, json_values
from emserve.model.description.autocorrelation import autocorrelation, lagged_sums
from emserve.model.residuals import HasPairResiduals, ImpliesCovariance
from emserve.model.sequences import SequenceFamily

N_LAGS = 10
PAIRED_ROWS = 2**14  # at once
NOT_CHI_SQUARED = Notice(
    "not_computed",
    "With sampling weights or clusters, or on an update's new rows, these statistics are not χ²-distributed. They "
    "describe the misfit, and have no p_value.",
)


@np.errstate(all="ignore")
def diagnostics(training: Training) -> dict[str, Any]:
    notices: list[Notice] = []
    if isinstance(training.family, ImpliesCovariance):
        fit, pairs = factor_fit(training, notices)
    elif isinstance(training.family, HasPairResiduals):
        fit = None
        pairs = _pair_residuals(training, training.family, notices)
    else:
        fit = pattern_fit(training, notices)
        pairs = bivariate_residuals(training, notices)
    if (training.is_sampled or training.cluster_column is not None or training.is_update) and (fit or pairs):
        fit = fit and fit | {"p_value": None}
        pairs = pairs and [pair | {"p_value": None} for pair in pairs]
        notices.append(NOT_CHI_SQUARED)
    return {
        "classification": _classification(training),
        "goodness_of_fit": fit,
        "bivariate_residuals": pairs,
        "residual_autocorrelation": _residual_autocorrelation(training),
        "warnings": [asdict(notice) for notice in notices],
    }


def _pair_residuals(
    training: Training, family: HasPairResiduals, notices: list[Notice]
) -> list[dict[str, Any]]:
    source = training.source
    block_rows = min(source.n_rows, PAIRED_ROWS + source.longest_unit)
    training.reserve("the residuals of pairs", family.pair_bytes(block_rows, source.n_rows))
    blocks = (rows for _, rows in training.blocks(PAIRED_ROWS))
    return family.pair_residuals(training.parameters, blocks, training.is_sampled, notices)


def _classification(training: Training) -> list[list[float | None]] | None:
    """Any noise component is the last row and column."""
    if not (training.family.has_classes or training.family.classes):
        return None
    table = np.sum([class_table(block, block.modal) for block in training.scored()], axis=0)
    return json_values(table / table.sum(axis=1, keepdims=True))


def _residual_autocorrelation(training: Training) -> dict[str, list[float | None]] | None:
    family = training.family
    if not isinstance(family, SequenceFamily):
        return None
    sums = []
    for block in training.scored():
        means = family.one_step_means(training.parameters, block.rows, block.results)
        sums.append(lagged_sums(block.rows.values - means, block.rows, N_LAGS))
    by_column = zip(family.variables, autocorrelation(np.sum(sums, axis=0)).T, strict=True)
    return {
        v.name: json_values(lags) for v, lags in by_column if v.levels is None and np.isfinite(lags).any()
    } or None
