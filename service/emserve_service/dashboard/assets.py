"""Styles, scripts and plotly's bundle, under URLs that change with their content and so never go stale."""

import gzip
import hashlib
from functools import cache
from importlib.metadata import distribution
from pathlib import Path

from fastapi import Request, Response

from emserve.errors import NotFound

PREFIX = "/static/"
MEDIA_TYPES = {".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}

_PLOTLY = distribution("plotly")
_OURS = {path.name: path for path in sorted(Path(__file__).with_name("static").iterdir())}
_OUR_VERSION = hashlib.sha256(b"".join(path.read_bytes() for path in _OURS.values())).hexdigest()[:12]
_FILES = {name: (_OUR_VERSION, path) for name, path in _OURS.items()} | {
    "plotly.js": (_PLOTLY.version, Path(str(_PLOTLY.locate_file("plotly/package_data/plotly.min.js"))))
}


def asset_url(name: str) -> str:
    return f"{PREFIX}{_FILES[name][0]}/{name}"


def send_asset(request: Request, version: str, name: str) -> Response:
    if name not in _FILES:
        raise NotFound("route_not_found", "There is no such file.")
    current, path = _FILES[name]
    # During an upgrade, a page from another process may ask for a version that this one lacks.
    caching = "public, max-age=31536000, immutable" if version == current else "no-store"
    headers, media_type = {"Cache-Control": caching, "Vary": "Accept-Encoding"}, MEDIA_TYPES[path.suffix]
    if "gzip" in request.headers.get("accept-encoding", ""):
        return Response(_compressed(path), 200, headers | {"Content-Encoding": "gzip"}, media_type)
    return Response(path.read_bytes(), 200, headers, media_type)


@cache
def _compressed(path: Path) -> bytes:
    return gzip.compress(path.read_bytes(), compresslevel=6)
