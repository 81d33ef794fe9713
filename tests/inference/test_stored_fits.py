import json
import shutil
from math import log
from pathlib import Path

import pytest

from emserve.schemas.judging import Diagnostics
from tests.stack import Stack

STORED = Path(__file__).parents[1] / "stored" / "v1"


def test_fits_of_the_first_release_get_what_follows_from_what_they_kept(tmp_path, forks):
    expected = json.loads((STORED / "expected.json").read_text())
    shutil.copytree(STORED / "data", tmp_path / "data")
    with Stack(tmp_path, forks) as stack:
        stack.start(workers=0)
        stack.http.headers["Authorization"] = f"Bearer {expected['key']}"
        for family in expected["fits"]:
            path = f"/v1/fits/{family}"
            result, components = stack.get(path)["result"], stack.get(f"{path}/summary")["components"]
            (winner,) = [each for each in stack.items(f"{path}/candidates") if each["selected"]]
            penalty = result["n_parameters"] * log((result["n_rows"] + 2) / 24)
            assert winner["sabic"] == result["sabic"] == pytest.approx(penalty - 2 * result["log_likelihood"])
            assert winner["smallest_share"] == min((each["share"] for each in components), default=None)
            assert winner["n_starts_at_best"] == result["n_starts_at_best"]
            assert winner["classification_entropy"] is result["classification_entropy"] is None
            found = Diagnostics.model_validate(stack.get(f"{path}/diagnostics"))
            assert found.classification or found.goodness_of_fit or found.residual_autocorrelation
