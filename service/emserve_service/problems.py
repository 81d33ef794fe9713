"""Every failure as an RFC 9457 problem."""

from collections.abc import Mapping, Sequence
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import ValidationError
from pydantic_core import to_json
from starlette.exceptions import HTTPException

from emserve.errors import EmserveError, InvalidRequest, NotFound
from emserve_service.dashboard.pages import error_page, wants_page

MEDIA_TYPE = "application/problem+json"
FAULTS_SHOWN = 5
FAULTS_READ = 10_000  # listing millions would take gigabytes
QUOTED_LENGTH = 100
HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "5"}, 503: {"Retry-After": "1"}}


class MethodNotAllowed(EmserveError):
    status = 405


def problem(error: EmserveError, headers: Mapping[str, str] | None = None) -> Response:
    body = {
        "type": "about:blank",
        "title": HTTPStatus(error.status).phrase,
        "status": error.status,
        "code": error.code,
        "detail": error.detail,
        "field": error.field,
    }
    return Response(to_json(body), error.status, headers or HEADERS.get(error.status), MEDIA_TYPE)


def invalid_body(error: ValidationError, sent: Any) -> InvalidRequest:
    if error.error_count() > FAULTS_READ:
        detail = f"The request has {error.error_count():,} unknown or invalid fields. /docs shows its shape."
        return InvalidRequest("invalid_request", detail)
    return _invalid_fields(error.errors(include_url=False, include_input=False), sent)


def _invalid_fields(faults: Sequence[Mapping[str, Any]], sent: Any) -> InvalidRequest:
    """Word pydantic's complaints about the document `sent`. Values are left out: they may be users' rows."""
    complaints: dict[str, list[str]] = {}
    for fault in faults:
        messages = complaints.setdefault(_field_path(fault, sent), [])
        if (message := _message(fault)) not in messages:
            messages.append(message)
    sentences = [
        f"{f'`{field}`' if field else 'The request'}: {'; or '.join(messages)}."
        for field, messages in list(complaints.items())[:FAULTS_SHOWN]
    ]
    if len(complaints) > FAULTS_SHOWN:
        sentences.append(f"{len(complaints) - FAULTS_SHOWN:,} more fields are at fault.")
    return InvalidRequest("invalid_request", " ".join(sentences), field=next(iter(complaints)) or None)


def _field_path(fault: Mapping[str, Any], sent: Any) -> str:
    """A fault's place in the document, without the names of union members that pydantic puts in between."""
    path = []
    for depth, step in enumerate(fault["loc"], start=1):
        in_object = isinstance(sent, dict) and step in sent
        in_list = isinstance(sent, list) and isinstance(step, int) and step < len(sent)
        if in_object or in_list:
            sent = sent[step]
            path.append(str(step)[:QUOTED_LENGTH])
        elif fault["type"] == "missing" and depth == len(fault["loc"]):
            path.append(str(step))
    return ".".join(path)


def _message(fault: Mapping[str, Any]) -> str:
    match fault["type"]:
        case "extra_forbidden":
            return "unknown field; check its spelling and place, or leave it out"
        case "missing":
            return "this field is required"
        case "union_tag_invalid":
            return "{discriminator} is {tag!r:.100}, which is none of {expected_tags}".format_map(
                fault["ctx"]
            )
        case "model_type" | "model_attributes_type" | "dict_type":
            return "should be a JSON object"
    return fault["msg"].removeprefix("Value error, ").removeprefix("Input ").rstrip(".")


async def _our_error(request: Request, error: EmserveError) -> Response:
    return problem(error)


async def _bad_parameters(request: Request, error: RequestValidationError) -> Response:
    # FastAPI's locations read ("query", "limit", ...).
    faults = [{**fault, "loc": fault["loc"][1:2]} for fault in error.errors()]
    return problem(_invalid_fields(faults, {step: None for fault in faults for step in fault["loc"]}))


async def _no_such_route(request: Request, error: HTTPException) -> Response:
    if error.status_code == HTTPStatus.METHOD_NOT_ALLOWED:
        # Starlette would name the methods of only the first route on this path.
        methods = request.app.openapi()["paths"].get(getattr(request.scope.get("route"), "path", None))
        allowed = ", ".join(methods).upper() if methods else (error.headers or {})["Allow"]
        headers = {"Allow": allowed.replace("GET", "GET, HEAD")}
        detail = "This path does not take that method. The routes are listed at /docs."
        return problem(MethodNotAllowed("method_not_allowed", detail), headers)
    if wants_page(request):
        return error_page(request, NotFound("route_not_found", "There is no such page."))
    return problem(NotFound("route_not_found", "There is no such path. The routes are listed at /docs."))


def answer_with_problems(app: FastAPI) -> None:
    app.exception_handler(EmserveError)(_our_error)
    app.exception_handler(RequestValidationError)(_bad_parameters)
    app.exception_handler(HTTPStatus.NOT_FOUND)(_no_such_route)
    app.exception_handler(HTTPStatus.METHOD_NOT_ALLOWED)(_no_such_route)
