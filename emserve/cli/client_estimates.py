"""`emserve estimates`: a model's estimates table, to read or to keep."""

import sys
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from emserve.cli.client_arguments import Url

FIGURES = {
    "estimate": "estimate",
    "standard_error": "standard error",
    "lower": "lower",
    "upper": "upper",
}


def estimates(
    fit: Annotated[
        str | None, typer.Argument(metavar="FIT", help="A fit's id, or an alias. Leave it out with --export.")
    ] = None,
    parameter: Annotated[
        list[str] | None, typer.Option(help="Only this parameter's rows.", show_default="all")
    ] = None,
    group: Annotated[str | None, typer.Option(help="Only this group's rows.", show_default="all")] = None,
    reference: Annotated[
        str | None, typer.Option(help="The class that logits are against.", show_default="class 0")
    ] = None,
    exponentiate: Annotated[
        bool, typer.Option("--exponentiate", help="Odds and rate ratios, in place of their logarithms.")
    ] = False,
    covariance: Annotated[
        bool, typer.Option("--covariance", help="Add the rows' covariance, in CSV or JSON.")
    ] = False,
    format: Annotated[Literal["text", "csv", "json"], typer.Option(help="How to print the table.")] = "text",
    export: Annotated[Path | None, typer.Option(help="Read this exported model, with no service.")] = None,
    url: Url = None,
) -> None:
    """Show every number of a model by name, with its standard error if the fit has those."""
    if (fit is None) == (export is None) or (export and url):
        raise typer.BadParameter("write `estimates FIT`, or `estimates --export MODEL` with no --url.")
    if covariance and format == "text":
        raise typer.BadParameter("it needs --format csv or --format json.", param_hint="--covariance")
    from emserve.cli.client_io import exit_on_error

    query = {
        "parameter": parameter or [],
        "group": group,
        "reference": reference,
        "exponentiate": exponentiate,
        "covariance": covariance,
    }
    with exit_on_error():
        if export:
            from emserve.client.offline import load

            reply = load(export)._estimates(query)
        else:
            from emserve.client.client import Client

            with Client(url) as client:
                reply = client.model(fit or "")._estimates(query)
        _show(reply, format)


def _show(reply: dict[str, Any], format: str) -> None:
    from emserve.cli.client_io import print_json, write_csv
    from emserve.client.listings import estimates_table

    if format == "json":
        print_json(reply)
    elif format == "csv":
        write_csv([estimates_table(reply).to_arrow()], sys.stdout.buffer)
    else:
        typer.echo(_as_text(reply["items"]))


def _as_text(items: list[dict[str, Any]]) -> str:
    """Only the axes that some row has. Each row has its own units, and so its own decimals."""
    from emserve.cli.client_text import format_values, table
    from emserve.em.axes import AXES

    names = [name for name in ("parameter", "class", *AXES) if any(item[name] is not None for item in items)]
    figures = [name for name in FIGURES if name in items[0]]
    rows = [[*names, *(FIGURES[name] for name in figures)]]
    for item in items:
        labels = ["" if item[name] is None else str(item[name]) for name in names]
        if item.get("exponentiated"):
            labels[0] = f"exp({labels[0]})"
        rows.append([*labels, *format_values([item[name] for name in figures])])
    if "p_value" in items[0]:
        p_values = ["-" if item["p_value"] is None else f"{item['p_value']:.3g}" for item in items]
        rows = [[*row, p_value] for row, p_value in zip(rows, ["p", *p_values], strict=True)]
    return table(rows, range(len(names)))
