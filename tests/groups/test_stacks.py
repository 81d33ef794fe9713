"""Scoring many groups in one call gives what each group's own model gives."""

import json
from functools import cache
from itertools import product

import numpy as np
import pytest

from emserve.errors import InvalidRequest
from emserve.prediction.groups.predictions import GroupPredictions
from emserve.prediction.groups.stacks import Stack
from tests import engine

UNITS = list("abcdefghijklmnopq")
TWO = {"n_components": 2, "group_column": "unit"}
HMM = {"family": "hmm", "time_column": "t", **TWO}
MODELS = {
    "hmm": HMM | {"columns": ["x", "y"], "covariance": "full"},
    "lags": HMM | {"response_column": "y", "columns": ["x"], "lags": 1},
    "regression": {"family": "regression_mixture", "response_column": "y", "columns": ["x"], **TWO},
    "factors": {"family": "factor_analysis", "columns": ["x", "y", "m"], **TWO, "n_components": 1},
    "counts": {"family": "multinomial_mixture", "columns": ["m", "n"], **TWO},
}


def rows(first, count):
    rng = np.random.default_rng(first)
    t = np.tile(np.arange(first, first + count), len(UNITS))
    regime = t // 10 % 2
    x = rng.normal(size=len(t))
    m = rng.binomial(30, 0.3 + 0.4 * regime)
    y = 8 * regime + x + rng.normal(size=len(t))
    return {"unit": np.repeat(UNITS, count), "t": t, "x": x, "y": y, "m": m, "n": rng.poisson(30 - m)}


@cache
def fleet(name):
    return engine.fit(rows(0, 40), MODELS[name], n_starts=1, calibrate=True).model


def replies(model, ticks, resume):
    """Each carries on from the one before."""
    found = []
    for tick in ticks:
        predictions = model.predict(engine.table_of(tick), resume=resume)
        (table,) = predictions.batches
        found.append([table.schema.names, table.to_pydict(), [each.code for each in predictions.warnings]])
        found.append(predictions.state)
        resume = json.loads(json.dumps(predictions.state)) or None
    return found


def assert_same(found, expected):
    if isinstance(expected, dict):
        assert found.keys() == expected.keys()
        found, expected = [found[key] for key in expected], list(expected.values())
    if isinstance(expected, list):
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, float):
        assert found == pytest.approx(expected, rel=1e-7, abs=1e-12)
    else:
        assert found == expected


@pytest.mark.parametrize(
    ("name", "resume"),
    [*product(["hmm", "lags"], [True, False]), *product(["regression", "factors", "counts"], [None])],
)
def test_one_call_gives_what_each_model_gives(monkeypatch, name, resume):
    ticks = [rows(first, 1) for first in (40, 41, 42)]
    ticks[0]["y"][0] += 9  # which enters the live tail
    ticks[1]["y"][1] = np.nan
    ticks[1]["t"][2] += 1  # after a gap, and so the next row is no later
    ticks[1]["unit"][3] = "e"  # which then has two rows
    ticks[1]["t"][4] += 1
    ticks[2]["unit"][5] = "z"
    alone = []
    of_one_model = GroupPredictions._of_one_model
    monkeypatch.setattr(
        GroupPredictions, "_of_one_model", lambda *given: alone.append(given[1]) or of_one_model(*given)
    )
    together = replies(fleet(name), ticks, resume)
    assert len(alone) < len(UNITS) * (1 + (name == "lags" and not resume))  # a first row has no lag
    monkeypatch.setattr(Stack, "score", lambda *_: iter(()))
    assert_same(together, replies(fleet(name), ticks, resume))


@pytest.mark.parametrize(
    "change", [{"model": "other"}, {"last_times": ["x"]}, {"states": {"log_filtered": [[0, 0]]}}], ids=str
)
def test_a_damaged_state_is_refused(change):
    state = replies(fleet("hmm"), [rows(40, 1)], True)[1]
    own = state["groups"]["c"]
    own |= change | {"states": own["states"] | change.get("states", {})}
    with pytest.raises(InvalidRequest, match="state"):
        replies(fleet("hmm"), [rows(41, 1)], state)
