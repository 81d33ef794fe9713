"""Public data sets with known optima, kept outside the repository."""

import json
from pathlib import Path

import pytest

FOLDER = Path(__file__).parents[2] / "shared" / "reference"
ABSENT = "the reference cases are not in ../shared/reference"


def path(name):
    if not FOLDER.is_dir():
        pytest.skip(ABSENT)
    return FOLDER / name


def model_of(case):
    """The known optima are maximum likelihood, which the default leaves where raters have few votes."""
    return case["model"] | ({"prior": "none"} if case["model"]["family"] == "dawid_skene" else {})


def cases(wanted=lambda case: True):
    """The wanted cases that are not marked hard, as pytest parameters."""
    if not FOLDER.is_dir():
        return [pytest.param(None, marks=pytest.mark.skip(reason=ABSENT))]
    found = json.loads((FOLDER / "cases.json").read_text())
    return [pytest.param(case, id=case["name"]) for case in found if not case["hard"] and wanted(case)]
