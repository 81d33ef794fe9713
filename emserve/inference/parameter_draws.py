"""Draws of a fit's parameters from an approximation to their posterior, for any family.

They come from the normal approximation where the observed information is affordable, and otherwise from a
bootstrap. Both keep the constraints.
"""

from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from emserve.blocks.source import Source
from emserve.em.data import Rows
from emserve.em.parameters import flatten
from emserve.inference.bootstrap_draws import BootstrapDraws
from emserve.inference.normal_draws import normal_draws
from emserve.limits import Limits
from emserve.model.family import Family
from emserve.model.priors import prior_for
from emserve.numerics.arrays import Parameters
from emserve.specs.base import ModelSpec

SAMPLED_ROWS = 10_000
CELLS_PER_PARAMETER = 50  # in the sample of a large model, whose fit to fewer would be another model


class ParameterDraws(Protocol):
    @property
    def remaining_gain(self) -> float:
        """In ℓ, that the sampled rows still offer at the estimate."""

    def draw(self, rng: np.random.Generator) -> Parameters: ...


@dataclass(frozen=True)
class Estimate:
    """A fitted model beside its training rows."""

    spec: ModelSpec
    family: Family  # with its constraints, and with what was held
    exported: dict[str, Any]
    source: Source
    n_rows: float  # the weight of all that the fit has seen, for which a sample of the source stands

    def weight_of(self, rows: Rows) -> float:
        """As `Profile.n` counts them, without the steps that the table has no row for."""
        return float(rows.weights.sum()) * self.source.table.n_rows / self.source.n_rows

    @property
    def n_sampled(self) -> int:
        wanted = CELLS_PER_PARAMETER * self.family.n_parameters // len(self.family.variables)
        return max(SAMPLED_ROWS, wanted)


def parameter_draws(estimate: Estimate, limits: Limits | None = None) -> ParameterDraws:
    """`limits` bound the memory, where a process serves many callers."""

    def reserve(n_numbers: float) -> None:
        if limits:
            purpose = f"draws of {family.n_parameters:,} parameters"
            limits.reserve_whole(purpose, 8 * n_numbers, "Draw from a local fit, or from the exported model")

    family = estimate.family
    theta = flatten(family.specs, family.parse(estimate.exported))
    of_rows = (
        4 * min(estimate.source.n_rows, estimate.n_sampled) * (len(family.variables) + family.cost.width)
    )
    reserve(of_rows + 40 * theta.size)
    rows = estimate.source.sample(estimate.n_sampled, family.sample_windows)
    scale = estimate.n_rows / estimate.weight_of(rows)
    if not family.unit.is_grouped:
        rows = replace(rows, weights=rows.weights * family.has_observations(rows))
    if estimate.spec.prior in ("weak", "conjugate"):
        family.use_prior(prior_for(family, estimate.spec.prior, rows))
    is_sampled = estimate.spec.weight_type == "sampling"
    scaled = replace(rows, weights=scale * rows.weights)
    normal = normal_draws(family, theta, scaled, is_sampled, lambda n_numbers: reserve(of_rows + n_numbers))
    return normal or BootstrapDraws(family, theta, rows, scale, is_sampled)
