"""The steps that follow each sequence's last state, in the data's own units."""

from collections.abc import Callable
from typing import Any

import numpy as np

from emserve.limits import CELL_BYTES, Limits, reserve
from emserve.model.sequences import Forecast, SequenceFamily
from emserve.numerics import arrays
from emserve.numerics.arrays import Array
from emserve.prediction.continuation import FinalStates
from emserve.prediction.future import future_rows
from emserve.prediction.gaps import after_gaps
from emserve.prediction.predictor import Predictor, modelled
from emserve.specs.layout import Layout
from emserve.specs.times import written_times
from emserve.tables.table import Table


def forecast_sequences(
    predictor: Predictor,
    layout: Layout,
    ends: FinalStates,
    steps: int,
    coverage: float,
    future: Table | None,
    reply_limits: Limits | None,
) -> dict[str, Any]:
    """For a reply within `reply_limits`, the sequences come as an iterator, with arrays in place of lists."""
    family, parameters = predictor.family, predictor.parameters
    assert isinstance(family, SequenceFamily)
    names, carried = ends.names, ends.states
    hint = "Ask for fewer steps, or send only some sequences as data"
    Limits().enforce("max_reply_rows", steps * len(names), "The number of steps over all sequences", hint)
    times, distances = _rows_ahead(layout, ends.last_times, steps)
    # An hour that comes again takes the seasons back, so the forecast begins that much earlier.
    n_back = np.minimum(distances.min(axis=1) - 1, 0)
    carried = after_gaps(predictor, carried, n_back)
    places = distances - n_back[:, None] - 1
    ahead = future_rows(family, layout, future, names, steps, times)
    with np.errstate(all="ignore"):
        if reply_limits:
            first = ahead and ahead.select(slice(1))
            step = family.forecast(parameters, arrays.take(carried, slice(1)), 1, coverage, first)
            figures = [step.mean, step.median, step.lower, step.upper, step.probabilities]
            figures += (step.level_probabilities or {}).values()
            n_cells = steps * len(names) * sum(each.size for each in figures if each is not None)
            reply_limits.enforce("max_reply_cells", n_cells, "The number of figures in this forecast", hint)
            reserve("reply", CELL_BYTES * n_cells)
        forecast = family.forecast(parameters, carried, int(places.max()) + 1, coverage, ahead)
    sequences = (
        {
            "sequence": name,
            "times": None if (own := times[place]) is None else written_times(own, layout),
            **_sequence_forecast(
                layout, forecast, (place, places[place]), np.asarray if reply_limits else _lists
            ),
        }
        for place, name in enumerate(names)
    )
    return {
        "columns": [variable.name for variable in modelled(layout)],
        "coverage": coverage,
        "sequences": sequences if reply_limits else list(sequences),
    }


def _rows_ahead(
    layout: Layout, last_times: list[float | None], count: int
) -> tuple[list[Array | None], Array]:
    """The times [count] for each sequence that has a last time on a regular clock, and the steps [sequences, count]."""
    plain = np.tile(np.arange(1, count + 1), (len(last_times), 1))
    if (frequency := layout.frequency) is None:
        return [None] * len(last_times), plain
    is_known = np.array([time is not None for time in last_times])
    ahead, distances = frequency.next_rows(np.array([time or 0 for time in last_times]), count)
    times = [own if known else None for known, own in zip(is_known, ahead, strict=True)]
    return times, np.where(is_known[:, None], distances, plain)


def _lists(values: Array) -> list[Any]:
    return np.where(np.isfinite(values), values.astype(object), None).tolist()  # type: ignore[call-overload]


@np.errstate(all="ignore")
def _sequence_forecast(
    layout: Layout, forecast: Forecast, place: tuple[int, Array], listed: Callable[[Array], Any]
) -> dict[str, Any]:
    """`place` is the sequence's, and those of its rows among the forecast's steps."""
    reply: dict[str, Any] = {}
    for name in ("mean", "median", "lower", "upper"):
        values = getattr(forecast, name)[place]
        values = np.stack(
            [v.restore(column) for v, column in zip(modelled(layout), values.T, strict=True)], axis=1
        )
        reply[name] = listed(values)
    if forecast.probabilities is not None:
        reply["probabilities"] = listed(forecast.probabilities[place])
    if by_variable := forecast.level_probabilities:
        reply["level_probabilities"] = {
            variable.name: dict(
                zip(variable.levels, listed(by_variable[variable.name][place].T), strict=True)
            )
            for variable in modelled(layout)
            if variable.levels is not None
        }
    return reply
