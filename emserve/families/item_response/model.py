"""Item response theory:  p(x) = ∫ Π_j P(x_j | θ) dΦ(θ),  over the answered items.

This is the EM of Bock and Aitkin (1981). The E-step gives the expected number of each answer at each node of a grid,
and works once for each distinct pattern of answers.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import Any

import numpy as np

from emserve.distributions.indicators import Indicators, RadixEncoder
from emserve.em.acceleration.squarem import Squarem
from emserve.em.axes import NamedArray
from emserve.em.data import Rows, Variable
from emserve.em.model import Cost
from emserve.em.parameters import ParameterSpec, bad_init, parse_parameter, refuse_unknown
from emserve.em.prior import Prior
from emserve.errors import Notice
from emserve.families.item_response import graded, quadrature, report
from emserve.families.item_response.expansion import ExpandingSquarem
from emserve.families.item_response.initialization import ItemInitializer
from emserve.families.item_response.many_tests import ManyTests
from emserve.model.family import Family, Initializer
from emserve.model.many_passes import ManyPasses
from emserve.model.results import RowResults
from emserve.numerics.arrays import Array, Parameters, Statistics, Sums, draw, normalize

PADDING = -1e6  # times a threshold's number: an intercept that no answer exceeds
FEW_PATTERNS = 4096
START_GAP = 0.2  # between intercepts that had to be put in order

# The answers' log-probabilities [d × levels, S × G], and the nodes' log-weights.
Prepared = tuple[Array, Array]


@dataclass(frozen=True)
class Patterns:
    indicators: Indicators  # [patterns, d × levels]
    weights: Array  # [patterns]


class ItemModel(Family):
    """The "intercepts" of all items lie end to end."""

    n_components = 1
    can_pool = True
    takes_prior_by_run = True
    _pseudo_counts: Array | None = None

    def __init__(self, variables: Sequence[Variable], common_slope: bool, n_points: int) -> None:
        self.variables = variables
        self.common_slope = common_slope
        self.n_levels = [len(variable.levels or ()) for variable in variables]
        d = len(variables)
        most = max(self.n_levels)
        self.nodes = quadrature.grid(n_points)
        self._is_threshold = np.arange(1, most) < np.array(self.n_levels)[:, None]
        n_slopes = 1 if common_slope else d
        n_intercepts = sum(self.n_levels) - d
        self.specs = {
            "slopes": ParameterSpec((n_slopes,), "real", n_slopes, component_axes=()),
            "intercepts": ParameterSpec((n_intercepts,), "real", n_intercepts, component_axes=()),
        }
        self.unimodal = common_slope
        self.accelerator = ExpandingSquarem(self.nodes, np.nonzero(self._is_threshold)[0] % n_slopes)
        self._encoder = RadixEncoder([most] * d, most * np.arange(d))
        # Of a short test, the rows cost nothing once they are collapsed.
        per_row = 0 if prod(self.n_levels) <= FEW_PATTERNS else n_points
        row = 5 + per_row * (12 + self._encoder.n_groups)
        self.cost = Cost(d + per_row, row, 100_000 + 250 * d * most * n_points)

    def use_constraints(self, constrained: Mapping[str, Array], fixed: frozenset[str]) -> None:
        super().use_constraints(constrained, fixed)
        self.unimodal |= "slopes" in fixed
        if fixed:
            self.accelerator = Squarem()

    def initializer(self, rows: Rows) -> Initializer:
        return ItemInitializer(rows, self.n_levels, self.common_slope)

    def curves(self, parameters: Parameters) -> tuple[Array, Array]:
        """The slopes, and the intercepts [S, d, C] with their padding."""
        padding = PADDING * np.arange(1, max(self.n_levels))
        intercepts = np.tile(padding, (len(parameters["slopes"]), len(self.variables), 1))
        intercepts[:, self._is_threshold] = parameters["intercepts"]
        return parameters["slopes"], intercepts

    def log_probabilities(self, parameters: Parameters) -> Array:
        return graded.log_probabilities(*self.curves(parameters), self.nodes)

    def _distinct(self, rows: Rows) -> tuple[Array, Array]:
        """The distinct patterns [d, patterns], and each row's place among them."""
        digits = np.ascontiguousarray(np.fmax(rows.values + 1, 0).T, dtype=np.uint8)
        keys = digits.view(f"V{digits.shape[1]}").ravel()
        _, examples, places = np.unique(keys, return_index=True, return_inverse=True)
        return rows.values[:, examples], places

    def distinct_rows(self, rows: Rows) -> Rows:
        values, places = self._distinct(rows)
        return Rows(values, np.bincount(places, rows.weights))

    def pack(self, rows: Rows) -> Patterns:
        rows = self.distinct_rows(rows)
        return Patterns(self._encoder.indicators(rows.values), rows.weights)

    def many_passes(self, families: Sequence[Any], rows: Sequence[Rows]) -> ManyPasses:
        return ManyTests(families, rows)

    def log_weights(self, parameters: Parameters) -> Array:
        """[S or 1, G] of the grid's nodes."""
        return self._standard_log_weights

    @cached_property
    def _standard_log_weights(self) -> Array:
        return quadrature.standard_log_weights(self.nodes)[None]

    def draw_abilities(self, parameters: Parameters, n: int, rng: np.random.Generator) -> Array:
        return rng.standard_normal(n)

    def prepare(self, parameters: Parameters) -> Prepared:
        logs = self.log_probabilities(parameters)
        return np.moveaxis(logs, 0, 2).reshape(logs.shape[1] * logs.shape[2], -1), self.log_weights(
            parameters
        )

    def _posterior(self, prepared: Prepared, indicators: Indicators) -> tuple[Array, Array, Array]:
        """Multiples [patterns × S, G] of the posterior, their sums, and log p(x)."""
        log_probabilities, log_weights = prepared
        scores = indicators.look_up(log_probabilities).reshape(-1, *log_weights.shape)
        scores += log_weights
        scores = scores.reshape(-1, len(self.nodes))
        return scores, *normalize(scores)

    def e_step(self, prepared: Prepared, block: Patterns) -> Sums:
        posterior, totals, log_densities = self._posterior(prepared, block.indicators)
        n, n_points = len(block.weights), len(self.nodes)
        posterior = posterior.reshape(n, -1, n_points)
        posterior *= (block.weights[:, None] / totals.reshape(n, -1))[..., None]
        counts = block.indicators.tally(posterior.reshape(n, -1))
        counts = counts.reshape(len(self.variables), max(self.n_levels), -1, n_points)
        return {
            "log_likelihood": (np.ascontiguousarray(log_densities.reshape(n, -1).T) * block.weights).sum(
                axis=1
            ),
            "counts": np.ascontiguousarray(np.moveaxis(counts, 2, 0)),
            "sizes": posterior.sum(axis=0),
        }

    def finalize_statistics(self, parameters: Parameters, sums: Sums) -> Statistics:
        return {"counts": sums["counts"], "sizes": sums["sizes"]}

    def m_step(self, statistics: Statistics, previous: Parameters) -> Parameters:
        counts = statistics["counts"] + (0 if self._pseudo_counts is None else self._pseudo_counts)
        free_intercepts = self._is_threshold & ("intercepts" not in self.fixed)
        step = graded.MStep(self.nodes, counts, "slopes" not in self.fixed, free_intercepts)
        slopes, intercepts = step.maximize(*self.curves(previous))
        return {"slopes": slopes, "intercepts": intercepts[:, self._is_threshold]}

    def expected_log_density(self, statistics: Statistics, parameters: Parameters) -> Array:
        of_answers = np.vecdot(statistics["counts"], self.log_probabilities(parameters)).sum(axis=(1, 2))
        return of_answers + np.vecdot(statistics["sizes"], self.log_weights(parameters))

    def use_prior(self, prior: Prior) -> None:
        """One pseudo-row, whose answers are spread evenly over the levels whatever its ability."""
        is_level = np.insert(self._is_threshold, 0, True, axis=1)
        self._pseudo_counts = (is_level / is_level.sum(axis=1)[:, None])[..., None] * np.exp(
            self._standard_log_weights[0]
        )

    def log_prior(self, parameters: Parameters) -> Array:
        if self._pseudo_counts is None:
            return super().log_prior(parameters)
        return np.vecdot(self._pseudo_counts, self.log_probabilities(parameters)).sum(axis=(1, 2))

    def project(self, parameters: Parameters) -> Parameters:
        slopes = np.clip(parameters["slopes"], -graded.MAX_SLOPE, graded.MAX_SLOPE)
        intercepts = self.curves(parameters)[1]
        is_disordered = ((np.diff(intercepts) >= 0) & self._is_threshold[:, 1:]).any(axis=-1, keepdims=True)
        if not is_disordered.any():
            return {**parameters, "slopes": slopes}
        # Each item's intercepts must descend.
        ordered = -np.sort(np.where(self._is_threshold, -intercepts, np.inf))
        ranks = np.arange(ordered.shape[-1]) - (np.array(self.n_levels)[:, None] - 2) / 2
        intercepts = np.where(is_disordered, ordered - START_GAP * ranks, intercepts)
        return {**parameters, "slopes": slopes, "intercepts": intercepts[:, self._is_threshold]}

    def q_terms(self) -> dict[str, Array | int]:
        if self.common_slope:
            return {"slopes": 1, "intercepts": 1}
        items = 1 + np.arange(len(self.variables))
        return {"slopes": items, "intercepts": items.repeat(np.array(self.n_levels) - 1)}

    def objective_by_term(self, statistics: Statistics, parameters: Parameters) -> Array:
        """The abilities' summand, and then each item's."""
        if self.common_slope:
            return super().objective_by_term(statistics, parameters)
        counts = statistics["counts"] + (0 if self._pseudo_counts is None else self._pseudo_counts)
        by_item = np.vecdot(counts, self.log_probabilities(parameters)).sum(axis=2)
        return np.column_stack([np.vecdot(statistics["sizes"], self.log_weights(parameters)), by_item])

    def canonical_rotation(self, parameters: Parameters, given: Parameters) -> Parameters:
        """θ points the way in which the slopes sum to more than 0, unless `init` gave it a direction."""
        return self.align(parameters, {"slopes": given.get("slopes", np.ones((1, 1)))})

    def align(self, parameters: Parameters, reference: Parameters) -> Parameters:
        agreement = (parameters["slopes"] * reference["slopes"]).sum(axis=1, keepdims=True)
        return {**parameters, "slopes": parameters["slopes"] * np.copysign(1, agreement)}

    def match(self, parameters: Parameters, reference: Parameters) -> Parameters:
        return self.align(parameters, reference) if "slopes" in reference else parameters

    # What users see

    def diagnose(self, statistics: Statistics, parameters: Parameters) -> list[Notice]:
        slopes, intercepts = self.curves(parameters)
        notices = report.check_grid(slopes, intercepts, self.nodes, statistics)
        return notices if "slopes" in self.fixed else notices + report.check_slopes(self.variables, slopes[0])

    def tables(self, parameters: Parameters) -> list[dict[str, Any]]:
        return report.tables(self.variables, *self.curves(parameters))

    @property
    def public_names(self) -> list[str]:
        return ["levels", *self.specs]

    def named_arrays(self) -> list[NamedArray]:
        """An intercept has the level that the answer is above."""
        intercepts = [
            NamedArray(
                "intercepts", {"level": (item.levels or ())[:-1]}, ("intercepts", j), {"column": item.name}
            )
            for j, item in enumerate(self.variables)
        ]
        return [
            replace(array, is_logarithm=True) for array in (self.named_array("slopes", "column"), *intercepts)
        ]

    def export(self, parameters: Parameters) -> dict[str, Any]:
        slopes, intercepts = self.curves(parameters)
        return {
            "levels": [list(variable.levels or ()) for variable in self.variables],
            "slopes": np.broadcast_to(slopes[0], len(self.variables)).tolist(),
            "intercepts": [
                row[: count - 1].tolist() for row, count in zip(intercepts[0], self.n_levels, strict=True)
            ],
        }

    def parse(self, given: dict[str, Any]) -> Parameters:
        refuse_unknown(given, self.public_names)
        parsers = {"slopes": self._parse_slopes, "intercepts": self._parse_intercepts}
        return {name: parse(given[name]) for name, parse in parsers.items() if given.get(name) is not None}

    def _parse_slopes(self, given: Any) -> Array:
        slopes = parse_parameter("slopes", ParameterSpec((len(self.variables),), "real", 0), given)
        if not slopes.any():
            raise bad_init("slopes", "are all 0, from where EM cannot move. Give others, or leave them out")
        if not self.common_slope or not np.ptp(slopes):
            return slopes[:, : self.specs["slopes"].shape[0]]
        return abs(slopes).mean(axis=1, keepdims=True)

    def _parse_intercepts(self, given: Any) -> Array:
        if not isinstance(given, list) or len(given) != len(self.variables):
            raise bad_init("intercepts", f"must hold a list for each of the {len(self.variables)} items")
        rows = []
        for j, (row, count) in enumerate(zip(given, self.n_levels, strict=True)):
            rows.append(parse_parameter(f"intercepts[{j}]", ParameterSpec((count - 1,), "real", 0), row))
            if (np.diff(rows[-1]) >= 0).any():
                raise bad_init(f"intercepts[{j}]", "must descend, as a higher level is harder to exceed")
        return np.concatenate(rows, axis=1)

    # Predictions, for one run

    def _abilities(self, parameters: Parameters, rows: Rows) -> tuple[Array, Array, Array]:
        """Each pattern's posterior [patterns, G] and log p(x), and each row's pattern."""
        values, places = self._distinct(rows)
        indicators = self._encoder.indicators(values)
        posterior, totals, log_densities = self._posterior(self.prepare(parameters), indicators)
        return posterior / totals[:, None], log_densities, places

    def infer(self, parameters: Parameters, rows: Rows) -> RowResults:
        posterior, log_densities, places = self._abilities(parameters, rows)
        means = posterior @ self.nodes
        deviations = np.sqrt(np.maximum(posterior @ self.nodes**2 - means**2, 0))
        return RowResults(
            scores=means[places, None],
            score_sd=deviations[places, None],
            log_density=log_densities[places],
        )

    def impute(self, parameters: Parameters, rows: Rows) -> Array:
        posterior, _, places = self._abilities(parameters, rows)
        return (np.exp(self.log_probabilities(parameters)[0]) @ posterior.T).argmax(axis=1)[:, places]

    def draw_missing(self, parameters: Parameters, rows: Rows, rng: np.random.Generator) -> Array:
        posterior, _, places = self._abilities(parameters, rows)
        nodes = draw(posterior[places], rng)
        by_item = np.exp(self.log_probabilities(parameters)[0])  # [d, levels, G]
        return np.stack([draw(table.T[nodes], rng) for table in by_item]).astype(float)

    def sample(self, parameters: Parameters, n: int, rng: np.random.Generator) -> Rows:
        """An answer is the number of thresholds that a θ plus logistic noise exceeds."""
        (slopes,), (intercepts,) = self.curves(parameters)
        latent = slopes[:, None] * self.draw_abilities(parameters, n, rng) + rng.logistic(
            size=(len(self.variables), n)
        )
        return Rows(
            sum((latent > -column[:, None] for column in intercepts.T), np.zeros(latent.shape)), np.ones(n)
        )
