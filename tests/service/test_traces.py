from itertools import islice

import numpy as np
import pytest

from emserve.schemas.responses import Candidate, Page, Run, Trace
from tests.servers import wait_until
from tests.service.helpers import endless_request, problem, quick_request, read_events


def test_the_trace_climbs_to_the_result(service):
    fit = service.fit(quick_request())
    trace = Trace.model_validate(service.get(f"/v1/fits/{fit['id']}/iterations"), extra="forbid")
    assert [row.iteration for row in trace.items] == list(range(1, fit["result"]["n_iterations"] + 1))
    stairs = [trace.initial_log_likelihood] + [
        y for row in trace.items for y in (row.elbo, row.log_likelihood)
    ]
    assert np.diff(stairs).min() > -1e-6
    assert stairs[-1] == pytest.approx(fit["result"]["log_likelihood"], rel=1e-12)


def test_the_trace_grows_while_the_fit_runs(service, running):
    seen = service.get(f"/v1/fits/{running}")["progress"]["iteration"]
    later = wait_until(lambda: service.get(f"/v1/fits/{running}/iterations", after=seen, limit=1)["items"])
    assert later[0]["iteration"] == seen + 1
    assert service.get(f"/v1/fits/{running}/parameters")["iteration"] > 0
    assert service.get(f"/v1/fits/{running}")["status"] == "running"


def test_a_queued_fit_has_an_empty_trace(make_stack):
    stack = make_stack().start(workers=0)
    path = f"/v1/fits/{stack.submit(endless_request())}"
    assert [stack.get(f"{path}/{name}")["items"] for name in ("iterations", "runs", "candidates")] == [[]] * 3
    problem(stack.http.get(f"{path}/parameters"), 409, "no_snapshot")
    assert stack.get("/v1/workers")["queue_length"] == 1


def test_a_cursor_stays_on_its_run(api, sweep):
    path = f"/v1/fits/{sweep['id']}/iterations"
    runs = Page[Run].model_validate(api.get(f"/v1/fits/{sweep['id']}/runs"), extra="forbid").items
    winner = api.get(path)["run"]
    other = max((run for run in runs if run.run != winner), key=lambda run: run.n_iterations)
    first = api.get(path, run=other.run, limit=1)
    rows = first["items"] + api.get(path, cursor=first["next_cursor"])["items"]
    assert [(row["run"], row["iteration"]) for row in rows] == [
        (other.run, t + 1) for t in range(other.n_iterations)
    ]
    problem(api.http.get(path, params={"run": winner, "cursor": first["next_cursor"]}), 422)
    problem(api.http.get(path, params={"run": 10**6}), 404, "run_not_found")


def test_the_selected_candidate_has_the_lowest_criterion(api, sweep):
    path = f"/v1/fits/{sweep['id']}/candidates"
    candidates = Page[Candidate].model_validate(api.get(path), extra="forbid").items
    assert [each.bic for each in candidates if each.selected] == [min(each.bic for each in candidates)]
    rest = api.get(path, cursor=api.get(path, limit=2)["next_cursor"])["items"]
    assert [each["candidate"] for each in rest] == [candidates[2].candidate]
    for each in candidates:
        found = api.get(f"/v1/fits/{sweep['id']}/parameters", candidate=each.candidate)
        assert len(found["parameters"]["weights"]) == each.model["n_components"]
    problem(api.http.get(f"/v1/fits/{sweep['id']}/parameters?candidate=99"), 404, "candidate_not_found")


def test_parameters_run_from_the_start_to_the_result(api, geyser):
    path, result = f"/v1/fits/{geyser['id']}/parameters", geyser["result"]
    start = quick_request()["options"]["init"]["parameters"]
    np.testing.assert_allclose(api.get(path, iteration=0)["parameters"]["means"], start["means"])
    assert api.get(path, iteration=2)["iteration"] == 2
    assert (
        api.get(path)
        == api.get(path, iteration=10**30)
        == {
            "family": result["model"]["family"],
            "columns": ["eruptions", "waiting"],
            "iteration": result["n_iterations"],
            "parameters": result["parameters"],
        }
    )


def events_of(stack, fit_id, **headers):
    with stack.http.stream("GET", f"/v1/fits/{fit_id}/events", headers=headers) as reply:
        yield from read_events(reply)


def test_events_carry_the_whole_trace_and_end_with_the_fit(service):
    fit_id = service.submit(quick_request())
    events = list(events_of(service, fit_id))
    rows = [event["data"] for event in events if event["event"] == "iteration"]
    assert rows == service.items(f"/v1/fits/{fit_id}/iterations")
    assert (events[-1]["event"], events[-1]["data"]["status"]) == ("status", "succeeded")


def test_events_resume_without_gap_or_repeat_and_end_on_cancel(service, running):
    first = list(islice(events_of(service, running), 1))
    rest = []
    for event in events_of(service, running, **{"Last-Event-ID": first[0]["id"]}):
        rest.append(event)
        if [each["event"] for each in rest[-2:]] == ["status", "iteration"]:  # this row came live
            service.http.post(f"/v1/fits/{running}/cancel")
    rows = [event["data"] for event in first + rest if event["event"] == "iteration"]
    assert rows == service.items(f"/v1/fits/{running}/iterations")
    assert rest[-1]["data"]["status"] == "cancelled"


def test_events_of_a_deleted_fit_end_as_cancelled(service, running):
    for event in events_of(service, running):
        if event["event"] == "status":
            service.http.delete(f"/v1/fits/{running}")
    assert event["data"]["status"] == "cancelled"


def test_an_id_from_another_run_gets_the_winner_from_its_start(api, geyser):
    first = next(events_of(api, geyser["id"], **{"Last-Event-ID": "999:5"}))
    assert first["data"]["iteration"] == 1
    problem(api.http.get(f"/v1/fits/{geyser['id']}/events", headers={"Last-Event-ID": "x"}), 422)
