"""The origin and units of continuous latent variables, where a model lets them differ from 0 and 1."""

from collections.abc import Sequence
from itertools import combinations

from emserve.em.constraints.selection import Constraint
from emserve.em.parameters import ParameterSpecs, placeholder
from emserve.model.family import Initializer, Start
from emserve.numerics.arrays import Parameters, repeat

MEANS = "factor_means"
COVARIANCE = "factor_covariance"


def standard_scale(names: Sequence[str], uncorrelated: bool) -> tuple[list[Constraint], list[Constraint]]:
    """The constraints that give these factors the mean 0, and those that give them the variance 1."""
    cells = [(name, name, 1.0) for name in names]
    if uncorrelated:
        cells += [(first, second, 0.0) for first, second in combinations(names, 2)]
    source = "The factors' own scale"
    return [Constraint(MEANS, {"factor": [name]}, 0.0, source=source) for name in names], [
        Constraint(COVARIANCE, {"factor": [first], "other_factor": [second]}, value, source=source)
        for first, second, value in cells
    ]


def standard_values(specs: ParameterSpecs) -> Parameters:
    """One run with means of 0 and the identity for a covariance, as far as the model has those parameters."""
    values = placeholder({name: specs[name] for name in (MEANS, COVARIANCE) if name in specs})
    return {name: 0 * value if name == MEANS else value for name, value in values.items()}


class StandardScaleInitializer(Initializer):
    """Another's starts, with means of 0 and the identity for a covariance where it gives none."""

    def __init__(self, inner: Initializer, specs: ParameterSpecs) -> None:
        self._inner = inner
        self._standard = standard_values(specs)

    def fresh(self, starts: Sequence[Start], given: Parameters) -> Parameters:
        return repeat(self._standard, len(starts)) | self._inner.fresh(starts, given)
