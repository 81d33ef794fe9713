"""What one pass over some rows is asked for."""

from dataclasses import dataclass

from emserve.model.description.last_pass import Cutoffs
from emserve.numerics.arrays import Array


@dataclass(frozen=True)
class Pass:
    theta: Array  # [S, P]
    posterior_theta: Array | None = None  # for models that defer Q
    cutoffs: Cutoffs | None = None  # with these, the pass describes the one run
