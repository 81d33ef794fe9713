import numpy as np

from tests.families.case import Case, with_missing

EVERY_KIND = {
    "answer": "categorical",
    "agrees": "categorical",
    "height": "gaussian",
    "visits": "poisson",
    "wait": "exponential",
    "stay": "gamma",
    "spend": "lognormal",
}


def answers(rng, n=400):
    component = (rng.random(n) < 0.35).astype(int)
    items = {f"q{j}": rng.random(n) < np.array([0.15, 0.8])[(component + j) % 2] for j in range(8)}
    return {**items, "rating": rng.binomial(3, np.array([0.3, 0.7])[component])}


def gappy_answers(rng):
    return with_missing(rng, answers(rng))


def every_kind(rng, n=300):
    component = (rng.random(n) < 0.35).astype(int)
    return {
        "answer": np.array(["no", "maybe", "yes"])[rng.binomial(2, 0.3 + 0.4 * component)].tolist(),
        "agrees": rng.random(n) < 0.2 + 0.5 * component,
        "height": rng.normal(160 + 15 * component, 7),
        "visits": rng.poisson(2 + 4 * component),
        "wait": rng.exponential(10 + 30 * component),
        "stay": rng.gamma(2 + 5 * component, 0.01),
        "spend": rng.lognormal(3 + component, 0.7),
    }


def gappy_every_kind(rng):
    return with_missing(rng, every_kind(rng))


MIXED = {"family": "latent_class", "n_components": 2, "distributions": EVERY_KIND}

CASES = [
    Case("latent_answers_missing", {"family": "latent_class", "n_components": 2}, gappy_answers),
    Case("latent_every_kind", {**MIXED, "transforms": {"height": "log"}}, every_kind),
    Case("latent_every_kind_missing", MIXED, gappy_every_kind),
]
