"""Latent classes: their profiles over the levels of categories, and their densities over numbers."""

from dataclasses import replace

import numpy as np

from emserve_service.dashboard import charts
from emserve_service.dashboard.charts import Chart
from emserve_service.dashboard.figures.context import Figure, PlotContext
from emserve_service.dashboard.figures.densities import column_chart
from emserve_service.dashboard.levels import natural_order

COLUMNS_AT_ONCE, MOST_LEVELS = 8, 12


def draw(context: PlotContext) -> Figure:
    page = context.pick_page("Columns", len(context.variables), COLUMNS_AT_ONCE)
    shown = list(enumerate(context.variables))[page]
    levels = {variable.name: variable.levels for _, variable in shown if variable.levels is not None}
    drawn, notes = [], []
    if levels:
        notes.append("Each dot is the probability of a level within a class.")
    if len(levels) > 1 and all(len(each) == 2 for each in levels.values()):
        # The other level of each is its complement, so all the columns fit in one chart.
        cells = [(name, natural_order(each)[1]) for name, each in levels.items()]
        labels = [f"{name} = {levels[name][level]}" for name, level in cells]
        drawn.append(_profiles(context, "Class profiles", cells, labels))
    else:
        for name, each in levels.items():
            commonest = _commonest_levels(context, name)
            cells = [(name, level) for level in natural_order(each) if level in commonest]
            chart = _profiles(context, name, cells, [each[level] for _, level in cells])
            drawn.append(replace(chart, shows_title=True, is_small=len(shown) > 1))
        if any(len(each) > MOST_LEVELS for each in levels.values()):
            notes.append(f"A column shows its {MOST_LEVELS} commonest levels.")
    figure = Figure(drawn, " ".join(notes), context.legend)
    for j, variable in shown:
        if variable.levels is None:
            figure = figure.plus(*column_chart(context, j, is_small=len(shown) > 1))
    return replace(figure, caption=f"{figure.caption} {context.sample_note * (len(levels) < len(shown))}")


def _profiles(context: PlotContext, title: str, cells: list[tuple[str, int]], labels: list[str]) -> Chart:
    """A row for each (column, level) in `cells`."""
    distributions, traces = context.parameters["distributions"], []
    for k, class_name in enumerate(context.names):
        x = np.array([distributions[name]["probabilities"][k][level] for name, level in cells])
        y, ink = charts.staggered(len(cells), k, len(context.names)), context.colour(k)
        trace = charts.dots(x, y, ink, "%{meta[0]}<br>%{text}: %{x:.1%}", size=9, symbol=context.symbol(k))
        if len(dict(cells)) > 1:  # a profile runs across columns, not across the levels of one
            trace |= {"mode": "lines+markers", "line": {"color": charts.tint(ink, 0.45), "width": 1.5}}
        if context.intervals:
            intervals = context.intervals["distributions"]
            bounds = [intervals[name]["probabilities"][k][level] for name, level in cells]
            trace["error_x"] = charts.error_bars(x, bounds, ink)
        traces.append(trace | {"text": [*map(charts.wrapped, labels)], "meta": [charts.wrapped(class_name)]})
    layout = {
        "xaxis": charts.axis("Probability", range=[-0.04, 1.04], tickformat=".0%", dtick=0.5, tickangle=0),
        "yaxis": charts.named_axis("", labels, downwards=True),
    }
    return Chart(title, traces, layout, height=60 + charts.rows_height(labels, 28))


def _commonest_levels(context: PlotContext, name: str) -> set[int]:
    probabilities = context.parameters["distributions"][name]["probabilities"]
    shares = np.array(context.parameters["weights"]) @ np.array(probabilities)
    return set(np.argsort(-shares, kind="stable")[:MOST_LEVELS].tolist())
