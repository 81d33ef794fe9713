"""Every column distribution by its name: ours, and the plug-ins of installed packages."""

from collections.abc import Callable
from functools import partial
from importlib.metadata import entry_points
from typing import NamedTuple, cast, get_args

from emserve.distributions.categorical import Categorical
from emserve.distributions.column import ColumnDistribution, ColumnGroup
from emserve.distributions.density import LINKS
from emserve.distributions.durations import Weibull, lognormal_columns
from emserve.distributions.exponential_family import Exponential, Gamma, poisson_columns
from emserve.distributions.from_density import DensityColumns
from emserve.distributions.negative_binomial import NegativeBinomial
from emserve.distributions.plugin import Distribution
from emserve.distributions.univariate_normal import Gaussian
from emserve.distributions.univariate_t import StudentT
from emserve.distributions.zero_inflated import ZeroInflatedLognormal, ZeroInflatedPoisson
from emserve.em.data import Domain, Transform
from emserve.errors import InvalidRequest

ENTRY_POINT_GROUP = "emserve.distributions"


class ColumnKind(NamedTuple):
    build: Callable[[ColumnGroup], ColumnDistribution]
    domain: Domain = "real"
    transform: Transform | None = None  # the cells then reach it transformed and centred
    package: str | None = None
    wants_quantiles: bool = False
    takes_censoring: bool = False


BUILT_IN = {
    "categorical": ColumnKind(Categorical),
    "gaussian": ColumnKind(Gaussian),
    "poisson": ColumnKind(poisson_columns, "count"),
    "exponential": ColumnKind(Exponential, "nonnegative", takes_censoring=True),
    "gamma": ColumnKind(Gamma, "positive"),
    "lognormal": ColumnKind(lognormal_columns, "positive", "log", takes_censoring=True),
    "weibull": ColumnKind(Weibull, "positive", "log", takes_censoring=True),
    "student_t": ColumnKind(StudentT, wants_quantiles=True),
    "negative_binomial": ColumnKind(NegativeBinomial, "count"),
    "zero_inflated_poisson": ColumnKind(ZeroInflatedPoisson, "count", wants_quantiles=True),
    "zero_inflated_lognormal": ColumnKind(ZeroInflatedLognormal, "nonnegative", wants_quantiles=True),
}


_plugins: dict[str, ColumnKind] = {}


def find_kind(name: str, package: str | None = None) -> ColumnKind:
    """`package` provided the distribution when the fit was planned."""
    if found := BUILT_IN.get(name) or _plugins.get(name):
        return found
    failures = _load_plugins()  # again at each miss, as a package may have been installed since
    if name in _plugins:
        return _plugins[name]
    if package:
        detail = f"The distribution {name!r} comes from the package {package!r}, which is missing here. Install it."
        raise InvalidRequest("missing_package", " ".join([detail, *failures]))
    detail = f"There is no distribution {name!r}. Choose from {', '.join(BUILT_IN | _plugins)}."
    raise InvalidRequest("invalid_request", " ".join([detail, *failures]), field="model.distributions")


def kind_names() -> list[str]:
    """Ours, and then those of the plug-ins that can be used."""
    _load_plugins()
    return list(BUILT_IN | _plugins)


def _load_plugins() -> list[str]:
    """Gives a sentence about each one that cannot be used. It does not affect the others."""
    failures = []
    for entry in entry_points(group=ENTRY_POINT_GROUP):
        package = entry.dist.name if entry.dist else entry.module
        try:
            distribution = entry.load()
            _plugins.setdefault(distribution.name, _plugin_kind(distribution, package))
        except Exception as error:
            failures.append(f"The distribution {entry.name!r} of {package!r} cannot be loaded: {error}.")
    return failures


def _plugin_kind(distribution: type[Distribution], package: str) -> ColumnKind:
    if not (issubclass(distribution, Distribution) and hasattr(distribution, "log_density")):
        raise TypeError("it must be a subclass of emserve.Distribution with a log_density")
    ranges = distribution.parameters
    if not ranges or set(ranges.values()) - LINKS.keys() or ranges.keys() & {"type", "levels"}:
        raise ValueError(
            f"its parameters must each be one of {', '.join(LINKS)}, and not be named type or levels"
        )
    if distribution.support not in get_args(Domain):
        raise ValueError(f"its support must be one of {', '.join(get_args(Domain))}")
    return ColumnKind(
        partial(DensityColumns, distribution),
        cast(Domain, distribution.support),
        package=package,
        wants_quantiles=True,
    )
