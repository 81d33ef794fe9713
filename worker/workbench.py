"""The one fit that a worker keeps ready between its parts, with its cached blocks of data."""

import shutil
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from sqlalchemy import Engine, select

from emserve.fitting.fitter import Fitter
from emserve.fitting.plan import Plan
from emserve.store.database import reading
from emserve.store.schema import datasets, fit_details, fits, jobs
from emserve.store.transitions import ClaimLost
from emserve.tables.columns import Column
from emserve.tables.datasets import open_dataset
from emserve.tables.storage import Storage


@dataclass(frozen=True)
class OpenFit:
    id: str
    plan: Plan
    fitter: Fitter


class Workbench:
    def __init__(self, engine: Engine, storage: Storage, folder: Path, threads: int) -> None:
        self._engine = engine
        self._storage = storage
        self._folder = folder
        self._threads = threads
        self._fit: OpenFit | None = None
        self._resources = ExitStack()

    def open(self, fit_id: str) -> OpenFit:
        if self._fit and self._fit.id == fit_id:
            return self._fit
        self.clear()
        query = (
            select(fit_details.c.plan, datasets.c.id, datasets.c.n_rows, datasets.c["columns"])
            .join_from(fit_details, fits)
            .join(datasets, datasets.c.id == fits.c.dataset_id)
            .where(fits.c.id == fit_id)
        )
        with reading(self._engine) as connection:
            row = connection.execute(query).first()
        if row is None:
            raise ClaimLost
        plan = Plan.model_validate(row.plan)
        columns = [Column.model_validate(column) for column in row.columns]
        table = open_dataset(self._storage, row.id, row.n_rows, columns)
        cache_dir = self._folder / fit_id
        cache_dir.mkdir(parents=True, exist_ok=True)
        self._resources.callback(shutil.rmtree, cache_dir, ignore_errors=True)
        fitter = self._resources.enter_context(Fitter(plan, table, cache_dir, self._threads))
        self._fit = OpenFit(fit_id, plan, fitter)
        return self._fit

    def clear(self) -> None:
        self._fit = None
        self._resources.close()

    def clear_if_finished(self) -> None:
        """The last round of a shared fit may have ended on another worker."""
        if self._fit:
            with reading(self._engine) as connection:
                unfinished = connection.scalar(select(jobs.c.fit_id).where(jobs.c.fit_id == self._fit.id))
            if not unfinished:
                self.clear()
