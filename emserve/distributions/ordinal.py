"""Ordered levels:  P(x = c | k) ∝ exp(α_c + c β_k),  for c = 0, 1, ….  The classes differ in one number a column."""

from typing import Any

import numpy as np

from emserve.distributions.categorical import Categorical
from emserve.distributions.column import ColumnGroup, path_of
from emserve.em.parameters import ParameterSpec, bad_init, parse_parameter
from emserve.numerics import linalg, simplex
from emserve.numerics.arrays import Array, Parameters, Statistics, repeat

START_STEPS, PARSE_STEPS = 6, 40
MOST_HALVINGS = 8
LONGEST_STEP = 3.0  # in a slope, or in the log-odds of two neighbouring levels
LEAST_LOG_PROBABILITY = -600.0  # below it, an exported probability would underflow
DAMPING = 1e-12  # added to the curvature, for each row
WITHIN_ROUNDING = 0.011  # of a fixed probability that was written by hand


def log_probabilities(intercepts: Array, slopes: Array) -> Array:
    """[S, K, m, L] from α [S, 1, m, L] and β [S, K, m]."""
    logits = intercepts + slopes[..., None] * np.arange(intercepts.shape[-1])
    logits -= logits.max(axis=-1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(axis=-1, keepdims=True))


def centred(intercepts: Array, slopes: Array) -> tuple[Array, Array]:
    """The same probabilities, with α and β each summing to 0."""
    shift = slopes.mean(axis=1, keepdims=True)
    intercepts = intercepts + shift[..., None] * np.arange(intercepts.shape[-1])
    return intercepts - intercepts.mean(axis=-1, keepdims=True), slopes - shift


def newton_direction(counts: Array, probabilities: Array) -> tuple[Array, Array]:
    """For α and β, from counts and probabilities [S, K, m, L]. β is eliminated, as its block is diagonal."""
    n_levels = counts.shape[-1]
    expected = counts.sum(axis=-1, keepdims=True) * probabilities
    residuals = counts - expected
    deviations = np.arange(n_levels) - (probabilities @ np.arange(n_levels))[..., None]
    damping = DAMPING * counts.sum(axis=(1, 3)) + 1e-200  # [S, m]
    mixed = expected * deviations
    slope_curvature = np.vecdot(mixed, deviations) + damping[:, None]
    slope_gradient = np.vecdot(residuals, deviations)
    ratios = mixed / slope_curvature[..., None]

    def summed_products(left: Array, right: Array) -> Array:
        return left.transpose(0, 2, 3, 1) @ right.transpose(0, 2, 1, 3)

    curvature = linalg.from_diagonal(expected.sum(axis=1) + damping[..., None])
    curvature -= summed_products(expected, probabilities) + summed_products(mixed, ratios)
    gradient = (residuals - ratios * slope_gradient[..., None]).sum(axis=1)
    whitening = linalg.whitening(curvature)[0]
    of_intercepts = np.vecmat(np.matvec(whitening, gradient), whitening)[:, None]
    return centred(of_intercepts, slope_gradient / slope_curvature - np.vecdot(ratios, of_intercepts))


def improved(counts: Array, intercepts: Array, slopes: Array) -> tuple[Array, Array]:
    """One Newton step for each column, halved until Σ counts × log p does not fall."""
    before = log_probabilities(intercepts, slopes)
    lowest = np.minimum(before.min(axis=(1, 3)), LEAST_LOG_PROBABILITY)
    of_intercepts, of_slopes = map(np.nan_to_num, newton_direction(counts, np.exp(before)))
    longest = np.maximum(abs(np.diff(of_intercepts)).max(axis=(1, 3), initial=0), abs(of_slopes).max(axis=1))
    lengths = LONGEST_STEP / np.maximum(longest, LONGEST_STEP)  # [S, m]

    def stepped() -> tuple[Array, Array]:
        return intercepts + lengths[:, None, :, None] * of_intercepts, slopes + lengths[:, None] * of_slopes

    rounding = 1e-14 * counts.sum(axis=(1, 3))
    for _ in range(MOST_HALVINGS):
        after = log_probabilities(*stepped())
        gains = (counts * (after - before)).sum(axis=(1, 3))
        failed = ~((gains >= -rounding) & (after.min(axis=(1, 3)) >= lowest))
        if not failed.any():
            break
        lengths = np.where(failed, lengths / 2, lengths)
    lengths = np.where(failed, 0.0, lengths)
    return stepped()


def nearest(table: Array) -> tuple[Array, Array]:
    """The α and β that fit probabilities [1, K, 1, L] best. They are exact if the table has this form."""
    scores = np.arange(table.shape[-1]) - (table.shape[-1] - 1) / 2
    logs = simplex.finite_log(table)
    slopes = logs @ scores / max(scores @ scores, 1e-300)
    found = centred((logs - slopes[..., None] * scores).mean(axis=1, keepdims=True), slopes)
    if np.allclose(np.exp(log_probabilities(*found)), table, rtol=0, atol=1e-12):
        return found
    found = np.zeros_like(found[0]), np.zeros_like(slopes)
    for _ in range(PARSE_STEPS):
        found = improved(table, *found)
    return found


class Ordinal(Categorical):
    """Columns with L levels share "intercepts_L" [1, columns, L] and "slopes_L" [K, columns]."""

    def __init__(self, group: ColumnGroup) -> None:
        super().__init__(group)
        self.specs = {}
        for k, m, n_levels in self.table_shapes:
            self.specs[f"intercepts_{n_levels}"] = ParameterSpec(
                (1, m, n_levels), "real", m * (n_levels - 1), component_axes=()
            )
            self.specs[f"slopes_{n_levels}"] = ParameterSpec((k, m), "real", m * (k - 1) * (n_levels > 1))
        self.cost = self.cost.plus(step=sum(3_000 * m for _, m, _ in self.table_shapes))

    def _pairs(self, parameters: Parameters) -> list[tuple[Array, Array]]:
        arrays = [parameters[name] for name in self.specs]
        return list(zip(arrays[::2], arrays[1::2], strict=True))

    def _from_pairs(self, pairs: list[tuple[Array, Array]]) -> Parameters:
        return dict(zip(self.specs, (array for pair in pairs for array in pair), strict=True))

    def log_tables(self, parameters: Parameters) -> list[Array]:
        return [log_probabilities(*pair) for pair in self._pairs(parameters)]

    def probability_tables(self, parameters: Parameters) -> list[Array]:
        return [np.exp(table) for table in self.log_tables(parameters)]

    def pooled_estimate(self) -> Parameters:
        return {name: np.zeros((1, *spec.shape)) for name, spec in self.specs.items()}

    def project(self, parameters: Parameters) -> Parameters:
        return self._from_pairs([centred(*pair) for pair in self._pairs(parameters)])

    def m_step(self, statistics: Statistics, previous: Parameters) -> Parameters:
        by_table = zip(self.count_tables(statistics), self._pairs(previous), strict=True)
        return self._from_pairs([improved(counts, *pair) for counts, pair in by_table])

    def q_terms(self) -> dict[str, Array | int]:
        """One for each column."""
        terms: dict[str, Array | int] = {}
        first = 0
        for _, m, n_levels in self.table_shapes:
            terms[f"slopes_{n_levels}"] = first + np.arange(m)
            terms[f"intercepts_{n_levels}"] = first + np.arange(m)[:, None]
            first += m
        return terms

    def objective_by_term(self, statistics: Statistics, parameters: Parameters) -> Array:
        by_table = zip(self.count_tables(statistics), self.log_tables(parameters), strict=True)
        return np.concatenate([(counts * logs).sum(axis=(1, 3)) for counts, logs in by_table], axis=1)

    def fit_to(self, block: Any, responsibilities: Array) -> Parameters:
        parameters = repeat(self.pooled_estimate(), len(responsibilities))
        prepared = self.prepare(parameters, np.zeros(responsibilities.shape[:2]))
        statistics = self.log_density(prepared, block)[1](responsibilities)
        for _ in range(START_STEPS):
            parameters = self.m_step(statistics, parameters)
        return parameters

    def parse_column(self, given: dict[str, Any], column: int) -> dict[str, tuple[int, Array]]:
        if given.get("probabilities") is None:
            return {}
        levels = list(self.variables[column].levels or ())
        path = path_of(self.variables[column])
        known = given.get("levels") or levels
        if known != [level for level in levels if level in known]:
            raise bad_init(f"{path}.levels", "must be a list of distinct strings, from the lowest level up")
        spec = ParameterSpec((self.n_components, len(known)), "simplex", 0)
        table = parse_parameter(f"{path}.probabilities", spec, given["probabilities"])
        known_first = [*known, *(level for level in levels if level not in known)]
        table = simplex.with_new_levels(table, len(levels))[..., None, list(map(known_first.index, levels))]
        intercepts, slopes = nearest(table)
        gap = abs(np.exp(log_probabilities(intercepts, slopes)) - table).max()
        if self.fixed and (gap > WITHIN_ROUNDING or len(known) < len(levels)):
            raise bad_init(path, "is fixed, but is no ordinal distribution of the data's levels")
        place = self._places[column][1]
        return {
            f"intercepts_{len(levels)}": (place, intercepts[:, :, 0]),
            f"slopes_{len(levels)}": (place, slopes[:, :, 0]),
        }
