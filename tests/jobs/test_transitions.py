"""The store's transitions on both databases, with threads for the races."""

import time
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier
from types import SimpleNamespace

import pytest
from sqlalchemy import func, select, update

from emserve.errors import Conflict, EmserveError, NotFound, Notice, QueueFull, Unavailable
from emserve.limits import Limits
from emserve.store import api_transitions, scheduling, schema, transitions, worker_transitions
from emserve.store.api_transitions import NewFit
from emserve.store.database import now, reading, writing
from emserve.store.datasets import NewDataset, add_dataset, remove_dataset
from emserve.store.idempotency import Idempotency
from emserve.store.worker_transitions import Advance, ClaimLost

PLAN = {"family": "gaussian_mixture", "model": {}, "options": {}, "warnings": []}
LAPSED = -1


@pytest.fixture
def engine(make_stack, backend):
    return make_stack(backend).engine


def dataset():
    return NewDataset(schema.new_id("ds"), None, 3, [], [])


def submit(engine, project="a", *, name=None, data=None, key=None, limits=None):
    fit = NewFit(name, {}, PLAN, data or dataset(), idempotency=key)
    return api_transitions.submit(engine, project, fit, limits or Limits())[0]


def claim(engine, lease=60, cached=None):
    return worker_transitions.claim_next(engine, "worker", lease, max_attempts=3, cached=cached or {})


def advance(seconds=0.0, **rows):
    records = SimpleNamespace(
        **{"iterations": [], "snapshots": [], "runs": [], "candidates": [], "groups": []} | rows,
        supersede=False,
    )
    return Advance(b"state", records, {"fraction": 0.5}, seconds)


def rows(engine, query):
    with reading(engine) as connection:
        return connection.execute(query).all()


def stored(engine, fit_id):
    return rows(engine, select(schema.fits).where(schema.fits.c.id == fit_id))[0]


def at_once(*calls):
    """Each call's result, or its error."""
    barrier = Barrier(len(calls))

    def run(call):
        barrier.wait()
        try:
            return call()
        except EmserveError as error:
            return error

    with ThreadPoolExecutor(len(calls)) as pool:
        return list(pool.map(run, calls))


def test_simultaneous_repeats_make_one_fit_and_one_data_set(engine):
    ids = at_once(*[lambda: submit(engine, key=Idempotency("k" * 10_000, "body"))] * 8)
    assert set(ids) == {ids[0]}
    assert len(rows(engine, select(schema.datasets))) == 1
    assert submit(engine, "b", key=Idempotency("k" * 10_000, "body")) != ids[0]
    with pytest.raises(Conflict):
        submit(engine, key=Idempotency("k" * 10_000, "another body"))


def test_the_queue_limit_holds_under_a_race_and_per_project(engine):
    limits = Limits(max_queued_fits=3)
    outcomes = at_once(*[lambda: submit(engine, limits=limits)] * 8)
    assert sum(isinstance(outcome, QueueFull) for outcome in outcomes) == 5
    submit(engine, "b", limits=limits)


def test_of_a_submission_and_the_removal_of_its_data_exactly_one_wins(engine):
    for _ in range(10):
        add_dataset(engine, "a", data := dataset())
        submitted, removed = at_once(
            lambda data=data: submit(engine, data=data.id),
            lambda data=data: remove_dataset(engine, "a", data.id),
        )
        assert (type(submitted), type(removed)) in [(str, Conflict), (NotFound, list)]


def test_inline_data_goes_with_the_last_fit_that_uses_it(engine):
    first = submit(engine, data=(data := dataset()))
    second = submit(engine, data=data.id)
    assert api_transitions.remove_fit(engine, "a", first) is None
    assert api_transitions.remove_fit(engine, "a", second) == data.id


def test_simultaneous_claims_get_different_fits(engine):
    ids = [submit(engine) for _ in range(5)]
    claims = at_once(*[lambda: claim(engine)] * 8)
    assert sorted(one.fit_id for one in claims if one) == sorted(ids)
    assert [stored(engine, fit_id).attempts for fit_id in ids] == [1] * 5


def test_no_write_counts_after_a_takeover(engine):
    fit_id = submit(engine)
    late, current = claim(engine, LAPSED), claim(engine)
    for write in (
        lambda: worker_transitions.save(engine, late, advance()),
        lambda: worker_transitions.release(engine, late, None),
        lambda: worker_transitions.complete_task(engine, late, b"", 0),
        lambda: worker_transitions.open_round(engine, late, advance(), [b"0", b"1"]),
        lambda: worker_transitions.fail(engine, late, Notice("late", "")),
    ):
        with pytest.raises(ClaimLost):
            write()
    worker_transitions.renew(engine, late, LAPSED)
    assert claim(engine) is None
    assert worker_transitions.is_held(engine, current)
    assert stored(engine, fit_id).attempts == 2


def test_handing_back_keeps_the_checkpoint_and_the_attempts(engine):
    fit_id = submit(engine)
    worker_transitions.release(engine, claim(engine), advance())
    assert worker_transitions.read_checkpoint(engine, claim(engine)) == b"state"
    assert stored(engine, fit_id).attempts == 1


def test_crashes_in_a_row_fail_a_fit_and_crashes_far_apart_do_not(engine):
    unlucky = submit(engine)
    for _ in range(5):
        worker_transitions.save(engine, claim(engine, LAPSED), advance(seconds=3600))
    assert stored(engine, unlucky).status == "running"
    while claim(engine, LAPSED):
        pass
    assert stored(engine, unlucky).error["code"] == "worker_lost"


def test_only_the_last_part_to_arrive_gets_the_results_and_in_order(engine):
    submit(engine)
    works = [bytes([number]) for number in range(6)]
    worker_transitions.open_round(engine, claim(engine), advance(), works)
    claims = [claim(engine) for _ in works][::-1]
    arrivals = at_once(
        *[lambda one=one: worker_transitions.complete_task(engine, one, one.work * 2, 0) for one in claims]
    )
    assert [results for results in arrivals if results] == [[work * 2 for work in works]]


def test_a_repeated_part_is_refused_and_a_lost_reduction_is_done_again(engine):
    submit(engine)
    worker_transitions.open_round(engine, claim(engine), advance(), [b"0", b"1"])
    first, last = claim(engine), claim(engine, LAPSED)
    assert worker_transitions.complete_task(engine, first, b"a", 0) is None
    with pytest.raises(ClaimLost):
        worker_transitions.complete_task(engine, first, b"again", 0)
    assert worker_transitions.complete_task(engine, last, b"b", 0) == [b"a", b"b"]

    heir = claim(engine)
    assert worker_transitions.complete_task(engine, heir, b"b", 0) == [b"a", b"b"]
    worker_transitions.release(engine, heir, advance())
    assert claim(engine).work is None
    assert claim(engine) is None


def test_a_worker_gets_the_shards_that_it_had_before(engine):
    fit_id = submit(engine)
    worker_transitions.open_round(engine, claim(engine), advance(), [b"0", b"1", b"2", b"3"])
    assert [claim(engine, cached={fit_id: [2, 1]}).work for _ in range(4)] == [b"2", b"1", b"0", b"3"]


def test_losing_many_parts_at_once_is_one_crash(engine):
    fit_id = submit(engine)
    worker_transitions.open_round(engine, claim(engine), advance(), [b"part"] * 6)
    for held in [claim(engine) for _ in range(6)]:
        worker_transitions.renew(engine, held, LAPSED)
    assert all(claim(engine) for _ in range(6))
    assert stored(engine, fit_id).status == "running"


def test_a_project_that_has_used_less_goes_ahead_of_an_older_backlog(engine):
    backlog = [submit(engine, "busy") for _ in range(3)]
    quick = [submit(engine, "modest") for _ in range(3)]
    scheduling.charge(engine, "busy", 5)
    order = []
    while one := claim(engine):
        order.append(one.fit_id)
        scheduling.charge(engine, one.project, 0.1)
    assert order == quick + backlog


def test_young_fits_go_first_and_old_ones_take_turns(engine):
    old = [submit(engine), submit(engine)]
    for seconds in (3600, 100):
        worker_transitions.release(engine, claim(engine), advance(seconds))
    young = submit(engine)
    assert [claim(engine).fit_id for _ in range(3)] == [young, *old]


def test_an_outage_postpones_a_fit_and_only_a_long_one_fails_it(engine):
    fit_id, outage = submit(engine), Notice("storage_unavailable", "No storage.")
    worker_transitions.postpone(engine, claim(engine), outage)
    assert claim(engine) is None
    with writing(engine) as connection:
        connection.execute(
            update(schema.jobs).values(stalled_since=now(connection) - worker_transitions.STALL_LIMIT)
        )
        connection.execute(update(schema.tasks).values(due_at=now(connection)))
    time.sleep(0.01)
    worker_transitions.postpone(engine, claim(engine), outage)
    fit = stored(engine, fit_id)
    assert (fit.status, fit.error["code"], fit.attempts) == ("failed", "storage_unavailable", 1)


def test_snapshots_are_thinned_to_the_stride_and_the_last(engine):
    submit(engine)
    held = claim(engine)
    run = {
        "run": 0,
        "candidate": 0,
        "initial_log_likelihood": -9.0,
        "log_likelihood": -1.0,
        "stop_reason": None,
    }
    for first, last, stride in [(0, 5, 1), (6, 7, 2), (8, 10, 4)]:
        snapshots = [{"run": 0, "iteration": t, "parameters": b""} for t in range(first, last + 1)]
        runs = [run | {"n_iterations": last, "snapshot_stride": stride}]
        worker_transitions.save(engine, held, advance(snapshots=snapshots, runs=runs))
    assert sorted(row.iteration for row in rows(engine, select(schema.snapshots))) == [0, 4, 8, 10]


def test_totals_outlive_deleted_fits(engine):
    fit_id = submit(engine)
    api_transitions.cancel(engine, "a", fit_id)
    api_transitions.cancel(engine, "a", fit_id)
    api_transitions.remove_fit(engine, "a", fit_id)
    with reading(engine) as connection:
        assert scheduling.totals(connection)["cancelled"] == 1


def test_nul_characters_and_huge_numbers_are_no_errors(engine):
    submit(engine, name="a\0b")
    fits = schema.fits
    query = select(func.count()).where(fits.c.name == "a\0b", fits.c.seq < 10**40, fits.c.id != "\ud800")
    assert rows(engine, query) == [(1,)]
    with pytest.raises(NotFound):
        api_transitions.cancel(engine, "a", "fit_\0")


def test_a_full_database_is_a_clear_error_and_keeps_no_part_of_the_fit(make_stack):
    engine = make_stack().engine
    with reading(
        engine
    ) as connection:  # the pool has this one connection, and SQLite caps it at its size now
        connection.exec_driver_sql("PRAGMA max_page_count = 1")
    with pytest.raises(Unavailable, match="disk is full"):
        submit(engine, name="n" * 100_000)
    assert rows(engine, select(schema.datasets)) == []


def test_postgresql_frees_the_locks_of_a_process_frozen_in_a_transaction(make_stack):
    engine = make_stack("postgres", lease_seconds=1).engine
    fit_id = submit(engine)
    with pytest.raises(Unavailable), writing(engine) as frozen:
        transitions.lock_fit(frozen, "a", fit_id)
        taken = claim(engine)
        frozen.execute(update(schema.fits).values(status="failed"))
    assert (taken.fit_id, stored(engine, fit_id).status) == (fit_id, "running")
