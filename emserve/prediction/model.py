"""A fitted model, served from its document alone. The service and `emserve.load` both use this class."""

import hashlib
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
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
from emserve.prediction.calibration import Calibration, patterns_of
from emserve.prediction.columns import (
    EXPLANATION_FIELDS,
    Columns,
    column_of,
    explanation_columns,
    overflows,
    refuse_first,
    with_errors,
)
from emserve.prediction.continuation import (
    STATE_LEFT_OUT,
    Continuation,
    FinalStates,
    Resume,
    check_continuation,
)
from emserve.prediction.explanation import Explainer
from emserve.prediction.future import future_rows
from emserve.prediction.predictor import Predictor, carried_of, modelled
from emserve.prediction.profile import changed_constants
from emserve.prediction.row_errors import CheckedTable
from emserve.search.family import Forecast, unsupported
from emserve.specs.encoding import decode, fill_cells, selected_columns
from emserve.specs.layout import Layout
from emserve.tables.table import Table
from emserve.tables.writing import flat_name

FORMAT, VERSION = "emserve-model", 1
_parse_layout = TypeAdapter(Layout).validate_python


@dataclass(frozen=True)
class Predictions:
    batches: Iterator[pa.Table]
    # These are complete once the batches are exhausted.
    warnings: list[Notice]
    state: dict[str, Any]  # empty unless the rows are sequences


class FittedModel:
    def __init__(self, document: dict[str, Any], limits: Limits | None = None) -> None:
        """`limits` bound the memory of scoring, where a process serves many callers."""
        if not isinstance(document, dict) or document.get("format") != FORMAT:
            raise InvalidRequest("not_a_model", "This is not a model exported by emserve.")
        if (version := document.get("version")) != VERSION:
            detail = f"The model has format version {version}, and this emserve reads {VERSION}. Upgrade it."
            raise InvalidRequest("model_too_new", detail)
        spec = parse_model(document["model"])
        self.document, self._limits = document, limits
        self.family: str = spec.family
        self.parameters: dict[str, Any] = document["parameters"]
        self.layout = _parse_layout(document["layout"])
        self.columns = spec.shown_columns(self.layout)
        self.input_columns = spec.input_columns(self.layout)
        self.profile: dict[str, Any] | None = document.get("profile")  # which the first release did not store
        self.constants = self.profile["constants"] if self.profile else {}
        self.used_columns = [*self.layout.inputs(training=False), *self.layout.keys, *self.constants]
        self.counts_rows = spec.weight_type == "frequency"
        self._family = spec.build(self.layout, frozenset())
        self._parameters = self._family.parse(self.parameters)
        self.predictor = Predictor(self._family, self._parameters, self.n_training_rows)
        self._ends = FinalStates.of_training(document["sequences"]) if document["sequences"] else None
        self._calibration = (
            Calibration(self.predictor, self.layout, document) if "calibration" in document else None
        )
        quantiles = document["density_quantiles"]
        self._quantiles = quantiles and (
            np.array(quantiles["log_density"]),
            np.array(quantiles["share_below"]),
        )

    @property
    def n_training_rows(self) -> float:
        """By weight."""
        if self.profile:
            return self.profile["n"]
        summary = self.summary()
        return max(sum(component["size"] for component in summary["components"]), summary["n_rows"], 1)

    @cached_property
    def level_bytes(self) -> tuple[int, int]:
        """The most text that the model can write in one row: of its variables' levels, and of its class."""
        lists = [*(variable.levels for variable in self.layout.variables), self._family.classes]
        *levels, label = (max(len(str(name).encode()) for name in names or [""]) for names in lists)
        return sum(levels), label

    def summary(self) -> dict[str, Any]:
        return self.document["summary"]

    def explanation_size(self, count: int) -> tuple[int, int]:
        """The most cells and bytes of text that the model can write to explain one row."""
        sizes = [
            len(variable.name.encode()) + 2 * max(len(level.encode()) for level in variable.levels or [""])
            for variable in (modelled(self.layout) if count else ())
        ]
        return 4 * len(sizes[:count]), sum(sorted(sizes, reverse=True)[:count])

    @cached_property
    def _fingerprint(self) -> str:
        """It tells fits apart in the service and offline alike, where a model has no id."""
        content = json.dumps([self.parameters, self.layout.names], sort_keys=True)
        return hashlib.sha256(content.encode()).hexdigest()[:20]

    @cached_property
    def _explainer(self) -> Explainer:
        names = {variable.name for variable in modelled(self.layout)}
        return Explainer(
            self.predictor, [place for place, name in enumerate(self.layout.names) if name in names]
        )

    def continuation(self, resume: Resume) -> Continuation | None:
        """None unless the rows are sequences."""
        check_continuation(self._family, self.layout, resume)
        return self._ends and Continuation(self.document["sequences"], self._ends, self._fingerprint, resume)

    def scoring(self, table: Table, continuation: Continuation | None, weighted: bool = False) -> Scoring:
        """Of new rows. If `weighted`, they have their weights where the table has that column."""
        if weighted and self.layout.weight_column and table.has(self.layout.weight_column):
            return self._scoring(replace(self.layout, label_column=None), table, True, continuation)
        return self._scoring(self.layout, table, False, continuation)

    def _scoring(
        self,
        layout: Layout,
        table: Table,
        training: bool,
        continuation: Continuation | None,
        explain: int = 0,
    ) -> Scoring:
        scoring = Scoring(self._family, layout, table, training, continuation)
        if self._limits and (groups := scoring.groups):
            n_bytes = self._family.unit_bytes(groups.longest_unit, groups.sample(1000, windows=1))
            if explain:  # every row's state, and a few numbers for each of its cells
                states = self._ends.states.values() if self._ends else ()
                n_bytes += (
                    8
                    * groups.longest_unit
                    * (sum(each[0].size for each in states) + 8 * len(layout.variables))
                )
            subject = f"The estimated memory in bytes for a sequence of {groups.longest_unit:,} rows"
            hint = "Send it in parts that continue each other, score it with the exported model"
            self._limits.enforce("max_scoring_bytes", n_bytes, subject, hint)
        return scoring

    def predict(
        self,
        table: Table,
        *,
        training: bool = False,
        keep: Sequence[str] = (),
        resume: Resume = None,
        explain: int = 0,
        unreadable: Mapping[int, Notice] | None = None,
        flat: bool = False,
    ) -> Predictions:
        """`training` rows keep their labels, and their sequences start afresh.

        With `unreadable`, the rows that could not even be read, a row that cannot be scored fails only itself.
        If `flat`, a field of several numbers a row comes as that many columns.
        """
        keep, per_item = _selected(table, keep), self._family.unit == "item"
        if explain and per_item:
            detail = "This family scores items, whose rows have no density of their own. Leave out explain."
            raise InvalidRequest("unsupported", detail, field="explain")
        checked = (
            None if unreadable is None or per_item else CheckedTable(table, self.layout, keep, unreadable)
        )
        scored, continuation = checked or table, self.continuation(False if training else resume)
        scored.refuse_strays(keep, self.layout.missing_codes)
        scoring = self._scoring(self.layout, scored, training, continuation, explain)

        def batches() -> Iterator[pa.Table]:
            n_unranked = n_lacking = 0
            for span, fields in scoring.apply(partial(self._fields, explain=explain), per_item):
                n_unranked += np.count_nonzero(fields.pop("unranked", False))
                n_lacking += np.count_nonzero(fields.pop("lacks_covariate", False))
                columns = self._columns(fields, flat)
                if per_item and scoring.groups:
                    columns = {"item": scoring.groups.names[span].cast(pa.string()), **columns}
                if explain:
                    columns |= explanation_columns(self.layout, fields, scored, span)
                if unreadable is None:
                    refuse_first(overflows(fields, span.start))
                else:
                    span, columns = _with_row_errors(checked, span, fields, columns)
                if keep:
                    columns["kept"] = scoring.kept(table, keep, span)
                yield pa.Table.from_arrays(list(columns.values()), list(columns))
            predictions.warnings.extend([*scoring.notices(), *changed_constants(table, self.constants)])
            if n_lacking:
                predictions.warnings.append(_no_covariate(n_lacking))
            if n_unranked:
                predictions.warnings.append(self._no_quantile(n_unranked))
            if continuation and scoring.groups:
                predictions.state.update(continuation.state_after(scoring.groups, scoring.final_states) or {})
                predictions.warnings.extend([] if predictions.state else [STATE_LEFT_OUT])

        predictions = Predictions(batches(), [], {})
        return predictions

    def _fields(self, rows: Rows, explain: int) -> Fields:
        fields = self.predictor.infer(rows)
        if "log_marginal" in fields:
            fields["unranked"] = np.isnan(rows.values).any(axis=0) & np.isfinite(fields["log_density"])
        if rows.covariates is not None and self._family.unit != "sequence":
            fields["lacks_covariate"] = np.isnan(rows.covariates).any(axis=0) & np.isnan(
                fields["log_density"]
            )
        if explain:
            fields |= self._explainer.explain(rows, fields, explain)
        if (
            self._calibration
        ):  # rows are ranked a whole piece at a time, so that each pattern is simulated once
            fields["patterns"] = patterns_of(rows)
        return fields

    def _columns(self, fields: Fields, flat: bool) -> Columns:
        columns = {}
        for name, value in fields.items():
            if name == "log_marginal":
                name = "density_quantile"
                value = (
                    np.interp(value, *self._quantiles, left=0, right=1) if self._quantiles else value * np.nan
                )
            elif name == "patterns" and self._calibration:
                name, value = "p_value", self._calibration.p_values(fields["log_density"], value)
            elif name in EXPLANATION_FIELDS:
                continue
            if flat and value.ndim == 2:
                columns |= {flat_name(name, place): pa.array(each) for place, each in enumerate(value.T)}
            else:
                columns[name] = column_of(value)
            if name == "label" and self._family.classes:
                columns["class"] = pa.array(self._family.classes, pa.string()).take(
                    pa.array(value, mask=value < 0)
                )
        return columns

    def _no_quantile(self, n_rows: int) -> Notice:
        way_out = "Use p_value" if self._calibration else "Fit with options.calibrate for a p_value"
        detail = (
            f"density_quantile is null in {n_rows:,} of the rows, as they have a missing cell. "
            f"{way_out}, which ranks such rows too."
        )
        return Notice("no_density_quantile", detail)

    def impute(self, table: Table, resume: Resume = None) -> pa.Table:
        """The table, with the model's columns filled in and every other cell as it was."""

        def fill(rows: Rows) -> Fields:
            missing = ~np.isfinite(rows.values)
            values = np.where(missing, self.predictor.impute(rows), rows.values)
            return {"values": values.T, "missing": missing.T}

        table.refuse_strays(table.names, self.layout.missing_codes)  # they would come back as null
        scoring = self.scoring(table, self.continuation(resume))
        filled = arrays.join([fields for _, fields in scoring.apply(fill)])
        cells = table.read(table.names)
        columns = dict(zip(table.names, cells.columns, strict=True))
        for variable, values, missing in zip(
            self.layout.variables, filled["values"].T, filled["missing"].T, strict=True
        ):
            if variable.name not in columns:
                columns[variable.name] = decode(variable, values)
            elif missing.any():
                codes = self.layout.missing_codes.get(variable.name, [])
                columns[variable.name] = fill_cells(variable, columns[variable.name], values, codes)
        return pa.table(columns)

    def sample(self, n: int, seed: int) -> pa.Table:
        with np.errstate(all="ignore"):
            rows = self._family.sample(self._parameters, n, np.random.default_rng(seed))
            columns = {
                v.name: decode(v, values)
                for v, values in zip(self.layout.variables, rows.values, strict=True)
            }
        for variable in self.layout.variables:
            if variable.domain in ("count", "binary") and variable.levels is None:
                columns[variable.name] = columns[variable.name].cast(pa.int64())
        if self._family.unit == "item" and self.layout.group_column and rows.lengths is not None:
            columns = {
                self.layout.group_column: np.arange(len(rows.lengths)).repeat(rows.lengths) + 1,
                **columns,
            }
        return pa.table(columns)

    def forecast(
        self,
        steps: int,
        table: Table | None = None,
        resume: Resume = None,
        coverage: float = 0.95,
        reply_limits: Limits | None = None,
        future: Table | None = None,
    ) -> dict[str, Any]:
        """For a reply within `reply_limits`, the sequences come as an iterator, with arrays in place of lists."""
        if self._ends is None:
            raise unsupported("forecast")
        warnings: list[Notice] = []
        if table is None:
            if resume is False:
                detail = "Without data, a forecast continues the training sequences. Leave out continue, or send data."
                raise InvalidRequest("unsupported", detail, field="continue")
            continuation = self.continuation(True if resume is None else resume)
            assert continuation is not None
            names, carried = continuation.ends.names, continuation.ends.states
        else:
            scoring = self.scoring(table, self.continuation(resume))
            assert scoring.groups is not None
            next(scoring.apply(lambda rows: carried_of(self.predictor.infer(rows))))
            names, carried, warnings = (
                scoring.groups.names.to_pylist(),
                scoring.final_states,
                scoring.notices(),
            )
            refuse_first(overflows(carried, 0, "Sequence"))
        hint = "Ask for fewer steps, or send only some sequences as data"
        Limits().enforce("max_reply_rows", steps * len(names), "The number of steps over all sequences", hint)
        ahead = future_rows(self._family, self.layout, future, names, steps)
        with np.errstate(all="ignore"):
            if reply_limits:
                first = ahead and ahead.select(slice(1))
                step = self._family.forecast(
                    self._parameters, arrays.take(carried, slice(1)), 1, coverage, first
                )
                figures = [step.mean, step.lower, step.upper, step.probabilities]
                figures += (step.level_probabilities or {}).values()
                n_cells = steps * len(names) * sum(each.size for each in figures if each is not None)
                reply_limits.enforce(
                    "max_reply_cells", n_cells, "The number of figures in this forecast", hint
                )
            forecast = self._family.forecast(self._parameters, carried, steps, coverage, ahead)
        sequences = (
            {
                "sequence": name,
                **_sequence_forecast(self.layout, forecast, place, np.asarray if reply_limits else _lists),
            }
            for place, name in enumerate(names)
        )
        return {
            "columns": [variable.name for variable in modelled(self.layout)],
            "coverage": coverage,
            "sequences": sequences if reply_limits else list(sequences),
            "warnings": warnings,
        }


def _selected(table: Table, keep: Sequence[str]) -> list[str]:
    names = list(dict.fromkeys(each for name in keep for each in selected_columns(table, name)))
    table.places(names)
    return names


def _with_row_errors(
    checked: CheckedTable | None, span: slice, fields: Fields, columns: Columns
) -> tuple[slice, Columns]:
    """The span and the columns for the rows as they were given."""
    given, scored = checked.given_rows(span) if checked else (span, np.arange(span.stop - span.start))
    errors = overflows(fields, given.start, places=scored) | (checked.errors(given) if checked else {})
    return given, with_errors(columns, given.stop - given.start, scored, errors)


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
            [v.restore(column) for v, column in zip(modelled(layout), values.T, strict=True)], axis=1
        )
        reply[name] = listed(values)
    if forecast.probabilities is not None:
        reply["probabilities"] = listed(forecast.probabilities[place])
    if by_variable := forecast.level_probabilities:
        reply["level_probabilities"] = {
            variable.name: dict(
                zip(variable.levels, listed(by_variable[variable.name][place].T), strict=True)
            )
            for variable in modelled(layout)
            if variable.levels is not None
        }
    return reply


def _no_covariate(n_rows: int) -> Notice:
    detail = (
        f"{n_rows:,} of the rows lack a membership covariate, so they have no log_density, and the components' "
        "average weights stand in for their own. Fill in the covariates."
    )
    return Notice("missing_covariate", detail)
