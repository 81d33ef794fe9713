"""Hashes of the data sets that were stored without one."""

from contextlib import suppress
from typing import Any

from sqlalchemy import Row

from emserve.errors import EmserveError
from emserve.store.datasets import set_content_hash
from emserve.tables.columns import Column
from emserve.tables.datasets import open_dataset
from emserve_service.backend import Caller


def content_hash_of(caller: Caller, dataset: Row[Any]) -> str | None:
    """The first call may read the whole data set. None while that cannot be read."""
    found: str | None = dataset.content_hash
    if found is None:
        with suppress(EmserveError):  # the caller needs neither the files nor a writable database
            columns = list(map(Column.model_validate, dataset.columns))
            found = open_dataset(caller.backend.storage, dataset.id, dataset.n_rows, columns).content_hash()
            set_content_hash(caller.project.engine, caller.project.name, dataset.id, found)
    return found
