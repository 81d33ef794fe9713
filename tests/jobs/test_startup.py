"""A deployment that is set up wrongly works all the same, or is refused in one line with the way out."""

import logging
import os

import psycopg
import pytest
from pydantic import ValidationError

from emserve.broker import Broker
from emserve.cli import startup
from emserve.demo import demo_request
from emserve.errors import EmserveError
from emserve.settings import Settings
from emserve.store import keys
from tests.conftest import require
from tests.s3 import faulty_s3  # noqa: F401
from tests.servers import PgBouncer, Redis, certificate, free_port


@pytest.fixture
def start(tmp_path):
    """The checks of `emserve up`. Gives the refusal, if there is one."""

    def run(**chosen):
        settings = Settings(data_dir=tmp_path, **chosen)
        try:
            engine = startup.migrate_all(settings)
            startup.check_broker_and_storage(settings, engine, stores=True)
        except EmserveError as error:
            assert "\n" not in error.detail and "hunter2" not in error.detail
            return error.detail
        keys.create_key(engine, "default")
        assert keys.list_keys(engine)[0].created_at.year > 2000
        engine.dispose()
        return None

    return run


def execute(url, statement):
    with psycopg.connect(url, autocommit=True) as connection:
        connection.execute(statement)


@pytest.mark.parametrize(
    ("file", "advice"), [("emserve.db", "restore it from a backup"), ("broker.db", "Delete it")]
)
@pytest.mark.parametrize("kept_bytes", [0, 100])
def test_a_damaged_file(start, make_stack, tmp_path, file, advice, kept_bytes):
    stack = make_stack()
    stack.engine.dispose()
    (tmp_path / file).write_bytes((stack.settings.data_dir / file).read_bytes()[:kept_bytes] + b"?" * 9000)
    assert advice in start()


@pytest.mark.parametrize(
    ("statement", "words"),
    [
        ("CREATE TABLE alembic_version AS SELECT 'ab12' AS version_num", "another application's"),
        ("CREATE TABLE alembic_version AS SELECT '0001' AS version_num", "another application's"),
        ("CREATE TABLE sessions ()", "another application's table sessions"),
    ],
)
def test_another_applications_database(start, postgres, statement, words):
    execute(url := postgres.new_database(), statement)
    assert words in start(database_url=url)


def test_no_right_to_the_schema(start, postgres):
    execute(
        url := postgres.new_database(), "CREATE ROLE guest LOGIN; REVOKE CREATE ON SCHEMA public FROM PUBLIC"
    )
    assert "GRANT" in start(database_url=url.replace("emserve:", "guest:"))
    execute(url, "REVOKE ALL ON SCHEMA public FROM PUBLIC")
    assert "GRANT" in start(database_url=url.replace("emserve:", "guest:"))


def test_a_database_that_cannot_be_reached(start, postgres):
    url = postgres.new_database()
    assert "does not exist" in start(database_url=url + "_misspelt")
    assert "refused" in start(database_url=url.replace(f":{postgres.port}/", f":{free_port()}/"))
    assert "sslmod" in start(database_url=url + "?sslmod=require")


def test_encodings(start, postgres):
    assert "--encoding=UTF8" in start(
        database_url=postgres.new_database("ENCODING LATIN1 TEMPLATE template0")
    )
    assert start(database_url=postgres.new_database("ENCODING SQL_ASCII TEMPLATE template0")) is None


@pytest.mark.parametrize("name", ["database_url", "broker_url"])
def test_ports(name):
    scheme = "postgresql" if name == "database_url" else "redis"
    for address in ("host:54x2/0", "me:secret@host:99999", "[::1]:port"):
        with pytest.raises(ValidationError, match="port"):
            Settings(**{name: f"{scheme}://{address}"})
    for address in ("host", "me:secret@host/0", ":secret@[::1]:1/0?a=b:c", "me:a/b@host:1"):
        Settings(**{name: f"{scheme}://{address}"})


@pytest.mark.parametrize("url", ["sqlite:///", "sqlite:///:memory:"])
def test_a_database_in_memory(url):
    with pytest.raises(ValidationError, match="must name a file"):
        Settings(database_url=url)


def test_fits_run_behind_pgbouncer_on_a_database_with_other_defaults(make_stack, postgres):
    url = postgres.new_database()
    execute(url, f"ALTER DATABASE {url.rpartition('/')[2]} SET DateStyle = 'German, DMY'")
    with require(lambda: PgBouncer(postgres)) as pooler:
        stack = make_stack("postgres", database_url=pooler.in_front_of(url)).start()
        for fit_id in [stack.submit(demo_request()) for _ in range(8)]:
            assert stack.wait(fit_id)["status"] == "succeeded"
        assert '"level": "error"' not in stack.log()
        stack.kill_all()


def test_a_redis_that_can_never_work_is_refused_and_one_that_is_down_is_not(start, caplog):
    with require(lambda: Redis("--requirepass", "right")) as redis:
        right = redis.url.replace("//", "//:right@")
        assert start(broker_url=right) is None
        assert "password" in start(broker_url=redis.url)
        assert "refuses the user or password" in start(broker_url=right.replace("right", "hunter2"))
        assert "'db'" in start(broker_url=right.removesuffix("/0") + "?db=3")
        assert "out of range" in start(broker_url=right.removesuffix("0") + "99")
        assert "Starting without Redis" not in caplog.text
    assert start(broker_url=right) is None
    assert "Starting without Redis" in caplog.text
    assert "'db'" in start(broker_url=right.removesuffix("/0") + "?db=3")


def test_a_redis_cluster_is_refused(start, tmp_path):
    options = ["--cluster-enabled", "yes", "--dir", tmp_path, "--cluster-port", free_port()]
    with require(lambda: Redis(*options)) as redis:
        assert "cluster" in start(broker_url=redis.url)


@pytest.mark.parametrize(("name", "is_ours"), [("IP:127.0.0.1", True), ("DNS:other.test", False)])
def test_redis_over_tls_is_verified_unless_told_otherwise(start, tmp_path, name, is_ours):
    files = require(lambda: certificate(tmp_path, name))
    with require(lambda: Redis(tls=files)) as redis:
        for query, is_trusted in [
            ("", False),
            (f"?ssl_ca_certs={files[0]}", is_ours),
            ("?ssl_cert_reqs=none", True),
        ]:
            refusal = start(broker_url=redis.url + query)
            assert refusal is None if is_trusted else "ssl_ca_certs" in refusal
            assert Broker(Settings(broker_url=redis.url + query)).is_reachable() == is_trusted
        assert "ssl_cert_reqs" in start(broker_url=redis.url + "?ssl_cert_reqs=requird")
        assert "names no file" in start(broker_url=redis.url + "?ssl_ca_certs=/no/such/file")


def test_storage_is_probed_and_only_a_lasting_fault_stops_the_start(start, faulty_s3, monkeypatch):  # noqa: F811
    monkeypatch.setattr("emserve.tables.s3.RETRY_SECONDS", 0.1)
    faulty_s3.answer = lambda: (404, "NoSuchBucket")
    assert "Create the bucket" in start(storage_url="s3://bucket")
    faulty_s3.answer = lambda: (503, "SlowDown")
    assert start(storage_url="s3://bucket") is None


def test_unknown_variables_and_a_short_secret_get_warnings(monkeypatch, caplog):
    given = {"DATABSE_URL": "hunter2", "API_KEY": "k", "MAX_COLUMNS": "3", "WEBHOOK_SECRET": "whsec_YWJj"}
    monkeypatch.setattr(os, "environ", {f"EMSERVE_{name}": value for name, value in given.items()})
    monkeypatch.setattr(startup, "configure_logging", lambda _: None)
    with caplog.at_level(logging.WARNING):
        startup.read_settings()
    misspelt, short = caplog.messages
    assert (
        misspelt == "EMSERVE_DATABSE_URL is not a setting, and is ignored. Did you mean EMSERVE_DATABASE_URL?"
    )
    assert "EMSERVE_WEBHOOK_SECRET is short" in short
