"""One turn at a fit: from a claim until the fit ends, is shared out as tasks, or is handed back."""

import logging
import time
from dataclasses import replace
from typing import Any

from sqlalchemy import Engine

from emserve.broker import Broker
from emserve.documents.shared import SHARED_FIELDS, without_shared_fields
from emserve.fitting.checkpoint import OtherVersion, dumps, loads
from emserve.fitting.records import Records
from emserve.store import scheduling, worker_transitions
from emserve_worker.fit_cache import OpenFit
from emserve_worker.lease import Lease, Stopping

logger = logging.getLogger(__name__)

FIRST_SAVE_SECONDS = 0.1
SHORTEST_SAVE_INTERVAL = 0.25
LONGEST_SAVE_INTERVAL = 10.0
SAVING_SHARE = 0.03
# What a trace row costs to store whenever it is stored: saving less often does not lessen it.
ROW_SECONDS = 50e-6


class Turn:
    def __init__(self, engine: Engine, broker: Broker, lease: Lease, fit: OpenFit, seconds: float) -> None:
        self._engine = engine
        self._broker = broker
        self._lease = lease
        self._claim = lease.claim
        self._plan = fit.plan
        self._fitter = fit.fitter
        self._saved_at = time.monotonic()
        self._save_at = self._saved_at + FIRST_SAVE_SECONDS
        self._ends_at = self._saved_at + seconds
        self._last_save_cost = 0.0
        self._state: Any = None
        self._records = Records()

    def take(self) -> bool:
        """Whether the fit succeeded in this turn."""
        try:
            return self._reach_state() and self._go_on()
        except Stopping:
            self._release()
        except OtherVersion:
            worker_transitions.restart(self._engine, self._claim)
            logger.info("Restarted the fit: another version wrote its checkpoint")
        return False

    def _reach_state(self) -> bool:
        """Load the checkpoint or, holding a task of a round, compute it. Only the last to arrive goes on."""
        if self._claim.work is None:
            checkpoint = worker_transitions.read_checkpoint(self._engine, self._claim)
            self._state = self._fitter.begin() if checkpoint is None else loads(checkpoint)
            return True
        result = self._fitter.compute(loads(self._claim.work), self._lease.check)
        results = worker_transitions.complete_task(
            self._engine, self._claim, dumps(result), self._unsaved_seconds()
        )
        if results is None:
            return False
        checkpoint = worker_transitions.read_checkpoint(self._engine, self._claim)
        assert checkpoint is not None, "a round is opened together with a checkpoint"
        self._state, self._records = self._fitter.reduce(loads(checkpoint), [loads(one) for one in results])
        return True

    def _go_on(self) -> bool:
        self._lease.count_idle_workers()
        while tasks := self._fitter.next_tasks(self._state, 1 + self._lease.idle_workers):
            self._lease.check()
            if len(tasks) > 1:
                self._share_out(tasks)
                return False
            result = self._fitter.compute(tasks[0], self._lease.check)
            self._state, records = self._fitter.reduce(self._state, [result])
            self._records += records
            if self._lease.others_wait and time.monotonic() > self._ends_at:
                self._release()
                return False
            if time.monotonic() > self._save_at:
                self._save()
        self._succeed()
        return True

    def _save(self) -> None:
        started = time.monotonic()
        n_rows = len(self._records.iterations)
        worker_transitions.save(self._engine, self._claim, self._advance())
        cost = time.monotonic() - started - n_rows * ROW_SECONDS
        # One slow save is a busy moment. Two in a row are a large checkpoint or a slow database.
        interval = min(cost, self._last_save_cost) / SAVING_SHARE
        self._last_save_cost = cost
        self._save_at = time.monotonic() + min(max(interval, SHORTEST_SAVE_INTERVAL), LONGEST_SAVE_INTERVAL)

    def _share_out(self, tasks: list[Any]) -> None:
        worker_transitions.open_round(
            self._engine, self._claim, self._advance(), [dumps(task) for task in tasks]
        )
        self._broker.wake_workers(scheduling.workers_to_wake(self._engine, len(tasks)))

    def _release(self) -> None:
        worker_transitions.release(
            self._engine, self._claim, None if self._state is None else self._advance()
        )
        logger.info("Released the fit")

    def _succeed(self) -> None:
        outcome = self._fitter.outcome(self._state)
        worker_transitions.succeed(
            self._engine,
            self._claim,
            self._take_records(),
            self._fitter.progress(self._state),
            result=outcome.result,
            warnings=[*self._plan.warnings, *outcome.warnings],
            run=outcome.run,
            candidate=outcome.candidate,
        )
        logger.info("The fit succeeded")

    def _advance(self) -> worker_transitions.Advance:
        records = self._take_records()
        progress = self._fitter.progress(self._state)
        return worker_transitions.Advance(dumps(self._state), records, progress, self._unsaved_seconds())

    def _take_records(self) -> Records:
        """The rows that are not yet saved, as the database holds them."""
        records = self._records
        self._records = Records()
        if not records.candidates:
            return records
        plan = self._plan.model_dump(include=set(SHARED_FIELDS))
        candidates = [
            row | {"document": row["document"] and without_shared_fields(row["document"], plan)}
            for row in records.candidates
        ]
        return replace(records, candidates=candidates)

    def _unsaved_seconds(self) -> float:
        since = self._saved_at
        self._saved_at = time.monotonic()
        return self._saved_at - since
