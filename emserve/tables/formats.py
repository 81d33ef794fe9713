"""Chooses a file's reader from its content."""

import gzip
import re
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from charset_normalizer import from_bytes

from emserve.errors import InvalidRequest
from emserve.limits import MIB, Limits
from emserve.tables.arrow_source import npy_source, parquet_source
from emserve.tables.delimited import delimited_source, not_a_table
from emserve.tables.excel import excel_source
from emserve.tables.json_files import json_source
from emserve.tables.options import ReadOptions
from emserve.tables.source import Source, enforce_unpacked_bytes, unreadable

GZIP = b"\x1f\x8b"
SAMPLE_BYTES = 2**16

_JSON = re.compile(
    r'\s*(?:\{\s*["}]|\[\s*(?:[]\[{"]|(?:-?\d[\d.eE+-]*|null|true|false|NaN)\s*(?:,|\]\s*(?:\n|$))))'
)
_COMMENTS = re.compile(r"\A(?:\s*(?://|```).*\n)*")  # not JSON, but its parser is the one to say so
_OTHER_FORMATS = {
    rb"\xd0\xcf\x11\xe0": "an old or password-protected Excel workbook",
    rb"%PDF-": "a PDF document",
    rb"(?i)(?:\xef\xbb\xbf)?\s*<(?:!doctype|html|\?xml)": "an HTML or XML page",
    rb"BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf": "compressed with something other than gzip",
    rb"(?s)\x80[\x02-\x05]": "a Python pickle",
    GZIP: "compressed twice",
}


@contextmanager
def open_source(path: Path, options: ReadOptions, limits: Limits) -> Iterator[Source]:
    size = path.stat().st_size
    limits.enforce("max_upload_bytes", size, "The file's size in bytes", "Send fewer rows")
    with ExitStack() as stack:
        if _start(path).startswith(GZIP):
            unpacked = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="emserve-")), "unpacked")
            _gunzip(path, unpacked, limits)
            path = unpacked
        try:
            yield _source(path, options, limits)
        except UnicodeError:
            raise unreadable("The file mixes text encodings, or is damaged", "Save it as UTF-8") from None


def _start(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(256)


def _gunzip(path: Path, target: Path, limits: Limits) -> None:
    try:
        with gzip.open(path) as packed, target.open("wb") as unpacked:
            while block := packed.read(MIB):
                enforce_unpacked_bytes(unpacked.tell() + len(block), limits)
                unpacked.write(block)
    except (EOFError, gzip.BadGzipFile, zlib.error):
        raise unreadable("The gzip file is cut off or damaged") from None


def _source(path: Path, options: ReadOptions, limits: Limits) -> Source:
    start = _start(path)
    if not start:
        raise InvalidRequest("empty_file", "The file is empty. Send a table as the body of the request.")
    if start.startswith(b"PK\x03\x04"):
        return excel_source(path, options, limits)
    if re.match(rb"PAR1(?:[\0-\x08\x0e-\x1f]|$)", start):  # PAR1 could also begin a column's name
        return parquet_source(path, limits)
    if start.startswith(b"\x93NUMPY"):
        return npy_source(path, limits)
    for signature, description in _OTHER_FORMATS.items():
        if re.match(signature, start):
            raise unreadable(f"The file is {description}", "Save the table as CSV, xlsx or Parquet")
    encoding = _encoding(path)
    if _JSON.match(_COMMENTS.sub("", start.decode(encoding, "ignore"))):
        return json_source(path, encoding, limits)
    return delimited_source(path, encoding, options, limits)


def _encoding(path: Path) -> str:
    # Tables are not prose: how tidy a reading looks neither rules it out nor counts against valid UTF-8.
    readings = from_bytes(_beyond_ascii(path), cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=10)
    found = min(readings, key=lambda reading: reading.encoding != "utf_8", default=None)
    if found is None:
        raise not_a_table()
    return "utf_8_sig" if found.encoding == "utf_8" else found.encoding


def _beyond_ascii(path: Path) -> bytes:
    """The first block that can tell encodings apart: a file's only accent may be a million rows down."""
    with path.open("rb") as file:
        while block := file.read(SAMPLE_BYTES):
            if not block.isascii():
                while not block[-2:].isascii() and len(block) < 2 * SAMPLE_BYTES and (more := file.read(2)):
                    block += more  # to the end of a character
                return block
    return b""
