import pickle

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
