"""Latent classes: their profiles over the levels of categories, and their densities over numbers."""

from typing import Any

import numpy as np

from emserve_service.dashboard import charts
from emserve_service.dashboard.charts import Chart
from emserve_service.dashboard.figures.context import Figure, PlotContext
from emserve_service.dashboard.figures.densities import density_chart
from emserve_service.dashboard.formatting import shorten

COLUMNS_AT_ONCE, MOST_LEVELS = 8, 6


def draw(context: PlotContext) -> Figure:
    page = context.pick_page("Columns", len(context.variables), COLUMNS_AT_ONCE)
    distributions = context.parameters["distributions"]
    shown = list(enumerate(context.variables))[page]
    categorical = [variable.name for _, variable in shown if variable.levels is not None]
    drawn, notes = [], []
    if categorical:
        drawn.append(_profiles(context, {name: distributions[name] for name in categorical}))
        notes.append("Each dot is the probability of a level within a class.")
        if any(len(distributions[name]["levels"]) > MOST_LEVELS for name in categorical):
            notes.append(f"A column shows its {MOST_LEVELS} commonest levels.")
    if numeric := [(j, variable.name) for j, variable in shown if variable.levels is None]:
        drawn += [
            density_chart(context, j, distributions[name], is_small=len(shown) > 1) for j, name in numeric
        ]
        notes += ["Bars are the data, and the dotted line is the mixture.", context.sample_note]
    return Figure(drawn, " ".join(notes), context.legend)


def _profiles(context: PlotContext, distributions: dict[str, Any]) -> Chart:
    rows = [(name, level) for name, each in distributions.items() for level in _levels_shown(context, each)]
    labels = [f"{shorten(name, 12)} = {distributions[name]['levels'][level]}" for name, level in rows]
    tips = [
        f"{shorten(name, 40)} = {shorten(distributions[name]['levels'][level], 40)}" for name, level in rows
    ]
    traces = []
    for k, title in enumerate(context.names):
        x = np.array([distributions[name]["probabilities"][k][level] for name, level in rows])
        y = charts.staggered(len(rows), k, len(context.names))
        trace = charts.dots(
            x, y, charts.colour(k), "%{meta[0]}<br>%{text}: %{x:.1%}", size=9, symbol=charts.symbol(k)
        )
        if len(rows) == len(distributions):  # a line through the levels of one column would mean nothing
            trace |= {
                "mode": "lines+markers",
                "line": {"color": charts.tint(charts.colour(k), 0.45), "width": 1.5},
            }
        if context.intervals:
            bounds = [
                context.intervals["distributions"][name]["probabilities"][k][level] for name, level in rows
            ]
            trace["error_x"] = charts.error_bars(x, bounds, charts.colour(k))
        traces.append(trace | {"text": tips, "meta": [shorten(title, 60)]})
    layout = {
        "xaxis": charts.axis("Probability within the class", range=[-0.03, 1.03], tickformat=".0%"),
        "yaxis": charts.named_axis("", labels, downwards=True),
    }
    return Chart("Class profiles", traces, layout, height=70 + len(rows) * (36 if len(rows) < 12 else 22))


def _levels_shown(context: PlotContext, distribution: dict[str, Any]) -> list[int]:
    """The commonest levels. Of two, only the second is shown, as the first is its complement."""
    if len(distribution["levels"]) == 2:
        return [1]
    shares = np.array(context.parameters["weights"]) @ np.array(distribution["probabilities"])
    return sorted(np.argsort(-shares, kind="stable")[:MOST_LEVELS].tolist())
