"""Mixtures with noise, membership covariates or subjects."""

import numpy as np
from scipy.special import softmax

from tests.families.case import Case, with_missing
from tests.families.cases.gaussian_mixture import clusters

MEMBERSHIP = [[0, 0, 0], [-4.5, 0.1, -0.8]]
GROWTH = {
    "membership_coefficients": MEMBERSHIP,
    "coefficients": [[1, 0.5], [7, -1]],
    "variances": [0.3, 0.6],
    "random_covariance": [[1, 0.1], [0.1, 0.2]],
}


def people(rng, parameters, n):
    """Covariates with the terms intercept, age and sex[m], and a class for each."""
    age, male = rng.normal(40, 12, n), rng.random(n) < 0.5
    if "membership_coefficients" in parameters:
        shares = softmax(
            np.c_[np.ones(n), age, male] @ np.transpose(parameters["membership_coefficients"]), axis=1
        )
    else:
        shares = np.tile(parameters["weights"], (n, 1))
    return {"age": age, "sex": np.where(male, "m", "f")}, (rng.random(n) > shares[:, 0]).astype(int)


def answers(rng, parameters=None, n=400):
    covariates, classes = people(rng, parameters or {"membership_coefficients": MEMBERSHIP}, n)
    tables = {f"q{j}": {"probabilities": [[0.8, 0.2], [0.15, 0.85]]} for j in range(5)}
    return covariates | {
        name: np.where(rng.random(n) < np.array(table["probabilities"])[classes, 0], "no", "yes")
        for name, table in (parameters["distributions"] if parameters else tables).items()
    }


def visits(rng, parameters=GROWTH, n=300, link=None):
    """About n rows of subjects with 1 to 7 visits, in no order."""
    covariates, classes = people(rng, parameters, m := n // 4)
    subject = rng.permutation(np.arange(m).repeat(rng.integers(1, 8, m)))
    effects = np.array(parameters["coefficients"], float)[classes]
    if "random_covariance" in parameters:
        effects += rng.multivariate_normal([0, 0], parameters["random_covariance"], m)
    time = rng.uniform(0, 4, len(subject))
    linear = effects[subject, 0] + effects[subject, 1] * time
    y = (
        rng.poisson(np.exp(linear))
        if link
        else rng.normal(linear, np.sqrt(parameters["variances"])[classes[subject]])
    )
    return {"who": subject, "time": time, "y": y} | {
        name: cells[subject] for name, cells in covariates.items()
    }


def scattered(rng, columns, share=0.15):
    """With a share of the rows spread evenly around the others."""
    is_noise = rng.random(len(columns["a"])) < share
    return {
        name: np.where(is_noise, cells.mean() + rng.uniform(-9, 9, len(cells)), cells)
        for name, cells in columns.items()
    }


def growth_model(**fields):
    roles = {"response_column": "y", "columns": ["time"], "subject_column": "who"}
    return {"family": "regression_mixture", "n_components": 2, **roles, **fields}


def _fresh(make, **arguments):
    return lambda fitted, n: make(np.random.default_rng(1), fitted.parameters, n, **arguments)


COVARIATES = {"membership_columns": ["age", "sex"]}
EFFECTS = {"random_effects": ["intercept", "time"]}
COUNTS = {"weights": [0.6, 0.4], "coefficients": [[0.2, 0.3], [2, -0.4]]}

CASES = [
    Case(
        "gaussian_noise_missing",
        {"family": "gaussian_mixture", "n_components": 2, "noise_component": 6000.0},
        lambda rng: with_missing(rng, scattered(rng, clusters(rng)), 0.1),
    ),
    Case(
        "latent_class_membership_missing",
        {"family": "latent_class", "n_components": 2, **COVARIATES},
        lambda rng: with_missing(rng, answers(rng), 0.05),
        simulate=_fresh(answers),
    ),
    Case(
        "growth_mixture_membership_missing",
        growth_model(**COVARIATES, **EFFECTS),
        lambda rng: with_missing(rng, visits(rng), 0.05, ["time", "y", "age"]),
        simulate=_fresh(visits),
    ),
    Case(
        "poisson_trajectories",
        growth_model(distribution="poisson"),
        lambda rng: visits(rng, COUNTS, link="log"),
        simulate=_fresh(visits, link="log"),
    ),
]
