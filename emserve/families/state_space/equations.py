"""Which parameters belong to which regression."""

from typing import NamedTuple

from emserve.numerics.arrays import Array, Parameters


class Equation(NamedTuple):
    name: str
    coefficients: str
    covariance: str

    def matrix(self, parameters: Parameters) -> Array:
        """The coefficients [S, p, regressors]. The initial mean is a regression on the constant 1."""
        value = parameters[self.coefficients]
        return value.reshape(*value.shape[:2], -1)


TRANSITION = Equation("transition", "transition_matrix", "transition_covariance")
OBSERVATION = Equation("observation", "observation_matrix", "observation_covariance")
INITIAL = Equation("initial", "initial_mean", "initial_covariance")
EQUATIONS = (TRANSITION, OBSERVATION, INITIAL)
