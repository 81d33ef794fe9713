import base64
import threading
import time
from contextlib import nullcontext, suppress
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from sqlalchemy import select
from standardwebhooks import Webhook

from emserve.demo import demo_request
from emserve.errors import InvalidRequest
from emserve.limits import Limits
from emserve.settings import Settings
from emserve.store import api_transitions, schema
from emserve.store.api_transitions import NewFit
from emserve.store.database import now, reading
from emserve.store.datasets import NewDataset
from emserve.store.webhooks import MAX_ATTEMPTS, Failure, check_webhook_url, record_delivery
from emserve_worker import webhooks
from tests.conftest import BACKENDS
from tests.jobs import fits
from tests.servers import wait_until

SECRET = "whsec_" + base64.b64encode(b"a secret of thirty-two bytes ...").decode()


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        self.server.calls.append((self.path, dict(self.headers), body))
        self.send_response(self.server.status)
        self.send_header("Location", "/elsewhere")
        self.send_header("Retry-After", self.server.retry_after)
        with suppress(ConnectionError):
            for _ in range(self.server.slow_headers):
                self.send_header("Still", "here")
                self.flush_headers()
                time.sleep(0.1)
            self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def receiver():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.calls, server.status, server.url = [], 204, f"http://127.0.0.1:{server.server_port}/hook"
        server.retry_after, server.slow_headers = "", 0
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module", params=BACKENDS)
def stack(request, make_module_stack):
    hooks = {"webhook_hosts": ["127.0.0.1"], "webhook_secret": SECRET, "webhook_retry_seconds": 0.1}
    stack = make_module_stack(request.param, **fits.QUICK, **hooks).start()
    yield stack
    stack.kill_all()


def delivery(stack, fit_id):
    return stack.get(f"/v1/fits/{fit_id}")["webhook"]


def test_the_end_of_a_fit_is_announced_with_a_valid_signature(stack, receiver):
    fit = stack.fit(demo_request() | {"webhook_url": receiver.url, "name": "Geysir ☂"})
    wait_until(lambda: delivery(stack, fit["id"])["status"] == "delivered")
    [(_, headers, body)] = receiver.calls
    event = Webhook(SECRET).verify(body, headers)
    assert (event["type"], event["data"]["id"], event["data"]["name"]) == (
        "fit.succeeded",
        fit["id"],
        "Geysir ☂",
    )
    assert event["data"]["result"]["bic"] == fit["result"]["bic"]
    assert SECRET not in stack.log()


def test_a_redirect_is_a_failure_and_retries_outlive_a_restart(stack, receiver):
    receiver.status = 307
    dataset_id = stack.upload(fits.clusters_csv(1_000))["id"]
    fit_id = stack.submit(fits.endless_on(dataset_id) | {"webhook_url": receiver.url})
    stack.http.post(f"/v1/fits/{fit_id}/cancel").raise_for_status()
    wait_until(lambda: delivery(stack, fit_id)["attempts"] >= 2)
    stack.kill(stack.workers[0])
    assert "307" in delivery(stack, fit_id)["last_error"]

    receiver.status = 200
    stack.start_worker()
    wait_until(lambda: delivery(stack, fit_id)["status"] == "delivered")
    assert len({(path, headers["webhook-id"]) for path, headers, _ in receiver.calls}) == 1
    assert Webhook(SECRET).verify(receiver.calls[-1][2], receiver.calls[-1][1])["type"] == "fit.cancelled"


def cancelled_fit(stack, url):
    plan = {"family": "gaussian_mixture", "model": {}, "options": {}, "warnings": []}
    new_fit = NewFit(None, {}, plan, NewDataset("ds_1", None, 1, [], []), url)
    fit_id, _ = api_transitions.submit(stack.engine, "default", new_fit, Limits())
    api_transitions.cancel(stack.engine, "default", fit_id)
    return fit_id


def first_attempt(make_stack, receiver):
    """The delivery's state after one call, and the seconds until the next."""
    stack = make_stack(webhook_hosts=["127.0.0.1"], webhook_secret=SECRET)
    cancelled_fit(stack, receiver.url)
    webhooks.WebhookSender(stack.settings, stack.engine).send_due()

    def attempted():
        with reading(stack.engine) as connection:
            fit = connection.execute(select(schema.fits)).one()
            wait = fit.webhook_due_at and (fit.webhook_due_at - now(connection)).total_seconds()
        return fit.webhook["attempts"] and (fit.webhook, wait)

    return wait_until(attempted)


def test_410_ends_the_delivery(make_stack, receiver):
    receiver.status = 410
    state, wait = first_attempt(make_stack, receiver)
    assert (state["status"], state["attempts"], wait) == ("failed", 1, None)


@pytest.mark.parametrize(
    ("header", "seconds"), [("600", 600), ("date", 600), ("9" * 400, 86_400), ("soon", 5)]
)
def test_retry_after_sets_the_next_attempt(make_stack, receiver, header, seconds):
    receiver.status = 429
    receiver.retry_after = formatdate(time.time() + seconds, usegmt=True) if header == "date" else header
    assert first_attempt(make_stack, receiver)[1] == pytest.approx(seconds, abs=10)


def test_the_time_limit_covers_the_whole_reply(make_stack, receiver, monkeypatch):
    monkeypatch.setattr(webhooks, "TIMEOUT_SECONDS", 0.4)
    receiver.slow_headers = 10
    state, _ = first_attempt(make_stack, receiver)
    assert (state["status"], state["last_error"]) == ("pending", "The receiver did not answer within 0.4 s.")


def test_an_unexpected_error_counts_as_an_attempt(make_stack, receiver, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", "/no/such/file")
    assert "unexpected FileNotFoundError" in first_attempt(make_stack, receiver)[0]["last_error"]


def test_waits_double_until_the_delivery_is_given_up(make_stack):
    stack = make_stack()
    fit_id = cancelled_fit(stack, "http://127.0.0.1/never-called")
    waits = []
    for _ in range(MAX_ATTEMPTS):
        record_delivery(stack.engine, fit_id, Failure("Refused."), first_wait_seconds=100)
        with reading(stack.engine) as connection:
            fit = connection.execute(select(schema.fits)).one()
            waits.append(
                fit.webhook_due_at and round((fit.webhook_due_at - now(connection)).total_seconds(), -2)
            )
    assert waits[:3] == [100, 200, 400]
    assert (waits[-1], fit.webhook["status"]) == (None, "failed")


@pytest.mark.parametrize(
    ("url", "is_allowed"),
    [
        ("https://app.test/hook?token=1", True),
        ("http://APP.test:8080/", True),
        ("https://pinned.test/", True),
        ("http://pinned.test/", False),
        ("https://app.test.other.test/", False),
        ("https://app.test@other.test/", False),
        ("https://user:password@app.test/", False),
        ("ftp://app.test/", False),
        ("https://app.test:port/", False),
        ("https://app.test/\0", False),
        ("", False),
    ],
)
def test_only_listed_hosts_pass_the_check(url, is_allowed):
    settings = Settings(webhook_hosts="app.test, pinned.test:443", webhook_secret=SECRET)
    with nullcontext() if is_allowed else pytest.raises(InvalidRequest):
        check_webhook_url(url, settings)


def test_by_default_a_webhook_is_refused_at_submission(embedded_service, receiver):
    reply = embedded_service.http.post("/v1/fits", json=demo_request() | {"webhook_url": receiver.url})
    assert reply.status_code == 422
    assert "EMSERVE_WEBHOOK_HOSTS" in reply.json()["detail"]
