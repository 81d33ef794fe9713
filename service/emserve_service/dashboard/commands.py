"""A request as text to paste into a shell or a program. Users' text is only ever inside a literal."""

import json
import shlex
from pprint import pformat
from typing import Any

from sqlalchemy import Row

from emserve.families.registry import FAMILIES
from emserve.schemas.requests import Options


def request_of(fit: Row[Any]) -> dict[str, Any]:
    """The request that submits the same fit again, without empty fields and default options."""
    request = {
        "name": fit.name,
        "metadata": fit.metadata,
        "data": {"dataset_id": fit.dataset_id},
        "model": given_fields(fit.model),
        "options": Options.model_validate(fit.options).model_dump(mode="json", exclude_defaults=True),
    }
    return {name: value for name, value in request.items() if value}


def given_fields(model: dict[str, Any]) -> dict[str, Any]:
    """Without those that are at their defaults, or empty. No columns is not the default, which is all."""
    spec = FAMILIES[model["family"]]
    return {
        name: value
        for name, value in model.items()
        if name == "n_components"
        or value not in (None, {}, spec.model_fields[name].default)
        or (value == {} and name in spec.meaningful_when_empty)
    }


def without_data(request: dict[str, Any]) -> str:
    return _as_json({name: value for name, value in request.items() if name != "data"})


def as_curl(base_url: str, request: dict[str, Any], needs_key: bool) -> str:
    return f"{_curl(base_url + 'v1/fits?wait=60', needs_key)} --json {shlex.quote(_as_json(request))}"


def _as_json(request: dict[str, Any]) -> str:
    fields = (
        f"  {json.dumps(name)}: {json.dumps(value, ensure_ascii=False)}" for name, value in request.items()
    )
    return "{\n" + ",\n".join(fields) + "\n}"


def upload_as_curl(base_url: str, needs_key: bool) -> str:
    return f"{_curl(base_url + 'v1/datasets?name=data.csv', needs_key)} --data-binary @data.csv"


def _curl(url: str, needs_key: bool) -> str:
    key = ' -H "Authorization: Bearer $EMSERVE_API_KEY"' if needs_key else ""
    return f"curl {shlex.quote(url)}{key}"


def as_python(base_url: str, request: dict[str, Any]) -> str:
    arguments = [f"client.get_dataset({request['data']['dataset_id']!r})"]
    for name, value in request.items():
        if name != "data":
            literal = pformat(value, width=64, compact=True, sort_dicts=False)
            arguments.append(f"{name}=" + literal.replace("\n", "\n" + " " * (5 + len(name))))
    listed = "".join(f"    {argument},\n" for argument in arguments)
    return (
        f"import emserve\n\nclient = emserve.Client({base_url.rstrip('/')!r})\nfit = client.fit(\n{listed})"
    )
