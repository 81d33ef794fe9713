"""Item response: how each item's answers depend on ability."""

from dataclasses import replace

import numpy as np
from scipy.special import expit

from emserve.numerics.arrays import Array
from emserve_service.dashboard import charts
from emserve_service.dashboard.charts import Chart, LegendEntry
from emserve_service.dashboard.figures.context import Figure, PlotContext

ITEMS_AT_ONCE = charts.N_COLOURS
ABILITY = np.linspace(-4, 4, 81)


def draw(context: PlotContext) -> Figure:
    parameters = context.aligned().parameters
    shown = range(len(context.variables))[context.pick_page("Items", len(context.variables), ITEMS_AT_ONCE)]
    names, levels = context.plan.layout.names, parameters["levels"]
    shares = {j: _level_shares(parameters["slopes"][j], parameters["intercepts"][j]) for j in shown}
    if all(len(each) == 2 for each in shares.values()):
        chart = _curves("Item curves", {f"{names[j]} = {levels[j][1]}": shares[j][1] for j in shown})
        return Figure(
            [chart], "The chance of each item's higher answer. A steeper curve tells more about ability."
        )
    drawn = [_curves(names[j], dict(zip(map(str, levels[j]), shares[j], strict=True))) for j in shown]
    small = [replace(chart, height=190, is_small=len(shown) > 1, shows_title=True) for chart in drawn]
    return Figure(small, "The chance of each answer to an item. Narrower curves tell more about ability.")


def _level_shares(slope: float, intercepts: list[float]) -> Array:
    """[levels, points], from P(answer above level c) = logistic(slope × θ + intercept_c)."""
    above = expit(slope * ABILITY + np.array([np.inf, *intercepts, -np.inf])[:, None])
    return above[:-1] - above[1:]


def _curves(title: str, curves: dict[str, Array]) -> Chart:
    tip = "%{meta[0]}<br>θ = %{x:.1f}: %{y:.1%}"
    traces = [
        charts.line(ABILITY, curve, charts.colour(place), tip) | {"meta": [charts.wrapped(label)]}
        for place, (label, curve) in enumerate(curves.items())
    ]
    layout = {
        "xaxis": charts.axis("Ability θ", range=ABILITY[[0, -1]]),
        "yaxis": charts.axis("Probability", range=[-0.04, 1.04], tickformat=".0%"),
    }
    legend = [LegendEntry(label, charts.colour(place), "━") for place, label in enumerate(curves)]
    return Chart(title, traces, layout, legend, height=380)
