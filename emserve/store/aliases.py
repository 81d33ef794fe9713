"""Aliases: stable names for succeeded fits. Moving one is a single statement, so readers see old or new."""

from typing import Any

from sqlalchemy import Row, delete

from emserve.errors import Conflict, NotFound
from emserve.store.database import now, upsert, writing
from emserve.store.queries import Project, owned
from emserve.store.schema import aliases
from emserve.store.transitions import lock_fit


def set_alias(project: Project, name: str, id_or_alias: str) -> Row[Any]:
    fit_id = project.fit_state(id_or_alias).id
    with writing(project.engine) as connection:
        # The lock keeps the fit from being deleted before its alias is stored.
        status = lock_fit(connection, project.name, fit_id).status
        if status != "succeeded":
            detail = (
                f"Only a fit that has succeeded can have an alias, and the status of {fit_id} is {status}."
            )
            raise Conflict("fit_not_succeeded", detail, field="fit_id")
        target = {"fit_id": fit_id, "updated_at": now(connection)}
        statement = upsert(connection, aliases).values(project=project.name, name=name, **target)
        moved = statement.on_conflict_do_update(index_elements=["project", "name"], set_=target)
        return connection.execute(moved.returning(aliases)).one()


def remove_alias(project: Project, name: str) -> None:
    with writing(project.engine) as connection:
        statement = delete(aliases).where(owned(aliases), aliases.c.name == name)
        if not connection.execute(statement, {"owner": project.name}).rowcount:
            raise NotFound("alias_not_found", "There is no such alias. GET /v1/aliases lists yours.")
