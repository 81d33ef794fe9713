"""Items whose ability has a mean and a variance of its own, as in a group that shares its items with another.

The grid stays where it is, and its weights follow N(ν, φ). They add the term Σ size × log weight to Q.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.special import log_softmax

from emserve.em.acceleration.squarem import Squarem
from emserve.em.axes import NamedArray
from emserve.em.constraints.selection import Constraint
from emserve.em.data import Rows, Variable
from emserve.em.parameters import ParameterSpec, parse_parameters
from emserve.families.item_response.model import ItemModel
from emserve.model.factor_scale import COVARIANCE, MEANS, StandardScaleInitializer, standard_scale
from emserve.model.family import Initializer
from emserve.numerics.arrays import Array, Parameters, Statistics, choose

FACTOR = "factor 0"
WIDENING = 1.5  # of the grid, at the same spacing, so that it also covers a group far from the first


class FreeAbilityModel(ItemModel):
    def __init__(self, variables: Sequence[Variable], common_slope: bool, n_points: int) -> None:
        """`n_points` are those of the usual grid."""
        super().__init__(variables, common_slope, n_points)
        spacing = self.nodes[1] - self.nodes[0]
        half = round(WIDENING * self.nodes[-1] / spacing)
        self.nodes = spacing * np.arange(-half, half + 1)
        self._least_variance = spacing**2  # the grid cannot show a narrower distribution
        self._scale_specs = {
            MEANS: ParameterSpec((1,), "real", 1, component_axes=()),
            COVARIANCE: ParameterSpec((1, 1), "positive", 1, component_axes=()),
        }
        self.specs = self.specs | self._scale_specs
        self.accelerator = Squarem()

    def standard_scale(self) -> tuple[list[Constraint], list[Constraint]]:
        return standard_scale([FACTOR], uncorrelated=False)

    @property
    def n_parameters(self) -> int:
        return super().n_parameters - 2  # the two symmetries

    def symmetries(self, parameters: Parameters) -> list[Parameters]:
        """The ability's unit, and its origin."""
        slopes = parameters["slopes"]
        by_intercept = np.broadcast_to(slopes, (1, len(self.variables))).repeat(
            np.array(self.n_levels) - 1, 1
        )
        return [
            {"slopes": -slopes, MEANS: parameters[MEANS], COVARIANCE: 2 * parameters[COVARIANCE]},
            {MEANS: np.ones((1, 1)), "intercepts": -by_intercept},
        ]

    def initializer(self, rows: Rows) -> Initializer:
        return StandardScaleInitializer(super().initializer(rows), self.specs)

    def log_weights(self, parameters: Parameters) -> Array:
        squares = (self.nodes - parameters[MEANS]) ** 2 / parameters[COVARIANCE][:, 0]
        return np.asarray(log_softmax(-squares / 2, axis=-1))

    def draw_abilities(self, parameters: Parameters, n: int, rng: np.random.Generator) -> Array:
        return rng.normal(parameters[MEANS].item(), np.sqrt(parameters[COVARIANCE].item()), n)

    def project(self, parameters: Parameters) -> Parameters:
        return super().project(parameters) | {
            COVARIANCE: np.maximum(parameters[COVARIANCE], self._least_variance)
        }

    def m_step(self, statistics: Statistics, previous: Parameters) -> Parameters:
        """The moments are the maximum only as far as the grid follows the normal curve, so a worse one is refused."""
        sizes = statistics["sizes"]
        shares = sizes / sizes.sum(axis=1, keepdims=True)
        mean = previous[MEANS] if MEANS in self.fixed else np.vecdot(shares, self.nodes)[:, None]
        variance = np.maximum(np.vecdot(shares, (self.nodes - mean) ** 2), self._least_variance)
        moments = {MEANS: mean, COVARIANCE: variance[:, None, None]}
        moments |= {name: previous[name] for name in self.fixed & moments.keys()}
        is_better = np.vecdot(sizes, self.log_weights(moments) - self.log_weights(previous)) >= 0
        scale = {name: choose(is_better, value, previous[name]) for name, value in moments.items()}
        return super().m_step(statistics, previous) | scale

    def align(self, parameters: Parameters, reference: Parameters) -> Parameters:
        aligned = super().align(parameters, reference)
        is_turned = (aligned["slopes"] != parameters["slopes"]).any(axis=1)
        return aligned | {MEANS: choose(is_turned, -parameters[MEANS], parameters[MEANS])}

    def named_arrays(self) -> list[NamedArray]:
        return [
            *super().named_arrays(),
            self.named_array(MEANS, factor=[FACTOR]),
            self.named_array(COVARIANCE, factor=[FACTOR], other_factor=[FACTOR]),
        ]

    def export(self, parameters: Parameters) -> dict[str, Any]:
        return super().export(parameters) | {name: parameters[name][0].tolist() for name in self._scale_specs}

    def parse(self, given: dict[str, Any]) -> Parameters:
        return super().parse(given) | parse_parameters(self._scale_specs, given)
