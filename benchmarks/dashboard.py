"""How long a fit's page takes to open, until every chart is drawn, for large fits against a small one."""

import io
import time
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks.report import report
from tests.dashboard.browser import chromium, wait_until_drawn
from tests.stack import Stack

SMALL_ROWS, SMALL_ITERATIONS = 272, 20
TARGET = 2


def fit_of(stack, n_rows, n_iterations, family="gaussian_mixture"):
    rng, file = np.random.default_rng(0), io.BytesIO()
    np.save(file, rng.normal(size=(n_rows, 2)) + 2 * (np.arange(n_rows)[:, None] // 20 % 3))
    request = {
        "data": {"dataset_id": stack.upload(file.getvalue())["id"]},
        "model": {"family": family, "n_components": 3},
        "options": {"n_starts": 1, "tol": 0, "max_iter": n_iterations},
    }
    return stack.fit(request)["id"]


def seconds_to_open(page, url):
    page.goto("about:blank")
    started = time.perf_counter()
    page.goto(url)
    wait_until_drawn(page)
    return time.perf_counter() - started


def main(n_rows=1_000_000, n_iterations=10_000, repeats=7):
    with TemporaryDirectory() as folder, Stack(folder) as stack, chromium(f"{folder}/browser") as browser:
        stack.start()
        small = fit_of(stack, SMALL_ROWS, SMALL_ITERATIONS)
        pairs = {
            f"{n_rows:,} rows": (fit_of(stack, n_rows, SMALL_ITERATIONS), small),
            f"{n_iterations:,} iterations": (fit_of(stack, SMALL_ROWS, n_iterations), small),
            f"an HMM of {n_rows:,} steps": (
                fit_of(stack, n_rows, 5, "hmm"),
                fit_of(stack, SMALL_ROWS, 5, "hmm"),
            ),
        }
        page = browser.new_page()
        for name, pair in pairs.items():
            # In turns, so that both meet the same machine. The first round fills the caches.
            rounds = [
                [seconds_to_open(page, f"{stack.url}/fits/{fit}") for fit in pair] for _ in range(repeats + 1)
            ]
            large, usual = map(median, zip(*rounds[1:], strict=True))
            figure = f"{large / usual:.2f}× ({large:.2f} s)"
            report(
                f"dashboard: opening {name}, against a small fit",
                figure,
                f"≤ {TARGET}×",
                large <= TARGET * usual,
            )


if __name__ == "__main__":
    main()
