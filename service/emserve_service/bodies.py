"""JSON bodies, in and out. They are read within limits, whatever their Content-Type."""

from collections.abc import AsyncIterator, Mapping
from typing import Any, TypeVar

import numpy as np
from fastapi import Request, Response
from pydantic import BaseModel, ValidationError
from pydantic_core import from_json, to_json

from emserve.errors import InvalidRequest
from emserve.limits import Limits
from emserve_service.problems import invalid_body

Schema = TypeVar("Schema", bound=BaseModel)

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))


async def limited_stream(
    request: Request, limits: Limits, limit: str, subject: str, hint: str
) -> AsyncIterator[bytes]:
    """The request's body in chunks. One that declares too great a length is refused before any is read."""
    limits.enforce(limit, int(request.headers.get("content-length", 0)), subject, hint)
    received = 0
    async for chunk in request.stream():
        received += len(chunk)
        limits.enforce(limit, received, f"{subject} so far", hint)
        yield chunk


async def read_json(request: Request, limits: Limits) -> bytes:
    hint = "Upload the table to /v1/datasets and give its dataset_id"
    chunks = limited_stream(request, limits, "max_json_bytes", "The size of the JSON body in bytes", hint)
    return b"".join([chunk async for chunk in chunks])


def parse(body: bytes, schema: type[Schema], limits: Limits) -> Schema:
    """Decode and validate a body. An empty one is an object with no fields."""
    if body.count(b"[") + body.count(b"{") > limits.max_json_depth:
        limits.enforce("max_json_depth", _depth(body), "The depth of the JSON body", "Nest it less deeply")
    try:
        # This parser keeps every digit of a long identifier. It lets NaN and Infinity through,
        # so that they are refused later by column and row.
        document = from_json(body or b"{}")
    except ValueError as error:
        raise InvalidRequest("invalid_json", f"The body is not valid JSON in UTF-8: {error}.") from None
    return validate(document, schema)


def validate(document: Any, schema: type[Schema]) -> Schema:
    try:
        return schema.model_validate(document)
    except ValidationError as error:
        raise invalid_body(error, document) from None


def _depth(body: bytes) -> int:
    plain = body.replace(b"\\\\", b"").replace(b'\\"', b"")  # now every quote opens or closes a string
    marks = np.frombuffer(plain.translate(None, _NOT_STRUCTURE), np.uint8)
    is_quote = marks == ord('"')
    brackets = marks[~(np.logical_xor.accumulate(is_quote) | is_quote)]
    opens = (brackets == ord("[")) | (brackets == ord("{"))
    return int(np.cumsum(np.where(opens, np.int8(1), np.int8(-1)), dtype=np.int32).max(initial=0))


def encode(document: Any) -> bytes:
    """JSON with null for NaN and infinity. It takes times, dataclasses and numpy values too."""
    return to_json(document, inf_nan_mode="null", fallback=lambda array: array.tolist())


def reply(document: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(encode(document), status, headers, "application/json")
