"""Stores fits caught at each stage, and a pickled estimator: `python -m tests.stored.write_unfinished FOLDER`.

Run it once for each new format version, and never change the folders of earlier ones.
"""

import json
import pickle
import sys
import tempfile
from importlib.resources import files
from pathlib import Path

import numpy as np

import emserve
from emserve.fitting import fitter as fitter_module
from emserve.fitting.checkpoint import dumps
from emserve.fitting.records import Records
from emserve.limits import Limits
from emserve.sklearn import GaussianMixture
from emserve.store import worker_transitions
from emserve.store.dataset_reader import DatasetReader
from emserve.tables.storage import Storage
from emserve_worker.fit_cache import FitCache
from tests.stack import Stack
from tests.stored.write import copy_data

FAITHFUL = files("emserve") / "data" / "faithful.csv"
SWEEP = {"model": {"n_components": [1, 2, 3], "covariance": ["EEE", "VVV"]}}

# Stage → a request, and whether a fit's state has reached that stage.
STAGES = {
    "screening": (
        {"model": {"family": "gaussian_mixture", "n_components": 2}, "options": {"n_starts": 12}},
        lambda state: next(iter(state.work.values())).age > 3,
    ),
    "sweep": (SWEEP, lambda state: next(iter(state.work.values())).stage == "run"),
    "bootstrap": (
        {
            "model": {"family": "gaussian_mixture", "n_components": 2},
            "options": {"n_starts": 1, "bootstrap": 12},
        },
        lambda state: len(state.results) > 3,
    ),
    "open_round": (SWEEP, lambda state: len(state.search.standings) > 2 and len(state.work) > 1),
}


def leave_unfinished(stack, request, stage, reached):
    """Do as a worker would, one pass at a time, and stop at the stage. Its tasks are not due while it is held."""
    fit_id = stack.submit(request)
    claim = worker_transitions.claim_next(stack.engine, "writer", 60, 3, {})
    assert claim.fit_id == fit_id
    fitter = (
        FitCache(
            stack.engine,
            DatasetReader(stack.engine, Storage(stack.settings.storage), stack.settings, Limits()),
            stack.folder,
            1,
        )
        .open(claim)
        .fitter
    )
    state, records = fitter.begin(), Records()
    while not reached(state):
        state, more = fitter.reduce(state, [fitter.compute(task) for task in fitter.next_tasks(state)])
        records += more
    advance = worker_transitions.Advance(dumps(state), records, fitter.progress(state), 0.0)
    if stage != "open_round":
        worker_transitions.save(stack.engine, claim, advance)
        return claim
    fitter_module.SHARED_SLICE = 0.0
    tasks = fitter.next_tasks(state, workers=2)
    worker_transitions.open_round(stack.engine, claim, advance, [dumps(task) for task in tasks])
    first = worker_transitions.claim_next(stack.engine, "writer", 60, 3, {})
    assert (
        worker_transitions.complete_task(
            stack.engine, first, dumps(fitter.compute(tasks[first.position])), 0.0
        )
        is None
    )
    return worker_transitions.claim_next(stack.engine, "writer", 60, 3, {})


def write(folder, stack):
    stack.start()
    folder.mkdir(parents=True)
    data = {"dataset_id": stack.upload(FAITHFUL.read_bytes())["id"]}
    results = {}
    for stage, (request, _) in STAGES.items():
        calm = stack.fit({"data": data, **request})
        results[stage] = calm["result"]
        stack.http.delete(f"/v1/fits/{calm['id']}").raise_for_status()

    rows = np.loadtxt(str(FAITHFUL), delimiter=",", skiprows=1)
    estimator = GaussianMixture(2, client=emserve.Client(stack.url)).fit(rows)
    (folder / "estimator.pickle").write_bytes(pickle.dumps(estimator))
    scored = {"rows": rows[:5].tolist(), "log_density": estimator.score_samples(rows[:5]).tolist()}

    stack.kill(stack.workers[0])
    fitter_module.LOCAL_SLICE = 0.0
    claims = {
        stage: leave_unfinished(stack, {"data": data, **request}, stage, reached)
        for stage, (request, reached) in STAGES.items()
    }
    for claim in claims.values():
        worker_transitions.release(stack.engine, claim, None)
    fits = {stage: {"id": claim.fit_id, "result": results[stage]} for stage, claim in claims.items()}
    (folder / "expected.json").write_text(json.dumps({"fits": fits, "estimator": scored}))
    copy_data(stack, folder)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, Stack(scratch) as running:
        write(Path(sys.argv[1]), running)
