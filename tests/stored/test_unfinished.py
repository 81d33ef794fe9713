"""Fits that an earlier version left unfinished end with its result and a whole trace, and its pickles load."""

import json
import pickle
import shutil
from pathlib import Path

import pytest

from tests.stack import Stack

VERSIONS = sorted((Path(__file__).parent / "unfinished").iterdir())


@pytest.fixture(params=VERSIONS, ids=lambda path: path.name)
def version(request):
    return request.param, json.loads((request.param / "expected.json").read_text())


def test_fits_caught_at_any_stage_finish_after_an_upgrade(version, tmp_path, forks):
    folder, expected = version
    assert set(expected["fits"]) == {"screening", "sweep", "bootstrap", "open_round"}
    shutil.copytree(folder / "data", tmp_path / "data")
    with Stack(tmp_path, forks) as stack:
        stack.start()
        for stage, stored in expected["fits"].items():
            fit, before = stack.wait(stored["id"]), stored["result"]
            assert (fit["status"], fit["attempts"]) == ("succeeded", 1), stage
            result, path = fit["result"], f"/v1/fits/{fit['id']}"
            assert result["model"].items() >= before["model"].items()
            assert result["log_likelihood"] == pytest.approx(before["log_likelihood"], abs=1e-3)
            assert result.get("replicates") == before.get("replicates")
            for run in stack.items(f"{path}/runs"):
                trace = stack.items(f"{path}/iterations", run=run["run"])
                assert [row["iteration"] for row in trace] == list(range(1, run["n_iterations"] + 1))
                assert trace[-1]["log_likelihood"] == run["log_likelihood"]
            assert len(stack.items(f"{path}/candidates")) == (6 if stage in ("sweep", "open_round") else 1)


def test_a_pickled_estimator_scores_as_it_did(version):
    folder, expected = version
    estimator = pickle.loads((folder / "estimator.pickle").read_bytes())
    scored = expected["estimator"]
    assert estimator.score_samples(scored["rows"]) == pytest.approx(scored["log_density"])
