"""Bringing the database to this version's schema, and refusing to start on any other."""

from pathlib import Path

from alembic import command
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import Connection, Engine, func, select

from emserve.errors import Unavailable
from emserve.store.database import reading, writing

PACKAGE = Path(__file__).parents[1]
# A wheel carries alembic/ inside the package. In a checkout it lies beside it.
SCRIPTS = PACKAGE / "migrations" if (PACKAGE / "migrations").is_dir() else PACKAGE.parent / "alembic"
MIGRATION_LOCK = int.from_bytes(b"emserve")


def migrate(engine: Engine) -> None:
    """Apply the missing migrations in one transaction. Safe to run from several processes at once."""
    if engine.dialect.name == "sqlite":
        Path(engine.url.database or "").parent.mkdir(parents=True, exist_ok=True)
        with reading(engine) as connection:
            connection.exec_driver_sql("PRAGMA journal_mode = WAL")
    with writing(engine) as connection:
        if engine.dialect.name == "postgresql":
            connection.execute(select(func.pg_advisory_xact_lock(MIGRATION_LOCK)))
        if not _is_current(connection):
            config = Config(attributes={"connection": connection})
            config.set_main_option("script_location", str(SCRIPTS).replace("%", "%%"))
            command.upgrade(config, "head")


def check_schema(engine: Engine) -> None:
    """Raise unless the database has exactly this version's schema."""
    if not is_empty(engine):
        with reading(engine) as connection:
            if _is_current(connection):
                return
    raise Unavailable(
        "schema_too_old", "The database is empty, or older than this version. Run: emserve migrate"
    )


def is_empty(engine: Engine) -> bool:
    if engine.dialect.name == "sqlite" and not Path(engine.url.database or "").exists():
        return True
    with reading(engine) as connection:
        return MigrationContext.configure(connection).get_current_revision() is None


def _is_current(connection: Connection) -> bool:
    scripts = ScriptDirectory(SCRIPTS)
    revision = MigrationContext.configure(connection).get_current_revision()
    if revision and revision not in {script.revision for script in scripts.walk_revisions()}:
        raise Unavailable(
            "schema_too_new",
            f"The database has schema {revision}, written by a newer version. "
            "Run: pip install --upgrade emserve, or restore a backup made by this version.",
        )
    return revision == scripts.get_current_head()
