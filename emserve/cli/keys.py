"""Commands that manage API keys, straight in the database."""

import re
from datetime import UTC, datetime, timedelta
from typing import Annotated, Any, Literal

import typer

from emserve.cli.failures import plain_errors
from emserve.cli.imports import lasting_imports

app = typer.Typer(help="Create, list and revoke API keys.", no_args_is_help=True)

SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 7 * 86_400, "y": 365 * 86_400}
LONGEST = timedelta(days=36_500)


def _lifetime(text: str) -> timedelta:
    match = re.fullmatch(r"([1-9][0-9]{0,9})([smhdwy])", text)
    seconds = int(match[1]) * SECONDS[match[2]] if match else 0
    if not 0 < seconds <= LONGEST.total_seconds():
        raise typer.BadParameter(
            "write a time such as 30m, 12h, 90d or 1y, up to 100y.", param_hint="--expires"
        )
    return timedelta(seconds=seconds)


@app.command()
def create(
    project: Annotated[
        str, typer.Argument(help="Data stored before the first key is in the project default.")
    ],
    scope: Annotated[
        Literal["predict", "read", "write"],
        typer.Option(help="predict scores inline rows; read changes nothing; write may do everything."),
    ] = "write",
    expires: Annotated[
        str | None,
        typer.Option(help="How long it is valid, such as 12h or 90d.", show_default="until revoked"),
    ] = None,
    name: Annotated[str | None, typer.Option(help="What it is for, as `keys list` shows.")] = None,
) -> None:
    """Print a new key. From the first one on, every request needs a key."""
    with lasting_imports():
        from emserve.cli.startup import open_database, read_settings
        from emserve.store.keys import create_key

    lifetime = None if expires is None else _lifetime(expires)
    with plain_errors():
        engine = open_database(read_settings(), create=True)
        typer.echo(create_key(engine, project, scope, lifetime, name))


@app.command("list")
def list_all() -> None:
    """Show each key's id, project, state, scope and name. The keys themselves are not stored."""
    with lasting_imports():
        from emserve.cli.startup import open_database, read_settings
        from emserve.store.keys import list_keys

    with plain_errors():
        for key in list_keys(open_database(read_settings())):
            created = f"created {key.created_at:%Y-%m-%d}"
            typer.echo("\t".join([key.id, key.project, created, _state(key), key.scope, key.name or ""]))


def _state(key: Any) -> str:
    if key.revoked_at:
        return f"revoked {key.revoked_at:%Y-%m-%d}"
    if key.expires_at is None:
        return "active"
    state = "expired" if key.expires_at <= datetime.now(UTC) else "active until"
    return f"{state} {key.expires_at:%Y-%m-%dT%H:%MZ}"


@app.command()
def revoke(key: Annotated[str, typer.Argument(help="The key, or its id from `keys list`.")]) -> None:
    """Revoke a key. Revoking the last one does not reopen the service."""
    with lasting_imports():
        from emserve.cli.startup import open_database, read_settings
        from emserve.store.keys import revoke_key

    with plain_errors():
        revoke_key(open_database(read_settings()), key)
    typer.echo("Revoked.")
