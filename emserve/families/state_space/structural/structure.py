"""A column as the sum of a level, its seasons and noise (Harvey, 1989):

    y_t = level_t + Σ season_t + ε_t,    level_t = level_(t-1) + trend_(t-1) + ξ_t,    trend_t = φ trend_(t-1) + ζ_t

A season is a sum of harmonics. Each is a pair of states, which turns by its angle and takes a random step.
The first level is unknown, and the first trend and seasons are random with mean 0. Every covariance is therefore
linear in a few variances, which are the model's only parameters.
"""

from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from emserve.families.state_space import parallel_scan
from emserve.numerics.arrays import Array

LEVEL, TREND = 0, 1  # places in the state
NOISE = 0  # the place of ε's variance


@dataclass(frozen=True)
class Chunk:
    """How w, which is the next B cells and then the state at the last of them, follows from the state before."""

    loadings: Array  # [B + k, k] E[w] = loadings · state
    covariances: Array  # [J, B + k, B + k] of w given that state, for a unit of each variance
    trend_covariance: Array  # [B, B + k] of each step's trend with w, for a unit of the trend's variance


@dataclass(frozen=True)
class Structure:
    damping: float | None  # φ: None without a trend, and 1 for a linear one
    periods: tuple[float, ...]  # in steps
    most_harmonics: int  # of each season

    @property
    def has_trend(self) -> bool:
        return self.damping is not None

    @cached_property
    def variance_counts(self) -> dict[str, int]:
        """How many of a column's J variances each parameter holds, in their order."""
        counts = {
            "observation_variance": 1,
            "level_variance": 1,
            "trend_variance": int(self.has_trend),
            "initial_trend_variance": int(self.damping == 1),
            "season_variance": len(self.periods),
            "initial_season_variance": len(self.periods),
        }
        return {name: count for name, count in counts.items() if count}

    @cached_property
    def places(self) -> dict[str, slice]:
        """Where each parameter is among the J variances."""
        stops = np.cumsum(list(self.variance_counts.values())).tolist()
        return {
            name: slice(stop - count, stop)
            for (name, count), stop in zip(self.variance_counts.items(), stops, strict=True)
        }

    @cached_property
    def _harmonics(self) -> tuple[Array, Array, Array]:
        """For each seasonal state: its season, its harmonic's number, and whether it is the second of a pair."""
        states = [
            (season, harmonic, is_second)
            for season, period in enumerate(self.periods)
            for harmonic in range(1, min(int(period / 2), self.most_harmonics) + 1)
            for is_second in (0, 1)
            if not (is_second and 2 * harmonic == period)  # half a turn only changes the sign
        ]
        season, harmonic, is_second = np.array(states, dtype=int).reshape(-1, 3).T
        return season, harmonic, is_second.astype(bool)

    @property
    def first_seasonal(self) -> int:
        return 1 + self.has_trend

    @cached_property
    def size(self) -> int:
        """k"""
        return self.first_seasonal + len(self._harmonics[0])

    @cached_property
    def season_of(self) -> Array:
        """[k] the season that each state belongs to, or −1."""
        return np.append(np.full(self.first_seasonal, -1), self._harmonics[0])

    @cached_property
    def _angles(self) -> Array:
        season, harmonic, _ = self._harmonics
        return 2 * np.pi * harmonic / np.array(self.periods)[season]

    @cached_property
    def transition(self) -> Array:
        """A [k, k]"""
        matrix = self.turn(1)
        if self.damping is not None:
            matrix[LEVEL, TREND] = 1
            matrix[TREND, TREND] = self.damping
        return matrix

    def turn(self, n_steps: int) -> Array:
        """[k, k] moves only the seasons, by so many steps forwards or back."""
        matrix = np.eye(self.size)
        angles = n_steps * self._angles
        seasonal = np.arange(self.first_seasonal, self.size)
        is_second = self._harmonics[2]
        matrix[seasonal, seasonal] = np.cos(angles)
        seconds = seasonal[is_second]
        matrix[seconds - 1, seconds] = np.sin(angles[is_second])
        matrix[seconds, seconds - 1] = -np.sin(angles[is_second])
        return matrix

    @cached_property
    def reversal(self) -> Array:
        """[k] the signs that make a state run backwards in time."""
        return np.concatenate([[1, -1][: self.first_seasonal], np.where(self._harmonics[2], -1, 1)])

    def views(self, steps: Array) -> Array:
        """[steps, k] the signal so many steps after a state, as a linear function of that state."""
        turns = steps[:, None] * self._angles
        views = np.ones((len(steps), self.size))
        views[:, self.first_seasonal :] = np.where(self._harmonics[2], np.sin(turns), np.cos(turns))
        if (damping := self.damping) is not None:
            views[:, TREND] = steps if damping == 1 else (1 - damping**steps) / (1 - damping)
        return views

    def _season_shares(self, season: int) -> Array:
        """[k] each state's share of a season's variance. Higher harmonics get less, so noisy seasons are smoothed."""
        seasons, harmonic, is_second = self._harmonics
        shares = np.where(seasons == season, 1 / harmonic, 0)
        return np.append(np.zeros(self.first_seasonal), shares / shares[~is_second].sum())

    def _weights(self, trend_variance: str, season_variance: str) -> Array:
        weights = np.zeros((sum(self.variance_counts.values()), self.size))
        if self.has_trend:
            weights[self.places[trend_variance], TREND] = 1
        for season in range(len(self.periods)):
            weights[self.places[season_variance].start + season] = self._season_shares(season)
        return weights

    @cached_property
    def step_weights(self) -> Array:
        """[J, k] the variance of each state's random step, for a unit of each variance."""
        weights = self._weights("trend_variance", "season_variance")
        weights[self.places["level_variance"], LEVEL] = 1
        return weights

    @cached_property
    def initial_weights(self) -> Array:
        """[J, k] likewise for the first state. A damped trend begins in its stationary distribution."""
        if self.damping is None or self.damping == 1:
            return self._weights("initial_trend_variance", "initial_season_variance")
        weights = self._weights("trend_variance", "initial_season_variance")
        weights[:, TREND] /= 1 - self.damping**2
        return weights

    @cached_property
    def first_covariances(self) -> Array:
        """[J, k, k] of the state given a series' first cell, whose level is that cell less its seasons and noise."""
        mixing = np.eye(self.size)
        mixing[LEVEL] -= self.views(np.zeros(1))[0]
        covariances = (mixing * self.initial_weights[:, None]) @ mixing.T
        covariances[NOISE, LEVEL, LEVEL] = 1
        return covariances

    def one_step_variances(self, variances: Array) -> Array:
        """[d] of the noise and of all the random steps, from variances [d, J]."""
        return np.asarray(variances[:, NOISE] + variances[:, self.step_weights.any(axis=1)].sum(axis=1))

    def ahead(self, means: Array, covariances: Array, variances: Array, steps: int) -> tuple[Array, Array]:
        """[m, steps] the signal's mean and variance after states [m, k], whose columns have variances [m, J]."""
        views = self.views(np.arange(steps + 1))
        added = np.cumsum(views[:-1] ** 2 @ self.step_weights.T, axis=0)
        return means @ views[1:].T, np.vecdot(views[1:] @ covariances, views[1:]) + variances @ added.T

    def draw(self, variances: Array, n: int, rng: np.random.Generator, first: Array | None = None) -> Array:
        """[n] a series with these variances [J], from its `first` state. By default its first level is 0."""
        steps = rng.standard_normal((n, self.size))
        steps[0] = steps[0] * np.sqrt(variances @ self.initial_weights) if first is None else first
        steps[1:] *= np.sqrt(variances @ self.step_weights)
        cells = steps[:, LEVEL].cumsum() + np.sqrt(variances[NOISE]) * rng.standard_normal(n)
        if self.damping is not None:
            trends = parallel_scan.linear(np.full((n, 1, 1), self.damping), steps[:, TREND, None, None])
            cells[1:] += trends[:-1].cumsum()
        # A pair's steps have no direction, so turning the pair at each step leaves a random walk of its amplitudes.
        amplitudes = steps[:, self.first_seasonal :].cumsum(axis=0)
        return cells + np.vecdot(self.views(np.arange(n))[:, self.first_seasonal :], amplitudes)


@lru_cache(maxsize=32)
def chunk_of(structure: Structure, n_steps: int) -> Chunk:
    powers = [np.eye(structure.size)]
    for _ in range(n_steps):
        powers.append(structure.transition @ powers[-1])
    views = structure.views(np.arange(n_steps + 1))
    lags = np.arange(n_steps)[:, None] - np.arange(n_steps)
    # [B + k, B, k] what each state's random step, at each of the B steps, adds to w.
    on_cells = np.where(lags[..., None] >= 0, views[abs(lags)], 0)
    effects = np.concatenate([on_cells, np.stack(powers[-2::-1], axis=1)])

    covariances = np.zeros((len(structure.step_weights), len(effects), len(effects)))
    for covariance, weights in zip(covariances, structure.step_weights, strict=True):
        scaled = (effects[..., weights > 0] * np.sqrt(weights[weights > 0])).reshape(len(effects), -1)
        covariance[:] = scaled @ scaled.T
    covariances[NOISE, :n_steps, :n_steps] = np.eye(n_steps)
    trend_covariance = np.zeros((n_steps, len(effects)))
    if structure.damping is not None:
        trend_covariance = np.tril(structure.damping ** abs(lags)) @ effects[..., TREND].T
    return Chunk(np.concatenate([views[1:], powers[-1]]), covariances, trend_covariance)
