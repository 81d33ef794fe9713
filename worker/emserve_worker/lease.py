"""A worker's hold on a task: kept up by a thread, so that computing never waits for the database."""

import threading
import time

from sqlalchemy import Engine

from emserve.store import scheduling, transitions
from emserve.store.transitions import Claim, ClaimLost

WATCH_SECONDS = 0.25
RENEWALS_PER_LEASE = 4
# An idle worker would have taken a task by then.
NEGLECTED_SECONDS = 0.5


class Stopping(Exception):
    """The worker was asked to stop."""


class Lease:
    def __init__(self, engine: Engine, claim: Claim, seconds: float, stopping: threading.Event) -> None:
        self.claim = claim
        self.others_wait = False
        self.idle_workers = 0
        self._engine = engine
        self._seconds = seconds
        self._stopping = stopping
        self._is_lost = False
        self._renewed = time.monotonic()

    def check(self) -> None:
        """Raise if computing should end. Called often, from any thread."""
        if self._is_lost:
            raise ClaimLost
        if self._stopping.is_set():
            raise Stopping

    def watch(self) -> None:
        if time.monotonic() - self._renewed > self._seconds / RENEWALS_PER_LEASE:
            transitions.renew(self._engine, self.claim, self._seconds)
            self._renewed = time.monotonic()
        self._is_lost = not transitions.is_held(self._engine, self.claim)
        self.others_wait = scheduling.next_due_fit(self._engine, waited_seconds=NEGLECTED_SECONDS) is not None
        self.count_idle_workers()

    def count_idle_workers(self) -> None:
        self.idle_workers = max(scheduling.spare_workers(self._engine), 0)
