"""Every family that the service offers."""

from typing import Annotated, get_args

from pydantic import Field, TypeAdapter

from emserve.families.dawid_skene import DawidSkene
from emserve.families.factor_analysis import FactorAnalysis
from emserve.families.gaussian_mixture import GaussianMixture
from emserve.families.hmm import Hmm
from emserve.families.latent_class import LatentClass
from emserve.families.regression_mixture import RegressionMixture
from emserve.families.spec import ModelSpec
from emserve.families.state_space import StateSpace
from emserve.families.student_t_mixture import StudentTMixture

DEFAULT_FAMILY = "gaussian_mixture"

_Specs = (
    GaussianMixture
    | StudentTMixture
    | LatentClass
    | RegressionMixture
    | Hmm
    | DawidSkene
    | FactorAnalysis
    | StateSpace
)  # fmt: skip

AnyModel = Annotated[_Specs, Field(discriminator="family")]

FAMILIES: dict[str, type[ModelSpec]] = {
    get_args(spec.model_fields["family"].annotation)[0]: spec for spec in get_args(_Specs)
}

parse_model = TypeAdapter[ModelSpec](AnyModel).validate_python
