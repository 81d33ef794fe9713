"""What `fit`, `predict`, `fits` and `cancel` do."""

import json
import shlex
import shutil
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any, NoReturn

import pyarrow as pa
import pyarrow.parquet as pq
import typer

from emserve.cli import client_report as report
from emserve.cli.client_text import printable
from emserve.client.client import Client
from emserve.client.dataset import Dataset, discard
from emserve.client.fit import UNFINISHED, Fit
from emserve.client.model import kept_names, replacing
from emserve.client.payload import FileOptions, payload_of
from emserve.errors import Conflict, EmserveError, FitFailed, InvalidRequest, Notice, QueueFull, Unavailable
from emserve.tables.writing import csv_chunks

FAILED, REFUSED, TRY_LATER, INTERRUPTED = 1, 2, 3, 130
# The service words these for callers of the API.
HINTS = {
    "continue_required": "Here that is --continue or --afresh.",
    "fit_not_found": "Here that is `emserve fits`.",
    "dataset_deleted": "Here, give the file after the fit's id.",
}


def fit(
    url: str | None, file: Path, file_options: Any, request: dict[str, Any], *, wait: bool, as_json: bool
) -> None:
    with _session(url) as client:
        try:
            dataset = client.upload(_source(file, file_options), **file_options)
        except KeyboardInterrupt:
            _stop("Interrupted before a fit was submitted.", INTERRUPTED)
        fit = _submit(client, dataset, request | {"name": request["name"] or dataset.name}, url)
        try:
            if wait:
                fit.wait(progress=None if as_json else True)
            if as_json:
                _print_json(fit.document)
            elif wait:
                typer.echo(report.fit_report(fit, dataset))
            else:
                typer.echo(fit.id)
                _warn([*dataset.warnings, *fit.warnings])
        except KeyboardInterrupt:
            _stop(_fate(fit, url), INTERRUPTED)
        except Unavailable as error:
            _stop(f"Error: {printable(error.detail)}\nFit {fit.id} is stored, and is not lost.", TRY_LATER)
        except FitFailed:
            if as_json:
                _print_json(fit.document)
            raise


def _submit(client: Client, dataset: Dataset, request: dict[str, Any], url: str | None) -> Fit:
    try:
        return client.fit(dataset, **request, wait=False)
    except KeyboardInterrupt:
        # Once the data set is gone, no fit can be accepted on it. One that was accepted holds on to it.
        discard(dataset)
        accepted = next(client.fits(dataset_id=dataset.id), None)
        _stop(_fate(accepted, url) if accepted else "Interrupted before a fit was submitted.", INTERRUPTED)
    except EmserveError:
        discard(dataset)
        raise


def _fate(fit: Fit, url: str | None) -> str:
    if fit.status not in UNFINISHED:
        return f"Interrupted. Fit {fit.id} had already ended ({fit.status}): {fit.url}"
    url_flag = f" --url {shlex.quote(url)}" if url else ""
    return (
        f"Stopped waiting. Fit {fit.id} goes on in the service.\n"
        f"  Watch it:  {fit.url}\n"
        f"  Stop it:   emserve cancel {fit.id}{url_flag}"
    )


def predict(
    url: str | None,
    name: str,
    file: Path | None,
    file_options: Any,
    output: Path | None,
    keep: list[str],
    resume: bool | None,
) -> None:
    output = None if str(output) == "-" else output
    # The table is spooled, so a request that fails halfway writes nothing.
    with _session(url) as client, TemporaryFile() as spool, ExitStack() as files:
        fit = client.get_fit(name)
        if fit.status != "succeeded":
            raise Conflict(
                "fit_not_succeeded", f"Fit {fit.id} has no model: its status is {fit.status}. See {fit.url}"
            )
        if file and output and output.is_file() and file.exists() and output.samefile(file):
            raise InvalidRequest("same_file", f"{output} is the input. Name another file with --output.")
        sink = files.enter_context(files.enter_context(replacing(output)).open("wb")) if output else None
        payload = files.enter_context(payload_of(_source(file, file_options), file_options)) if file else None
        _, warnings = fit._download(spool, payload, kept_names(keep), resume)
        _warn(warnings)
        if sink and output and output.suffix.lower() in (".parquet", ".pq"):
            spool.seek(0)
            shutil.copyfileobj(spool, sink)
        else:
            _write_csv(spool, sink or sys.stdout.buffer)


def _print_json(value: Any) -> None:
    typer.echo(json.dumps(value, indent=2))


def _write_csv(parquet: IO[bytes], sink: IO[bytes]) -> None:
    """The service's own CSV cannot carry the warnings about a large table's later rows."""
    for chunk in csv_chunks(map(pa.table, pq.ParquetFile(parquet, pre_buffer=False).iter_batches())):
        if sink.isatty():  # a kept cell could hold a terminal's escape codes
            chunk = "\n".join(map(printable, chunk.decode().split("\n"))).encode()
        sink.write(chunk)
    sink.flush()


def fits(url: str | None, filters: dict[str, Any], limit: int, *, as_json: bool) -> None:
    with _session(url) as client:
        found = [fit.document for fit in client.fits(**filters, limit=limit + 1)]
    if as_json:
        _print_json(found[:limit])
    elif found:
        typer.echo(report.fit_list(found[:limit]))
        if len(found) > limit:
            typer.echo("There are more. Raise --limit to see them.", err=True)
    else:
        none = (
            "No fit matches." if any(filters.values()) else "No fits yet. Make one with `emserve fit FILE`."
        )
        typer.echo(none, err=True)


def cancel(url: str | None, name: str) -> None:
    with _session(url) as client:
        fit = client.get_fit(name).cancel()
    ending = "is cancelled" if fit.status == "cancelled" else f"had already {fit.status}, and stays as it is"
    typer.echo(f"Fit {fit.id} {ending}.")


@contextmanager
def _session(url: str | None) -> Iterator[Client]:
    """Ends the command with one plain line, and an exit code for the kind of failure."""
    try:
        with Client(url) as client:
            yield client
    except EmserveError as error:
        message = " ".join(filter(None, ["Error:", printable(error.detail), _hint(error)]))
        if isinstance(error, Unavailable | QueueFull):
            _stop(message, TRY_LATER)
        _stop(message, REFUSED if error.status < 500 else FAILED)
    except BrokenPipeError:  # `| head`: typer ends quietly
        raise
    except OSError as error:
        _stop(printable(f"Error: {error.filename or 'The output'}: {error.strerror or error}."), REFUSED)
    except KeyboardInterrupt:
        _stop("Interrupted.", INTERRUPTED)


def _hint(error: EmserveError) -> str | None:
    if error.field in FileOptions.__annotations__:
        return f"Here that is --read {error.field}=…"
    return HINTS.get(error.code)


def _source(file: Path, file_options: dict[str, Any]) -> Path:
    if unknown := [key for key in file_options if key not in FileOptions.__annotations__]:
        detail = f"--read takes {', '.join(FileOptions.__annotations__)}, not {unknown[0]!r}."
        raise InvalidRequest("invalid_request", detail)
    return Path("/dev/stdin") if str(file) == "-" else file


def _warn(warnings: Iterable[Notice]) -> None:
    for warning in warnings:
        typer.echo(f"Warning: {printable(warning.detail)}", err=True)


def _stop(message: str, code: int) -> NoReturn:
    typer.echo(message, err=True)
    sys.exit(code)
