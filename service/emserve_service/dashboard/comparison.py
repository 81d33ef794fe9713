"""Several fits side by side."""

from typing import Any

import numpy as np
from sqlalchemy import Row

from emserve.fitting.plan import Plan
from emserve.store.queries import Project, Rows
from emserve_service.dashboard import charts
from emserve_service.dashboard.charts import Chart
from emserve_service.dashboard.traces import heights_in_view, iteration_axis, read_traces

CRITERIA = ("bic", "aic", "icl")


def incomparable_reason(project: Project, fits: Rows) -> str | None:
    """Why the fits' likelihoods cannot be ranked, if they cannot."""
    if len({fit.dataset_id for fit in fits}) > 1:
        return "These fits are not on the same data set."
    plans = [Plan.model_validate(project.plan(fit.id)) for fit in fits]
    if len({_columns(plan) for plan in plans}) > 1:
        return "These fits do not use the same columns in the same roles."
    if len({_discrete_columns(plan) for plan in plans}) > 1:
        return "Some of these fits give a column a probability, and others a density."
    return None


def _columns(plan: Plan) -> tuple[Any, ...]:
    layout = plan.layout
    item = layout.group_column if plan.spec.unit == "item" else None
    return (
        frozenset(layout.names),
        layout.weight_column,
        layout.label_column,
        item,
        plan.model.get("response_column"),
    )


def _discrete_columns(plan: Plan) -> frozenset[str]:
    return frozenset(v.name for v in plan.layout.variables if v.levels or v.domain in ("count", "binary"))


def lowest(fits: Rows) -> dict[str, float | None]:
    """Of each criterion that at least two of the fits have."""
    results = [fit.result for fit in fits if fit.result]
    values = {name: [result[name] for result in results if result[name] is not None] for name in CRITERIA}
    return {name: min(found) if len(found) > 1 else None for name, found in values.items()}


def traces_chart(project: Project, fits: Rows) -> Chart | None:
    traces = {k: trace for k, fit in enumerate(fits) for trace in read_traces(project, fit, others=0)}
    last = max((int(trace.iteration[-1]) for trace in traces.values()), default=0)
    if not last:
        return None
    tip = "%{meta[0]}<br>Iteration %{x}<br>ℓ %{y:,.4f}"
    data = []
    for k, trace in traces.items():
        x, y, named = trace.iteration, trace.log_likelihood, {"meta": [charts.wrapped(_name(fits[k]))]}
        data.append(charts.line(x, y, charts.colour(k), tip) | named)
        data.append(
            charts.dots(x[-1:], y[-1:], charts.colour(k), tip, symbol=charts.symbol(k), size=8) | named
        )
    heights = np.concatenate([heights_in_view(trace, last) for trace in traces.values()])
    layout = {"xaxis": iteration_axis(last), "yaxis": charts.score_axis("Log-likelihood", heights)}
    legend = [charts.component_entry(k, _name(fits[k])) for k in traces]
    return Chart("Traces", data, layout, legend)


def criteria_chart(fits: Rows) -> Chart | None:
    scored = {k: fit for k, fit in enumerate(fits) if fit.result}
    if len(scored) < 2:
        return None
    data, tip = [], "%{meta[0]}<br>%{text} %{x:,.2f}"
    names = [name.upper() for name in CRITERIA]
    for place, (k, fit) in enumerate(scored.items()):
        heights = charts.staggered(len(CRITERIA), place, len(scored))
        values = [fit.result[name] for name in CRITERIA]
        trace = charts.dots(values, heights, charts.colour(k), tip, symbol=charts.symbol(k), size=11)
        data.append(trace | {"meta": [charts.wrapped(_name(fit))], "text": names})
    layout = {"xaxis": charts.axis("Lower is better"), "yaxis": charts.named_axis("Criterion", names, True)}
    legend = [charts.component_entry(k, _name(fit)) for k, fit in scored.items()]
    return Chart("Criteria", data, layout, legend)


def _name(fit: Row[Any]) -> str:
    return str(fit.name or fit.id)
