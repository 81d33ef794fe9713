"""`p_value`: the chance that a new, normal row with the same cells observed is at least as unlikely.

A row's surprise, −log p(x), is ranked twice. First among rows simulated from the model, with the same cells blank:
that puts all patterns of missing cells on one scale, and reaches far beyond 1 / n. Then that rank is ranked among
those of held-out training rows, which corrects for what the model overfits and what it gets wrong.
"""

from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from math import comb
from typing import Any

import numpy as np

from emserve.em.data import Rows
from emserve.numerics.arrays import Array
from emserve.prediction.predictor import Predictor
from emserve.prediction.profile import rows_like
from emserve.prediction.survival import Survival
from emserve.specs.encoding import log_jacobian_of
from emserve.specs.layout import Layout

# Simulated rows, and the most cells that they may have. Those for complete rows are scored once, in the fit.
COMPLETE_ROWS, COMPLETE_CELLS = 2**15, 2**20
PATTERN_ROWS, PATTERN_CELLS = 2**12, 2**17
FEWEST_ROWS, FEWEST_STEPS = 2**8, 2**11  # a sequence's rows are alike, so it takes more of them
ROWS_PER_COUNT = 2**18  # for all the patterns that lack the same number of cells
SEQUENCE_ROWS = 2**8
CACHED_PATTERNS = 2048
SMALLEST = float(np.finfo(float).tiny)


def patterns_of(rows: Rows) -> Array:
    """[n, bytes] each row's missing cells, as bits."""
    return np.packbits(np.isnan(rows.values), axis=0).T


def blanked(layout: Layout, rows: Rows, missing: Array) -> Rows:
    values = np.where(missing, np.nan, rows.values)
    return replace(rows, values=values, log_jacobian=log_jacobian_of(layout.variables, values))


def distinct_patterns(patterns: Array) -> tuple[Array, Array]:
    """The first row of each pattern, and each row's place among those."""
    keys = np.ascontiguousarray(patterns).view(f"V{patterns.shape[1]}")[:, 0]
    return np.unique(keys, return_index=True, return_inverse=True)[1:]


class SimulatedRanks:
    """The first ranking. A regression has one pattern with a density and no model of its predictors, so it has none."""

    def __init__(
        self, predictor: Predictor, layout: Layout, profile: dict[str, Any], complete: Survival | None = None
    ) -> None:
        self._predictor, self._layout, self._profile = predictor, layout, profile
        self.is_used, self._n_cells = not layout.optional, len(layout.variables)
        self._by_pattern: dict[bytes, Survival | None] = {}
        if complete:
            self.complete = complete

    @cached_property
    def complete(self) -> Survival | None:
        rows = self._simulated(COMPLETE_ROWS, COMPLETE_CELLS) if self.is_used else None
        return rows and self._survival(rows, np.zeros(self._n_cells, dtype=bool))

    def scores(self, surprises: Array, patterns: Array) -> Array:
        """−log of the share of the simulated rows that are at least as surprising."""
        if self.complete is None:
            return surprises
        if not patterns.any():
            return -self.complete.log_share(surprises)
        scores, (firsts, places) = np.full(len(surprises), np.nan), distinct_patterns(patterns)
        order = np.argsort(places, kind="stable")
        for first, span in zip(firsts, pairwise([0, *np.cumsum(np.bincount(places))]), strict=True):
            if survival := self._of_pattern(patterns[first]):
                rows = order[slice(*span)]
                scores[rows] = -survival.log_share(surprises[rows])
        return scores

    def _of_pattern(self, pattern: Array) -> Survival | None:
        if not pattern.any():
            return self.complete
        if survival := self._by_pattern.get(key := pattern.tobytes()):
            return survival
        missing, rows = np.unpackbits(pattern, count=self._n_cells).astype(bool), self._reference
        # Patterns that lack very few or nearly all cells are few, and can each afford many rows.
        affordable = ROWS_PER_COUNT // comb(self._n_cells, int(missing.sum()))
        count = min(max(_power_of_two(affordable), self._fewest), len(rows))
        if rows.lengths is None:
            rows = rows.select(slice(len(rows) // count // 2, None, len(rows) // count))
        else:
            rows = rows.select(slice(count), rows.lengths[: count // SEQUENCE_ROWS])
        if len(self._by_pattern) >= CACHED_PATTERNS:
            self._by_pattern = {}
        survival = self._by_pattern[key] = self._survival(rows, missing)
        return survival

    @property
    def _fewest(self) -> int:
        return FEWEST_ROWS if self._predictor.family.unit == "row" else FEWEST_STEPS

    @cached_property
    def _reference(self) -> Rows:
        """Independent rows are in order of surprise, so that every k-th of them is a stratified sample."""
        rows = self._simulated(PATTERN_ROWS, PATTERN_CELLS)
        return rows if rows.lengths is not None else rows.select(np.argsort(self._surprises(rows)))

    def _simulated(self, most_rows: int, most_cells: int) -> Rows:
        family, rng = self._predictor.family, np.random.default_rng(0)
        n = min(max(_power_of_two(most_cells // self._n_cells), self._fewest), most_rows)
        rows = rows_like(self._layout, self._profile, n, rng)
        if family.unit != "row":
            rows = replace(rows, lengths=np.full(n // SEQUENCE_ROWS, SEQUENCE_ROWS))
        rows = replace(rows, values=family.simulate(self._predictor.parameters, rows, rng))
        return blanked(self._layout, rows, np.zeros((1, 1), dtype=bool))

    def _surprises(self, rows: Rows) -> Array:
        size = max(self._predictor.family.block_rows, SEQUENCE_ROWS)
        blocks = (
            rows.select(
                slice(first, first + size),
                None
                if rows.lengths is None
                else rows.lengths[first // SEQUENCE_ROWS :][: size // SEQUENCE_ROWS],
            )
            for first in range(0, len(rows), size)
        )
        return -np.concatenate([self._predictor.infer(block)["log_density"] for block in blocks])

    def _survival(self, rows: Rows, missing: Array) -> Survival | None:
        surprises = self._surprises(blanked(self._layout, rows, missing[:, None]))
        surprises = surprises[np.isfinite(surprises)]
        return Survival.fit(surprises, max((~missing).sum(), 1) / 2) if len(surprises) else None


class Calibration:
    def __init__(self, predictor: Predictor, layout: Layout, document: dict[str, Any]) -> None:
        stored, self._n_cells = document["calibration"], len(layout.variables)
        complete = stored["simulated"] and Survival.of_document(stored["simulated"])
        self._ranks = SimulatedRanks(predictor, layout, document["profile"], complete)
        # Fewer cells leave less to overfit, so the held-out rows were ranked with several numbers of them.
        self._n_observed = [each["n_observed"] for each in stored["held_out"]]
        self._held_out = [Survival.of_document(each) for each in stored["held_out"]]

    @np.errstate(all="ignore")
    def p_values(self, log_density: Array, patterns: Array) -> Array:
        scores = self._ranks.scores(-log_density, patterns)
        if not patterns.any():
            return np.maximum(np.exp(self._held_out[-1].log_share(scores)), SMALLEST)
        n_observed = self._n_cells - np.bitwise_count(patterns).sum(axis=1)
        log_shares = sum(
            np.interp(n_observed, self._n_observed, unit) * survival.log_share(scores)
            for unit, survival in zip(np.eye(len(self._held_out)), self._held_out, strict=True)
        )
        # With no cell observed, every row is alike.
        return np.maximum(np.exp(np.where(n_observed > 0, log_shares, 0 * log_density)), SMALLEST)


def _power_of_two(most: int) -> int:
    return 1 << (max(most, 1).bit_length() - 1)
