"""One E-step for many groups gives what the family's own gives for each, under each group's own prior."""

from functools import cache

import numpy as np
import pytest
from numpy.testing import assert_allclose

from emserve.blocks.rows import open_source
from emserve.em import iteration
from emserve.em.generalized import e_step_function
from emserve.em.parameters import flatten, unflatten
from emserve.em.state import RunBatch
from emserve.fitting.e_step import make_block, used_rows
from emserve.fitting.groups.members import Member
from emserve.fitting.groups.passes import GroupPasses
from emserve.model.family import Start
from emserve.model.priors import prior_for
from emserve.model.selection import Candidate
from emserve.numerics import arrays
from tests import engine
from tests.families.case import all_cases

EDGES = [0, 90, 160, 200]


def columns():
    rng = np.random.default_rng(0)
    n, shift = EDGES[-1], np.repeat([0, 30, -20], np.diff(EDGES))
    is_high = rng.random(n) < 0.4
    numbers = {
        "x": rng.normal(shift + 4 * is_high),
        "y": rng.normal(2 * is_high),
        "z": rng.normal(size=n),
        "count": rng.poisson(2 + 5 * is_high * rng.random(n)),
        "rating": rng.binomial(4, 0.3 + 0.4 * is_high),
        "flag": rng.binomial(1, 0.3 + 0.4 * is_high),
        "wait": 0.1 + rng.gamma(2 + 3 * is_high),
        "spend": rng.lognormal(is_high) * (rng.random(n) < 0.7),
    }
    return {name: np.where(rng.random(n) < 0.08, np.nan, cells.round(2)) for name, cells in numbers.items()}


def latent_class(covariance=None, point_masses=None, **distributions):
    model = {"family": "latent_class", "columns": list(distributions), "distributions": distributions}
    return model | {"covariance": covariance} | ({"point_masses": point_masses} if point_masses else {})


MODELS = {
    "full": {"family": "gaussian_mixture", "columns": ["x", "y", "z"], "covariance": "full"},
    "diag": {"family": "gaussian_mixture", "columns": ["x", "y", "z"], "covariance": "diag"},
    "columns": latent_class(
        x="gaussian", count="poisson", wait="gamma", rating="categorical", flag="categorical"
    ),
    "counts": latent_class(count="negative_binomial", rating="ordinal", flag="poisson", wait="lognormal"),
    "zeros": latent_class(count="zero_inflated_poisson", rating="zero_inflated_poisson", wait="exponential"),
    "masses": latent_class("full", {"spend": [0]}, x="gaussian", y="gaussian", spend="lognormal"),
    "table": latent_class(x="gaussian", rating="categorical", flag="categorical")
    | {"dependent_columns": [["rating", "flag"]]},
    "tails": latent_class(x="student_t", wait="weibull", spend="zero_inflated_lognormal"),
    "rounded": latent_class(x="gaussian", wait="weibull") | {"steps": {"x": 0.01, "wait": 0.01}},
    "student_t_diag": {"family": "student_t_mixture", "columns": ["x", "y", "z"], "covariance": "diag"},
    "student_t": {"family": "student_t_mixture", "columns": ["x", "y"], "covariance": "full"},
}


# One for each way in which an E-step serves many data sets.
NAMES = (
    *("hmm_tied_missing", "hmm_mixtures_missing", "hmm_poisson_regression", "factors_missing"),
    *("items_graded_missing", "dawid_skene_gold", "state_space_sensors_missing", "multinomial_missing"),
    *("gaussian_noise_missing", "latent_class_membership_missing", "latent_censored", "poisson_trajectories"),
    *("regression_gaussian_missing", "regression_negative_binomial", "student_full", "student_diag_log"),
    "hmm_lags_and_transition_covariates",
)
CASES = {case.name: case for case in all_cases() if case.name in NAMES}
GROUPS = np.array([0, 0, 1, 2, 2])  # of the runs


def members(table, model):
    """Three groups of unlike sizes, each of whole units or of a part of the only one."""
    plan = engine.plan(table, model)
    candidate = Candidate(plan.grid.sizes[0], plan.grid.structures[-1])
    family = cache(plan.build)
    source = open_source(table, plan.layout, plan.spec.unit, training=True)
    rows = used_rows(family(candidate), source.sample(source.n_rows, 1))
    edges = np.array(EDGES) * len(rows) // EDGES[-1]
    if plan.spec.unit.shares_class:
        edges = np.append(rows.first_rows, len(rows))[np.searchsorted(rows.first_rows, edges)]
    parts = [rows.excerpt(np.arange(*edges[place : place + 2])) for place in range(3)]
    return [Member(rank, own, plan, family) for rank, own in enumerate(parts)], candidate


def stepped(model, options, theta, sums_at):
    runs = RunBatch.starting_at(theta, np.arange(len(theta)))
    for _ in range(3):
        runs, _ = iteration.advance(model, options, runs, sums_at(runs.proposal))
    assert not runs.failed.any()
    return runs.current


@np.errstate(all="ignore")
@pytest.mark.parametrize("name", [*MODELS, *NAMES])
def test_steps_of_a_batch_are_those_of_each_group_alone(monkeypatch, name):
    monkeypatch.setattr("emserve.families.hmm.many_chains.STEP_COST", 0)
    case = CASES.get(name)
    table = engine.table_of(case.columns() if case else columns())
    batch, candidate = members(table, case.model if case else MODELS[name] | {"n_components": 2})
    plan = batch[0].plan
    options = plan.search_options.em
    prior = "weak" if batch[0].family(candidate).takes_prior_by_run else None
    passes = GroupPasses(batch, [candidate] * 3, prior)
    started = passes.many.starts(lambda: [Start(n, np.random.default_rng(n)) for n in range(2)], {})
    theta = flatten(passes.specs, started)[[0, 1, 2, 4, 5]]
    rough, rounding = passes.rough_sums(theta, GROUPS)
    assert (abs(rough["log_likelihood"] - passes.sums(theta, GROUPS)["log_likelihood"]) <= rounding).all()
    together = stepped(
        passes.model(GROUPS), options, theta, lambda at: passes.sums(at.theta, GROUPS, at.posterior_theta)
    )
    parameters = unflatten(passes.specs, together.theta)
    results = passes.many.infer(parameters, GROUPS)

    for group, member in enumerate(batch):
        family = plan.build(candidate)
        if prior:
            family.use_prior(prior_for(family, prior, member.rows))
        block = make_block(family, member.rows)

        def sums_at(at, family=family, block=block):
            return e_step_function(family, at.theta, at.posterior_theta)(block.packed) | block.totals

        runs = np.flatnonzero(group == GROUPS)
        alone = stepped(family, options, theta[runs], sums_at)
        assert_allclose(together.objective[runs], alone.objective, rtol=1e-8)
        assert_allclose(together.entropy[runs], alone.entropy, rtol=1e-6, atol=1e-6)
        assert_allclose(together.theta[runs], alone.theta, rtol=1e-5, atol=1e-8)
        expected = family.infer(arrays.take(parameters, runs[:1]), member.rows)
        found = results[runs[0]]
        is_scored = np.isfinite(expected.log_density)
        assert_allclose(found.log_density[is_scored], expected.log_density[is_scored], rtol=1e-7, atol=1e-9)
        if expected.probabilities is not None:
            assert_allclose(found.probabilities, expected.probabilities, atol=1e-8)
        assert found.carried.keys() == expected.carried.keys()
        for key, states in expected.carried.items():
            assert_allclose(found.carried[key], states, rtol=1e-6, atol=1e-8)
