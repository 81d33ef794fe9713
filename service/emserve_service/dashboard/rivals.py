"""The fits that another can be compared with on new rows."""

from typing import Any

from sqlalchemy import Row

from emserve.families.registry import FAMILIES
from emserve.store.queries import Project
from emserve.store.search import succeeded_models

OFFERED, LOOKED_AT = 100, 5000


def rivals_of(project: Project, fit: Row[Any], text: str) -> tuple[dict[str, str], bool]:
    """Id or alias → name, for those that model one of this fit's columns, and whether there may be more.

    Only names that have each word of `text` count, so that any fit can be found.
    """
    columns = _modelled(fit.model)
    found = succeeded_models(project, text, LOOKED_AT)
    names = {each.id: each.name or each.id for each in found if columns & _modelled(each.model)}
    names.pop(fit.id, None)
    aliases = {
        alias.name: f"{alias.name} (alias of {names[alias.fit_id]})"
        for alias in project.aliases(None, LOOKED_AT)
        if alias.fit_id in names
    }
    return aliases | dict(list(names.items())[:OFFERED]), len(names) > OFFERED or len(found) == LOOKED_AT


def _modelled(model: dict[str, Any]) -> set[str]:
    return set(FAMILIES[model["family"]].columns_modelled_by(model))
