"""The form for a new fit. Its fields follow the family's spec, so a new family needs no work here."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal, get_args, get_origin

import numpy as np
from pydantic import BaseModel
from pydantic_core import from_json
from starlette.datastructures import QueryParams

from emserve.errors import EmserveError
from emserve.families.registry import FAMILIES, parse_model
from emserve.limits import Limits
from emserve.schemas.requests import Options
from emserve.specs.column_selection import NUMERIC, ColumnSelector
from emserve.specs.covariance import StructureName
from emserve.tables.table import Table
from emserve_service.dashboard.formatting import describe_structure, humanize

OPTIONS = ("criterion", "n_starts", "bootstrap", "seed", "max_iter", "tol", "max_seconds", "accelerate")
PER_COLUMN = ("transforms", "distributions")
LABELS = {
    "n_components": "Components (K)", "n_starts": "Starts", "bootstrap": "Bootstrap replicates",
    "max_iter": "Most iterations", "tol": "Tolerance", "max_seconds": "Time limit in seconds",
}  # fmt: skip
HELP = {
    "n_components": "A number, several such as 2, 4, a range such as 2-5, or auto. The best by the criterion wins.",
    "covariance": "By default, full for one K, and otherwise the best of all.",
    "criterion": "Chooses among the candidates.",
    "seed": "The same seed gives the same result.",
    "max_iter": "For each run.",
    "bootstrap": "Gives standard errors and 95% intervals. 200 is usual.",
}
# Names that suggest a column for a role that must be filled.
ROLE_HINTS = {
    "item_column": "item|task|subject|question",
    "rater_column": "rater|worker|annotator|judge|coder",
    "vote_column": "vote|rating|label|answer",
    "response_column": "^y$|response|target|outcome",
}
_RANGE = re.compile(r"(?<![\w.-])(\d{1,4}) *[-–] *(\d{1,4})(?![\w.-])")


@dataclass(frozen=True)
class Control:
    path: str  # the request's field, as errors name it
    label: str
    help: str
    value: str
    blank: str | None  # what leaving it empty means; None if it is required
    choices: dict[str, str] = field(default_factory=dict)  # value → text; none for a text box


def family_blurb(family: str) -> str:
    first_paragraph = (FAMILIES[family].__doc__ or "").partition("\n\n")[0]
    return first_paragraph.replace("`n_components`", "K").replace("`", "")


def starting_model(family: str, table: Table, limits: Limits) -> dict[str, Any]:
    """Required roles filled by a guess, and the columns that the family would take by default."""
    spec, free = FAMILIES[family], list(table.columns)
    model: dict[str, Any] = {"family": family}
    for name, definition in spec.model_fields.items():
        if name.endswith("_column") and definition.is_required() and free:
            hinted = [c for c in free if re.search(ROLE_HINTS.get(name, name), c.name, re.IGNORECASE)]
            measured = [c for c in reversed(free) if c.type in NUMERIC and name == "response_column"]
            free.remove(column := [*hinted, *measured, *free][0])
            model[name] = column.name
    # Where no default works, nothing is ticked, and submitting says why.
    with suppress(EmserveError, ValueError), np.errstate(all="ignore"):
        resolved, _ = parse_model(model).resolve(ColumnSelector(table, limits, {}))
        model["columns"] = getattr(resolved, "columns", None) or []
        model |= {name: value for name, value in resolved if name.endswith("_column") and value is not None}
    return model


def values_of(request: dict[str, Any], names: list[str]) -> QueryParams:
    """A request as the form holds it. Columns go by index, as a browser rewrites line breaks in names."""
    model, options = dict(request["model"]), dict(request.get("options", {}))
    places = {name: str(place) for place, name in enumerate(names)}
    columns = [name for name in model.pop("columns", []) if name in places]
    values = [("name", request.get("name", "")), *(("model.columns", places[name]) for name in columns)]
    for name in PER_COLUMN:
        given = model.pop(name, {})
        by_column = given if isinstance(given, dict) else dict.fromkeys(columns, given)
        values += [(f"model.{name}.{places[c]}", value) for c, value in by_column.items() if c in places]
    for name, value in model.items():
        values.append(
            (f"model.{name}", places.get(value, "") if name.endswith("_column") else _to_string(value))
        )
    values += [(f"options.{name}", _to_string(options.pop(name))) for name in OPTIONS if name in options]
    values.append(("options", json.dumps(options) if options else ""))
    values.append(("metadata", json.dumps(request["metadata"]) if request.get("metadata") else ""))
    # Parameters in `init` follow the order of the columns, which need not be the table's.
    values.append(("order", " ".join(places[name] for name in columns)))
    return QueryParams(values)


def request_from(values: QueryParams, family: str, dataset_id: str, names: list[str]) -> dict[str, Any]:
    """The inverse of `values_of`. What is left empty takes the API's default."""
    fields, named = FAMILIES[family].model_fields, {str(place): name for place, name in enumerate(names)}
    model: dict[str, Any] = {"family": family}
    for name in _plain_fields(family):
        if text := values.get(f"model.{name}", "").strip():
            model[name] = named.get(text, text) if name.endswith("_column") else _read(text)
    if "columns" in fields:
        ticked = [place for place in values.getlist("model.columns") if place in named]
        places = [*dict.fromkeys([*(p for p in values.get("order", "").split() if p in ticked), *ticked])]
        if places or "order" in values:  # the form always sends `order`: no tick means none, not the default
            model["columns"] = [named[place] for place in places]
        for name in per_column_choices(family):
            if chosen := {named[p]: value for p in places if (value := values.get(f"model.{name}.{p}"))}:
                model[name] = chosen
    options = {name: text for name in OPTIONS if (text := values.get(f"options.{name}", "").strip())}
    return {
        "name": values.get("name") or None,
        "metadata": json_object(values, "metadata") or {},
        "data": {"dataset_id": dataset_id},
        "model": model,
        "options": (json_object(values, "options") or {}) | options,
    }


def model_controls(family: str, values: QueryParams) -> list[Control]:
    """Required ones first, and optional roles last."""
    controls = [_control(FAMILIES[family], "model", name, values) for name in _plain_fields(family)]
    return sorted(controls, key=lambda each: (each.blank is not None, each.path.endswith("_column")))


def option_controls(values: QueryParams) -> list[Control]:
    return [_control(Options, "options", name, values) for name in OPTIONS]


def per_column_choices(family: str) -> dict[str, list[str]]:
    fields = FAMILIES[family].model_fields
    return {
        name: [*dict.fromkeys(_literals(fields[name].annotation))] for name in PER_COLUMN if name in fields
    }


def label_of(name: str) -> str:
    return LABELS.get(name) or humanize(name)


def columns_label(family: str) -> str:
    return "Predictors" if "response_column" in FAMILIES[family].model_fields else "Columns"


def _plain_fields(family: str) -> list[str]:
    return [name for name in FAMILIES[family].model_fields if name not in ("family", "columns", *PER_COLUMN)]


def _control(schema: type[BaseModel], part: str, name: str, values: QueryParams) -> Control:
    definition, value = schema.model_fields[name], values.get(f"{part}.{name}", "")
    choices = ["true", "false"] if definition.annotation is bool else [*_literals(definition.annotation)]
    if name == "n_components":
        choices = []
    elif choices and value:
        choices.append(value)  # it may be a list of them
    default = "none" if name in ("bootstrap", "max_seconds") else "default"
    blank = (
        None
        if definition.is_required()
        else default
        if definition.default is None
        else _to_string(definition.default)
    )
    described = HELP.get(name) or (definition.description or "").replace("`", "")
    return Control(
        f"{part}.{name}",
        label_of(name),
        described,
        value,
        blank,
        {choice: _choice_text(name, choice) for choice in choices},
    )


def _choice_text(name: str, choice: str) -> str:
    is_structure = name == "covariance" and choice in get_args(StructureName)
    return f"{choice}: {describe_structure(choice)}" if is_structure else choice


def _literals(annotation: Any) -> Iterator[str]:
    if get_origin(annotation) is Literal:
        yield from get_args(annotation)
    else:
        for inner in get_args(annotation):
            yield from _literals(inner)


def _to_string(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(_to_string, value))
    return value if isinstance(value, str) else json.dumps(value)


def _read(text: str) -> str | list[str]:
    """A word or a list, with ranges written out. Numbers stay text, which the schema converts or refuses."""
    words = _RANGE.sub(_write_out, text).replace(",", " ").split()
    return words[0] if len(words) == 1 else words


def _write_out(span: re.Match[str]) -> str:
    return " ".join(map(str, range(int(span[1]), int(span[2]) + 1))) or span[0]


def json_object(values: QueryParams, name: str) -> dict[str, Any] | None:
    """None if the field holds anything else."""
    with suppress(ValueError):
        if isinstance(document := from_json(values.get(name, "").strip() or "{}"), dict):
            return document
    return None
