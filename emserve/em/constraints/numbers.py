"""What is known of each number in a model's flat parameters θ [P] before any data: its spec, size and range."""

from collections.abc import Collection
from math import prod

import numpy as np

from emserve.em.model import Parametric
from emserve.em.parameters import flatten, placeholder, unflatten
from emserve.numerics import linalg
from emserve.numerics.arrays import Array

MATRICES = ("covariance", "semidefinite")
FAR = 1e100


class Numbers:
    def __init__(self, model: Parametric) -> None:
        self.specs = model.specs
        self._model = model
        self._counts = counts = [prod(spec.shape) for spec in self.specs.values()]
        self.names = np.repeat(list(self.specs), counts)  # [P] of the specs
        self.ranges = np.repeat([spec.constraint for spec in self.specs.values()], counts)  # [P]
        self.places = {
            name: own[0] for name, own in unflatten(self.specs, np.arange(len(self.names))[None]).items()
        }
        self._typical = model.project(placeholder(self.specs))
        self.sizes = np.concatenate([self.sizes_of(name).ravel() for name in self.specs])  # [P]

    def __len__(self) -> int:
        return len(self.names)

    def sizes_of(self, name: str) -> Array:
        spec = self.specs[name]
        typical = self._typical[name][0]
        if spec.constraint == "covariance":
            deviations = np.sqrt(linalg.diagonal(typical))
            return linalg.outer(deviations, deviations)
        if spec.constraint == "positive":
            return typical
        has_units = spec.constraint in ("real", "semidefinite")
        return np.broadcast_to(spec.scale if has_units else 1.0, spec.shape)

    def within(self, names: Collection[str]) -> Array:
        """[P] whether each number is of one of these specs."""
        return np.repeat([name in names for name in self.specs], self._counts)

    def draw(self, seed: int) -> Array:
        """θ [1, P] of no special form, well above the floors. It ignores the model's own ties."""
        rng = np.random.default_rng(seed)
        drawn = {}
        for name, spec in self.specs.items():
            values = rng.uniform(0.3, 0.7, (1, *spec.shape))
            if spec.constraint == "simplex":
                values /= values.sum(axis=-1, keepdims=True)
            elif spec.constraint == "positive":
                values *= 5
            elif spec.constraint in MATRICES:
                values = linalg.symmetric(values) / spec.shape[-1] + 2 * np.eye(spec.shape[-1])
            drawn[name] = values
        return flatten(self.specs, drawn) * self.sizes

    def projected(self, theta: Array) -> Array:
        """[S, P] within the model's own floors and ties."""
        return flatten(self.specs, self._model.project(unflatten(self.specs, theta)))

    def bounds(self) -> tuple[Array, Array]:
        """[P] twice: the least and the greatest values that the model allows a number, whatever the others are."""
        is_real, is_positive = self.ranges == "real", self.ranges == "positive"
        has_bounds = is_real | is_positive | (self.ranges == "probability")
        lowest = np.where(is_real, -FAR, 1 / FAR)
        highest = np.where(is_real | is_positive, FAR, 1 - 1e-16)
        lower, upper = self.projected(np.where(has_bounds, [lowest, highest], self.draw(0)))
        # A tie, such as the centring of logits, moves both extremes to one value or to one side of 0.
        has_bounds &= np.where(is_real, (lower < 0) & (upper > 0), lower < upper)
        return np.where(has_bounds, lower, -np.inf), np.where(has_bounds, upper, np.inf)

    def sizes_at(self, theta: Array) -> Array:
        """[S, P] for each number, a change that the density would notice and that stays within its range."""
        sizes = {}
        for name, values in unflatten(self.specs, theta).items():
            kind = self.specs[name].constraint
            if kind == "covariance":
                deviations = linalg.diagonal(linalg.inverse(values)) ** -0.5
                sizes[name] = linalg.outer(deviations, deviations)
            elif kind == "probability":
                sizes[name] = values * (1 - values)
            elif kind in ("positive", "simplex"):
                sizes[name] = values
            else:
                sizes[name] = np.broadcast_to(self.sizes[self.places[name]], values.shape)
        return flatten(self.specs, sizes)
