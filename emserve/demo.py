"""The demonstration: Old Faithful by textbook EM, from a start poor enough that its progress can be seen."""

from typing import Any

from emserve.specs.examples import example_data


def demo_request() -> dict[str, Any]:
    columns = ["eruptions", "waiting"]
    start = {
        "weights": [0.5, 0.5],
        "means": [[2.5, 80], [4.5, 60]],
        "covariances": [[[1, 0], [0, 150]], [[1, 0], [0, 150]]],
    }
    return {
        "name": "Old Faithful",
        "data": example_data("faithful.csv", columns),
        "model": {"family": "gaussian_mixture", "columns": columns, "n_components": 2},
        "options": {"n_starts": 1, "accelerate": False, "init": {"parameters": start}},
    }
