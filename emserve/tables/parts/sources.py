"""Files that are read where they lie. This is the only way to them, and it can only list and read."""

import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path

import obstore
import pyarrow as pa
from obstore.exceptions import PermissionDeniedError, PreconditionError

from emserve.errors import Conflict, Forbidden, Unavailable
from emserve.numerics import cancellation
from emserve.tables.s3 import RangedFile, open_bucket
from emserve.tables.storage import storage_errors
from emserve.uris import Uri

# Such tables keep the files of rows that were changed or removed, and list the current ones in a log.
TABLE_LOGS = {"_delta_log": "Delta", ".hoodie": "Hudi"}


@dataclass(frozen=True)
class SourceFile:
    uri: Uri
    version: str
    n_bytes: int


@dataclass(frozen=True)
class Sources:
    """What one project may read."""

    prefixes: Sequence[Uri]
    own: Sequence[Uri]  # where the service keeps its data

    def check(self, uri: Uri) -> Uri:
        """Gives where it leads, once links are followed. Both ends must be allowed."""
        if any(prefix.holds(uri) for prefix in self.prefixes):
            target = _resolved(uri)
            is_allowed = any(_resolved(prefix).holds(target) for prefix in self.prefixes)
            if is_allowed and not any(
                own.holds(target) or target.holds(own) for own in map(_resolved, self.own)
            ):
                return target
        raise Forbidden(
            "source_not_allowed",
            f"This project may not read {str(uri)[:500]}. A source lies, with any link followed, under one of "
            "the project's prefixes in EMSERVE_SOURCES, and apart from the service's own storage.",
        )

    def files(self, uri: Uri) -> Iterator[SourceFile]:
        """The file itself, or all the files in the folder, in their present versions and in no order."""
        self.check(uri)
        with _named_failures(uri):
            yield from _objects(uri) if uri.bucket else self._local_files(uri, ())

    def _local_files(self, uri: Uri, above: tuple[Uri, ...]) -> Iterator[SourceFile]:
        cancellation.check()
        target = self.check(uri)
        with _opened(target.path) as descriptor:
            status = os.fstat(descriptor)
            names = [entry.name for entry in os.scandir(descriptor)] if stat.S_ISDIR(status.st_mode) else []
        if stat.S_ISREG(status.st_mode):
            yield SourceFile(uri, _version(status), status.st_size)
        elif target not in above:  # or a link to its own folder would never end
            for name in names:
                if name in TABLE_LOGS or not is_hidden(name):
                    yield from self._local_files(uri.joined(name), (*above, target))

    def reading(self, file: SourceFile) -> AbstractContextManager[pa.NativeFile]:
        """Every byte that it gives is of the file's pinned version."""
        target = self.check(file.uri)
        return _reading_object(file) if target.bucket else _reading_local(file, target.path)


def is_hidden(name: str) -> bool:
    """Writers keep their marks, checksums and unfinished files under such names."""
    return name.startswith((".", "_"))


def _resolved(uri: Uri) -> Uri:
    return uri if uri.bucket else Uri.of_path(Path(os.path.realpath(uri.path)))


@contextmanager
def _opened(path: Path) -> Iterator[int]:
    """Segment by segment, following no link: one may have been put there since the path was checked."""
    descriptor = os.open("/", os.O_RDONLY)
    try:
        for place, name in enumerate(path.parts[1:], 2):
            # A folder on the way need not be listable, and opening a pipe must not wait for a writer.
            mode = getattr(os, "O_PATH", os.O_RDONLY) if place < len(path.parts) else os.O_RDONLY
            parent = descriptor
            descriptor = os.open(name, mode | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=parent)
            os.close(parent)
        yield descriptor
    finally:
        os.close(descriptor)


def _version(status: os.stat_result) -> str:
    """A copy can set the time of modification back, but not the time of the last change."""
    return f"{status.st_size}-{status.st_mtime_ns}-{status.st_ctime_ns}"


@contextmanager
def _reading_local(file: SourceFile, path: Path) -> Iterator[pa.NativeFile]:
    def fetch(start: int, end: int) -> bytes:
        content = os.pread(descriptor, end - start, start)
        if _version(os.fstat(descriptor)) != file.version:  # after reading, in case it is being written
            raise _changed(file.uri)
        return content

    with _named_failures(file.uri), _opened(path) as descriptor:
        if _version(os.fstat(descriptor)) != file.version:
            raise _changed(file.uri)
        yield pa.PythonFile(RangedFile(file.n_bytes, fetch), mode="r")


def _objects(uri: Uri) -> Iterator[SourceFile]:
    store = open_bucket(f"s3://{uri.bucket}")
    is_folder = False
    for page in obstore.list(store, uri.key):
        cancellation.check()
        for item in page:
            found = Uri(uri.bucket, tuple(item["path"].split("/")))
            if item["size"] and uri.holds(found):  # an empty object stands for a folder
                is_folder = True
                yield SourceFile(found, _tag(item["e_tag"]), item["size"])
    if uri.key and not is_folder:
        item = obstore.head(store, uri.key)
        yield SourceFile(uri, _tag(item["e_tag"]), item["size"])


def _tag(e_tag: str | None) -> str:
    return (e_tag or "").strip('"')


@contextmanager
def _reading_object(file: SourceFile) -> Iterator[pa.NativeFile]:
    store = open_bucket(f"s3://{file.uri.bucket}")

    def fetch(start: int, end: int) -> bytes:
        # Named here, since Arrow's reader takes an OSError for damage to the file.
        with _named_failures(file.uri):
            options: obstore.GetOptions = {"range": (start, end), "if_match": f'"{file.version}"'}
            reply = obstore.get(store, file.uri.key, options=options)
            if _tag(reply.meta["e_tag"]) != file.version:  # not every server heeds If-Match
                raise _changed(file.uri)
            return bytes(reply.bytes())

    yield pa.PythonFile(RangedFile(file.n_bytes, fetch), mode="r")


@contextmanager
def _named_failures(uri: Uri) -> Iterator[None]:
    with storage_errors(_unavailable(uri)):
        try:
            yield
        except PreconditionError:
            raise _changed(uri) from None
        except (FileNotFoundError, NotADirectoryError):
            detail = (
                f"The source {uri} does not exist, or no longer does. Make a data set of the files that do."
            )
            raise Conflict("source_missing", detail) from None
        except (PermissionError, PermissionDeniedError):
            detail = f"The service has no right to read the source {uri}. Let its API and workers list and read it."
            raise Conflict("source_denied", detail) from None


def _unavailable(uri: Uri) -> Unavailable:
    return Unavailable("source_unavailable", f"The source {uri} cannot be read now. Try again shortly.")


def _changed(uri: Uri) -> Conflict:
    return Conflict(
        "source_changed",
        f"The source {uri} has changed since the data set was made. Make a new data set to read it as it is now.",
    )
