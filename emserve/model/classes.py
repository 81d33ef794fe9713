"""What a family with a discrete latent class can offer beyond `Family`."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from emserve.em.component import Component
from emserve.em.data import Rows
from emserve.numerics.arrays import Array, Parameters


class EmitsByClass:
    """A family whose cells follow an `emission` given their class. Covariates may bear on that class."""

    emission: Component

    def has_covariates(self, rows: Rows) -> Array:
        """[n] whether a row has the covariates that give the classes' weights."""
        return np.zeros(len(rows), bool)

    def without_covariates(self, exported: dict[str, Any]) -> Parameters | None:
        """These parameters with equal weights in place of the covariates' effects. None if there are no covariates."""
        return None


class TakesRunWeights(ABC):
    """A family whose E-step can weigh one packed block differently in each run."""

    @abstractmethod
    def with_run_weights(self, block: Any, weights: Array) -> Any:
        """The block with these weights [S, n] for its rows."""
