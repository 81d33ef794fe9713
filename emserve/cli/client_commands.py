"""The arguments of the commands that fit and predict. client_actions.py and client_local.py do the work."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from emserve.cli.client_arguments import (
    AsJson,
    Continue,
    Explain,
    FitName,
    Keep,
    Metadata,
    OnError,
    Read,
    Url,
    fields_of,
    file_options_of,
    names_of,
    pairs_of,
)


def fit(
    file: Annotated[
        Path, typer.Argument(help="A table's file, or a folder of Parquet files; - is standard input.")
    ],
    family: Annotated[
        str | None, typer.Option(help="The kind of model.", show_default="chosen from the data")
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
    metadata: Metadata = None,
    wait: Annotated[bool, typer.Option(help="With --no-wait, print the fit's id and return.")] = True,
    as_json: Annotated[bool, typer.Option("--json", help="Print the fit as JSON, and nothing else.")] = False,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Write the model's export to this file.")
    ] = None,
    diagnostics: Annotated[
        bool | None, typer.Option(help="Report how well the model fits.", show_default="up to 100,000 rows")
    ] = None,
    outcome: Annotated[
        list[str] | None, typer.Option(metavar="COLUMN", help="Report this unused column by class.")
    ] = None,
    local: Annotated[bool, typer.Option("--local", help="Fit in this process, with no service.")] = False,
    url: Url = None,
) -> None:
    """Fit a model to a table, and show what it found."""
    if local and (url or name or metadata or not wait):
        raise typer.BadParameter(
            "flags for a service are --url, --name, --metadata and --no-wait.", param_hint="--local"
        )
    if output and not wait:
        raise typer.BadParameter("with --no-wait there is no model to write yet.", param_hint="--output")
    if (diagnostics or outcome) and (as_json or not wait):
        raise typer.BadParameter(
            "with --json or --no-wait there is no report.", param_hint="--diagnostics, --outcome"
        )
    if str(output) == "-":
        raise typer.BadParameter("name a file: the report takes standard output.", param_hint="--output")
    named = {
        "family": family,
        "n_components": None if k is None else _components(k),
        "columns": columns and names_of(columns),
    }
    fields = fields_of(model, "--model") | {key: value for key, value in named.items() if value is not None}
    request: dict[str, Any] = {"model": fields or None, "options": fields_of(option, "--option")}
    file_options = file_options_of(read)
    extras = {"diagnostics": diagnostics, "outcomes": outcome or ()}
    if local:
        from emserve.cli import client_local

        client_local.fit(file, file_options, request, output, as_json=as_json, **extras)
    else:
        from emserve.cli import client_actions

        request |= {"name": name, "metadata": dict(pairs_of(metadata, "--metadata"))}
        client_actions.fit(url, file, file_options, request, output, wait=wait, as_json=as_json, **extras)


def predict(
    fit: Annotated[
        str | None, typer.Argument(metavar="FIT", help="A fit's id, or an alias. Leave it out with --export.")
    ] = None,
    file: Annotated[
        Path | None, typer.Argument(help="The rows; - is standard input.", show_default="the training rows")
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", help="A .csv or .parquet file.", show_default="CSV on standard output"
        ),
    ] = None,
    keep: Keep = None,
    resume: Continue = None,
    state: Annotated[
        Path | None,
        typer.Option(
            help="Sequences: carry on from this file if it exists, and write where they ended to it."
        ),
    ] = None,
    explain: Explain = 0,
    on_error: OnError = "fail",
    read: Read = None,
    export: Annotated[
        Path | None, typer.Option(help="Score with this exported model, with no service.")
    ] = None,
    url: Url = None,
) -> None:
    """Score the rows of a table with a fitted model."""
    if fit is None or (export and (file or url)):
        raise typer.BadParameter(
            "write `predict FIT [FILE]`, or `predict --export MODEL FILE` with no --url."
        )
    output = None if str(output) == "-" else output
    suffix = output.suffix.lower() if output else ""
    if suffix in (".json", ".jsonl", ".xlsx", ".xls", ".tsv", ".npy", ".gz"):
        raise typer.BadParameter(f"predictions are .csv or .parquet, not {suffix}.", param_hint="--output")
    if read and not (file or export):
        raise typer.BadParameter("it needs a FILE to read.", param_hint="--read")
    if state and not (file or export):
        raise typer.BadParameter("it needs a FILE of new rows.", param_hint="--state")
    kept = list(dict.fromkeys(names_of(keep or [])))
    asked = {"keep": kept, "resume": resume, "explain": explain, "on_error": on_error}
    file_options = file_options_of(read)
    if export:
        from emserve.cli import client_local

        # The one argument is FILE.
        client_local.predict(export, Path(fit), file_options, output, asked, state)
    else:
        from emserve.cli import client_actions

        client_actions.predict(url, fit, file, file_options, output, asked, state)


def evaluate(
    fit: Annotated[
        str, typer.Argument(metavar="FIT", help="A fit's id, or an alias. Leave it out with --export.")
    ],
    file: Annotated[
        Path | None, typer.Argument(help="Rows that the fit has not seen; - is standard input.")
    ] = None,
    against: Annotated[
        str | None, typer.Option(help="Another fit to compare with; with --export, another export.")
    ] = None,
    resume: Continue = None,
    read: Read = None,
    export: Annotated[
        Path | None, typer.Option(help="Evaluate this exported model, with no service.")
    ] = None,
    as_json: AsJson = False,
    url: Url = None,
) -> None:
    """Show how well a fit does on new rows, and what has drifted since training."""
    asked = {"against": against, "resume": resume}
    file_options = file_options_of(read)
    if export and not (file or url):
        from emserve.cli import client_local

        # The one argument is FILE.
        client_local.evaluate(export, Path(fit), file_options, asked, as_json=as_json)
    elif file and not export:
        from emserve.cli import client_actions

        client_actions.evaluate(url, fit, file, file_options, asked, as_json=as_json)
    else:
        raise typer.BadParameter(
            "write `evaluate FIT FILE`, or `evaluate --export MODEL FILE` with no --url."
        )


def alias(
    name: Annotated[str, typer.Argument(help="The alias.")],
    fit: Annotated[str | None, typer.Argument(help="The fit that it is to name from now on.")] = None,
    if_fit_id: Annotated[str | None, typer.Option(help="Move it only if it still names this fit.")] = None,
    if_none_match: Annotated[
        bool, typer.Option("--if-none-match", help="Make it only if there is none.")
    ] = False,
    as_json: AsJson = False,
    url: Url = None,
) -> None:
    """Show the fits that an alias has named, newest first. With FIT, make or move it first."""
    if (if_fit_id is not None or if_none_match) and fit is None:
        raise typer.BadParameter(
            "it needs a FIT to move the alias to.", param_hint="--if-fit-id, --if-none-match"
        )
    from emserve.cli import client_actions

    client_actions.alias(url, name, fit, if_fit_id, if_none_match=if_none_match, as_json=as_json)


def fits(
    status: Annotated[
        Literal["queued", "running", "succeeded", "failed", "cancelled"] | None,
        typer.Option(help="Only fits in this state.", metavar="STATUS"),
    ] = None,
    family: Annotated[str | None, typer.Option(help="Only fits of this family.")] = None,
    name: Annotated[str | None, typer.Option(help="Only fits of this name.")] = None,
    metadata: Metadata = None,
    limit: Annotated[int, typer.Option(min=1, help="The most fits to list.")] = 20,
    as_json: Annotated[bool, typer.Option("--json", help="Print a JSON array.")] = False,
    url: Url = None,
) -> None:
    """List fits, newest first."""
    from emserve.cli import client_actions

    filters = {
        "status": status,
        "family": family,
        "name": name,
        "metadata": dict(pairs_of(metadata, "--metadata")),
    }
    client_actions.fits(url, filters, limit, as_json=as_json)


def update(
    fit: FitName,
    name: Annotated[str | None, typer.Option(help="The fit's new name.")] = None,
    metadata: Metadata = None,
    class_names: Annotated[
        list[str] | None, typer.Option(help="A name for each class, from class 0, with commas between.")
    ] = None,
    url: Url = None,
) -> None:
    """Name a fit or its classes, or replace its metadata."""
    given = {
        "name": name,
        "metadata": dict(pairs_of(metadata, "--metadata")) if metadata else None,
        "class_names": [each or None for each in names_of(class_names)] if class_names else None,
    }
    changes = {field: value for field, value in given.items() if value is not None}
    if not changes:
        raise typer.BadParameter("give --name, --metadata or --class-names.")
    from emserve.cli import client_actions

    client_actions.update(url, fit, changes)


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
