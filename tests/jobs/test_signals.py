"""Redis tells waiting requests and busy workers what has happened, and they poll where it cannot."""

import asyncio
import signal
import threading
import time
from queue import Queue

import pytest
from sqlalchemy import event

from emserve.cli.startup import migrate_all
from emserve.limits import Limits
from emserve.settings import Settings
from emserve.signals import Signals
from emserve.store import api_transitions, worker_transitions
from emserve.store.database import Signal, connect, signal_on_commit, writing
from emserve.store.datasets import NewDataset
from emserve.store.schema import new_id
from emserve_service.watcher import Watcher
from emserve_worker.lease import Lease, LeaseKeeper
from tests.conftest import require
from tests.servers import Redis, wait_until

PLAN = {"family": "hmm", "model": {}, "options": {}, "warnings": []}
NEVER = 600


@pytest.fixture
def redis():
    with require(Redis) as server:
        yield server


@pytest.fixture
def settings(redis, tmp_path, monkeypatch):
    """Slow polls never come, so only a signal can bring news."""
    for module in ("emserve_service.watcher", "emserve_worker.lease"):
        monkeypatch.setattr(f"{module}.FALLBACK_SECONDS", NEVER)
    return Settings(data_dir=tmp_path, broker_url=redis.url)


@pytest.fixture
def sender(settings):
    """Another process's database."""
    migrate_all(settings).dispose()
    engine = connect(settings, Signals(settings).send)
    yield engine
    engine.dispose()


@pytest.fixture
def counted(settings, sender):
    """A database, and a list of the statements that it has run."""
    engine, statements = connect(settings), []
    event.listen(engine, "after_cursor_execute", lambda _connection, _cursor, sql, *_: statements.append(sql))
    yield engine, statements
    engine.dispose()


def submit(engine):
    fit = api_transitions.NewFit(None, {}, PLAN, NewDataset(new_id("ds"), None, 1, [], []))
    return api_transitions.submit(engine, "default", fit, Limits())[0]


def test_only_what_is_committed_is_signalled_and_only_to_its_own_deployment(settings, sender, redis):
    heard, overheard = Queue(), Queue()
    Signals(settings).listen(heard.put)
    Signals(Settings(broker_url=redis.url.removesuffix("0") + "1")).listen(overheard.put)
    assert heard.get(timeout=20) is overheard.get(timeout=20) is None
    with pytest.raises(KeyError), writing(sender) as connection:
        signal_on_commit(connection, Signal("ended", "fit_rolled_back"))
        raise KeyError
    fit_id = submit(sender)
    assert heard.get(timeout=20) == ("due", fit_id)
    api_transitions.cancel(sender, "default", fit_id)
    assert {heard.get(timeout=20), heard.get(timeout=20)} == {("changed", fit_id), ("ended", fit_id)}
    assert overheard.empty()


@pytest.mark.parametrize(
    "ending", [api_transitions.cancel, api_transitions.remove_fit], ids=["cancel", "delete"]
)
def test_a_waiting_request_asks_nothing_until_its_fit_ends(settings, sender, counted, ending):
    (engine, statements), signals, fit_id = counted, Signals(settings), submit(sender)

    async def wait():
        watcher = Watcher(engine, signals)
        await asyncio.to_thread(wait_until, lambda: signals.is_live)
        with watcher.watching(fit_id) as watch:
            await watch.next_change.wait()
            submit(sender)
            await asyncio.sleep(0.4)
            assert len(statements) <= 2  # the signal of its submission may come late
            ending(sender, "default", fit_id)
            await asyncio.wait_for(watch.ended.wait(), 20)

    asyncio.run(wait())


def test_a_busy_worker_asks_nothing_until_a_fit_waits_or_its_own_is_cancelled(settings, sender, counted):
    (engine, statements), signals, fit_id = counted, Signals(settings), submit(sender)
    keeper = LeaseKeeper(signals, 8 * NEVER)
    claim = worker_transitions.claim_next(sender, "worker", 8 * NEVER, 3, {})
    lease = Lease(engine, claim, 8 * NEVER, threading.Event())

    def keep():
        with keeper.keeping(lease), pytest.raises(worker_transitions.ClaimLost):
            while True:
                keeper.watch_when_due()
                lease.check()

    def is_quiet():
        count = len(statements)
        time.sleep(0.6)
        return len(statements) == count > 0

    thread = threading.Thread(target=keep, daemon=True)
    thread.start()
    wait_until(is_quiet)
    waiting = submit(sender)
    wait_until(lambda: lease.others_wait)
    api_transitions.cancel(sender, "default", waiting)
    wait_until(is_quiet)
    assert not lease.others_wait
    api_transitions.cancel(sender, "default", fit_id)
    thread.join(20)
    assert not thread.is_alive()


def test_polls_take_over_from_a_frozen_redis_until_it_answers_again(settings, sender, counted, redis):
    signals, fit_id = Signals(settings), submit(sender)

    async def wait():
        watcher = Watcher(counted[0], signals)
        await asyncio.to_thread(wait_until, lambda: signals.is_live)
        with watcher.watching(fit_id) as watch:
            await watch.next_change.wait()
            redis.process.send_signal(signal.SIGSTOP)
            api_transitions.cancel(sender, "default", fit_id)
            await asyncio.wait_for(watch.ended.wait(), 20)

    asyncio.run(wait())
    assert not signals.is_live
    redis.process.send_signal(signal.SIGCONT)
    wait_until(lambda: signals.is_live)


def test_a_user_without_a_right_to_channels_polls(caplog):
    with require(lambda: Redis("--user", "default", "on", "nopass", "~*", "resetchannels", "+@all")) as redis:
        signals, heard = Signals(Settings(broker_url=redis.url)), Queue()
        signals.listen(heard.put)
        assert heard.get(timeout=20) is None and not signals.is_live
    assert "NoPermissionError" in [getattr(record, "cause", None) for record in caplog.records]
