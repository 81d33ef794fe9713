"""What the service chose by itself, in plain words, and the way to overrule each choice."""

import json
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Row

from emserve.errors import split_notices
from emserve_service.dashboard.form.starting import request_as_made
from emserve_service.dashboard.form.wording import in_plain_words, label_of, without_advice
from emserve_service.dashboard.formatting import shorten

# A field of `model` → the value that undoes whatever was chosen for it, and what that means.
OPPOSITES: dict[str, tuple[Any, str]] = {
    "missing": ({}, "Keep these values"),
    "dummies": ({}, "Keep the columns apart"),
    "transforms": ({}, "Use no transforms"),
    "point_masses": ({}, "Use no point masses"),
    "steps": ({}, "Take cells as exact"),
    "dependent_raters": ([], "Take the raters for independent"),
    "prior": ("none", "Use no prior"),
    "weight_column": (None, "Use equal weights"),
}


@dataclass(frozen=True)
class ShownDecision:
    code: str
    detail: str
    field: str
    action: str
    opposite: (
        str | None
    )  # the request that undoes it, as JSON. Without one, the form asks for the user's choice


def decisions_of(fit: Row[Any], plan: dict[str, Any]) -> list[ShownDecision]:
    """Of a fit that has ended, or so far."""
    request = request_as_made(fit, plan)
    model = fit.result["model"] if fit.result else fit.model
    return [_shown(each, request, model) for each in split_notices(fit.warnings)["decisions"]]


def _shown(decision: dict[str, str], request: dict[str, Any], model: dict[str, Any]) -> ShownDecision:
    code, field = decision["code"], decision["field"]
    name = field.partition(".")[2]
    detail = in_plain_words(without_advice(decision["detail"], field))
    # A series reports its choice of a scale also where it keeps its own.
    if name not in OPPOSITES or (name == "transforms" and not model.get(name)):
        return ShownDecision(code, detail, field, f"Change “{label_of(name)}”…", None)
    value, action = OPPOSITES[name]
    changes = {name: value} | ({"weight_type": "frequency"} if name == "weight_column" else {})
    opposite = request | {
        "name": f"{shorten(request.get('name', 'Fit'))} ({action.lower()})",
        "model": request["model"] | changes,
    }
    return ShownDecision(code, detail, field, action, json.dumps(opposite))
