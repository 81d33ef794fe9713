"""Any family with a memory of earlier rows, which acts as a prior (incremental EM: Neal and Hinton, 1998).

The earlier rows keep the posterior q that they last had. Their Q(θ) + H(q) is a lower bound on their log-likelihood,
and needs only their statistics. That bound joins the log-prior, so the M-step is the family's own, on the pooled
statistics of the earlier rows and the new.
"""

from emserve.em.pooling import pooled
from emserve.errors import Notice
from emserve.model.family import Family
from emserve.model.narrowing import narrowed
from emserve.numerics.arrays import Array, Parameters, Statistics, batch_size, repeat


def retaining(family: Family, statistics: Statistics, entropy: Array | float) -> Family:
    """The family, which is used up, with the discounted statistics and entropy of one run, or of each."""
    result = narrowed(family, Retaining)  # type: ignore[type-abstract]
    result.earlier_statistics = statistics
    result.earlier_entropy = entropy
    return result


class Retaining(Family):
    """A mixin, placed before a family's own class, that adds the earlier rows' statistics to its own."""

    earlier_statistics: Statistics
    earlier_entropy: Array | float

    def _for_each_run(self, arrays: dict[str, Array]) -> Statistics:
        return repeat(self.earlier_statistics, batch_size(arrays) // batch_size(self.earlier_statistics))

    def with_earlier(self, statistics: Statistics) -> Statistics:
        return pooled(self, statistics, self._for_each_run(statistics))

    def earlier_log_likelihood(self, parameters: Parameters) -> Array:
        """[S] a lower bound on the earlier rows' log-likelihood: their Q plus their entropy."""
        statistics = self._for_each_run(parameters)
        return self.expected_log_density(statistics, parameters) + self.earlier_entropy

    def log_prior(self, parameters: Parameters) -> Array:
        return super().log_prior(parameters) + self.earlier_log_likelihood(parameters)

    def m_step(self, statistics: Statistics, previous: Parameters) -> Parameters:
        return super().m_step(self.with_earlier(statistics), previous)  # type: ignore[safe-super]

    def degenerate(self, statistics: Statistics, parameters: Parameters) -> Array:
        return super().degenerate(self.with_earlier(statistics), parameters)

    def diagnose(self, statistics: Statistics, parameters: Parameters) -> list[Notice]:
        return super().diagnose(self.with_earlier(statistics), parameters)
