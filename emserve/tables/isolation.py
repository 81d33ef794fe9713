"""Runs the readers in `whole` in a process of their own.

They hold a whole table in memory and keep the interpreter's lock while they parse, and a small damaged or
compressed file can make them ask for any amount of memory, or crash. None of that may reach the API's process.
"""

import json
import os
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryFile

from emserve.errors import InvalidRequest, Notice, TooLarge
from emserve.limits import MIB, Limits
from emserve.tables.options import ReadOptions
from emserve.tables.source import unpack
from emserve.tables.whole import Report, Request, damaged, too_large
from emserve.tables.whole.json_document import read_json

SMALL_JSON_BYTES = MIB  # parsed in less time than a process takes to start


def rewrite(form: str, path: Path, folder: Path, options: ReadOptions, limits: Limits) -> tuple[Path, Report]:
    """The file as CSV (a workbook) or as JSON Lines (the others), and what those cannot hold."""
    subject = "The size in bytes of a file that is read whole"
    limits.enforce("max_whole_file_bytes", path.stat().st_size, subject, "Send it as CSV or Parquet")
    request = Request(
        form=form,
        path=str(path),
        sheet=options.sheet,
        encoding=options.encoding,
        value_labels=options.value_labels,
        max_file_bytes=limits.max_whole_file_bytes,
        max_upload_bytes=limits.max_upload_bytes,
        max_json_depth=limits.max_json_depth,
    )
    target = folder / "rewritten"
    if form == "json" and path.stat().st_size < SMALL_JSON_BYTES:
        with target.open("w", encoding="utf-8") as output:
            return target, read_json(request, output)
    return target, _run(request, target, limits)


def _run(request: Request, target: Path, limits: Limits) -> Report:
    # -P and the path: import what this process does, and nothing from the working directory.
    command = [sys.executable, "-P", "-m", "emserve.tables.whole", json.dumps(asdict(request))]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"}
    with TemporaryFile(dir=target.parent) as log:
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, env=environment) as reader:
            assert reader.stdout is not None
            try:
                unpack(reader.stdout, target, limits)
            except BaseException:
                reader.kill()
                raise
        log.seek(0)
        messages = log.read().decode(errors="replace")
    if reader.returncode < 0:  # Rust aborts when it is refused memory, and C may crash on a damaged file
        raise too_large(request) if "memory allocation" in messages else damaged(request.form)
    if reader.returncode:
        raise RuntimeError(f"The reader of {request.form} files did not run: {messages[-2000:]}")
    reply = json.loads(messages.splitlines()[-1])
    if error := reply.get("error"):
        kind = TooLarge if error["status"] == TooLarge.status else InvalidRequest
        raise kind(error["code"], error["detail"], field=error["field"])
    return Report(**reply | {"warnings": [Notice(**warning) for warning in reply["warnings"]]})
