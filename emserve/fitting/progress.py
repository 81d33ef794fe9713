"""How far a fit has come, and which run leads."""

from math import inf, log
from typing import Any

import numpy as np

from emserve.em.runs import Runs
from emserve.em.search import Search
from emserve.fitting.campaign import Job, State
from emserve.fitting.plan import Plan

USUAL_SIZES = 7  # that "auto" ends up trying


def fraction(plan: Plan, state: State) -> float:
    """An estimate that may fall, and that stays short of 1 until the end."""
    if state.stage == "done":
        return 1.0
    n_asked = plan.options.bootstrap or 0
    searching = 0.3 if n_asked else 0.99
    going = sum(_share(plan, job.search) for job in state.jobs)
    if state.stage == "bootstrap":
        return searching + (0.99 - searching) * (state.n_replicates - len(state.jobs) + going) / n_asked
    grid = plan.grid
    n_sizes = min(len(grid.sizes), USUAL_SIZES) if grid.auto_sizes else len(grid.sizes)
    n_expected = max(n_sizes * len(grid.structures), state.n_candidates) + (3 if grid.screens_lightly else 0)
    return searching * min((len(state.scores) + going) / n_expected, 1)


def _share(plan: Plan, search: Search) -> float:
    if search.exploration:
        return 0.3 - 0.3 / (search.exploration.generation + min(search.exploration.age / 50, 1))
    if search.going is None:
        return 0.0 if search.stage == "new" else 1.0
    options, going = plan.options, search.going
    done = going.iteration.min() / options.max_iter
    if options.tol == 0:
        return float(done)
    # The gain still to come falls by about the same factor each iteration.
    scale = abs(going.log_likelihood[0])
    if scale > 0 and going.remaining.max() > 0 and options.tol < 1:
        done = max(done, min(log(going.remaining.max() / scale) / log(options.tol), 1))
    return 0.3 + 0.7 * float(done)


def stage(plan: Plan, state: State) -> str:
    if state.stage != "search":
        return state.stage
    if plan.grid.is_sweep:
        return "comparing candidates"
    return "screening starts" if state.jobs[0].search.stage in ("new", "explore") else "climbing"


def leader(state: State) -> dict[str, Any]:
    """The best finished candidate's run, or until there is one, the highest run so far."""
    rows = [row for job in state.jobs if (row := leading_row(job))]
    unknown = dict.fromkeys(("run", "iteration", "elbo", "log_likelihood"))
    return state.leader or max(rows, key=lambda row: row["log_likelihood"], default=unknown)


def leading_row(job: Job) -> dict[str, Any] | None:
    search = job.search
    if search.going is None:
        return _row(search.ended, 0) if search.ended else None
    rows = [
        _row(batch, index) for batch in (search.going, search.ended) if batch for index in range(len(batch))
    ]
    return max(filter(None, rows), key=lambda row: row["log_likelihood"], default=None)


def _row(runs: Runs, index: int) -> dict[str, Any] | None:
    if not runs.log_likelihood[index] > -inf:
        return None
    return {
        "run": int(runs.number[index]),
        "iteration": int(runs.iteration[index]),
        "elbo": None if np.isnan(runs.elbo[index]) else float(runs.elbo[index]),
        "log_likelihood": float(runs.log_likelihood[index]),
    }
