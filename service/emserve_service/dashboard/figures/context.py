"""What a figure is drawn from: one snapshot of a model, and a bounded part of the data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from sqlalchemy import Row

from emserve.blocks.source import spread_over
from emserve.em.data import Rows, Variable
from emserve.errors import InvalidRequest, NotFound
from emserve.fitting.plan import Plan
from emserve.fitting.snapshots import snapshot_header, snapshot_parameters
from emserve.numerics.arrays import Array
from emserve.search.family import Family
from emserve.search.selection import Candidate
from emserve.specs.encoding import Encoder
from emserve.store.queries import leading_run
from emserve.tables.table import Table
from emserve_service.backend import Caller
from emserve_service.dashboard import charts
from emserve_service.dashboard.charts import Chart, LegendEntry
from emserve_service.dashboard.formatting import component_name, shorten
from emserve_service.data import stored_table
from emserve_service.fitted import find_fitted

POINTS = 1000


@dataclass(frozen=True)
class Picker:
    """A choice that the viewer has, such as the column on an axis. The query holds an index into `options`."""

    name: str
    label: str
    options: Sequence[str]
    chosen: int


@dataclass(frozen=True)
class Figure:
    charts: list[Chart]
    caption: str
    legend: list[LegendEntry] = field(default_factory=list)


@dataclass
class PlotContext:
    plan: Plan
    model: dict[str, Any]  # the candidate's, with nothing left to choose
    family: Family
    iteration: int
    parameters: dict[str, Any]
    intervals: dict[str, Any] | None  # of the final parameters only
    table: Table | None  # None once the data set is deleted
    query: Mapping[str, str]
    pickers: list[Picker] = field(default_factory=list)

    def pick(self, name: str, label: str, options: Sequence[str], default: int = 0) -> int:
        """Offer a choice, and give the place of the option that the viewer has taken."""
        chosen = {str(place): place for place in range(len(options))}.get(self.query.get(name, ""), default)
        if len(options) > 1:
            self.pickers.append(Picker(name, label, options, chosen))
        return chosen

    def pick_page(self, label: str, count: int, size: int) -> slice:
        """Offer `count` things in pages of `size`."""
        firsts = range(0, count, size)
        first = firsts[self.pick("page", label, [f"{at + 1} to {min(at + size, count)}" for at in firsts])]
        return slice(first, first + size)

    @property
    def variables(self) -> Sequence[Variable]:
        return self.plan.layout.variables

    @cached_property
    def names(self) -> list[str]:
        return component_names(self.model, self.parameters)

    @property
    def legend(self) -> list[LegendEntry]:
        return [charts.component_entry(k, name) for k, name in enumerate(self.names)]

    @cached_property
    def sample(self) -> Rows:
        """For families whose rows are independent. Empty once the data set is deleted."""
        if self.table is None:
            return Rows(np.empty((len(self.variables), 0)), np.empty(0))
        cells = self.table.sample(self.plan.layout.inputs(training=True))
        if cells.num_rows > POINTS:
            cells = cells.take(spread_over(cells.num_rows, POINTS))
        rows = Encoder(self.plan.layout, training=True).encode(cells)
        return rows.select(rows.weights > 0)

    @property
    def sample_note(self) -> str:
        if self.table is None:
            return "The data set has been deleted, so the model is drawn alone."
        if self.table.n_rows > POINTS:
            return f"A sample of {len(self.sample):,} of the {self.table.n_rows:,} rows."
        return ""

    def cells(self, rows: Rows, j: int) -> Array:
        """A variable's cells on the scale of the parameters: transformed, but not centred."""
        return rows.values[j] + self.variables[j].centre

    def extent(self, rows: Rows, j: int) -> list[float]:
        """An axis's range. It depends on the data alone, so that it holds still during a replay."""
        variable, cells = self.variables[j], self.cells(rows, j)
        if np.isnan(cells).all():
            cells = variable.centre + variable.mean + 2.5 * variable.scale * np.array([-1, 1])
        return charts.padded(cells, share=0.1)

    def infer(self, rows: Rows) -> dict[str, Array]:
        """The prediction fields under this snapshot, or none where they cannot be had."""
        if not len(rows):
            return {}
        try:
            with np.errstate(all="ignore"):
                return self.family.infer(self.family.parse(self.parameters), rows)
        except InvalidRequest:  # a run may pass through a point that is no valid start, such as a weight of 0
            return {}

    def scatter(self, x: Array, y: Array, labels: Array | None) -> list[charts.PlotlyTrace]:
        """Rows in the colour of their likeliest component."""
        style = {"size": 6 if len(x) < 500 else 4.5, "opacity": 0.6}
        tip = "%{x:.5~g}, %{y:.5~g}"
        if labels is None:
            return [charts.dots(x, y, charts.MUTED, tip, **style)]
        return [
            charts.dots(
                x[labels == k], y[labels == k], charts.colour(k), "%{meta[0]}<br>" + tip,
                symbol=charts.symbol(k), **style,
            ) | {"meta": [shorten(name, 60)]}
            for k, name in enumerate(self.names)
        ]  # fmt: skip


def title_of(variable: Variable) -> str:
    return f"{variable.transform}({variable.name})" if variable.transform else variable.name


def component_names(model: dict[str, Any], parameters: dict[str, Any]) -> list[str]:
    classes = parameters.get("classes") or [None] * model.get("n_components", 0)
    return [component_name(model["family"], k, name) for k, name in enumerate(classes)]


def load_context(
    caller: Caller, fit: Row[Any], iteration: int | None, query: Mapping[str, str]
) -> PlotContext | None:
    """At the leading run's latest snapshot up to `iteration`. None while there is none."""
    project, run = caller.project, leading_run(fit)
    snapshot = None if run is None else project.snapshot(fit.id, run, iteration)
    if snapshot is None:
        return None
    plan = Plan.model_validate(project.plan(fit.id))
    choices = (Candidate(k, structure) for k in plan.grid.sizes for structure in plan.grid.structures)
    choice = next(each for each in choices if snapshot.parameters.startswith(snapshot_header(plan, each)))
    winner = find_fitted(caller, fit.id).model if fit.status == "succeeded" else None
    if winner and snapshot.iteration >= fit.result["n_iterations"]:
        parameters, intervals = winner.parameters, fit.result.get("intervals")
    else:
        parameters, intervals = snapshot_parameters(plan, snapshot.parameters, winner), None
    try:
        table = stored_table(caller, fit.dataset_id)
    except NotFound:
        table = None
    model = plan.spec.for_candidate(choice).model_dump(mode="json")
    return PlotContext(
        plan, model, plan.build(choice), snapshot.iteration, parameters, intervals, table, query
    )
