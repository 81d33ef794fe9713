from contextlib import ExitStack

import pytest
from playwright.sync_api import expect

from tests.conftest import require
from tests.dashboard.browser import chromium
from tests.dashboard.samples import ENDLESS, FAITHFUL, request_on

PATIENCE_MS = 60_000


@pytest.fixture(scope="module")
def faithful(embedded_service):
    return embedded_service.upload(FAITHFUL, name="faithful.csv")


@pytest.fixture
def endless(embedded_service, faithful):
    fit_id = embedded_service.submit(request_on(faithful, ENDLESS, "endless", n_components=2))
    yield fit_id
    embedded_service.http.delete(f"/v1/fits/{fit_id}")


@pytest.fixture(scope="module")
def browser():
    """Shared by one file only: Playwright's thread can run no other event loop."""
    expect.set_options(timeout=PATIENCE_MS)
    with ExitStack() as resources:
        yield require(lambda: resources.enter_context(chromium()))


@pytest.fixture
def visit(browser):
    """`visit(stack, path)` is a page. The test fails on a console error, or a request to another origin.

    `refusals` are words in the browser's reports of the failed requests that the test means to cause.
    """
    context = browser.new_context(permissions=["clipboard-read", "clipboard-write"])
    context.set_default_timeout(PATIENCE_MS)
    faults = []

    def open_page(stack, path, refusals=()):
        def note_message(message):
            if message.type == "error" and not any(word in message.text for word in refusals):
                faults.append(message.text)

        page = context.new_page()
        page.on("console", note_message)
        page.on("pageerror", faults.append)
        page.on("request", lambda sent: sent.url.startswith((stack.url, "data:")) or faults.append(sent.url))
        reply = page.goto(stack.url + path)
        assert "script-src 'self';" in reply.headers["content-security-policy"]
        return page

    yield open_page
    # Closing a single page can hang for good if it is navigating (crbug.com/536385539).
    context.close()
    assert not faults
