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
from emserve_service.dashboard.charts import ACCENT, FAINT, MUTED, Chart, Key
from emserve_service.dashboard.pictures.scene import POINTS, Picture, Scene, title_of

HEAD_ROWS, MOST_SEQUENCES, MOST_LEVELS, MOST_STATES = 20_000, 100, 40, 32
Z_95 = 1.959964


@dataclass(frozen=True)
class Stretch:
    """One column over a stretch of one sequence."""

    rows: Rows
    j: int
    times: Array
    layout: dict[str, Any]
    note: str


def draw_states(scene: Scene) -> Picture:
    states = [str(k) for k in range(min(len(scene.names), MOST_STATES))]
    transitions = np.array(scene.parameters["transitions"])[: len(states), : len(states)]
    matrix = charts.heatmap("Transition matrix", transitions, ("From state", states), ("To state", states))
    if (stretch := _stretch(scene)) is None:
        return Picture([matrix], scene.sample_note)
    y, labels = scene.cells(stretch.rows, stretch.j), scene.infer(stretch.rows).get("label")
    traces = [charts.line(stretch.times, y, FAINT, width=1)]
    for k, name in enumerate(scene.names if labels is not None else ()):
        tip, size = "%{meta[0]}<br>%{x}: %{y:.5~g}", 6 if len(y) < 400 else 4
        here = labels == k
        trace = charts.dots(
            stretch.times[here], y[here], charts.colour(k), tip, size=size, symbol=charts.symbol(k)
        )
        traces.append(trace | {"meta": [name]})
    series = Chart(title_of(scene.variables[stretch.j]), traces, stretch.layout, height=280)
    return Picture(
        [series, matrix],
        f"Colours follow the likeliest path of states through the steps shown. {stretch.note}",
        scene.legend,
    )


def draw_smoothed(scene: Scene) -> Picture:
    if (stretch := _stretch(scene)) is None:
        return Picture([], "The data set has been deleted, so there is no series to smooth.")
    times, fields, tip = stretch.times, scene.infer(stretch.rows), "%{x}: %{y:.5~g}"
    traces = [
        charts.dots(
            times, scene.cells(stretch.rows, stretch.j), MUTED, tip, size=5 if len(times) < 400 else 3
        )
    ]
    if "smoothed" in fields:
        mean, reach = fields["smoothed"][:, stretch.j], Z_95 * fields["smoothed_sd"][:, stretch.j]
        band = {"fill": "tonexty", "fillcolor": charts.tint(ACCENT, 0.22)}
        traces += [
            charts.line(times, mean - reach, ACCENT, width=0),
            charts.line(times, mean + reach, ACCENT, width=0) | band,
            charts.line(times, mean, ACCENT, "Smoothed<br>" + tip),
        ]
    legend = [Key("Observed", MUTED), Key("Smoothed", ACCENT, "━"), Key("95% band", "var(--gap)", "■")]
    series = Chart(title_of(scene.variables[stretch.j]), traces, stretch.layout, height=400)
    return Picture(
        [series], f"The signal without its noise, given all the steps shown. {stretch.note}", legend
    )


def _stretch(scene: Scene) -> Stretch | None:
    """A random sample would break sequences up, so this reads the head of the table."""
    if scene.table is None:
        return None
    layout = scene.plan.layout
    head = scene.table.read([*layout.inputs(training=True), *layout.keys], 0, HEAD_ROWS)
    source = GroupedSource(MemoryTable(head), Encoder(layout, training=True), "sequence", None)
    j = scene.pick("y", "Column", [title_of(variable) for variable in scene.variables])
    unit = scene.pick(
        "sequence", "Sequence", [str(name) for name in source.names[:MOST_SEQUENCES].to_pylist()]
    )
    start, length = int(source.lengths[:unit].sum()), int(source.lengths[unit])
    steps = np.arange(length)[scene.pick_page("Steps", length, POINTS)]
    rows = source.rows(start, start + length).select(steps, np.array([len(steps)]))

    times, across = steps + 1, charts.axis("Step")
    if layout.time_column is not None:
        cells = head[layout.time_column].take(pa.array(source.input_rows[start + steps]))
        times, across = _times(cells), charts.axis(layout.time_column)
    variable = scene.variables[j]
    up = charts.axis(title_of(variable), range=scene.extent(rows, j))
    if variable.levels is not None and len(variable.levels) <= MOST_LEVELS:
        up = charts.named_axis(variable.name, variable.levels)
    note = f"They come from the table's first {HEAD_ROWS:,} rows." if scene.table.n_rows > HEAD_ROWS else ""
    return Stretch(rows, j, times, {"xaxis": across, "yaxis": up}, note)


def _times(cells: pa.ChunkedArray) -> Array:
    return np.array((cells.cast(pa.string()) if is_time(cells.type) else cells).to_pylist(), dtype=object)
