"""What a finished refinement found: its figures, its warnings, and the model as a document."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import isfinite, log
from typing import Any

from emserve.documents.memory import Memory
from emserve.documents.model import ModelDocument, SequenceEnds
from emserve.documents.quantiles import with_averaged_quantiles
from emserve.em import iteration
from emserve.em.data import Rows
from emserve.em.parameters import flatten, is_complete, unflatten
from emserve.em.prior import NeedsPrior
from emserve.em.state import RunBatch, Stop
from emserve.errors import Decision, Notice
from emserve.fitting.context import FitContext
from emserve.fitting.residual_warnings import residual_warnings
from emserve.fitting.summary import summarize
from emserve.fitting.updates.memory import (
    converted_memory,
    earlier_log_likelihood,
    entropies_of,
    memory_of,
    part_key,
    with_earlier_rows,
)
from emserve.fitting.updates.sequences import joined_ends
from emserve.model.description.last_pass import criteria_n, e_step_sums, final_states
from emserve.model.description.rare_groups import rare_group
from emserve.model.family import Family, Rotatable
from emserve.model.residuals import HasPairResiduals
from emserve.model.selection import Candidate, Score, penalty, small_sample_penalty
from emserve.numerics.arrays import Array, Parameters, Statistics, Sums
from emserve.search.refinement import Refinement, is_degenerate
from emserve.search.standing import AGREEING
from emserve.specs.layout import Layout

CRITERIA = ("aic", "bic", "sabic", "caic")
PAIRED_ROWS = 50_000  # of the sample on which pairs are tested for a warning
STOPS = {
    "max_iter": Notice(
        "not_converged", "The run reached max_iter before it met tol. Raise options.max_iter, or options.tol."
    ),
    "pruned": Notice(
        "pruned", "The run was stopped early, as it could no longer win. Fit it alone for its optimum."
    ),
    "degenerate": NeedsPrior(
        "degenerate_component",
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
    candidate: Candidate
    number: int
    run: int | None  # None if it was only screened
    figures: dict[str, Any]  # the API's `result`, without the parameters, which are in the document
    notices: list[Notice]
    document: ModelDocument
    score: Score
    gain: float  # that one more EM step would bring
    n: float
    theta: Array  # [1, P] in the document's order
    rare_rows: Rows | None
    uncertainty: dict[str, Any] | None = None  # an `Uncertainty`'s fields, where groups will share them out

    @property
    def rank(self) -> tuple[bool, float, int]:
        return *self.score.rank, self.number


def build_result(context: FitContext, work: Refinement) -> CandidateResult | None:
    """None if no start had a finite likelihood."""
    if (sums := work.description) is None or work.described is None:
        return None
    plan = context.plan
    family = context.family(work.candidate)
    theta = work.described.theta
    parameters = unflatten(family.specs, theta)
    expected = e_step_sums(sums)
    statistics = family.finalize_statistics(parameters, expected)
    log_likelihood = float(expected["log_likelihood"][0] + expected["log_jacobian"])
    if not isfinite(log_likelihood):
        return None
    notices = family.diagnose(statistics, parameters) + context.check_identifiability(work.candidate)
    notices += residual_warnings(family, sums)
    if isinstance(family, HasPairResiduals):
        sample = context.source().sample(PAIRED_ROWS, family.sample_windows)
        notices += family.pair_warnings(parameters, sample, plan.spec.weight_type == "sampling")
    notices += plan.spec.decisions(work.candidate)
    if runs := work.finished:
        best = runs.take([0])
        run = int(best.number[0])
        log_likelihood = float(best.current.log_likelihood[0])
        degenerate = bool(is_degenerate(family, best)[0])
        gain = 0.0
        search = _search_figures(work, runs)
        notices += _stop_warnings(search)
    else:
        run = None
        degenerate, gain = _screened_verdict(context, work, statistics, expected)
        search = {}

    n_rows = int(sums["n_rows"])
    # From here on, the figures are of all the rows that count.
    sums = with_earlier_rows(family, parameters, sums, plan.retained.memory if plan.retained else None)
    retained = earlier_log_likelihood(family, parameters)
    n = criteria_n(sums)
    n_values = family.n_values(sums["n_cells"])
    n_parameters = family.n_parameters
    if n != sums["n"]:
        notices.append(_n_counts_sequences(n))
    criteria = {name: penalty(name, n_parameters, n) - 2 * (log_likelihood + retained) for name in CRITERIA}
    bic = criteria["bic"]
    figures: dict[str, Any] = {
        "model": context.model_of(work.candidate),
        "log_likelihood": log_likelihood,
        "log_prior": float(family.log_prior(parameters)[0]),
        "n_parameters": n_parameters,
        "n_rows": n_rows,
        "effective_rows": float(sums["n_rows"]),
        "retained_log_likelihood": retained,
        **criteria,
        "icl": bic - 2 * float(sums["log_certainty"]) if "log_certainty" in sums else None,
        **_class_figures(sums),
        "degenerate": degenerate,
        "small_sample_penalty": small_sample_penalty(n_parameters, n_values),
        **search,
    }
    if isinstance(family, Rotatable) and (rotation := family.describe_rotation(parameters)):
        figures["rotation"] = rotation
    notices += _identity_warnings(family, parameters, context.given(work.candidate), figures, n_values)
    extra = figures["small_sample_penalty"] if plan.grid.n_candidates > 1 else 0.0
    if extra:
        notices.append(_few_rows(n_parameters, extra))
    criterion = figures[plan.options.criterion]
    score = Score(
        (bic if criterion is None else criterion) + extra, extra, n_parameters, degenerate, run is not None
    )
    document = _document(context, work, parameters, sums)
    rare_rows = rare_group(sums.get("worst_rows", []))
    return CandidateResult(
        work.candidate, work.number, run, figures, notices, document, score, gain, n, theta, rare_rows
    )


def _screened_verdict(
    context: FitContext, work: Refinement, statistics: Statistics, expected: Sums
) -> tuple[bool, float]:
    """Whether an optimum that has no run is degenerate, and what one more EM step on the whole data would gain."""
    assert work.optima is not None and work.described is not None
    if context.sample_is_whole:
        return bool(work.optima.degenerate[0]), 0.0
    family = context.family(work.candidate)
    theta = work.described.theta
    degenerate = family.degenerate(statistics, unflatten(family.specs, theta))
    posterior = iteration.e_step(family, theta, expected)
    gain = iteration.m_step(family, posterior, theta, expected).lower_bound - posterior.objective
    return bool(degenerate[0]), float(gain[0])


def _n_counts_sequences(n: float) -> Decision:
    detail = (
        f"The sequences are many and short, so the n of BIC and the other criteria counts those {n:,.0f}, "
        "and not their rows. The criterion 'aic' has no n."
    )
    return Decision("n_counts_sequences", detail, "options.criterion")


def _few_rows(n_parameters: int, extra: float) -> Notice:
    detail = (
        f"With {n_parameters} parameters for so little data, the criterion rewards chance patterns, "
        f"so this candidate was ranked as if it were {extra:.0f} higher. Use more rows."
    )
    return Notice("few_rows", detail)


def _class_figures(sums: Sums) -> dict[str, float | None]:
    sizes = sums.get("sizes", ())
    n = sums["n"]
    n_classes = len(sums.get("members", ()))  # a noise component is one
    has_entropy = n_classes > 1 and "entropy" in sums
    return {
        "classification_entropy": float(1 - sums["entropy"] / (n * log(n_classes))) if has_entropy else None,
        "smallest_share": float(min(sizes) / n) if len(sizes) else None,
    }


def _search_figures(work: Refinement, runs: RunBatch) -> dict[str, Any]:
    """`runs` are in order from the best."""
    stop_reason = Stop.NAMES[runs.stop[0]]
    objective = runs.current.objective
    n_starts = work.n_starts or len(runs)
    n_at_best = (
        work.n_reaching[0] if work.n_reaching else int((abs(objective - objective[0]) <= AGREEING).sum())
    )
    return {
        "converged": stop_reason == "converged",
        "stop_reason": stop_reason,
        "n_iterations": int(runs.iteration[0]),
        "n_passes": int(runs.passes[0]),
        "n_starts": n_starts,
        "n_starts_at_best": min(n_at_best, n_starts),
        "monotone": stop_reason != "bound_violated",
    }


def _stop_warnings(search: dict[str, Any]) -> Iterator[Notice]:
    if search["stop_reason"] in STOPS:
        yield STOPS[search["stop_reason"]]
    if search["n_starts"] > 1 and search["n_starts_at_best"] == 1:
        yield Notice(
            "best_found_once",
            f"Only one start of {search['n_starts']} reached this optimum, so a better one may exist. "
            "Raise options.n_starts, or use fewer components.",
        )


def _document(context: FitContext, work: Refinement, parameters: Parameters, sums: Sums) -> ModelDocument:
    assert work.order is not None
    plan = context.plan
    family = context.family(work.candidate)
    carried = {name: states.tolist() for name, states in final_states(sums).items()}
    ends = SequenceEnds(**context.source().ends(), states=carried) if carried else None
    # An update has the earlier document's layout.
    layout = plan.layout if plan.retained else with_averaged_quantiles(plan.layout)
    return ModelDocument(
        model=context.model_of(work.candidate),
        layout=layout,
        parameters=family.export(parameters),
        order=work.order.tolist(),
        summary=summarize(plan.family, family, parameters, sums),
        profile=plan.profile,
        memory=_memory(context, work.candidate, layout, parameters, sums) if work.finished else None,
        group_choices=_group_choices(context, work.candidate),
        sequences=joined_ends(ends, plan.retained.sequences) if ends and plan.retained else ends,
    )


def _memory(
    context: FitContext, candidate: Candidate, layout: Layout, parameters: Parameters, sums: Sums
) -> Memory | None:
    """In the document's layout."""
    plan = context.plan
    family = context.family(candidate)
    posterior = iteration.e_step(family, flatten(family.specs, parameters), e_step_sums(sums))
    (entropy,) = entropies_of(family, parameters, posterior.statistics, posterior.log_likelihood).tolist()
    memory = memory_of(family, posterior.statistics, entropy, sums)
    if memory is None:
        return None
    if layout != plan.layout:
        stored = plan.spec.for_candidate(candidate).build(
            replace(layout, fixed=frozenset(plan.options.fixed))
        )
        memory = converted_memory(memory, stored, family)
    parts = plan.retained.memory.parts if plan.retained else {}
    parts = parts | dict.fromkeys(map(part_key, plan.part_hashes), 1.0)
    return replace(memory, fixed=plan.options.fixed, parts=parts)


def _group_choices(context: FitContext, candidate: Candidate) -> dict[str, Any]:
    plan = context.plan
    chosen = context.model_of(candidate)
    left_open = {name: value for name, value in plan.model.items() if value != chosen[name]}
    return left_open | plan.group_choices if plan.n_groups else {}


def _identity_warnings(
    family: Family, parameters: Parameters, given: Parameters, figures: dict[str, Any], n_values: float
) -> Iterator[Notice]:
    if family.n_parameters > n_values:
        yield Notice(
            "not_identified",
            f"The model has {family.n_parameters} parameters for {n_values:.0f} values, so the data cannot "
            "determine them. Use fewer components or a simpler structure.",
        )
    if figures["icl"] is not None and family.classes is None and is_complete(family.specs, given):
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
