"""The linear Gaussian state-space model:

    x₁ ~ N(μ, P),    x_(t+1) = A x_t + w_t,  w ~ N(0, Q),    y_t = C x_t + ε_t,  ε ~ N(0, R)

R is full, so missing cells are latent beside the states. The M-step is one regression for each equation.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from emserve.em.axes import NamedArray
from emserve.em.data import Rows, Variable
from emserve.em.model import Cost
from emserve.em.parameters import ParameterSpec
from emserve.em.prior import NeedsPrior, Prior
from emserve.errors import Notice
from emserve.families.state_space import predict
from emserve.families.state_space.collapse import Series, series_of
from emserve.families.state_space.gaps import after_gap
from emserve.families.state_space.gradient import StateSpaceGradient
from emserve.families.state_space.initialization import StateSpaceInitializer
from emserve.families.state_space.m_step import EQUATIONS, INITIAL, OBSERVATION, SETS_UNITS, Regression
from emserve.families.state_space.many_systems import ManySystems
from emserve.families.state_space.new_starts import NewStarts
from emserve.families.state_space.smoother import Smoother, System
from emserve.model.family import Initializer
from emserve.model.many_passes import ManyPasses
from emserve.model.results import RowResults
from emserve.model.sequences import Forecast, SequenceFamily
from emserve.numerics import linalg
from emserve.numerics.arrays import Array, Parameters, Statistics, Sums, choose, with_prefix, without_prefix
from emserve.numerics.missing import expected_patterns

# R's floor, as a share of the variance of a one-step forecast. It is higher where the first state can be fitted
# exactly, since that row's density then grows without bound as R → 0.
FLOOR_SHARE, FIXED_INITIAL_FLOOR_SHARE = 1e-6, 1e-3
MOST_ROUNDING = 0.1  # the share that rounding may claim, as a count that seldom changes is not that noisy
AT_FLOOR = 2.0  # times the floor: a converged run ends near it, not always on it
MAX_NOISE_DEFICIT = 0.25  # Σ (1 − estimated variance / floor), over the directions at the floor
DRIFTING = 0.01  # of the first state's variance, which the data explains: the slope of ℓ in the state's units

_DRIFTING_UNITS = Notice(
    "not_identified",
    "One sequence holds initial_covariance at its start, but the state's units are free, so the likelihood "
    "creeps up as they change. Fix observation_matrix, or leave initial_covariance out of init.",
)
_ADVICE = {
    "no_noise": "The data has no noise there at all, which inflates the likelihood. Look for a stuck "
    "sensor, a column that counts time, or columns that are functions of each other.",
    "noise_in_state": "A part of the state with no memory has taken its place, so smoothing gives back the data. "
    "Use a smaller state, or fix observation_covariance.",
    "noise_at_floor": "The state takes every movement there, so smoothing gives back the data. That is right for a "
    "random walk. Otherwise try a larger state, or fix observation_covariance.",
}


class StateSpaceModel(SequenceFamily):
    variance_specs = tuple(equation.covariance for equation in EQUATIONS)
    sample_windows = 1  # the initial state describes only a sequence's beginning
    prior_scatter: Array | None = None  # diag(s²) of R. The state has no units, and so no natural prior.

    def __init__(
        self,
        variables: Sequence[Variable],
        k: int,
        single_sequence: bool,
    ) -> None:
        d = len(variables)
        self.variables = variables
        self.n_components = k
        self._single = single_sequence
        self.m_step_kind = single_sequence, d
        self.fixed = frozenset({INITIAL.covariance} if single_sequence else ())
        # Rescaling the state then shrinks the held initial covariance at will, and ℓ is highest at the limit.
        self._fixed_initial_state = single_sequence
        self._means = np.array([variable.mean for variable in variables])
        scales = np.array([variable.scale for variable in variables])
        self.floor = self._floor_of_noise()
        self.specs = {
            "transition_matrix": ParameterSpec((k, k), "real", k * k, component_axes=()),
            "transition_covariance": ParameterSpec((k, k), "covariance", k * (k + 1) // 2, component_axes=()),
            "observation_matrix": ParameterSpec((d, k), "real", d * k, scales[:, None], component_axes=()),
            "observation_covariance": ParameterSpec(
                (d, d), "covariance", d * (d + 1) // 2, scales, component_axes=()
            ),
            "initial_mean": ParameterSpec((k,), "real", k, component_axes=()),
            "initial_covariance": ParameterSpec((k, k), "covariance", k * (k + 1) // 2, component_axes=()),
        }
        self.accelerator = StateSpaceGradient(self.floor, self.fixed)
        row_cost = (600 if k == 1 else 3_000 + 700 * k**2) + 20 * d**2
        self.cost = Cost(24 * k * (k + 1) + 8 * d, row_cost, 100_000 + 100 * (k + d) ** 3)

    def _floor_of_noise(self) -> Array:
        floors, scales = np.array([(variable.floor, variable.scale) for variable in self.variables]).T
        shares = (FIXED_INITIAL_FLOOR_SHARE if self._fixed_initial_state else FLOOR_SHARE, MOST_ROUNDING)
        return np.asarray(np.clip(floors, *np.outer(shares, scales**2)))

    def unit_bytes(self, n_rows: int, sample: Rows) -> float:
        n_patterns = expected_patterns(~np.isnan(sample.values.T), n_rows)
        return 8 * (self.cost.width * n_rows + 8 * len(self.variables) ** 2 * n_patterns)

    @property
    def n_parameters(self) -> int:
        """Without the changes of the state's basis."""
        return (
            super().n_parameters - self.n_components**2 - self._single * self.specs[INITIAL.covariance].n_free
        )

    def pack(self, rows: Rows) -> Series:
        return series_of(rows)

    def initializer(self, rows: Rows) -> Initializer:
        return StateSpaceInitializer(self, rows, self._single)

    def project(self, parameters: Parameters) -> Parameters:
        if OBSERVATION.covariance in self.fixed:
            return parameters
        return {
            **parameters,
            OBSERVATION.covariance: linalg.raise_to_floor(parameters[OBSERVATION.covariance], self.floor),
        }

    def prepare(self, parameters: Parameters) -> System:
        """The origin is E[x₁ | y₁ = the columns' means]."""
        C, mean, P = (
            parameters[name] for name in ("observation_matrix", "initial_mean", "initial_covariance")
        )
        whitener = linalg.whitening(C @ P @ C.mT + parameters["observation_covariance"])[0]
        pull = np.matvec(P @ (whitener @ C).mT, np.matvec(whitener, self._means - np.matvec(C, mean)))
        return System(parameters, mean + np.nan_to_num(pull), mean, linalg.cholesky(P))

    def e_step(self, prepared: System, block: Series) -> Sums:
        log_likelihood, *parts = Smoother(prepared, block).sums()
        sums = {"log_likelihood": log_likelihood}
        for equation, part in zip(EQUATIONS, parts, strict=True):
            sums |= with_prefix(equation.prefix, part)
        return sums

    def many_passes(self, families: Sequence[Any], rows: Sequence[Rows]) -> ManyPasses:
        return ManySystems(families, rows)

    def finalize_statistics(self, parameters: Parameters, sums: Sums) -> Statistics:
        origin = self.prepare(parameters).origin
        statistics: Statistics = {}
        for equation in EQUATIONS:
            centre = np.ones((len(origin), 1)) if equation is INITIAL else origin
            own = without_prefix(equation.prefix, sums)
            fit = Regression.of(own, equation.matrix(parameters), parameters[equation.covariance], centre)
            statistics |= with_prefix(equation.prefix, vars(fit))
        return statistics

    def use_prior(self, prior: Prior) -> None:
        """s is the size of a one-step forecast's error, where a column's own spread would hold its trend."""
        self.prior_scatter = np.diag([variable.scale**2 for variable in self.variables])
        self.accelerator = StateSpaceGradient(self.floor, self.fixed, self.prior_scatter)

    def log_prior(self, parameters: Parameters) -> Array:
        if self.prior_scatter is None:
            return super().log_prior(parameters)
        whitening, log_determinant = linalg.whitening(parameters[OBSERVATION.covariance])
        return -(log_determinant + (whitening**2 @ self.prior_scatter).sum(axis=(1, 2))) / 2

    def m_step(self, statistics: Statistics, previous: Parameters) -> Parameters:
        parameters = dict(previous)
        for equation in EQUATIONS:
            fit = Regression.named(equation, statistics)
            occurs = fit.count[:, 0, 0] > 0
            if equation.coefficients not in self.fixed:
                before = previous[equation.coefficients]
                parameters[equation.coefficients] = choose(
                    occurs, fit.likeliest_coefficients().reshape(before.shape), before
                )
        return parameters | self.fit_variances(statistics, parameters)

    def use_constraints(self, constrained: Mapping[str, Array], fixed: frozenset[str]) -> None:
        """Some set the state's units."""
        super().use_constraints(constrained, fixed)
        if not constrained.keys().isdisjoint(SETS_UNITS):
            self._fixed_initial_state = False
            self.floor = self._floor_of_noise()
            self.accelerator = StateSpaceGradient(self.floor, self.fixed)

    def q_terms(self) -> dict[str, Array | int]:
        return {name: term for term, name in enumerate(self.specs)}

    def fit_variances(self, statistics: Statistics, parameters: Parameters) -> Parameters:
        parameters = dict(parameters)
        for equation in EQUATIONS:
            if equation.covariance not in self.fixed:
                fit = Regression.named(equation, statistics)
                prior_scatter = self.prior_scatter if equation is OBSERVATION else None
                covariance = fit.likeliest_covariance(equation.matrix(parameters), prior_scatter)
                occurs = fit.count[:, 0, 0] > 0
                parameters[equation.covariance] = choose(occurs, covariance, parameters[equation.covariance])
        parameters = self.project(parameters)
        return {name: parameters[name] for name in self.variance_specs}

    def symmetries(self, parameters: Parameters) -> list[Parameters]:
        """The state's basis changes by I + E, for each E with a single 1."""
        k = self.n_components
        changes = []
        for E in np.eye(k * k).reshape(-1, k, k):
            change = {
                "transition_matrix": E @ parameters["transition_matrix"]
                - parameters["transition_matrix"] @ E,
                "observation_matrix": -parameters["observation_matrix"] @ E,
                "initial_mean": parameters["initial_mean"] @ E.T,
            }
            for name in ("transition_covariance", "initial_covariance"):
                change[name] = 2 * linalg.symmetric(E @ parameters[name])
            changes.append(change)
        return changes

    def expected_log_density(self, statistics: Statistics, parameters: Parameters) -> Array:
        transition, observation, initial = (
            Regression.named(equation, statistics).expected_log_density(
                equation.matrix(parameters), parameters[equation.covariance]
            )
            for equation in EQUATIONS
        )
        return transition + observation + initial

    def _degeneracies(self, statistics: Statistics, parameters: Parameters) -> dict[str, Array]:
        """[S] for each way in which R can rest on its floor, from the gravest. The last is not degenerate."""
        free = OBSERVATION.covariance not in self.fixed
        fit = Regression.named(OBSERVATION, statistics)
        likeliest = fit.likeliest_covariance(parameters["observation_matrix"], self.prior_scatter)
        shares = linalg.floor_shares(likeliest, self.floor)[0]
        flat = free & (shares[:, -1] > 1 / (1 + AT_FLOOR))
        # Each direction fitted exactly at the first row lacks that one row's noise.
        n = np.maximum(fit.count[:, 0, 0], 2)
        lacking = np.maximum(2 - 1 / np.maximum(shares, 0.5) - 1 / n[:, None], 0).sum(axis=1)
        # An eigenvalue λ of A with n λ² < 4 ln n gains less than BIC asks of a state, so that mode is white noise.
        memory = abs(
            np.linalg.eigvals(np.nan_to_num(parameters["transition_matrix"], posinf=0, neginf=0))
        ).min(axis=1)
        is_white_noise = (
            (n * memory**2 < 4 * np.log(n))
            & self._fixed_initial_state
            & ("transition_matrix" not in self.fixed)
        )
        return {
            "no_noise": flat & (lacking > MAX_NOISE_DEFICIT),
            "noise_in_state": flat & is_white_noise,
            "noise_at_floor": flat,
        }

    def degenerate(self, statistics: Statistics, parameters: Parameters) -> Array:
        degeneracies = self._degeneracies(statistics, parameters)
        return degeneracies["no_noise"] | degeneracies["noise_in_state"]

    def diagnose(self, statistics: Statistics, parameters: Parameters) -> list[Notice]:
        notices = self._floor_notices(statistics, parameters)
        initial = Regression.named(INITIAL, statistics)
        drifting = np.trace(initial.variance_reduction[0]) > DRIFTING
        if self._fixed_initial_state and drifting and not self.degenerate(statistics, parameters)[0]:
            notices.append(_DRIFTING_UNITS)
        n_sequences = initial.count.item()
        needed = 2 * self.n_components + 1
        if INITIAL.covariance not in self.fixed and n_sequences < needed:
            detail = (
                f"initial_covariance is estimated from the first states of {n_sequences:g} sequences, and needs "
                f"{needed}. The first rows of other sequences may be scored as far less likely than they are. "
                "Fit more sequences, or fix initial_covariance."
            )
            notices.append(Notice("not_identified", detail))
        return notices

    def _floor_notices(self, statistics: Statistics, parameters: Parameters) -> list[Notice]:
        causes = [cause for cause, found in self._degeneracies(statistics, parameters).items() if found[0]]
        if not causes:
            return []
        shares, directions = (
            each[0] for each in linalg.floor_shares(parameters[OBSERVATION.covariance], self.floor)
        )
        flat = shares >= min(shares[-1], 1 / (1 + AT_FLOOR))
        parts = (linalg.inverse(directions)[flat] ** 2).sum(axis=0) * self.floor
        names = ", ".join(
            repr(self.variables[j].name) for j in np.flatnonzero(parts >= 0.2 * parts.max()).tolist()
        )
        detail = f"The observation noise of {names} rests on its floor. {_ADVICE[causes[0]]}"
        if causes[0] == "noise_at_floor":  # an optimum like any other, which a prior would only bias
            return [Notice("parameter_on_boundary", detail)]
        return [NeedsPrior("degenerate_component", detail)]

    @property
    def _new_starts(self) -> NewStarts:
        return NewStarts(np.array([variable.scale for variable in self.variables]))

    def _smooth(self, parameters: Parameters, rows: Rows) -> Smoother:
        return predict.smooth(self.prepare(parameters), rows, self._new_starts)

    def infer(self, parameters: Parameters, rows: Rows) -> RowResults:
        return predict.results(parameters, self._smooth(parameters, rows), rows)

    def one_step_means(self, parameters: Parameters, rows: Rows, results: RowResults) -> Array:
        states = self._smooth(parameters, rows).predicted_states()
        return parameters["observation_matrix"][0] @ states[:, 0].T

    def impute(self, parameters: Parameters, rows: Rows) -> Array:
        return self._smooth(parameters, rows).cells()[:, 0].T

    def draw_missing(self, parameters: Parameters, rows: Rows, rng: np.random.Generator) -> Array:
        return predict.draw_missing(self.prepare(parameters), rows, self._new_starts, rng)

    def sample(self, parameters: Parameters, n: int, rng: np.random.Generator) -> Rows:
        return predict.sample(parameters, n, rng)

    def forecast(
        self,
        parameters: Parameters,
        carried: dict[str, Array],
        steps: int,
        coverage: float,
        future: Rows | None = None,
    ) -> Forecast:
        return predict.forecast(parameters, carried, steps, coverage)

    def after_gap(
        self, parameters: Parameters, carried: dict[str, Array], n_steps: Array
    ) -> dict[str, Array]:
        A, Q = parameters["transition_matrix"][0], parameters["transition_covariance"][0]
        return after_gap(A, Q, carried, n_steps)

    def is_possible(self, carried: dict[str, Array]) -> bool:
        return linalg.are_covariances(carried["covariance"])

    def named_arrays(self) -> list[NamedArray]:
        """The state's variables are factors. A transition is to `factor` from `other_factor`."""
        states = [f"state {k}" for k in range(self.n_components)]
        return [
            self.named_array("transition_matrix", factor=states, other_factor=states),
            self.named_array("transition_covariance", factor=states, other_factor=states),
            self.named_array("observation_matrix", "column", factor=states),
            self.named_array("observation_covariance", "column", "other_column"),
            self.named_array("initial_mean", factor=states),
            self.named_array("initial_covariance", factor=states, other_factor=states),
        ]

    def tables(self, parameters: Parameters) -> list[dict[str, Any]]:
        return predict.tables(parameters, self.variables)
