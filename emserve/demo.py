"""The demonstration: Old Faithful by textbook EM, from a start poor enough that the climb can be seen."""

import csv
from importlib.resources import files
from typing import Any


def demo_request() -> dict[str, Any]:
    columns, *rows = csv.reader(files("emserve").joinpath("data/faithful.csv").read_text().splitlines())
    start = {
        "weights": [0.5, 0.5],
        "means": [[2.5, 80], [4.5, 60]],
        "covariances": [[[1, 0], [0, 150]], [[1, 0], [0, 150]]],
    }
    return {
        "name": "Old Faithful",
        "data": {"columns": columns, "rows": [[float(cell) for cell in row] for row in rows]},
        "model": {"family": "gaussian_mixture", "columns": ["eruptions", "waiting"], "n_components": 2},
        "options": {"n_starts": 1, "accelerate": False, "init": {"parameters": start}},
    }
