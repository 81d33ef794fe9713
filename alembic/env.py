"""Run by `emserve migrate`, which passes its connection, and by `alembic revision --autogenerate`."""

from alembic import context
from sqlalchemy import Connection

from emserve.settings import Settings
from emserve.store.database import connect, writing
from emserve.store.schema import metadata


def run_migrations(connection: Connection) -> None:
    context.configure(connection=connection, target_metadata=metadata)
    context.run_migrations()


if "connection" in context.config.attributes:
    run_migrations(context.config.attributes["connection"])
else:
    with writing(connect(Settings())) as own_connection:
        run_migrations(own_connection)
