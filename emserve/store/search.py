"""Finding a project's fits by a part of their name or id."""

from collections.abc import Mapping

from sqlalchemy import select

from emserve.store.queries import Project, Rows, owned
from emserve.store.schema import fits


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
