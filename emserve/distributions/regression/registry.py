"""The distributions that a regression's response may have."""

from collections.abc import Callable, Sequence
from typing import Literal

from emserve.distributions.regression.base import Regression
from emserve.distributions.regression.glm import LogisticRegression, PoissonRegression
from emserve.distributions.regression.linear import LinearRegression
from emserve.distributions.regression.negative_binomial import NegativeBinomialRegression
from emserve.em.data import Variable

ResponseDistribution = Literal["gaussian", "poisson", "negative_binomial", "bernoulli"]

_GENERALIZED: dict[str, Callable[[Sequence[Variable], int], Regression]] = {
    "poisson": PoissonRegression,
    "negative_binomial": NegativeBinomialRegression,
    "bernoulli": LogisticRegression,
}


def build_regression(distribution: str, variables: Sequence[Variable], k: int) -> Regression:
    if distribution == "gaussian":
        return LinearRegression(variables, k)
    return _GENERALIZED[distribution](variables, k)
