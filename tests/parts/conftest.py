"""One service whose project may read a folder and a prefix of the tests' bucket."""

import io

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.jobs.test_webhooks import SECRET
from tests.s3 import BUCKET, aws_environment, s3_server  # noqa: F401
from tests.stack import Stack

HOOKS = {"webhook_hosts": ["127.0.0.1"], "webhook_secret": SECRET}


class Site:
    """Requests about data sets, on a running stack."""

    def __init__(self, stack, folder=None):
        self.stack = stack
        self.http = stack.http
        self.folder = folder

    def upload(self, columns):
        return self.stack.upload(parquet(columns))["id"]

    def post_parts(self, *parts, **fields):
        named = [{"uri" if ":" in part else "dataset_id": part} for part in parts]
        return self.http.post("/v1/datasets/from-parts?wait=60", json={"parts": named} | fields)

    def from_parts(self, *parts, status="ready"):
        return ended(self.post_parts(*parts), status)

    def post_score(self, fit_id, dataset_id, wait=60, **fields):
        body = {"data": {"dataset_id": dataset_id}} | fields
        return self.http.post(f"/v1/fits/{fit_id}/score?wait={wait}", json=body)

    def score(self, fit_id, dataset_id, status="ready", **fields):
        return ended(self.post_score(fit_id, dataset_id, **fields), status)

    def get_rows(self, dataset_id, format="parquet"):
        return self.http.get(f"/v1/datasets/{dataset_id}/rows", params={"format": format})

    def rows(self, dataset_id):
        return table_of(self.get_rows(dataset_id))

    def predictions(self, fit_id, dataset_id, **query):
        query |= {"dataset_id": dataset_id, "format": "parquet"}
        return table_of(self.http.get(f"/v1/fits/{fit_id}/predictions", params=query))

    def fit(self, dataset_id, **model):
        options = {"n_starts": 1, "max_iter": 5, "calibrate": False}
        return self.stack.fit({"data": {"dataset_id": dataset_id}, "model": model, "options": options})

    def delete(self, dataset_id):
        return self.http.delete(f"/v1/datasets/{dataset_id}")


def ended(reply, status):
    assert reply.status_code == 202, reply.text
    assert reply.json()["status"] == status, reply.json()["error"]
    return reply.json()


def parquet(columns, **options):
    pq.write_table(pa.table(columns), sink := io.BytesIO(), **options)
    return sink.getvalue()


def table_of(reply):
    assert reply.status_code == 200, reply.text
    return pq.ParquetFile(pa.BufferReader(reply.content)).read()


@pytest.fixture(scope="package")
def running(tmp_path_factory, s3_server, forks):  # noqa: F811
    """The service's own data lies inside the allowed folder, where it must stay out of reach."""
    allowed = tmp_path_factory.mktemp("site") / "allowed"
    sources = [f"default={allowed.as_uri()}", f"default=s3://{BUCKET}/allowed", "other=file:///"]
    with Stack(allowed / "service", forks, sources=sources, threads=1, **HOOKS) as stack:
        stack.env = {name: value for name, value in stack.env.items() if not name.startswith("AWS_")}
        stack.env |= aws_environment(s3_server)
        yield stack.start()


@pytest.fixture
def site(running, tmp_path):
    """Its `folder` is allowed, and is the test's own."""
    folder = running.folder.parent / tmp_path.name
    folder.mkdir()
    return Site(running, folder)
