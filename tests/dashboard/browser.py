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
DROP = """text => {
    const dataTransfer = new DataTransfer();
    dataTransfer.items.add(new File([text], "dropped.csv"));
    document.querySelector(".drop").dispatchEvent(new DragEvent("drop", {dataTransfer, bubbles: true}));
}"""
PHONE = {"width": 360, "height": 740}


@contextmanager
def chromium(profile):
    """A browser context whose caches lie in the folder `profile`."""
    if not (program := which("chromium") or which("chromium-browser")):
        raise MissingProgram("chromium is not installed")
    with sync_playwright() as playwright:
        context = playwright.chromium.launch_persistent_context(profile, executable_path=program, args=FLAGS)
        with context:  # closing it writes the caches out
            yield context


def drop_file(page, text):
    page.evaluate(DROP, text)


def fits_the_screen(page):
    return page.evaluate("() => document.documentElement.scrollWidth") == page.viewport_size["width"]


def wait_until_drawn(page):
    page.wait_for_function(IS_DRAWN)
