"""Connections and transactions that behave alike on SQLite and PostgreSQL."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import Any

import pydantic_core
from sqlalchemy import Connection, Engine, Table, create_engine, event, exc, func, make_url, select
from sqlalchemy.dialects import postgresql, sqlite

from emserve.errors import Unavailable
from emserve.settings import Settings
from emserve.store.column_types import UtcTime

logger = logging.getLogger(__name__)

SQLITE_FULL = "SQLITE_FULL"
POSTGRESQL_DISK_FULL = "53100"


def connect(settings: Settings) -> Engine:
    url = make_url(settings.database)
    options: dict[str, Any] = {
        "json_serializer": _to_json,
        "json_deserializer": pydantic_core.from_json,
        "hide_parameters": True,  # they may be users' data, and errors are logged
        "pool_size": 8,
        "max_overflow": 8,
        "pool_timeout": 15,
    }
    if url.get_backend_name() == "sqlite":
        # With no isolation level the driver begins no transaction by itself, and `writing` can.
        engine = create_engine(url, connect_args={"isolation_level": None, "timeout": 30}, **options)
        set_up = ["PRAGMA foreign_keys = ON", "PRAGMA journal_size_limit = 67108864"]
    else:
        engine = create_engine(
            url.set(drivername="postgresql+psycopg"),
            connect_args={"connect_timeout": 3, "tcp_user_timeout": 15_000},
            pool_pre_ping=True,
            **options,
        )
        # A process frozen inside a transaction must not keep its locks much longer than its lease.
        milliseconds = round(1000 * max(settings.lease_seconds, 5))
        set_up = [f"SET idle_in_transaction_session_timeout = {milliseconds}"]

    @event.listens_for(engine, "connect")
    def set_up_connection(driver_connection: Any, _record: Any) -> None:
        for statement in set_up:
            driver_connection.execute(statement)
        driver_connection.commit()

    return engine


@contextmanager
def reading(engine: Engine) -> Iterator[Connection]:
    """A connection on which each statement sees all that was committed before it."""
    try:
        with engine.connect() as connection:
            yield connection
    except (exc.DBAPIError, exc.TimeoutError) as error:
        if isinstance(error, exc.OperationalError | exc.TimeoutError) or error.connection_invalidated:
            raise _outage(error) from error
        raise


@contextmanager
def writing(engine: Engine) -> Iterator[Connection]:
    """A transaction. SQLite ignores FOR UPDATE, so there it takes the one write lock at the start."""
    with reading(engine) as connection, connection.begin():
        if connection.dialect.name == "sqlite":
            connection.exec_driver_sql("BEGIN IMMEDIATE")
        yield connection


def now(connection: Connection) -> datetime:
    """The database's clock, so that leases do not depend on the clocks of the workers' machines."""
    if connection.dialect.name == "sqlite":
        return datetime.now(UTC)
    return connection.execute(select(func.clock_timestamp(type_=UtcTime))).scalar_one()


def upsert(connection: Connection, table: Table) -> postgresql.Insert | sqlite.Insert:
    """An INSERT that has `on_conflict_do_update` and `on_conflict_do_nothing`."""
    return sqlite.insert(table) if connection.dialect.name == "sqlite" else postgresql.insert(table)


def _to_json(value: Any) -> str:
    return pydantic_core.to_json(value, inf_nan_mode="null", fallback=lambda array: array.tolist()).decode()


def _outage(error: Exception) -> Unavailable:
    cause = getattr(error, "orig", error)
    logger.warning("The database failed", extra={"cause": str(cause).partition("\n")[0]})
    code = getattr(cause, "sqlite_errorname", None) or getattr(cause, "sqlstate", None)
    if code in (SQLITE_FULL, POSTGRESQL_DISK_FULL):
        return Unavailable("disk_full", "The database's disk is full. Free some space, then try again.")
    return Unavailable("database_unavailable", "The database does not answer. Try again shortly.")
