"""A candidate as it is stored."""

from dataclasses import asdict
from typing import Any

from emserve.documents.model import dump
from emserve.errors import Notice
from emserve.fitting.records import Record
from emserve.fitting.result import CandidateResult

COLUMNS = ("model", "log_likelihood", "n_parameters", "aic", "bic", "icl")
OTHER_FIGURES = (
    "sabic",
    "caic",
    "classification_entropy",
    "smallest_share",
    "n_starts_at_best",
    "likelihood_ratio_test",
    "degenerate",
    "small_sample_penalty",
)


def candidate_record(result: CandidateResult) -> Record:
    record = record_without_model(result.number, result.figures, result.notices)
    return record | {"run": result.run, "document": dump(result.document)}


def record_without_model(number: int, figures: dict[str, Any], notices: list[Notice]) -> Record:
    return {
        "candidate": number,
        "run": None,
        **{name: figures.get(name) for name in COLUMNS},
        "figures": {name: figures.get(name) for name in OTHER_FIGURES},
        "warnings": [asdict(notice) for notice in notices],
        "document": None,
    }
