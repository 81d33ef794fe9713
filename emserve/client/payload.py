"""How a caller's data travels: inline or as a file. Offline models read the same payloads, and so agree."""

import io
import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from datetime import date
from math import isinf
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Protocol

import numpy as np

from emserve.client import json_lines
from emserve.client.frames import Frame, frame_of, is_arrow_stream, json_cell, plain_rows, values_of
from emserve.client.optional import is_installed, require
from emserve.client.streams import copy_stream
from emserve.errors import InvalidRequest
from emserve.file_options import FILE_OPTIONS, REPEATABLE
from emserve.wire import position_names

INLINE_CELLS, INLINE_BYTES = 20_000, 2**20
NUMBER_BYTES = 24  # the longest float
NAME_LENGTH = 255


class ArrayOrFrame(Protocol):
    def __len__(self) -> int: ...


class Readable(Protocol):
    def read(self, size: int, /) -> bytes | str: ...


class ArrowStream(Protocol):
    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any: ...


class Stored:
    """Data that a service holds. It is apart from `Dataset`, so that local work imports no HTTP library."""

    id: str


Data = str | os.PathLike[str] | bytes | Readable | ArrowStream | Stored | ArrayOrFrame


@dataclass(frozen=True)
class File:
    path: Path
    options: dict[str, Any]
    as_inline: Callable[[], "Inline | None"] = lambda: None  # for a caller who may not upload


@dataclass(frozen=True)
class Inline:
    columns: list[str]
    rows: list[list[Any]]


class FewPlainRows(Inline):
    """Taken as they were given, with no pass through Arrow. They are of one length, and hold no list or infinity."""


Payload = Stored | File | Inline


@contextmanager
def payload_of(
    data: Data,
    options: Mapping[str, Any],
    *,
    may_inline: bool = False,
    keep: Sequence[str] = (),
    default_names: Callable[[], list[str]] | None = None,
) -> Iterator[Payload]:
    """`default_names` gives the columns that an array's stand for."""
    options = _checked(options)
    if may_inline and not options and (plain := plain_rows(data)):
        names, rows = plain
        yield FewPlainRows(names or _names_for(position_names(len(rows[0])), default_names), rows)
    elif isinstance(data, Stored):
        if options:
            detail = f"{', '.join(options)} must be given at upload. Upload the file again with it."
            raise InvalidRequest("invalid_request", detail)
        yield data
    elif isinstance(data, str | os.PathLike):
        with _file_at(Path(data).expanduser(), options) as file:
            yield file
    elif isinstance(data, bytes | bytearray | memoryview):
        with _copied(io.BytesIO(data), options) as file:
            yield file
    elif is_arrow_stream(data):
        require("pyarrow", "An Arrow stream")
        from emserve.client import arrow

        with _temporary_path() as path:
            arrow.write_stream(data, path)
            yield File(path, options)
    elif callable(getattr(data, "read", None)):  # a frame may have a column of that name
        with _copied(data, _named(getattr(data, "name", None), options)) as file:
            yield file
    else:
        frame = frame_of(data)
        if not frame.is_named:
            frame = replace(frame, names=_names_for(frame.names, default_names))
        is_small = frame.n_rows * len(frame.names) <= INLINE_CELLS
        inline = _inline(frame, keep) if may_inline and not options and is_small else None
        if inline and _rough_bytes(inline.rows) <= INLINE_BYTES:
            yield inline
            return
        with _temporary_path() as path:
            _write(frame, path)
            yield File(path, options, lambda: None if options else _inline(frame, keep))


def _write(frame: Frame, path: Path) -> None:
    if is_installed("pyarrow"):
        from emserve.client import arrow

        if arrow.write_frame(frame, path):
            return
    json_lines.write_frame(frame, path)


def _checked(options: Mapping[str, Any]) -> dict[str, Any]:
    if unknown := [name for name in options if name not in FILE_OPTIONS]:
        raise TypeError(
            f"Unexpected keyword argument {unknown[0]!r}. A model's fields go in `model` and a fit's in "
            f"`options`; a file's options are {', '.join(FILE_OPTIONS)}."
        )
    given = {name: value for name, value in options.items() if value is not None}
    if "sheet" in given:
        given["sheet"] = str(given["sheet"])
    for name in given.keys() & REPEATABLE:
        values = given[name]
        given[name] = [str(each) for each in ([values] if isinstance(values, str | int | float) else values)]
    return given


@contextmanager
def _file_at(path: Path, options: dict[str, Any]) -> Iterator[File]:
    options = _named(path, options)
    if path.is_dir():
        require("emserve.client.parquet_folder", "Reading a folder")
        from emserve.client.parquet_folder import join_parquet_files

        with _temporary_path() as joined:
            join_parquet_files(path, joined)
            yield File(joined, options)
        return
    with (
        path.open("rb") as stream,
        nullcontext(File(path, options)) if stream.seekable() else _copied(stream, options) as file,
    ):
        yield file


@contextmanager
def _copied(stream: Any, options: dict[str, Any]) -> Iterator[File]:
    """A stream can be read only once. The reader takes two passes, and an upload may have to be repeated."""
    with _temporary_path() as path:
        if copy_stream(stream, path) and "encoding" in options:
            detail = "The file is open as text, so it is already decoded. Leave out encoding, or open it with 'rb'."
            raise InvalidRequest("invalid_request", detail, field="encoding")
        yield File(path, options)


@contextmanager
def _temporary_path() -> Iterator[Path]:
    with TemporaryDirectory(prefix="emserve-") as folder:
        yield Path(folder, "data")


def _named(path: Any, options: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(path, str | Path):  # a file object's name may be a descriptor, or absent
        return options
    return {"name": Path(path).name.encode(errors="replace").decode()[:NAME_LENGTH], **options}


def _inline(frame: Frame, keep: Sequence[str]) -> Inline | None:
    """None if JSON would change the cells."""
    if frame.arrow_schema is not None and any(map(_has_own_meaning, frame.arrow_schema)):
        return None
    columns = []
    for name, column in zip(frame.names, frame.columns, strict=True):
        values = values_of(column)
        is_typed = not isinstance(column, list)
        if is_typed and name in keep and any(isinstance(value, date | np.datetime64) for value in values):
            return None
        cells = list(map(json_cell, values))
        if not all(_is_json(cell) and not (is_typed and type(cell) is list) for cell in cells):
            return None
        columns.append(cells)
    return Inline(frame.names, list(map(list, zip(*columns, strict=True))))


def _has_own_meaning(arrow_field: Any) -> bool:
    """Such as a column of pandas periods, whose values are only their numbers."""
    return hasattr(arrow_field.type, "extension_name") or b"ARROW:extension:name" in (
        arrow_field.metadata or {}
    )


def _is_json(cell: Any) -> bool:
    if isinstance(cell, float):
        return not isinf(cell)
    if isinstance(cell, list):
        return all(map(_is_json, cell))
    return cell is None or isinstance(cell, str | int)


def _rough_bytes(cells: list[Any]) -> int:
    """Their size as JSON, without the cost of encoding them. Text beyond ASCII counts as \\uXXXX throughout."""
    n_bytes = 0
    for cell in cells:
        if isinstance(cell, str):
            n_bytes += len(cell) * (1 if cell.isascii() else 6)
        elif isinstance(cell, list):
            n_bytes += _rough_bytes(cell)
        else:
            n_bytes += NUMBER_BYTES
    return n_bytes


def _names_for(given: list[str], default_names: Callable[[], list[str]] | None) -> list[str]:
    """For the columns of an array, which are x0, x1, …"""
    # A fit of an array may have left out or reordered its columns. Without x0 there is no telling such
    # a fit from one of a table whose owner counts x1, x2, …
    names = default_names() if default_names else given
    if names is given or not names or ("x0" in names and set(names) <= set(given)):
        return given
    if len(given) != len(names):
        raise InvalidRequest(
            "ragged_row",
            f"The rows have {len(given)} values for {len(names)} columns ({', '.join(names[:8])}"
            f"{', …' if len(names) > 8 else ''}). Give one value for each column, or send a frame.",
        )
    return names


def json_body(body: Any) -> bytes:
    return json.dumps(body, default=_plain).encode()


def _plain(value: Any) -> Any:
    """What `json` does not know: parameters as arrays, `range(1, 6)`, a frame's columns."""
    if isinstance(value, range):
        return list(value)
    if isinstance(value, np.generic) or hasattr(value, "__array__"):
        return np.asarray(value).tolist()
    raise TypeError(
        f"A {type(value).__name__} cannot be sent in a request. Use numbers, text, lists and dicts."
    )
