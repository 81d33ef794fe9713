"""Rows as points under each component's ellipses, or one column as a histogram under the densities."""

from typing import Any

import numpy as np

from emserve.numerics.arrays import Array
from emserve_service.dashboard import charts
from emserve_service.dashboard.charts import Chart
from emserve_service.dashboard.pictures.densities import density_chart
from emserve_service.dashboard.pictures.scene import Picture, Scene, title_of
from emserve_service.dashboard.wording import shorten

COVERAGES = (0.5, 0.95)
_ANGLES = np.linspace(0, 2 * np.pi, 65)


def draw(scene: Scene) -> Picture:
    titles = [title_of(variable) for variable in scene.variables]
    across = scene.pick("x", "Across", titles)
    up = scene.pick("y", "Up", [*titles, "(density)"], default=1) if len(titles) > 1 else across
    if up in (across, len(titles)):
        chart = density_chart(scene, across, _marginal(scene, across))
        return Picture(
            [chart],
            f"Bars are the data, and the dotted line is the mixture. {scene.sample_note}",
            scene.legend,
        )

    rows, pair = scene.sample, [across, up]
    x, y = (scene.cells(rows, j) for j in pair)
    labels = scene.infer(rows).get("label") if scene.family.unit == "row" else None
    traces, notes = scene.scatter(x, y, labels), []
    if (spreads := _spreads(scene.parameters, pair)) is not None:
        traces += _components(scene, pair, spreads)
        notes.append("Ellipses hold 50% and 95% of each component.")
        if scene.intervals:
            notes.append("Bars are 95% intervals of the means.")
    if n_hidden := int(np.isnan(x + y).sum()):
        notes.append(f"Not drawn, for a missing cell: {n_hidden:,}.")
    layout = {
        name: charts.axis(titles[j], range=scene.extent(rows, j))
        for name, j in zip(("xaxis", "yaxis"), pair, strict=True)
    }
    chart = Chart(f"{titles[up]} against {titles[across]}", traces, layout, height=400)
    return Picture([chart], " ".join([*notes, scene.sample_note]), scene.legend)


def _spreads(parameters: dict[str, Any], places: list[int]) -> Array | None:
    """[K, p, p] the covariances or scales of p columns, if the family has any."""
    if "means" not in parameters or not parameters.keys() & {"variances", "scales"}:
        return None
    if matrices := parameters.get("covariances") or parameters.get("scales"):
        return np.array([[[matrix[i][j] for j in places] for i in places] for matrix in matrices])
    return np.array([np.diag([variances[j] for j in places]) for variances in parameters["variances"]])


def _marginal(scene: Scene, j: int) -> dict[str, Any] | None:
    parameters = scene.parameters
    if (spreads := _spreads(parameters, [j])) is None or "weights" not in parameters:
        return None
    mean = [means[j] for means in parameters["means"]]
    if freedom := parameters.get("degrees_of_freedom"):
        return {"type": "student_t", "mean": mean, "scale": spreads[:, 0, 0], "freedom": freedom}
    return {"type": "gaussian", "mean": mean, "variance": spreads[:, 0, 0]}


def ellipse(mean: Array, spread: Array, coverage: float, freedom: float | None = None) -> Array:
    """[2, points]. In two dimensions, P(r² > c) is exp(−c/2) for a Gaussian and (1 + c/ν)^(−ν/2) for a t."""
    c = -2 * np.log1p(-coverage)
    if freedom is not None:
        c = freedom * np.expm1(c / freedom)
    # Through the correlation, which is exact however unlike the two columns' units are.
    scales = np.sqrt(np.diag(spread))
    phase = np.arccos(np.clip(spread[0, 1] / scales.prod(), -1, 1))
    return mean[:, None] + np.sqrt(c) * scales[:, None] * np.cos([_ANGLES, _ANGLES - phase])


def _components(scene: Scene, pair: list[int], spreads: Array) -> list[charts.Trace]:
    means = np.array(scene.parameters["means"])[:, pair]
    freedoms = scene.parameters.get("degrees_of_freedom") or [None] * len(means)
    outlines, centres = [], []
    for k, (mean, spread, freedom) in enumerate(zip(means, spreads, freedoms, strict=True)):
        ink = charts.colour(k)
        for coverage, width in zip(COVERAGES, (2, 1), strict=True):
            x, y = ellipse(mean, spread, coverage, freedom)
            outlines.append(
                charts.line(x, y, ink, width=width) | {"fill": "toself", "fillcolor": charts.tint(ink, 0.07)}
            )
        rim = {"color": charts.INK, "width": 1.5}
        tip = "Mean of %{meta[0]}<br>%{x:.5~g}, %{y:.5~g}"
        centre = charts.dots(mean[:1], mean[1:], ink, tip, size=9, symbol=charts.symbol(k), line=rim)
        centre["meta"] = [shorten(scene.names[k], 60)]
        if scene.intervals:
            for name, j, estimate in zip(("error_x", "error_y"), pair, mean, strict=True):
                centre[name] = charts.error_bars(estimate, [scene.intervals["means"][k][j]], charts.INK)
        centres.append(centre)
    return outlines + centres
