"""The Kalman filter and the disturbance smoother, in the notation of Durbin and Koopman. Arrays are [n, S, …].

Three choices keep float64 exact where the textbook form cancels:
- The first state is x₁ = μ + L γ, with γ ~ N(0, I). The filter runs given γ, with one more column of means for
  each of its entries, so a diffuse initial covariance is never added to a small one.
- States are measured from an origin near them, so a large level is subtracted once.
- Noises are smoothed directly, not as differences of states, so their moments hold as a variance nears 0.
"""

from dataclasses import dataclass

import numpy as np

from emserve.families.state_space import parallel_scan
from emserve.families.state_space.collapse import CollapsedObservations, Series
from emserve.families.state_space.parallel_scan import times
from emserve.numerics import linalg
from emserve.numerics.arrays import Array, Parameters, Sums


@dataclass(frozen=True)
class System:
    parameters: Parameters
    origin: Array  # [S, K]
    first_mean: Array  # [S, K], or [sequences, S, K]
    first_factor: Array  # L, likewise


def _covariance_steps(A: Array, Q: Array, Z: Array) -> tuple[Array, Array, Array]:
    """What one row does to a state that was known exactly one step earlier, as a step of `riccati`."""
    weighed = Z.mT @ parallel_scan.inverse(np.eye(Z.shape[-2]) + Z @ Q @ Z.mT) @ Z
    kept = np.eye(Z.shape[-1]) - Q @ weighed
    return kept @ A, A.mT @ weighed @ A, linalg.symmetric(kept @ Q)


class Smoother:
    def __init__(self, system: System, series: Series) -> None:
        self._system = system
        self._series = series
        parameters = system.parameters
        # Rounding its products would shift every row alike.
        self._origin = system.origin.astype(np.longdouble)
        C = parameters["observation_matrix"]
        self._collapsed = CollapsedObservations(
            series, C, parameters["observation_covariance"], np.matvec(C, self._origin)
        )
        self._Z = series.at_rows(self._collapsed.loadings)
        self._filter_covariances(parameters["transition_matrix"], parameters["transition_covariance"])
        self._filter_means(parameters["transition_matrix"])
        self._infer_first_states()
        self._smooth()

    def _filter_covariances(self, A: Array, Q: Array) -> None:
        """P, each state's covariance given γ and the rows before it, and the gains that follow from P."""
        series = self._series
        steps = _covariance_steps(A, Q, self._collapsed.loadings)
        filtered = parallel_scan.riccati(*(series.at_rows(part) * series.follows for part in steps))
        self._P = P = (times(times(A, np.roll(filtered, 1, axis=0)), A.mT) + Q) * series.follows
        PZ = times(P, self._Z.mT)
        self._F = np.eye(self._Z.shape[-2]) + times(self._Z, PZ)
        self._F_inv = parallel_scan.inverse(self._F)
        self._filter_gain = times(PZ, self._F_inv)
        self._K = times(A, self._filter_gain) * series.precedes
        self._L = A * series.precedes - times(self._K, self._Z)

    def _filter_means(self, A: Array) -> None:
        """Predicted states a and innovations v. Column 0 is their value at γ = 0; the others, their slopes in γ."""
        system = self._system
        series = self._series
        reduced = self._collapsed.reduced
        k = A.shape[-1]
        inputs = np.zeros((*reduced.shape[:2], k, 1 + k))
        drift = (np.matvec(A, self._origin) - self._origin).astype(float)
        inputs[1:, ..., :1] = times(self._K[:-1], reduced[:-1, ..., None]) + drift[..., None]
        inputs[series.firsts, ..., 0] = system.first_mean - system.origin
        inputs[series.firsts, ..., 1:] = system.first_factor
        self._a = parallel_scan.linear(np.roll(self._L, 1, axis=0), inputs)
        self._v = -times(self._Z, self._a)
        self._v[..., 0] += reduced

    def _infer_first_states(self) -> None:
        """γ given each whole sequence. From here on, column 0 is a posterior mean, and the products of the
        other columns are what γ's uncertainty adds to a covariance."""
        series = self._series
        self._gamma_information = times(self._v[..., 1:].mT, times(self._F_inv, self._v))  # [n, S, K, 1 + K]
        information = np.add.reduceat(self._gamma_information, series.firsts)
        k = information.shape[-2]
        whitener, self._log_det_gamma_precision = linalg.whitening(np.eye(k) + information[..., 1:])
        spread = whitener.mT @ whitener
        self._gamma = -np.matvec(spread, information[..., 0])
        self._gamma_variance_reduction = linalg.symmetric(spread @ information[..., 1:])  # I − Var γ
        self._gamma_transform = np.zeros((*information.shape[:2], 1 + k, 1 + k))
        (
            self._gamma_transform[..., 0, 0],
            self._gamma_transform[..., 1:, 0],
            self._gamma_transform[..., 1:, 1:],
        ) = (
            1,
            self._gamma,
            whitener.mT,
        )

    def _smooth(self) -> None:
        """r and N: the slope and curvature of the later rows' log-density in the noise that follows each row."""
        series, Z, L, P = self._series, self._Z, self._L, self._P
        transform = (
            self._gamma_transform[series.sequence] if len(series.firsts) > 1 else self._gamma_transform
        )
        self._innovations = self._v @ transform
        self._F_inv_v = times(self._F_inv, self._innovations)
        r = parallel_scan.linear(L.mT[::-1], times(Z.mT, self._F_inv_v)[::-1])[::-1]
        self._N_before = parallel_scan.quadratic(L[::-1], times(Z.mT, times(self._F_inv, Z))[::-1])[::-1]
        self._x = self._a @ transform + times(P, r)
        self._r, self._N = (np.roll(each, -1, axis=0) * series.precedes for each in (r, self._N_before))

    def states(self) -> tuple[Array, Array]:
        """The smoothed means [n, S, K], and covariances."""
        spread = self._x[..., 1:]
        covariances = self._P - times(self._P, times(self._N_before, self._P)) + times(spread, spread.mT)
        return self._x[..., 0] + self._system.origin, linalg.symmetric(covariances)

    def _observation_noise(self) -> tuple[Array, Array]:
        """The reduced observations' smoothed noise [n, S, m, 1 + K], and u = R⁻¹ E[ε] [n, S, d]."""
        collapsed = self._collapsed
        noise = self._F_inv_v - times(self._K.mT, self._r)
        return noise, collapsed.apply(
            collapsed.whiteners.mT, collapsed.residual + collapsed.apply(collapsed.bases, noise[..., 0])
        )

    def cells(self) -> Array:
        """[n, S, d] each cell's posterior mean: its signal, and the noise that it shares with observed cells."""
        parameters = self._system.parameters
        signal = np.matvec(parameters["observation_matrix"], self._x[..., 0] + self._system.origin)
        return signal + np.matvec(parameters["observation_covariance"], self._observation_noise()[1])

    def _earlier_information(self) -> Array:
        """What the rows before each say of γ."""
        follows = self._series.follows
        return parallel_scan.linear(follows, np.roll(self._gamma_information, 1, axis=0) * follows)

    def predicted_states(self) -> Array:
        """[n, S, K] each state's mean given the rows before it."""
        k = self._P.shape[-1]
        earlier = self._earlier_information()
        gamma = -np.matvec(linalg.inverse(np.eye(k) + earlier[..., 1:]), earlier[..., 0])
        return self._a[..., 0] + np.matvec(self._a[..., 1:], gamma) + self._system.origin

    def log_densities(self) -> tuple[Array, Array]:
        """[n, S] of each row given those before it, which are also all that it may know of γ.

        Also gives how much of each is lost only because the state is less certain than after many complete rows,
        as it is at a start or after a gap.
        """
        k = self._P.shape[-1]
        earlier = self._earlier_information()
        whitener = linalg.whitening(np.eye(k) + earlier[..., 1:])[0]
        spread = self._v[..., 1:] @ whitener.mT
        innovations = self._v[..., 0] - np.matvec(spread, np.matvec(whitener, earlier[..., 0]))
        whitener, log_determinants = linalg.whitening(self._F + spread @ spread.mT)
        deviances = log_determinants + (np.matvec(whitener, innovations) ** 2).sum(axis=-1)
        uncertainty = (log_determinants - self._steady_log_determinants()[self._series.pattern]) / 2
        return self._collapsed.residual_log_density - deviances / 2, uncertainty

    def _steady_log_determinants(self) -> Array:
        """[patterns, S] of F, for a row that follows many complete rows."""
        parameters = self._system.parameters
        Z = self._collapsed.loadings
        A, Q = parameters["transition_matrix"], parameters["transition_covariance"]
        whitened = (
            linalg.whitening(parameters["observation_covariance"])[0] @ parameters["observation_matrix"]
        )
        complete = np.asarray(np.linalg.qr(whitened, mode="r"))
        filtered = parallel_scan.steady_riccati(*_covariance_steps(A, Q, complete))
        return linalg.whitening(np.eye(Z.shape[-2]) + Z @ (A @ filtered @ A.mT + Q) @ Z.mT)[1]

    def _log_likelihood(self) -> Array:
        series, F = self._series, self._F
        deviance = np.log(F[..., 0, 0]) if F.shape[-1] == 1 else linalg.log_determinant(F)
        deviance += (self._innovations[..., 0] * self._F_inv_v[..., 0]).sum(axis=-1)
        first = self._log_det_gamma_precision + np.vecdot(self._gamma, self._gamma)
        rows = _total(series.weights, self._collapsed.residual_log_density - deviance / 2)
        return rows - _total(series.weights[series.firsts], first) / 2

    def sums(self) -> tuple[Array, Sums, Sums, Sums]:
        """ℓ, and the sums that `Regression` wants of the transitions, the observations and the first states."""
        series = self._series
        collapsed = self._collapsed
        parameters = self._system.parameters
        means, spread = self._x[..., 0], self._x[..., 1:]
        P, K, N, r = self._P, self._K, self._N, self._r
        moments = P - times(P, times(self._N_before, P)) + times(self._x, self._x.mT)
        NLP = times(N, times(self._L, P))

        weights = series.weights * series.precedes[..., 0, 0]
        root = linalg.cholesky(parameters["transition_covariance"]).mT
        transition = _regression_sums(weights, np.matvec(root, r[..., 0]), means, moments)
        transition["variance_reduction"] = (
            root @ _total(weights, N - times(r[..., 1:], r[..., 1:].mT)) @ root.mT
        )
        transition["cross"] += root @ _total(weights, times(r[..., 1:], spread.mT) - NLP)

        noise, u = self._observation_noise()
        root = linalg.cholesky(parameters["observation_covariance"]).mT
        observation = _regression_sums(series.weights, np.matvec(root, u), means, moments)
        by_row = series.weights[..., None, None]
        posterior_variance = (
            np.eye(K.shape[-1])
            - self._F_inv
            - times(K.mT, times(N, K))
            + times(noise[..., 1:], noise[..., 1:].mT)
        )
        cross = times(noise[..., 1:], spread.mT) - self._filter_gain.mT + times(K.mT, NLP)
        cells = root @ collapsed.whiteners.mT
        reduced = cells @ collapsed.bases
        variance_reduction = series.totals_by_pattern(by_row) * (cells @ cells.mT)
        variance_reduction -= reduced @ series.totals_by_pattern(by_row * posterior_variance) @ reduced.mT
        observation["variance_reduction"] = variance_reduction.sum(axis=0)
        observation["cross"] += (reduced @ series.totals_by_pattern(by_row * cross)).sum(axis=0)

        weights = series.weights[series.firsts]
        zeros = np.zeros((*self._gamma.shape[:2], 1))
        first = _regression_sums(weights, self._gamma, zeros, zeros[..., None])
        first["variance_reduction"] = _total(weights, self._gamma_variance_reduction)
        return self._log_likelihood(), transition, observation, first


def _total(weights: Array, values: Array) -> Array:
    """Over [n, S, …] with weights [n, 1 or S], one run at a time, so that its bits do not depend on the batch."""
    by_run = np.ascontiguousarray(values.swapaxes(0, 1)).reshape(values.shape[1], len(values), -1)
    return (weights.T[:, None] @ by_run).reshape(values.shape[1:])


def _regression_sums(weights: Array, noise: Array, means: Array, moments: Array) -> Sums:
    """What follows from the posterior means of the whitened noise and of the regressors, both [n, S, ·]."""
    noise, means = (np.ascontiguousarray(each.swapaxes(0, 1)) for each in (noise, means))
    by_run = np.ascontiguousarray(weights.T)[:, None]
    weighted = noise.mT * by_run
    return {
        "count": np.zeros(len(noise)) + by_run.sum(axis=(1, 2)),
        "noise": (by_run @ noise)[:, 0],
        "squares": weighted @ noise,
        "cross": weighted @ means,
        "regressors": (by_run @ means)[:, 0],
        "moments": _total(weights, moments),
    }
