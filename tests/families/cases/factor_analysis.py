import numpy as np

from tests.families.case import Case, with_missing

LOADINGS = np.array([[0.9, 0.1], [0.8, -0.2], [0.7, 0.3], [0.1, 0.9], [-0.2, 0.7], [0.4, 0.6], [0.5, -0.5]])


def traits(rng):
    values = rng.normal(size=(240, 2)) @ LOADINGS.T + 0.6 * rng.normal(size=(240, 7))
    return dict(zip("abcdefg", (values + np.arange(7) * 10).T, strict=True))


def gappy_traits_in_many_units(rng):
    return with_missing(
        rng, {name: cells * 10.0**place for place, (name, cells) in enumerate(traits(rng).items())}
    )


def gappy_traits(rng):
    return with_missing(rng, traits(rng), share=0.25)


def model(noise):
    return {"family": "factor_analysis", "n_components": 2, "noise": noise}


CASES = [
    Case("factors", model("diagonal"), traits, recovery_tolerance=0.04),
    Case("factors_missing", model("diagonal"), gappy_traits_in_many_units, recovery_tolerance=0.04),
    Case("factors_isotropic_missing", model("isotropic"), gappy_traits, recovery_tolerance=0.025),
]
