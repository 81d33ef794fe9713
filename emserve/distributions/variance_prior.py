"""The weak prior of columns in which each class has a variance."""

from emserve.distributions.column import ColumnDistribution
from emserve.em.prior import Prior
from emserve.numerics.arrays import Array


class VariancePrior(ColumnDistribution):
    """It keeps each column's variance within classes, which is the prior's scale."""

    def use_prior(self, prior: Prior) -> None:
        super().use_prior(prior)
        self._prior_scales = prior.variances_within(self.cells(prior.rows), self.floors)

    def prior_constants(self) -> dict[str, Array]:
        return {"scales": self._prior_scales.reshape(1, 1, -1)}

    def use_prior_constants(self, constants: dict[str, Array]) -> None:
        self._prior_scales = constants["scales"]
