"""The commands that make and read data sets: `upload`, `from-parts`, `score` and `rows`."""

import sys
from pathlib import Path
from tempfile import TemporaryFile
from typing import TYPE_CHECKING, Annotated

import typer

from emserve.cli.client_arguments import (
    Continue,
    Explain,
    FitName,
    Keep,
    OnError,
    Read,
    Url,
    file_options_of,
    names_of,
)

if TYPE_CHECKING:
    from emserve.client.dataset import Dataset

Name = Annotated[str | None, typer.Option(help="The data set's name.")]
Wait = Annotated[bool, typer.Option(help="With --no-wait, print the id as soon as the job is queued.")]
Output = Annotated[
    Path | None, typer.Option("--output", "-o", help="Write the rows to this .csv or .parquet file.")
]


def upload(
    file: Annotated[Path, typer.Argument(help="A table's file; - is standard input.")],
    name: Name = None,
    read: Read = None,
    url: Url = None,
) -> None:
    """Store a table, and print its id."""
    from emserve.cli.client_actions import session
    from emserve.cli.client_io import source

    options = file_options_of(read)
    with session(url) as client:
        _announce(client.upload(source(file, options), name=name, **options), wait=True)


def from_parts(
    parts: Annotated[
        list[str], typer.Argument(help="Data sets' ids, and Parquet files or folders as s3:// or file://.")
    ],
    name: Name = None,
    wait: Wait = True,
    url: Url = None,
) -> None:
    """Make a data set that is these parts in order, with no copy, and print its id."""
    from emserve.cli.client_actions import session

    with session(url) as client:
        _announce(client.from_parts(parts, name=name, wait=False), wait)


def score(
    fit: FitName,
    data: Annotated[Path, typer.Argument(help="A data set's id, or a file; - is standard input.")],
    output: Output = None,
    keep: Keep = None,
    resume: Continue = None,
    explain: Explain = 0,
    on_error: OnError = "fail",
    name: Name = None,
    wait: Wait = True,
    read: Read = None,
    url: Url = None,
) -> None:
    """Have the workers score a table into a new data set, and print its id."""
    if output and not wait:
        raise typer.BadParameter("with --no-wait there are no rows to write yet.", param_hint="--output")
    if str(output) == "-":
        raise typer.BadParameter("name a file: the id takes standard output.", param_hint="--output")
    from emserve.cli.client_actions import data_of, session
    from emserve.cli.client_io import check_output

    options = file_options_of(read)
    with session(url) as client:
        check_output(output, data)
        scored = client.get_fit(fit).score(
            data_of(client, data, options),
            keep=names_of(keep or []),
            resume=resume,
            explain=explain,
            on_error=on_error,
            name=name,
            wait=False,
            **options,
        )
        _announce(scored, wait)
        if output:
            scored.download(output)


def rows(
    dataset: Annotated[str, typer.Argument(help="A data set's id.")], output: Output = None, url: Url = None
) -> None:
    """Print a data set as CSV once it is ready, or write it to a file."""
    from emserve.cli.client_actions import session
    from emserve.cli.client_io import check_output, write_parquet_as_csv

    with session(url) as client:
        found = client.get_dataset(dataset)
        if output and str(output) != "-":
            check_output(output)
            found.download(output)
            return
        with TemporaryFile() as spool:  # so that a request that fails halfway prints nothing
            found._write_rows(spool, "parquet")
            write_parquet_as_csv(spool, sys.stdout.buffer)


def _announce(dataset: "Dataset", wait: bool) -> None:
    """The id comes first, so that it is not lost if the wait is interrupted."""
    from emserve.cli.client_io import warn

    typer.echo(dataset.id)
    if wait:
        warn(dataset.wait().warnings)
