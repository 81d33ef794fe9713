"""The models that a fit compared."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Row

from emserve.store.queries import Rows
from emserve_service.dashboard import charts
from emserve_service.dashboard.charts import ACCENT, FAINT, HIGHLIGHT, INK, MUTED, WARN, Chart, LegendEntry
from emserve_service.dashboard.formatting import component_noun, counted, model_shape, score, structure_of

# The palette is reserved for components, so structures differ in ink and dash.
LEADING_STYLES = [(ACCENT, "solid", "━"), (INK, "dash", "╍"), (MUTED, "dot", "┅")]
DEGENERATE = {"degenerate_component", "degenerate_run", "bound_violated", "classes_switched"}  # warnings
TIE = 1e-3  # the search takes criteria this close as equal


@dataclass(frozen=True)
class Selection:
    """A fit's candidates, each list from the best down. The winner, once there is one, comes first."""

    criterion: str
    winner: Row[Any] | None
    accepted: list[Row[Any]]
    rejected: list[Row[Any]]

    def value(self, candidate: Row[Any]) -> float:
        return float(getattr(candidate, self.criterion))

    @property
    def reason(self) -> str | None:
        """Why the winner won."""
        if self.winner is None:
            return None
        name, best = self.criterion.upper(), self.value(self.winner)
        if len(self.accepted) == 1:
            return f"{model_shape(self.winner.model)} won, as every other model was rejected."
        second = self.accepted[1]
        lead = self.value(second) - best
        margin = f"{score(lead)} below" if lead > 5 * TIE else "level with"
        lower = [each for each in self.rejected if (getattr(each, self.criterion) or best) < best]
        reason = f"{model_shape(self.winner.model)} won with the lowest {name}"
        reason += f" of the models that were not rejected, {margin}" if lower else f", {margin}"
        reason += f" the runner-up ({model_shape(second.model)})."
        if lower:
            reason += (
                f" The lower {name} of {counted(len(lower), 'rejected model')} is not to be trusted: a collapsed "
                "component, or too many parameters for the data, inflates the likelihood."
            )
        if _is_degenerate(self.winner):
            reason += " The winner has a warning of degeneracy itself."
        return reason


def select(fit: Row[Any], candidates: Rows) -> Selection:
    criterion = fit.options["criterion"]
    if all(getattr(each, criterion) is None for each in candidates):  # a family without classes has no ICL
        criterion = "bic"
    winner = next((each for each in candidates if each.candidate == fit.winning_candidate), None)

    def is_rejected(candidate: Row[Any]) -> bool:
        if (value := getattr(candidate, criterion)) is None:
            return True
        if winner is None:
            return _is_degenerate(candidate)
        # A candidate that lost in spite of a lower value was passed over, whatever its warnings are.
        is_passed_over = value < getattr(winner, criterion) - TIE
        return is_passed_over or (_is_degenerate(candidate) and not _is_degenerate(winner))

    def rank(candidate: Row[Any]) -> tuple[bool, bool, float]:
        value = getattr(candidate, criterion)
        return candidate is not winner, value is None, value or 0

    ranked = sorted(candidates, key=rank)
    accepted = [each for each in ranked if not is_rejected(each)]
    return Selection(criterion, winner, accepted, [each for each in ranked if is_rejected(each)])


def _is_degenerate(candidate: Row[Any]) -> bool:
    return any(warning["code"] in DEGENERATE for warning in candidate.warnings)


def criterion_chart(fit: Row[Any], selection: Selection) -> Chart | None:
    criterion, scored = selection.criterion, selection.accepted
    if len(scored) < 2:
        return None
    by_structure = defaultdict(list)
    for candidate in scored:
        by_structure[structure_of(candidate.model)].append(candidate)

    def place(some: Rows) -> tuple[list[int], list[float]]:
        return [each.model.get("n_components", 1) for each in some], [selection.value(each) for each in some]

    traces: list[charts.PlotlyTrace] = []
    legend, tip = [], "%{text}<br>%{y:,.2f}"
    for rank, (structure, members) in enumerate(by_structure.items()):
        ink, dash, mark = LEADING_STYLES[rank] if rank < len(LEADING_STYLES) else (FAINT, "solid", "━")
        members.sort(key=lambda each: each.model.get("n_components", 1))
        trace = charts.line(*place(members), ink, tip, dash=dash, width=1.5 if rank else 2.5)
        texts = [model_shape(each.model) for each in members]
        traces.insert(0, trace | {"mode": "lines+markers", "marker": {"size": 5}, "text": texts})
        if structure and rank <= len(LEADING_STYLES):
            legend.append(
                LegendEntry(structure if rank < len(LEADING_STYLES) else "Other structures", ink, mark)
            )
    if selection.winner:
        traces.append(charts.dots(*place(scored[:1]), HIGHLIGHT, symbol="star", size=16))
        legend.append(LegendEntry("Winner", HIGHLIGHT, "★"))

    sizes, values = place(scored)
    # The y axis covers the leading structures only, as the worst would flatten the rest.
    leading = [each for members in list(by_structure.values())[: len(LEADING_STYLES)] for each in members]
    if len(set(sizes)) > 3:  # K = 1 is usually far off too
        leading = [each for each in leading if each.model["n_components"] > 1]
    in_view = [min(values), *place(leading)[1], sorted(values)[len(values) // 2]]
    y_axis = charts.score_axis(f"{criterion.upper()} (lower is better)", in_view)
    low, high = y_axis["range"]
    if rejected := [each for each in selection.rejected if low < (getattr(each, criterion) or low) < high]:
        texts = [f"Rejected: {model_shape(each.model)}" for each in rejected]
        traces.insert(0, charts.dots(*place(rejected), WARN, tip, symbol="x", size=7) | {"text": texts})
        legend.append(LegendEntry("Rejected", WARN, "✖"))
    layout = {
        "xaxis": charts.axis(f"K, the {component_noun(fit.family)} count", dtick=max(sizes) // 12 + 1),
        "yaxis": y_axis,
    }
    return Chart(f"{criterion.upper()} against K", traces, layout, legend, height=300)
