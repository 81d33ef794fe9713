"""Standard errors from the observed information, or from the sandwich.

There are four rounds, each of which needs the one before: find the parameters on a boundary; choose coordinates
for the others; take the derivatives; invert the information. A piece's value names its task.
"""

from dataclasses import asdict, replace
from math import prod
from typing import Any

import numpy as np

from emserve.errors import Notice
from emserve.fitting.analyses.base import Analysis
from emserve.fitting.analyses.uncertainty import with_uncertainty
from emserve.fitting.analyses.validation import MOST_PARAMETERS, too_many_parameters
from emserve.fitting.context import FitContext
from emserve.fitting.plan import Plan
from emserve.fitting.result import CandidateResult
from emserve.fitting.state import FitState, Piece
from emserve.inference import boundary, information, sandwich
from emserve.inference.coordinates import Coordinates, find_axes, free_coordinates
from emserve.inference.delta_method import DeltaMethod
from emserve.inference.information import Objective, Steps
from emserve.inference.shown import Uncertainty
from emserve.model.family import Family
from emserve.model.passes import Pass
from emserve.search.budget import pass_cost

PIECE_COST, MOST_PIECES = 3e8, 16  # nanoseconds; pieces of one task
Q_COST, LEAST_PASS = 70, 6e5  # nanoseconds: for each number in θ; however few the rows
AXES_AT_ONCE = 8
FAR_FROM_MAXIMUM = 0.5  # a gain in ℓ still to come: the estimates are then about a standard error off

OUT_OF_TIME = Notice(
    "no_standard_errors",
    "The fit reached max_seconds before it had standard errors. Raise options.max_seconds.",
)
NO_MAXIMUM = Notice(
    "no_standard_errors",
    "The estimate is not at a maximum of the likelihood, so its curvature gives no standard errors. "
    "Raise options.max_iter, or lower options.tol.",
)
Value = dict[str, Any]


class StandardErrors(Analysis):
    name = "standard errors"

    def n_passes(self, plan: Plan, family: Family) -> float:
        if plan.options.standard_errors is None:
            return 0
        one_pass = max(pass_cost(family, int(plan.profile.n)), LEAST_PASS)
        each = 7 if plan.options.standard_errors == "sandwich" else 3
        return each * (family.n_parameters + 1) + _cost_of_differences(family) / one_pass

    def _tasks(self, context: FitContext, state: FitState) -> list[tuple[str, int, int]]:
        """Of the rounds that can have begun: each piece's task, its share of it, and the number of shares."""
        family = context.family(state.winner.candidate)
        if family.n_parameters > MOST_PARAMETERS:
            return []
        cost = 2 * family.n_parameters * pass_cost(family, context.n_rows) + _cost_of_differences(family)
        n_shares = int(np.clip(cost / PIECE_COST, 1, MOST_PIECES))
        tasks: list[tuple[str, int, int]] = []
        derivatives = ["information", "scores"][: 1 + (context.plan.options.standard_errors == "sandwich")]
        for names, count in (
            (["boundaries"], n_shares),
            (["steps"], 1),
            (derivatives, n_shares),
            (["invert"], 1),
        ):
            if len(state.results) >= len(tasks):
                tasks += [(name, share, count) for name in names for share in range(count)]
        return tasks

    def n_pieces(self, context: FitContext, state: FitState) -> int:
        return len(self._tasks(context, state))

    def piece(self, context: FitContext, state: FitState, number: int) -> Piece:
        task, share, n_shares = self._tasks(context, state)[number]
        earlier: Value = {}
        for _, (name, found) in sorted(state.results, key=lambda pair: pair[0]):
            earlier[name] = earlier.get(name, []) + found
        value = {"task": task, "next": share, "stride": n_shares, "found": [], "n": state.winner.n, **earlier}
        return replace(super().piece(context, state, number), value=value)

    def step(self, context: FitContext, piece: Piece) -> Piece:
        """A task gives what it has found so far, and into how many parts it falls."""
        value = piece.value
        found, n_parts = getattr(_Tasks(context, piece), value["task"])(value["next"], value["found"])
        if (following := value["next"] + value["stride"]) < n_parts:
            return piece.going_on(value | {"next": following, "found": found})
        return piece.done((value["task"], found))

    def finish(self, context: FitContext, state: FitState, results: list[Any]) -> CandidateResult:
        best = state.winner
        inverted = [found[0] for task, found in results if task == "invert"]
        if (n_parameters := best.figures["n_parameters"]) > MOST_PARAMETERS:
            notice = Notice("no_standard_errors", f"{too_many_parameters(n_parameters)}.")
            return replace(best, notices=[*best.notices, notice])
        if not inverted or inverted[0] is None:
            return replace(best, notices=[*best.notices, NO_MAXIMUM if inverted else OUT_OF_TIME])
        if context.plan.options.standard_errors == "sandwich":
            best = replace(best, notices=best.notices + context.design.notices())
        return with_uncertainty(context.family(best.candidate), best, Uncertainty(**inverted[0]))


def axes_at_once(family: Family, n_rows: int) -> int:
    """How many axes one step tries for a boundary."""
    return max(AXES_AT_ONCE, int(PIECE_COST / pass_cost(family, n_rows) / 10))


def _cost_of_differences(family: Family) -> float:
    """Nanoseconds: Q is evaluated four times for each pair of parameters."""
    return 2 * family.n_parameters**2 * Q_COST * sum(prod(spec.shape) for spec in family.specs.values())


class _Tasks:
    def __init__(self, context: FitContext, piece: Piece) -> None:
        self._context = context
        self._theta = piece.theta
        self._earlier = piece.value
        self._family = context.family(piece.candidate)
        passes = context.passes(piece.candidate, None)
        self._objective = Objective(self._family, lambda theta: passes.total(Pass(theta)))
        if "steps" in self._earlier:
            ((saved, steps, has_q, self._held),) = self._earlier["steps"]
            self._coordinates = Coordinates.restored(self._family, piece.theta, saved)
            self._steps = Steps(**steps)
            self._objective = replace(self._objective, has_q=has_q)

    def boundaries(self, part: int, found: list[int]) -> tuple[list[int], int]:
        axes = find_axes(self._family, self._theta)
        count = axes_at_once(self._family, self._context.n_rows)
        chosen = np.arange(len(axes))[part * count : (part + 1) * count]
        ends = boundary.reachable_ends(self._objective, self._theta, axes, chosen)
        return found + ends[:, 0].tolist(), -(-len(axes) // count)

    def steps(self, part: int, found: list[Any]) -> tuple[list[Any], int]:
        axes = find_axes(self._family, self._theta)
        n = self._earlier["n"]
        held = axes.together_with(self._earlier["boundaries"])
        coordinates = free_coordinates(self._family, self._theta, axes, held)
        by_q = information.find_steps(self._objective, coordinates, n)
        steps = by_q or information.find_steps(replace(self._objective, has_q=False), coordinates, n)
        assert steps is not None
        return [(coordinates.scaled(steps.lengths).saved(), asdict(steps), by_q is not None, held)], 1

    def information(self, part: int, found: list[Any]) -> tuple[list[Any], int]:
        if part < len(self._coordinates):
            row, neighbours = information.information_row(self._objective, self._coordinates, part)
            moved = np.flatnonzero((neighbours != self._theta).any(axis=0))
            found = [*found, (part, row, moved, neighbours[:, moved])]
        return found, len(self._coordinates)

    def scores(self, part: int, found: list[Any]) -> tuple[list[Any], int]:
        design = self._context.design
        edges = design.source.edges(sandwich.score_block_rows(self._family, len(self._coordinates))).tolist()
        if part < len(edges) - 1:
            rows = design.source.rows(edges[part], edges[part + 1])
            scores = sandwich.unit_scores(self._family, self._coordinates, rows)
            found = [design.add_scores(found[0] if found else None, rows, edges[part], scores)]
        return found, len(edges) - 1

    def invert(self, part: int, found: list[Any]) -> tuple[list[Value | None], int]:
        p = len(self._coordinates)
        design = self._context.design
        matrix = np.empty((p, p))
        neighbours = np.tile(self._theta, (p, 2, 1))
        for i, row, moved, values in self._earlier["information"]:
            matrix[i, i:] = matrix[i:, i] = row
            neighbours[i][:, moved] = values
        inverse = information.invert(self._objective, self._coordinates, self._steps, matrix)
        if inverse.remaining_gain > FAR_FROM_MAXIMUM:
            return [None], 1
        covariance = inverse.covariance
        degrees_of_freedom = None
        if "scores" in self._earlier:
            covariance = (
                covariance @ design.score_variance(design.merged(self._earlier["scores"])) @ covariance
            )
            degrees_of_freedom = design.n_units - 1
        delta = DeltaMethod(self._family, self._theta, neighbours)
        on_boundary = delta.on_boundary(find_axes(self._family, self._theta), self._held)
        return [
            vars(
                delta.uncertainty(covariance, degrees_of_freedom, on_boundary, delta.not_identified(inverse))
            )
        ], 1
