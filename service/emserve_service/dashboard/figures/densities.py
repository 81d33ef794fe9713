"""One column's histogram, under each component's share of the density."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.special import gammaln, xlogy

from emserve.numerics.arrays import Array
from emserve_service.dashboard import charts
from emserve_service.dashboard.charts import Chart
from emserve_service.dashboard.figures.context import PlotContext, title_of
from emserve_service.dashboard.formatting import shorten

CURVE_POINTS, MOST_BINS = 200, 40


def _gaussian(x: Array, mean: Array, variance: Array) -> Array:
    return -0.5 * (np.log(2 * np.pi * variance) + (x - mean) ** 2 / variance)


def _student_t(x: Array, mean: Array, scale: Array, df: Array) -> Array:
    constant = gammaln((df + 1) / 2) - gammaln(df / 2) - 0.5 * np.log(np.pi * df * scale)
    return constant - (df + 1) / 2 * np.log1p((x - mean) ** 2 / (df * scale))


# Of x [points] and parameters [K, 1], by the parameters' public names.
LOG_DENSITIES: dict[str, Callable[..., Array]] = {
    "gaussian": _gaussian,
    "student_t": _student_t,
    "poisson": lambda x, rate: xlogy(x, rate) - rate - gammaln(x + 1),
    "exponential": lambda x, rate: np.log(rate) - rate * x,
    "gamma": lambda x, shape, rate: shape * np.log(rate) + xlogy(shape - 1, x) - rate * x - gammaln(shape),
    "lognormal": lambda x, log_mean, log_variance: _gaussian(
        x, log_mean, log_variance
    ),  # its cells come as logs
}


def density_chart(
    context: PlotContext, j: int, distribution: dict[str, Any] | None, is_small: bool = False
) -> Chart:
    """`distribution` has a "type" and that type's parameters, each [K]."""
    variable, rows = context.variables[j], context.sample
    low, high = context.extent(rows, j)
    is_count = distribution is not None and distribution["type"] == "poisson"
    x = np.linspace(low if variable.domain == "real" else max(low, 0), high, CURVE_POINTS)
    x = np.unique(x.round()) if is_count else x
    cells = context.cells(rows, j)
    seen = ~np.isnan(cells)

    traces, top = [], 0.0
    if seen.any():
        edges = _edges(cells[seen], 1.0 if is_count else 0.0 if variable.transform else variable.step)
        heights = np.histogram(cells[seen], edges, weights=rows.weights[seen], density=True)[0]
        bars = {
            "type": "bar",
            "x": (edges[:-1] + edges[1:]) / 2,
            "y": heights,
            "width": 0.94 * np.diff(edges),
        }
        traces.append(bars | {"marker": {"color": charts.tint(charts.FAINT, 0.55)}} | charts.hover(None))
        top, low, high = heights.max(), min(low, edges[0]), max(high, edges[-1])
    if distribution:
        fields = {name: np.array(value)[:, None] for name, value in distribution.items() if name != "type"}
        with np.errstate(all="ignore"):
            curves = np.exp(LOG_DENSITIES[distribution["type"]](x, **fields))
        curves = (
            np.where(np.isfinite(curves), curves, np.nan) * np.array(context.parameters["weights"])[:, None]
        )
        for k, curve in enumerate(curves):
            filled = {"fill": "tozeroy", "fillcolor": charts.tint(charts.colour(k), 0.14)}
            trace = charts.line(x, curve, charts.colour(k), "%{meta[0]}<br>%{x:.4~g}: %{y:.3~g}")
            traces.append(trace | filled | {"meta": [shorten(context.names[k], 60)]})
        total = curves.sum(axis=0)
        traces.append(charts.line(x, total, charts.INK, width=1.25, dash="dot"))
        top = min(
            max(top, np.nan_to_num(total).max()), 2 * top or np.inf
        )  # a spike must not flatten the rest
    layout = {
        "xaxis": charts.axis(title_of(variable), range=[low, high]),
        "yaxis": charts.axis("Probability" if is_count else "Density", range=[0, 1.08 * top or 1]),
    }
    chart = Chart(title_of(variable), traces, layout, height=400)
    return replace(chart, height=220, is_small=True) if is_small else chart


def _edges(cells: Array, step: float) -> Array:
    """Bins hold a whole number of the steps in which values were recorded, or their heights would alternate."""
    n_bins = int(np.clip(1.5 * np.sqrt(len(cells)), 16, MOST_BINS))
    width = np.ptp(cells) / n_bins or max(abs(cells[0]), 1.0)
    if 0 < np.ptp(cells) < MOST_BINS * step:
        width = step
    elif step > 0:
        width = np.ceil(width / step) * step
    return cells.min() - step / 2 + width * np.arange((np.ptp(cells) + step / 2) // width + 2)
