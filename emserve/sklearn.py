"""A scikit-learn estimator that fits through the service, and then predicts without it."""

import math
import warnings
from numbers import Integral
from typing import Any, Self

import numpy as np

from emserve.client.client import Client
from emserve.client.dataset import temporary
from emserve.client.fit import UNFINISHED, Fit
from emserve.client.offline import OfflineModel
from emserve.client.table import Table
from emserve.errors import InvalidRequest, TooLarge
from emserve.tables.source import position_names

try:
    from sklearn.base import BaseEstimator, DensityMixin
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.utils import check_random_state
    from sklearn.utils.validation import check_is_fitted, validate_data
except ImportError as error:
    raise ImportError("emserve.sklearn needs scikit-learn 1.6 or later: install emserve[sklearn].") from error

__all__ = ["GaussianMixture"]

WEIGHTS = "sample_weight"


class GaussianMixture(DensityMixin, BaseEstimator):
    """A Gaussian mixture. NaN in X is a missing value.

    `n_components` and `covariance_type` also take a list or "auto", and `covariance_type` mclust's codes.
    An option left at None has the service's default. `client` defaults to `emserve.Client()`.
    """

    def __init__(
        self,
        n_components: int | list[int] | str = 1,
        *,
        covariance_type: str | list[str] = "full",
        tol: float | None = None,
        max_iter: int | None = None,
        n_init: int | None = None,
        random_state: int | np.random.RandomState | None = None,
        client: Client | None = None,
    ) -> None:
        self.n_components = n_components
        self.covariance_type = covariance_type
        self.tol = tol
        self.max_iter = max_iter
        self.n_init = n_init
        self.random_state = random_state
        self.client = client

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """`sample_weight` counts rows: 2 is the row twice."""
        X = validate_data(self, X, dtype=np.float64, ensure_all_finite="allow-nan", ensure_min_samples=2)
        # Real names make the service's messages and dashboard readable.
        names = list(getattr(self, "feature_names_in_", position_names(X.shape[1])))
        columns = dict(zip(names, X.T, strict=True))
        model = {"columns": names, "n_components": self.n_components, "covariance": self.covariance_type}
        if sample_weight is not None:
            model["weight_column"] = name = _unused(WEIGHTS, names)
            columns[name] = _weights(sample_weight, len(X))
        try:
            if self.client is not None:
                self._adopt(self._fit_on(self.client, columns, model))
            else:
                with Client() as client:
                    self._adopt(self._fit_on(client, columns, model))
        except (InvalidRequest, TooLarge) as error:
            raise ValueError(error.detail) from error
        return self

    def _fit_on(self, client: Client, columns: dict[str, np.ndarray], model: dict[str, Any]) -> Fit:
        seed: Any = self.random_state
        if seed is not None and not isinstance(seed, Integral):
            seed = check_random_state(seed).randint(2**31 - 1)
        options = {"tol": self.tol, "max_iter": self.max_iter, "n_starts": self.n_init, "seed": seed}
        given = {name: value for name, value in options.items() if value is not None}
        with temporary(client.upload(columns)) as dataset:
            fit = client.fit(dataset, model, given, name="scikit-learn", wait=False)
            try:
                return fit.wait(progress=False)
            except KeyboardInterrupt:
                if fit.status in UNFINISHED:  # nobody is left to collect it, and it holds on to the data set
                    fit.cancel()
                raise

    def _adopt(self, fit: Fit) -> None:
        result, parameters = fit.result, fit.parameters
        self.model_ = OfflineModel(fit._export())
        self.fit_id_ = fit.id
        self.n_components_ = result["model"]["n_components"]
        self.covariance_type_ = result["model"]["covariance"]
        self.weights_, self.means_ = parameters["weights"], parameters["means"]
        self.covariances_ = _covariances(parameters, self.covariance_type)
        self.converged_, self.n_iter_ = result["converged"], result["n_iterations"]
        self._n_parameters = result["n_parameters"]
        for notice in fit.warnings:
            category = ConvergenceWarning if notice.code == "not_converged" else UserWarning
            warnings.warn(notice.detail, category, stacklevel=3)

    def _predictions(self, X: Any) -> Table:
        check_is_fitted(self, "model_")
        return self.model_.predict(
            validate_data(self, X, dtype=np.float64, ensure_all_finite="allow-nan", reset=False)
        )

    def predict(self, X: Any) -> np.ndarray:
        return self._predictions(X)["label"]

    def fit_predict(self, X: Any, y: Any = None, sample_weight: Any = None) -> np.ndarray:
        return self.fit(X, y, sample_weight).predict(X)

    def predict_proba(self, X: Any) -> np.ndarray:
        return self._predictions(X)["probabilities"]

    def score_samples(self, X: Any) -> np.ndarray:
        """Each row's log-density."""
        return self._predictions(X)["log_density"]

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """The mean log-density."""
        return float(np.average(self.score_samples(X), weights=sample_weight))

    def bic(self, X: Any) -> float:
        """Lower is better. As in the service, a row with nothing observed is not counted."""
        deviance = -2 * self.score_samples(X).sum()
        n_rows = (~np.isnan(np.asarray(X, dtype=np.float64))).any(axis=1).sum()
        return float(deviance + self._n_parameters * math.log(n_rows))

    def aic(self, X: Any) -> float:
        """Lower is better."""
        return float(-2 * self.score_samples(X).sum() + 2 * self._n_parameters)


def _covariances(parameters: dict[str, Any], asked: Any) -> np.ndarray:
    """scikit-learn's shape for each of its four types, and otherwise [K, d, d]."""
    variances, full = parameters["variances"], parameters["covariances"]
    if full is None:
        full = variances[:, :, None] * np.eye(variances.shape[1])
    shapes = {"tied": full[0], "diag": variances, "spherical": variances[:, 0]}
    return shapes.get(asked, full) if isinstance(asked, str) else full


def _weights(given: Any, n_rows: int) -> np.ndarray:
    weights = np.asarray(given, dtype=np.float64)
    if weights.shape not in ((), (n_rows,)):
        raise ValueError(f"sample_weight has shape {weights.shape}, and X has {n_rows} rows. Give one a row.")
    if not weights.any():
        raise ValueError("Every sample_weight is zero, which leaves no row to fit.")
    return np.broadcast_to(weights, n_rows).copy()


def _unused(name: str, taken: list[str]) -> str:
    return _unused(f"_{name}", taken) if name in taken else name
