"""What earlier versions stored still opens: a database, its data sets, and an exported model of every family."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import emserve
from tests.stack import Stack
from tests.stored.write import UNFINISHED, replies

VERSIONS = sorted(path.parent for path in Path(__file__).parent.glob("v*/expected.json"))
# The changelog names each of these, with its upgrade step.
REMOVED_FIELDS = {"density_quantile"}
REMOVED_WARNINGS = {"no_density_quantile"}


def assert_holds(found, stored, place=""):
    """Later versions may add fields and warnings, and other machines may round differently."""
    if isinstance(stored, dict):
        for name, value in stored.items():
            if name in REMOVED_FIELDS:
                assert name not in found, place
                continue
            if name == "warnings":
                value = [each for each in value if each["code"] not in REMOVED_WARNINGS]
            kept = [each for each in found[name] if each in value] if name == "warnings" else found[name]
            assert_holds(kept, value, f"{place}.{name}")
    elif isinstance(stored, list):
        for index, pair in enumerate(zip(found, stored, strict=True)):
            assert_holds(*pair, f"{place}[{index}]")
    else:
        assert found == (
            pytest.approx(stored, rel=1e-7, abs=1e-7) if isinstance(stored, float) else stored
        ), place


def objective(result):
    return result["log_likelihood"] + result.get("log_prior", 0)


@pytest.fixture(params=VERSIONS, ids=lambda path: path.name)
def version(request):
    return request.param, json.loads((request.param / "expected.json").read_text())


def test_a_stored_version_is_checked_in():
    assert VERSIONS


def test_the_database_and_data_sets_open_and_the_unfinished_fit_finishes(version, tmp_path, forks):
    folder, expected = version
    shutil.copytree(folder / "data", tmp_path / "data")
    with Stack(tmp_path, forks) as stack:
        stack.start()
        stack.http.headers["Authorization"] = f"Bearer {expected['key']}"
        for family, stored in expected["fits"].items():
            assert_holds(replies(stack, family), stored["replies"], family)
            dataset = {"dataset_id": stored["replies"][""]["dataset_id"]}
            for page in ("", "/picture", "/diagnostics", "/evaluate"):
                assert stack.http.get(f"/fits/{family}{page}", params=dataset).is_success, (family, page)
            refit = {
                "data": dataset,
                "options": {"init": {"fit_id": family}},
            }
            earlier, later = stack.http.get(f"/v1/fits/{family}").json(), stack.fit(refit)
            assert objective(later["result"]) >= objective(earlier["result"]) - 1e-6
            assert_holds(later["result"]["model"], earlier["result"]["model"], family)
            for name in earlier["options"].keys() - {"init", "max_seconds", "calibrate"}:
                assert later["options"][name] == earlier["options"][name], (family, name)
        for path, stored in expected.get("paths", {}).items():
            assert_holds(stack.get(path), stored, path)
        assert stack.http.get("/compare", params={"fit": list(expected["fits"])}).is_success

        fit = stack.wait(expected["unfinished"]["id"])
        assert fit["result"]["log_likelihood"] == pytest.approx(expected["unfinished"]["log_likelihood"])
        trace = stack.items(f"/v1/fits/{fit['id']}/iterations")
        assert [row["iteration"] for row in trace] == list(range(1, UNFINISHED["max_iter"] + 1))


def test_exported_models_predict_as_they_did(version):
    folder, expected = version
    for family, stored in expected["fits"].items():
        records = [dict(zip(stored["data"]["columns"], row, strict=True)) for row in stored["data"]["rows"]]
        predicted = emserve.load(folder / "models" / f"{family}.json").predict(records, resume=False)
        wanted = np.array(stored["replies"]["/predictions"]["log_density"], dtype=float)
        np.testing.assert_allclose(predicted["log_density"], wanted, rtol=1e-7, atol=1e-9)
