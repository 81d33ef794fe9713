"""A sequence's forecast and alarms, on its training rows or on later ones."""

from dataclasses import dataclass, replace
from typing import Annotated, Any

from fastapi import Depends, Query, Request, Response

from emserve.errors import Conflict, InvalidRequest, NotFound, TooLarge
from emserve.limits import reserve_cells
from emserve_service.backend import Caller, CurrentCaller
from emserve_service.dashboard import forecasts
from emserve_service.dashboard.bad_rows import scorable
from emserve_service.dashboard.figures.loading import table_if_kept
from emserve_service.dashboard.forecasts import Readings
from emserve_service.dashboard.pages import detail_of, page_router, render
from emserve_service.dashboard.viewed import Addressed, Viewed, open_viewed
from emserve_service.data import stored_table

router = page_router()

DATASETS_OFFERED, MOST_STEPS = 100, 1000
THRESHOLDS = (0.01, 0.001, 0.0001, 0.00001, 0.000001)
REFUSALS = (InvalidRequest, NotFound, Conflict, TooLarge)


@dataclass(frozen=True)
class Choices:
    dataset_id: str = ""
    afresh: bool = False
    sequence: str = ""
    column: str = ""
    steps: Annotated[int, Query(ge=1, le=MOST_STEPS)] = 24
    threshold: Annotated[float, Query(gt=0, lt=1)] = 0.001

    @property
    def follows(self) -> bool | None:
        """Whether the rows carry on from the training rows. None for those themselves."""
        return not self.afresh if self.dataset_id else None


@router.get("/fits/{fit_id}/forecast")
def show_forecast(
    caller: CurrentCaller,
    request: Request,
    address: Addressed,
    asked: Annotated[Choices, Depends()],
    whole: bool = False,
) -> Response:
    viewed = open_viewed(caller, address)
    if not viewed.model.predictor.family.unit.is_ordered or viewed.spans_groups:
        raise InvalidRequest(
            "unsupported", "This needs a model of sequences and, if it has groups, one of them."
        )
    columns = forecasts.numeric_columns(viewed)
    column = asked.column if asked.column in columns else next(iter(columns), "")
    time_title = viewed.model.layout.time_column or "Step"
    shown: dict[str, Any] = dict.fromkeys(("readings", "refusal", "forecast", "no_forecast"))
    status = 200
    try:
        readings = shown["readings"] = _readings(caller, viewed, asked)
    except REFUSALS as error:
        shown["refusal"], status = detail_of(error), error.status
    else:
        shown |= _forecast(caller, viewed, asked, readings, column, time_title)
        if readings:
            alarms = shown["alarms"] = readings.alarms(asked.threshold)
            shown["alarm_chart"] = column and forecasts.alarm_chart(readings, alarms, column, time_title)
    datasets = caller.project.dataset_names(DATASETS_OFFERED)
    return render(
        request,
        "forecast.html",
        status,
        viewed=viewed,
        asked=asked,
        datasets={"": "The training rows"}
        | {each.id: each.name or each.id for each in datasets if each.id != viewed.fit.dataset_id},
        columns={name: name for name in columns},
        column=column,
        time_title=time_title,
        thresholds={
            each: f"1 in {1 / each:,.0f}" for each in sorted({*THRESHOLDS, asked.threshold}, reverse=True)
        },
        most_steps=MOST_STEPS,
        whole=whole,
        **shown,
    )


def _readings(caller: Caller, viewed: Viewed, asked: Choices) -> Readings | None:
    table = stored_table(caller, asked.dataset_id) if asked.dataset_id else table_if_kept(caller, viewed.fit)
    if table is None:
        return None
    reserve_cells("scoring", table.n_rows * viewed.model.row_width)
    if not asked.dataset_id:
        return forecasts.read_sequence(viewed, table, asked.sequence, None)
    good = scorable(table, [viewed.fitted.model], [], whole=False)
    readings = forecasts.read_sequence(viewed, good.table, asked.sequence, asked.follows)
    return replace(readings, rows=good.places[readings.rows], checked=good)


def _forecast(
    caller: Caller, viewed: Viewed, asked: Choices, readings: Readings | None, column: str, time_title: str
) -> dict[str, Any]:
    """A model with predictors needs their future values, so it has alarms here and no forecast."""
    try:
        found = forecasts.forecast_of(viewed, readings, asked.follows, asked.steps, caller.backend.limits)
    except REFUSALS as error:
        return {"no_forecast": detail_of(error)}
    chart = column and forecasts.forecast_chart(found, readings, column, time_title)
    return {"forecast": found, "forecast_chart": chart}
