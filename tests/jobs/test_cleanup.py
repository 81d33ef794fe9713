"""Retention, and the sweeps of what killed processes leave behind."""

import os
import sqlite3
import time
from contextlib import closing, nullcontext
from datetime import timedelta
from pathlib import Path

import pytest
from sqlalchemy import update

from emserve.demo import demo_request
from emserve.errors import Unavailable
from emserve.limits import Limits
from emserve.store import schema
from emserve.store.cleanup import sweep_orphans, sweep_scratch
from emserve.store.database import now, writing
from emserve.store.datasets import NewDataset, add_dataset, remove_dataset
from emserve.store.ownership import adopt_storage
from emserve.tables.datasets import ingest_table, stored_keys
from emserve.tables.inline import inline_table
from emserve.tables.storage import Storage
from tests.jobs import fits
from tests.servers import wait_until


def keys_in(storage):
    return {key for key, _ in stored_keys(storage)}


def backdate(*paths):
    then = time.time() - timedelta(days=2).total_seconds()
    for path in paths:
        os.utime(path, (then, then))


def test_retention_spares_the_recent_and_the_aliased_with_their_data(make_stack, backend):
    stack = make_stack(backend, retention_days=30, lease_seconds=1).start()
    stack.upload(fits.clusters_csv(10))
    _, aliased, recent = (stack.fit(demo_request()) for _ in range(3))
    stack.http.put("/v1/aliases/geyser", json={"fit_id": aliased["id"]}).raise_for_status()
    with writing(stack.engine) as connection:
        long_ago = now(connection) - timedelta(days=31)
        connection.execute(
            update(schema.fits).where(schema.fits.c.id != recent["id"]).values(finished_at=long_ago)
        )
        connection.execute(update(schema.datasets).values(created_at=long_ago))

    spared_data = {aliased["dataset_id"], recent["dataset_id"]}
    wait_until(lambda: keys_in(Storage(stack.settings.storage)) == spared_data)
    assert {fit["id"] for fit in stack.items("/v1/fits")} == {aliased["id"], recent["id"]}
    wait_until(lambda: stack.log().count("past its retention") == 3)


def test_only_old_files_without_a_data_set_are_orphans(make_stack, caplog):
    stack = make_stack()
    storage = Storage(stack.settings.storage)
    sweep_orphans(stack.engine, storage)  # which ties the new storage to the database
    for key in ("ds_owned", "ds_orphan", "ds_uploading", "someone_elses"):
        ingest_table(inline_table(["x"], [[1.5], [2.5]]), storage, key, Limits())
        if key != "ds_uploading":
            backdate(*Path(stack.settings.storage, key).iterdir())
    add_dataset(stack.engine, "default", NewDataset("ds_owned", None, 2, [], []))
    sweep_orphans(stack.engine, storage)
    assert keys_in(storage) == {"ds_owned", "ds_uploading", "someone_elses"}
    assert [record.dataset_id for record in caplog.records if "Deleted" in record.message] == ["ds_orphan"]


@pytest.mark.parametrize(
    ("owner", "stored", "known", "is_adopted"),
    [
        (None, "", "", True),
        (None, "abc", "ab", True),  # as the first release left it
        ("db_other", "ab", "ab", True),  # a backup from before the upgrade, migrated again
        (None, "ab", "", False),
        (None, "abc", "a", False),
        (None, "", "a", False),
        ("db_other", "", "", False),
        ("db_other", "a", "b", False),
    ],
)
def test_storage_is_swept_only_by_a_database_that_knows_it(make_stack, owner, stored, known, is_adopted):
    stack = make_stack()
    storage = Storage(stack.settings.storage)
    if owner:
        storage.set_owner(owner)
    for key in stored:
        storage.put(f"ds_{key}/data.parquet", b"")
        backdate(Path(stack.settings.storage, f"ds_{key}/data.parquet"))
    for key in known:
        add_dataset(stack.engine, "default", NewDataset(f"ds_{key}", None, 2, [], []))
    with nullcontext() if is_adopted else pytest.raises(Unavailable, match="--adopt-storage"):
        sweep_orphans(stack.engine, storage)
    assert keys_in(storage) == {f"ds_{key}" for key in (known if is_adopted else stored)}
    assert (storage.owner() != owner) == is_adopted


def test_without_its_database_the_service_does_not_start_until_it_adopts_the_storage(make_stack):
    stack = make_stack()
    storage = Storage(stack.settings.storage)
    sweep_orphans(stack.engine, storage)
    storage.put("ds_1/data.parquet", b"")
    backdate(Path(stack.settings.storage, "ds_1/data.parquet"))
    stack.engine.dispose()
    (stack.settings.data_dir / "emserve.db").rename(stack.folder / "emserve.db")
    refusal = stack.run("up", "--port", stack.port)
    assert (refusal.returncode, refusal.stderr.count("\n")) == (1, 1)
    assert "does not belong to this database" in refusal.stderr
    assert keys_in(storage) == {"ds_1"}
    assert stack.run("migrate", "--adopt-storage").returncode == 0
    sweep_orphans(stack.engine, storage)
    assert keys_in(storage) == set()


def test_an_older_backup_sweeps_what_was_deleted_and_nothing_that_came_after_it(make_stack, caplog):
    stack = make_stack().start(workers=0)
    storage = Storage(stack.settings.storage)
    older, deleted = (stack.upload(fits.clusters_csv(10))["id"] for _ in range(2))
    remove_dataset(stack.engine, "default", deleted)  # and the process dies before the files go
    with (
        closing(sqlite3.connect(stack.settings.data_dir / "emserve.db")) as live,
        closing(sqlite3.connect(":memory:")) as backup,
    ):
        live.backup(backup)
        newer = {stack.upload(fits.clusters_csv(10))["id"]}
        newer.add(stack.get(f"/v1/fits/{stack.submit(demo_request())}")["dataset_id"])
        stack.kill_all()
        backup.backup(live)
    backdate(*Path(stack.settings.storage).glob("ds_*/*"))
    sweep_orphans(stack.engine, storage)
    assert keys_in(storage) == {older, *newer}
    assert set(caplog.records[-1].dataset_ids) == newer
    adopt_storage(stack.engine, storage)
    sweep_orphans(stack.engine, storage)
    assert keys_in(storage) == {older}


def test_an_older_backup_spares_the_newer_data_sets_of_the_first_release(make_stack):
    stack = make_stack()
    storage = Storage(stack.settings.storage)
    add_dataset(stack.engine, "default", NewDataset("ds_older", None, 2, [], []))
    with writing(stack.engine) as connection:
        connection.execute(update(schema.datasets).values(created_at=now(connection) - timedelta(days=3)))
    for key in ("ds_older", "ds_newer"):
        storage.put(f"{key}/data.parquet", b"")
        backdate(Path(stack.settings.storage, key, "data.parquet"))
    sweep_orphans(stack.engine, storage)
    assert keys_in(storage) == {"ds_older", "ds_newer"}


def test_only_old_scratch_files_are_swept(tmp_path):
    (abandoned_folder := tmp_path / "folder").mkdir()
    (abandoned := tmp_path / "abandoned").touch()
    (arriving := tmp_path / "arriving").touch()
    backdate(abandoned_folder, abandoned)
    sweep_scratch(tmp_path)
    assert list(tmp_path.iterdir()) == [arriving]
