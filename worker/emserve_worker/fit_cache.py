"""The unfinished fits that a worker keeps ready between tasks and turns, with their cached blocks."""

from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from sqlalchemy import Engine, select

from emserve.fitting.fitter import Fitter
from emserve.fitting.forms import with_chosen_forms
from emserve.fitting.joint.fitter import open_fitter
from emserve.fitting.plan import Plan
from emserve.numerics.cancellation import Check, cancellable_by
from emserve.store.database import reading
from emserve.store.dataset_reader import DatasetReader
from emserve.store.schema import datasets, fit_details, fits, jobs
from emserve.store.worker_transitions import Claim, ClaimLost, replace_plan

# More than one, so that a large fit need not read its data again after every turn of another.
MOST_KEPT = 3


@dataclass(frozen=True)
class OpenFit:
    plan: Plan
    fitter: Fitter
    resources: ExitStack
    positions: list[int] = field(default_factory=list)  # of the tasks of rounds computed here, latest first


class FitCache:
    def __init__(self, engine: Engine, reader: DatasetReader, scratch_dir: Path, threads: int) -> None:
        self._engine = engine
        self._reader = reader
        self._scratch_dir = scratch_dir
        self._threads = threads
        self._fits: dict[str, OpenFit] = {}  # least recently used first

    def open(self, claim: Claim, check: Check = lambda: None) -> OpenFit:
        """`check` can end the choice of the columns' forms, which the first worker to open a fit makes."""
        fit = self._fits.pop(claim.fit_id) if claim.fit_id in self._fits else self._load(claim, check)
        self._fits[claim.fit_id] = fit
        if claim.work is not None:
            fit.positions[:] = dict.fromkeys([claim.position, *fit.positions])
        if len(self._fits) > MOST_KEPT:
            self.close(next(iter(self._fits)))
        return fit

    def cached_positions(self) -> dict[str, list[int]]:
        return {fit_id: fit.positions for fit_id, fit in self._fits.items()}

    def close(self, fit_id: str) -> None:
        if fit := self._fits.pop(fit_id, None):
            fit.resources.close()

    def close_finished(self) -> None:
        """A fit may have been cancelled while it waited, or have ended on another worker."""
        if self._fits:
            with reading(self._engine) as connection:
                query = select(jobs.c.id).where(jobs.c.id.in_(self._fits.keys()))
                unfinished = set(connection.scalars(query))
            for fit_id in self._fits.keys() - unfinished:
                self.close(fit_id)

    def _load(self, claim: Claim, check: Check) -> OpenFit:
        self.close_finished()
        query = (
            select(fit_details.c.plan, datasets)
            .join_from(fit_details, fits)
            .join(datasets, datasets.c.id == fits.c.dataset_id)
            .where(fits.c.id == claim.fit_id)
        )
        with reading(self._engine) as connection:
            row = connection.execute(query).first()
        if row is None:
            raise ClaimLost
        plan = Plan.model_validate(row.plan)
        table = self._reader.open(row)
        if plan.needs_pilot:
            with cancellable_by(check):
                stored = with_chosen_forms(plan, table).model_dump(mode="json")
            replace_plan(self._engine, claim, stored)
            plan = Plan.model_validate(stored)
        resources = ExitStack()
        fitter = resources.enter_context(open_fitter(plan, table, self._scratch_dir, self._threads))
        return OpenFit(plan, fitter, resources)
