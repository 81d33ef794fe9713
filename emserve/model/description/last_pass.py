"""The last pass: sums from which the summary and the ICL follow without the data."""

from dataclasses import dataclass, replace

import numpy as np

from emserve.em.data import Rows
from emserve.model.description.autocorrelation import residual_sums
from emserve.model.description.column_moments import column_sums, numeric_places
from emserve.model.description.rare_groups import lowest_expected, worst_rows
from emserve.model.family import Family, results_of
from emserve.model.results import RowResults
from emserve.model.sequences import SequenceFamily
from emserve.numerics.arrays import Fields, Parameters, Sums, with_prefix, without_prefix

MANY_SEQUENCES = 30
_EXPECTED = "expected:"
_CARRIED = "carried:"


@dataclass(frozen=True)
class Cutoffs:
    poorly_fitted: float | None = None  # the log-density below which a row is kept, to look for rare groups


def find_cutoffs(family: Family, parameters: Parameters, sample: Rows, n_rows: int | None) -> Cutoffs:
    """With `n_rows`, the size of the whole data, poorly fitted rows are wanted too."""
    if n_rows is None or family.unit.predicts_units or not family.has_classes:
        return Cutoffs()
    log_density = results_of(family, parameters, sample).log_density
    return Cutoffs(lowest_expected(log_density[sample.weights > 0], n_rows))


def describe(family: Family, parameters: Parameters, rows: Rows, cutoffs: Cutoffs) -> Sums:
    results = results_of(family, parameters, rows)
    weights = rows.prediction_weights(family.unit) * family.has_observations(rows)
    used = rows if family.unit.is_grouped else replace(rows, weights=weights)
    # The E-step again, now that the components have their final numbers, by which warnings must name them.
    sums = with_prefix(_EXPECTED, family.e_step(family.prepare(parameters), family.pack(used)))
    sums["log_jacobian"] = 0.0 if rows.log_jacobian is None else float(rows.log_jacobian @ weights)
    if cutoffs.poorly_fitted is not None:
        sums["worst_rows"] = worst_rows(used, results.log_density, cutoffs.poorly_fitted)
    return sums | size_sums(family, rows) | summary_sums(family, parameters, rows, results)


def size_sums(family: Family, rows: Rows) -> Sums:
    """How much data there is, as the criteria count it."""
    informative = family.has_observations(rows)
    weights = rows.weights if family.unit.is_grouped else rows.weights * informative
    sums = {
        "n_rows": int(informative.sum()),
        "n": rows.counted(family.unit, informative).sum(),
        "n_cells": ~np.isnan(rows.values) @ weights,
    }
    if family.unit.is_ordered:
        firsts = rows.first_rows
        sums["n_sequences"] = rows.weights[firsts] @ np.logical_or.reduceat(informative, firsts)
    return sums


def summary_sums(family: Family, parameters: Parameters, rows: Rows, results: RowResults) -> Sums:
    """The part of a description that follows from what the model says of each row."""
    informative = family.has_observations(rows)
    weights = rows.prediction_weights(family.unit) * informative
    sums: Sums = {_CARRIED + name: [states] for name, states in results.carried.items()}
    counted = rows.counted(family.unit, informative)

    groups = weights[None]  # [1 + K, n] the rows' weights in all the data, then in each component
    if results.probabilities is not None:
        probabilities = np.nan_to_num(results.probabilities, nan=1.0)
        groups = np.concatenate([groups, probabilities.T * weights])
        sums["sizes"] = counted @ probabilities
        if results.noise_probability is not None:  # one more class that a row may be in
            probabilities = np.column_stack([probabilities, results.noise_probability])
        likeliest = probabilities.argmax(axis=1)
        certainty = probabilities.max(axis=1)
        sums["members"] = np.bincount(likeliest, counted, probabilities.shape[1])
        sums["certainty"] = np.bincount(likeliest, counted * certainty, probabilities.shape[1])
        sums["entropy"] = -counted @ np.vecdot(probabilities, np.log(probabilities + 1e-300))
        sums["log_certainty"] = (counted * np.log(certainty)).sum()
    if not family.unit.predicts_units:
        sums |= column_sums(family.variables, rows.values, groups)
        sums["cell_totals"] = np.nansum(rows.values * weights, axis=1)  # on the model's scale
        if numeric_places(family.variables):
            sums["means"] = family.mean_sums(parameters, rows, results)
    # Only models with discrete states are warned of autocorrelated residuals.
    if family.has_classes and isinstance(family, SequenceFamily):
        sums |= residual_sums(family, parameters, rows, results)
    return sums


def criteria_n(description: Sums) -> float:
    """The sample size in the criteria's penalty. Sequences count as subjects do, if they are many and short."""
    n = float(description["n"])
    n_sequences = float(description.get("n_sequences", 0))
    is_panel = n_sequences >= MANY_SEQUENCES and n_sequences > n / n_sequences
    return n_sequences if is_panel else n


def e_step_sums(description: Sums) -> Sums:
    return without_prefix(_EXPECTED, description) | {"log_jacobian": description["log_jacobian"]}


def final_states(description: Sums) -> Fields:
    """[sequences, …] where the training sequences ended. Empty unless the rows are sequences."""
    return {name: np.concatenate(blocks) for name, blocks in without_prefix(_CARRIED, description).items()}
