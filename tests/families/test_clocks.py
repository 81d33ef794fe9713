"""The clock: which column orders rows, which steps are absent, and the times of a forecast."""

import tracemalloc
from functools import cache

import numpy as np
import pytest
from numpy.testing import assert_allclose

import emserve
from emserve.errors import InvalidRequest
from emserve.specs.clock import steps_in
from tests import engine

MONDAY = np.datetime64("2024-01-01")
HMM = {"family": "hmm", "n_components": 2, "columns": ["y"]}
LAGGED = {"family": "hmm", "n_components": 2, "response_column": "y", "columns": [], "lags": 2}
MODELS = {
    "hmm": HMM,
    "lags": LAGGED,
    "covariates": HMM | {"transition_columns": ["x"]},
    "state_space": {"family": "state_space", "n_components": 1, "columns": ["y"]},
}


def series(n, seed=0):
    rng = np.random.default_rng(seed)
    return {"y": rng.normal(4.0 * (np.cumsum(rng.random(n) < 0.1) % 2)), "x": rng.normal(size=n)}


def rows_of(data, rows):
    return {name: np.asarray(cells)[rows] for name, cells in data.items()}


def plan_of(times, **model):
    times = times if isinstance(times, dict) else {"when": times}
    n = len(next(iter(times.values())))
    return engine.plan({**times, "y": series(n)["y"]}, HMM | model)


def details(plan):
    return {notice.code: notice.detail for notice in plan.warnings}


@cache
def fitted(name):
    data = {"t": np.arange(200), **series(200)}
    return engine.fit(data, MODELS[name] | {"time_column": "t"}, n_starts=1, tol=1e-4)


def as_it_is(data, model, parameters):
    return engine.fit(data, model, init={"parameters": parameters}, max_iter=1)


STEPS = np.arange(40)
ORDERS = {
    "years": ({"year": 1980 + STEPS}, 2020),
    "months": ({"period": 100 * (2000 + STEPS // 12) + STEPS % 12 + 1}, 200305),
    "days": ({"d": np.array([int(str(day).replace("-", "")) for day in MONDAY + STEPS])}, 20240210),
    "seconds": ({"s": 1_700_000_000 + 60 * STEPS}, 1_700_002_400),
    "milliseconds": ({"ms": 1_700_000_000_000 + STEPS}, 1_700_000_000_040),
    "year and month": ({"Year": 2000 + STEPS // 12, "Month": STEPS % 12 + 1}, "2003-05-01"),
    "year and quarter": ({"year": 2000 + STEPS // 4, "quarter": STEPS % 4 + 1}, "2010-01-01"),
    "repeated years": ({"year": 2000 + STEPS // 12, "m": STEPS % 12}, None),
    "two dates": ({"from": MONDAY + STEPS, "to": MONDAY + STEPS + 1}, "2024-02-10"),
    "a constant date": ({"born": np.full(40, MONDAY), "year": 1980 + STEPS}, 2020),
}


@pytest.mark.parametrize(("times", "following"), ORDERS.values(), ids=ORDERS)
def test_a_series_with_its_newest_row_first_is_put_in_order(times, following):
    y = series(40)["y"]
    backwards = rows_of({**times, "y": y}, slice(None, None, -1))
    found = as_it_is(backwards, HMM, fitted("hmm").parameters)
    wanted = fitted("hmm").predict({"y": y}, resume=False)["log_density"]
    assert found.initial_log_likelihood == pytest.approx(sum(wanted))
    assert "clock" in found.decisions
    forwards = found.predict({"y": y}, resume=False)["log_density"]
    assert_allclose(found.predict(backwards, resume=False)["log_density"][::-1], forwards)
    assert found.model.forecast(1)["sequences"][0]["times"] == (following and [following])
    assert engine.plan(backwards, found.plan.model).layout == found.plan.layout


@pytest.mark.parametrize("direction", [1, -1])
def test_a_few_repeated_times_are_steps_in_the_order_of_the_table(direction):
    y = series(200)["y"]
    times = hours(calendar("1111111"))[np.insert(np.arange(198), 50, [50, 50])]
    data = rows_of({"at": times, "y": y}, slice(None, None, direction))
    found = as_it_is(data, HMM, fitted("hmm").parameters)
    wanted = fitted("hmm").predict({"y": y}, resume=False)["log_density"]
    assert found.initial_log_likelihood == pytest.approx(sum(wanted))
    assert found.decisions["repeated_times"].startswith("2 of the rows")
    assert [each.code for each in found.predict(data, resume=False)["warnings"]] == ["repeated_times"]


def test_a_year_that_does_not_order_the_rows_is_no_clock():
    plan = plan_of({"year": np.tile(np.arange(2000, 2020), 2)})
    assert plan.layout.time_column is None and details(plan)["clock"].startswith("No column")


def test_plain_numbers_are_a_clock_unless_they_begin_again():
    for times in (np.arange(60) / 10, np.arange(1760, 1700, -1)):
        assert plan_of({"time": times}).layout.time_column == "time"
    assert plan_of({"time": np.roll(np.arange(60) * 10, 20)}).layout.time_column is None


def test_kinds_make_and_unmake_a_clock():
    assert plan_of(STEPS[::-1], kinds={"when": "time"}).layout.time_column == "when"
    assert plan_of(MONDAY + STEPS, kinds={"when": "identifier"}).layout.time_column is None


def calendar(week="1111100", missing=()):
    days = MONDAY + np.arange(200)
    return np.setdiff1d(days[np.is_busday(days, week)], MONDAY + np.array(missing, dtype=int))


def hours(days, of_day=range(24)):
    return (days[:30, None] + np.array(of_day).astype("timedelta64[h]")).ravel().astype("datetime64[s]")


def months(step=1):
    return np.arange("2016-01", "2024-01", step, dtype="datetime64[M]").astype("datetime64[D]")


def jittered(times, seconds):
    return times + np.random.default_rng(0).integers(-seconds, seconds, len(times)).astype("timedelta64[s]")


# The times, the number of absent steps, the steps in a period, and the next time.
CLOCKS = {
    "days": (calendar("1111111", [17]), 1, ("7d", 7), "2024-07-19"),
    "working days": (calendar()[:-4], 0, ("7d", 5), "2024-07-15"),
    "holidays": (calendar(missing=[17, 88, 91]), 3, ("7d", 5), "2024-07-19"),
    "a stray Saturday": (np.append(calendar(), MONDAY + 5), 0, ("7d", 5), "2024-07-19"),
    "no Fridays": (calendar("1111001"), 0, ("7d", 5), "2024-07-21"),
    "three days a week": (calendar("1010100"), 0, ("7d", 3), "2024-07-19"),
    "hours": (np.delete(hours(calendar()), [30, 31]), 2, ("7d", 120), "2024-02-12T00:00:00"),
    "office hours": (hours(calendar(missing=[17]), range(9, 17)), 8, ("1d", 8), "2024-02-13T09:00:00"),
    "jitter": (np.delete(jittered(hours(calendar("1111111")), 200), 9), 1, ("1d", 24), None),
    "weeks": (np.delete(MONDAY + 7 * STEPS, 5), 1, ("4w", 4), "2024-10-07"),
    "four weeks": (MONDAY + 28 * STEPS, 0, ("8w", 2), "2027-01-25"),
    "months": (np.delete(months(), [1, 20]), 2, ("1y", 12), "2024-01-01"),
    "month ends": (months()[:-10] - 1, 0, ("1y", 12), "2023-02-28"),
    "last working days": (np.busday_offset(months() - 1, 0, "backward"), 0, ("1y", 12), "2023-12-31"),
    "quarters": (months(3), 0, ("1y", 4), "2024-01-01"),
    "fractions of years": ((1950 + np.arange(61) / 12).round(2), 0, ("1y", 12), pytest.approx(1955 + 1 / 12)),
    "tenths": (np.arange(0, 5, 0.1), 0, ("1y", None), 5.0),
    "years": (np.delete(np.arange(1900, 1950), [7, 20, 21]), 3, ("1y", 1), 1950),
}


@pytest.mark.parametrize(("times", "n_absent", "period", "following"), CLOCKS.values(), ids=CLOCKS)
def test_a_regular_clock_is_found(times, n_absent, period, following):
    data = {"time": times, "y": series(len(times))["y"]}
    found = as_it_is(data, HMM | {"time_column": "time"}, fitted("hmm").parameters)
    assert f"lacks {n_absent} of" in found.decisions.get("absent_steps", "lacks 0 of")
    assert steps_in(period[0], found.plan.layout.frequency) == period[1]
    assert following is None or found.model.forecast(1)["sequences"][0]["times"] == [following]


def test_days_that_are_missing_at_random_close_no_day():
    for seed in range(20):
        days = MONDAY + np.flatnonzero(np.random.default_rng(seed).random(70) > 0.3)
        frequency = plan_of(days).layout.frequency
        assert steps_in("7d", frequency) == 7


def test_rows_that_thin_out_at_night_close_no_hour():
    times = hours(calendar("1111111"))
    chances = np.tile(np.sin(np.pi * np.arange(24) / 24) ** 2, 30)
    plan = plan_of(times[np.random.default_rng(0).random(len(times)) < chances])
    assert steps_in("1d", plan.layout.frequency) == 24


@pytest.mark.parametrize("mean", [5, 600, 200_000])
def test_an_event_log_has_one_step_a_row(mean):
    seconds = np.cumsum(1 + np.random.default_rng(0).exponential(mean, 200).astype(int))
    y = series(200)["y"]
    found = as_it_is({"at": MONDAY + seconds.astype("timedelta64[s]"), "y": y}, HMM, fitted("hmm").parameters)
    wanted = fitted("hmm").predict({"y": y}, resume=False)["log_density"]
    assert found.initial_log_likelihood == pytest.approx(sum(wanted))
    assert "no regular clock" in found.decisions["clock"]
    assert found.model.forecast(1)["sequences"][0]["times"] is None


def test_the_clock_of_a_long_shuffled_table_is_that_of_its_earliest_rows(monkeypatch):
    monkeypatch.setattr("emserve.specs.times.LEADING_ROWS", 50)
    monkeypatch.setattr("emserve.tables.table.row_group_rows", lambda n_columns: 32)
    monkeypatch.setattr("emserve.blocks.unit_source.SORTED_AT_ONCE", 16)
    days = np.random.default_rng(0).permutation(calendar(missing=[120, 150]))
    plan = plan_of(days)
    assert plan.layout.frequency.week == "1111100" and "lacks 2 of" in details(plan)["absent_steps"]


def with_gaps(first, n, kept):
    """The rows that are kept, and all rows with the others empty."""
    whole = {"t": first + np.arange(n), **series(n, seed=1)}
    emptied = {name: np.where(np.isin(np.arange(n), kept), whole[name], np.nan) for name in "xy"}
    return rows_of(whole, kept), whole | emptied


@pytest.mark.parametrize("name", MODELS)
def test_an_absent_step_is_an_empty_row_in_training(name):
    kept = np.flatnonzero(np.arange(150) % 11 % 7 != 3)
    model = MODELS[name] | {"time_column": "t"}
    absent, empty = (as_it_is(data, model, fitted(name).parameters) for data in with_gaps(0, 150, kept))
    engine.assert_bound(absent)
    for figure in ("log_likelihood", "bic", "n_rows"):
        assert absent.result[figure] == pytest.approx(empty.result[figure], rel=1e-9)
    assert len(absent.predict()["log_density"]) == len(kept)


@pytest.mark.parametrize("name", MODELS)
def test_an_absent_step_is_an_empty_row_in_a_replay_and_live(name):
    kept = np.array([3, 4, 5, 7, 8, 9, 10, 2_500, 2_501, 2_502, 2_503, 5_000, 5_001, 5_002, 5_004])
    absent, empty = with_gaps(200, 5_005, kept)
    model = fitted(name).model
    wanted = np.array(fitted(name).predict(empty, resume=True)["log_density"], dtype=float)[kept]
    replay = fitted(name).predict(absent, resume=True, explain=1)
    assert_allclose(np.array(replay["log_density"], dtype=float), wanted, rtol=1e-7)
    state = True
    for row, density in enumerate(wanted):
        live = model.predict(engine.table_of(rows_of(absent, [row])), resume=state)
        (batch,) = live.batches
        assert_allclose(batch["log_density"].to_numpy(), density, rtol=1e-7)
        state = live.state
    (after_state,) = model.forecast(1, resume=state)["sequences"]
    (after_rows,) = model.forecast(1, engine.table_of(empty), resume=True)["sequences"]
    assert after_state["times"] == after_rows["times"] == [5_205]
    assert_allclose(after_state["mean"], after_rows["mean"], rtol=1e-7)
    filled = model.impute(engine.table_of(absent | {"y": np.append(absent["y"][:-1], np.nan)}), resume=True)
    assert filled.num_rows == len(kept)


@pytest.mark.parametrize("name", ["hmm", "state_space"])
def test_a_long_gap_takes_little_memory(name):
    data = {"t": np.append(np.arange(100), 10**12 + np.arange(100)), **series(200)}
    parameters = fitted(name).parameters
    tracemalloc.start()
    found = as_it_is(data, MODELS[name] | {"time_column": "t"}, parameters)
    densities = found.predict()["log_density"]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20e6 and np.isfinite(densities).all()
    assert "at most 2,000 steps" in found.decisions["absent_steps"]


def test_a_panel_with_skipped_waves_has_its_transitions_and_counts_sequences():
    rng = np.random.default_rng(0)
    states = np.cumsum(rng.random((600, 6)) < [0.5, *[0.15] * 5], axis=1).ravel() % 2
    data = {"id": np.arange(600).repeat(6), "wave": np.tile(np.arange(6), 600), "y": rng.normal(5.0 * states)}
    data = rows_of(data, rng.random(3_600) > 0.35)
    found = engine.fit(data, HMM | {"sequence_column": "id", "time_column": "wave"}, n_starts=1)
    assert_allclose(np.diag(found.parameters["transitions"]), 0.85, atol=0.025)
    penalty = found.result["n_parameters"] * np.log(len(set(data["id"])))
    assert found.result["bic"] == pytest.approx(penalty - 2 * found.log_likelihood)
    assert "n_counts_sequences" in found.decisions


def test_missing_responses_and_covariates_do_not_stop_a_fit():
    rng = np.random.default_rng(0)
    y, shift = np.zeros(600), rng.choice(["day", "night", None], 600)
    for t in range(1, 600):
        y[t] = 0.5 * y[t - 1] + rng.normal() * (0.3 if t // 50 % 2 else 1.5)
    y[[0, 40, 41, 300, 599]] = np.nan
    model = LAGGED | {"lags": 1, "transition_columns": ["shift"]}
    found = engine.fit({"y": y, "shift": shift}, model, n_starts=2, tol=1e-5)
    engine.assert_bound(found)
    assert found.result["n_rows"] == 600 - 8
    assert_allclose(np.array(found.parameters["coefficients"])[:, 1], 0.5, atol=0.1)


def test_a_forecast_after_missing_responses_is_a_later_step_of_the_one_before_them():
    y = series(200)["y"]
    model = engine.fit({"y": y}, LAGGED | {"n_components": 1}).model
    (before,) = model.forecast(5)["sequences"]
    (after,) = model.forecast(2, engine.table_of({"y": np.full(3, np.nan)}), resume=True)["sequences"]
    assert_allclose(after["mean"], before["mean"][3:])
    assert_allclose(after["upper"], before["upper"][3:], atol=0.15)


def test_a_gap_in_the_training_rows_is_no_drift_in_new_ones():
    times = np.append(np.arange(150), 450 + np.arange(150))
    fit = emserve.fit({"t": times, **series(300)}, HMM | {"time_column": "t"}, {"n_starts": 1})
    found = fit.evaluate({"t": 600 + np.arange(300), **series(300)}, resume=True)
    assert found["n_rows"] == 300 and not found["drifted"]


def test_a_future_that_skips_a_step_is_refused():
    future = engine.table_of({"t": [200, 202], "x": [0.0, 0.0]})
    with pytest.raises(InvalidRequest, match="no row for 201"):
        fitted("covariates").model.forecast(3, future=future)


@pytest.mark.parametrize(("cell", "message"), [(20241345, "no date of the form"), ("2024-02-12", None)])
def test_new_rows_may_write_a_numeric_clock_as_dates(cell, message):
    found = as_it_is({**ORDERS["days"][0], "y": series(40)["y"]}, HMM, fitted("hmm").parameters)
    if message:
        with pytest.raises(InvalidRequest, match=message):
            found.predict({"d": [cell], "y": [1.0]}, resume=True)
    else:
        as_number = found.predict({"d": [20240212], "y": [1.0]}, resume=True)
        assert found.predict({"d": [cell], "y": [1.0]}, resume=True) == as_number
