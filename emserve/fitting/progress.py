"""How far a fit has come, and which run leads."""

from math import inf, log
from typing import Any

import numpy as np

from emserve.em.state import RunBatch
from emserve.fitting.plan import Plan
from emserve.fitting.state import FitState, Subfit
from emserve.search.candidate import Search

USUAL_SIZES = 7  # that "auto" ends up trying


def fraction(plan: Plan, state: FitState) -> float:
    """An estimate that may fall, and that stays short of 1 until the end."""
    if state.stage == "done":
        return 1.0
    n_asked = plan.options.bootstrap or 0
    searching = 0.3 if n_asked else 0.99
    running = sum(_share(plan, subfit.search) for subfit in state.subfits)
    if state.stage == "bootstrap":
        return searching + (0.99 - searching) * (state.n_replicates - len(state.subfits) + running) / n_asked
    grid = plan.grid
    n_sizes = min(len(grid.sizes), USUAL_SIZES) if grid.auto_sizes else len(grid.sizes)
    n_expected = max(n_sizes * len(grid.structures), state.n_candidates) + (3 if grid.screens_lightly else 0)
    return searching * min((len(state.scores) + running) / n_expected, 1)


def _share(plan: Plan, search: Search) -> float:
    if search.screening:
        return 0.3 - 0.3 / (search.screening.generation + min(search.screening.age / 50, 1))
    if search.running is None:
        return 0.0 if search.stage == "new" else 1.0
    options, running = plan.options, search.running
    done = running.iteration.min() / options.max_iter
    if options.tol == 0:
        return float(done)
    # The gain still to come falls by about the same factor each iteration.
    scale = abs(running.current.log_likelihood[0])
    if scale > 0 and running.convergence.remaining.max() > 0 and options.tol < 1:
        done = max(done, min(log(running.convergence.remaining.max() / scale) / log(options.tol), 1))
    return 0.3 + 0.7 * float(done)


def stage(plan: Plan, state: FitState) -> str:
    if state.stage != "search":
        return state.stage
    if plan.grid.is_sweep:
        return "comparing candidates"
    return "screening starts" if state.subfits[0].search.stage in ("new", "screen") else "climbing"


def leader(state: FitState) -> dict[str, Any]:
    """The best finished candidate's run, or until there is one, the highest run so far."""
    rows = [row for subfit in state.subfits if (row := leading_row(subfit))]
    unknown = dict.fromkeys(("run", "iteration", "elbo", "log_likelihood"))
    return state.leader or max(rows, key=lambda row: row["log_likelihood"], default=unknown)


def leading_row(subfit: Subfit) -> dict[str, Any] | None:
    search = subfit.search
    if search.running is None:
        return _row(search.finished, 0) if search.finished else None
    rows = [
        _row(batch, index)
        for batch in (search.running, search.finished)
        if batch
        for index in range(len(batch))
    ]
    return max(filter(None, rows), key=lambda row: row["log_likelihood"], default=None)


def _row(runs: RunBatch, index: int) -> dict[str, Any] | None:
    if not runs.current.log_likelihood[index] > -inf:
        return None
    return {
        "run": int(runs.number[index]),
        "iteration": int(runs.iteration[index]),
        "elbo": None if np.isnan(runs.elbo[index]) else float(runs.elbo[index]),
        "log_likelihood": float(runs.current.log_likelihood[index]),
    }
