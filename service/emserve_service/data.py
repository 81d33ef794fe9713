"""The tables that requests name or carry."""

from contextlib import suppress

from pydantic import TypeAdapter

from emserve.errors import Unavailable
from emserve.schemas.requests import Data
from emserve.tables.columns import Column
from emserve.tables.datasets import delete_dataset, open_dataset
from emserve.tables.inline import inline_table
from emserve.tables.table import Table
from emserve_service.backend import Caller

_COLUMNS = TypeAdapter(list[Column])


def stored_table(caller: Caller, dataset_id: str) -> Table:
    dataset = caller.project.dataset(dataset_id)
    columns = _COLUMNS.validate_python(dataset.columns)
    return open_dataset(caller.backend.storage, dataset.id, dataset.n_rows, columns)


def request_table(caller: Caller, data: Data, default_names: list[str] | None = None) -> Table:
    if data.dataset_id is not None:
        return stored_table(caller, data.dataset_id)
    return inline_table(
        data.columns, data.rows or [], default_names=default_names, limits=caller.backend.limits
    )


def discard_files(caller: Caller, dataset_id: str) -> None:
    """Delete the files of a data set that has no row. If storage is down, the sweep of orphans will."""
    with suppress(Unavailable):
        delete_dataset(caller.backend.storage, dataset_id)
