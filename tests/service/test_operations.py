import json
import resource
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from emserve.store.keys import create_key
from tests.conftest import require
from tests.jobs.fits import frozen
from tests.servers import Postgres, wait_until
from tests.service.helpers import (
    FAITHFUL,
    ONE_ROW,
    endless_request,
    problem,
    quick_request,
    read_events,
    stored_files,
)


def metrics(stack):
    families = text_string_to_metric_families(stack.http.get("/metrics").text)
    return {
        (sample.name, *sample.labels.values()): sample.value for each in families for sample in each.samples
    }


def test_health_and_readiness(service):
    assert service.get("/healthz") == {"status": "ok"}
    assert service.get("/readyz") == {"status": "ok", "database": "ok", "broker": "ok"}


def test_metrics_count_requests_by_route_and_fits_by_outcome(service):
    service.fit(quick_request())  # after which no fit of another test is left
    before = metrics(service)
    fit = service.fit(quick_request())
    after = metrics(service)
    for name in [
        ("emserve_requests_total", "POST", "/v1/fits", "202"),
        ("emserve_fits_finished_total", "succeeded"),
    ]:
        assert after[name] == before[name] + 1
    assert (after["emserve_workers",], after["emserve_queue_depth",]) == (1, 0)
    assert {("emserve_queue_age_seconds",), ("emserve_takeovers_total",)} <= after.keys()
    assert fit["id"] not in str(after)


def test_a_request_is_logged_with_its_id_and_its_fit(api, geyser):
    reply = api.http.get(f"/v1/fits/{geyser['id']}", headers={"X-Request-ID": "from-proxy"})
    assert reply.headers["x-request-id"] == "from-proxy"
    (line,) = wait_until(lambda: [line for line in api.log().splitlines() if "from-proxy" in line])
    wanted = {"request_id": "from-proxy", "fit_id": geyser["id"], "status": 200, "route": "/v1/fits/{fit_id}"}
    assert wanted.items() <= json.loads(line).items()
    assert (
        api.http.get("/nothing", headers={"X-Request-ID": "a b"}).headers["x-request-id"].startswith("req_")
    )


def test_without_the_database_requests_get_503_and_waiters_wait_on(make_stack):
    with require(Postgres) as database, ThreadPoolExecutor() as pool:
        stack = make_stack("postgres", database_url=database.new_database()).start(workers=0)
        waiter = pool.submit(stack.http.post, "/v1/fits?wait=60", json=quick_request())
        (fit,) = wait_until(lambda: stack.items("/v1/fits"))
        wait_until(lambda: "Fit accepted" in stack.log())
        stack.redis.stop()
        assert stack.get("/readyz") == {"status": "degraded", "database": "ok", "broker": "down"}
        database.stop()
        for path in ("/readyz", "/v1/fits"):
            reply = stack.http.get(path)
            problem(reply, 503, "database_unavailable")
            assert reply.headers["retry-after"]
        assert stack.get("/healthz") == {"status": "ok"}
        assert metrics(stack)["emserve_database_up",] == 0
        database.start()
        stack.http.post(f"/v1/fits/{fit['id']}/cancel").raise_for_status()
        assert (waiter.result(30).status_code, waiter.result().json()["status"]) == (202, "cancelled")
        assert Postgres.password not in stack.log()


@pytest.fixture(scope="module")
def private(make_module_stack):
    return make_module_stack().start()


def test_a_full_disk_refuses_the_upload_and_keeps_none_of_it(private):
    before, usual = stored_files(private), resource.prlimit(private.api.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(private.api.pid, resource.RLIMIT_FSIZE, (2**20, usual[1]))
    reply = private.http.post("/v1/datasets", content=FAITHFUL + b"1.5,60\n" * 300_000)
    resource.prlimit(private.api.pid, resource.RLIMIT_FSIZE, usual)
    assert "disk is full" in problem(reply, 503)["detail"]
    assert stored_files(private) == before


def test_without_storage_data_gets_503_and_predictions_go_on(private):
    fit, folder = private.fit(quick_request()), private.settings.data_dir / "datasets"
    away = folder.rename(private.folder / "away")
    problem(private.http.get("/readyz"), 503, "storage_mismatch")
    problem(private.http.post("/v1/datasets", content=FAITHFUL), 503, "storage_mismatch")
    folder.write_text("a file where the folder was")
    problem(private.http.post("/v1/datasets", content=FAITHFUL), 503)
    problem(private.http.post("/v1/fits", json=quick_request()), 503)
    problem(private.http.get(f"/v1/fits/{fit['id']}/predictions?format=csv"), 503)
    assert private.http.post(f"/v1/fits/{fit['id']}/predict", json=ONE_ROW).status_code == 200
    folder.unlink()
    away.rename(folder)


def test_a_damaged_or_missing_file_is_named_and_fails_a_fit_at_once(private):
    fit = private.fit(quick_request())
    file = private.settings.data_dir / "datasets" / fit["dataset_id"] / "data.parquet"
    whole = file.read_bytes()
    with frozen(private, private.workers[0]):
        refit = private.submit(quick_request(data={"dataset_id": fit["dataset_id"]}))
        file.write_bytes(whole[:500] + bytes(64) + whole[564:])
    assert private.wait(refit)["error"]["code"] == "dataset_damaged"
    problem(private.http.get(f"/v1/fits/{fit['id']}/predictions"), 500, "dataset_damaged")
    file.unlink()
    problem(private.http.get(f"/v1/fits/{fit['id']}/predictions"), 500, "dataset_missing")


def test_without_its_data_folder_the_service_takes_nothing_and_keeps_its_metrics(make_stack):
    stack = make_stack()
    stack.http.headers["Authorization"] = f"Bearer {create_key(stack.engine, 'default')}"
    stack.start(workers=0).submit(quick_request())
    away = stack.settings.data_dir.rename(stack.folder / "away")
    problem(stack.http.get("/readyz"), 503, "database_missing")
    problem(stack.http.post("/v1/fits", json=quick_request()), 503, "database_missing")
    assert metrics(stack)["emserve_database_up",] == 0
    problem(stack.http.get("/metrics", headers={"Authorization": "Bearer ems_unknown"}), 503)
    away.rename(stack.settings.data_dir)
    assert len(stack.items("/v1/fits")) == 1


def test_streams_hold_no_thread_and_no_connection(private):
    private.kill(private.workers[0])
    path = f"/v1/fits/{private.submit(quick_request())}"
    process = psutil.Process(private.api.pid)
    threads = process.num_threads()
    with ExitStack() as resources:
        # More than the API has of either.
        replies = [resources.enter_context(private.http.stream("GET", f"{path}/events")) for _ in range(60)]
        streams = [read_events(reply) for reply in replies]
        assert {next(stream)["data"]["status"] for stream in streams} == {"queued"}
        assert process.num_threads() < threads + 10
        private.http.post(f"{path}/cancel").raise_for_status()
        assert {event["data"]["status"] for stream in streams for event in stream} == {"cancelled"}


def test_a_stopping_api_still_gives_waiters_their_fit(private):
    with ThreadPoolExecutor() as pool:
        request = endless_request(name="interrupted")
        waiter = pool.submit(private.http.post, "/v1/fits?wait=60", json=request)
        (fit,) = wait_until(lambda: private.items("/v1/fits", name="interrupted"))
        with private.http.stream("GET", f"/v1/fits/{fit['id']}/events"):
            private.api.terminate()
            private.api.wait(30)
        assert (waiter.result().status_code, waiter.result().json()["id"]) == (202, fit["id"])
    assert "CancelledError" not in private.log()
