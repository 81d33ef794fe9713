"""A model for each group, through the service, with calibration. scikit-learn's loop is scaled up from a subset."""

import time
import warnings

import numpy as np
import pandas as pd
from sklearn.mixture import GaussianMixture
from threadpoolctl import threadpool_limits

import emserve
from benchmarks.large_requests import peak_bytes
from benchmarks.report import report
from benchmarks.timing import REPEATS, compare, running_service, seconds, upload
from tests import reference

GROUPS, PEER_GROUPS = 2_000, 100
WORKERS = 2
COLUMNS = ["a", "b", "c"]
MODEL = {"family": "gaussian_mixture", "covariance": "full", "group_column": "device"}
SERIES = {"family": "state_space", "time_column": "date"}
SAME_OPTIMUM = 1e-3


def fleet(n_groups, sizes=(2,), rows_each=None, seed=0):
    """Each device has overlapping clusters around a place of its own. Another seed gives fresh rows of the same."""
    rng, most = np.random.default_rng(0), max(sizes)
    n_rows, n_clusters = rng.integers(100, 501, n_groups), rng.choice(sizes, n_groups)
    means = rng.normal(0, 3, (n_groups, 1, 3)) + rng.normal(0, 2, (n_groups, most, 3))
    axes = np.eye(3) + rng.normal(0, 0.3, (n_groups, most, 3, 3))
    shares = (rng.dirichlet([5] * most, n_groups) * (np.arange(most) < n_clusters[:, None])).cumsum(axis=1)
    rng = np.random.default_rng(1 + seed)
    device = rng.permutation(np.arange(n_groups).repeat(rows_each or n_rows))
    cluster = (rng.random((len(device), 1)) * shares[device, -1:] > shares[device]).sum(axis=1)
    cells = means[device, cluster] + np.matvec(axes[device, cluster], rng.normal(size=(len(device), 3)))
    return {"device": device, **dict(zip(COLUMNS, cells.T, strict=True))}


def our_fit(stack, data, model):
    """The seconds from the upload to the result, and the fit's id."""
    started = time.perf_counter()
    fit = stack.wait(stack.submit({"data": upload(stack, data), "model": model}), seconds=1800)
    assert fit["status"] == "succeeded", fit["error"]
    return time.perf_counter() - started, fit["id"]


def peer_loop(data, sizes, n_groups):
    """Seconds for all the groups, from those of the first few, and each one's log-likelihood at its best BIC."""
    count, found = min(PEER_GROUPS, n_groups), []
    tables = [
        np.column_stack([data[name][data["device"] == group] for name in COLUMNS]) for group in range(count)
    ]

    def loop():
        for x in tables:
            fits = [GaussianMixture(k, n_init=10, random_state=0).fit(x) for k in sizes]
            found.append(min(fits, key=lambda each, x=x: each.bic(x)).score(x) * len(x))

    with threadpool_limits(1):  # on tables so small, threads make scikit-learn several times slower
        return seconds(loop) * n_groups / count, np.array(found)


def against_loop(stack, n_groups, sizes, target):
    data = fleet(n_groups, sizes)
    ours, fit_id = our_fit(stack, data, MODEL | {"n_components": sizes[0] if len(sizes) == 1 else sizes})
    theirs, log_likelihoods = peer_loop(data, sizes, n_groups)
    measure = f"{n_groups:,} groups, K of {sizes}"
    compare(f"{measure}, against a loop scaled from {len(log_likelihoods)}", ours, theirs, target)
    if len(sizes) == 1:
        groups = stack.items(f"/v1/fits/{fit_id}/groups")[: len(log_likelihoods)]
        share = np.mean([each["log_likelihood"] for each in groups] >= log_likelihoods - SAME_OPTIMUM)
        report(f"{measure}, with ℓ no lower than scikit-learn's", f"{share:.0%}", "95%", share >= 0.95)
    return ours, fit_id


def scoring(stack, client, fit_id, n_groups):
    tick = {name: cells.tolist() for name, cells in fleet(n_groups, rows_each=1, seed=1).items()}
    one_model = MODEL | {"n_components": 2, "columns": COLUMNS, "group_column": None}
    single = our_fit(stack, fleet(n_groups, rows_each=2), one_model)[1]
    ours, theirs = (
        min(seconds(lambda fit=fit: fit.predict(tick)) for _ in range(3 * REPEATS))
        for fit in map(client.get_fit, (fit_id, single))
    )
    figure = f"{ours / theirs:.1f}× ({ours * 1e3:,.0f} / {theirs * 1e3:,.0f} ms)"
    report("One row for each group, against those rows under one model", figure, "≤ 3×", ours <= 3 * theirs)
    fresh = pd.DataFrame(fleet(n_groups, rows_each=20, seed=2))
    share = np.mean(np.array(client.get_fit(fit_id).predict(fresh)["p_value"]) < 0.01)
    report("Fresh rows that alarm at a nominal 1%", f"{share:.2%}", "0.5–2%", 0.005 <= share <= 0.02)


def scaling(stack, n_groups, seconds_before):
    elapsed = our_fit(stack, fleet(10 * n_groups), MODEL | {"n_components": 2})[0]
    ratio = elapsed / seconds_before
    report(
        f"{10 * n_groups:,} groups, against {n_groups:,}",
        f"{ratio:.1f}× ({elapsed:.0f} s)",
        "≤ 12×",
        ratio <= 12,
    )
    peak = max(map(peak_bytes, stack.workers)) / 1e9
    report("A worker's peak memory", f"{peak:.2f} GB", "< 1 GB", peak < 1)


def mean_mase(series, forecasts):
    errors = []
    for name, rows in series.groupby("series"):
        past, future = (rows["value"][rows["is_future"] == flag].to_numpy() for flag in (False, True))
        period = round(365 / rows["date"].diff().dt.days.mean())
        scale = abs(past[period:] - past[:-period]).mean()
        errors.append(abs(np.ravel(forecasts[name])[: len(future)] - future).mean() / scale)
    return np.mean(errors)


def forecasts(client, every=1):
    series = pd.read_csv(reference.FOLDER / "series" / "forecasts.csv", parse_dates=["date"])
    series = series[series["series"].isin(series["series"].unique()[::every])]
    past, steps = series[~series["is_future"]], int(series.groupby("series")["is_future"].sum().max())
    together, apart = {}, {}

    def as_groups():
        fit = client.fit(past[["series", "date", "value"]], SERIES | {"group_column": "series"})
        together.update({each["group"]: each["mean"] for each in fit.forecast(steps)["sequences"]})

    def loop():
        for name, rows in past.groupby("series"):
            apart[name] = client.fit(rows[["date", "value"]], SERIES).forecast(steps)["sequences"][0]["mean"]

    ours, theirs = seconds(as_groups), seconds(loop)
    compare(f"{len(apart)} series as groups, against a loop of their separate fits", ours, theirs, 3)
    errors = mean_mase(series, together), mean_mase(series, apart)
    figure = f"{errors[0]:.3f} / {errors[1]:.3f}"
    report("Their mean MASE, against the separate fits'", figure, "≤ 1.01×", errors[0] <= 1.01 * errors[1])


def main(n_groups=GROUPS):
    with (
        running_service(WORKERS) as stack,
        emserve.Client(stack.url) as client,
        warnings.catch_warnings(action="ignore"),
    ):
        elapsed, fit_id = against_loop(stack, n_groups, [2], target=8)
        scoring(stack, client, fit_id, n_groups)
        against_loop(stack, n_groups, [1, 2, 3, 4], target=15)
        scaling(stack, n_groups, elapsed)
        if reference.FOLDER.is_dir():
            forecasts(client)
