"""A worker's hold on a task: kept up by a thread, so that computing never waits for the database."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from sqlalchemy import Engine

from emserve.signals import FALLBACK_SECONDS, Signals
from emserve.store import scheduling, worker_transitions
from emserve.store.database import Signal
from emserve.store.worker_transitions import Claim, ClaimLost

WATCH_SECONDS = 0.25  # where no signals arrive, and for a while after one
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
            worker_transitions.renew(self._engine, self.claim, self._seconds)
            self._renewed = time.monotonic()
        self._is_lost = not worker_transitions.is_held(self._engine, self.claim)
        self.others_wait = scheduling.next_due_job(self._engine, waited_seconds=NEGLECTED_SECONDS) is not None
        self.count_idle_workers()

    def count_idle_workers(self) -> None:
        self.idle_workers = max(scheduling.spare_workers(self._engine), 0)


class LeaseKeeper:
    """Decides when a worker's lease is next watched: at a signal, or else often enough to renew it."""

    def __init__(self, signals: Signals, lease_seconds: float) -> None:
        self.lease: Lease | None = None
        self._signals = signals
        self._quiet_interval = min(FALLBACK_SECONDS, lease_seconds / (2 * RENEWALS_PER_LEASE))
        self._alert_until = 0.0
        self._wake = threading.Event()
        signals.listen(self._on_signal)

    @contextmanager
    def keeping(self, lease: Lease) -> Iterator[None]:
        self.lease = lease
        self._become_alert()
        try:
            yield
        finally:
            self.lease = None

    def watch_when_due(self) -> None:
        others_wait = self.lease is not None and self.lease.others_wait
        is_quiet = self._signals.is_live and not others_wait and time.monotonic() > self._alert_until
        self._wake.wait(max(self._quiet_interval, WATCH_SECONDS) if is_quiet else WATCH_SECONDS)
        self._wake.clear()
        if lease := self.lease:
            lease.watch()

    def _on_signal(self, signal: Signal | None) -> None:
        lease = self.lease
        if lease and signal == Signal("ended", lease.claim.job_id):
            self._wake.set()
        elif signal is None or signal.kind != "changed":
            self._become_alert()

    def _become_alert(self) -> None:
        """Watch often for a while, since a task that has just become due counts as waiting only later."""
        now = time.monotonic()
        was_quiet = self._signals.is_live and now > self._alert_until
        self._alert_until = now + 2 * NEGLECTED_SECONDS
        if was_quiet:
            self._wake.set()
