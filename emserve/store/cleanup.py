"""Deleting what is past its retention, and files that no data set owns. Any worker may, at any time."""

import logging
import shutil
import time
from collections.abc import Iterator
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

from sqlalchemy import Engine, Row, Select, delete, exists, func, select

from emserve.errors import Conflict, NotFound
from emserve.store.api_transitions import remove_fit
from emserve.store.database import erasing, now, reading, writing
from emserve.store.datasets import remove_if_unused
from emserve.store.ownership import known_datasets, require_own_storage
from emserve.store.schema import aliases, dataset_inputs, datasets, deleted_datasets, fits
from emserve.store.usage import lock_project
from emserve.tables.datasets import delete_dataset, mark_recorded, recorded_keys, stored_keys
from emserve.tables.storage import Storage

logger = logging.getLogger(__name__)

# An upload's files are stored before its row. No upload takes this long to convert.
ORPHAN_AGE = timedelta(days=1)
BATCH_ROWS = 200


def apply_retention(engine: Engine, storage: Storage, age: timedelta) -> None:
    """Delete fits that ended longer ago, then old data sets that no fit and no other data set refers to."""
    with reading(engine) as connection:
        cutoff = now(connection) - age
    old_fits = select(fits.c.id, fits.c.project).where(
        fits.c.finished_at < cutoff,
        fits.c.webhook_due_at.is_(None),
        ~exists().where(aliases.c.fit_id == fits.c.id),
    )
    for fit in _until_none(engine, old_fits):
        with suppress(NotFound, Conflict):  # deleted, or given an alias, since it was selected
            dataset_id = remove_fit(engine, fit.project, fit.id)
            logger.info("Deleted a fit past its retention", extra={"fit_id": fit.id})
            if dataset_id:
                _delete_expired(storage, dataset_id)

    old_datasets = select(datasets.c.id, datasets.c.project).where(
        func.coalesce(datasets.c.finished_at, datasets.c.created_at) < cutoff,
        datasets.c.status != "preparing",
        datasets.c.webhook_due_at.is_(None),
        ~exists().where(dataset_inputs.c.input_id == datasets.c.id),
        ~exists().where(fits.c.project == datasets.c.project, fits.c.dataset_id == datasets.c.id),
    )
    for dataset in _until_none(engine, old_datasets):
        with erasing(engine) as connection:
            lock_project(connection, dataset.project)
            removed = remove_if_unused(connection, dataset.project, dataset.id, only_inline=False)
        if removed:
            _delete_expired(storage, dataset.id)


def sweep_orphans(engine: Engine, storage: Storage) -> None:
    """Delete the files of uploads and deletions that were cut short, and never those that a database lost."""
    require_own_storage(engine, storage)
    # In this order: a mark is written after its row, and a deletion is recorded as the row goes.
    recorded = recorded_keys(storage)
    owned = known_datasets(engine)
    with reading(engine) as connection:
        cutoff = now(connection) - ORPHAN_AGE
        deleted = set(connection.scalars(select(deleted_datasets.c.id)))
    stored = {key: time for key, time in stored_keys(storage) if key.startswith("ds_")}
    for key in (owned & stored.keys()) - recorded - deleted:
        mark_recorded(storage, key)
    abandoned = {key for key, written_at in stored.items() if written_at < cutoff} - owned - recorded
    for key in abandoned | (deleted & (stored.keys() | recorded)):
        delete_dataset(storage, key)
        logger.warning("Deleted files that belong to no data set", extra={"dataset_id": key})
    for key in deleted:
        with writing(engine) as connection:
            connection.execute(delete(deleted_datasets).where(deleted_datasets.c.id == key))
    if lost := sorted((recorded & stored.keys()) - owned - deleted):
        logger.warning(
            "The storage has data sets that the database has lost, as after restoring an older backup. They are "
            "kept. Restore a newer backup, or have them deleted with: emserve migrate --adopt-storage",
            extra={"count": len(lost), "dataset_ids": lost[:20]},
        )


def sweep_scratch(scratch_dir: Path) -> None:
    """Delete the uploads that a killed API process left on their way in."""
    for entry in scratch_dir.glob("*"):
        with suppress(FileNotFoundError):  # another worker is sweeping too
            if time.time() - entry.stat().st_mtime < ORPHAN_AGE.total_seconds():
                continue
            if entry.is_dir():
                shutil.rmtree(entry)
            else:
                entry.unlink()
            logger.info("Deleted an abandoned upload", extra={"entry": entry.name})


def _delete_expired(storage: Storage, dataset_id: str) -> None:
    delete_dataset(storage, dataset_id)
    logger.info("Deleted a data set past its retention", extra={"dataset_id": dataset_id})


def _until_none(engine: Engine, query: Select) -> Iterator[Row]:
    """The rows of a query, for a caller who removes each from its result."""
    while True:
        with reading(engine) as connection:
            rows = connection.execute(query.limit(BATCH_ROWS)).all()
        if not rows:
            return
        yield from rows
