"""Writes what a user of this version would have stored: `python -m tests.stored.write tests/stored/vN`.

Run it once for each new format version, and never change the folders of earlier ones.
"""

import json
import shutil
import sqlite3
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import numpy as np
import pandas as pd

import emserve
from emserve.families.registry import FAMILIES
from emserve.specs.examples import example_data
from tests.servers import wait_until
from tests.stack import Stack

UNFINISHED = {"n_starts": 1, "accelerate": False, "tol": 0, "max_iter": 600}
MEASURES = ["bill_length_mm", "bill_depth_mm", "flipper_length_mm", "body_mass_g"]
PENGUINS = example_data("penguins.csv", ["island", "sex", *MEASURES], every=4)
SIZES = {"columns": ["bill_length_mm", "bill_depth_mm"], "n_components": 2}
LINES = {"response_column": "bill_depth_mm", "columns": ["bill_length_mm"], "n_components": 2}
BY_SEX = {"family": "gaussian_mixture", **SIZES, "covariance": "diag", "group_column": "sex"}
# Models whose parameters, layout or document have more than their family's example.
FURTHER = {
    "noise": ({**SIZES, "noise_component": True, "prior": "weak"}, {"calibrate": True}),
    "membership": ({**SIZES, "membership_columns": ["island"]}, {"standard_errors": "information"}),
    "subjects": (
        {
            "family": "regression_mixture",
            **LINES,
            "subject_column": "island",
            "random_effects": ["intercept"],
        },
        {},
    ),
    "state_mixtures": ({"family": "hmm", **SIZES, "covariance": "diag", "components_per_state": 2}, {}),
    "lags": ({"family": "hmm", **LINES, "lags": 1, "transition_columns": ["body_mass_g"]}, {}),
    "columns": (
        {
            "family": "latent_class",
            **SIZES,
            "distributions": {"bill_length_mm": "weibull", "bill_depth_mm": "student_t"},
        },
        {},
    ),
    "default": ({"n_components": 2}, {}),
    "dependent": (
        {"family": "latent_class", "n_components": 2, "dependent_columns": [["island", "sex"]]},
        {},
    ),
    "constraints": (
        {
            "family": "regression_mixture",
            **LINES,
            "polynomials": {"bill_length_mm": 2},
            "constraints": [{"parameter": "variances", "equal_across": "component"}],
        },
        {},
    ),
    "factors": ({"family": "factor_analysis", "factors": {"size": MEASURES}}, {}),
    "unrestricted": ({"family": "state_space", "columns": ["body_mass_g"], "n_components": 1}, {}),
    "fixed": (
        {"family": "gaussian_mixture", **SIZES, "covariance": "diag"},
        {"init": {"parameters": {"weights": [0.6, 0.4]}}, "fixed": ["weights"]},
    ),
    "groups": (BY_SEX, {}),
    "shared": (
        BY_SEX | {"prior": "weak", "constraints": [{"parameter": "means", "equal_across": "group"}]},
        {},
    ),
}


def requests():
    data = PENGUINS | {"rows": [row for row in PENGUINS["rows"] if None not in row]}
    further = {
        name: {"data": data, "model": model, "options": options} for name, (model, options) in FURTHER.items()
    }
    examples = {family: spec.example_request() for family, spec in FAMILIES.items()}
    return examples | further | {"zoned": zoned_request(), "dependent_raters": raters_request()}


def zoned_request():
    """Local times across a change of clocks, with one column that is constant."""
    times = pd.date_range("2024-03-29", periods=96, freq="h", tz="Europe/Berlin")
    loads = np.sin(np.pi * times.hour / 12) + np.random.default_rng(0).normal(0, 0.1, len(times))
    rows = [[time.isoformat(), round(load, 3), 0] for time, load in zip(times, loads, strict=True)]
    model = {"family": "state_space", "columns": ["load", "errors"], "seasons": ["1d"], "harmonics": 1}
    return {"data": {"columns": ["time", "load", "errors"], "rows": rows}, "model": model}


def raters_request():
    rng = np.random.default_rng(0)
    votes = rng.integers(2, size=(60, 1)) ^ (rng.random((60, 5)) < 0.2)
    rows = [[item, "abcde"[rater], int(vote)] for (item, rater), vote in np.ndenumerate(votes)]
    model = {"family": "dawid_skene", "item_column": "item", "rater_column": "rater", "vote_column": "vote"}
    return {
        "data": {"columns": ["item", "rater", "vote"], "rows": rows},
        "model": model | {"dependent_raters": [["a", "b", "c"]]},
    }


def replies(stack, fit_id):
    """What must read the same in every later version."""
    routes = ["", "/iterations", "/runs", "/candidates", "/summary", "/predictions"]
    has_groups = stack.get(f"/v1/fits/{fit_id}")["model"].get("group_column")
    routes += ["/groups", "/estimates"] if has_groups else ["/parameters?iteration=1"]
    return {route: stack.http.get(f"/v1/fits/{fit_id}{route}").raise_for_status().json() for route in routes}


def made_by_workers(stack, data):
    """A data set of parts, an update on it, and a scoring job's result. Gives each one's path and reply."""
    with emserve.Client(stack.url) as client:
        halves = [
            [dict(zip(data["columns"], row, strict=True)) for row in data["rows"][half::2]] for half in (0, 1)
        ]
        first, second = map(client.upload, halves)
        joined = client.from_parts([first, second])
        earlier = client.fit(first, {"family": "gaussian_mixture", **SIZES})
        update = client.fit(second, options={"init": {"fit_id": earlier.id, "retain": 0.9}})
        scored = update.score(joined)
    paths = [f"/v1/datasets/{joined.id}", f"/v1/datasets/{scored.id}", f"/v1/fits/{update.id}"]
    paths += [f"/v1/fits/{update.id}/predictions?dataset_id={joined.id}"]
    return {path: stack.get(path) for path in paths}


def write(folder, stack):
    stack.start()
    (folder / "models").mkdir(parents=True)
    expected = {}
    for family, request in requests().items():
        options = {**request.get("options", {}), "n_starts": 1, "max_iter": 8}
        fit_id = stack.fit({**request, "name": family, "options": options})["id"]
        stack.http.put(f"/v1/aliases/{family}", json={"fit_id": fit_id}).raise_for_status()
        (folder / "models" / f"{family}.json").write_bytes(
            stack.http.get(f"/v1/fits/{fit_id}/export").content
        )
        expected[family] = {"data": request["data"], "replies": replies(stack, family)}

    paths = made_by_workers(stack, expected["default"]["data"])

    # One fit is handed back in mid-run, so that its checkpoint is stored too.
    request = {**FAMILIES["hmm"].example_request(), "options": UNFINISHED}
    calm = stack.fit(request)
    stack.http.delete(f"/v1/fits/{calm['id']}").raise_for_status()
    fit_id = stack.submit(request)
    wait_until(lambda: stack.get(f"/v1/fits/{fit_id}")["progress"]["iteration"])
    stack.workers[0].terminate()
    stack.workers[0].wait()
    assert stack.get(f"/v1/fits/{fit_id}")["status"] == "running"
    key = stack.run("keys", "create", "default").stdout.strip()
    unfinished = {"id": fit_id, "log_likelihood": calm["result"]["log_likelihood"]}
    (folder / "expected.json").write_text(
        json.dumps({"key": key, "fits": expected, "paths": paths, "unfinished": unfinished})
    )
    copy_data(stack, folder)


def copy_data(stack, folder):
    stack.kill_all()
    shutil.copytree(stack.folder / "data" / "datasets", folder / "data" / "datasets")
    with closing(sqlite3.connect(stack.folder / "data" / "emserve.db")) as database:
        database.execute("VACUUM INTO ?", [str(folder / "data" / "emserve.db")])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, Stack(scratch) as running:
        write(Path(sys.argv[1]), running)
