"""Latent classes against StepMix, per iteration from the same start."""

import warnings

import numpy as np
from stepmix import StepMix

from benchmarks.timing import compare, our_iteration, per_iteration, running_service, upload
from emserve.numerics.arrays import draw

COLUMNS, LEVELS, CLASSES = 20, 4, 6


def answers(n_rows):
    rng = np.random.default_rng(0)
    tables, classes = (
        rng.dirichlet(np.full(LEVELS, 3.0), (COLUMNS, CLASSES)),
        rng.integers(CLASSES, size=n_rows),
    )
    return np.stack([draw(table[classes], rng) for table in tables], axis=1)


class StepMixFrom(StepMix):
    """StepMix has no option for a given start, so this replaces the random one."""

    start = None

    def _initialize_parameters(self, X, random_state):
        super()._initialize_parameters(X, random_state)
        self.weights_ = np.full(CLASSES, 1 / CLASSES)
        self._mm.parameters["pis"] = self.start.transpose(1, 0, 2).reshape(CLASSES, -1)


def their_fit(x, tables, n_iterations):
    model = StepMixFrom(CLASSES, measurement="categorical", max_iter=n_iterations, abs_tol=0, progress_bar=0)
    model.start = tables
    with warnings.catch_warnings(action="ignore"):
        model.fit(x)
    assert model.n_iter_ == n_iterations
    return model


def main(n_rows=100_000):
    x = answers(n_rows)
    tables = np.random.default_rng(1).dirichlet(np.full(LEVELS, 5.0), (COLUMNS, CLASSES))
    model = {"family": "latent_class", "n_components": CLASSES}
    start = {
        "weights": [1 / CLASSES] * CLASSES,
        "distributions": {f"x{j}": {"probabilities": table.tolist()} for j, table in enumerate(tables)},
    }
    with running_service() as stack:
        data = upload(stack, x)
        options = {"init": {"parameters": start}, "accelerate": False, "tol": 0, "max_iter": 3}
        reached = stack.fit({"data": data, "model": model, "options": options})["result"]["log_likelihood"]
        assert np.isclose(reached, their_fit(x, tables, 3).score(x) * n_rows, rtol=1e-9), (
            "not the same iterations"
        )
        ours = our_iteration(stack, data, model, start, many=205)
    theirs = per_iteration(lambda n: their_fit(x, tables, n), 2, 12)
    compare(
        f"L1: {n_rows:,} rows, {COLUMNS} columns of {LEVELS} levels, K = {CLASSES}, StepMix", ours, theirs, 10
    )
