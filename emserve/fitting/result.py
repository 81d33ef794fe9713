"""What a finished search found: its figures, its warnings, and the model as a document."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from math import log
from typing import Any

import numpy as np

from emserve.blocks.source import Source
from emserve.em.parameters import is_complete, unflatten
from emserve.em.state import Stop
from emserve.errors import Notice
from emserve.fitting.plan import Plan
from emserve.fitting.summary import summarize
from emserve.numerics.arrays import Array, Parameters
from emserve.prediction.model import FORMAT, VERSION
from emserve.search import selection
from emserve.search.candidate import Search, Searcher
from emserve.search.family import Family
from emserve.search.multistart import SAME_OPTIMUM
from emserve.search.point_masses import PointMass
from emserve.search.ranking import is_nondegenerate
from emserve.search.selection import Candidate
from emserve.search.summary_statistics import shares_below, statistics_of

_STOPS = {
    "max_iter": Notice(
        "not_converged", "The run reached max_iter before it met tol. Raise options.max_iter, or options.tol."
    ),
    "pruned": Notice(
        "pruned", "The run was stopped early, as it could no longer win. Fit it alone for its optimum."
    ),
    "degenerate": Notice(
        "degenerate_run",
        "The run was ended at its last good step, because a component was turning numerically singular. "
        "Use fewer components or a simpler structure.",
    ),
    "bound_violated": Notice(
        "bound_violated",
        "A step broke ℓ(t-1) ≤ ELBO(t) ≤ ℓ(t) by more than rounding, so the run was ended at the step before "
        "it, short of the optimum. Bring the columns to similar scales, or use a simpler structure.",
    ),
}


@dataclass(frozen=True)
class CandidateResult:
    run: int
    result: dict[str, Any]  # without the parameters, which are in the document
    notices: list[Notice]
    document: dict[str, Any]
    sound: bool
    small_sample_penalty: float  # added to the criterion when candidates are ranked
    n: float
    theta: Array  # [1, P] the parameters, in the document's order
    point_mass: PointMass | None


def build_result(
    plan: Plan, choice: Candidate, searcher: Searcher, search: Search, source: Source
) -> CandidateResult | None:
    """None if no start had a finite likelihood."""
    if search.description is None or search.finished is None:
        return None
    assert search.at_best is not None and search.best is not None and search.order is not None
    multistart, sums, finished = searcher.multistart, search.description, search.finished
    family, best = multistart.family, finished.take([0])
    log_likelihood, n = float(best.current.log_likelihood[0]), float(sums["n"])
    parameters = unflatten(family.specs, search.best)

    stop_reason = Stop.NAMES[best.stop[0]]
    agreeing = finished.number[abs(finished.current.log_likelihood - log_likelihood) <= 2.5 * SAME_OPTIMUM]
    n_starts = multistart.budget.n_starts
    bic = -2 * log_likelihood + family.n_parameters * log(n)
    model = plan.spec.for_candidate(choice).model_dump(mode="json")
    result = {
        "model": model,
        "log_likelihood": log_likelihood,
        "n_parameters": family.n_parameters,
        "n_rows": int(sums["n_rows"]),
        "aic": -2 * log_likelihood + 2 * family.n_parameters,
        "bic": bic,
        "icl": bic - 2 * float(sums["log_certainty"]) if "log_certainty" in sums else None,
        "converged": stop_reason == "converged",
        "stop_reason": stop_reason,
        "n_iterations": int(best.iteration[0]),
        "n_passes": int(best.passes[0]),
        "n_starts": n_starts,
        "n_starts_at_best": min(int(search.at_best[agreeing - search.first_run].sum()), n_starts),
        "monotone": stop_reason != "bound_violated",
    }
    document = {
        "format": FORMAT,
        "version": VERSION,
        "model": model,
        "layout": asdict(plan.layout),
        "parameters": family.export(parameters),
        "order": search.order.tolist(),
        "summary": summarize(plan.family, family, parameters, sums),
        "density_quantiles": None,
        "sequences": None,
    }
    if search.edges is not None:
        document["density_quantiles"] = {
            "log_density": search.edges.tolist(),
            "share_below": shares_below(sums["histogram"]).tolist(),
        }
    if carried := {name: np.concatenate(sums[name]).tolist() for name in sums if name.startswith("carried_")}:
        document["sequences"] = {**source.ends(), "states": carried}

    statistics = statistics_of(family, parameters, sums)
    notices = family.diagnose(statistics, parameters) + plan.spec.check_identifiability(family)
    if stop_reason in _STOPS:
        notices.append(_STOPS[stop_reason])
    n_values = family.n_values(sums["n_cells"])
    notices += _diagnostics(family, parameters, multistart.given, result, n_values)
    sound, small_sample_penalty = bool(is_nondegenerate(family, best)[0]), 0.0
    if plan.grid.is_sweep and (
        small_sample_penalty := selection.small_sample_penalty(family.n_parameters, n_values)
    ):
        detail = (
            f"With {family.n_parameters} parameters for so little data, the criterion rewards chance patterns, "
            f"so this candidate was ranked as if it were {small_sample_penalty:.0f} higher. Use more rows."
        )
        notices.append(Notice("few_rows", detail))
    return CandidateResult(
        int(best.number[0]),
        result,
        notices,
        document,
        sound,
        small_sample_penalty,
        n,
        search.best,
        search.point_mass,
    )


def _diagnostics(
    family: Family, parameters: Parameters, given: Parameters, result: dict[str, Any], n_values: float
) -> Iterator[Notice]:
    if result["n_starts"] > 1 and result["n_starts_at_best"] == 1:
        yield Notice(
            "best_found_once",
            f"Only one start of {result['n_starts']} reached this optimum, so a better one may exist. "
            "Raise options.n_starts, or use fewer components.",
        )
    if family.n_parameters > n_values:
        yield Notice(
            "not_identified",
            f"The model has {family.n_parameters} parameters for {n_values:.0f} values, so the data cannot "
            "determine them. Use fewer components or a simpler structure.",
        )
    if result["icl"] is not None and family.classes is None and is_complete(family.specs, given):
        distances = family.distances(parameters, given)
        moved = [
            f"{k} is now nearest to the old {old}"
            for k, old in enumerate(distances.argmin(axis=0))
            if distances[old, k] < distances[k, k]
        ]
        if moved:
            yield Notice(
                "components_moved",
                f"Components kept their numbers but changed places: {'; '.join(moved)}. "
                "Check whatever relies on their meaning.",
            )
