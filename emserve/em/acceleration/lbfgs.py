"""Limited-memory BFGS (Nocedal, 1980), for models whose EM has many slow directions at once.

Where a variance heads for 0, EM freezes every parameter tied to it, and no single step length suits them all.
The E-step's statistics also give the gradient of ℓ, so curvature can be learnt along the path at no extra pass.
"""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from emserve.em.acceleration.safeguard import Accelerator
from emserve.em.parameters import ParameterSpecs, flatten, unflatten
from emserve.em.state import Acceleration, Phase, RunBatch
from emserve.numerics import linalg
from emserve.numerics.arrays import Array, Parameters, Statistics, choose

STILL_STEEP = 0.9  # a step that kept this share of its slope was far too short
FIRST_LENGTH, MAX_LENGTH = 0.5, 1e4  # multiples of the quasi-Newton step


@dataclass(frozen=True)
class Gradient:
    position: Parameters  # in coordinates without constraints, shaped like the parameters
    gradient: Parameters  # of the objective there
    precondition: Callable[[Parameters], Parameters]  # multiplies by a rough inverse of the information


class Lbfgs(Accelerator):
    """A model subclasses this with its gradient."""

    needed_from_start = True
    n_pairs: int  # of steps and changes in the gradient, from which curvature is estimated
    moves_matrices_linearly = False  # or else by their roots

    @abstractmethod
    def gradient(self, statistics: Statistics, parameters: Parameters) -> Gradient:
        """From the statistics of the E-step at these parameters."""

    @abstractmethod
    def parameters_at(self, position: Parameters) -> Parameters:
        """Valid parameters, within the floors."""

    def extrapolate(
        self, specs: ParameterSpecs, before: RunBatch, runs: RunBatch, accepted: Array, refused: Array
    ) -> tuple[Array, Acceleration]:
        theta = runs.current.theta
        state = runs.acceleration
        # [S, 1 + n_pairs, 2, P]: the last position and gradient, then their changes, newest first.
        if (history := state.memory.get("history")) is None:
            history = np.zeros((len(theta), 1 + self.n_pairs, 2, theta.shape[1]))
            history[:, 0] = np.nan
        length = state.memory.get("length", FIRST_LENGTH) / np.where(refused, 4, 1)
        state = state.changed(memory={"history": history, "length": length})
        if not accepted.any():
            return theta * np.nan, state

        free = np.concatenate(
            [np.full(np.prod(spec.shape), name not in self.fixed) for name, spec in specs.items()]
        )
        found = self.gradient(runs.current.statistics, unflatten(specs, theta))
        position = flatten(specs, found.position)
        gradient = np.where(free, flatten(specs, found.gradient), 0)
        step, change = position - history[:, 0, 0], history[:, 0, 1] - gradient
        curvature, slope = np.vecdot(step, change), np.vecdot(step, history[:, 0, 1])
        curved = curvature > 1e-6 * abs(slope)  # false at the start, where the history is NaN
        history = history.copy()
        history[curved, 2:] = history[curved, 1:-1]
        history[curved, 1] = np.stack([step, change], axis=1)[curved]
        history[:, 0] = np.stack([position, gradient], axis=1)
        too_short = curvature < (1 - STILL_STEEP) * slope
        grown = np.where(too_short, np.minimum(4 * length, MAX_LENGTH), np.minimum(3 * length, 1))
        length = np.where(before.phase == Phase.STABILIZED, grown, length)

        def precondition(vector: Array) -> Array:
            return np.where(free, flatten(specs, found.precondition(unflatten(specs, vector))), 0)

        direction = _direction(history[:, 1:, 0], history[:, 1:, 1], gradient, precondition)
        points = flatten(specs, self.parameters_at(unflatten(specs, position + length[:, None] * direction)))
        gain = length * np.vecdot(direction, gradient)
        points = choose((runs.iteration > 1) & (gain > 0), np.where(free, points, theta), theta * np.nan)
        latest = state.changed(memory={"history": history, "length": length}, predicted_gain=gain)
        return points, latest.where(accepted, state)


def _direction(
    steps: Array, changes: Array, gradient: Array, precondition: Callable[[Array], Array]
) -> Array:
    """BFGS's two loops over the pairs [S, memory, P], each written as one triangular system."""
    products = np.tril(steps @ changes.mT)
    curvatures = linalg.diagonal(products)
    sizes = np.sqrt(np.where(curvatures > 0, curvatures, 1))
    scales = linalg.outer(sizes, sizes)
    solver = linalg.inverse(np.tril(products / scales, -1) + np.eye(steps.shape[1])) / scales
    shares = np.matvec(solver, np.matvec(steps, gradient))
    direction = precondition(gradient - np.vecmat(shares, changes))
    corrections = np.vecmat(curvatures * shares - np.matvec(changes, direction), solver)
    return direction + np.vecmat(corrections, steps)
