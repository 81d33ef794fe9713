"""Commands that talk to a running service: their arguments. client_actions.py does the work."""

import csv
import json
import re
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

Url = Annotated[
    str | None, typer.Option(help="The service.", show_default="EMSERVE_URL, or http://127.0.0.1:8000")
]
FitName = Annotated[str, typer.Argument(metavar="FIT", help="A fit's id, or an alias.")]
Read = Annotated[
    list[str] | None,
    typer.Option(
        metavar="KEY=VALUE",
        help="How to read FILE: sheet, delimiter, decimal, header_row, day_first, missing, default_missing, text.",
    ),
]


def fit(
    file: Annotated[Path, typer.Argument(help="CSV, xlsx, Parquet, JSON or .npy; - is standard input.")],
    family: Annotated[
        str | None, typer.Option(help="The kind of model.", show_default="gaussian_mixture")
    ] = None,
    k: Annotated[
        str | None, typer.Option("-k", help="Components: 3, 2,4,8, 1-6 or auto.", show_default="auto")
    ] = None,
    columns: Annotated[
        list[str] | None, typer.Option(help="Names, with commas between.", show_default="all that suit")
    ] = None,
    model: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=VALUE", help="Another field of the model, such as covariance=diag."),
    ] = None,
    option: Annotated[
        list[str] | None, typer.Option(metavar="KEY=VALUE", help="An option of the fit, such as seed=1.")
    ] = None,
    read: Read = None,
    name: Annotated[str | None, typer.Option(help="The fit's name.", show_default="the file's")] = None,
    wait: Annotated[bool, typer.Option(help="With --no-wait, print the fit's id and return.")] = True,
    as_json: Annotated[bool, typer.Option("--json", help="Print the fit as JSON, and nothing else.")] = False,
    url: Url = None,
) -> None:
    """Fit a model to a table, and show what it found."""
    named = {
        "family": family,
        "n_components": None if k is None else _components(k),
        "columns": columns
        and [name for names in csv.reader(columns, skipinitialspace=True) for name in names],
    }
    fields = _fields(model, "--model") | {key: value for key, value in named.items() if value is not None}
    request = {"model": fields or None, "options": _fields(option, "--option"), "name": name}
    file_options = _file_options(read)
    from emserve.cli import client_actions

    client_actions.fit(url, file, file_options, request, wait=wait, as_json=as_json)


def predict(
    fit: FitName,
    file: Annotated[
        Path | None, typer.Argument(help="The rows; - is standard input.", show_default="the training rows")
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", help="A .csv or .parquet file.", show_default="CSV on standard output"
        ),
    ] = None,
    keep: Annotated[list[str] | None, typer.Option(help="Input columns to carry through.")] = None,
    resume: Annotated[
        bool | None,
        typer.Option("--continue/--afresh", help="Sequences: whether the rows follow the training rows."),
    ] = None,
    read: Read = None,
    url: Url = None,
) -> None:
    """Score the rows of a table with a fitted model."""
    suffix = output.suffix.lower() if output else ""
    if suffix in (".json", ".jsonl", ".xlsx", ".xls", ".tsv", ".npy", ".gz"):
        raise typer.BadParameter(f"predictions are .csv or .parquet, not {suffix}.", param_hint="--output")
    if read and file is None:
        raise typer.BadParameter("it needs a FILE to read.", param_hint="--read")
    kept = [name for names in csv.reader(keep or [], skipinitialspace=True) for name in names]
    file_options = _file_options(read)
    from emserve.cli import client_actions

    client_actions.predict(url, fit, file, file_options, output, kept, resume)


def fits(
    status: Annotated[
        Literal["queued", "running", "succeeded", "failed", "cancelled"] | None,
        typer.Option(help="Only fits in this state.", metavar="STATUS"),
    ] = None,
    family: Annotated[str | None, typer.Option(help="Only fits of this family.")] = None,
    name: Annotated[str | None, typer.Option(help="Only fits of this name.")] = None,
    limit: Annotated[int, typer.Option(min=1, help="The most fits to list.")] = 20,
    as_json: Annotated[bool, typer.Option("--json", help="Print a JSON array.")] = False,
    url: Url = None,
) -> None:
    """List fits, newest first."""
    from emserve.cli import client_actions

    client_actions.fits(url, {"status": status, "family": family, "name": name}, limit, as_json=as_json)


def cancel(fit: FitName, url: Url = None) -> None:
    """Cancel a queued or running fit."""
    from emserve.cli import client_actions

    client_actions.cancel(url, fit)


def _components(text: str) -> int | list[int] | str:
    if text == "auto":
        return text
    if text.isdecimal():
        return int(text)
    sizes: list[int] = []
    for part in text.split(","):
        span = re.fullmatch(r"\s*(\d{1,4})(?:-(\d{1,4}))?\s*", part)
        if not span or not (run := range(int(span[1]), int(span[2] or span[1]) + 1)):
            raise typer.BadParameter(
                "write a number, a list like 2,4,8, a range like 1-6, or auto.", param_hint="-k"
            )
        sizes += run
    return sizes


def _pairs(given: list[str] | None, flag: str) -> list[tuple[str, str]]:
    parts = [pair.partition("=") for pair in given or []]
    if not all(key and sign for key, sign, _ in parts):
        raise typer.BadParameter(f"write KEY=VALUE, with one {flag} for each.", param_hint=flag)
    return [(key, value) for key, _, value in parts]


def _fields(given: list[str] | None, flag: str) -> dict[str, Any]:
    """A value is JSON if it parses as JSON, and otherwise text. A column's name is always text."""
    fields: dict[str, Any] = {}
    for key, text in _pairs(given, flag):
        try:
            fields[key] = text if key.endswith("_column") else json.loads(text)
        except ValueError:
            fields[key] = text
    return fields


def _file_options(given: list[str] | None) -> dict[str, Any]:
    pairs = _pairs(given, "--read")
    lists = {name: [value for key, value in pairs if key == name] or None for name in ("missing", "text")}
    return dict(pairs) | lists
