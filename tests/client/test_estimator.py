import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn import mixture
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from emserve.sklearn import GaussianMixture

pytestmark = pytest.mark.usefixtures("no_new_datasets")


@pytest.fixture(scope="module")
def X(faithful):
    return np.loadtxt(faithful, delimiter=",", skiprows=1)


@pytest.mark.parametrize("covariance_type", ["full", "tied", "diag", "spherical"])
def test_it_matches_scikit_learns_own(client, X, covariance_type):
    ours = GaussianMixture(2, covariance_type=covariance_type, tol=1e-13, client=client).fit(X)
    theirs = mixture.GaussianMixture(
        2,
        covariance_type=covariance_type,
        reg_covar=0,
        tol=1e-13,
        means_init=[[4, 80], [2, 55]],
        random_state=0,
    ).fit(X)
    for name in ("weights_", "means_", "covariances_"):
        np.testing.assert_allclose(getattr(ours, name), getattr(theirs, name), rtol=1e-5, strict=True)
    for name in ("predict", "predict_proba", "score_samples", "score", "bic", "aic"):
        np.testing.assert_allclose(getattr(ours, name)(X), getattr(theirs, name)(X), atol=1e-4, strict=True)


def test_a_grid_search_over_a_pipeline_runs_in_other_processes(client, X):
    pipeline = make_pipeline(StandardScaler(), GaussianMixture(n_init=3, client=client))
    search = GridSearchCV(
        pipeline, {"gaussianmixture__n_components": [1, 2]}, cv=2, n_jobs=2, error_score="raise"
    )
    assert search.fit(X).best_params_ == {"gaussianmixture__n_components": 2}
    assert sorted(np.bincount(search.predict(X))) == [97, 175]


def test_once_fitted_it_pickles_and_needs_no_service(proxy, X, monkeypatch):
    monkeypatch.setenv("EMSERVE_URL", proxy.url)
    estimator = GaussianMixture(2, random_state=np.random.RandomState(0))
    labels = estimator.fit_predict(X)
    proxy.requests.clear()
    assert (pickle.loads(pickle.dumps(estimator)).predict(X) == labels).all()
    assert proxy.requests == []
    with pytest.raises(NotFittedError):
        clone(estimator).predict(X)


def test_it_takes_frames_missing_cells_and_choices(client, X):
    frame = pd.DataFrame(X, columns=["sample_weight", "id"])
    frame.iloc[::9, 0] = frame.iloc[::27, 1] = np.nan
    estimator = GaussianMixture([1, 2], covariance_type=["VVI", "EII"], n_init=2, client=client)
    estimator.fit(frame, sample_weight=1)
    assert (estimator.n_components_, estimator.covariance_type_) == (2, "VVI")
    assert estimator.covariances_.shape == (2, 2, 2)
    assert estimator.bic(frame) == pytest.approx(client.get_fit(estimator.fit_id_).result["bic"])
    with pytest.raises(ValueError, match="feature names"):
        estimator.predict(frame[["id", "sample_weight"]])


def test_a_weight_repeats_a_row(client, X):
    weights = np.arange(len(X)) % 3
    weighted = GaussianMixture(2, client=client).fit(X, sample_weight=weights)
    repeated = clone(weighted).fit(X.repeat(weights, axis=0))
    np.testing.assert_allclose(weighted.means_, repeated.means_, rtol=1e-4)


def test_refusals_and_warnings_are_of_scikit_learns_kinds(client, X):
    with pytest.raises(ValueError, match="covariance"):
        GaussianMixture(covariance_type="round", client=client).fit(X)
    with pytest.warns(ConvergenceWarning):
        assert not GaussianMixture(3, max_iter=2, n_init=1, client=client).fit(X).converged_


def assert_alike(ours, theirs, names, **tolerances):
    for name in names:
        np.testing.assert_allclose(getattr(ours, name), getattr(theirs, name), strict=True, **tolerances)


@pytest.mark.parametrize("covariance_type", ["full", "tied", "diag", "spherical"])
def test_given_starts_lead_where_scikit_learns_do(X, covariance_type):
    common = {"covariance_type": covariance_type, "means_init": [[2, 55], [4, 80]], "random_state": 0}
    rough = mixture.GaussianMixture(2, **common).fit(X)
    common |= {
        "weights_init": [0.5, 0.5],
        "precisions_init": rough.precisions_ / 3,
        "tol": 1e-13,
        "n_init": 2,
    }
    ours = GaussianMixture(2, local=True, **common).fit(X)
    theirs = mixture.GaussianMixture(2, reg_covar=0, **common).fit(X)
    assert_alike(ours, theirs, ["weights_", "means_", "precisions_", "lower_bound_"], rtol=1e-5)
    with pytest.warns(ConvergenceWarning):  # the first step is plain EM, and shows the start itself
        for estimator in (ours, theirs):
            estimator.set_params(max_iter=1).fit(X)
    assert_alike(ours, theirs, ["weights_", "means_", "covariances_"], rtol=1e-9)

    rows, labels = ours.sample(20_000)
    assert (np.diff(labels) >= 0).all() and np.array_equal(rows, ours.sample(20_000)[0])
    np.testing.assert_allclose(np.bincount(labels) / len(labels), ours.weights_, atol=0.02)
    their_rows, their_labels = theirs.sample(20_000)
    for moment in (np.mean, np.std):
        np.testing.assert_allclose(
            moment(rows[labels == 1], 0), moment(their_rows[their_labels == 1], 0), rtol=0.03
        )


@pytest.mark.parametrize(
    "arguments",
    [
        {"means_init": [[1, 2]]},
        {"weights_init": [0.5, 0.5], "n_components": "auto"},
        {"precisions_init": -np.ones((2, 2)), "covariance_type": "diag"},
        {"precisions_init": np.ones((2, 2, 2))},
    ],
)
def test_a_bad_start_is_refused_by_name(X, arguments):
    with pytest.raises(ValueError, match=next(iter(arguments))):
        GaussianMixture(2, local=True).set_params(**arguments).fit(X)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_warm_start_goes_on_from_the_last_fit(X):
    stepwise = GaussianMixture(3, covariance_type="tied", max_iter=1, n_init=1, warm_start=True, local=True)
    bounds = [stepwise.fit(X).lower_bound_ for _ in range(3)]
    assert bounds[0] < bounds[1] < bounds[2] == pytest.approx(stepwise.score(X))
    chosen = GaussianMixture([1, 2], covariance_type=["diag", "full"], warm_start=True, local=True).fit(X)
    means = chosen.means_
    np.testing.assert_allclose(chosen.fit(X).means_, means, rtol=1e-4)
    assert chosen.n_iter_ <= 3 and chosen.covariances_.shape == (2, 2, 2)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("covariance_type", ["full", "tied", "diag", "spherical"])
def test_constant_and_dependent_columns_fit_as_in_scikit_learn(X, covariance_type):
    dummies = np.eye(3)[np.arange(len(X)) % 3]
    wide = np.column_stack([np.full(len(X), 7.0), X, dummies])
    common = {
        "covariance_type": covariance_type,
        "means_init": wide[:2] * [1, 1, 1, 0, 0, 0] + [0, 0, 0, *[1 / 3] * 3],
    }
    ours = GaussianMixture(2, local=True, **common).fit(wide)
    theirs = mixture.GaussianMixture(2, tol=1e-10, random_state=0, **common).fit(wide)
    assert ours.covariances_.shape == ours.precisions_.shape == theirs.covariances_.shape
    assert (ours.predict(wide) == theirs.predict(wide)).mean() > 0.99
    assert ours.lower_bound_ == pytest.approx(ours.score(wide))
    if covariance_type != "spherical":
        assert_alike(ours, theirs, ["means_", "covariances_"], rtol=2e-3, atol=2e-3)
        np.testing.assert_allclose(ours.score_samples(wide), theirs.score_samples(wide), atol=0.01)
    assert ours.score_samples(wide[:1] + np.eye(6)[0]) < -1e5
    assert np.isfinite(ours.score_samples(np.where(np.eye(6), np.nan, wide[:6]))).all()
    assert ours.sample(5)[0].shape == (5, 6)
    assert ours.set_params(warm_start=True).fit(wide).means_.shape == (2, 6)


def test_the_releases_pickle_has_the_new_members(X):
    stored = Path(__file__).parents[1] / "stored/unfinished/v1/estimator.pickle"
    estimator = pickle.loads(stored.read_bytes())
    assert clone(estimator).get_params().keys() == GaussianMixture().get_params().keys()
    assert repr(estimator).startswith("GaussianMixture(")
    np.testing.assert_allclose(estimator.precisions_ @ estimator.covariances_, [np.eye(2)] * 2, atol=1e-9)
    assert estimator.sample(3)[0].shape == (3, 2)
    score = estimator.score(X)
    estimator.set_params(client=None, local=True, warm_start=True)
    assert estimator.fit(X).lower_bound_ == pytest.approx(score)
