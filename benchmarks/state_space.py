"""An iteration of state-space EM beside pykalman's, from the same start."""

import numpy as np
from pykalman import KalmanFilter

from benchmarks.timing import compare, our_iteration, per_iteration, running_service, upload

STEPS = 10_000
TARGET = 10
SHAPES = [(1, 1), (2, 2), (4, 6)]  # the state's size, and the columns
PEER_NAMES = {
    "transition_matrix": "transition_matrices",
    "transition_covariance": "transition_covariance",
    "observation_matrix": "observation_matrices",
    "observation_covariance": "observation_covariance",
    "initial_mean": "initial_state_mean",
    "initial_covariance": "initial_state_covariance",
}


def problem(k, d, steps, gaps):
    """Gaps are whole rows, as pykalman drops a row for one missing cell."""
    rng = np.random.default_rng(0)
    states, views = rng.normal(size=(steps, k)), rng.normal(size=(d, k))
    for t in range(1, steps):
        states[t] += 0.95 * states[t - 1]
    values = states @ views.T + rng.normal(size=(steps, d))
    values[rng.random(steps) < gaps] = np.nan
    start = [0.5 * np.eye(k), np.eye(k), views + 0.3, 2 * np.eye(d), np.zeros(k), np.eye(k)]
    return values, dict(zip(PEER_NAMES, start, strict=True))


def peer_iteration(values, start):
    def run(n):
        peer = KalmanFilter(**{PEER_NAMES[name]: value for name, value in start.items()})
        peer.em(np.ma.masked_invalid(values), n_iter=n, em_vars=list(PEER_NAMES.values())[:-1])

    return per_iteration(run, 0, 1)


def main(steps=STEPS):
    with running_service() as stack:
        for k, d in SHAPES:
            for gaps in (0, 0.1):
                values, start = problem(k, d, steps, gaps)
                model = {"family": "state_space", "n_components": k}
                listed = {name: value.tolist() for name, value in start.items()}
                ours = our_iteration(stack, upload(stack, values), model, listed)
                measure = f"State space, {steps:,} steps, K={k} d={d}, {gaps:.0%} gaps, against pykalman"
                compare(measure, ours, peer_iteration(values, start), TARGET)
