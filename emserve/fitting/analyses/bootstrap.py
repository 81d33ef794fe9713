"""Standard errors and percentile intervals, from bootstrap replicates."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from emserve.em.data import Rows
from emserve.em.parameters import unflatten
from emserve.errors import Notice
from emserve.fitting.analyses.base import Analysis, refit_step, refitted
from emserve.fitting.context import FitContext
from emserve.fitting.plan import Plan
from emserve.fitting.result import CandidateResult
from emserve.fitting.state import FitState, Piece
from emserve.numerics.arrays import Array
from emserve.search.family import Family

LISTED_ESTIMATES = 1000  # in the summary's table; the result has them all
PASSES_PER_REPLICATE = 20


@dataclass(frozen=True)
class Resampling:
    replicate: int

    def __call__(self, rows: Rows, start: int, seed: int) -> Rows:
        return rows.resampled(np.random.default_rng([seed, self.replicate, start]))


class Bootstrap(Analysis):
    name = "bootstrap"

    def n_passes(self, plan: Plan, family: Family) -> float:
        options = plan.options
        passes = min(options.max_iter, PASSES_PER_REPLICATE) if options.tol else options.max_iter
        return (options.bootstrap or 0) * passes

    def n_pieces(self, context: FitContext, state: FitState) -> int:
        return context.plan.options.bootstrap or 0

    def step(self, context: FitContext, piece: Piece) -> Piece:
        refit = refit_step(context, piece, Resampling(piece.number))
        return piece.done(refitted(context, piece, refit)) if refit.stage == "done" else piece.going_on(refit)

    def finish(self, context: FitContext, state: FitState, results: list[Any]) -> CandidateResult:
        """A replicate counts if it converged, and is no more degenerate than the winner."""
        best = state.winner
        points = [theta for theta, degenerate in results if best.score.degenerate or not degenerate]
        return with_uncertainty(context.family(best.candidate), best, points, self.n_pieces(context, state))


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
