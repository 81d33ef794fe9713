"""Time per iteration, ours through a running service and a peer's in this process."""

import io
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.report import report
from tests.stack import Stack

REPEATS = 3


@contextmanager
def running_service(workers=1, **settings):
    with tempfile.TemporaryDirectory() as folder, Stack(Path(folder), **settings) as stack:
        stack.start(workers=workers)
        yield stack


def upload(stack, columns):
    """From a dict of columns, or an array [n, d]. Gives the `data` of a request."""
    if not isinstance(columns, dict):
        columns = {f"x{j}": column for j, column in enumerate(columns.T)}
    file = io.BytesIO()
    pq.write_table(pa.table(columns), file, compression="none", use_dictionary=False)
    return {"dataset_id": stack.upload(file.getvalue())["id"]}


def seconds(work):
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def per_iteration(run, few, many):
    """`run(n)` does n iterations. The difference between a long and a short run leaves out setting up."""
    best = [min(seconds(lambda n=n: run(n)) for _ in range(REPEATS)) for n in (few, many)]
    return (best[1] - best[0]) / (many - few)


def our_iteration(stack, data, model, start, few=5, many=45, **options):
    """Wall-clock seconds of a textbook iteration from `start`, with the trace and snapshots being stored."""

    def run(n):
        plain = {"init": {"parameters": start}, "accelerate": False, "tol": 0, "max_iter": n, **options}
        result = stack.fit({"data": data, "model": model, "options": plain})["result"]
        assert result["n_iterations"] == n, result["stop_reason"]

    return per_iteration(run, few, many)


def compare(measure, ours, theirs, target):
    """Report how many times faster we are."""
    figure = f"{theirs / ours:.1f}× ({ours * 1e3:,.1f} / {theirs * 1e3:,.1f} ms)"
    report(measure, figure, f"{target}×", theirs / ours >= target)
