"""Completed tables, each drawn under its own draw of the parameters."""

import numpy as np
import pytest

import emserve
from emserve.errors import Conflict, InvalidRequest
from emserve.inference import normal_draws, parameter_draws

N = 200
NORMAL = {"family": "gaussian_mixture", "n_components": 1}
QUICK = {"calibrate": False}


def gappy(seed=0):
    """Of y, the last half is missing, where x is larger."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=N) + (np.arange(N) >= N / 2)
    return {"x": x, "y": np.where(np.arange(N) < N / 2, x + rng.normal(size=N), np.nan)}


def drawn(model, data, name="y", draws=300):
    return model.impute(data, draws=draws)[name].reshape(draws, -1)


@pytest.fixture(scope="module")
def fit():
    return emserve.fit(gappy(), NORMAL, QUICK)


@pytest.mark.parametrize("n_sampled", [N, 150])
@pytest.mark.parametrize("by_bootstrap", [False, True])
def test_the_draws_vary_as_those_of_a_bayesian_regression(fit, monkeypatch, by_bootstrap, n_sampled):
    monkeypatch.setattr(normal_draws, "MOST_COST", 0 if by_bootstrap else np.inf)
    monkeypatch.setattr(parameter_draws, "SAMPLED_ROWS", n_sampled)
    data, half = gappy(), N // 2
    design = np.column_stack([np.ones(N), data["x"]])
    coefficients, (squares,), *_ = np.linalg.lstsq(design[:half], data["y"][:half])
    at = design[half:].mean(axis=0)
    variance = squares / (half - 2) * (1 / half + at @ np.linalg.solve(design[:half].T @ design[:half], at))
    tables = drawn(fit, data, draws=100 if by_bootstrap else 300)
    assert (tables[:, :half] == data["y"][:half]).all()
    means = tables[:, half:].mean(axis=1)
    assert means.mean() == pytest.approx(at @ coefficients, abs=0.05)
    assert means.var() == pytest.approx(
        variance, rel=0.3
    )  # under one set of parameters it is a third of this


def test_a_model_of_thousands_of_parameters_draws_and_knows_its_training_rows(tmp_path):
    rng = np.random.default_rng(0)
    cells = rng.normal(size=(70, 400)) + rng.normal(size=400)
    cells[0, :40] = np.nan
    data = {f"x{place}": own for place, own in enumerate(cells)}
    emserve.fit(data, NORMAL, QUICK).export(tmp_path / "model.json")
    model = emserve.load(tmp_path / "model.json")
    errors = drawn(model, data, "x0", draws=4)[:, :40] - cells[1:, :40].mean(axis=0)
    assert errors.std() == pytest.approx(1.1, abs=0.2)
    with pytest.raises(Conflict, match="training rows"):
        model.impute(data | {"x1": cells[1] + 1}, draws=2)


@pytest.mark.parametrize("n_groups", [1, 2])
def test_the_bootstrap_of_short_sequences_spreads_as_the_posterior_does(monkeypatch, n_groups):
    monkeypatch.setattr(normal_draws, "MOST_COST", 0)
    y = np.random.default_rng(0).normal(size=40)
    model = {"family": "hmm", "n_components": 1, "columns": ["y"]}
    if n_groups > 1:
        model |= {"group_column": "site", "constraints": [{"parameter": "means", "equal_across": "group"}]}
    fit = emserve.fit({"y": y, "site": np.tile(["a", "b"], 20)}, model, QUICK)
    tables = fit.impute({"y": [None] * 400, "site": ["a"] * 400}, draws=40, resume=False)["y"]
    means = tables.reshape(40, -1).mean(axis=1)
    assert means.std() == pytest.approx(y.std() * np.sqrt(1 / 40 + 1 / 400), rel=0.3)


def test_fixed_parameters_do_not_vary():
    start = {"parameters": {"means": [[0, 0]], "covariances": [np.eye(2).tolist()]}}
    held = emserve.fit(gappy(), NORMAL, QUICK | {"init": start, "fixed": ["means", "covariances"]})
    assert drawn(held, gappy())[:, N // 2 :].mean(axis=1).var() == pytest.approx(2 / N, rel=0.25)


def test_an_export_draws_only_for_its_training_rows(fit, tmp_path):
    fit.export(tmp_path / "model.json")
    model = emserve.load(tmp_path / "model.json")
    assert model.impute(gappy(), draws=2, seed=5) == fit.impute(gappy(), draws=2, seed=5)
    assert model.impute(gappy(), draws=2, seed=6) != fit.impute(gappy(), draws=2, seed=5)
    for other in (gappy() | {"x": gappy()["x"] + 1}, {"x": [1.0], "y": [None]}):
        with pytest.raises(Conflict, match="training rows"):
            model.impute(other, draws=2)
        assert not np.isnan(fit.impute(other, draws=2)["y"]).any()


def test_a_column_named_draw_is_refused(fit):
    with pytest.raises(InvalidRequest, match="Rename it"):
        fit.impute(gappy() | {"draw": np.ones(N)}, draws=2)


@pytest.mark.parametrize("shares_means", [False, True])
def test_groups_draw_what_they_share_together(shares_means):
    data = gappy() | {"site": np.tile(["a", "b"], N // 2)}
    constraints = [{"parameter": "means", "equal_across": "group"}] * shares_means
    fit = emserve.fit(data, NORMAL | {"group_column": "site", "constraints": constraints}, QUICK)
    new = {"site": np.tile(["a", "b", "new"], 200), "x": [None] * 600, "y": [None] * 600}
    filled = fit.impute(new, draws=40)
    assert filled["draw"].tolist() == np.arange(40).repeat(600).tolist()
    assert filled["site"].tolist() == new["site"].tolist() * 40
    means = filled["y"].reshape(40, 200, 3).mean(axis=1)
    assert (np.corrcoef(means.T)[0, 1] > 0.4) == shares_means


def test_a_transformed_student_t_column_gets_its_median():
    data = gappy() | {"y": np.exp(gappy()["y"])}
    model = {"family": "student_t_mixture", "n_components": 1, "transforms": {"y": "log"}}
    fit = emserve.fit(data, model, QUICK)
    (means,), (scales,) = fit.parameters["means"], fit.parameters["scales"]
    medians = np.exp(means[1] + scales[0, 1] / scales[0, 0] * (data["x"] - means[0]))
    assert fit.impute(data)["y"][N // 2 :] == pytest.approx(medians[N // 2 :])


def test_ordered_words_come_back_as_words():
    rng, words = np.random.default_rng(0), np.array(["disagree", "neutral", "agree"])
    trait = rng.normal(size=N)
    data = {name: words[np.digitize(trait + rng.normal(0, 0.5, N), [-0.5, 0.5])].tolist() for name in "abcd"}
    fit = emserve.fit(data, {"family": "factor_analysis", "n_components": 1}, QUICK)
    row = dict.fromkeys("abc", "agree")
    assert fit.impute([row | {"d": None}]).to_records() == [row | {"d": "agree"}]
    assert fit.impute([row | {"d": None}, row | {"d": "neutral"}])["d"].tolist() == ["agree", "neutral"]
    assert {*fit.impute([row | {"d": None}], draws=30)["d"]} == {"agree", "neutral"}


def test_missing_counts_vary_about_their_expected_values():
    counts = np.random.default_rng(0).multinomial(30, [0.5, 0.3, 0.2], N)
    model = {"family": "multinomial_mixture", "n_components": 1}
    fit = emserve.fit(dict(zip("abc", counts.T, strict=True)), model, QUICK)
    rows = {"a": [12] * 500, "b": [8] * 500, "c": [None] * 500}
    cells = drawn(fit, rows, "c", draws=10)
    assert cells.mean() == pytest.approx(fit.impute(rows)["c"][0], rel=0.05)
    assert cells.var() == pytest.approx(20 * 0.2 / 0.8**2, rel=0.1)  # a negative binomial's


def test_an_update_draws_only_if_its_new_rows_can_stand_for_the_earlier(fit):
    def update(n):
        rows = {name: cells[:n] for name, cells in gappy(1).items()}
        return emserve.fit(rows, None, {"init": {"fit_id": fit, "retain": 1}})

    with pytest.raises(Conflict, match="3 new rows"):
        update(3).impute(gappy(), draws=2)
    assert not np.isnan(drawn(update(30), gappy(), draws=2)).any()
