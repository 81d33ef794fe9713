"""Whether a fit can be trusted, in plain words."""

from dataclasses import dataclass
from typing import Any, Literal

from sqlalchemy import Row

from emserve_service.dashboard.formatting import counted

Tone = Literal["good", "warn", "bad", "note"]

_STOPS = {
    "max_iter": "It reached its limit of {iterations}, so it may be short of the optimum.",
    "max_seconds": "Its time ran out after {iterations}, so it may be short of the optimum.",
    "degenerate": "It was ended after {iterations}, as a component was collapsing.",
}


@dataclass(frozen=True)
class Diagnostic:
    tone: Tone
    headline: str
    detail: str


def diagnose(fit: Row[Any]) -> list[Diagnostic]:
    if fit.status == "failed":
        return [Diagnostic("bad", "The fit failed", fit.error["detail"])]
    if fit.status == "cancelled":
        detail = "There is no result. Whatever it had reached is shown below."
        return [Diagnostic("note", "The fit was cancelled", detail)]
    if fit.result is None:
        return []
    return [_convergence(fit), _bound(fit.result), _agreement(fit.result)]


def _convergence(fit: Row[Any]) -> Diagnostic:
    iterations = counted(fit.result["n_iterations"], "iteration")
    if fit.result["converged"]:
        detail = f"After {iterations}, to a tolerance of {fit.options['tol']:.2g} per row."
        return Diagnostic("good", "Converged", detail)
    detail = _STOPS.get(fit.result["stop_reason"], "It was stopped after {iterations}, short of the optimum.")
    return Diagnostic("warn", "Did not converge", detail.format(iterations=iterations))


def _bound(result: dict[str, Any]) -> Diagnostic:
    if result["monotone"]:
        subject = "With the log-prior added, the ELBO" if result.get("log_prior") else "The ELBO"
        return Diagnostic("good", "The bound held", f"{subject} never fell, and never passed the likelihood.")
    return Diagnostic(
        "bad", "The bound broke", "A step lost more than rounding explains, so the run was ended."
    )


def _agreement(result: dict[str, Any]) -> Diagnostic:
    agreeing, starts = result["n_starts_at_best"], result["n_starts"]
    if starts == 1:
        return Diagnostic("note", "One start", "No other start was tried, so none confirms this optimum.")
    headline = f"{agreeing:,} of {starts:,} starts"
    if agreeing > 1:
        return Diagnostic(
            "good", f"{headline} agreed", "Different starting points reached this same optimum."
        )
    return Diagnostic("warn", f"Only {headline} got here", "A better optimum may exist. Try more starts.")
