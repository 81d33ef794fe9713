"""Sequences: a series coloured by its hidden state, or smoothed with a band."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from emserve.blocks.groups import GroupedSource
from emserve.em.data import Rows
from emserve.numerics.arrays import Array
from emserve.specs.encoding import Encoder
from emserve.tables.cells import is_time
from emserve.tables.table import MemoryTable
from emserve_service.dashboard import charts
from emserve_service.dashboard.charts import ACCENT, FAINT, MUTED, Chart, LegendEntry
from emserve_service.dashboard.figures.context import POINTS, Figure, PlotContext, title_of

HEAD_ROWS, MOST_SEQUENCES, MOST_LEVELS, MOST_STATES = 20_000, 100, 40, 32
Z_95 = 1.959964


@dataclass(frozen=True)
class Window:
    """One column over a window of one sequence."""

    rows: Rows
    j: int
    times: Array
    layout: dict[str, Any]
    note: str


def draw_states(context: PlotContext) -> Figure:
    states = [str(k) for k in range(min(len(context.names), MOST_STATES))]
    transitions = np.array(context.parameters["transitions"])[: len(states), : len(states)]
    matrix = charts.heatmap("Transition matrix", transitions, ("From state", states), ("To state", states))
    if (window := _window(context)) is None:
        return Figure([matrix], context.sample_note)
    y, labels = context.cells(window.rows, window.j), context.infer(window.rows).get("label")
    traces = [charts.line(window.times, y, FAINT, width=1)]
    for k, name in enumerate(context.names if labels is not None else ()):
        tip, size = "%{meta[0]}<br>%{x}: %{y:.7~g}", 6 if len(y) < 400 else 4
        here = labels == k
        trace = charts.dots(
            window.times[here], y[here], context.colour(k), tip, size=size, symbol=context.symbol(k)
        )
        traces.append(trace | {"meta": [charts.wrapped(name)]})
    series = Chart(title_of(context.variables[window.j]), traces, window.layout, height=280)
    return Figure(
        [series, matrix],
        f"Colours follow the likeliest path of states through the steps shown. {window.note}",
        context.legend,
    )


def draw_smoothed(context: PlotContext) -> Figure:
    if (window := _window(context)) is None:
        return Figure([], "The data set has been deleted, so there is no series to smooth.")
    times, fields, tip = window.times, context.infer(window.rows), "%{x}: %{y:.7~g}"
    traces = [
        charts.dots(
            times, context.cells(window.rows, window.j), MUTED, tip, size=5 if len(times) < 400 else 3
        )
    ]
    if "smoothed" in fields:
        mean, reach = fields["smoothed"][:, window.j], Z_95 * fields["smoothed_sd"][:, window.j]
        band = {"fill": "tonexty", "fillcolor": charts.tint(ACCENT, 0.22)}
        traces += [
            charts.line(times, mean - reach, ACCENT, width=0),
            charts.line(times, mean + reach, ACCENT, width=0) | band,
            charts.line(times, mean, ACCENT, "Smoothed<br>" + tip),
        ]
    legend = [
        LegendEntry("Observed", MUTED),
        LegendEntry("Smoothed", ACCENT, "━"),
        LegendEntry("95% band", "var(--gap)", "■"),
    ]
    series = Chart(title_of(context.variables[window.j]), traces, window.layout, height=400)
    return Figure([series], f"The signal without its noise, given all the steps shown. {window.note}", legend)


def _window(context: PlotContext) -> Window | None:
    """A random sample would break sequences up, so this reads the head of the table."""
    if context.table is None:
        return None
    layout = context.plan.layout
    head = context.table.read([*layout.inputs(training=True), *layout.keys], 0, HEAD_ROWS)
    source = GroupedSource(MemoryTable(head), Encoder(layout, training=True), "sequence", None)
    j = context.pick("y", "Column", [title_of(variable) for variable in context.variables])
    unit = context.pick(
        "sequence", "Sequence", [str(name) for name in source.names[:MOST_SEQUENCES].to_pylist()]
    )
    start, length = int(source.lengths[:unit].sum()), int(source.lengths[unit])
    steps = np.arange(length)[context.pick_page("Steps", length, POINTS)]
    rows = source.rows(start, start + length).select(steps, np.array([len(steps)]))

    times, across = steps + 1, charts.axis("Step")
    if layout.time_column is not None:
        cells = head[layout.time_column].take(pa.array(source.input_rows[start + steps]))
        times, across = _times(cells), charts.axis(layout.time_column)
    variable = context.variables[j]
    up = charts.axis(title_of(variable), range=context.extent(rows, j))
    if variable.levels is not None and len(variable.levels) <= MOST_LEVELS:
        up = charts.named_axis(variable.name, variable.levels)
    note = f"They come from the table's first {HEAD_ROWS:,} rows." if context.table.n_rows > HEAD_ROWS else ""
    return Window(rows, j, times, {"xaxis": across, "yaxis": up}, note)


def _times(cells: pa.ChunkedArray) -> Array:
    return np.array((cells.cast(pa.string()) if is_time(cells.type) else cells).to_pylist(), dtype=object)
