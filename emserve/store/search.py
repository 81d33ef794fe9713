"""Finding a project's fits by a part of their name or id, and the names that they go by."""

from collections.abc import Collection, Mapping

from sqlalchemy import select

from emserve.store.queries import Project, Rows, owned
from emserve.store.schema import aliases, fits


def search_fits(
    project: Project, text: str, filters: Mapping[str, str], before: int | None, limit: int
) -> Rows:
    """Newest first. Each word of `text` must occur, in any case; `filters` are columns' exact values.

    SQLite folds the case of ASCII letters only.
    """
    wanted = [fits.c[name] == value for name, value in filters.items() if value]
    for word in text.split():
        wanted.append(
            fits.c.name.icontains(word, autoescape=True) | fits.c.id.icontains(word, autoescape=True)
        )
    if before is not None:
        wanted.append(fits.c.seq < before)
    return project.rows(select(fits).where(owned(fits), *wanted).order_by(fits.c.seq.desc()).limit(limit))


def fit_names(project: Project, ids: Collection[str]) -> dict[str, str]:
    """Id → the name, or else the id, of those fits that still exist."""
    found = project.rows(select(fits.c.id, fits.c.name).where(owned(fits), fits.c.id.in_(ids)))
    return {fit.id: fit.name or fit.id for fit in found}


def aliases_of(project: Project, fit_id: str) -> list[str]:
    query = select(aliases.c.name).where(owned(aliases), aliases.c.fit_id == fit_id)
    return [alias.name for alias in project.rows(query.order_by(aliases.c.name))]
