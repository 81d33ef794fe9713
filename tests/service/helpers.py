"""Requests and checks that the API's tests share."""

import json
from importlib.resources import files

from emserve.demo import demo_request
from tests.servers import wait_until

FAITHFUL = files("emserve").joinpath("data/faithful.csv").read_bytes()
ONE_ROW = {"data": {"rows": [{"eruptions": 3.1, "waiting": 70}]}}


def quick_request(**fields):
    """One textbook run on Old Faithful, of some dozens of iterations."""
    return demo_request() | fields


def endless_request(**fields):
    request = quick_request(**fields)
    request["options"] |= {"tol": 0, "max_iter": 1_000_000}
    return request


def wait_for_iterations(stack, fit_id):
    return wait_until(lambda: stack.get(f"/v1/fits/{fit_id}/iterations")["items"])


def problem(reply, status, code=None):
    """The body of a reply that must be a problem with this status."""
    assert reply.status_code == status, reply.text
    assert reply.headers["content-type"] == "application/problem+json"
    body = reply.json()
    assert body["status"] == status
    assert body["code"] == (code or body["code"]), body
    return body


def read_events(reply):
    """The events of a streamed reply, each with `event`, `data` and perhaps `id`."""
    assert reply.status_code == 200
    assert reply.headers["content-type"].startswith("text/event-stream")
    event = {}
    for line in reply.iter_lines():
        name, _, value = line.partition(": ")
        if name:
            event[name] = json.loads(value) if name == "data" else value
        elif event:
            yield event
            event = {}


def stored_files(stack):
    """Of data sets, and of uploads on their way in."""
    data = stack.settings.data_dir
    found = [*data.glob("datasets/**/*"), *data.glob("scratch/upload-*/*")]
    return {path for path in found if path.is_file()}
