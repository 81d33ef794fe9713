"""A table in words, labels or categories gives the fit of the same table in plain numbers."""

import struct

import numpy as np
import pandas as pd
import polars as pl
import pyreadstat
import pytest
from scipy import stats

import emserve
from emserve.errors import InvalidRequest
from emserve.tables.table import MemoryTable
from tests import engine

LIKERT = np.array(["Strongly disagree", "Disagree", "Neutral", "Agree", "Strongly agree"])
SIZES = np.array(["short", "tall", "grande", "venti", "trenta"])
QUICK = {"n_starts": 1, "calibrate": False}
ITEMS = {"family": "item_response"}
FACTOR = {"family": "factor_analysis", "n_components": 1}
CLASSES = {"family": "latent_class", "n_components": 2}


@pytest.fixture(scope="module")
def ratings():
    """From 1 to 5. Nobody gives the last item a 1."""
    rng = np.random.default_rng(0)
    trait = rng.normal(size=150)
    cells = {f"q{j}": np.clip(np.rint(3 + trait + rng.normal(size=150)), 1, 5).astype(int) for j in range(4)}
    return cells | {"q3": np.maximum(cells["q3"], 2)}


def in_words(ratings, words):
    return {name: words[cells - 1] for name, cells in ratings.items()}


def sav(path, columns, labels=None):
    labels = (
        {name: {code: str(label) for code, label in labels.items()} for name in columns} if labels else None
    )
    pyreadstat.write_sav(pd.DataFrame(columns), path, variable_value_labels=labels)
    return path


@pytest.mark.parametrize(
    ("model", "field"), [(ITEMS, "log_density"), (FACTOR, "scores")], ids=["items", "factor"]
)
def test_ordered_words_fit_and_score_as_their_numbers(ratings, model, field, tmp_path):
    plain = engine.fit(ratings, model, **QUICK)
    labelled = sav(tmp_path / "a.sav", ratings, dict(enumerate(SIZES, 1)))
    kinds = {"kinds": {name: SIZES.tolist() for name in ratings}}
    for data, more in ((in_words(ratings, LIKERT), {}), (labelled, {}), (in_words(ratings, SIZES), kinds)):
        fitted = engine.fit(data, model | more, **QUICK)
        assert fitted.log_likelihood == pytest.approx(plain.log_likelihood)
        np.testing.assert_allclose(fitted.predict(data)[field], plain.predict()[field], atol=1e-6)
    imputed = fitted.model.impute(engine.table_of({name: ["tall", None] for name in ratings}))
    assert imputed["q0"].to_pylist()[0] in ("tall", 2) and not imputed["q0"].null_count


def test_the_client_keeps_the_categories_of_frames(ratings):
    expected = emserve.fit(ratings, model=FACTOR, options=QUICK).parameters["loadings"]
    words = in_words(ratings, SIZES)
    for frame in (
        pd.DataFrame({name: pd.Categorical(cells, SIZES, ordered=True) for name, cells in words.items()}),
        pl.DataFrame(
            {name: pl.Series(cells.tolist(), dtype=pl.Enum(SIZES)) for name, cells in words.items()}
        ),
        pd.DataFrame(
            {name: pd.Categorical(6 - cells, [5, 4, 3, 2, 1], True) for name, cells in ratings.items()}
        ),
    ):
        np.testing.assert_allclose(
            emserve.fit(frame, model=FACTOR, options=QUICK).parameters["loadings"], expected
        )
    assert emserve.fit(frame, model=ITEMS, options=QUICK).parameters["levels"][0] == list("54321")


@pytest.mark.parametrize("model", [ITEMS, FACTOR], ids=["items", "factor"])
@pytest.mark.parametrize("columns", [None, ["q0", "q1", "q2"]], ids=["default", "listed"])
def test_an_unknown_order_is_refused(ratings, model, columns):
    words = {name: np.where(cells > 3, "cat", "dog") for name, cells in ratings.items()}
    with pytest.raises(InvalidRequest, match=r"model\.kinds"):
        engine.plan(words, model | {"columns": columns})


@pytest.mark.parametrize(
    ("kinds", "message"),
    [
        ({"q0": ["short", "tall"]}, "levels that its order lacks"),
        ({"q0": ["short", "short"]}, "twice"),
        ({"q0": "ordinal"}, "order is not known"),
        ({"q9": "count"}, "no column 'q9'"),
    ],
    ids=["lacking", "repeated", "unknown", "absent"],
)
def test_bad_kinds_are_refused(ratings, kinds, message):
    with pytest.raises(InvalidRequest, match=message) as caught:
        engine.plan(in_words(ratings, SIZES), CLASSES | {"kinds": kinds})
    assert caught.value.field == "model.kinds"


def test_kinds_decide_distributions_and_terms(ratings):
    kinds = {"q0": "count", "q1": "measurement", "q2": "identifier"}
    assert engine.plan(ratings, CLASSES | {"kinds": kinds}).model["distributions"] == {
        "q0": "poisson",
        "q1": "gaussian",
        "q3": "ordinal",
    }
    model = {
        "family": "regression_mixture",
        "response_column": "q0",
        "columns": ["q1", "q3"],
        "n_components": 1,
    }
    terms = ["intercept", "q1", "q3[3]", "q3[4]", "q3[5]"]
    assert engine.fit(ratings, model | {"kinds": {"q3": "nominal"}}, **QUICK).parameters["terms"] == terms
    frame = pd.DataFrame(ratings).astype({"q3": "category"})
    assert emserve.fit(frame, model=model, options=QUICK).parameters["terms"] == terms


def test_a_level_is_matched_by_its_code_or_its_label(ratings, tmp_path):
    labels = dict(enumerate(SIZES, 1))
    first = sav(tmp_path / "first.sav", ratings, labels)
    later = sav(tmp_path / "later.sav", {name: [*cells, 7] for name, cells in ratings.items()}, labels)
    renumbered = sav(
        tmp_path / "renumbered.sav",
        {name: [*(6 - cells), 7] for name, cells in ratings.items()},
        dict(enumerate(SIZES[::-1], 1)),
    )
    for training in (first, later):
        fitted = engine.fit(training, CLASSES, **QUICK)
        expected = fitted.predict()["log_density"][:150]
        for data in (first, later, renumbered, ratings, in_words(ratings, np.char.upper(SIZES))):
            assert fitted.predict(data)["log_density"][:150] == pytest.approx(expected)


def test_spellings_and_no_answers_fit_as_the_clean_table(ratings):
    words = in_words(ratings, SIZES)
    rows = np.arange(150)
    clean = words | {"q0": np.where(rows % 9, words["q0"], None)}
    messy = {name: np.where(rows % 2, np.char.upper(cells), cells) for name, cells in words.items()}
    messy["q0"] = np.where(rows % 9, messy["q0"], "N/A")
    fitted = engine.fit(clean, CLASSES, **QUICK)
    assert engine.fit(messy, CLASSES, **QUICK).log_likelihood == pytest.approx(fitted.log_likelihood)
    assert fitted.predict(messy) == fitted.predict(clean)


def test_a_fit_that_has_spellings_and_no_answers_as_levels_keeps_them():
    table = engine.table_of({name: ["agree", "AGREE", "AGREE", "N/A", "no"] for name in "ab"})
    levels = {"levels": ["AGREE", "N/A", "agree", "no"], "missing_codes": [], "n_missing": 0}
    as_released = MemoryTable(table.cells, [column.model_copy(update=levels) for column in table.columns])
    fitted = engine.fit(as_released, CLASSES | {"n_components": 1}, **QUICK)
    predicted = fitted.predict(MemoryTable(table.cells, table.columns))
    assert np.exp(predicted["log_density"]) == pytest.approx(np.square([0.2, 0.4, 0.4, 0.2, 0.2]))


def test_raters_are_keys_whose_letter_case_counts():
    votes = {"item": list("aaabbb"), "rater": ["ann", "Ann", "bob"] * 2, "vote": ["cat", "CAT", "dog"] * 2}
    roles = {f"{name}_column": name for name in votes}
    rater, vote = engine.plan(votes, {"family": "dawid_skene", **roles}).layout.variables
    assert (rater.levels, vote.levels) == (("Ann", "ann", "bob"), ("cat", "dog"))


def test_a_clock_is_not_modelled_by_default():
    table = {"Time": 1_741_000_000_000 + 30_000 * np.arange(40), "y": np.sin(np.arange(40))}
    for family in ("hmm", "gaussian_mixture", "latent_class", "state_space"):
        assert engine.plan(table, {"family": family, "n_components": 1}).columns == ["y"]


def test_the_weight_variable_of_spss_weighs_the_rows(tmp_path):
    x = np.array([1.5, 2.5, 4.0, 8.5])
    weights = np.array([5.0, 1, 2, 1])
    content = bytearray(sav(tmp_path / "a.sav", {"x": x, "w": weights}).read_bytes())
    struct.pack_into("<i", content, 76, 2)
    (path := tmp_path / "weighted.sav").write_bytes(content)
    model = {"family": "gaussian_mixture", "n_components": 1}
    fitted = engine.fit(path, model, **QUICK)
    assert fitted.parameters["means"] == [[pytest.approx(np.average(x, weights=weights))]]
    assert "declared_weight" in fitted.decisions
    unweighted = engine.fit(path, model | {"weight_column": None}, **QUICK)
    assert unweighted.parameters["means"] == [[pytest.approx(x.mean())]]


DURATIONS = np.random.default_rng(0).weibull(1.4, 40)
SEEN = np.arange(40) % 3 > 0


def weibull(name, cells, event=None, durations=DURATIONS):
    named = name if event is None else {"column": name, "event": event}
    model = {
        "family": "latent_class",
        "n_components": 1,
        "distributions": "weibull",
        "event_columns": {"t": named},
    }
    return engine.fit({"t": durations, name: cells}, model, **QUICK)


@pytest.mark.parametrize(
    ("name", "cells", "event"),
    [
        ("Churn", np.where(SEEN, "Yes", "No"), None),
        ("status", np.where(SEEN, "Dead", "Alive"), None),
        ("status", 1 + SEEN, 2),
        ("cause", np.where(SEEN, 1, 2 * (np.arange(40) % 2)), 1),
        ("censored", ~SEEN, False),
        ("censored", ~SEEN, 0),
        ("CNSR", 1 - SEEN, 0),
    ],
    ids=["yes", "dead", "two", "causes", "false", "false as 0", "zero"],
)
def test_events_may_be_words_or_named_values(name, cells, event):
    shape, _, scale = stats.weibull_min.fit(stats.CensoredData.right_censored(DURATIONS, ~SEEN), floc=0)
    fitted = weibull(name, cells, event)
    found = fitted.parameters["distributions"]["t"]
    assert found["shape"] + found["scale"] == pytest.approx([shape, scale], rel=1e-3)
    assert sum(fitted.predict({"t": DURATIONS, name: cells})["log_density"]) == pytest.approx(
        fitted.log_likelihood
    )


@pytest.mark.parametrize(
    ("name", "cells"),
    [("censored", SEEN), ("CNSR", 1 * SEEN), ("status", 1 + SEEN), ("is_alive", np.where(SEEN, "Yes", "No"))],
    ids=["censored", "CNSR", "status", "is_alive"],
)
def test_an_event_in_doubt_is_refused(name, cells):
    with pytest.raises(InvalidRequest, match="in doubt") as caught:
        weibull(name, cells)
    assert caught.value.field == "model.event_columns"


def test_a_row_censored_at_0_says_nothing_and_an_event_at_0_is_refused():
    with_zero = np.append(DURATIONS, 0)
    fitted = weibull("left", np.append(SEEN, False), durations=with_zero)
    assert fitted.log_likelihood == pytest.approx(weibull("left", SEEN).log_likelihood)
    scored = fitted.predict({"t": [0, 0, 1.5], "left": [0, 1, 1]}, unreadable={})
    assert [value is None for value in scored["log_density"]] == [False, True, False]
    with pytest.raises(InvalidRequest, match="event at 0 in row 41"):
        weibull("left", np.append(SEEN, True), durations=with_zero)


@pytest.mark.parametrize("model", [{"family": "gaussian_mixture"}, {"group_column": "store"}])
def test_counts_are_data_where_nothing_else_is_left_to_model(model):
    sales = {"store": np.repeat(list("abcde"), 12), "line": np.tile(list("mnopqrstuvwx"), 5)}
    sales["count"] = np.random.default_rng(0).poisson(50, 60)
    layout = engine.plan(sales, model | {"n_components": 1}).layout
    assert layout.weight_column is None and "count" in layout.names


def test_a_frequency_table_is_fitted_as_the_rows_that_it_counts():
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(rng.choice(["yes", "no"], (400, 4), p=[0.3, 0.7]), columns=list("abcd"))
    counted = rows.value_counts().rename("Freq").reset_index()
    fits = [engine.fit(dict(each.items()), {"n_components": 1}) for each in (counted, rows)]
    assert fits[0].log_likelihood == pytest.approx(fits[1].log_likelihood)
    observations = dict(rows.items(), Freq=rng.poisson(20, 400))
    assert engine.plan(observations, {"n_components": 1}).layout.weight_column is None
    assert engine.plan(dict(counted.items()), {"as_is": True}).layout.weight_column is None
