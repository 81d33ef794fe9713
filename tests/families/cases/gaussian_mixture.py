import numpy as np

from emserve.distributions.gaussian.covariance_structures import CODES
from tests.families.case import Case, with_missing


def clusters(rng):
    shapes = np.array(
        [[[1.6, 0, 0], [0.7, 0.6, 0], [0, 0.2, 0.3]], [[0.9, 0, 0], [-0.6, 1.5, 0], [0.3, 0, 0.5]]]
    )
    component = (rng.random(240) < 0.35).astype(int)
    values = np.matvec(shapes[component], rng.normal(size=(240, 3))) + np.outer(component, [3.0, 2.5, 1.2])
    return dict(zip("abc", (values + np.array([10, -5, 0])).T, strict=True))


def gappy_clusters(rng):
    return with_missing(rng, clusters(rng))


def model(covariance, **fields):
    return {"family": "gaussian_mixture", "n_components": 2, "covariance": covariance, **fields}


CASES = [
    Case("gaussian_full", model("full"), clusters),
    Case("gaussian_diag_log", model("diag", transforms={"a": "log"}), clusters),
    *(
        Case(f"gaussian_{code}_missing", model(code), gappy_clusters, recovery_tolerance=0.04)
        for code in CODES
    ),
]
