"""Data sets made of parts, from uploads, a folder and S3."""

import csv
import io
from datetime import date, datetime

import numpy as np
import obstore
import pyarrow as pa
import pytest

from emserve.errors import Forbidden
from emserve.limits import Limits
from emserve.settings import Settings
from emserve.store.dataset_reader import DatasetReader
from emserve.store.queries import Project
from emserve.tables.s3 import open_bucket
from emserve.tables.storage import Storage
from emserve.tables.table import MemoryTable
from tests.parts.conftest import parquet
from tests.s3 import BUCKET, s3_bucket  # noqa: F401
from tests.service.helpers import problem


class Folder:
    def __init__(self, path):
        self.path = path
        self.uri = path.as_uri()

    def put(self, name, content):
        (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        (self.path / name).write_bytes(content)

    def get(self, name):
        return (self.path / name).read_bytes()

    def delete(self, name):
        (self.path / name).unlink()


class Prefix:
    def __init__(self, name):
        self.uri = f"s3://{BUCKET}/allowed/{name}"
        self.store = open_bucket(self.uri)

    def put(self, name, content):
        obstore.put(self.store, name, content)

    def get(self, name):
        return bytes(obstore.get(self.store, name).bytes())

    def delete(self, name):
        obstore.delete(self.store, name)


@pytest.fixture(params=["folder", "s3"])
def source(request, site, s3_bucket):  # noqa: F811
    return Folder(site.folder) if request.param == "folder" else Prefix(site.folder.name)


def orders(n_rows, seed=0):
    rng = np.random.default_rng(seed)
    segment = rng.integers(2, size=n_rows)
    return pa.table(
        {
            "amount": pa.array(rng.normal(4.0 * segment), mask=rng.random(n_rows) < 0.05),
            "items": rng.poisson(1 + 3 * segment),
            "channel": np.array(["web", "shop", "N/A", "phone"])[segment + rng.integers(3, size=n_rows)],
        }
    )


def reader_of(site):
    stack = site.stack
    return DatasetReader(stack.engine, Storage(stack.settings.storage), stack.settings, Limits())


def opened(site, dataset_id, reader=None):
    return (reader or reader_of(site)).open(Project(site.stack.engine, "default").dataset(dataset_id))


def test_a_fit_on_parts_is_the_fit_on_their_concatenation(site, source):
    rows = orders(26_000)
    files = {"part-2.parquet": rows[21_000:24_000], "part-10.parquet": rows[24_000:], "_SUCCESS": rows[:1]}
    for name, table in files.items():
        source.put(name, parquet(table, row_group_size=700))
    made = site.from_parts(site.upload(rows[:21_000]), source.uri)
    whole = site.stack.get(f"/v1/datasets/{site.upload(rows)}")

    assert site.rows(made["id"]) == site.rows(whole["id"])
    assert opened(site, made["id"]).sample(rows.column_names) == opened(site, whole["id"]).sample(
        rows.column_names
    )
    for column, expected in zip(made["columns"], whole["columns"], strict=True):
        moments = {name: pytest.approx(expected[name]) for name in ("mean", "std")}
        assert column == expected | moments
    on_parts, on_whole = (site.fit(each["id"], n_components=2)["result"] for each in (made, whole))
    assert on_parts["model"] == on_whole["model"]
    assert on_parts["log_likelihood"] == pytest.approx(on_whole["log_likelihood"], rel=1e-12)


def test_a_changed_or_removed_file_is_a_named_error(site, source):
    source.put("a.parquet", parquet({"x": [1.5, 2.5, 4.0]}))
    made = site.from_parts(f"{source.uri}/a.parquet")["id"]
    source.put("a.parquet", parquet({"x": [1.5, 2.5, 5.0]}))
    assert "a.parquet" in problem(site.get_rows(made), 409, "source_changed")["detail"]
    problem(site.http.post("/v1/fits", json={"data": {"dataset_id": made}}), 409, "source_changed")
    assert site.rows(site.from_parts(source.uri)["id"])["x"].to_pylist() == [1.5, 2.5, 5.0]

    source.delete("a.parquet")
    problem(site.get_rows(made), 409, "source_missing")
    failed = site.from_parts(f"{source.uri}/a.parquet", status="failed")
    assert failed["error"]["code"] == "source_missing"
    problem(site.get_rows(failed["id"]), 409, "dataset_not_ready")
    for page in ("/datasets", f"/datasets/{failed['id']}", f"/datasets/{made}", "/fits/new"):
        assert site.http.get(page).status_code in (200, 409), page


def test_parts_outlive_the_whole_and_sources_are_left_alone(site, source):
    source.put("a.parquet", content := parquet({"x": [1, 2]}))
    upload = site.upload({"x": [3]})
    inner = site.from_parts(source.uri, upload)["id"]
    outer = site.from_parts(inner, upload)["id"]
    assert site.rows(outer)["x"].to_pylist() == [1, 2, 3, 3]
    for part in (upload, inner):
        problem(site.delete(part), 409, "dataset_in_use")
    assert [site.delete(each).status_code for each in (outer, inner, upload)] == [204] * 3
    assert source.get("a.parquet") == content


def test_appending_reads_no_earlier_part(site):
    (file := site.folder / "old.parquet").write_bytes(parquet(orders(20_500)))
    old = site.from_parts(file.as_uri())["id"]
    file.unlink()  # reading it would now fail
    assert site.from_parts(old, site.upload(orders(100, seed=1)))["n_rows"] == 20_600


def test_columns_are_matched_by_name_and_their_types_reconciled(site):
    first = site.upload({"n": [1, 2], "day": [date(2025, 1, 2)] * 2, "note": pa.nulls(2), "old": ["a", "b"]})
    Folder(site.folder).put(
        "shop=7/later.parquet", parquet({"note": ["=1+1"], "day": [datetime(2025, 1, 3, 12)], "n": [2.5]})
    )
    made = site.from_parts(first, site.folder.as_uri())
    assert [(column["name"], column["type"], column["n_missing"]) for column in made["columns"]] == [
        ("n", "number", 0),
        ("day", "datetime", 0),
        ("note", "text", 2),
        ("old", "text", 1),
        ("shop", "integer", 2),
    ]
    assert "column_absent" in {warning["code"] for warning in made["warnings"]}
    *_, last = csv.DictReader(io.StringIO(site.get_rows(made["id"], "csv").text))
    assert (last["n"], last["note"], last["old"], last["shop"]) == ("2.5", "'=1+1", "", "7")

    failed = site.from_parts(first, site.upload({"n": ["many"]}), status="failed")
    assert failed["error"]["code"] == "parts_differ"


def test_the_same_rows_are_the_same_part_wherever_they_lie(site):
    rows = orders(50)
    (site.folder / "a.parquet").write_bytes(parquet(rows))
    upload = site.upload(rows)
    (own,) = MemoryTable(rows).part_hashes()
    assert opened(site, upload).part_hashes() == [own]
    assert opened(site, site.from_parts(site.folder.as_uri(), upload)["id"]).part_hashes() == [own, own]


def test_only_the_projects_prefixes_are_read(site):
    allowed = site.folder.parent
    (private := allowed.with_name("allowed-private")).mkdir()
    (secret := private / "a.parquet").write_bytes(parquet({"x": [1]}))
    (site.folder / "link").symlink_to(private)
    own = site.stack.settings.data_dir / "datasets"
    (site.folder / "own").symlink_to(own)
    refused = [
        *(
            path.as_uri()
            for path in (secret, site.folder / "link/a.parquet", site.folder / "own", own, allowed)
        ),
        *(f"{allowed.as_uri()}/{up}/allowed-private" for up in ("..", "%2e%2e", "%252e%252e", "x%2f..%2f..")),
        *(f"s3://{BUCKET}/{key}" for key in ("", "allowed-private", "allowed/../first")),
    ]
    for uri in refused:
        assert problem(site.post_parts(uri), 403, "source_not_allowed")["field"] == "parts.0.uri"
    for uri in (f"s3://key:secret@{BUCKET}/allowed", f"s3://{BUCKET}/allowed/a?versionId=1", "ftp:a"):
        problem(site.post_parts(uri), 422, "invalid_uri")
    assert site.from_parts(site.folder.as_uri(), status="failed")["error"]["code"] == "source_not_allowed"


def test_prefixes_are_checked_at_every_read(site, tmp_path):
    Folder(site.folder).put("day/a.parquet", parquet({"x": [1]}))
    made = site.from_parts(site.folder.as_uri())["id"]
    reader = reader_of(site)
    revoked = DatasetReader(reader.engine, reader.storage, Settings(data_dir=tmp_path), reader.limits)
    with pytest.raises(Forbidden, match="may not read"):
        opened(site, made, revoked).read(["x"])

    (site.folder / "day").rename(tmp_path / "day")
    (site.folder / "day").symlink_to(tmp_path / "day")
    problem(site.get_rows(made), 403, "source_not_allowed")
