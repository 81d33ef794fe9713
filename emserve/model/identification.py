"""How many parameters data of some kind can determine under constraints, however many rows there are.

That is the rank of the map from the free numbers to the distribution of every group, at a generic point.
"""

from collections.abc import Callable

import numpy as np

from emserve.em.parameters import unflatten
from emserve.model.constrained import Constrained
from emserve.model.family import Family
from emserve.model.joint.family import JointGroups
from emserve.numerics import cancellation
from emserve.numerics.arrays import Array, Parameters

# Beyond these sizes the rank is too costly or too ill-conditioned.
MOST_PARAMETERS = 600
MOST_NUMBERS = 3000
MOST_EVALUATIONS = 5000
IMAGINARY_STEP = 1e-30  # the imaginary part of the result is then the derivative, to full precision
SPARE_PROBES = 10

# Generic linear functions [n] of one group's distribution, from its family, one run's complex parameters and n.
Probes = Callable[[Family, Parameters, int], Array]


def group_models(family: Family) -> list[Family]:
    """The family of each group in a joint model, or else the family itself."""
    return [member.family for member in family.members] if isinstance(family, JointGroups) else [family]


def determined_under_constraints(family: Family, probes: Probes) -> int | None:
    """How many parameters the probes determine. None if the model has no constraints, or is too large."""
    if not isinstance(family, Constrained):
        return None
    numbers = family.constraints.numbers
    n_groups = len(group_models(family))
    count = family.n_parameters
    if not 0 < count <= min(MOST_PARAMETERS, MOST_EVALUATIONS / n_groups) or len(numbers) > MOST_NUMBERS:
        return None
    subspace = family.constraints.free_subspace()
    sizes = numbers.sizes[subspace.free]
    values = sizes * np.random.default_rng(0).standard_normal((1, len(sizes)))
    theta = subspace.with_free(family.constraints.example, values)
    groups: list[tuple[Family, Callable[[Parameters], Parameters]]] = [(family.unconstrained, dict)]
    if isinstance(family, JointGroups):
        groups = [(member.family, member.own) for member in family.members]
    jacobian = []
    for direction in subspace.basis.T.toarray() * sizes[:, None]:
        cancellation.check()
        moved = theta.astype(complex)
        moved[0, subspace.places] += 1j * IMAGINARY_STEP * direction
        parameters = unflatten(family.specs, moved)
        by_group = [probes(model, own(parameters), count + SPARE_PROBES) for model, own in groups]
        jacobian.append(np.concatenate(by_group).imag / IMAGINARY_STEP)
    return balanced_rank(np.transpose(jacobian))


def balanced_rank(jacobian: Array) -> int:
    """The rank, once rows and columns have one length, so that their units do not matter."""
    for axis in (0, 1):
        jacobian = jacobian / np.maximum(np.linalg.norm(jacobian, axis=axis, keepdims=True), 1e-300)
    return int(np.linalg.matrix_rank(jacobian, rtol=1e-11))
