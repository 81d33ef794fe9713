"""Inputs that are known to break mixture software."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.stats import lognorm, multivariate_normal
from sklearn.metrics import adjusted_rand_score

from emserve.errors import InvalidRequest
from tests import engine
from tests.search.simulated import dense_spot


def blobs(seed=0, n=300, centres=((0, 0), (5, 1), (1, 6)), shares=(0.5, 0.3, 0.2)):
    rng = np.random.default_rng(seed)
    labels = rng.choice(len(centres), n, p=shares)
    return np.array(centres, dtype=float)[labels] + rng.normal(size=(n, len(centres[0]))), labels


def gaussian(k, covariance="full", **fields):
    return {"n_components": k, "covariance": covariance, **fields}


@pytest.fixture(scope="module")
def fitted():
    return engine.fit(blobs()[0], gaussian(3))


@pytest.mark.parametrize("covariance", ["full", "tied", "diag"])
@pytest.mark.parametrize(("units", "offset"), [((1e-10, 1e8), 0), ((1e-10, 1e-10), 0), ((1, 1), 2e9)])
def test_units_and_offsets_change_only_the_jacobian(covariance, units, offset):
    x = np.round(blobs()[0] * 1024) / 1024
    plain, moved = (engine.fit(each, gaussian(3, covariance), n_starts=8) for each in (x, x * units + offset))
    assert moved.predict()["label"] == plain.predict()["label"]
    assert moved.log_likelihood == pytest.approx(plain.log_likelihood - 300 * np.log(units).sum(), abs=1e-5)


@pytest.mark.parametrize("covariance", ["full", "tied", "diag"])
@pytest.mark.parametrize("missing", [0, 0.1])
def test_tight_clusters_far_apart_keep_their_variances(covariance, missing):
    x, labels = blobs(centres=((0, 0), (1e6, 1e6), (-1e6, 2e6)))
    x[np.random.default_rng(0).random(300) < missing, 1] = np.nan
    found = engine.fit(x, gaussian(3, covariance), n_starts=12)
    expected = np.array([x[labels == k, 0].var() for k in range(3)])
    if covariance == "tied":
        expected[:] = expected @ np.bincount(labels) / 300
    assert_allclose(np.array(found.parameters["variances"])[:, 0], expected, rtol=1e-6)
    assert not found.warnings
    engine.assert_bound(found)


def test_nearly_collinear_columns_with_missing_cells_keep_the_bound():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(400, 5))
    x[:, 0] = x[:, 1:].sum(axis=1) + 1e-3 * x[:, 0]
    x[:, :4][rng.random((400, 4)) < 0.2] = np.nan
    found = engine.fit(x, gaussian(1, "full"), n_starts=1)
    assert (found.result["stop_reason"], found.warnings) == ("converged", {})
    (mean,), (covariance,) = (np.array(found.parameters[name]) for name in ("means", "covariances"))
    by_row = [
        multivariate_normal(mean[seen], covariance[np.ix_(seen, seen)]).logpdf(row[seen])
        for row, seen in zip(x, ~np.isnan(x), strict=True)
    ]
    assert found.log_likelihood == pytest.approx(sum(by_row), abs=1e-3)
    engine.assert_bound(found)


@pytest.mark.parametrize(("n", "k"), [(1000, 2), (1000, [1, 2, 3, 4, 5]), (40_000, 2)])
def test_a_small_dense_spot_inside_a_cloud_is_found(n, k):
    parameters = engine.fit(dense_spot(n), gaussian(k)).parameters
    assert_allclose(parameters["weights"], [0.98, 0.02], atol=0.003)
    assert_allclose(parameters["means"][1], [4, -6], atol=0.1)


def test_auto_finds_thin_parallel_clusters_and_no_more():
    rng = np.random.default_rng(0)
    labels = rng.integers(4, size=600)
    x = np.c_[rng.normal(size=600) * 20, labels + rng.normal(size=600) * 0.08] @ [[0.8, 0.6], [-0.6, 0.8]]
    found = engine.fit(x)
    assert found.result["model"]["n_components"] == 4
    assert adjusted_rand_score(labels, found.predict()["label"]) == 1


def test_a_warm_start_runs_on_to_the_new_optimum_and_keeps_its_labels(fitted):
    x, labels = blobs(seed=1, centres=((0.5, 0), (6, 1), (1, 7)), shares=(0.2, 0.3, 0.5))
    warm = engine.fit(x, warm_start=fitted.model)
    assert warm.log_likelihood == pytest.approx(engine.fit(x, gaussian(3)).log_likelihood, abs=1e-4)
    assert np.mean(warm.predict()["label"] == labels) > 0.97
    assert warm.result["n_starts"] == 1


def test_components_that_trade_places_get_a_warning():
    x, _ = blobs(centres=((0,), (10,)), shares=(0.5, 0.5))
    x = np.r_[x[x < 5] * 0.1, (x[x > 5] - 10) * 4 + 2][:, None]
    init = {"weights": [0.5, 0.5], "means": [[2.0], [-30.0]], "variances": [[0.3], [0.4e3]]}
    found = engine.fit(x, init={"parameters": init})
    assert found.parameters["means"][0][0] == pytest.approx(0, abs=0.1)
    assert "1 is now nearest to the old 0" in found.warnings["components_moved"]


@pytest.mark.parametrize("n", [1, 7, 1001])
def test_a_sample_has_exactly_n_rows_in_random_order(fitted, n):
    sample = fitted.model.sample(n, seed=0)
    assert sample.num_rows == n
    if n > 100:
        assert (np.diff(fitted.predict(sample.to_pandas().to_numpy())["label"]) != 0).mean() > 0.5


def test_single_precision_input_is_computed_in_double():
    x = (blobs()[0] + 1000).astype(np.float32)
    single, double = (engine.fit(each, gaussian(3), n_starts=4) for each in (x, x.astype(float)))
    assert single.result == double.result


def test_more_columns_than_rows_need_a_diagonal_structure():
    x, labels = blobs(n=30, centres=(np.zeros(60), np.full(60, 3)), shares=(0.5, 0.5))
    with pytest.raises(InvalidRequest, match=r"30 rows.*60 columns.*'diag'"):
        engine.plan(x, {"family": "gaussian_mixture", "n_components": 2})
    found = engine.fit(x)
    assert found.result["model"]["covariance"].endswith("I")
    assert adjusted_rand_score(labels, found.predict()["label"]) == 1


def test_missing_cells_do_not_count_as_values():
    x = np.random.default_rng(0).normal(size=(12, 4))
    model, options = gaussian(3, "diag"), {"n_starts": 1, "max_iter": 5}
    assert "not_identified" not in engine.fit(x, model, **options).warnings
    x[::2, :2] = x[1::2, 2:] = np.nan
    assert "26 parameters for 24 values" in engine.fit(x, model, **options).warnings["not_identified"]


def test_a_multiple_of_another_column_is_named():
    x = blobs()[0]
    with pytest.raises(InvalidRequest, match=r"'x0', 'x2' are exact linear .* in the 300 rows checked"):
        engine.plan(np.c_[x, 3 * x[:, 0]], gaussian(2, as_is=True))
    assert (
        "'x0', 'x2'"
        in engine.fit(np.c_[x, 3 * x[:, 0]], gaussian(3, "auto", as_is=True)).decisions["diagonal_only"]
    )


@pytest.mark.parametrize("digits", [2, 6])
def test_a_rounded_multiple_of_another_column_gives_a_finite_result_and_a_warning(digits):
    x = blobs()[0].round(digits)
    found = engine.fit(np.c_[x, (x[:, 0] / 3).round(digits)], gaussian(2, as_is=True))
    assert np.isfinite(found.log_likelihood)
    assert "'x2'" in found.warnings["degenerate_component"]


@pytest.mark.parametrize("k", [3, [2, 3]])
@pytest.mark.parametrize("digits", [2, 15])
def test_a_heap_of_identical_rows_is_named(k, digits):
    x = np.r_[blobs(centres=((2, 2), (8, 5)), shares=(0.5, 0.5))[0].round(digits), np.zeros((100, 2))]
    found = engine.fit(x, gaussian(k, ["full", "diag", "VEV"]))
    assert np.isfinite(found.log_likelihood)
    assert "column" in found.warnings.get("heap_of_values", "") + found.warnings.get(
        "degenerate_component", ""
    )
    engine.assert_bound(found)


def test_a_blurred_heap_gets_a_warning_with_its_column_and_value():
    x = np.random.default_rng(0).normal(size=(500, 2)).round(3) + np.array([0, 20])
    x[:100, 1] = 20.5
    found = engine.fit(x, {"n_components": [1, 2], "covariance": "full"})
    assert "20% of the rows have exactly 20.5 in column 'x1'" in found.warnings["heap_of_values"]


@pytest.mark.parametrize(("n", "d", "seed"), [(15, 2, 10), (15, 2, 13), (20, 1, 1), (40, 3, 2)])
def test_one_component_wins_a_long_sweep_on_noise(n, d, seed):
    x = np.random.default_rng(seed).normal(size=(n, d))
    model = {
        "n_components": [1, 2, 3, 8, 15, 50],
        "covariance": ["full", "diag", "tied", "VEE"],
    }
    found = engine.fit(x, model)
    assert found.result["model"]["n_components"] == 1
    assert "components_left_out" in found.decisions


def test_weights_give_the_result_of_the_repeated_rows():
    x, weights = blobs()[0], np.resize([0, 1, 2, 3], 300)
    weighted = engine.fit({"x0": x[:, 0], "x1": x[:, 1], "w": weights}, gaussian(3, weight_column="w"))
    repeated = engine.fit(x.repeat(weights, axis=0), gaussian(3))
    assert weighted.result["bic"] == pytest.approx(repeated.result["bic"], abs=1e-4)
    assert weighted.result["icl"] == pytest.approx(repeated.result["icl"], abs=1e-2)
    assert_allclose(weighted.parameters["means"], repeated.parameters["means"], atol=1e-3)


def test_far_rows_and_rows_of_nulls_get_sound_probabilities(fitted):
    predicted = fitted.predict(np.array([[1e6, -1e6], [np.nan, np.nan], [0.0, np.nan]]))
    precisions = np.linalg.inv(fitted.parameters["covariances"])
    assert predicted["probabilities"][0][np.argmin(precisions @ [1, -1] @ [1, -1])] == 1
    assert -1e13 < predicted["log_density"][0] < -1e11
    assert_allclose(predicted["probabilities"][1], fitted.parameters["weights"], rtol=1e-10)
    assert predicted["log_density"][1] == pytest.approx(0, abs=1e-10)
    assert predicted["p_value"][0] < 1e-100 and predicted["p_value"][1] == 1
    assert [label is None for label in predicted["label"]] == [False, True, False]
    with pytest.raises(InvalidRequest, match="Row 2"):
        fitted.predict(np.array([[0, 0], [1e300, 1e300]]))


def test_a_log_transform_is_a_lognormal_fit():
    x = np.exp(np.random.default_rng(0).normal(2, 1.2, 400))
    found = engine.fit({"cost": x}, gaussian(1, transforms={"cost": "log"}))
    expected = lognorm.logpdf(x, np.log(x).std(), scale=np.exp(np.log(x).mean()))
    assert found.log_likelihood == pytest.approx(expected.sum())
    assert_allclose(found.predict({"cost": x})["log_density"], expected)
    assert found.model.summary()["components"][0]["typical"]["cost"] == pytest.approx(
        np.exp(np.log(x).mean())
    )
    with pytest.raises(InvalidRequest, match="'cost' has 0 in row 2"):
        found.predict({"cost": [1.0, 0.0]})


def test_labels_name_the_components_and_count_in_the_likelihood():
    x, labels = blobs(centres=((0, 0), (2, 0), (0, 3)))
    known = [["z", "m", "a"][label] if row % 4 == 0 else None for row, label in enumerate(labels)]
    data = {"x0": x[:, 0], "x1": x[:, 1], "kind": known}
    found = engine.fit(data, {"label_column": "kind", "covariance": "tied"})
    assert found.parameters["classes"] == ["a", "m", "z"]
    assert_allclose(found.parameters["means"], [(0, 3), (2, 0), (0, 0)], atol=0.4)
    training, fresh = found.predict(), found.predict(data)
    assert training["class"][::4] == known[::4] != fresh["class"][::4]
    own = [row[label] for row, label in zip(fresh["probabilities"], training["label"], strict=True)]
    assert found.log_likelihood == pytest.approx(sum(fresh["log_density"]) + np.log(own[::4]).sum())
    assert sum(training["log_density"]) == pytest.approx(found.log_likelihood)


@pytest.mark.parametrize("seed", range(3))
def test_a_handful_of_labels_names_the_classes_of_a_large_table(seed):
    x, labels = blobs(n=150_000)
    known = np.full(len(x), None)
    known[-12:] = np.array(["c", "a", "b"])[labels[-12:]]
    model = gaussian(3, label_column="kind")
    found = engine.fit({"x0": x[:, 0], "x1": x[:, 1], "kind": known}, model, seed=seed, n_starts=1)
    assert_allclose(found.parameters["means"], [(5, 1), (1, 6), (0, 0)], atol=0.05)


def test_fixed_parameters_stay_and_are_not_counted():
    x, labels = blobs()
    means = [[1.0, 6.0], [0.0, 0.0], [5.0, 1.0]]
    found = engine.fit(x, gaussian(3), init={"parameters": {"means": means}}, fixed=["means"])
    assert_allclose(found.parameters["means"], means, atol=1e-14)
    assert found.result["n_parameters"] == 11
    assert np.mean(found.predict()["label"] == (labels + 1) % 3) > 0.97


def test_an_init_is_projected_onto_the_structure():
    init = {
        "weights": [0.5, 0.5],
        "means": [[0, 0], [5, 1]],
        "covariances": [[[1, 0.5], [0.5, 3]], [[4, 0], [0, 4]]],
    }
    start = engine.fit(blobs()[0], gaussian(2, "spherical"), init={"parameters": init}).snapshot(0)
    assert start["variances"] == [[2, 2], [4, 4]]
    with pytest.raises(InvalidRequest, match="outside the model's structure"):
        engine.plan(blobs()[0], gaussian(2, "spherical"), init={"parameters": init}, fixed=["covariances"])


def test_predictions_come_in_pieces_whose_size_does_not_grow_with_the_rows(monkeypatch):
    fitted, x = engine.fit(blobs()[0], gaussian(3, "full"), n_starts=1), blobs(n=70_000)[0]
    table = engine.table_of(x)
    whole = fitted.predict(x, keep=table.names[:1])
    monkeypatch.setattr("emserve.prediction.batches.NUMBERS_PER_PIECE", 100)
    assert max(piece.num_rows for piece in fitted.model.predict(table).batches) <= 2**15
    assert fitted.predict(x, keep=table.names[:1]) == whole
