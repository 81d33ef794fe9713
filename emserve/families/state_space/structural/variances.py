"""A structural model's variances: their floors, their starting values, and the gradient that accelerates EM."""

from collections.abc import Callable, Sequence

import numpy as np

from emserve.em.acceleration.lbfgs import Gradient, Lbfgs
from emserve.em.data import Rows
from emserve.em.model import LatentModel
from emserve.em.parameters import ParameterSpec, overlay
from emserve.families.state_space.structural.scales import Scales
from emserve.families.state_space.structural.structure import NOISE, Structure
from emserve.model.family import Initializer, Start
from emserve.numerics.arrays import Array, Parameters, Statistics, Sums

# Shares of a column's variance. The noise's floor is the variance of rounding, kept between the first two.
LEAST_NOISE, MOST_ROUNDING, LEAST_STEP = 1e-9, 1e-3, 1e-20
# Shares of the mean squared change from row to row.
START_SHARES = {
    "observation_variance": 0.2,
    "level_variance": 0.1,
    "trend_variance": 0.003,
    "initial_trend_variance": 0.1,
    "season_variance": 0.001,
    "initial_season_variance": 0.5,
}
START_STEPS, LARGEST_RATIO = 4, 10.0


class Variances:
    """Between the parameters and one array [S, d, J]."""

    def __init__(self, structure: Structure, scales: Scales) -> None:
        self.structure = structure
        self.units = units = scales.spreads**2
        self.specs = {
            name: ParameterSpec(
                (len(units), count) if "season" in name else (len(units),),
                "positive",
                len(units) * count,
                units[:, None] if "season" in name else units,
                component_axes=(),
            )
            for name, count in structure.variance_counts.items()
        }
        self.floor = np.outer(units, np.full(len(structure.step_weights), LEAST_STEP))
        self.floor[:, NOISE] = np.clip(scales.rounding, LEAST_NOISE * units, MOST_ROUNDING * units)
        # A constant's level must be free to follow it, or one blip would leave every later row in error.
        constant = scales.is_constant
        self.floor[constant, NOISE] = LEAST_STEP * units[constant]
        self.floor[constant, structure.places["level_variance"].start] = units[constant]

    def joined(self, parameters: Parameters) -> Array:
        return np.concatenate([np.atleast_3d(parameters[name]) for name in self.specs], axis=-1)

    def split(self, joined: Array) -> Parameters:
        return {
            name: joined[..., place].reshape(len(joined), *self.specs[name].shape)
            for name, place in self.structure.places.items()
        }


class VarianceGradient(Lbfgs):
    """In standard deviations above the floor, so that a variance of 0 is an ordinary point."""

    n_pairs = 8

    def __init__(self, variances: Variances) -> None:
        self._variances = variances

    def gradient(self, statistics: Statistics, parameters: Parameters) -> Gradient:
        variances = self._variances
        spreads = np.sqrt(np.maximum(variances.joined(parameters) - variances.floor, variances.floor * 1e-9))
        slopes = spreads * (statistics["squares"] - statistics["traces"])
        # ℓ curves by about t in a standard deviation near the optimum, and also near 0.
        curvatures = np.maximum(statistics["traces"], statistics["squares"])
        steps = variances.split(np.where(curvatures > 0, 1 / curvatures, 0))

        def precondition(vector: Parameters) -> Parameters:
            return {name: steps[name] * value for name, value in vector.items()}

        return Gradient(variances.split(spreads), variances.split(slopes), precondition)

    def parameters_at(self, position: Parameters) -> Parameters:
        return self._variances.split(self._variances.joined(position) ** 2 + self._variances.floor)


class VarianceInitializer(Initializer):
    def __init__(self, model: LatentModel, variances: Variances, cells: Array, rows: Rows) -> None:
        self._model = model
        self._variances = variances
        self.block = model.pack(rows)
        changes = np.delete(np.diff(cells, axis=1), rows.first_rows[1:] - 1, axis=1)
        sizes = np.nansum(changes**2, axis=1) / np.maximum(np.isfinite(changes).sum(axis=1), 1)
        counts = variances.structure.variance_counts
        shares = np.repeat([START_SHARES[name] for name in counts], list(counts.values()))
        self._guess = np.outer(np.where(sizes > 0, sizes, variances.units), shares)

    def guesses(self, starts: Sequence[Start]) -> Array:
        """[S, d, J]"""
        shape = self._guess.shape
        return np.stack(
            [self._guess * 10 ** (each.rng.uniform(-2, 1, shape) if each.number else 0) for each in starts]
        )

    def fresh(self, starts: Sequence[Start], given: Parameters) -> Parameters:
        model = self._model
        return improved(
            model,
            self._variances,
            self.guesses(starts),
            given,
            lambda tried: model.e_step(model.prepare(tried), self.block),
        )


def improved(
    model: LatentModel,
    variances: Variances,
    guesses: Array,
    given: Parameters,
    sums_at: Callable[[Parameters], Sums],
) -> Parameters:
    """From guesses [S, d, J], by a few of MacKay's steps σ² ← σ² q / t.

    They find the orders of magnitude far sooner than EM's steps do, but promise no gain.
    """
    for _ in range(START_STEPS):
        parameters = overlay(model.project(variances.split(guesses)), given)
        sums = sums_at(parameters)
        ratios = np.nan_to_num(sums["squares"] / sums["traces"], nan=1)
        guesses = variances.joined(parameters) * np.clip(ratios, 1 / LARGEST_RATIO, LARGEST_RATIO)
    return model.project(variances.split(guesses))
