"""Seasons and days follow the clock that the data follows, also when daylight saving moves it."""

import json
from functools import cache

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import emserve
from emserve.errors import InvalidRequest
from tests import engine

BERLIN = "Europe/Berlin"
DAILY = {"family": "state_space", "trend": "level", "seasons": ["1d"], "transforms": {}, "harmonics": 4}
HMM = {"family": "hmm", "n_components": 2}
NOISE = 0.3
SPELLINGS = {
    "typed": lambda times: times,
    "offsets": lambda times: [time.isoformat() for time in times],
    "utc": lambda times: times.tz_convert("UTC"),
    "unix": lambda times: times.as_unit("ms").asi8,
    "naive": lambda times: times.tz_localize(None),
}


def times_from(start, n, step="h", zone=BERLIN):
    return pd.date_range(start, periods=n, freq=step, tz=zone)


def pattern(times):
    angles = 2 * np.pi * np.asarray(times.hour + times.minute / 60) / 24
    return 50 + 10 * np.sin(angles) + 4 * np.cos(2 * angles)


def table(times, spelling="typed", follows=None):
    noise = np.random.default_rng(0).normal(0, NOISE, len(times))
    values = pattern(times.tz_convert(follows) if follows else times) + noise
    return pd.DataFrame({"time": SPELLINGS[spelling](times), "y": values})


def plan_of(frame, model):
    return engine.plan(dict(frame.items()), model)


@cache
def fitted_before_change(spelling, start, step):
    """With the rows that follow, which span a change of clocks."""
    n = 4 * pd.Timedelta("1D") // pd.Timedelta(step)
    times = times_from(start, n + n // 2, step)
    rows = table(times, spelling)
    return emserve.fit(rows[:n], DAILY), rows[n:], times[n:]


@pytest.mark.parametrize("start", ["2024-03-27", "2024-10-23"])
@pytest.mark.parametrize("spelling", ["typed", "offsets", "naive"])
def test_a_change_of_clocks_after_training_raises_no_alarm_in_a_replay_or_live(spelling, start):
    fit, later, times = fitted_before_change(spelling, start, "30min")
    replay = fit.predict(later, resume=True)
    assert replay["log_density"].min() > -8 and not replay.warnings
    state = True
    for row in range(7):
        live = fit.predict(later[row : row + 1], resume=state)
        assert_allclose(live["log_density"], replay["log_density"][row], atol=1e-6)
        assert not live.warnings
        state = json.loads(json.dumps(live.state))
    (ahead,) = fit.forecast(48, resume=state)["sequences"]
    assert_allclose(ahead["median"][:, 0], pattern(times[7:55]), atol=3 * NOISE)
    if spelling != "naive":
        assert list(ahead["times"]) == [time.isoformat() for time in times[7:55]]


@pytest.mark.parametrize("start", ["2024-03-27", "2024-10-23"])
@pytest.mark.parametrize("n_seen", [0, 6])
def test_a_forecast_has_each_row_that_will_come_across_a_change(start, n_seen):
    fit, later, times = fitted_before_change("typed", start, "30min")
    state = fit.predict(later[:n_seen], resume=True).state if n_seen else None
    (ahead,) = fit.forecast(60, resume=state)["sequences"]
    assert list(ahead["times"]) == [time.isoformat() for time in times[n_seen : n_seen + 60]]
    assert_allclose(ahead["median"][:, 0], pattern(times[n_seen : n_seen + 60]), atol=3 * NOISE)


def test_an_offset_that_stays_is_not_taken_for_a_zone_that_changes():
    rows = table(times_from("2024-03-26", 200, zone="Africa/Lagos"), "offsets")
    assert emserve.fit(rows[:100], DAILY).predict(rows[100:], resume=True)["log_density"].min() > -8


@pytest.mark.parametrize("spelling", ["offsets", "utc", "naive"])
def test_a_change_of_clocks_in_training_leaves_the_noise_as_it_is(spelling):
    fit = emserve.fit(table(times_from("2024-10-18", 18 * 48, "30min"), spelling), DAILY)
    assert fit.result["log_likelihood"] / (18 * 48) > -np.log(1.15 * NOISE * np.sqrt(2 * np.pi * np.e))
    assert not {"absent_steps", "repeated_times"} & {each.code for each in fit.decisions}


@pytest.mark.parametrize(
    ("spelling", "follows", "zone"),
    [
        ("typed", BERLIN, BERLIN),
        ("typed", "UTC", None),
        ("utc", "UTC", None),
        ("utc", BERLIN, BERLIN),
        ("unix", "America/Chicago", "America/New_York"),
    ],
)
def test_the_values_show_which_clock_they_follow(spelling, follows, zone):
    rows = table(times_from("2024-02-25", 50 * 24), spelling, follows)
    plan = plan_of(rows, DAILY)
    assert plan.layout.time_zone == zone
    assert plan_of(rows, plan.model).layout.time_zone == zone
    assert plan_of(rows, DAILY | {"time_zone": "Asia/Tokyo"}).layout.time_zone == "Asia/Tokyo"


@pytest.mark.parametrize("spelling", ["typed", "offsets", "utc"])
def test_working_days_and_hours_are_those_of_the_local_clock(spelling):
    hours = times_from("2024-03-04", 50 * 24)
    for is_open, per_week in ((hours.hour == 0, 5), ((hours.hour >= 9) & (hours.hour < 17), 40)):
        times = hours[is_open & (hours.day_of_week < 5)]
        plan = plan_of(table(times, spelling), HMM)
        assert plan.layout.frequency.week == "1111100"
        assert "absent_steps" not in {notice.code for notice in plan.warnings}
        instants = times.as_unit("us").asi8
        assert (plan.layout.frequency.times_after(instants[:1], per_week * 5) == instants[per_week * 5]).all()


@pytest.mark.parametrize("spelling", ["offsets", "unix"])
def test_the_seasons_of_a_regression_follow_the_local_clock(spelling):
    rows = table(times_from("2024-03-10", 45 * 24), spelling)
    n = 15 * 24 if spelling == "offsets" else 35 * 24
    model = {"family": "regression_mixture", "response_column": "y", "n_components": 1, "seasons": ["1d"]}
    fit = emserve.fit(rows[:n], model | {"columns": [], "distribution": "gaussian"})
    assert fit.predict(rows[n:])["log_density"].min() > -10


def test_a_repeated_local_hour_keeps_its_order_however_short_the_table():
    rows = table(times_from("2024-10-27", 72, "5min"), "naive")
    fit = emserve.fit(rows, HMM)
    in_order = emserve.fit(rows[["y"]], HMM)
    assert_allclose(fit.result["log_likelihood"], in_order.result["log_likelihood"])


@pytest.mark.parametrize(("zone", "spelling"), [("Berlin", "typed"), ("../UTC", "typed"), (BERLIN, "naive")])
def test_a_zone_that_is_unknown_or_in_doubt_is_refused(zone, spelling):
    with pytest.raises(InvalidRequest, match="time_zone"):
        emserve.fit(table(times_from("2024-03-04", 72), spelling), DAILY | {"time_zone": zone})


@pytest.mark.parametrize("as_text", [False, True])
def test_new_times_without_an_offset_are_refused_where_the_fits_were_local(as_text):
    fit, later, times = fitted_before_change("offsets", "2024-03-27", "30min")

    def predict(spelled):
        rows = later.assign(time=spelled.astype(str) if as_text else spelled)
        return fit.predict(rows[:4], resume=True)

    assert predict(times.tz_convert("UTC"))["log_density"].min() > -8
    with pytest.raises(InvalidRequest, match="have no offset, and the fit's had one"):
        predict(times.tz_localize(None))
