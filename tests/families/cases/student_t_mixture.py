import numpy as np

from tests.families.case import Case, with_missing


def heavy_clusters(rng, n=400):
    shapes = np.array(
        [[[1.6, 0, 0], [0.7, 0.6, 0], [0, 0.2, 0.3]], [[0.9, 0, 0], [-0.6, 1.5, 0], [0.3, 0, 0.5]]]
    )
    component = (rng.random(n) < 0.35).astype(int)
    noise = np.matvec(shapes[component], rng.normal(size=(n, 3))) / np.sqrt(rng.gamma(2, 1 / 2, (n, 1)))
    return dict(zip("abc", (noise + np.outer(component, [5.0, 4.0, 2.0]) + [50, -5, 0]).T, strict=True))


def gappy_heavy_clusters(rng):
    return with_missing(rng, heavy_clusters(rng))


def model(covariance, **fields):
    return {"family": "student_t_mixture", "n_components": 2, "covariance": covariance, **fields}


CASES = [
    Case("student_full", model("full"), heavy_clusters),
    Case("student_diag_log", model("diag", transforms={"a": "log"}), heavy_clusters),
    *(
        Case(f"student_{code}_missing", model(code), gappy_heavy_clusters)
        for code in ("VVV", "VEV", "EVI", "VII")
    ),
]
