"""Accepting a fit: validate it against its data, store it, and notify a worker."""

import logging

import pyarrow as pa

from emserve.errors import Unavailable
from emserve.fitting.planning import MAX_SAMPLE_CELLS, plan_fit
from emserve.limits import reserve, reserve_cells
from emserve.logs import logged_ids
from emserve.schemas.requests import FitRequest
from emserve.store import api_transitions, schema
from emserve.store.api_transitions import NewFit
from emserve.store.datasets import NewDataset
from emserve.store.idempotency import Idempotency, find_repeat
from emserve.store.webhooks import check_webhook_url
from emserve.tables.datasets import mark_recorded
from emserve.tables.table import SAMPLE_ROWS, MemoryTable, Table
from emserve_service.backend import Caller
from emserve_service.data import discard_files, request_table, store_inline
from emserve_service.fingerprints import fingerprint
from emserve_service.fitted import find_earlier_fit

logger = logging.getLogger(__name__)

MEMORY_PER_SAMPLED_CELL = 48


def submit_fit(caller: Caller, request: FitRequest, idempotency_key: str | None = None) -> str:
    """The id of the fit. This blocks: call it on a thread."""
    backend, project = caller.backend, caller.project
    idempotency = (
        Idempotency(idempotency_key, fingerprint(request, request.changes)) if idempotency_key else None
    )
    # First of all, because what the request names may have moved or gone since it was accepted.
    if idempotency and (earlier := find_repeat(project.engine, schema.fits, project.name, idempotency)):
        return earlier
    if request.webhook_url is not None:
        check_webhook_url(request.webhook_url, backend.settings)
    init = request.options.init
    earlier_fit = find_earlier_fit(caller, init.fit_id) if init and init.fit_id is not None else None

    table = request_table(caller, request.data)
    _reserve_for_planning(request, table)
    dataset: str | NewDataset = request.data.dataset_id or ""
    if isinstance(table, MemoryTable):
        dataset, table = store_inline(caller, table)
        pa.default_memory_pool().release_unused()  # planning reads the rows again
    files_are_needed = False
    try:
        plan = plan_fit(request, table, backend.limits, earlier_fit, table.part_hashes()).model_dump(
            mode="json"
        )
        plan["content_hash"] = (
            project.dataset(dataset).content_hash if isinstance(dataset, str) else dataset.content_hash
        )
        fit = NewFit(
            request.name, request.metadata, plan, dataset, request.webhook_url, idempotency, logged_ids()
        )
        try:
            fit_id, files_are_needed = api_transitions.submit(
                project.engine, project.name, fit, backend.limits
            )
        except Unavailable:
            files_are_needed = True  # the commit may have gone through
            raise
    finally:
        if isinstance(dataset, NewDataset) and not files_are_needed:
            discard_files(caller, dataset.id)
    backend.broker.wake_workers()
    if isinstance(dataset, NewDataset) and files_are_needed:
        mark_recorded(backend.storage, dataset.id)
    logger.info("Fit accepted", extra={"fit_id": fit_id, "project": project.name})
    return fit_id


def _reserve_for_planning(request: FitRequest, table: Table) -> None:
    """Planning holds a sample of the columns that the model names, or else of all."""
    named = request.model.model_dump().get("columns") if request.model else None
    n_columns = len(named) if named and all(map(table.has, named)) else len(table.names)
    n_cells = min(min(table.n_rows, SAMPLE_ROWS) * n_columns, MAX_SAMPLE_CELLS)
    reserve("planning", MEMORY_PER_SAMPLED_CELL * n_cells)
    reserve_cells("reading", table.n_rows * n_columns)
