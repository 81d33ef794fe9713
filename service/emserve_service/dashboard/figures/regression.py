"""Regressions: each component's line through the rows, and its coefficients."""

import numpy as np

from emserve.distributions.regression.registry import build_regression
from emserve.em.data import Rows
from emserve.numerics.arrays import Array, spread_over
from emserve_service.dashboard import charts
from emserve_service.dashboard.charts import Chart
from emserve_service.dashboard.figures.context import POINTS, Figure, PlotContext, title_of
from emserve_service.dashboard.figures.effects import pick_effect

MOST_TERMS, MOST_SUBJECTS = 24, 150
JITTER = 0.05


def draw(context: PlotContext) -> Figure:
    figure = Figure([], "", context.legend)
    if len(context.variables) > 1:
        figure = figure.plus(*_lines(context))
    if len(context.parameters["terms"]) != 2 or context.intervals:
        figure = figure.plus(coefficient_chart(context), "")
    return figure


def _lines(context: PlotContext) -> tuple[Chart, str]:
    rows, sample_note = _subjects(context) or (context.sample, context.sample_note)
    labels = context.labels(rows)
    response, distribution = len(context.variables) - 1, context.model["distribution"]
    effect = pick_effect(context, rows, "x", "Across", [*range(response)])
    regression = build_regression(distribution, context.variables, len(context.names))
    with np.errstate(all="ignore"):
        means = regression.mean_of(effect.linear(context.parameters["coefficients"]))
    x, y, heights = (
        context.positions(rows, effect.j),
        context.cells(rows, response),
        context.extent(rows, response),
    )
    notes = [
        f"Each {'large dot' if effect.is_categorical else 'line'} is a component's mean response.",
        effect.note,
    ]
    jitter = np.random.default_rng(0).uniform(
        -JITTER, JITTER, (2, len(rows))
    )  # or equal rows would show as one
    if effect.is_categorical:
        x = x + 4 * jitter[0]
    if distribution == "bernoulli":
        y, heights = y + jitter[1], [-0.1, 1.1]
        notes.append("Rows are spread a little around 0 and 1.")
    if rows.lengths is not None and labels is not None and not effect.is_categorical:
        traces = _trajectories(context, x, y, labels, rows.lengths)
        notes.append("Thin lines are subjects, in the colour of their likeliest component.")
    else:
        traces = context.scatter(x, y, labels)
    traces += effect.curves(context, means, ".4~g")
    title = title_of(context.variables[response])
    layout = {"xaxis": effect.axis, "yaxis": charts.axis(title, range=heights)}
    return Chart(f"{title} against {effect.title}", traces, layout, height=400), " ".join(
        [*notes, sample_note]
    )


def _subjects(context: PlotContext) -> tuple[Rows, str] | None:
    """Whole subjects from across the table, with about as many rows in all as any figure has."""
    if not context.family.unit.is_grouped or (source := context.groups) is None:
        return None
    count = len(source.lengths)
    chosen = spread_over(count, int(np.clip(POINTS * count / source.n_rows, 1, min(count, MOST_SUBJECTS))))
    starts, lengths = source.lengths.cumsum() - source.lengths, np.minimum(source.lengths, POINTS)
    places = np.concatenate([starts[unit] + np.arange(lengths[unit]) for unit in chosen])
    rows = source.rows(0, source.n_rows).select(places, lengths[chosen])
    note = f"A sample of {len(chosen):,} of {count:,} subjects. " * (len(chosen) < count)
    return rows, note + context.groups_note


def _trajectories(
    context: PlotContext, x: Array, y: Array, labels: Array, lengths: Array
) -> list[charts.PlotlyTrace]:
    subjects = np.arange(len(lengths)).repeat(lengths)
    order = np.lexsort((x, subjects))
    traces = []
    for k in range(len(context.names)):
        own = order[(labels[order] == k) & ~np.isnan(x + y)[order]]
        breaks = np.flatnonzero(np.diff(subjects[own])) + 1  # a NaN lifts the pen
        across, up = (np.insert(cells[own], breaks, np.nan) for cells in (x, y))
        ink = charts.tint(context.colour(k), 0.35)
        trace = charts.line(across, up, ink, "%{x:.7~g}, %{y:.7~g}", width=1)
        traces.append(trace | {"mode": "lines+markers", "marker": {"size": 3, "color": ink}})
    return traces


def coefficient_chart(context: PlotContext) -> Chart:
    page = context.pick_page("Terms", len(context.parameters["terms"]), MOST_TERMS)
    terms, traces = context.parameters["terms"][page], []
    for k, coefficients in enumerate(context.parameters["coefficients"]):
        x, ink = np.array(coefficients[page]), context.colour(k)
        y = charts.staggered(len(terms), k, len(context.names))
        trace = charts.dots(x, y, ink, "%{meta[0]}<br>%{text}: %{x:.4~g}", size=8, symbol=context.symbol(k))
        if context.intervals:
            trace["error_x"] = charts.error_bars(x, context.intervals["coefficients"][k][page], ink)
        traces.append(
            trace | {"meta": [charts.wrapped(context.names[k])], "text": [*map(charts.wrapped, terms)]}
        )
    layout = {
        "xaxis": charts.axis(
            "Coefficient" + (", with its 95% interval" if context.intervals else ""), zeroline=True
        ),
        "yaxis": charts.named_axis("", terms, downwards=True),
    }
    return Chart("Coefficients", traces, layout, height=90 + charts.rows_height(terms, 30))
