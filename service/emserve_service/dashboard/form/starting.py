"""What the form holds when it opens: a family's defaults, or an earlier fit's request."""

import re
from contextlib import suppress
from typing import Any

import numpy as np
from sqlalchemy import Row

from emserve.errors import EmserveError
from emserve.families.default import GAUSSIAN_FIELDS, OPEN_FAMILY
from emserve.families.registry import parse_model
from emserve.fitting.data_checks.repairs import repaired_table
from emserve.limits import Limits
from emserve.specs.column_selection import ColumnSelector
from emserve.specs.kinds import require_numeric
from emserve.tables.table import Table
from emserve.tables.views import TableView
from emserve_service.dashboard.commands import given_fields, request_of
from emserve_service.dashboard.form.shapes import AUTOMATIC, fields_of

# Names that suggest a column for a role that must be filled.
ROLE_HINTS = {
    "item_column": "item|task|subject|question",
    "rater_column": "rater|worker|annotator|judge|coder",
    "vote_column": "vote|rating|label|answer",
    "response_column": "^y$|response|target|outcome",
}


def starting_model(family: str, table: Table, kinds: dict[str, Any], limits: Limits) -> dict[str, Any]:
    """Required roles filled by a guess, and the columns that the family would take by default, given these kinds."""
    # A stray word would refuse the whole choice. Its column is ticked, and submitting says what to do.
    strays = {each.name: each.model_copy(update={"stray": None}) for each in table.columns if each.stray}
    table = TableView(table, strays)
    free = list(table.columns)
    model: dict[str, Any] = {"family": family or OPEN_FAMILY}
    for name, definition in fields_of(family, "model").items():
        if name.endswith("_column") and definition.is_required() and free:
            hinted = [c for c in free if re.search(ROLE_HINTS.get(name, name), c.name, re.IGNORECASE)]
            measured = [c for c in reversed(free) if not require_numeric(c) and name == "response_column"]
            free.remove(column := [*hinted, *measured, *free][0])
            model[name] = column.name
    # Where no default works, nothing is ticked, and submitting says why.
    with suppress(EmserveError, ValueError), np.errstate(all="ignore"):
        spec = parse_model(model | {"kinds": {name: kinds[name] for name in kinds if table.has(name)}})
        selector = ColumnSelector(repaired_table(spec, table, limits.max_levels), limits, {})
        resolved, _ = spec.with_declared_weight(selector).resolve(selector)
        model |= _columns_and_roles(resolved.model_dump(mode="json"))
    return model


def request_as_made(fit: Row[Any], plan: dict[str, Any]) -> dict[str, Any]:
    """The fit's request, with its family, and with all else open that was left open."""
    request = request_of(fit)
    return request | {"model": plan.get("requested_model") or request["model"]}


def request_to_edit(fit: Row[Any], plan: dict[str, Any], field: str) -> tuple[dict[str, Any], str]:
    """With its family. That stays open if it was, unless `field`, which is to be changed, depends on it."""
    request = request_as_made(fit, plan)
    # The form shows which columns are used, so those are never open.
    model = request["model"] | _columns_and_roles(fit.model)
    is_open = plan.get("has_default_family") and plan.get("requested_model")
    if not is_open or field.removeprefix("model.") in GAUSSIAN_FIELDS:
        return request | {"model": model}, fit.family
    named = {name: value for name, value in model.items() if name not in GAUSSIAN_FIELDS}
    return request | {"model": named}, AUTOMATIC


def request_for_candidate(fit: Row[Any], candidate: Row[Any]) -> dict[str, Any]:
    return request_of(fit) | {"model": given_fields(candidate.model) | _columns_and_roles(candidate.model)}


def _columns_and_roles(model: dict[str, Any]) -> dict[str, Any]:
    return {
        name: model[name] for name in model if name.endswith("_column") or name in ("columns", "weight_type")
    }
