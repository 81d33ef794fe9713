"""A fitted model, served from its document alone. The service and `emserve.load` both use this class."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
from pydantic import TypeAdapter

from emserve.em.data import Rows
from emserve.errors import InvalidRequest, Notice
from emserve.families.registry import parse_model
from emserve.limits import Limits
from emserve.numerics import arrays
from emserve.numerics.arrays import Array
from emserve.prediction.batches import Fields, Scoring
from emserve.prediction.continuation import FinalStates, check_continuation
from emserve.search.family import Forecast, unsupported
from emserve.search.summary_statistics import infer
from emserve.specs.encoding import decode, fill_cells
from emserve.specs.layout import Layout
from emserve.tables.table import Table

FORMAT, VERSION = "emserve-model", 1
_parse_layout = TypeAdapter(Layout).validate_python


@dataclass(frozen=True)
class Predictions:
    batches: Iterator[pa.Table]
    warnings: list[Notice]  # complete once the batches are exhausted


class FittedModel:
    def __init__(self, document: dict[str, Any]) -> None:
        if not isinstance(document, dict) or document.get("format") != FORMAT:
            raise InvalidRequest("not_a_model", "This is not a model exported by emserve.")
        if (version := document.get("version")) != VERSION:
            detail = f"The model has format version {version}, and this emserve reads {VERSION}. Upgrade it."
            raise InvalidRequest("model_too_new", detail)
        spec = parse_model(document["model"])
        self.document = document
        self.family: str = spec.family
        self.parameters: dict[str, Any] = document["parameters"]
        self._layout = _parse_layout(document["layout"])
        self.columns = spec.shown_columns(self._layout)
        self.input_columns = spec.input_columns(self._layout)
        self.used_columns = [*self._layout.inputs(training=False), *self._layout.keys]
        self._family = spec.build(self._layout, frozenset())
        self._parameters = self._family.parse(self.parameters)
        self._ends = FinalStates(document["sequences"]) if document["sequences"] else None
        quantiles = document["density_quantiles"]
        self._quantiles = quantiles and (
            np.array(quantiles["log_density"]),
            np.array(quantiles["share_below"]),
        )

    @cached_property
    def level_bytes(self) -> tuple[int, int]:
        """The most text that the model can write in one row: of its variables' levels, and of its class."""
        lists = [*(variable.levels for variable in self._layout.variables), self._family.classes]
        *levels, label = (max(len(str(name).encode()) for name in names or [""]) for names in lists)
        return sum(levels), label

    def summary(self) -> dict[str, Any]:
        return self.document["summary"]

    def _scoring(self, table: Table, resume: bool | None, training: bool = False) -> Scoring:
        check_continuation(self._family, self._layout, False if training else resume)
        return Scoring(self._family, self._layout, table, training, self._ends, bool(resume))

    def _infer(self, rows: Rows, carried: bool = False) -> Fields:
        """The fields of the rows, or else the states at the sequences' ends."""
        fields = infer(self._family, self._parameters, rows)
        return {name: value for name, value in fields.items() if name.startswith("carried_") == carried}

    def predict(
        self, table: Table, *, training: bool = False, keep: Sequence[str] = (), resume: bool | None = None
    ) -> Predictions:
        """`training` rows keep their labels, and their sequences start afresh."""
        keep = list(dict.fromkeys(keep))
        table.places(keep)
        table.refuse_strays(keep, self._layout.missing_codes)
        scoring, per_item = self._scoring(table, resume, training), self._family.unit == "item"
        warnings: list[Notice] = []

        def batches() -> Iterator[pa.Table]:
            for span, fields in scoring.apply(self._infer, per_item):
                columns = self._columns(fields, span.start)
                if per_item and scoring.groups:
                    columns = {"item": scoring.groups.names[span].cast(pa.string()), **columns}
                if keep:
                    columns["kept"] = scoring.kept(keep, span)
                yield pa.table(columns)
            warnings.extend(scoring.notices())

        return Predictions(batches(), warnings)

    def _columns(self, fields: Fields, first_row: int) -> dict[str, pa.Array]:
        columns = {}
        for name, value in fields.items():
            if name == "log_marginal":
                name = "density_quantile"
                value = (
                    np.interp(value, *self._quantiles, left=0, right=1) if self._quantiles else value * np.nan
                )
            if value.ndim == 2:
                _refuse_overflow(value, first_row)
                columns[name] = pa.FixedSizeListArray.from_arrays(pa.array(value.ravel()), value.shape[1])
            else:
                columns[name] = pa.array(value, mask=~np.isfinite(value))
            if name == "label" and self._family.classes:
                columns["class"] = pa.array(self._family.classes, pa.string()).take(columns[name])
        return columns

    def impute(self, table: Table, resume: bool | None = None) -> pa.Table:
        """The table, with the model's columns filled in and every other cell as it was."""

        def fill(rows: Rows) -> Fields:
            missing = np.isnan(rows.values)
            values = np.where(missing, self._family.impute(self._parameters, rows), rows.values)
            return {"values": values.T, "missing": missing.T}

        table.refuse_strays(table.names, self._layout.missing_codes)  # they would come back as null
        filled = arrays.join([fields for _, fields in self._scoring(table, resume).apply(fill)])
        cells = table.read(table.names)
        columns = dict(zip(table.names, cells.columns, strict=True))
        for variable, values, missing in zip(
            self._layout.variables, filled["values"].T, filled["missing"].T, strict=True
        ):
            if variable.name not in columns:
                columns[variable.name] = decode(variable, values)
            elif missing.any():
                codes = self._layout.missing_codes.get(variable.name, [])
                columns[variable.name] = fill_cells(variable, columns[variable.name], values, codes)
        return pa.table(columns)

    def sample(self, n: int, seed: int) -> pa.Table:
        with np.errstate(all="ignore"):
            rows = self._family.sample(self._parameters, n, np.random.default_rng(seed))
            columns = {
                v.name: decode(v, values)
                for v, values in zip(self._layout.variables, rows.values, strict=True)
            }
        for variable in self._layout.variables:
            if variable.domain in ("count", "binary") and variable.levels is None:
                columns[variable.name] = columns[variable.name].cast(pa.int64())
        if self._family.unit == "item" and self._layout.group_column and rows.lengths is not None:
            columns = {
                self._layout.group_column: np.arange(len(rows.lengths)).repeat(rows.lengths) + 1,
                **columns,
            }
        return pa.table(columns)

    def forecast(
        self,
        steps: int,
        table: Table | None = None,
        resume: bool | None = None,
        coverage: float = 0.95,
        reply_limits: Limits | None = None,
    ) -> dict[str, Any]:
        """For a reply within `reply_limits`, the sequences come as an iterator, with arrays in place of lists."""
        if self._ends is None:
            raise unsupported("forecast")
        warnings: list[Notice] = []
        if table is None:
            if resume is False:
                detail = "Without data, a forecast continues the training sequences. Leave out continue, or send data."
                raise InvalidRequest("unsupported", detail, field="continue")
            names, carried = self._ends.names, self._ends.states
        else:
            scoring = self._scoring(table, resume)
            assert scoring.groups is not None
            ends = scoring.apply(lambda rows: self._infer(rows, carried=True), per_unit=True)
            carried = arrays.join([fields for _, fields in ends])
            names, warnings = scoring.groups.names.to_pylist(), scoring.notices()
            for states in carried.values():
                _refuse_overflow(states.reshape(len(names), -1), 0, "Sequence")
        hint = "Ask for fewer steps, or send only some sequences as data"
        Limits().enforce("max_reply_rows", steps * len(names), "The number of steps over all sequences", hint)
        with np.errstate(all="ignore"):
            if reply_limits:
                step = self._family.forecast(self._parameters, arrays.take(carried, slice(1)), 1, coverage)
                figures = [step.mean, step.lower, step.upper, step.probabilities]
                figures += (step.level_probabilities or {}).values()
                n_cells = steps * len(names) * sum(each.size for each in figures if each is not None)
                reply_limits.enforce(
                    "max_reply_cells", n_cells, "The number of figures in this forecast", hint
                )
            forecast = self._family.forecast(self._parameters, carried, steps, coverage)
        sequences = (
            {
                "sequence": name,
                **_sequence_forecast(self._layout, forecast, place, np.asarray if reply_limits else _lists),
            }
            for place, name in enumerate(names)
        )
        return {
            "columns": self._layout.names,
            "coverage": coverage,
            "sequences": sequences if reply_limits else list(sequences),
            "warnings": warnings,
        }


def _refuse_overflow(values: Array, first_row: int, unit: str = "Row") -> None:
    if not (finite := np.isfinite(values)).all():
        raise InvalidRequest(
            "value_out_of_range",
            f"{unit} {first_row + finite.all(axis=1).argmin() + 1} has a value so large that its square overflows, "
            "so it cannot be scored. Correct it, or make it missing.",
        )


def _lists(values: Array) -> list[Any]:
    return np.where(np.isfinite(values), values.astype(object), None).tolist()  # type: ignore[call-overload]


@np.errstate(all="ignore")
def _sequence_forecast(
    layout: Layout, forecast: Forecast, place: int, listed: Callable[[Array], Any]
) -> dict[str, Any]:
    reply: dict[str, Any] = {}
    for name in ("mean", "lower", "upper"):
        values = getattr(forecast, name)[place]
        values = np.stack(
            [v.restore(column) for v, column in zip(layout.variables, values.T, strict=True)], axis=1
        )
        reply[name] = listed(values)
    if forecast.probabilities is not None:
        reply["probabilities"] = listed(forecast.probabilities[place])
    if by_variable := forecast.level_probabilities:
        reply["level_probabilities"] = {
            variable.name: dict(
                zip(variable.levels, listed(by_variable[variable.name][place].T), strict=True)
            )
            for variable in layout.variables
            if variable.levels is not None
        }
    return reply
