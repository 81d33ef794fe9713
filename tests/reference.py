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


def all_cases():
    """Each `file` is relative to the folder."""
    return [
        {"options": {}} | case | {"file": f"{within}{case['file']}"}
        for within in ("", "models/")
        for case in json.loads((FOLDER / f"{within}cases.json").read_text())
    ]


def cases(wanted=lambda case: True):
    """The wanted cases that are not marked hard, as pytest parameters."""
    if not FOLDER.is_dir():
        return [pytest.param(None, marks=pytest.mark.skip(reason=ABSENT))]
    return [pytest.param(case, id=case["name"]) for case in all_cases() if not case["hard"] and wanted(case)]


def shortfall(case, result):
    """By how much the objective falls short of the best known."""
    return (
        case["log_likelihood"]
        + case.get("log_prior_kernel", 0)
        - result["log_likelihood"]
        - result["log_prior"]
    )
