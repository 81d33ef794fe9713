"""Run by `emserve migrate`, which passes its connection, and by `alembic revision --autogenerate`."""

from alembic import context
from sqlalchemy import Connection

from emserve.settings import Settings
from emserve.store.column_types import SafeInteger, SafeText, UtcTime
from emserve.store.database import connect, writing
from emserve.store.schema import metadata

# A migration must mean the same for ever, so it names no type of ours.
PLAIN_TYPES = {
    SafeText: "sa.Text()",
    SafeInteger: 'sa.BigInteger().with_variant(sa.Integer(), "sqlite")',
    UtcTime: "sa.DateTime(timezone=True)",
}


def run_migrations(connection: Connection) -> None:
    context.configure(
        connection=connection,
        target_metadata=metadata,
        render_item=lambda _kind, item, _context: PLAIN_TYPES.get(type(item), False),
    )
    context.run_migrations()


if "connection" in context.config.attributes:
    run_migrations(context.config.attributes["connection"])
else:
    with writing(connect(Settings())) as own_connection:
        run_migrations(own_connection)
