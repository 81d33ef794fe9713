"""Whole fits of latent classes with covariates against StepMix, and of a mixed model against statsmodels."""

import warnings

import numpy as np
from scipy.special import softmax
from statsmodels.regression.mixed_linear_model import MixedLM
from stepmix import StepMix

from benchmarks.report import report
from benchmarks.timing import compare, our_iteration, running_service, seconds, upload
from emserve.numerics.arrays import draw

ITEMS, LEVELS, CLASSES, COVARIATES = 12, 3, 4, 3
GROWTH = {
    "family": "regression_mixture",
    "response_column": "y",
    "columns": ["time", "treated"],
    "subject_column": "subject",
    "random_effects": ["intercept", "time"],
    "n_components": 1,
}


def survey(n_rows):
    """Answers [n, items] and covariates [n, c]."""
    rng = np.random.default_rng(0)
    covariates = rng.normal(size=(n_rows, COVARIATES))
    classes = draw(softmax(covariates @ rng.normal(0, 0.6, (COVARIATES, CLASSES)), axis=1), rng)
    tables = rng.dirichlet(np.full(LEVELS, 2.0), (ITEMS, CLASSES))
    return np.stack([draw(table[classes], rng) for table in tables], axis=1), covariates


def visits(n_subjects):
    """Each subject has 2 to 10, in no order."""
    rng = np.random.default_rng(0)
    subject = rng.permutation(np.arange(n_subjects).repeat(rng.integers(2, 11, n_subjects)))
    time, treated = rng.uniform(0, 5, len(subject)), subject % 2
    intercept, slope = rng.multivariate_normal([10, 0.5], [[2, 0.2], [0.2, 0.3]], n_subjects)[subject].T
    return {
        "subject": subject,
        "time": time,
        "treated": treated,
        "y": rng.normal(intercept + slope * time + treated),
    }


def race(stack, measure, columns, model, their_log_likelihood, target):
    """Our time includes the upload. `their_log_likelihood` runs the peer."""
    reached = []
    ours = seconds(
        lambda: reached.append(
            stack.fit({"data": upload(stack, columns), "model": model})["result"]["log_likelihood"]
        )
    )
    with warnings.catch_warnings(action="ignore"):
        theirs = seconds(lambda: reached.append(their_log_likelihood()))
    compare(measure, ours, theirs, target)
    gap = reached[0] - reached[1]
    report("    ℓ, less the peer's", f"{gap:+.4f}", "no lower", gap > -1e-3)


def latent_classes(stack, n_rows):
    answers, covariates = survey(n_rows)
    named = {f"z{j}": cells for j, cells in enumerate(covariates.T)}
    model = {"family": "latent_class", "n_components": CLASSES, "membership_columns": list(named)}

    def theirs():
        logit = {"method": "newton-raphson", "intercept": True}
        peer = StepMix(CLASSES, measurement="categorical", structural="covariate", structural_params=logit)
        peer.set_params(n_init=10, random_state=0, progress_bar=0)
        return peer.fit(answers, covariates).score(answers, covariates) * n_rows

    columns = named | {f"q{j}": cells for j, cells in enumerate(answers.T)}
    race(
        stack,
        f"{n_rows:,} × {ITEMS} with covariates, K = {CLASSES}, StepMix with 10 starts",
        columns,
        model,
        theirs,
        10,
    )


def mixed_model(stack, n_subjects):
    columns = visits(n_subjects)
    x = np.c_[np.ones(len(columns["y"])), columns["time"], columns["treated"]]

    def theirs():
        return MixedLM(columns["y"], x, columns["subject"], x[:, :2]).fit(reml=False).llf

    race(
        stack, f"A mixed model on {n_subjects:,} subjects, statsmodels' MixedLM", columns, GROWTH, theirs, 20
    )


def scaling(stack, n_subjects):
    start = {
        "weights": [0.5, 0.5],
        "coefficients": [[9, 0.3, 1], [11, 0.7, 1]],
        "variances": [1, 1],
        "random_covariance": [[1, 0], [0, 0.2]],
    }
    model = GROWTH | {"n_components": 2}
    few, many = (
        our_iteration(stack, upload(stack, visits(n)), model, start, 2, 2 + count)
        for n, count in ((n_subjects, 40), (10 * n_subjects, 8))
    )
    measure = f"An iteration of a growth mixture, {10 * n_subjects:,} against {n_subjects:,} subjects"
    report(measure, f"{many / few:.1f}×", "at most 12×", many / few <= 12)


def main(n_rows=20_000, n_subjects=10_000):
    with running_service() as stack:
        stack.fit(
            {"data": upload(stack, visits(20)), "model": GROWTH}
        )  # the worker's first fit pays for imports
        latent_classes(stack, n_rows)
        mixed_model(stack, n_subjects)
        scaling(stack, n_subjects)
