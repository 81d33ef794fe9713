"""A regression mixture: each component's line through the rows, and its coefficients."""

import numpy as np
from scipy.special import expit

from emserve_service.dashboard import charts
from emserve_service.dashboard.charts import Chart
from emserve_service.dashboard.figures.context import Figure, PlotContext, title_of

MOST_TERMS = 24
JITTER = 0.05
_INVERSE_LINKS = {"gaussian": np.positive, "poisson": np.exp, "negative_binomial": np.exp, "bernoulli": expit}


def draw(context: PlotContext) -> Figure:
    response = context.plan.layout.names.index(context.model["response_column"])
    terms = {term: place for place, term in enumerate(context.parameters["terms"]) if place}
    # A numeric predictor's place among the variables → among the terms.
    slopes = {j: terms[v.name] for j, v in enumerate(context.variables) if j != response and v.name in terms}
    drawn, notes = [], []
    has_lines = slopes and context.model["distribution"] in _INVERSE_LINKS
    if has_lines:
        across = list(slopes)[context.pick("x", "Across", [title_of(context.variables[j]) for j in slopes])]
        drawn.append(_lines(context, response, across, slopes))
        notes.append("Each line is a component's mean response.")
        if len(terms) > 1:
            notes.append("Other predictors are held at their mean, or their first level.")
        if context.model["distribution"] == "bernoulli":
            notes.append("Rows are spread a little around 0 and 1.")
        notes.append(context.sample_note)
    if len(terms) > 1 or not has_lines or context.intervals:
        drawn.append(_coefficients(context))
    return Figure(drawn, " ".join(notes), context.legend)


def _lines(context: PlotContext, response: int, across: int, slopes: dict[int, int]) -> Chart:
    rows, coefficients = context.sample, np.array(context.parameters["coefficients"])
    x = np.linspace(*context.extent(rows, across), num=120)  # type: ignore[call-overload]
    design = np.zeros((coefficients.shape[1], len(x)))
    design[0] = 1
    for j, term in slopes.items():
        design[term] = x if j == across else context.variables[j].centre + context.variables[j].mean
    with np.errstate(over="ignore"):
        means = _INVERSE_LINKS[context.model["distribution"]](coefficients @ design)
    y, heights = context.cells(rows, response), context.extent(rows, response)
    if context.model["distribution"] == "bernoulli":  # or equal rows would show as one
        y, heights = y + np.random.default_rng(0).uniform(-JITTER, JITTER, len(y)), [-0.1, 1.1]
    traces = context.scatter(context.cells(rows, across), y, context.infer(rows).get("label"))
    for k, mean in enumerate(means):
        trace = charts.line(x, mean, context.colour(k), "%{meta[0]}<br>%{x:.4~g}: %{y:.4~g}", width=2.5)
        traces.append(trace | {"meta": [charts.wrapped(context.names[k])]})
    titles = [title_of(context.variables[j]) for j in (across, response)]
    layout = {
        "xaxis": charts.axis(titles[0], range=x[[0, -1]]),
        "yaxis": charts.axis(titles[1], range=heights),
    }
    return Chart(f"{titles[1]} against {titles[0]}", traces, layout, height=400)


def _coefficients(context: PlotContext) -> Chart:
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
