"""Named objects in a local folder or an S3 bucket."""

import errno
import logging
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

import pyarrow as pa
from obstore.exceptions import BaseError, PermissionDeniedError

from emserve.errors import EmserveError, Unavailable
from emserve.tables.s3 import Bucket

logger = logging.getLogger(__name__)

OWNER = "emserve-database-id"
# obstore gives S3's status and code only in the text of its errors.
_S3_CODE = re.compile(r"<Code>(\w+)</Code>")
_S3_REFUSAL = re.compile(r"status code: (40[0134] [A-Za-z ]+)|(redirect) without LOCATION")


@contextmanager
def storage_errors(outage: Unavailable | None = None) -> Iterator[None]:
    """The full cause goes to the log only: it names paths and endpoints, which are not the caller's business.

    `outage` is raised for any failure, where the files are not the service's own.
    """
    try:
        yield
    except (OSError, BaseError) as error:
        cause = " ".join(str(error).partition("Debug source")[0].split())
        logger.warning("Storage failed: %s", cause)
        raise outage or _fault(cause, getattr(error, "errno", None)) from error


def _fault(cause: str, number: int | None) -> Unavailable:
    if number in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return Unavailable(
            "storage_full", "The disk is full, so nothing was stored. Free some space and try again."
        )
    if number in (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EEXIST):
        return Unavailable(
            "storage_refused",
            f"The folder for data cannot be used ({os.strerror(number)}). "
            "Correct its rights, or EMSERVE_DATA_DIR and EMSERVE_STORAGE_URL.",
        )
    code = match[1] if (match := _S3_CODE.search(cause)) else None
    if (refusal := _S3_REFUSAL.search(cause)) and code not in ("RequestTimeout", "NoSuchUpload"):
        if code == "NoSuchBucket":
            hint = "Create the bucket, or correct EMSERVE_STORAGE_URL"
        else:
            hint = "Check AWS_REGION, the credentials, and their right to read, write, list and delete"
        return Unavailable(
            "storage_refused", f"S3 answers {code or refusal[1] or 'with a redirect'}. {hint}."
        )
    return Unavailable(
        "storage_unavailable", "The storage of data sets cannot be read or written. Try again shortly."
    )


def lost_file(name: str, state: str) -> EmserveError:
    logger.error("A stored file is %s", state, extra={"file": name})
    return EmserveError(
        f"dataset_{state}",
        f"The stored file {name} is {state}. Restore it from a backup, or upload the data again.",
    )


class Storage:
    """`location` is a folder, a file:// URL, or s3://bucket/prefix with the usual AWS_* variables."""

    def __init__(self, location: str | Path) -> None:
        url = urlsplit(str(location))
        self._backend: _Folder | Bucket
        if url.scheme == "s3":
            self._backend = Bucket(str(location))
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
        with storage_errors(), self._open(name) as file:
            try:
                yield file
            except (pa.ArrowException, OSError) as error:
                # Arrow reports a wrong checksum or a broken page as a plain OSError with no number.
                is_damage = type(error) is OSError and error.errno is None
                if is_damage or not isinstance(error, OSError | MemoryError):
                    raise lost_file(name, "damaged") from error
                raise

    def _open(self, name: str) -> pa.NativeFile:
        try:
            return self._backend.open(name)
        except (FileNotFoundError, PermissionDeniedError) as error:
            # With the owner's id gone too, the whole storage is away, as a volume that is not mounted is.
            # Asking for it also brings out S3's code, which the reply to a HEAD lacks.
            if self.owner() and isinstance(error, FileNotFoundError):
                raise lost_file(name, "missing") from error
            raise

    def get(self, name: str) -> bytes | None:
        """None if there is no such object."""
        with storage_errors():
            try:
                return self._backend.get(name)
            except FileNotFoundError as error:
                if "NoSuchBucket" in str(error):
                    raise
                return None

    def owner(self) -> str | None:
        """The id of the database that this storage belongs to."""
        content = self.get(OWNER)
        return None if content is None else content.decode(errors="replace").strip()

    def set_owner(self, database_id: str) -> None:
        self.put(OWNER, database_id.encode())

    def check_writable(self) -> None:
        prefix = f"probe-{secrets.token_hex(8)}"
        self.put(f"{prefix}/empty", b"")
        self.delete(prefix)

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

    def size(self, prefix: str) -> int:
        """The bytes of everything under `prefix/`."""
        with storage_errors():
            return self._backend.size(prefix)

    @property
    def is_remote(self) -> bool:
        return isinstance(self._backend, Bucket)


class _Folder:
    """Not obstore's LocalStore, which never syncs to disk."""

    def __init__(self, root: Path) -> None:
        self.root = root.expanduser().absolute()

    @contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        path = self.root / name
        new_folders = [folder for folder in path.parents if not folder.exists()]
        path.parent.mkdir(parents=True, exist_ok=True)
        # Beside it, so that a sweep finds what a crash leaves.
        partial = path.with_name(f"{path.name}.{secrets.token_hex(4)}.partial")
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

    def get(self, name: str) -> bytes:
        return (self.root / name).read_bytes()

    def delete(self, prefix: str) -> None:
        with suppress(FileNotFoundError):
            shutil.rmtree(self.root / prefix)

    def size(self, prefix: str) -> int:
        n_bytes = 0
        for path in (self.root / prefix).glob("*"):
            with suppress(FileNotFoundError):  # another worker has just finished writing it
                n_bytes += path.stat().st_size
        return n_bytes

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
