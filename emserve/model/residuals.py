"""What a family can offer to the diagnostics of a fit, beyond what they work out from any family's predictions."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

from emserve.em.data import Rows
from emserve.errors import Notice
from emserve.numerics.arrays import Array, Parameters


class HasPairResiduals(ABC):
    """A family whose independent sources are not its columns, so that it tests their pairs itself.

    `is_sampled` says that the rows' weights are sampling weights, and not frequencies.
    """

    @abstractmethod
    def pair_residuals(
        self, parameters: Parameters, blocks: Iterable[Rows], is_sampled: bool, notices: list[Notice]
    ) -> list[dict[str, Any]]:
        """The diagnostics' `bivariate_residuals`. It adds its caveats to `notices`."""

    @abstractmethod
    def pair_bytes(self, block_rows: int, n_rows: int) -> float:
        """About the most memory that `pair_residuals` takes."""

    @abstractmethod
    def pair_warnings(self, parameters: Parameters, sample: Rows, is_sampled: bool) -> list[Notice]:
        """For a fit's result, if some pair is plainly dependent."""


class ImpliesCovariance(ABC):
    """A family of one Gaussian with a structured covariance, which is judged against an unstructured one."""

    is_exploratory: bool  # any loading may be nonzero, unless the request constrains it

    @abstractmethod
    def implied_moments(self, parameters: Parameters) -> tuple[Array, Array]:
        """One run's mean [d] and covariance [d, d]."""
