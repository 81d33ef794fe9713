"""Objects in an S3 bucket, for the service's own storage and for sources of parts."""

import io
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime, timedelta
from pathlib import Path

import httpx
import obstore
import pyarrow as pa
from obstore.exceptions import BaseError
from obstore.store import S3Store

from emserve.errors import EmserveError

RETRY_SECONDS = 10  # obstore's default is three minutes, and a request is waiting
ENDPOINT_VARIABLES = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")


class Bucket:
    def __init__(self, url: str) -> None:
        self.store = open_bucket(url)

    @contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(prefix="emserve-") as folder:
            path = Path(folder, "object")
            yield path
            obstore.put(
                self.store, name, path, chunk_size=max(2**23, path.stat().st_size // 9000), max_concurrency=4
            )

    def open(self, name: str) -> pa.NativeFile:
        def fetch(start: int, end: int) -> bytes:
            return bytes(obstore.get_range(self.store, name, start=start, end=end))

        return pa.PythonFile(RangedFile(obstore.head(self.store, name)["size"], fetch), mode="r")

    def get(self, name: str) -> bytes:
        return bytes(obstore.get(self.store, name).bytes())

    def delete(self, prefix: str) -> None:
        for page in obstore.list(self.store, prefix):
            obstore.delete(self.store, [item["path"] for item in page])

    def size(self, prefix: str) -> int:
        return sum(item["size"] for page in obstore.list(self.store, prefix) for item in page)

    def list(self) -> Iterator[tuple[str, datetime]]:
        for page in obstore.list(self.store):
            yield from ((item["path"], item["last_modified"]) for item in page)


def open_bucket(url: str) -> S3Store:
    schemes = [_endpoint_scheme(name) for name in ENDPOINT_VARIABLES if name in os.environ]
    try:
        return S3Store.from_url(
            url,
            client_options={"allow_http": "http" in schemes},
            retry_config={
                "retry_timeout": timedelta(seconds=RETRY_SECONDS),
                "max_retries": 1000,  # so that the time alone decides
                "backoff": {"max_backoff": timedelta(seconds=1)},
            },
        )
    except (BaseError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        detail = f"S3 cannot be set up ({cause}). Correct EMSERVE_STORAGE_URL or the AWS_* variables."
        raise EmserveError("bad_setting", detail) from None


def _endpoint_scheme(variable: str) -> str:
    """obstore panics, at its first request, on an endpoint that is no URL."""
    with suppress(httpx.InvalidURL):
        url = httpx.URL(os.environ[variable])
        if url.scheme in ("http", "https") and url.host and "%" not in url.host and (url.port or 0) < 2**16:
            return url.scheme
    raise EmserveError("bad_setting", f"{variable} must be a URL such as https://s3.example.com:9000.")


class RangedFile(io.RawIOBase):
    """One GET for each read. obstore's own reader reads ahead, into columns that were not asked for."""

    def __init__(self, size: int, fetch: Callable[[int, int], bytes]) -> None:
        self.size = size
        self.position = 0
        self._fetch = fetch

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self.position = offset + (0, self.position, self.size)[whence]
        return self.position

    def read(self, size: int = -1) -> bytes:
        start = self.position
        self.position = self.size if size < 0 else min(start + size, self.size)
        if self.position <= start:
            return b""
        return self._fetch(start, self.position)
