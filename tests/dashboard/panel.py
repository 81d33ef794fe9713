"""One table on which each of the richer models can be fitted, and their requests."""

import numpy as np
from scipy.special import expit

from tests.dashboard.samples import as_csv, request_on

ITEMS, SCALES = [f"yes{j}" for j in range(4)], [f"scale{j}" for j in range(6)]
CLASSES = {"family": "latent_class"}
REGRESSION = {"family": "regression_mixture", "response_column": "y"}
HMM = {"family": "hmm", "sequence_column": "subject"}
MODELS = {
    "noise": {"columns": ["a", "b"], "noise_component": True, "membership_columns": ["age"]},
    "membership": CLASSES | {"columns": [*ITEMS, "a"], "membership_columns": ["site", "age"]},
    "survival": CLASSES | {
        "columns": ["months", "a"], "distributions": {"months": "weibull"}, "event_columns": {"months": "left"},
    },
    "zeros": CLASSES | {
        "columns": ["spend", "visits"],
        "distributions": {"spend": "zero_inflated_lognormal", "visits": "negative_binomial"},
    },
    "counts": REGRESSION | {
        "response_column": "visits", "columns": ["site"], "distribution": "negative_binomial",
        "weight_column": "age", "weight_type": "sampling", "prior": "weak",
    },
    "trajectories": REGRESSION | {
        "columns": ["wave"], "subject_column": "subject", "random_effects": ["intercept", "wave"],
        "shared_variance": True, "membership_columns": ["age"],
    },
    "switching": HMM | {"response_column": "y", "columns": ["wave"], "lags": 1, "transition_columns": ["age"]},
    "state mixtures": HMM | {"columns": ["a", "b"], "components_per_state": 2},
    "rotation": {"family": "factor_analysis", "columns": SCALES, "rotation": "promax"},
    "graded": {"family": "item_response", "columns": [*SCALES[:3], ITEMS[0]], "n_components": None},
    "2pl": {"family": "item_response", "columns": ITEMS, "n_components": None},
    "words": {"family": "multinomial_mixture", "columns": ["visits", *SCALES]},
}  # fmt: skip


def panel_table():
    """40 subjects in two classes, seen five times each."""
    rng, n = np.random.default_rng(0), 200
    subject, wave = np.divmod(np.arange(n), 5)
    age = rng.integers(20, 70, 40)
    k = (rng.random(40) < expit((age - 45) / 8))[subject]
    a, b = np.where(rng.random(n) < 0.1, rng.uniform(-10, 15, (2, n)), 5 * k + rng.normal(size=(2, n)))
    lifetime, censoring = (4 + 20 * k) * rng.weibull(2, n), rng.uniform(5, 60, n)
    traits = rng.normal(size=(2, n)).repeat(3, axis=0) + 0.7 * rng.normal(size=(6, n))
    y = rng.normal(size=40)[subject] + (2 * k - 0.5) * wave + 0.5 * rng.normal(size=n)
    return as_csv({
        "subject": [f"s{each}" for each in subject], "wave": wave, "age": age[subject],
        "site": rng.choice(["north", "south", "west"], n), "y": y.round(3), "a": a.round(3), "b": b.round(3),
        "months": np.minimum(lifetime, censoring).round(2), "left": (lifetime < censoring).astype(int),
        "spend": (rng.lognormal(2 + 2 * k, 0.5) * (rng.random(n) < 0.7)).round(2),
        "visits": rng.negative_binomial(5, np.where(k, 0.2, 0.7)),
        **{name: (rng.random(n) < 0.2 + 0.6 * k).astype(int) for name in ITEMS},
        **dict(zip(SCALES, np.digitize(traits, [-1, 0, 1]) + 1, strict=True)),
    })  # fmt: skip


def request_for(dataset, name, **options):
    model = {
        field: value for field, value in ({"n_components": 2} | MODELS[name]).items() if value is not None
    }
    return request_on(dataset, {"n_starts": 1, "max_iter": 25} | options, name, **model)
