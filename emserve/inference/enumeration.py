"""The table by which the number of components is chosen."""

from collections.abc import Sequence
from typing import Any

import pyarrow as pa

CHOICES = ("n_components", "covariance")  # the fields of the model in which candidates differ
FIGURES = (
    "n_parameters",
    "log_likelihood",
    "aic",
    "bic",
    "sabic",
    "caic",
    "icl",
    "classification_entropy",
    "smallest_share",
    "n_starts_at_best",
)
TEST = ("statistic", "p_value", "replicates")
FLAGS = ("selected", "degenerate", "screened_only")


def enumeration_table(candidates: Sequence[dict[str, Any]]) -> pa.Table:
    """From the API's candidates: by size, with one value in each cell."""
    rows = [
        {
            "candidate": each["candidate"],
            **{name: each["model"][name] for name in CHOICES if name in each["model"]},
            **{name: each[name] for name in FIGURES},
            **{
                f"likelihood_ratio_{name}": (each.get("likelihood_ratio_test") or {}).get(name)
                for name in TEST
            },
            **{name: each[name] for name in FLAGS},
            "warnings": " ".join(dict.fromkeys(warning["code"] for warning in each["warnings"])),
        }
        for each in sorted(candidates, key=lambda each: each["model"].get("n_components", 0))
    ]
    return pa.Table.from_pylist(rows) if rows else pa.table({"candidate": pa.array([], pa.int64())})
