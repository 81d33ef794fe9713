from contextlib import ExitStack, suppress

import pytest
from playwright.sync_api import Error, expect

from tests.conftest import require
from tests.dashboard.browser import chromium
from tests.dashboard.samples import ENDLESS, FAITHFUL, request_on
from tests.servers import wait_until

PATIENCE_MS = 60_000


@pytest.fixture(scope="module")
def faithful(embedded_service):
    return embedded_service.upload(FAITHFUL, name="faithful.csv")


@pytest.fixture
def endless(embedded_service, faithful):
    fit_id = embedded_service.submit(request_on(faithful, ENDLESS, "endless", n_components=2))
    yield fit_id
    embedded_service.http.delete(f"/v1/fits/{fit_id}")


@pytest.fixture(scope="session")
def browser_profile(tmp_path_factory):
    """It keeps plotly's compiled code, which halves the time to draw a page."""
    return tmp_path_factory.mktemp("browser")


@pytest.fixture(scope="module")
def browser(browser_profile):
    """Shared by one file only: Playwright's thread can run no other event loop."""
    expect.set_options(timeout=PATIENCE_MS)
    with ExitStack() as resources:
        context = require(lambda: resources.enter_context(chromium(browser_profile)))
        context.grant_permissions(["clipboard-read", "clipboard-write"])
        context.set_default_timeout(PATIENCE_MS)
        yield context


def close_page(page):
    """Closing a page can hang for good if it is navigating (crbug.com/536385539), so leave it first."""

    def has_left():
        with suppress(Error):  # the page's own navigation came between
            page.goto("about:blank")
            return True

    wait_until(has_left)
    page.close()


@pytest.fixture
def visit(browser):
    """`visit(stack, path)` is a page. The test fails on a console error, or a request to another origin.

    `refusals` are words in the browser's reports of the failed requests that the test means to cause.
    """
    pages = []
    faults = []

    def open_page(stack, path, refusals=()):
        def note_message(message):
            if message.type == "error" and not any(word in message.text for word in refusals):
                faults.append(message.text)

        page = browser.new_page()
        pages.append(page)
        page.on("console", note_message)
        page.on("pageerror", faults.append)
        page.on("request", lambda sent: sent.url.startswith((stack.url, "data:")) or faults.append(sent.url))
        reply = page.goto(stack.url + path)
        assert "script-src 'self';" in reply.headers["content-security-policy"]
        return page

    yield open_page
    browser.set_offline(False)  # its reply comes after the events that are under way
    faults_in_test = list(faults)
    for page in pages:
        close_page(page)
    browser.clear_cookies()  # the dashboard keeps all else in its tab
    assert not faults_in_test
