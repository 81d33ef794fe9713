"""`emserve impute`: a table with its missing cells filled, once or several times."""

import sys
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from emserve.cli.client_arguments import Continue, Read, Url, file_options_of

if TYPE_CHECKING:
    import pyarrow as pa


def impute(
    fit: Annotated[
        str, typer.Argument(metavar="FIT", help="A fit's id, or an alias. Leave it out with --export.")
    ],
    file: Annotated[Path | None, typer.Argument(help="The rows; - is standard input.")] = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", help="A .csv or .parquet file.", show_default="CSV on standard output"
        ),
    ] = None,
    draws: Annotated[
        int | None, typer.Option(min=1, help="Multiple imputation: this many completed tables, stacked.")
    ] = None,
    seed: Annotated[int, typer.Option(min=0, help="Of the draws.")] = 0,
    resume: Continue = None,
    read: Read = None,
    export: Annotated[Path | None, typer.Option(help="Use this exported model, with no service.")] = None,
    url: Url = None,
) -> None:
    """Fill the missing cells of a table with a fitted model."""
    if (file is None) == (export is None) or (export and url):
        raise typer.BadParameter("write `impute FIT FILE`, or `impute --export MODEL FILE` with no --url.")
    output = None if str(output) == "-" else output
    if output and output.suffix.lower() not in (".csv", ".parquet", ".pq", ""):
        raise typer.BadParameter(
            f"the table is .csv or .parquet, not {output.suffix}.", param_hint="--output"
        )
    from emserve.cli.client_io import check_output, exit_on_error, source

    file, file_options = file or Path(fit), file_options_of(read)  # with --export, the one argument is FILE
    with exit_on_error(), ExitStack() as stack:
        check_output(output, file, export)
        if export:
            from emserve.client.offline import load

            model = load(export)
        else:
            from emserve.client.client import Client

            model = stack.enter_context(Client(url)).model(fit)
        filled = model.impute(
            source(file, file_options), draws=draws, seed=seed, resume=resume, **file_options
        )
        _write(filled.to_arrow(), output)


def _write(table: "pa.Table", output: Path | None) -> None:
    import pyarrow.parquet as pq

    from emserve.cli.client_io import write_csv
    from emserve.client.model import replacing

    if output is None:
        write_csv([table], sys.stdout.buffer)
        return
    with replacing(output) as draft, draft.open("wb") as sink:
        if output.suffix.lower() in (".parquet", ".pq"):
            pq.write_table(table, sink)
        else:
            write_csv([table], sink)
