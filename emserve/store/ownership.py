"""Storage belongs to one database. To any other, all its data sets would look like orphans."""

from sqlalchemy import Engine, func, select

from emserve.errors import Unavailable
from emserve.store.database import reading, writing
from emserve.store.datasets import record_deletion
from emserve.store.schema import datasets, deployment
from emserve.tables.datasets import mark_recorded, recorded_keys, stored_keys
from emserve.tables.storage import Storage


def require_own_storage(engine: Engine, storage: Storage) -> None:
    """Raise unless the storage is this database's. It is adopted if it is new, or its data sets are known."""
    database_id = _database_id(engine)
    if storage.owner() == database_id:
        return
    written_at = {key: time for key, time in stored_keys(storage) if key.startswith("ds_")}
    stored = set(written_at)
    known = known_datasets(engine)
    owner = storage.owner()  # again: another process may have adopted it, and begun an upload
    is_new = not (owner or stored or known)
    # Uploads that were cut short leave a few that no database knows.
    is_known = len(stored & known) >= max(len(stored - known), 1)
    if not (owner == database_id or is_new or is_known):
        raise Unavailable(
            "storage_mismatch",
            f"The storage does not belong to this database: it holds {len(stored - known):,} data sets that the "
            f"database does not know, and lacks {len(known - stored):,} that it does. Put back the database and "
            "the storage that go together, or correct EMSERVE_DATABASE_URL and EMSERVE_STORAGE_URL. To pair these "
            "two, and have the unknown data sets deleted, run: emserve migrate --adopt-storage",
        )
    with reading(engine) as connection:
        newest = connection.scalar(select(func.max(datasets.c.created_at)))
    for key in stored - known:  # version 0.1.0 left no marks, and this database may be an older backup
        if newest and written_at[key] > newest:
            mark_recorded(storage, key)
    storage.set_owner(database_id)


def adopt_storage(engine: Engine, storage: Storage) -> None:
    """Whatever it holds. The data sets that the database does not know count as deleted."""
    for key in recorded_keys(storage) - known_datasets(engine):
        with writing(engine) as connection:
            record_deletion(connection, key)
    storage.set_owner(_database_id(engine))


def known_datasets(engine: Engine) -> set[str]:
    with reading(engine) as connection:
        return set(connection.scalars(select(datasets.c.id)))


def _database_id(engine: Engine) -> str:
    with reading(engine) as connection:
        return connection.execute(select(deployment.c.id)).scalar_one()
