"""What a figure is drawn from: a model at one iteration, and a bounded part of the data."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from emserve.blocks.unit_source import UnitSource
from emserve.em.data import Rows, Variable
from emserve.errors import InvalidRequest
from emserve.families.registry import parse_model
from emserve.fitting.plan import Plan
from emserve.model.family import Family, results_of
from emserve.model.results import RowResults
from emserve.numerics.arrays import Array, spread_over
from emserve.specs.encoding import Encoder
from emserve.tables.table import MemoryTable, Table
from emserve_service.dashboard import charts
from emserve_service.dashboard.charts import Chart, LegendEntry
from emserve_service.dashboard.formatting import component_names
from emserve_service.dashboard.levels import natural_order

POINTS, HEAD_ROWS = 1000, 20_000
NOISE = LegendEntry("Noise", charts.MUTED, "✚")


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

    def plus(self, chart: Chart, note: str) -> "Figure":
        caption = self.caption if note in self.caption else f"{self.caption} {note}"
        return replace(self, charts=[*self.charts, chart], caption=caption)


@dataclass
class PlotContext:
    plan: Plan
    model: dict[str, Any]  # the candidate's, with nothing left to choose
    family: Family
    iteration: int
    parameters: dict[str, Any]
    latest: Callable[[], dict[str, Any]]  # the run's last parameters so far
    # [K] each component's number within its run, which picks its colour. A finished model renumbers its
    # components by size, and their colours must not change with that.
    palette: Sequence[int]
    classes: list[str | None] | None  # the components' names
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
        first = firsts[
            self.pick(label.lower(), label, [f"{at + 1} to {min(at + size, count)}" for at in firsts])
        ]
        return slice(first, first + size)

    @property
    def variables(self) -> Sequence[Variable]:
        return self.plan.layout.variables

    @property
    def inputs(self) -> Sequence[Variable]:
        """The variables and then the covariates. `cells` and `extent` take a place among these."""
        return [*self.variables, *self.plan.layout.covariates]

    def covariate_places(self, names: Sequence[str]) -> list[int]:
        return [len(self.variables) + place for place in self.plan.layout.covariate_places(names)]

    @cached_property
    def names(self) -> list[str]:
        return component_names(self.model, self.classes)

    @property
    def legend(self) -> list[LegendEntry]:
        entries = [charts.component_entry(self.palette[k], name) for k, name in enumerate(self.names)]
        return entries + [NOISE] * ("noise_weight" in self.parameters)

    def colour(self, k: int) -> str:
        return charts.colour(self.palette[k])

    def symbol(self, k: int) -> str:
        return charts.symbol(self.palette[k])

    def aligned(self) -> "PlotContext":
        """The same model, rotated to lie nearest to the run's latest, so that axes hold still in a replay."""
        if (latest := self.latest()) != self.parameters:
            with suppress(InvalidRequest):  # as in `infer`
                aligned = self.family.align(self.family.parse(self.parameters), self.family.parse(latest))
                return replace(self, parameters=self.family.export(aligned))
        return self

    def averaged(self) -> "PlotContext":
        """The same classes, with their average weights in place of those that covariates give."""
        if not self.model.get("membership_columns"):
            return self
        spec = parse_model(self.model | {"membership_columns": None})
        parameters = {
            name: value for name, value in self.parameters.items() if not name.startswith("membership_")
        }
        return replace(self, family=spec.build(self.plan.layout), parameters=parameters)

    @cached_property
    def sample(self) -> Rows:
        """For families whose rows are independent. Empty once the data set is deleted."""
        if self.table is None:
            return self.blank_rows(0)
        cells = self.table.sample(self.plan.layout.inputs(training=True))
        if cells.num_rows > POINTS:
            cells = cells.take(spread_over(cells.num_rows, POINTS))
        rows = Encoder(self.plan.layout, training=True).encode(cells)
        return rows.select(rows.weights > 0)

    def blank_rows(self, n: int) -> Rows:
        """In which no cell is seen."""
        values, d = np.full((len(self.inputs), n), np.nan), len(self.variables)
        return Rows(values[:d], np.ones(n), covariates=values[d:] if len(values) > d else None)

    @cached_property
    def groups(self) -> UnitSource | None:
        """Sequences or subjects. A random sample would break them up, so these are from the head of the table."""
        if self.table is None:
            return None
        layout = self.plan.layout
        head = self.table.read([*dict.fromkeys([*layout.inputs(training=True), *layout.keys])], 0, HEAD_ROWS)
        return UnitSource(MemoryTable(head), Encoder(layout, training=True), self.family.unit, None)

    @property
    def groups_note(self) -> str:
        is_cut = self.table is not None and self.table.n_rows > HEAD_ROWS
        return f"They come from the table's first {HEAD_ROWS:,} rows." if is_cut else ""

    @property
    def sample_note(self) -> str:
        if self.table is None:
            return "The data set has been deleted, so the model is drawn alone."
        if self.table.n_rows > POINTS:
            return f"A sample of {len(self.sample):,} of the {self.table.n_rows:,} rows."
        return ""

    def cells(self, rows: Rows, j: int) -> Array:
        """A variable's cells on the scale of the parameters: transformed, but not centred."""
        values = rows.values if rows.covariates is None else np.vstack([rows.values, rows.covariates])
        return values[j] + self.inputs[j].centre

    def positions(self, rows: Rows, j: int) -> Array:
        """Where the cells lie on an axis: as they are, or at their level's place in the natural order."""
        cells, levels = self.cells(rows, j), self.inputs[j].levels
        if levels is None:
            return cells
        places = np.r_[np.argsort(natural_order(levels)), np.nan]
        return places[np.nan_to_num(cells, nan=-1).astype(int)]

    def extent(self, rows: Rows, j: int) -> list[float]:
        """An axis's range. It depends on the data alone, so that it holds still during a replay."""
        variable, cells = self.inputs[j], self.cells(rows, j)
        if np.isnan(cells).all():
            cells = variable.centre + variable.mean + 2.5 * variable.scale * np.array([-1, 1])
        return charts.padded(cells, share=0.1)

    def infer(self, rows: Rows) -> RowResults | None:
        """The results under these parameters, with densities on the model's scale, where they can be had."""
        if not len(rows):
            return None
        try:
            with np.errstate(all="ignore"):
                return results_of(
                    self.family, self.family.parse(self.parameters), replace(rows, log_jacobian=None)
                )
        except InvalidRequest:  # a run may pass through a point that is no valid start, such as a weight of 0
            return None

    def labels(self, rows: Rows) -> Array | None:
        results = self.infer(rows)
        return None if results is None else results.label

    def scatter(self, x: Array, y: Array, labels: Array | None) -> list[charts.PlotlyTrace]:
        """Rows in the colour of their likeliest component."""
        style = {"size": 6 if len(x) < 500 else 4.5, "opacity": 0.6}
        tip = "%{x:.7~g}, %{y:.7~g}"
        if labels is None:
            return [charts.dots(x, y, charts.MUTED, tip, **style)]
        noise = charts.dots(
            x[labels < 0], y[labels < 0], NOISE.colour, "Noise<br>" + tip, symbol="cross", **style
        )
        return [noise] * bool((labels < 0).any()) + [
            charts.dots(
                x[labels == k], y[labels == k], self.colour(k), "%{meta[0]}<br>" + tip,
                symbol=self.symbol(k), **style,
            ) | {"meta": [charts.wrapped(name)]}
            for k, name in enumerate(self.names)
        ]  # fmt: skip


def title_of(variable: Variable) -> str:
    return f"{variable.transform}({variable.name})" if variable.transform else variable.name


def level_axis(variable: Variable) -> dict[str, Any]:
    """For a categorical variable's `positions`."""
    levels = variable.levels or ()
    return charts.named_axis(variable.name, [levels[place] for place in natural_order(levels)])
