"""The interface of accelerators, and the guard behind which none can break the bound.

An accelerator only offers a point. EM takes an E-step there and an M-step from it, and goes on from the result
only if its ELBO is at least the objective at θ_t. So every iteration in a trace ends with an M-step.
"""

from abc import ABC, abstractmethod

import numpy as np

from emserve.em.parameters import ParameterSpecs
from emserve.em.state import Acceleration, Phase, RunBatch, Update
from emserve.numerics.arrays import Array, choose


class Accelerator(ABC):
    needed_from_start = False  # plain EM is too slow even to tell good starts from poor ones
    fixed: frozenset[str] = frozenset()  # the specs that are fixed as wholes

    @abstractmethod
    def extrapolate(
        self, specs: ParameterSpecs, before: RunBatch, runs: RunBatch, accepted: Array, refused: Array
    ) -> tuple[Array, Acceleration]:
        """Points [S, P] to try next, NaN for runs with none, and the accelerator's new state.

        The `accepted` runs have moved since `before`. For the `refused`, the last extrapolation has just failed.
        """


def accelerate(
    accelerator: Accelerator,
    specs: ParameterSpecs,
    before: RunBatch,
    runs: RunBatch,
    accepted: Array,
    update: Update,
) -> RunBatch:
    """`update` is the M-step from the pass just made."""
    # The guard is not on ℓ at the extrapolated point, since that point may break the model's constraints.
    passed = (before.phase == Phase.EXTRAPOLATED) & (update.lower_bound >= runs.current.objective)
    refused = (before.phase >= Phase.EXTRAPOLATED) & ~passed & ~accepted
    points, acceleration = accelerator.extrapolate(specs, before, runs, accepted, refused)
    offered = accepted & np.isfinite(points).all(axis=1)
    proposal = update.where(passed, runs.proposal)
    return runs.changed(
        proposal=proposal.changed(theta=choose(offered, points, proposal.theta)),
        phase=np.where(offered, Phase.EXTRAPOLATED, np.where(passed, Phase.STABILIZED, Phase.EM)),
        acceleration=acceleration,
    )
