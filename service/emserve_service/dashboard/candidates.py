"""The models that a fit compared."""

from collections import defaultdict
from typing import Any

from sqlalchemy import Row

from emserve.store.queries import Rows
from emserve_service.dashboard import charts
from emserve_service.dashboard.charts import ACCENT, FAINT, HIGHLIGHT, INK, MUTED, Chart, LegendEntry
from emserve_service.dashboard.formatting import component_noun, model_shape, structure_of

# The palette is reserved for components, so structures differ in ink and dash.
LEADING_STYLES = [(ACCENT, "solid", "━"), (INK, "dash", "╍"), (MUTED, "dot", "┅")]


def criterion_of(fit: Row[Any], candidates: Rows) -> str:
    """A family without classes has no ICL."""
    criterion = fit.options["criterion"]
    return criterion if any(getattr(each, criterion) is not None for each in candidates) else "bic"


def ranked(fit: Row[Any], candidates: Rows) -> list[Row[Any]]:
    """The winner, the others from the best down, and last those that collapsed."""
    criterion = criterion_of(fit, candidates)

    def rank(candidate: Row[Any]) -> tuple[bool, bool, float]:
        value = getattr(candidate, criterion)
        return candidate.candidate != fit.winning_candidate, value is None, value or 0

    return sorted(candidates, key=rank)


def criterion_chart(fit: Row[Any], candidates: Rows) -> Chart | None:
    criterion = criterion_of(fit, candidates)
    scored = [each for each in ranked(fit, candidates) if getattr(each, criterion) is not None]
    if len(scored) < 2:
        return None
    by_structure = defaultdict(list)
    for candidate in scored:
        by_structure[structure_of(candidate.model)].append(candidate)

    def place(some: Rows) -> tuple[list[int], list[float]]:
        return [each.model.get("n_components", 1) for each in some], [
            getattr(each, criterion) for each in some
        ]

    traces: list[charts.PlotlyTrace] = []
    legend = []
    for rank, (structure, members) in enumerate(by_structure.items()):
        ink, dash, mark = LEADING_STYLES[rank] if rank < len(LEADING_STYLES) else (FAINT, "solid", "━")
        members.sort(key=lambda each: each.model.get("n_components", 1))
        trace = charts.line(
            *place(members), ink, "%{text}<br>%{y:,.2f}", dash=dash, width=1.5 if rank else 2.5
        )
        texts = [model_shape(each.model) for each in members]
        traces.insert(0, trace | {"mode": "lines+markers", "marker": {"size": 5}, "text": texts})
        if structure and rank <= len(LEADING_STYLES):
            legend.append(
                LegendEntry(structure if rank < len(LEADING_STYLES) else "Other structures", ink, mark)
            )
    if scored[0].candidate == fit.winning_candidate:
        traces.append(charts.dots(*place(scored[:1]), HIGHLIGHT, symbol="star", size=16))
        legend.append(LegendEntry("Winner", HIGHLIGHT, "★"))

    sizes, values = place(scored)
    # The y axis covers the leading structures only, as the worst would flatten the rest.
    leading = [each for members in list(by_structure.values())[: len(LEADING_STYLES)] for each in members]
    if len(set(sizes)) > 3:  # K = 1 is usually far off too
        leading = [each for each in leading if each.model["n_components"] > 1]
    in_view = charts.padded(min(values), place(leading)[1], sorted(values)[len(values) // 2])
    layout = {
        "xaxis": charts.axis(f"K, the {component_noun(fit.family)} count", dtick=max(sizes) // 12 + 1),
        "yaxis": charts.score_axis(f"{criterion.upper()} (lower is better)", in_view),
    }
    return Chart(f"{criterion.upper()} against K", traces, layout, legend, height=300)
