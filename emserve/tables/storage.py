"""Named objects in a local folder or an S3 bucket."""

import errno
import io
import logging
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

import obstore
import pyarrow as pa
from obstore.exceptions import BaseError
from obstore.store import S3Store

from emserve.errors import Unavailable

logger = logging.getLogger(__name__)


@contextmanager
def storage_errors() -> Iterator[None]:
    """The cause goes to the log only: it names paths and endpoints, which are not the caller's business."""
    try:
        yield
    except (OSError, BaseError) as error:
        logger.warning("Storage failed: %s", str(error).partition("\n")[0])
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise Unavailable(
                "storage_full", "The disk is full, so nothing was stored. Free some space and try again."
            ) from error
        raise Unavailable(
            "storage_unavailable", "The storage of data sets cannot be read or written. Try again shortly."
        ) from error


class Storage:
    """`location` is a folder, a file:// URL, or s3://bucket/prefix with the usual AWS_* variables."""

    def __init__(self, location: str | Path) -> None:
        url = urlsplit(str(location))
        self._backend: _Folder | _Bucket
        if url.scheme == "s3":
            self._backend = _Bucket(str(location))
        elif url.scheme == "file":
            self._backend = _Folder(Path(url2pathname(url.netloc + url.path)))
        elif "://" in str(location):
            raise ValueError(f"The storage URL must be a folder or start with s3://, not {url.scheme}://.")
        else:
            self._backend = _Folder(Path(location))

    @contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        """A path to write to. On a clean exit the object appears whole, and is durable."""
        with storage_errors(), self._backend.writing(name) as path:
            yield path

    @contextmanager
    def reading(self, name: str) -> Iterator[pa.NativeFile]:
        """A seekable file that fetches only the ranges that are read."""
        with storage_errors(), self._backend.open(name) as file:
            try:
                yield file
            except pa.ArrowInvalid as error:
                raise OSError(f"{name} is damaged: {error}") from error

    def put(self, name: str, content: bytes) -> None:
        with self.writing(name) as path:
            path.write_bytes(content)

    def delete(self, prefix: str) -> None:
        """Everything under `prefix/`, if there is anything."""
        if {"", ".", ".."} & set(prefix.split("/")):
            raise ValueError(f"{prefix!r} is not the prefix of an object's name.")
        with storage_errors():
            self._backend.delete(prefix)

    def list(self) -> Iterator[tuple[str, datetime]]:
        """Each object's name, and when it was last written."""
        with storage_errors():
            yield from self._backend.list()

    @property
    def is_remote(self) -> bool:
        return isinstance(self._backend, _Bucket)


class _Folder:
    """Not obstore's LocalStore, which never syncs to disk."""

    def __init__(self, root: Path) -> None:
        self.root = root.expanduser().absolute()

    @contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        path = self.root / name
        new_folders = [folder for folder in path.parents if not folder.exists()]
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(
            path.name + ".partial"
        )  # beside it, so that a sweep finds what a crash leaves
        try:
            yield partial
            _sync(partial)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
        if os.name == "posix":
            for folder in path.parents[: len(new_folders) + 1]:
                _sync(folder)

    def open(self, name: str) -> pa.NativeFile:
        return pa.OSFile(str(self.root / name))

    def delete(self, prefix: str) -> None:
        with suppress(FileNotFoundError):
            shutil.rmtree(self.root / prefix)

    def list(self) -> Iterator[tuple[str, datetime]]:
        for folder, _, files in os.walk(self.root):
            for path in (Path(folder, file) for file in files):
                with suppress(FileNotFoundError):
                    written = datetime.fromtimestamp(path.stat().st_mtime, UTC)
                    yield path.relative_to(self.root).as_posix(), written


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class _Bucket:
    def __init__(self, url: str) -> None:
        endpoints = (
            os.environ.get(f"AWS_{name}", "") for name in ("ENDPOINT_URL_S3", "ENDPOINT_URL", "ENDPOINT")
        )
        self.store = S3Store.from_url(
            url,
            client_options={"allow_http": any(endpoint.startswith("http://") for endpoint in endpoints)},
            # The default retries for three minutes, and a request is waiting.
            retry_config={"max_retries": 3, "retry_timeout": timedelta(seconds=10)},
        )

    @contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(prefix="emserve-") as folder:
            path = Path(folder, "object")
            yield path
            obstore.put(
                self.store, name, path, chunk_size=max(2**23, path.stat().st_size // 9000), max_concurrency=4
            )

    def open(self, name: str) -> pa.NativeFile:
        return pa.PythonFile(_RangedFile(self.store, name), mode="r")

    def delete(self, prefix: str) -> None:
        for page in obstore.list(self.store, prefix):
            obstore.delete(self.store, [item["path"] for item in page])

    def list(self) -> Iterator[tuple[str, datetime]]:
        for page in obstore.list(self.store):
            yield from ((item["path"], item["last_modified"]) for item in page)


class _RangedFile(io.RawIOBase):
    """One GET for each read. obstore's own reader reads ahead, into columns that were not asked for."""

    def __init__(self, store: S3Store, name: str) -> None:
        self.store, self.name = store, name
        self.size, self.position = obstore.head(store, name)["size"], 0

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
        return bytes(obstore.get_range(self.store, self.name, start=start, end=self.position))
