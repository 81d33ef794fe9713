"""The model families."""

import inspect
from functools import cache
from typing import Any

from fastapi import Response

from emserve.families.registry import FAMILIES
from emserve.schemas.responses import Family, Page
from emserve_service.bodies import reply
from emserve_service.paging import Cursor, Limit, page_of
from emserve_service.routing import api_router

router = api_router("Families")


@router.get("/v1/families", response_model=Page[Family])
def list_families(limit: Limit = 100, cursor: Cursor = None) -> Response:
    """Each family with the JSON schema of its `model`, and a request that works as it stands."""
    return reply(page_of(_families(), "family", limit, cursor))


@cache
def _families() -> list[dict[str, Any]]:
    return [
        {
            "family": name,
            "description": inspect.getdoc(spec),
            "schema": spec.model_json_schema(),
            "example": spec.example_request(),
        }
        for name, spec in FAMILIES.items()
    ]
