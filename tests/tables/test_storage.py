import io
import os
import resource
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import numpy as np
import obstore
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from emserve.errors import EmserveError, InvalidRequest, Unavailable
from emserve.limits import Limits
from emserve.row_groups import ROW_GROUP_ROWS
from emserve.tables.datasets import delete_dataset, ingest_table, open_dataset, stored_keys
from emserve.tables.samples import ColumnSamples, sample_rows
from emserve.tables.storage import Storage
from emserve.tables.table import SAMPLE_ROWS, MemoryTable
from tests.s3 import faulty_s3, free_ports, s3_bucket, s3_server, use_endpoint  # noqa: F401

N_ROWS = 2 * ROW_GROUP_ROWS + 1000
NAMES = ["row", "a.b", "a", 'x1, "<b>"', "名前", "x0"]
RANDOM = np.random.default_rng(0)
TABLE = MemoryTable(pa.table([np.arange(N_ROWS), *RANDOM.random((5, N_ROWS))], names=NAMES))


@pytest.fixture(params=["folder", "s3"])
def anywhere(request, storage):
    return storage if request.param == "folder" else Storage(request.getfixturevalue("s3_bucket").url)


def stored(storage, table=TABLE, key="ds_1"):
    ingested = ingest_table(table, storage, key, Limits())
    return open_dataset(storage, key, ingested.n_rows, ingested.columns)


def test_a_stored_table_reads_as_the_one_in_memory(anywhere):
    table = stored(anywhere)
    edge = ROW_GROUP_ROWS
    ranges = [
        (0, None),
        (5, 5),
        (edge - 1, edge + 1),
        (edge, 2 * edge),
        (N_ROWS - 1, N_ROWS + 9),
        (N_ROWS, None),
    ]
    names = NAMES[:0:-1]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda ends: table.read(names, *ends), ranges))
    assert found == [TABLE.read(names, *ends) for ends in ranges]
    assert pa.concat_tables(table.batches(["a.b"])) == TABLE.read(["a.b"])
    assert table.sample(["a", "row"]) == TABLE.sample(["a", "row"])
    with pytest.raises(InvalidRequest, match="no column 'b'"):
        table.read(["b"])


def test_the_sample_is_uniform_and_in_order():
    rows = TABLE.sample(["row"])[0].to_numpy()
    assert len(rows) == SAMPLE_ROWS and (np.diff(rows) > 0).all()
    np.testing.assert_allclose(np.histogram(rows, 10, (0, N_ROWS))[0], SAMPLE_ROWS / 10, rtol=0.1)


def test_keys_are_listed_and_deleted_one_by_one(anywhere):
    small = MemoryTable(pa.table({"a": [1]}))
    first, second = stored(anywhere, small, "ds_1"), stored(anywhere, small, "ds_10")
    anywhere.put("other/notes.txt", b"not a data set")
    keys = dict(stored_keys(anywhere))
    assert sorted(keys) == ["ds_1", "ds_10"]
    assert abs(keys["ds_1"] - datetime.now(UTC)) < timedelta(minutes=10)
    delete_dataset(anywhere, "ds_1")
    delete_dataset(anywhere, "ds_1")
    assert [key for key, _ in stored_keys(anywhere)] == ["ds_10"]
    assert second.sample(["a"]).num_rows == 1
    with pytest.raises(Unavailable):  # with no owner, the whole storage may be away
        first.read(["a"])
    anywhere.set_owner("db_1")
    with pytest.raises(EmserveError, match=r"ds_1/data\.parquet is missing"):
        first.read(["a"])


def test_s3_reads_fetch_only_the_groups_and_columns_needed(s3_bucket, monkeypatch):  # noqa: F811
    table = stored(Storage(s3_bucket.url))
    table.read(["a"], 0, 1)
    sizes, get_range = [], obstore.get_range

    def counting(*arguments, start, end):
        sizes.append(end - start)
        return get_range(*arguments, start=start, end=end)

    monkeypatch.setattr(obstore, "get_range", counting)
    table.read(["a"], ROW_GROUP_ROWS + 5, ROW_GROUP_ROWS + 10)
    assert sum(sizes) == pytest.approx(8 * ROW_GROUP_ROWS, rel=0.05)


def test_s3_that_is_down_is_unavailable(monkeypatch):
    monkeypatch.setattr("emserve.tables.s3.RETRY_SECONDS", 0.1)
    use_endpoint(monkeypatch, f"http://127.0.0.1:{free_ports(1)[0]}")
    with pytest.raises(Unavailable) as caught:
        stored(Storage("s3://bucket/prefix"), MemoryTable(pa.table({"a": [1]})))
    assert "127.0.0.1" not in caught.value.detail


def test_s3_that_slows_down_for_a_while_is_waited_for(faulty_s3):  # noqa: F811
    until = time.monotonic() + 1.5
    faulty_s3.answer = lambda: (503, "SlowDown") if time.monotonic() < until else (200, "")
    assert stored(Storage("s3://bucket"), MemoryTable(pa.table({"a": [1]}))).n_rows == 1


@pytest.mark.parametrize(
    ("status", "code"),
    [(404, "NoSuchBucket"), (403, "InvalidAccessKeyId"), (400, "ExpiredToken"), (503, "SlowDown")],
)
def test_s3s_code_is_logged_and_a_lasting_fault_is_named(faulty_s3, monkeypatch, caplog, status, code):  # noqa: F811
    monkeypatch.setattr("emserve.tables.s3.RETRY_SECONDS", 0.1)
    faulty_s3.answer = lambda: (status, code)
    storage = Storage("s3://bucket")
    for use in (storage.check_writable, storage.owner, lambda: list(storage.list())):
        caplog.clear()
        with pytest.raises(Unavailable, match="Try again shortly" if status == 503 else code):
            use()
        assert code in caplog.text


@pytest.mark.parametrize("endpoint", ["127.0.0.1:9000", "localhost", "", "http://", "http://127.0.0.1:port"])
def test_an_endpoint_that_is_no_url_is_named(monkeypatch, endpoint):
    use_endpoint(monkeypatch, endpoint)
    with pytest.raises(EmserveError, match="AWS_ENDPOINT_URL must be a URL"):
        Storage("s3://bucket")


def test_a_full_disk_stores_nothing(storage):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**22, before[1]))
    try:
        with pytest.raises(Unavailable, match="disk is full"):
            stored(storage)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert list(storage.list()) == []


def test_a_failure_after_the_first_object_removes_it(storage, tmp_path):
    (tmp_path / "storage/ds_1/sample.parquet/in the way").mkdir(parents=True)
    with pytest.raises(Unavailable):
        stored(storage)
    assert list(storage.list()) == []


def test_objects_and_their_folders_are_synced(storage, tmp_path, monkeypatch):
    synced = set()
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.add(os.fstat(descriptor).st_ino))
    stored(storage)
    assert synced == {path.stat().st_ino for path in [tmp_path, *tmp_path.rglob("*")]}


def test_damage_anywhere_in_a_file_is_named_or_changes_nothing(anywhere):
    source = MemoryTable(TABLE.read(NAMES[:3], 0, 2000))
    columns = stored(anywhere, source).columns
    with anywhere.reading("ds_1/data.parquet") as file:
        whole = file.read()
    places = [*range(0, len(whole), 4001), *range(len(whole) - 800, len(whole), 50)]
    contents = [b"", whole[:-100], *(whole[:at] + bytes(32) + whole[at + 32 :] for at in places)]
    named = 0
    for content in contents:
        anywhere.put("ds_1/data.parquet", content)
        try:
            assert open_dataset(anywhere, "ds_1", 2000, columns).read(source.names) == source.cells
        except EmserveError as error:
            assert error.code == "dataset_damaged"
            named += 1
    assert named > len(contents) / 2


@pytest.mark.parametrize("key", ["", "..", "a/../..", "/"])
def test_a_key_cannot_reach_outside_its_own_objects(storage, key):
    with pytest.raises(ValueError, match="prefix"):
        delete_dataset(storage, key)


def test_a_wide_table_is_read_across_its_smaller_groups(upload):
    array = np.random.default_rng(1).random((5000, 600))
    np.save(file := io.BytesIO(), array)
    table = upload(file.getvalue()).table
    assert [batch.num_rows for batch in table.batches(["x599"])] == [2048, 2048, 904]
    np.testing.assert_array_equal(table.read(["x599"], 2000, 4100)[0], array[2000:4100, 599])


def test_a_sample_read_in_parts_is_the_whole_one(storage, monkeypatch):
    monkeypatch.setattr("emserve.tables.samples.COLUMNS_AT_ONCE", 2)
    table = stored(storage)
    whole, kept = table.sample(table.names), np.arange(SAMPLE_ROWS) % 3 == 0
    assert sample_rows(table, table.names, np.flatnonzero(kept)) == whole.filter(kept)
    parts = ColumnSamples(table, kept)
    assert (parts.select(table.names), parts.num_rows) == (whole.filter(kept), kept.sum())


def test_a_table_in_several_files_reads_as_one(storage, monkeypatch, tmp_path):
    whole = stored(storage, key="ds_whole")
    monkeypatch.setattr("emserve.tables.stored.CHUNKS_PER_FILE", 2 * len(NAMES))
    table, edge = stored(storage), 2 * ROW_GROUP_ROWS
    for ends in [(edge + 5, None), (edge - 1, edge + 1), (0, edge), (edge, edge), (0, None)]:
        assert table.read(["a", "row"], *ends) == TABLE.read(["a", "row"], *ends)
    assert table.sample(["a"]) == TABLE.sample(["a"])
    assert table.content_hash() == whole.content_hash()
    storage.set_owner("db_1")
    (tmp_path / "storage/ds_1/data.parquet.1").unlink()
    with pytest.raises(EmserveError, match=r"data\.parquet\.1 is missing"):
        table.read(["a"])


def test_the_levels_of_all_columns_share_one_budget(upload, monkeypatch):
    monkeypatch.setattr("emserve.tables.profile.MAX_TABLE_LEVEL_BYTES", 8000)
    uploaded = upload("x,id,k\n" + "".join(f"{n}.5,{n},k{n % 60}\n" for n in range(300)))
    assert [column.n_distinct for column in uploaded.columns.values()] == [None, None, 60]


def test_wide_parquet_is_read_in_bands_and_its_index_is_limited(upload, refusal, monkeypatch):
    columns = {"n": range(50), "s": [{"a": 1, "b": [2]}] * 50, "e": [[n, 0.5] for n in range(50)]}
    columns |= {"a.b": [f"k{n % 7}" for n in range(50)], "last": [None, True] * 25}
    pq.write_table(pa.table(columns), sink := pa.BufferOutputStream(), row_group_size=20)
    content = sink.getvalue().to_pybytes()
    at_once = upload(content).cells
    monkeypatch.setattr("emserve.tables.parquet_source.COLUMNS_AT_ONCE", 3)
    monkeypatch.setattr("emserve.tables.parquet_source.BATCH_BYTES", 300)
    assert upload(content).cells == at_once
    assert [at_once[name] for name in ("e[0]", "a.b")] == [list(range(50)), columns["a.b"]]
    assert "larger row groups" in refusal(content, limits=Limits(max_whole_file_bytes=1000)).detail
