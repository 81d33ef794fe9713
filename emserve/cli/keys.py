"""Commands that manage API keys, straight in the database."""

from typing import Annotated

import typer

from emserve.cli.failures import plain_errors

app = typer.Typer(help="Create, list and revoke API keys.", no_args_is_help=True)


@app.command()
def create(
    project: Annotated[
        str, typer.Argument(help="Data stored before the first key is in the project default.")
    ],
) -> None:
    """Print a new key. From the first one on, every request needs a key."""
    from emserve.cli.startup import open_database, read_settings
    from emserve.store.keys import create_key

    with plain_errors():
        typer.echo(create_key(open_database(read_settings(), create=True), project))


@app.command("list")
def list_all() -> None:
    """Show each key's id, project and state. The keys themselves are not stored."""
    from emserve.cli.startup import open_database, read_settings
    from emserve.store.keys import list_keys

    with plain_errors():
        for key in list_keys(open_database(read_settings())):
            state = f"revoked {key.revoked_at:%Y-%m-%d}" if key.revoked_at else "active"
            typer.echo(f"{key.id}\t{key.project}\tcreated {key.created_at:%Y-%m-%d}\t{state}")


@app.command()
def revoke(key: Annotated[str, typer.Argument(help="The key, or its id from `keys list`.")]) -> None:
    """Revoke a key. Revoking the last one does not reopen the service."""
    from emserve.cli.startup import open_database, read_settings
    from emserve.store.keys import revoke_key

    with plain_errors():
        revoke_key(open_database(read_settings()), key)
    typer.echo("Revoked.")
