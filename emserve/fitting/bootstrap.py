"""Standard errors and percentile intervals, from bootstrap replicates."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from emserve.em.parameters import flatten, unflatten
from emserve.em.state import Stop
from emserve.errors import Notice
from emserve.fitting.context import FitContext
from emserve.fitting.result import CandidateResult
from emserve.numerics.arrays import Array
from emserve.search.family import Family
from emserve.search.refinement import Refinement, is_degenerate

LISTED_ESTIMATES = 1000  # in the summary's table; the result has them all


def estimate_of(context: FitContext, replicate: Refinement, best: CandidateResult | None) -> Array | None:
    """[1, P], aligned with the winner. A replicate counts if it converged, and is no more degenerate than that."""
    runs, family = replicate.finished, context.family(replicate.candidate)
    assert runs is not None and best is not None
    converged = runs.stop[0] == (Stop.CONVERGED if context.options.em.tol else Stop.MAX_ITER)
    if not converged or (is_degenerate(family, runs)[0] and not best.score.degenerate):
        return None
    estimate, reference = (unflatten(family.specs, theta) for theta in (runs.current.theta, best.theta))
    return flatten(family.specs, family.align(estimate, reference))


def _interval(values: Array) -> Array:
    """[…, 2]. Ranks p (B + 1) keep the coverage at 95% even with few replicates."""
    return np.moveaxis(np.quantile(values, [0.025, 0.975], axis=0, method="weibull"), 0, -1)


def _over_numbers(statistic: Callable[[Array], Array], exports: Sequence[Any]) -> Any:
    """Like one export, with the statistic across all of them in place of each number. Names stay."""
    first = exports[0]
    if isinstance(first, dict):
        return {name: _over_numbers(statistic, [export[name] for export in exports]) for name in first}
    return statistic(np.array(exports)).tolist() if np.asarray(first).dtype.kind == "f" else first


def _estimates(path: str, estimate: Any, error: Any, interval: Any) -> Iterator[list[Any]]:
    if isinstance(estimate, dict):
        for name, value in estimate.items():
            yield from _estimates(f"{path}.{name}" if path else name, value, error[name], interval[name])
    elif isinstance(estimate, list):
        for index, value in enumerate(estimate):
            yield from _estimates(f"{path}[{index}]", value, error[index], interval[index])
    elif isinstance(estimate, float):
        yield [path, estimate, error, *interval]


def with_uncertainty(
    family: Family, best: CandidateResult, points: list[Array], n_asked: int
) -> CandidateResult:
    """`points` are the [1, P] parameters of the replicates that succeeded."""
    n_failed, notices = n_asked - len(points), list(best.notices)
    figures = {**best.figures, "replicates": {"succeeded": len(points), "failed": n_failed}}
    if n_failed:
        detail = (
            f"{n_failed} of {n_asked} bootstrap replicates collapsed or did not converge in time, and are left "
            "out, so the intervals may be too narrow. Use fewer components, or raise max_iter or max_seconds."
        )
        notices.append(Notice("replicates_failed", detail))
    if len(points) < 2:
        return replace(best, figures=figures, notices=notices)

    replicates = [unflatten(family.specs, point) for point in points]
    exports = [family.export(replicate) for replicate in replicates]
    figures["standard_errors"] = _over_numbers(
        lambda values: (values - values[0]).std(axis=0, ddof=1), exports
    )
    figures["intervals"] = _over_numbers(_interval, exports)

    summary = dict(best.document["summary"])
    estimates = _estimates("", best.document["parameters"], figures["standard_errors"], figures["intervals"])
    table = {
        "title": "Estimates with 95% intervals",
        "columns": ["parameter", "estimate", "standard error", "lower", "upper"],
        "rows": [row for row, _ in zip(estimates, range(LISTED_ESTIMATES), strict=False)],
    }
    summary["tables"] = [*summary["tables"], table]
    if family.component_means(replicates[0]) is not None:
        bounds = _interval(np.array([family.component_means(replicate) for replicate in replicates]))
        summary["components"] = [
            {**component, "intervals": _typical_intervals(family, bounds[k])}
            for k, component in enumerate(summary["components"])
        ]
    return replace(best, figures=figures, notices=notices, document={**best.document, "summary": summary})


def _typical_intervals(family: Family, bounds: Array) -> dict[str, list[float]]:
    return {
        variable.name: variable.restore(pair).tolist()
        for variable, pair in zip(family.variables, bounds, strict=True)
        if variable.levels is None and np.isfinite(pair).all()
    }
