"""Whether categorical columns can determine the parameters of a latent class model, however many rows there are."""

from collections.abc import Sequence
from math import prod

import numpy as np

from emserve.distributions.joint_table import JOINT
from emserve.distributions.regression.design_matrix import n_patterns
from emserve.em.data import Variable
from emserve.errors import Notice
from emserve.model.family import Family
from emserve.model.identification import (
    MOST_PARAMETERS,
    balanced_rank,
    determined_under_constraints,
    group_models,
)
from emserve.numerics.arrays import Array, Parameters

# With more columns the rank is too costly or too ill-conditioned, and only the cells are counted.
MAX_RANKED_COLUMNS = 12


def check_identifiability(
    family: Family, covariates: Sequence[Variable] = (), dependent: Sequence[Sequence[str]] = ()
) -> list[Notice]:
    """The columns of each list in `dependent` count as one, whose levels are their combinations."""
    apart = {variable.name: len(variable.levels or ()) for variable in family.variables}
    n_levels = [prod(map(apart.pop, names)) for names in dependent]
    n_levels += apart.values()
    if 0 in n_levels or family.classes is not None:
        return []
    determined = prod(n_levels) - 1
    own = group_models(family)
    can_rank = len(n_levels) <= MAX_RANKED_COLUMNS and family.n_parameters <= MOST_PARAMETERS
    if covariates:
        # Covariates shift the classes' shares, which can tell classes apart that the answers alone do not.
        determined *= int(min(n_patterns(covariates), family.n_parameters)) if len(n_levels) > 1 else 1
    elif can_rank and len(own) == 1:
        determined = determined_parameters(n_levels, family.n_components)
    determined *= len(own)
    if can_rank and not covariates and (rank := determined_under_constraints(family, _probes)) is not None:
        determined = rank
    detail = (
        f"The model has {family.n_parameters} parameters, but these columns can determine only "
        f"{determined}, however many rows there are: other values fit just as well. "
        "Use fewer components or more columns."
    )
    return [Notice("not_identified", detail)] if determined < family.n_parameters else []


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
    return balanced_rank(jacobian) - 1  # the table's total is always 1


def _probes(family: Family, parameters: Parameters, n: int) -> Array:
    """[n] as in `determined_parameters`."""
    exported = family.export(parameters)
    joint = exported.get(JOINT, {}).values()
    in_tables = {name for table in joint for name in table["columns"]}
    apart = [entry for name, entry in exported["distributions"].items() if name not in in_tables]
    rng = np.random.default_rng(0)
    products = np.array(exported["weights"])
    for entry in (*apart, *joint):
        table = np.transpose(entry["probabilities"])
        products = products * (rng.standard_normal((n, len(table))) @ table)
    return np.asarray(products.sum(axis=1))
