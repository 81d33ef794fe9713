"""Mixed fits while workers, the API and Redis are killed at random. Each must end as it does when calm."""

import argparse
import random
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
from sqlalchemy import func, select

from emserve.families.registry import FAMILIES
from emserve.store import schema
from emserve.store.database import reading
from emserve.store.scheduling import totals
from tests.jobs.fits import clusters_csv, differences, evidence, request_on
from tests.servers import Postgres, Redis
from tests.stack import Stack

# Here every crash is bad luck, so no number of them may fail a fit.
SETTINGS = {"lease_seconds": 3, "turn_seconds": 1, "threads": 1, "max_attempts": 1000}
WORKERS = 2
LONG_SHARE = 0.15
KILL_INTERVAL_SECONDS = (1, 5)
UNFINISHED_AT_ONCE = 8


@dataclass
class Report:
    fits: int
    kills: Counter
    takeovers: int
    lost: list[str]
    stuck: list[str]
    different: list[str]

    @property
    def passed(self):
        return not (self.lost or self.stuck or self.different)


def mixed_requests(n_fits, dataset_id, rng):
    """The families' examples with varied seeds, among longer plain, swept and sharded fits."""
    long_fits = [
        request_on(dataset_id, max_iter=100),
        request_on(dataset_id, [2, 3, 4], max_iter=40),
        request_on(dataset_id, max_iter=15, shards=3),
    ]
    examples = [spec.example_request() for spec in FAMILIES.values()]
    n_long = max(round(LONG_SHARE * n_fits), len(long_fits))
    requests = [long_fits[number % len(long_fits)] for number in range(n_long)]
    requests += [examples[number % len(examples)] for number in range(n_fits - n_long)]
    rng.shuffle(requests)
    return [one | {"options": one.get("options", {}) | {"seed": rng.randrange(1000)}} for one in requests]


def count_unfinished(stack):
    with reading(stack.engine) as connection:
        return connection.scalar(select(func.count()).select_from(schema.jobs))


def shuffled_victims(rng):
    """Every kind comes up in each four kills, so that a short soak meets them too."""
    while True:
        yield "worker"
        yield from rng.sample(["worker", "api", "redis"], 3)


def kill(victim, stack, redis, rng):
    if victim == "worker":
        busy = {worker.pid for worker in stack.live_workers() if worker.fit_id}
        stack.kill(rng.choice([worker for worker in stack.workers if worker.pid in busy] or stack.workers))
        stack.start_worker(wait=False)
    elif victim == "api":
        stack.kill(stack.api)
        stack.start_api(wait=False)
    else:
        redis.stop()
        redis.start()


def run_in_a_storm(stack, redis, requests, rng, seconds):
    """Submit as a careful client would, under kills that go on until all has ended or time is up."""
    ids, kills, victims = [], Counter(), shuffled_victims(rng)
    deadline, kill_at = time.monotonic() + seconds, time.monotonic() + 0.5
    while (len(ids) < len(requests) or count_unfinished(stack)) and time.monotonic() < deadline:
        if time.monotonic() > kill_at:
            kill(victim := next(victims), stack, redis, rng)
            kills[victim] += 1
            kill_at = time.monotonic() + rng.uniform(*KILL_INTERVAL_SECONDS)
        if len(ids) < len(requests) and count_unfinished(stack) < UNFINISHED_AT_ONCE:
            with suppress(httpx.TransportError):
                headers = {"Idempotency-Key": f"soak-{len(ids)}"}
                reply = stack.http.post("/v1/fits", json=requests[len(ids)], headers=headers)
                ids.append(reply.raise_for_status().json()["id"])
        time.sleep(0.05)
    stack.wait_for_api(stack.api)
    return ids, kills


def soak(stack, redis, n_fits, seed, seconds, n_rows=100_000):
    rng = random.Random(seed)
    stack.start(WORKERS)
    requests = mixed_requests(n_fits, stack.upload(clusters_csv(n_rows, seed))["id"], rng)
    calm_ids = [stack.submit(request) for request in requests]
    for fit_id in calm_ids:
        stack.wait(fit_id, seconds)
    ids, kills = run_in_a_storm(stack, redis, requests, rng, seconds)

    status = {fit["id"]: fit["status"] for fit in stack.items("/v1/fits")}
    lost = [fit_id for fit_id in ids if fit_id not in status]
    stuck = [fit_id for fit_id in ids if status.get(fit_id) in schema.UNFINISHED]
    stuck += ["never accepted"] * (n_fits - len(ids))
    different = [
        fit_id
        for fit_id, calm_id in zip(ids, calm_ids, strict=False)
        if status.get(fit_id) in schema.FINISHED
        and (status[fit_id] != "succeeded" or differences(evidence(stack, fit_id), evidence(stack, calm_id)))
    ]
    with reading(stack.engine) as connection:
        return Report(n_fits, kills, totals(connection)["takeovers"], lost, stuck, different)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fits", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--seconds", type=int, default=900, help="after this long, unfinished fits are stuck")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, Postgres() as postgres, Redis() as redis:
        urls = {"database_url": postgres.new_database(), "broker_url": redis.url}
        with Stack(Path(folder), **urls, **SETTINGS) as stack:
            report = soak(stack, redis, options.fits, options.seed, options.seconds)
    print(f"{report.fits} fits, {report.takeovers} takeovers, kills: {dict(report.kills)}")
    for name in ("lost", "stuck", "different"):
        print(f"{name}: {len(getattr(report, name))}", *getattr(report, name))
    sys.exit(not report.passed)


if __name__ == "__main__":
    main()
