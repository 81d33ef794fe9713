"""Plug-ins that use each optional method, and some that misbehave."""

import numpy as np
from scipy import stats

import emserve


class Normal(emserve.Distribution):
    name = "normal"
    parameters = {"mean": "real", "variance": "positive"}

    def log_density(self, x, mean, variance):
        return -(np.log(2 * np.pi * variance) + (x - mean) ** 2 / variance) / 2


class ClosedNormal(Normal):
    name = "closed_normal"

    def statistics(self, x):
        return [x, x**2]

    def estimate(self, first, second):
        return {"mean": first, "variance": second - first**2}

    def guess(self, x):
        return {"mean": x.mean(), "variance": x.var()}

    def mean(self, mean, variance):
        return mean

    def cdf(self, x, mean, variance):
        return stats.norm.cdf(x, mean, np.sqrt(variance))

    def sample(self, rng, mean, variance):
        return rng.normal(mean, np.sqrt(variance))


class WrongEstimate(ClosedNormal):
    name = "wrong_estimate"

    def estimate(self, first, second):
        return {"mean": first, "variance": 0.8 * (second - first**2)}


class Geometric(emserve.Distribution):
    name = "geometric"
    parameters = {"chance": "probability"}
    support = "count"

    def log_density(self, x, chance):
        return x * np.log1p(-chance) + np.log(chance)


class ShiftedLognormal(emserve.Distribution):
    """NaN at or below its threshold."""

    name = "shifted_lognormal"
    parameters = {"threshold": "real", "log_mean": "real", "log_sd": "positive"}

    def log_density(self, x, threshold, log_mean, log_sd):
        logs = np.log(x - threshold)
        return -(((logs - log_mean) / log_sd) ** 2 + np.log(2 * np.pi)) / 2 - np.log(log_sd) - logs


class Raises(Normal):
    name = "raises"

    def log_density(self, x, mean, variance):
        raise ZeroDivisionError("no luck")


class NeverFinite(Normal):
    name = "never_finite"

    def log_density(self, x, mean, variance):
        return x * mean * np.nan


class BadRange(Normal):
    name = "bad_range"
    parameters = {"mean": "anything"}
