"""Chromium from PATH, driven by Playwright, for tests and benchmarks."""

from contextlib import contextmanager
from shutil import which

from playwright.sync_api import sync_playwright

from tests.servers import MissingProgram

FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
]
IS_DRAWN = """() => document.querySelector(".chart")
    && !document.querySelector(".chart:not([data-drawn]), #figure:not([data-iteration])")"""


@contextmanager
def chromium():
    if not (program := which("chromium") or which("chromium-browser")):
        raise MissingProgram("chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=FLAGS)


def wait_until_drawn(page):
    page.wait_for_function(IS_DRAWN)
