"""The largest requests within the default limits: the API's peak memory, and how long they hold up another."""

import json
import re
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import numpy as np

from benchmarks.load import predict, service
from benchmarks.report import report
from emserve.demo import demo_request
from emserve.limits import Limits

MOST_BYTES, MOST_SECONDS = 1e9, 1
LIMITS = Limits()
RANDOM = np.random.default_rng(0)
ONE_STEP = {"n_starts": 1, "max_iter": 1}


def filled(item, before=b'{"data":{"rows":[', after=b"]}}"):
    """A body of the largest size, made of copies of one item."""
    count = (LIMITS.max_json_bytes - len(before) - len(after)) // (len(item) + 1)
    return before + (item + b",") * (count - 1) + item + after


def encoded(document):
    return json.dumps(document, separators=(",", ":")).encode()


def requests(stack, geyser):
    """Each request's name, its path, a function that makes its body, and the status that it must get."""

    def fit(rows, **model):
        return f"/v1/fits/{stack.fit({'data': {'rows': rows}, 'model': model, 'options': ONE_STEP})['id']}"

    def inline_fit(row):
        return filled(
            row, b'{"model":{"n_components":1,"columns":["x0"]},"data":{"rows":[[1' + row[2:] + b","
        )

    wide = fit(RANDOM.normal(size=(300, 100)).tolist(), n_components=2, covariance="diag")
    many = fit(RANDOM.normal(size=(5000, 1)).tolist(), n_components=96, covariance="tied")
    most = fit(RANDOM.normal(size=(5000, 1)).tolist(), n_components=500, covariance="tied")
    text = fit([[f"{n % 3}" * 2500, n % 2] for n in range(60)], family="latent_class", n_components=1)
    events = [[f"s{n // 20}", f"level {n % 1000}"] for n in range(2000)]
    log = fit(events, family="hmm", n_components=2, sequence_column="x0", columns=["x1"])
    series = fit(RANDOM.normal(size=(300, 32)).tolist(), family="hmm", n_components=2, covariance="diag")
    chain = fit(RANDOM.normal(size=(300, 1)).tolist(), family="hmm", n_components=3)
    n_rows, n_keys = LIMITS.max_reply_rows, LIMITS.max_json_values // 4
    with_keys = [{"eruptions": 3, "waiting": 70, f"k{n}": 1} for n in range(4000)]
    objects, gaps = b'{"eruptions":3,"waiting":7}', [1] + [None] * 99

    def of(**fields):
        return lambda: encoded(fields)

    def rows(rows):
        return of(data={"rows": rows})

    def sequence(n_rows):
        return lambda: encoded(
            {"data": {"rows": RANDOM.normal(size=(n_rows, 1)).tolist()}, "continue": False}
        )

    return [
        ("One sequence of 2 million rows", f"{chain}/predict?format=parquet", sequence(2_000_000), 200),
        ("One sequence of 3 million rows", f"{chain}/predict?format=parquet", sequence(3_000_000), 413),
        ("64 MiB of short rows, as JSON", f"{geyser}/predict", lambda: filled(b"[3,7]"), 413),
        ("64 MiB of short rows, as CSV", f"{geyser}/predict?format=csv", lambda: filled(b"[3,7]"), 200),
        ("64 MiB of objects, as Parquet", f"{geyser}/predict?format=parquet", lambda: filled(objects), 200),
        ("64 MiB of empty lists in metadata", "/v1/fits", lambda: filled(b"[]", b'{"metadata":{"a":['), 413),
        ("500,000 unknown fields", "/v1/fits", lambda: encoded(dict.fromkeys(range(n_keys))), 422),
        ("A fit of 64 MiB in one column", "/v1/fits", lambda: inline_fit(b"[2]"), 202),
        ("A fit of 64 MiB in 5,000 columns", "/v1/fits", lambda: inline_fit(encoded([2] * 5000)), 202),
        ("4,000 rows, each with an unused key", f"{geyser}/predict", rows(with_keys), 200),
        ("A prediction of 10 million cells", f"{many}/predict", rows([[0.5]] * n_rows), 200),
        ("200,000 rows under 500 components", f"{most}/predict?format=csv", rows([[0.5]] * 200_000), 200),
        ("An imputation of 10 million cells", f"{wide}/impute", rows([gaps] * n_rows), 200),
        ("Explanations of 10 million cells", f"{wide}/predict?explain=100", rows([[1] * 100] * 24_000), 200),
        ("Explanations of 40 million cells", f"{wide}/predict?explain=100", rows([[1] * 100] * n_rows), 413),
        (
            "100,000 rows that each fail alone",
            f"{geyser}/predict?on_error=null",
            rows([["x" * 660, 7]] * n_rows),
            200,
        ),
        (
            "An evaluation of 64 MiB of short rows",
            f"{geyser}/evaluate",
            lambda: filled(b"[3,7]", b'{"against":"%s","data":{"rows":[' % geyser.split("/")[-1].encode()),
            200,
        ),
        (
            "A state of 75,000 sequences",
            f"{log}/predict?format=parquet&explain=1",
            rows([{"x0": n, "x1": "level 1"} for n in range(75_000)]),
            200,
        ),
        ("A sample of 10 million cells", f"{wide}/sample", of(n=n_rows), 200),
        ("A sample of 250 MB of levels", f"{text}/sample", of(n=n_rows), 200),
        ("A forecast of 10 million level probabilities", f"{log}/forecast", of(steps=99), 200),
        ("A forecast of 100 million level probabilities", f"{log}/forecast", of(steps=1000), 413),
        ("A forecast of 10 million means and bounds", f"{series}/forecast", of(steps=n_rows), 200),
    ]


def send(url, body):
    headers = {"Idempotency-Key": str(hash(body))}
    with httpx.stream("POST", url, content=body, headers=headers, timeout=600, trust_env=False) as reply:
        for _ in reply.iter_raw():
            pass
    return reply.status_code


def peak_bytes(process):
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1])


def main():
    with service() as stack, ThreadPoolExecutor(1) as pool:
        fit_id = stack.fit(demo_request())["id"]
        cases = requests(stack, f"/v1/fits/{fit_id}")
        for name, path, make_body, status in cases:
            stack.kill_all()  # so that each peak is one request's, and no fit is computed
            stack.start_api()
            small, longest, body = predict(stack, fit_id), 0.0, make_body()
            small()
            began, large = time.perf_counter(), pool.submit(send, stack.url + path, body)
            while not large.done():
                started = time.perf_counter()
                small()
                longest = max(longest, time.perf_counter() - started)
                time.sleep(0.05)
            peak = peak_bytes(stack.api)
            report(
                f"{name} ({large.result()} in {time.perf_counter() - began:.1f} s)",
                f"{peak / 1e6:.0f} MB, {longest:.2f} s",
                f"{status}, < 1 GB, a one-row prediction < {MOST_SECONDS} s",
                large.result() == status and peak < MOST_BYTES and longest < MOST_SECONDS,
            )


if __name__ == "__main__":
    main()
