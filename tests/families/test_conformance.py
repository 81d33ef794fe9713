"""What every family must satisfy, and every pairing of a structure with an emission."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

from emserve.blocks.rows import open_source
from emserve.distributions.gaussian.covariance_structures import Structure
from emserve.distributions.student_t import MultivariateT
from emserve.em.convergence import EMOptions
from emserve.em.data import Variable
from emserve.em.generalized import halve_step
from emserve.em.iteration import advance
from emserve.em.parameters import flatten, from_unconstrained, to_unconstrained, unflatten
from emserve.em.state import RunBatch
from emserve.families.hmm.model import HiddenMarkov
from emserve.families.registry import FAMILIES
from emserve.model.selection import Candidate
from emserve.numerics import arrays
from emserve.tables.table import MemoryTable
from tests import engine
from tests.families.bench import Bench
from tests.families.case import all_cases

CASES = {case.name: case for case in all_cases()}
FEW_STARTS = 6

every_case = pytest.mark.parametrize("name", CASES)


@pytest.fixture(autouse=True)
def quiet():
    with np.errstate(all="ignore"):
        yield


def fit(name, data=None, model=None, **options):
    case = CASES[name]
    model = {"prior": "none"} | (model or case.model)
    return engine.fit(case.columns() if data is None else data, model, **case.options | options)


@cache
def fitted(name):
    return fit(name, n_starts=FEW_STARTS)


def from_result(name):
    return {"init": {"parameters": fitted(name).parameters}}


@cache
def bench(name):
    """A case's own family or, after " in ", its emission in the other structure."""
    name, _, structure = name.partition(" in ")
    return Bench(fitted(name).plan, fitted(name).table, structure or None)


def other_structures(case):
    if case.model["family"] == "hmm":
        return [] if case.model.get("lags") else ["mixture"]
    if case.model.keys() & {"noise_component", "membership_columns", "subject_column"}:
        return []  # these are a mixture's own, and no part of its emission
    return ["hmm"] if case.model["family"].endswith(("mixture", "class")) else []


PAIRINGS = [
    *CASES,
    *(f"{name} in {other}" for name, case in CASES.items() for other in other_structures(case)),
]
every_pairing = pytest.mark.parametrize("name", PAIRINGS)


def test_every_family_has_a_case():
    assert {case.model["family"] for case in CASES.values()} == set(FAMILIES)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_example_request_works(family):
    request = FAMILIES[family].example_request()
    columns = dict(zip(request["data"]["columns"], zip(*request["data"]["rows"], strict=True), strict=True))
    assert engine.fit(columns, request["model"], **request.get("options", {})).result["converged"]


@every_case
def test_the_bound_holds_on_every_row_and_the_fit_converges(name):
    engine.assert_bound(fitted(name))
    assert fitted(name).result["converged"]
    assert fitted(name).trace[-1]["log_likelihood"] == fitted(name).log_likelihood
    assert fitted(name).snapshot(fitted(name).result["n_iterations"]) == fitted(name).parameters


@every_pairing
def test_blocks_split_anyhow_give_the_same_sums(name):
    at = bench(name)
    parameters = at.starts(2)
    whole = at.family.finalize_statistics(parameters, at.sums(parameters))
    for block_rows in (8, 64):
        pieces = [at.sums(parameters, rows) for rows in at.blocks(block_rows)]
        split = at.family.finalize_statistics(
            parameters, {key: sum(piece[key] for piece in pieces) for key in pieces[0]}
        )
        for key, value in whole.items():
            assert_allclose(split[key], value, rtol=1e-9, atol=1e-9 * abs(value).max(), err_msg=key)


@every_pairing
def test_a_start_does_not_depend_on_its_batch(name):
    at = bench(name)
    family, together = at.family, at.starts(5)
    alone = arrays.take(together, [3])
    steps = [
        family.m_step(family.finalize_statistics(each, at.sums(each)), each) for each in (together, alone)
    ]
    assert_allclose(
        flatten(family.specs, steps[0])[3], flatten(family.specs, steps[1])[0], rtol=1e-9, atol=1e-12
    )


@every_case
def test_weight_two_is_a_repeat(name):
    columns, layout = CASES[name].columns(), fitted(name).plan.layout
    n = fitted(name).table.n_rows
    rows = np.arange(n)
    unit = np.zeros(n, dtype=int) if bench(name).family.unit.is_grouped else rows
    if layout.unit_column:
        unit = np.unique(columns[layout.unit_column], return_inverse=True)[1]
    weights = np.resize([2, 1, 3, 0], unit.max() + 1)[unit]
    copies = [rows[weights > copy] for copy in range(3)]
    repeated = {key: [list(cells)[row] for row in np.concatenate(copies)] for key, cells in columns.items()}
    model = fitted(name).result["model"]
    repeated_model = dict(model)
    if bench(name).family.unit.is_grouped:
        group = layout.unit_column or "copy"
        repeated[group] = [f"{copy}-{unit[row]}" for copy, chosen in enumerate(copies) for row in chosen]
        if not layout.unit_column:
            pytest.skip("one sequence has no weights")
    options = {**from_result(name), "accelerate": False, "tol": 0, "max_iter": 3}
    weighted = fit(name, {**columns, "w": weights}, {**model, "weight_column": "w"}, **options)
    plain = fit(name, repeated, repeated_model, **options)
    for key in ("log_likelihood", "bic"):
        assert weighted.result[key] == pytest.approx(plain.result[key], rel=1e-9)
    assert weighted.trace[-1]["entropy"] == pytest.approx(plain.trace[-1]["entropy"], rel=1e-7, abs=1e-7)


@every_pairing
def test_the_m_step_never_lowers_the_exact_q(name):
    """A Newton step may need halving first."""
    at = bench(name)
    family, current = at.family, at.starts(12)
    for _ in range(4):
        following = family.m_step(family.finalize_statistics(current, at.sums(current)), current)
        before = at.exact_q(current, current) + family.log_prior(current)
        for _ in range(1 + 10 * bool(family.generalized)):
            rose = at.exact_q(current, following) + family.log_prior(following) >= before - 1e-10 * abs(
                before
            )
            if rose.all():
                break
            halved = halve_step(family, at.flat(current), at.flat(following))
            following = unflatten(family.specs, arrays.choose(rose, at.flat(following), halved))
        assert rose.all()
        current = following


@pytest.mark.parametrize("name", PAIRINGS[len(CASES) :])
def test_an_emission_keeps_the_bound_in_the_other_structure(name):
    at = bench(name)
    runs = RunBatch.starting_at(at.flat(at.starts(5)), np.arange(5))
    for _ in range(25):
        before, sums = runs.current, at.pass_at(runs.proposal.theta, runs.proposal.posterior_theta)
        runs, rows = advance(at.family, EMOptions(100, 0, accelerate=True), runs, sums)
        assert not runs.stop.any()
        rows = rows.take(rows.iteration > 0)
        assert (before.log_likelihood[rows.number] - 1e-6 <= rows.update.elbo).all()
        assert (rows.update.elbo <= rows.log_likelihood + 1e-6).all()
    assert (runs.current.log_likelihood > runs.initial_log_likelihood).all()


def test_a_student_t_chain_forecasts_student_t_intervals():
    emission = MultivariateT([Variable("x")], 1, Structure.named("diag"))
    parameters = {
        "initial": [1],
        "transitions": [[1]],
        "means": [[0]],
        "scales": [[[1]]],
        "degrees_of_freedom": [3],
    }
    chain = HiddenMarkov(emission)
    forecast = chain.forecast(chain.parse(parameters), {"log_filtered": np.zeros((1, 1))}, 1, 0.95)
    assert forecast.upper.item() == pytest.approx(stats.t(3).ppf(0.975))


@every_pairing
def test_q_and_the_likelihood_have_the_same_gradient(name):
    at = bench(name)
    specs, here = at.family.specs, arrays.take(at.starts(4), [3])
    centre = flatten(specs, to_unconstrained(specs, here))
    directions = np.random.default_rng(0).normal(size=(5, centre.size)) * np.minimum(abs(centre), 1)
    moved = from_unconstrained(specs, unflatten(specs, centre + 1e-5 * np.r_[directions, -directions]))
    source = {key: value.repeat(10, axis=0) for key, value in here.items()}
    slopes = [
        (value[:5] - value[5:]) / 2e-5
        for value in (at.exact_q(source, moved), at.sums(moved)["log_likelihood"])
    ]
    assert abs(slopes[0]).max() > 0.01
    assert_allclose(*slopes, rtol=1e-4, atol=1e-4 * abs(slopes[1]).max())


@every_case
def test_fitting_a_sample_recovers_the_parameters(name):
    case, truth = CASES[name], fitted(name)
    if case.simulate:
        sample = case.simulate(truth, case.recovery_rows)
    else:
        sample = MemoryTable(truth.model.sample(case.recovery_rows, seed=1))
        assert sample.n_rows == case.recovery_rows
    model = {
        key: value
        for key, value in truth.result["model"].items()
        if key not in ("sequence_column", "time_column") or value in engine.table_of(sample).names
    }
    refit = fit(name, sample, model, n_starts=2, tol=1e-6)
    family = refit.plan.build(Candidate(refit.plan.grid.sizes[0], refit.plan.grid.structures[0]))
    wanted = family.parse(truth.parameters)

    def distance(parameters):
        if case.identified:
            pairs = zip(case.identified(parameters), case.identified(truth.parameters), strict=True)
            return max(abs(np.subtract(*pair)).max() for pair in pairs)
        found = family.align(family.parse(parameters), wanted)
        ours, theirs = (
            flatten(family.specs, to_unconstrained(family.specs, each)) for each in (found, wanted)
        )
        return abs(ours - theirs).max()

    assert distance(refit.parameters) < case.recovery_tolerance
    # The test would be empty if a guess, with no EM, passed it too.
    guesses = Bench(refit.plan, refit.table).starts(4)
    assert max(distance(family.export(arrays.take(guesses, [n]))) for n in range(4)) > case.recovery_tolerance


@every_case
def test_stored_parameters_reload_unchanged(name):
    family, result = bench(name).family, fitted(name)
    parsed = family.parse(result.parameters)
    again = family.parse(family.export(parsed))
    assert_allclose(flatten(family.specs, again), flatten(family.specs, parsed), rtol=1e-9, atol=1e-12)
    restarted = fit(name, **from_result(name))
    assert restarted.initial_log_likelihood == pytest.approx(result.log_likelihood, rel=1e-10)
    assert restarted.log_likelihood == pytest.approx(result.log_likelihood, abs=1e-3)
    assert restarted.result["n_starts"] == 1
    assert "components_moved" not in restarted.warnings


@every_case
def test_the_weak_prior_keeps_the_bound_and_trades_likelihood_for_prior(name):
    result = fit(name, model=CASES[name].model | {"prior": "weak"}, **from_result(name))
    engine.assert_bound(result)
    assert result.result["converged"]
    at_the_start = result.initial_log_likelihood + result.records.runs[0]["initial_log_prior"]
    assert result.log_likelihood + result.result["log_prior"] >= at_the_start
    assert result.log_likelihood <= fitted(name).log_likelihood + 1e-3


@every_case
def test_the_training_rows_log_densities_sum_to_the_likelihood(name):
    densities = [density or 0 for density in fitted(name).predict()["log_density"]]
    assert sum(densities) == pytest.approx(fitted(name).log_likelihood, rel=1e-9)


@every_case
def test_a_fit_resumed_from_bytes_at_every_round_is_the_same_fit(name, monkeypatch):
    calm = fitted(name)
    monkeypatch.setattr("emserve.fitting.fitter.LOCAL_SLICE", 0.005)
    resumed = fit(name, n_starts=FEW_STARTS, through_bytes=True, threads=2)
    assert resumed.result == calm.result
    assert_array_equal([row["elbo"] for row in resumed.trace], [row["elbo"] for row in calm.trace])


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.can_bootstrap])
def test_the_bootstrap_gives_errors_shaped_like_the_parameters(name):
    result = fit(name, **from_result(name), bootstrap=6, tol=1e-5).result
    assert result["replicates"]["succeeded"] >= 3
    assert result["standard_errors"].keys() == result["intervals"].keys() == result["parameters"].keys()


@every_case
def test_the_results_model_leaves_nothing_to_choose(name):
    first = fitted(name)
    again = engine.plan(first.table, first.result["model"], **CASES[name].options)
    assert again.model == first.result["model"]
    assert again.layout == first.plan.layout
    assert again.grid.n_candidates == 1


@pytest.mark.parametrize("name", [name for name in CASES if not name.startswith("multinomial")])
def test_drawn_cells_are_as_likely_as_the_real_ones(name):
    """Draws that ignored the other cells would be less likely, and draws with too little noise more so.

    A multinomial has no model of a row's total, which its missing cells change.
    """
    result, rng = fitted(name), np.random.default_rng(0)
    family, parameters = result.model.document.build()
    rows = open_source(result.table, result.plan.layout, family.unit, training=False).sample(10_000, 1)
    changes = []
    for _ in range(4):
        if family.unit.predicts_units:
            rows = family.sample(parameters, len(rows), rng)
        else:
            rows = replace(rows, values=family.simulate(parameters, rows, rng))
        is_hidden = rng.random(rows.values.shape) < 0.3
        if result.plan.layout.is_regression or family.unit.predicts_units:  # the others are given
            is_hidden[:-1] = False
        gappy = replace(rows, values=np.where(is_hidden, np.nan, rows.values))
        drawn = family.draw_missing(parameters, gappy, rng)
        assert np.isfinite(drawn[is_hidden]).mean() > 0.5
        completed = replace(rows, values=np.where(is_hidden & ~np.isnan(drawn), drawn, rows.values))
        after, before = (family.infer(parameters, each).log_density for each in (completed, rows))
        changes.append(np.nan_to_num(after - before))
    assert abs(np.sum(changes)) < 3.5 * np.linalg.norm(changes)
