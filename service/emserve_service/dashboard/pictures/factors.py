"""Factor analysis: the loadings, and the rows' scores."""

from dataclasses import replace

import numpy as np

from emserve_service.dashboard import charts
from emserve_service.dashboard.charts import Chart
from emserve_service.dashboard.pictures.scene import Picture, Scene, title_of

COLUMNS_AT_ONCE, MOST_FACTORS = 30, 32


def draw(scene: Scene) -> Picture:
    loadings = np.array(scene.parameters["loadings"])
    # Divided by each column's standard deviation under the model, a loading is a correlation with the factor.
    loadings /= np.sqrt((loadings**2).sum(axis=1) + scene.parameters["noise_variances"])[:, None]
    page = scene.pick_page("Columns", len(loadings), COLUMNS_AT_ONCE)
    columns = [title_of(variable) for variable in scene.variables[page]]
    factors = [str(k) for k in range(min(loadings.shape[1], MOST_FACTORS))]
    heat = charts.heatmap(
        "Loadings", loadings[page, : len(factors)], ("", columns), ("Factor", factors), True
    )
    drawn = [replace(heat, height=max(heat.height, 220))]
    if len(factors) > 1 and (scores := scene.infer(scene.sample).get("scores")) is not None:
        across, up = scene.pick("x", "Across", scene.names), scene.pick("y", "Up", scene.names, default=1)
        layout = {
            "xaxis": charts.axis(scene.names[across], zeroline=True),
            "yaxis": charts.axis(scene.names[up], zeroline=True),
        }
        traces = scene.scatter(scores[:, across], scores[:, up], None)
        drawn.append(Chart("Scores", traces, layout, height=260, shows_title=True))
    return Picture(drawn, f"Loadings are shown as correlations of column and factor. {scene.sample_note}")
