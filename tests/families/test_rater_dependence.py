"""Raters who share a bias, and gold answers."""

from itertools import product

import numpy as np
import pytest
from numpy.testing import assert_allclose

import emserve
from emserve.errors import InvalidRequest
from tests import engine, reference
from tests.families.cases.dawid_skene import MODEL

N_ITEMS = 600
RATERS = np.array(["judge 1", "judge 2", "judge 3", "ann", "bob"])
JUDGES = RATERS[:3].tolist()
INDEPENDENT = MODEL | {"dependent_raters": []}
WITH_GOLD = MODEL | {"label_column": "gold"}


def panel(n_biases):
    """The truth, and votes [raters, items]. Each judge is right on 81% of the items, and the others on 85%."""
    rng = np.random.default_rng(0)
    truth = rng.integers(2, size=N_ITEMS)
    judges = truth ^ (rng.random((n_biases, N_ITEMS)) < 0.14) ^ (rng.random((3, N_ITEMS)) < 0.07)
    return truth, np.vstack([judges, truth ^ (rng.random((2, N_ITEMS)) < 0.15)])


def table(votes, gold=()):
    """The gold answers are those of the first items, and stand on the first rater's rows."""
    rater, item = np.indices(votes.shape).reshape(2, -1)
    answers = [*map(int, gold), *[None] * (votes.size - len(gold))]
    return {"item": item, "rater": RATERS[rater], "vote": votes.ravel(), "gold": answers}


def accuracies(fit):
    found = {rater: accuracy for rater, accuracy, *_ in fit.summary()["tables"][0]["rows"]}
    return [found[rater] for rater in RATERS if rater in found]


def codes(notices):
    return [notice.code for notice in notices]


def noisy_copies(rng, source, count, error):
    return source ^ (rng.random((count, len(source))) < error)


def long_table(votes, raters=None):
    rater, item = np.indices(votes.shape).reshape(2, -1)
    return {"item": item, "rater": np.array(raters or range(len(votes)))[rater], "vote": votes.ravel()}


def test_the_default_measures_judges_who_share_a_bias():
    truth, votes = panel(n_biases=1)
    fit = emserve.fit(table(votes), MODEL)
    assert fit.result["model"]["dependent_raters"] == [JUDGES]
    assert "dependent_raters_chosen" in codes(fit.decisions)
    assert accuracies(fit) == pytest.approx((votes == truth).mean(axis=1), abs=0.03)
    assert (fit.predictions()["label"] == truth).mean() > 0.92
    pairs = fit.diagnostics()["bivariate_residuals"]
    assert {name for pair in pairs if pair["p_value"] < 1e-4 for name in pair["columns"]} == set(JUDGES)

    assert emserve.fit(table(votes), fit.result["model"]).result["bic"] == fit.result["bic"]
    started = emserve.fit(table(votes), MODEL, {"init": {"parameters": fit.parameters}})
    assert started.result["model"] == fit.result["model"]
    assert started.result["log_likelihood"] == pytest.approx(fit.result["log_likelihood"])


def test_votes_alone_cannot_say_which_side_is_biased_and_the_fit_says_so():
    data = table(panel(n_biases=1)[1])
    judges, people = (
        emserve.fit(data, MODEL | {"dependent_raters": [each]}) for each in (JUDGES, ["ann", "bob"])
    )
    assert judges.result["bic"] == pytest.approx(people.result["bic"], abs=1e-3)
    assert not judges.warnings
    (warning,) = emserve.fit(data, MODEL).warnings
    assert "does not identify" in warning.detail
    assert "('ann', 'bob')" in warning.detail


@pytest.mark.parametrize("n_people", [0, 2])
def test_gold_answers_say_which_side_is_biased(n_people, monkeypatch):
    """These people agree more than the judges do, so without gold answers they would be taken for the set."""
    monkeypatch.setattr("emserve.fitting.forms.dependence.SAMPLE_ROWS", 1_000)
    rng = np.random.default_rng(0)
    truth = rng.integers(2, size=N_ITEMS)
    (opinion,) = noisy_copies(rng, truth, 1, 0.2)
    votes = np.vstack([noisy_copies(rng, opinion, 3, 0.07), noisy_copies(rng, truth, n_people, 0.03)])
    fit = emserve.fit(table(votes, truth[:80]), WITH_GOLD)
    assert fit.result["model"]["dependent_raters"] == [JUDGES]
    assert not fit.warnings
    assert accuracies(fit) == pytest.approx((votes == truth).mean(axis=1), abs=0.06)


def test_several_sets_are_found_and_so_are_one_raters_repeats():
    rng = np.random.default_rng(0)
    truth = rng.integers(2, size=1_000)
    sets = [noisy_copies(rng, opinion, 3, 0.05) for opinion in noisy_copies(rng, truth, 2, 0.17)]
    data = long_table(np.vstack([*sets, noisy_copies(rng, truth, 2, 0.15)]), list("abcdddef"))
    fit = emserve.fit(data, MODEL)
    assert fit.result["model"]["dependent_raters"] == [["a", "b", "c"], ["d"]]
    assert not fit.warnings


def test_a_sparse_crowd_is_independent_and_shows_the_judges_bias():
    rng = np.random.default_rng(0)
    truth = rng.integers(2, size=1_000)
    crowd = long_table(noisy_copies(rng, truth, 100, rng.uniform(0.1, 0.3, (100, 1))))
    is_cast = rng.random(len(crowd["item"])) < 0.04
    crowd = {name: cells[is_cast] for name, cells in crowd.items()}
    assert engine.plan(crowd, MODEL).model["dependent_raters"] == []
    judges = long_table(noisy_copies(rng, noisy_copies(rng, truth, 1, 0.14)[0], 3, 0.07), [100, 101, 102])
    both = {name: np.append(crowd[name], judges[name]) for name in crowd}
    assert engine.plan(both, MODEL).model["dependent_raters"] == [["100", "101", "102"]]


def test_the_dentists_slight_dependence_leaves_the_classical_model():
    model = MODEL | {"item_column": "tooth", "rater_column": "dentist", "vote_column": "rating"}
    assert engine.plan(reference.path("caries.csv"), model).model["dependent_raters"] == []


@pytest.mark.parametrize(
    "named", [{"prior": "none"}, {"constraints": [{"parameter": "weights", "equal_across": "component"}]}]
)
def test_plain_maximum_likelihood_and_constraints_keep_the_classical_model(named):
    assert engine.plan(table(panel(n_biases=1)[1]), MODEL | named).model["dependent_raters"] == []


def test_predictions_and_imputations_sum_over_the_opinion():
    fitted = engine.fit(table(panel(n_biases=1)[1]), MODEL | {"dependent_raters": [JUDGES]})
    parameters = fitted.parameters
    (shared,) = parameters["shared_opinions"].values()
    opinions, votes = np.array(shared["opinion_probabilities"]), shared["vote_probabilities"]
    assert_allclose(parameters["confusions"]["judge 2"], opinions @ votes["judge 2"])

    joint = np.zeros((2, 2))  # of class and opinion, with the votes below
    for k, o in product(range(2), repeat=2):
        of_people = parameters["confusions"]["ann"][k][0] * parameters["confusions"]["bob"][k][0]
        joint[k, o] = parameters["weights"][k] * of_people * opinions[k, o] * votes["judge 1"][o][1] ** 2
    data = {
        "item": [0] * 5,
        "rater": ["judge 1", "ann", "judge 1", "bob", "judge 3"],
        "vote": [1, 0, 1, 0, None],
    }
    found = fitted.predict(data)
    assert_allclose(found["probabilities"], [joint.sum(axis=1) / joint.sum()])
    assert_allclose(found["log_density"], [np.log(joint.sum())])
    assert found["class"] == ["0"]
    assert fitted.model.impute(engine.table_of(data)).to_pydict()["vote"][-1] == 1


@pytest.mark.parametrize(
    ("sets", "cause"),
    [([JUDGES, ["ann", "bob"]], "count as one"), ([["ann", "eve"]], "No item has two votes")],
)
def test_sets_that_the_data_cannot_determine_are_reported(sets, cause):
    fitted = engine.fit(table(panel(n_biases=1)[1]), MODEL | {"dependent_raters": sets}, max_iter=5)
    assert cause in fitted.warnings["not_identified"]
    assert ("eve" in sets[0]) == ("raters_left_out" in fitted.decisions)


def test_a_rater_in_two_sets_is_refused():
    with pytest.raises(InvalidRequest, match=r"'ann' is in model\.dependent_raters twice"):
        engine.plan(table(panel(n_biases=1)[1]), MODEL | {"dependent_raters": [["ann"], ["ann", "bob"]]})


def test_a_refit_can_clear_the_sets_and_an_update_can_bring_one():
    votes = panel(n_biases=1)[1]
    model = MODEL | {"dependent_raters": [JUDGES]}
    whole = engine.fit(table(votes), model)
    cleared = engine.fit(table(votes), {"dependent_raters": []}, warm_start=whole.model)
    assert cleared.log_likelihood == pytest.approx(
        engine.fit(table(votes), INDEPENDENT).log_likelihood, abs=0.01
    )
    people = engine.fit(long_table(votes[[3, 4, 3], :30], ["ann", "bob", "eve"]), model)
    updated = engine.fit(table(votes), warm_start=people.model, retain=0.01)
    assert_allclose(
        updated.parameters["confusions"]["judge 1"], whole.parameters["confusions"]["judge 1"], atol=0.03
    )


def test_a_bias_that_the_model_lacks_is_warned_of_and_shows_in_the_residuals():
    votes = panel(n_biases=1)[1]
    fit = emserve.fit(table(votes), INDEPENDENT)
    assert [warning.code for warning in fit.warnings] == ["dependent_raters"]
    worst = fit.diagnostics()["bivariate_residuals"][0]
    assert worst["columns"] == ["ann", "bob"]

    posterior, confusions = fit.predictions()["probabilities"], fit.parameters["confusions"]
    ann, bob = (np.eye(2)[votes[place], None] - confusions[RATERS[place]] for place in (3, 4))
    excess = (posterior * (ann * bob).sum(axis=-1)).sum(axis=1)
    assert worst["residual"] == pytest.approx(excess.sum() ** 2 / (excess**2).sum())
    assert worst["excess_agreement"] == pytest.approx(excess.mean())


def test_independent_raters_are_not_warned_of():
    fit = emserve.fit(table(panel(n_biases=3)[1]), MODEL)
    assert not fit.warnings
    assert fit.result["model"]["dependent_raters"] == []
    assert len(fit.diagnostics()["bivariate_residuals"]) == 10


def test_gold_answers_measure_each_rater_and_show_who_shares_a_bias():
    truth, votes = panel(n_biases=1)
    fit = emserve.fit(table(votes, truth), WITH_GOLD | {"dependent_raters": []})
    assert accuracies(fit) == pytest.approx((votes == truth).mean(axis=1))
    pairs = fit.diagnostics()["bivariate_residuals"]
    assert {name for pair in pairs if pair["p_value"] < 1e-4 for name in pair["columns"]} == set(RATERS[:3])


def test_an_item_with_a_gold_answer_keeps_it():
    truth, votes = panel(n_biases=1)
    fit = emserve.fit(table(votes, truth[:200]), WITH_GOLD)
    labels = fit.predictions()["label"]
    assert (labels[:200] == truth[:200]).all()
    assert (labels[200:] != truth[200:]).any()


@pytest.mark.parametrize(("answer", "cause"), [(1, "varies within the item"), (2, "no rater gave")])
def test_a_gold_answer_that_cannot_hold_is_refused(answer, cause):
    data = table(panel(n_biases=1)[1], [0])
    data["gold"][N_ITEMS] = answer
    with pytest.raises(InvalidRequest, match=cause):
        emserve.fit(data, WITH_GOLD)
