"""A scoring job gives what a prediction gives, however it is shared out or disturbed."""

import json

import numpy as np
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

from emserve.row_groups import ROW_GROUP_ROWS
from tests.jobs.test_webhooks import receiver  # noqa: F401
from tests.parts.conftest import Site
from tests.servers import wait_until
from tests.service.helpers import problem

N_ROWS = ROW_GROUP_ROWS + 3000  # two tasks


def readings(n_rows):
    """Devices of 50 consecutive rows. The later half have two modes."""
    rng = np.random.default_rng(0)
    device = np.arange(n_rows) // 50
    return {"device": device, "x": rng.normal(size=n_rows) + 9 * rng.integers(2, size=n_rows) * (device % 2)}


def assert_same(found, expected):
    assert found.column_names == expected.column_names
    for cells, wanted in zip(found.columns, expected.columns, strict=True):
        if pa.types.is_floating(cells.type):
            assert_allclose(cells.to_numpy(), wanted.to_numpy(), rtol=1e-9, atol=1e-12)
        else:
            assert cells == wanted.cast(cells.type)


@pytest.fixture(scope="module")
def mixture(running):
    site = Site(running)
    return site.fit(site.upload(readings(300)), family="gaussian_mixture", n_components=2, columns=["x"])[
        "id"
    ]


def test_bad_rows_are_named_by_their_place_in_the_whole_table(site, mixture):
    cells = [f"row {n},{x:.3f}" for n, x in enumerate(readings(N_ROWS)["x"])]
    cells[-5] = "bad,row 2"
    dataset_id = site.stack.upload("\n".join(["name,x", *cells]).encode())["id"]
    asked = {"keep": ["name"], "explain": 1, "on_error": "null"}
    scored = site.score(mixture, dataset_id, **asked)
    rows = site.rows(scored["id"])
    assert_same(rows, site.predictions(mixture, dataset_id, **asked))
    assert f"row {N_ROWS - 4}" in rows["error_detail"][-5].as_py()
    assert scored["n_rows"] == N_ROWS
    problem(site.post_score(mixture, dataset_id), 422, "stray_value")
    problem(site.post_score(mixture, dataset_id, keep=["absent"]), 422, "unknown_column")

    overflowing = readings(N_ROWS)
    overflowing["x"][-2] = 1e200
    failed = site.score(mixture, site.upload(overflowing), status="failed")
    assert f"{N_ROWS - 1}" in failed["error"]["detail"]
    stored = site.stack.settings.data_dir / "datasets" / failed["id"]
    wait_until(lambda: not list(stored.glob("*parquet*")))


@pytest.mark.parametrize("interleaved", [False, True])
def test_sequences_stay_whole(site, interleaved):
    model = {"family": "hmm", "n_components": 2, "columns": ["x"], "sequence_column": "device"}
    fit_id = site.fit(site.upload(readings(300)), **model)["id"]
    columns = readings(N_ROWS)
    if interleaved:
        columns["device"][-1] = 0
    dataset_id = site.upload(columns)
    scored = site.score(fit_id, dataset_id)["id"]
    assert_same(site.rows(scored), site.predictions(fit_id, dataset_id))
    files = (site.stack.settings.data_dir / "datasets" / scored).glob("data.parquet*")
    assert len(list(files)) == (1 if interleaved else 2)


def test_rows_go_to_their_groups_models_though_those_differ_in_their_fields(site):
    model = {"family": "gaussian_mixture", "n_components": [1, 2], "covariance": "full"}
    request = {
        "data": {"dataset_id": site.upload(readings(100))},
        "model": model | {"group_column": "device"},
    }
    fit_id = site.stack.fit(request)["id"]
    site.http.patch(f"/v1/fits/{fit_id}", json={"class_names": ["low", "high"]}).raise_for_status()
    # Device 0 has one class, and so no names. The fit never saw device 2.
    device = np.maximum(np.arange(N_ROWS) - (N_ROWS - 3), 0)
    dataset_id = site.upload(readings(N_ROWS) | {"device": device})
    scored = site.score(fit_id, dataset_id, keep=["device"])
    rows = site.rows(scored["id"])
    assert_same(rows, site.predictions(fit_id, dataset_id, keep="device"))
    assert rows["class"].null_count == N_ROWS - 2
    assert any(f"such as row {N_ROWS}," in warning["detail"] for warning in scored["warnings"])


def test_inline_rows_a_webhook_and_a_repeated_request(site, mixture, receiver):  # noqa: F811
    body = {"data": {"rows": [{"x": 0.5}, {"x": 9}]}, "webhook_url": receiver.url}
    before = len(site.stack.items("/v1/datasets"))
    first, again = (
        site.http.post(
            f"/v1/fits/{mixture}/score?wait=60", json=body, headers={"Idempotency-Key": "k"}
        ).json()
        for _ in range(2)
    )
    assert (again["id"], again["n_rows"]) == (first["id"], 2)
    assert len(site.stack.items("/v1/datasets")) == before + 1
    sent = json.loads(wait_until(lambda: receiver.calls)[0][2])
    assert (sent["type"], sent["data"]["id"]) == ("dataset.ready", first["id"])
    assert site.from_parts(first["id"], first["id"])["n_rows"] == 4
