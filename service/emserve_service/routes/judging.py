"""Judging a fit by its training rows: diagnostics, and outcomes by class."""

from collections.abc import Sequence
from typing import Annotated

from fastapi import Query, Response

from emserve.errors import Conflict, NotFound
from emserve.inference.diagnostics import diagnostics
from emserve.inference.outcomes import outcomes
from emserve.inference.training import Training
from emserve.schemas.judging import Diagnostics, Outcomes
from emserve_service.backend import Caller, CurrentCaller
from emserve_service.bodies import reply
from emserve_service.data import stored_table
from emserve_service.fitted import find_fitted
from emserve_service.openapi import problems
from emserve_service.routing import CandidateNumber, FitId, api_router

router = api_router("Judging")


@router.get("/v1/fits/{fit_id}/diagnostics", response_model=Diagnostics, responses=problems(409))
async def get_diagnostics(
    caller: CurrentCaller, fit_id: FitId, candidate: CandidateNumber = None
) -> Response:
    """How well the model fits its training rows, and where it does not."""
    return await caller.backend.run(
        lambda: reply(diagnostics(_training(caller, fit_id, candidate))), heavy=True
    )


@router.get("/v1/fits/{fit_id}/outcomes", response_model=Outcomes, responses=problems(409))
async def get_outcomes(
    caller: CurrentCaller,
    fit_id: FitId,
    column: Annotated[Sequence[str], Query(description="Default: every column that can be an outcome.")] = (),
    candidate: CandidateNumber = None,
) -> Response:
    """Mixtures: columns that the model did not use, by class, corrected for misclassification."""
    return await caller.backend.run(
        lambda: reply(outcomes(_training(caller, fit_id, candidate), column)), heavy=True
    )


def _training(caller: Caller, fit_id: str, candidate: int | None) -> Training:
    fitted = find_fitted(caller, fit_id, candidate)
    try:
        table = stored_table(caller, fitted.dataset_id)
    except NotFound:
        detail = "This needs the fit's data set, which has been deleted. Upload it again, and refit with init.fit_id."
        raise Conflict("dataset_deleted", detail) from None
    return Training(fitted.model.document, caller.project.fit(fitted.fit_id).options, table)
