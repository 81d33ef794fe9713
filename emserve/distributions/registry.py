"""Every column distribution by its name: ours, and the plug-ins of installed packages."""

from collections.abc import Callable
from typing import NamedTuple

from emserve.distributions.categorical import Categorical
from emserve.distributions.column import ColumnDistribution, ColumnGroup
from emserve.distributions.exponential_family import Exponential, Gamma, poisson_columns
from emserve.distributions.univariate_normal import Gaussian, Lognormal
from emserve.em.data import Domain, Transform
from emserve.errors import InvalidRequest


class ColumnKind(NamedTuple):
    build: Callable[[ColumnGroup], ColumnDistribution]
    domain: Domain = "real"
    transform: Transform | None = None  # the cells then reach it transformed and centred
    package: str | None = None


BUILT_IN = {
    "categorical": ColumnKind(Categorical),
    "gaussian": ColumnKind(Gaussian),
    "poisson": ColumnKind(poisson_columns, "count"),
    "exponential": ColumnKind(Exponential, "nonnegative"),
    "gamma": ColumnKind(Gamma, "positive"),
    "lognormal": ColumnKind(Lognormal, "positive", "log"),
}


def find_kind(name: str, package: str | None = None) -> ColumnKind:
    if name not in BUILT_IN:
        detail = f"There is no distribution {name!r}. Choose from {', '.join(BUILT_IN)}."
        raise InvalidRequest("invalid_request", detail, field="model.distributions")
    return BUILT_IN[name]
