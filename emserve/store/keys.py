"""API keys and sessions. Only a digest is stored: each is 256 random bits, so a slow hash would add nothing."""

import hashlib
import re
import secrets
from datetime import UTC, datetime, timedelta
from typing import Any

from sqlalchemy import Engine, Row, bindparam, delete, exists, func, insert, select, update

from emserve.errors import InvalidRequest, NotFound
from emserve.store.database import now, reading, writing
from emserve.store.schema import keys, new_id, sessions

PROJECT_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}")
SESSION_PREFIX = "ses_"
SESSION_LIFETIME = timedelta(days=30)

# Revoked keys keep their rows, so the service never opens again.
_ANY_KEY = exists(select(keys.c.id))
_PROJECT = select(keys.c.project).where(keys.c.digest == bindparam("digest"), keys.c.revoked_at.is_(None))
_LOOK_UP = select(_ANY_KEY, _PROJECT.scalar_subquery())
_SESSION_PROJECT = (
    select(keys.c.project)
    .join(sessions)
    .where(sessions.c.digest == bindparam("digest"), sessions.c.expires_at > bindparam("now"))
    .where(keys.c.revoked_at.is_(None))
)
_LOOK_UP_SESSION = select(_ANY_KEY, _SESSION_PROJECT.scalar_subquery())


def create_key(engine: Engine, project: str) -> str:
    if not PROJECT_NAME.fullmatch(project):
        raise InvalidRequest(
            "invalid_project",
            "A project's name is up to 64 letters, digits, dots, hyphens and underscores, "
            "and starts with a letter or digit.",
        )
    key = f"ems_{secrets.token_hex(32)}"
    with writing(engine) as connection:
        row = {"id": new_id("key"), "project": project, "digest": _digest(key), "created_at": now(connection)}
        connection.execute(insert(keys), row)
    return key


def list_keys(engine: Engine) -> list[Row[Any]]:
    query = select(keys.c.id, keys.c.project, keys.c.created_at, keys.c.revoked_at)
    with reading(engine) as connection:
        return list(connection.execute(query.order_by(keys.c.created_at)))


def revoke_key(engine: Engine, id_or_key: str) -> None:
    statement = update(keys).where((keys.c.id == id_or_key) | (keys.c.digest == _digest(id_or_key)))
    with writing(engine) as connection:
        revoked_at = func.coalesce(
            keys.c.revoked_at, bindparam(None, now(connection), keys.c.revoked_at.type)
        )
        if not connection.execute(statement.values(revoked_at=revoked_at)).rowcount:
            raise NotFound("key_not_found", "There is no such key. `emserve keys list` shows their ids.")


def any_key(engine: Engine) -> bool:
    """Whether a key was ever made."""
    return look_up(engine, "")[0]


def look_up(engine: Engine, key: str) -> tuple[bool, str | None]:
    """Whether a key was ever made, and the project of this key or session token if it is valid."""
    query, values = _LOOK_UP, dict[str, Any](digest=_digest(key))
    if key.startswith(SESSION_PREFIX):
        query, values["now"] = _LOOK_UP_SESSION, datetime.now(UTC)
    with reading(engine) as connection:
        keys_are_on, project = connection.execute(query, values).one()
    return keys_are_on, project


def open_session(engine: Engine, key: str) -> str | None:
    """A token that stands in for a valid key, so that a browser never keeps the key itself."""
    with reading(engine) as connection:
        key_id = connection.scalar(_PROJECT.with_only_columns(keys.c.id), {"digest": _digest(key)})
    if key_id is None:
        return None
    token = SESSION_PREFIX + secrets.token_hex(32)
    with writing(engine) as connection:
        time = now(connection)
        connection.execute(delete(sessions).where(sessions.c.expires_at <= time))
        row = {"digest": _digest(token), "key_id": key_id, "expires_at": time + SESSION_LIFETIME}
        connection.execute(insert(sessions), row)
    return token


def close_session(engine: Engine, token: str) -> None:
    with writing(engine) as connection:
        connection.execute(delete(sessions).where(sessions.c.digest == _digest(token)))


def _digest(key: str) -> str:
    return hashlib.sha256(key.encode(errors="replace")).hexdigest()
