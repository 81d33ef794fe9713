"""A multinomial mixture: the columns that mark each component, such as a topic's words."""

import numpy as np
from scipy.special import rel_entr

from emserve_service.dashboard import charts
from emserve_service.dashboard.charts import Chart
from emserve_service.dashboard.figures.context import Figure, PlotContext

COMPONENTS_AT_ONCE, COLUMNS_SHOWN = 6, 10


def draw(context: PlotContext) -> Figure:
    probabilities = np.array(context.parameters["probabilities"])
    overall, drawn = context.parameters["weights"] @ probabilities, []
    for k in range(len(probabilities))[
        context.pick_page("Components", len(probabilities), COMPONENTS_AT_ONCE)
    ]:
        own = probabilities[k]
        # Each column's term of the component's KL divergence from all the data. With K = 1 those are all 0.
        shown = np.lexsort((-own, -rel_entr(own, overall).round(12)))[:COLUMNS_SHOWN]
        names, y = [context.variables[j].name for j in shown], np.arange(len(shown))
        named = {"text": [*map(charts.wrapped, names)]}
        bars = {"type": "bar", "orientation": "h", "x": own[shown], "y": y, "textposition": "none"}
        traces = [
            bars | named | {"marker": {"color": context.colour(k)}} | charts.hover("%{text}: %{x:.2%}"),
            charts.dots(overall[shown], y, charts.INK, "%{text}, in all the data: %{x:.2%}") | named,
        ]
        layout = {
            "xaxis": charts.axis("Share of the counts", tickformat="~%", rangemode="tozero"),
            "yaxis": charts.named_axis("", names, downwards=True),
        }
        height = 60 + charts.rows_height(names, 18)
        drawn.append(Chart(context.names[k], traces, layout, height=height, is_small=True, shows_title=True))
    return Figure(
        drawn,
        "Bars are a component's shares, the most over-represented first. Dots are those of all the data.",
    )
