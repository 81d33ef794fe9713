"""Latent classes:  p(x) = Σ_k π_k Π_j f_j(x_j; θ_kj)."""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from emserve.distributions.independent import ColumnEmission
from emserve.errors import Notice
from emserve.families.mixture import Mixture
from emserve.numerics.arrays import Parameters, Statistics

# Beyond these sizes the rank is too costly or too ill-conditioned, and only the cells are counted.
MAX_RANKED_COLUMNS = 12
MAX_RANKED_PARAMETERS = 600
LISTED_LEVELS = 1000


class LatentClasses(Mixture):
    emission: ColumnEmission

    def diagnose(self, statistics: Statistics, parameters: Parameters) -> list[Notice]:
        notices = super().diagnose(statistics, parameters)
        n_levels = [len(variable.levels or ()) for variable in self.variables]
        if 0 in n_levels or self.classes is not None:
            return notices
        determined = prod(n_levels) - 1
        if len(n_levels) <= MAX_RANKED_COLUMNS and self.n_parameters <= MAX_RANKED_PARAMETERS:
            determined = determined_parameters(n_levels, self.n_components)
        if determined < self.n_parameters:
            detail = (
                f"The model has {self.n_parameters} parameters, but these columns can determine only "
                f"{determined}, however many rows there are: other values fit just as well. "
                "Use fewer components or more columns."
            )
            notices.append(Notice("not_identified", detail))
        return notices

    def tables(self, parameters: Parameters) -> list[dict[str, Any]]:
        by_column = self.emission.level_probabilities(parameters)
        rows = [
            [variable.name, level, *shares]
            for variable in self.variables
            if variable.levels
            for level, shares in zip(variable.levels, by_column[variable.name].T.tolist(), strict=True)
        ]
        title = "Probability of each level" + f" (the first {LISTED_LEVELS:,})" * (len(rows) > LISTED_LEVELS)
        columns = ["column", "level", *(f"component {k}" for k in range(self.n_components))]
        return [{"title": title, "columns": columns, "rows": rows[:LISTED_LEVELS]}] if rows else []


def determined_parameters(n_levels: Sequence[int], k: int) -> int:
    """The rank of the map from parameters to the table of all answers, at a generic point.

    It can fall short of both the parameters and the cells: 3 classes on 4 yes-or-no items have 14 and 15,
    and rank 13. The table is seen through random products of weights on each column's levels.
    """
    rng = np.random.default_rng(0)
    probes = [rng.standard_normal((k * sum(n_levels) + 10, count)) for count in n_levels]
    factors = [probe @ rng.standard_normal((probe.shape[1], k)) for probe in probes]
    products = np.prod(factors, axis=0)
    jacobian = np.concatenate(
        [
            ((products / factor)[:, :, None] * probe[:, None]).reshape(len(probe), -1)
            for probe, factor in zip(probes, factors, strict=True)
        ],
        axis=1,
    )
    for axis in (0, 1):
        jacobian /= np.linalg.norm(jacobian, axis=axis, keepdims=True)
    return int(np.linalg.matrix_rank(jacobian, rtol=1e-11)) - 1  # the table's total is always 1
