"""Commands that run the service or its parts."""

import os
from pathlib import Path
from typing import Annotated

import typer

from emserve.cli.failures import plain_errors
from emserve.cli.imports import lasting_imports

Host = Annotated[str, typer.Option(help="The address to listen on. Beyond loopback, make a key first.")]
Port = Annotated[int, typer.Option(min=0, max=65535, help="The port to listen on.")]
DataDir = Annotated[
    Path | None,
    typer.Option(
        help="Where the database and data sets are kept.", show_default="EMSERVE_DATA_DIR, or .emserve"
    ),
]


def up(
    host: Host = "127.0.0.1",
    port: Port = 8000,
    data_dir: DataDir = None,
    workers: Annotated[int, typer.Option(min=0, help="The number of worker processes.")] = 2,
    demo: Annotated[
        bool, typer.Option("--demo", help="Fit Old Faithful, once, and show the result.")
    ] = False,
) -> None:
    """Migrate, then run the API and workers until Ctrl-C."""
    with lasting_imports():
        from emserve.cli import launch

    _choose(data_dir)
    with plain_errors():
        launch.run_everything(host, port, workers, demo=demo)


def api(host: Host = "127.0.0.1", port: Port = 8000) -> None:
    """Run the API alone."""
    with lasting_imports():
        from emserve.cli import launch

    with plain_errors():
        launch.run_api(host, port)


def worker(
    concurrency: Annotated[int, typer.Option(min=1, help="The number of worker processes.")] = 1,
) -> None:
    """Run workers alone."""
    with lasting_imports():
        from emserve.cli import launch

    with plain_errors():
        launch.run_workers(concurrency)


def migrate(
    adopt_storage: Annotated[
        bool,
        typer.Option(
            "--adopt-storage",
            help="Tie the storage to this database. Workers then delete the data sets that it does not know.",
        ),
    ] = False,
) -> None:
    """Create the database's tables, or bring them up to this version."""
    with lasting_imports():
        from emserve.cli import startup

    with plain_errors():
        startup.migrate_all(startup.read_settings(), adopt=adopt_storage).dispose()
    typer.echo("The database is up to date.")


def backup(
    folder: Annotated[Path, typer.Argument(help="A new or empty folder.")], data_dir: DataDir = None
) -> None:
    """Copy the embedded database and its data sets. The service may be running."""
    with lasting_imports():
        from emserve.cli import startup
        from emserve.store.backup import back_up

    _choose(data_dir)
    with plain_errors():
        n_datasets = back_up(startup.read_settings(), folder)
    typer.echo(f"Backed up the database and its data sets ({n_datasets:,}) to {folder}.")


def restore(
    folder: Annotated[Path, typer.Argument(help="What `emserve backup` wrote.")], data_dir: DataDir = None
) -> None:
    """Put a backup in place under a stopped service, and set aside what it replaces."""
    with lasting_imports():
        from emserve.cli import startup
        from emserve.store import backup

    _choose(data_dir)
    with plain_errors():
        replaced = backup.restore(startup.read_settings(), folder)
    typer.echo(f"Restored {folder}.")
    if replaced:
        typer.echo(f"What it replaced is in {replaced}. Delete that once you are sure.")


def _choose(data_dir: Path | None) -> None:
    """Through the environment, so that child processes have it too."""
    if data_dir:
        os.environ["EMSERVE_DATA_DIR"] = str(data_dir.absolute())
