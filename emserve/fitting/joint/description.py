"""From the joint model's optimum to each group's own document, which is then served as any group's is."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from emserve.documents.model import ModelDocument, SequenceEnds
from emserve.documents.quantiles import with_averaged_quantiles
from emserve.em.parameters import flatten, unflatten
from emserve.errors import Notice
from emserve.fitting.analyses.calibration import NOT_CALIBRATED
from emserve.fitting.analyses.uncertainty import with_uncertainty
from emserve.fitting.context import FitContext, Population
from emserve.fitting.e_step import Passes
from emserve.fitting.groups.planning import model_of_one_group
from emserve.fitting.residual_warnings import residual_warnings
from emserve.fitting.result import CandidateResult
from emserve.fitting.summary import summarize
from emserve.inference.shown import Uncertainty, numbers_in, tabulated
from emserve.model.description.last_pass import Cutoffs, e_step_sums, final_states
from emserve.model.joint.family import PARAMETERS
from emserve.model.passes import Pass
from emserve.numerics.arrays import Array


@dataclass(frozen=True)
class DescribedGroup:
    name: str
    document: ModelDocument
    n_rows: int
    log_likelihood: float
    notices: list[Notice]


def described_groups(context: FitContext, joint: CandidateResult) -> Iterator[DescribedGroup]:
    family = context.family(joint.candidate)
    parameters = unflatten(family.specs, joint.theta)
    populations = context.populations(joint.candidate)
    # The group of each shown number: the tabulated ones, and then the typical values.
    owners = [str(path[1]) for path, _ in numbers_in(tabulated(family, parameters))]
    owners += [
        str(each.name) for each in populations for _ in range(family.n_components * len(family.variables))
    ]
    for population in populations:
        own = replace(joint, theta=flatten(population.family.specs, population.own(parameters)), notices=[])
        described = _described(context, population, own)
        if joint.uncertainty:
            found = _share_of(Uncertainty(**joint.uncertainty), np.equal(owners, str(population.name)))
            result = with_uncertainty(population.family, replace(own, document=described.document), found)
            described = replace(
                described, document=result.document, notices=described.notices + result.notices
            )
        yield described


def _described(context: FitContext, population: Population, joint: CandidateResult) -> DescribedGroup:
    """`joint` has the group's own θ."""
    plan = context.plan
    family = population.family
    source = population.source
    name = str(population.name)
    parameters = unflatten(family.specs, joint.theta)
    sums = Passes.over_source(family, source, context.threads, None).total(
        Pass(joint.theta, cutoffs=Cutoffs())
    )
    expected = e_step_sums(sums)
    notices = family.diagnose(family.finalize_statistics(parameters, expected), parameters)
    notices += residual_warnings(family, sums)
    calibration: dict[str, Any] | None = (joint.document.calibration or {}).get(name)
    if plan.options.calibrate and calibration is None:
        notices.append(NOT_CALIBRATED)
    carried = {key: states.tolist() for key, states in final_states(sums).items()}
    document = ModelDocument(
        model=model_of_one_group(joint.document.model, name),
        layout=with_averaged_quantiles(plan.layout),
        parameters=joint.document.parameters[PARAMETERS][name],
        order=joint.document.order,
        summary=summarize(plan.family, family, parameters, sums),
        profile=population.profile,
        calibration=calibration,
        sequences=SequenceEnds(**source.ends(), states=carried) if carried else None,
    )
    log_likelihood = float(expected["log_likelihood"][0] + expected["log_jacobian"])
    return DescribedGroup(name, document, int(sums["n_rows"]), log_likelihood, notices)


def _share_of(found: Uncertainty, is_own: Array) -> Uncertainty:
    """`is_own` [N] marks a group's shown numbers."""
    kept = is_own[found.covered]
    return replace(
        found,
        errors=found.errors[is_own],
        intervals=found.intervals[is_own],
        on_boundary=found.on_boundary[is_own],
        not_identified=found.not_identified[is_own],
        covered=(np.cumsum(is_own) - 1)[found.covered[kept]],
        covariance=found.covariance[np.ix_(kept, kept)],
    )
