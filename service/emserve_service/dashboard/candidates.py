"""The models that a fit compared."""

from collections import defaultdict
from typing import Any

from sqlalchemy import Row

from emserve.store.queries import Rows
from emserve_service.dashboard import charts
from emserve_service.dashboard.charts import ACCENT, FAINT, INK, LIVELY, MUTED, Chart, Key
from emserve_service.dashboard.wording import model_shape, part_noun, structure_of

# Components own the palette, so structures are told apart by emphasis and dashes.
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

    traces: list[charts.Trace] = []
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
            legend.append(Key(structure if rank < len(LEADING_STYLES) else "Other structures", ink, mark))
    if scored[0].candidate == fit.winning_candidate:
        traces.append(charts.dots(*place(scored[:1]), LIVELY, symbol="star", size=16))
        legend.append(Key("Winner", LIVELY, "★"))

    sizes, values = place(scored)
    # The poorest structures would flatten the rest, so the view holds what the leading ones reach.
    leading = [each for members in list(by_structure.values())[: len(LEADING_STYLES)] for each in members]
    if len(set(sizes)) > 3:  # and so would a single component
        leading = [each for each in leading if each.model["n_components"] > 1]
    in_view = charts.padded(min(values), place(leading)[1], sorted(values)[len(values) // 2])
    layout = {
        "xaxis": charts.axis(f"K, the {part_noun(fit.family)} count", dtick=max(sizes) // 12 + 1),
        "yaxis": charts.score_axis(f"{criterion.upper()} (lower is better)", in_view),
    }
    return Chart(f"{criterion.upper()} against K", traces, layout, legend, height=300)
