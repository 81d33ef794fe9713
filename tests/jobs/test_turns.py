"""Long fits take turns, on the embedded defaults."""

import pytest

from emserve.demo import demo_request
from emserve.store.keys import create_key
from tests.jobs import fits


@pytest.fixture(scope="module")
def stack(make_module_stack):
    stack = make_module_stack(**fits.QUICK | {"turn_seconds": 0.2, "lease_seconds": 10}).start()
    stack.keys = {name: create_key(stack.engine, name) for name in ("busy", "modest")}
    act_as(stack, "busy")
    stack.dataset = stack.upload(fits.clusters_csv(40_000))["id"]
    return stack


def act_as(stack, project):
    stack.http.headers["Authorization"] = f"Bearer {stack.keys[project]}"


def cancel(stack, fit_ids):
    for fit_id in fit_ids:
        stack.http.post(f"/v1/fits/{fit_id}/cancel").raise_for_status()


def test_fits_finish_beside_an_endless_one_as_they_would_alone(stack):
    request, calm = fits.lengthened(stack, fits.sweep_on(stack.dataset), "max_iter")
    endless = stack.submit(fits.endless_on(stack.dataset))
    fits.wait_for_progress(stack, endless)
    assert stack.wait(stack.submit(demo_request()), seconds=15)["status"] == "succeeded"

    sweep = stack.submit(request)
    assert fits.differences(fits.evidence(stack, sweep), calm) == []
    assert fits.logged(stack, "Released the fit", sweep)
    assert [stack.get(f"/v1/fits/{fit_id}")["attempts"] for fit_id in (endless, sweep)] == [1, 1]
    cancel(stack, [endless])


def test_one_projects_backlog_does_not_starve_another(stack):
    backlog = [stack.submit(fits.endless_on(stack.dataset)) for _ in range(40)]
    act_as(stack, "modest")
    for fit_id in [stack.submit(demo_request()) for _ in range(3)]:
        assert stack.wait(fit_id)["status"] == "succeeded"
    act_as(stack, "busy")
    assert stack.get(f"/v1/fits/{backlog[-1]}")["status"] == "queued"
    cancel(stack, backlog)
