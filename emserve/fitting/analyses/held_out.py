"""The surprises of held-out rows, and the curves that a model keeps of them."""

from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from emserve.documents.profile import Profile
from emserve.em.data import Rows
from emserve.fitting.updates.calibration import EarlierCurve, earlier_curves
from emserve.fitting.updates.retained import Retained
from emserve.model.results import RowResults
from emserve.numerics import arrays
from emserve.numerics.arrays import Array, Fields
from emserve.prediction.calibration import first_scores, surprises_of
from emserve.prediction.predictor import Predictor
from emserve.prediction.simulated_ranks import (
    PATTERN_ROWS,
    SimulatedRanks,
    blanked,
    distinct_patterns,
    patterns_of,
)
from emserve.prediction.survival import Survival
from emserve.specs.layout import Layout

FEWEST_ROWS = 10
MOST_PATTERNS = 1_000  # each takes a simulation
LEAST_CORRELATION = 0.3  # of two scores in one run. A small, lasting shift makes no run
THINNED_PATTERNS = 4
THINNED_PATTERN_ROWS = 2**10  # that are simulated
THINNED_STEPS = 32  # of a sequence, that lack the same cells


def subsample(rows: Rows, share: float, rng: np.random.Generator) -> Rows:
    """That share of the rows with weight. A row that depends on earlier ones comes with its whole unit."""
    weights = rows.weights * (rng.random(len(rows)) < share)
    if rows.lengths is None:
        return rows.select(weights > 0)
    units = np.add.reduceat(weights, rows.first_rows) > 0
    return replace(rows, weights=weights).select(units.repeat(rows.lengths), rows.lengths[units])


def thinned(layout: Layout, rows: Rows, first_turn: int) -> list[Rows]:
    """The rows with half of their cells, and with one. A regression needs them all."""
    steps = np.arange(len(rows)) // (1 if rows.lengths is None else THINNED_STEPS)
    turns = (first_turn + steps) % THINNED_PATTERNS
    masks = [] if layout.is_regression else _masks(len(layout.variables))
    return [blanked(layout, rows, mask[:, turns]) for mask in masks]


@lru_cache(maxsize=4)
def _masks(n_cells: int) -> list[Array]:
    """Each [cells, patterns]. The patterns leave different cells, as far as there are enough."""
    order = np.random.default_rng(0).permutation(n_cells)
    orders = (order[:, None] + np.arange(THINNED_PATTERNS) * max(n_cells // THINNED_PATTERNS, 1)) % n_cells
    return [orders >= count for count in dict.fromkeys([n_cells // 2, 1]) if 0 < count < n_cells]


def score_rows(
    layout: Layout, refit: Predictor, winner: Predictor, levels: list[Rows], rng: np.random.Generator
) -> Fields:
    """For each row with weight and a density. `levels` hold rows with all their cells, and then with fewer."""
    rows = Rows.joined(levels)
    unlabelled = replace(rows, labels=None)
    results = refit.infer(unlabelled)
    surprises = surprises_of(layout, rows, results)
    if refit is not winner and not any(v.levels is None and v.domain == "real" for v in layout.variables):
        # Leaving a row out makes it no likelier, but for the noise of leaving out others too. Without that noise,
        # equal rows of discrete data all count as at least as surprising as a new one like them.
        surprises = np.maximum(surprises, surprises_of(layout, rows, winner.infer(unlabelled)))
    found = {
        "level": np.arange(len(levels)).repeat([len(each) for each in levels]),
        "patterns": patterns_of(rows),
        "surprises": surprises,
        "weights": rows.weights,
    }
    if results.departure is not None:
        found["departures"] = results.departure
    if rows.labels is not None:
        labelled = replace(rows, labels=_known_or_drawn_labels(rows, results, rng))
        found["labelled_surprises"] = surprises_of(layout, rows, refit.infer(labelled))
        # Noise has no label.
        is_known = rows.labels >= 0
        in_classes = np.where(is_known, 1, results.class_probabilities.sum(axis=1))
        found["labelled_weights"] = rows.weights * (rng.random(len(rows)) < in_classes)
    used = (rows.weights > 0) & np.isfinite(found["surprises"]) & ~np.isnan(rows.values).all(axis=0)
    return arrays.take(found, used)


def _known_or_drawn_labels(rows: Rows, results: RowResults, rng: np.random.Generator) -> Array:
    """[n]. Few rows may have a label, so each of the other units draws one from its posterior."""
    assert rows.labels is not None
    known = np.maximum.reduceat(rows.labels, rows.first_rows)
    drawn = arrays.draw(results.class_probabilities[rows.first_rows], rng)
    labels = np.where(known >= 0, known, drawn)
    return labels if rows.lengths is None else labels.repeat(rows.lengths)


def calibration_of(
    winner: Predictor,
    layout: Layout,
    profile: Profile,
    held_out: Fields,
    are_in_order: bool,
    retained: Retained | None = None,
) -> dict[str, Any] | None:
    """What prediction/calibration.py reads, from the fields of `score_rows`. None if the rows are too few."""
    # Rows that truly lack cells must meet the same simulation as new rows will. For thinned ones a smaller will do.
    has_gaps = held_out["patterns"][held_out["level"] == 0].any()
    pattern_rows = PATTERN_ROWS if has_gaps else THINNED_PATTERN_ROWS
    simulation = SimulatedRanks(winner, layout, profile, None, pattern_rows, THINNED_PATTERNS)
    # A regression has one pattern with a density, and no model of its predictors, so it needs no simulation.
    complete = None if layout.is_regression else simulation.complete
    ranks = simulation if complete else None
    levels = [
        _with_few_patterns(arrays.take(held_out, held_out["level"] == level))
        for level in np.unique(held_out["level"])
    ]

    def of_complete_rows(surprises: Array) -> Array:
        return first_scores(ranks, layout, surprises, np.zeros((len(surprises), 1), dtype=np.uint8))

    def curves(prefix: str, name: str) -> list[dict[str, Any]]:
        """From the fewest cells to the most."""
        earlier = earlier_curves(retained, name, of_complete_rows, _shape(ranks), len(layout.variables))
        found = [
            _curve(
                ranks,
                layout,
                each[prefix + "surprises"],
                each["patterns"],
                each[prefix + "weights"],
                are_in_order,
                earlier[:-1] if level else earlier[-1:],
            )
            for level, each in enumerate(levels)
        ]
        if not (found and (whole := found[0])):
            return []
        return [each for each in reversed(found) if each and each["n_observed"] <= whole["n_observed"]]

    if not (unlabelled := curves("", "held_out")):
        return None
    calibration = {"simulated": complete.document() if complete else None, "held_out": unlabelled}
    if "labelled_surprises" in held_out:
        calibration["held_out_labelled"] = curves("labelled_", "held_out_labelled")
    if "departures" in held_out:
        used = (held_out["level"] == 0) & np.isfinite(held_out["departures"])
        if held_out["weights"][used].sum() >= FEWEST_ROWS:
            shape = len(layout.variables) / 2
            curve = Survival.fit(held_out["departures"][used], shape, held_out["weights"][used])
            calibration["held_out_departures"] = curve.document()
    return calibration


def _with_few_patterns(rows: Fields) -> Fields:
    """As many of the rows, taken at random, as have no more than `MOST_PATTERNS`."""
    if not rows["patterns"].any():
        return rows
    order = np.random.default_rng(0).permutation(len(rows["weights"]))
    firsts = np.sort(distinct_patterns(rows["patterns"][order])[0])
    return arrays.take(rows, np.sort(order[: firsts[MOST_PATTERNS]])) if len(firsts) > MOST_PATTERNS else rows


def run_length(scores: Array) -> float:
    """How many rows in a row count as one: Bartlett's 1 + 2 Σ ρ², over the autocorrelations of the scores' ranks.

    All the rows inform it. The highest alone are a few runs, whose lengths vary too much.
    """
    places = np.unique(scores, return_inverse=True)[1]
    powers = abs(np.fft.rfft(places - places.mean(), 2 * len(scores))) ** 2
    covariances = np.fft.irfft(powers)[: len(scores)]
    n_lags = np.argmax(covariances <= LEAST_CORRELATION * covariances[0])
    return float(1 + 2 * ((covariances[1:n_lags] / covariances[0]) ** 2).sum())


def with_one_more_excursion(scores: Array, weights: Array) -> Array:
    """The weights, with the highest score counting for a whole run of high ones.

    A new row beats all of n independent ones once in n + 1. Where high scores come in runs, it does so as many times
    more often as a run is long.
    """
    counts = weights.copy()
    counts[scores.argmax()] += (run_length(scores) - 1) * weights.mean()
    return counts


def _curve(
    ranks: SimulatedRanks | None,
    layout: Layout,
    surprises: Array,
    patterns: Array,
    weights: Array,
    are_in_order: bool,
    earlier: list[EarlierCurve],
) -> dict[str, Any] | None:
    """It joins the one of the `earlier` curves that has the most similar number of cells."""
    scores = first_scores(ranks, layout, surprises, patterns)
    used = np.isfinite(scores) & (weights > 0)
    if not used.any() or (weights[used].sum() < FEWEST_ROWS and not earlier):
        return None
    has_runs = are_in_order and used.sum() >= FEWEST_ROWS
    counts = with_one_more_excursion(scores[used], weights[used]) if has_runs else weights[used]
    n_missing = np.average(np.bitwise_count(patterns[used]).sum(axis=1), weights=weights[used])
    n_observed = float(len(layout.variables) - n_missing)
    if earlier:
        nearest = min(earlier, key=lambda each: abs(each.n_observed - n_observed))
        survival = nearest.survival.joined(nearest.ratio, scores[used], _shape(ranks), counts)
        n_observed += (nearest.n_observed - n_observed) * nearest.ratio / (1 + nearest.ratio)
    else:
        survival = Survival.fit(
            scores[used], _shape(ranks), counts, run_length(scores[used]) if has_runs else 1
        )
    if not (np.isfinite(survival.values).all() and np.isfinite(survival.log_shares).all()):
        return None
    return {"n_observed": n_observed, **survival.document()}


def _shape(ranks: SimulatedRanks | None) -> float:
    """Of the scores' gamma tail."""
    return 1 if ranks else 0.5
