"""`emserve groups`: a fit's groups, to read or to keep."""

import sys
from typing import Annotated, Literal

import typer

from emserve.cli.client_arguments import Url


def groups(
    fit: Annotated[str, typer.Argument(metavar="FIT", help="A fit's id, or an alias.")],
    format: Annotated[Literal["text", "csv", "json"], typer.Option(help="How to print the table.")] = "text",
    url: Url = None,
) -> None:
    """List the groups of a fit that has a group_column, and say which have the pooled model."""
    import pyarrow as pa

    from emserve.cli.client_group_table import codes_of, group_cells
    from emserve.cli.client_io import exit_on_error, print_json, write_csv
    from emserve.cli.client_text import table
    from emserve.client.client import Client

    with exit_on_error(), Client(url) as client:
        rows = list(client.get_fit(fit)._items("groups"))
        if format == "json":
            print_json({"items": rows})
        elif format == "csv":
            write_csv(
                [pa.Table.from_pylist([row | {"warnings": codes_of(row)} for row in rows])], sys.stdout.buffer
            )
        else:
            typer.echo(table(group_cells(rows), (0, 4)))
