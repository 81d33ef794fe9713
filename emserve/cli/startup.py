"""The checks before a process starts. Each refusal names what mends it."""

import ipaddress
import shlex
import socket

import pydantic
from sqlalchemy import Engine

from emserve.errors import EmserveError
from emserve.limits import Limits
from emserve.logs import configure_logging
from emserve.queue import Queue
from emserve.settings import Settings
from emserve.store.database import connect
from emserve.store.keys import any_key
from emserve.store.migration import check_schema, is_empty, migrate

BACKLOG = 2048


def read_settings() -> Settings:
    try:
        Limits()
        settings = Settings()
    except pydantic.ValidationError as error:
        faults = (f"EMSERVE_{str(fault['loc'][0]).upper()}: {fault['msg']}" for fault in error.errors())
        raise EmserveError("bad_setting", "; ".join(faults)) from None
    configure_logging(settings)
    return settings


def migrate_all(settings: Settings) -> Engine:
    engine = connect(settings)
    try:
        migrate(engine)
        Queue(settings).prepare()
    except OSError as error:
        detail = (
            f"Cannot write to {error.filename}: {error.strerror}. Set EMSERVE_DATA_DIR to another folder."
        )
        raise EmserveError("bad_setting", detail) from None
    return engine


def open_database(settings: Settings, *, create: bool = False) -> Engine:
    """`create` makes the tables of an empty database, and never upgrades one that may be in use."""
    engine = connect(settings)
    if create and is_empty(engine):
        return migrate_all(settings)
    check_schema(engine)
    return engine


def check_exposure(address: str, settings: Settings, engine: Engine) -> None:
    if not (ipaddress.ip_address(address).is_loopback or settings.open or any_key(engine)):
        raise EmserveError(
            "no_key",
            f"With no key, anyone who can reach {address} could read and delete everything. Make one with:\n"
            f"  {_data_dir_prefix(settings)}emserve keys create default\n"
            "On a network that you trust, set EMSERVE_OPEN=true instead.",
        )


def listen(host: str, port: int, settings: Settings, engine: Engine) -> socket.socket:
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, _, _, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        check_exposure(str(address[0]), settings, engine)
        return socket.create_server(address, family=family, backlog=BACKLOG)
    except OSError as error:
        detail = f"Cannot listen on {host}:{port}: {error.strerror}. Choose another --host or --port."
        raise EmserveError("cannot_listen", detail) from None


def _data_dir_prefix(settings: Settings) -> str:
    """`keys create` must reach the database that `--data-dir` chose."""
    is_chosen = "data_dir" in settings.model_fields_set and settings.database_url is None
    return f"EMSERVE_DATA_DIR={shlex.quote(str(settings.data_dir))} " if is_chosen else ""
