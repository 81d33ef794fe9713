"""One column's histogram, under each component's share of the density."""

from dataclasses import replace

import numpy as np

from emserve.em.data import Rows
from emserve.numerics.arrays import Array
from emserve_service.dashboard import charts
from emserve_service.dashboard.charts import Chart
from emserve_service.dashboard.figures.context import PlotContext, title_of

CURVE_POINTS, MOST_BINS = 200, 40


def density_chart(context: PlotContext, j: int, is_small: bool = False) -> Chart:
    variable, rows = context.variables[j], context.sample
    low, high = context.extent(rows, j)
    is_count = variable.domain in ("count", "binary")
    is_signed = variable.domain == "real" or variable.transform
    x = np.linspace(low if is_signed else max(low, 0), high, CURVE_POINTS)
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
    if (curves := _component_densities(context, j, x)) is not None:
        for k, curve in enumerate(curves):
            filled = {"fill": "tozeroy", "fillcolor": charts.tint(context.colour(k), 0.14)}
            trace = charts.line(x, curve, context.colour(k), "%{meta[0]}<br>%{x:.7~g}: %{y:.3~g}")
            traces.append(trace | filled | {"meta": [charts.wrapped(context.names[k])]})
        total = curves.sum(axis=0)
        traces.append(charts.line(x, total, charts.INK, width=1.25, dash="dot"))
        # Capped at twice the tallest bar, so that a collapsed component does not flatten the rest.
        top = min(max(top, np.nan_to_num(total).max()), 2 * top or np.inf)
    layout = {
        "xaxis": charts.axis(title_of(variable), range=[low, high]),
        "yaxis": charts.axis("Probability" if is_count else "Density", range=[0, 1.08 * top or 1]),
    }
    chart = Chart(title_of(variable), traces, layout, height=400)
    return replace(chart, height=220, is_small=True) if is_small else chart


def _component_densities(context: PlotContext, j: int, x: Array) -> Array | None:
    """[K, points] π_k f_k(x) = P(k | x) p(x), from rows in which only column j is seen. None if no mixture."""
    if context.family.unit != "row":
        return None
    values = np.full((len(context.variables), len(x)), np.nan)
    values[j] = x - context.variables[j].centre
    fields = context.infer(Rows(values, np.ones(len(x))))
    if "probabilities" not in fields:
        return None
    with np.errstate(all="ignore"):
        curves = fields["probabilities"].T * np.exp(fields["log_density"])
    return np.where(np.isfinite(curves), curves, np.nan)


def _edges(cells: Array, step: float) -> Array:
    """Bins hold a whole number of the steps in which values were recorded, or their heights would alternate."""
    n_bins = int(np.clip(1.5 * np.sqrt(len(cells)), 16, MOST_BINS))
    width = np.ptp(cells) / n_bins or max(abs(cells[0]), 1.0)
    if 0 < np.ptp(cells) < MOST_BINS * step:
        width = step
    elif step > 0:
        width = np.ceil(width / step) * step
    return cells.min() - step / 2 + width * np.arange((np.ptp(cells) + step / 2) // width + 2)
