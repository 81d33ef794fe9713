"""Why the form for a new fit was refused: each message beside its field, in the form's words.

Errors are keyed by the path of their control, or by "" for the top of the form.
"""

import re
from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError
from starlette.datastructures import QueryParams

from emserve.errors import EmserveError
from emserve.families.registry import FAMILIES
from emserve.schemas.requests import Options
from emserve.tables.columns import quoted
from emserve_service.dashboard.fit_form import json_object
from emserve_service.dashboard.form_fields import PER_COLUMN, columns_label, field_kinds, label_of

OPTIONS = field_kinds(Options)
JSON_FIELDS = ("options", "metadata")
# By pydantic's type of error. They are filled in from its context.
_MESSAGES = {
    "int_parsing": "Enter a whole number.",
    "float_parsing": "Enter a number, such as 0.5 or 1e-6.",
    "finite_number": "Enter a finite number.",
    "greater_than": "Enter a number above {gt:,.0f}.",
    "greater_than_equal": "Enter {ge:,.0f} or more.",
    "less_than_equal": "Enter {le:,.0f} or less.",
    "string_too_long": "Use at most {max_length} characters.",
    "string_type": "Put the value in double quotes.",
    "extra_forbidden": "There is no such option.",
    "missing": "Choose one.",
}
_SIZES = "Enter a whole number from 1, several such as 2, 4, a range such as 2-5, or auto."
# A field's name in a message of the API. Quoted text is matched first, so that users' names are left alone.
_FIELD_NAME = re.compile(
    r"""(?<!\w)(?:'[^']*'|"[^"]*")|\b(?:(?:model|options)\.([a-z_]+)|([a-z]+(?:_[a-z]+)+|(?<=and in )columns))\b"""
)


def json_errors(values: QueryParams) -> dict[str, str]:
    message = 'Write a JSON object, such as {"name": "value"}, or leave this empty.'
    return {name: message for name in JSON_FIELDS if json_object(values, name) is None}


def schema_errors(error: ValidationError, family: str, values: QueryParams) -> dict[str, str]:
    """The first fault of each control."""
    errors: dict[str, str] = {}
    for fault in error.errors(include_url=False, include_input=False):
        part, *inner = (str(step) for step in fault["loc"] if step != family)  # the union's tag is no field
        name = inner[0] if inner else ""
        if part == "options" and not values.get(f"options.{name}", "").strip():  # it came from the JSON
            path = part
        else:
            path = _control_of(f"{part}.{name}", family)
        message = _SIZES if name == "n_components" else _message(fault)
        errors.setdefault(path, f"{quoted(name)}: {message}" if path in JSON_FIELDS and name else message)
    return errors


def refusal_errors(error: EmserveError, family: str, values: QueryParams, names: list[str]) -> dict[str, str]:
    """What the service found wrong once it had looked at the data."""
    if error.code == "no_columns":
        return {"model.columns": "Tick at least one column."}
    paths = {name: f"model.{name}" for name in FAMILIES[family].model_fields if name != "family"}
    paths |= {name: f"options.{name}" for name in OPTIONS}
    mentioned = []

    def reword(match: re.Match[str]) -> str:
        if (name := match[1] or match[2]) not in paths:
            return match[0]
        mentioned.append(paths[name])
        return f"“{columns_label(values) if name == 'columns' else label_of(name)}”"

    message = _FIELD_NAME.sub(reword, error.detail)
    field = error.field
    if field in (None, "model.columns"):
        field = _field_of_column(error.detail, values, names) or field
    return {_control_of(field or next(iter(mentioned), ""), family): message}


def _message(fault: Mapping[str, Any]) -> str:
    if fault["type"] in _MESSAGES:
        return _MESSAGES[fault["type"]].format_map(fault.get("ctx", {}))
    message = fault["msg"].removeprefix("Value error, ").replace("Input should", "This should")
    return f"{message[:1].upper()}{message[1:].rstrip('.')}."


def _control_of(field: str, family: str) -> str:
    part, name, *_ = *field.split("."), ""
    if part == "model" and name in FAMILIES[family].model_fields.keys() - {"family"}:
        return "model.columns" if name in PER_COLUMN else f"model.{name}"
    if part == "options" and name in OPTIONS:
        return f"options.{name}"
    return part if part in ("name", *JSON_FIELDS) else ""


def _field_of_column(detail: str, values: QueryParams, names: list[str]) -> str | None:
    """An error about a column opens with its name. It belongs where that column was chosen."""
    for place, name in enumerate(names):
        if detail.startswith(f"Column {quoted(name)} "):
            if str(place) in values.getlist("model.columns"):
                return "model.columns"
            chosen = (path for path, value in values.multi_items() if value == str(place))
            roles = (path for path in chosen if path.endswith(("_column", "_columns")))
            return next(roles, "model.columns")
    return None
