"""One run of EM on rows that fit in memory, for work that keeps no trace and no checkpoint."""

from typing import Any

import numpy as np

from emserve.em import iteration
from emserve.em.convergence import EMOptions
from emserve.em.generalized import e_step_function
from emserve.em.model import LatentModel
from emserve.em.state import RunBatch, Stop
from emserve.numerics import cancellation
from emserve.numerics.arrays import Array


def run_on_block(model: LatentModel, block: Any, theta: Array, max_iter: int, tolerance: float) -> RunBatch:
    """From θ [1, P], until less than `tolerance` is left to gain. ℓ lacks the Jacobian of the columns' transforms."""
    options = EMOptions(max_iter, tolerance, accelerate=True)
    runs = RunBatch.starting_at(theta, np.zeros(1, int))
    while runs.stop[0] == Stop.RUNNING:
        cancellation.check()
        sums = e_step_function(model, runs.proposal.theta, runs.proposal.posterior_theta)(block)
        # With a size of 1, the tolerance is of the whole objective, and not for each row.
        runs, _ = iteration.advance(model, options, runs, sums | {"size": 1.0, "log_jacobian": 0.0})
    return runs
