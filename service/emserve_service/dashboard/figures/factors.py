"""Factor analysis: the loadings, and the rows' scores."""

from dataclasses import replace

import numpy as np

from emserve_service.dashboard import charts
from emserve_service.dashboard.charts import Chart
from emserve_service.dashboard.figures.context import Figure, PlotContext, title_of

COLUMNS_AT_ONCE, MOST_FACTORS = 30, 32


def draw(context: PlotContext) -> Figure:
    context = context.aligned()
    loadings = np.array(context.parameters["loadings"])
    # Divided by each column's standard deviation under the model, a loading is a correlation with the factor.
    loadings /= np.sqrt((loadings**2).sum(axis=1) + context.parameters["noise_variances"])[:, None]
    page = context.pick_page("Columns", len(loadings), COLUMNS_AT_ONCE)
    columns = [title_of(variable) for variable in context.variables[page]]
    factors = [str(k) for k in range(min(loadings.shape[1], MOST_FACTORS))]
    heat = charts.heatmap(
        "Loadings", loadings[page, : len(factors)], ("", columns), ("Factor", factors), True
    )
    drawn = [replace(heat, height=max(heat.height, 220))]
    if len(factors) > 1 and (scores := context.infer(context.sample).get("scores")) is not None:
        across, up = (
            context.pick("x", "Across", context.names),
            context.pick("y", "Up", context.names, default=1),
        )
        layout = {
            "xaxis": charts.axis(context.names[across], zeroline=True),
            "yaxis": charts.axis(context.names[up], zeroline=True),
        }
        traces = context.scatter(scores[:, across], scores[:, up], None)
        drawn.append(Chart("Scores", traces, layout, height=260, shows_title=True))
    return Figure(drawn, f"Loadings are shown as correlations of column and factor. {context.sample_note}")
