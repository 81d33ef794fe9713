"""Rules that hold on every route."""

import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import RootModel

from emserve.errors import TooLarge
from emserve.limits import Limits
from emserve_service.bodies import parse
from tests.service.helpers import ONE_ROW, problem


@pytest.mark.parametrize("content_type", [None, "application/x-www-form-urlencoded", "text/plain"])
def test_json_is_read_whatever_its_content_type(api, geyser, content_type):
    headers = {"Content-Type": content_type} if content_type else {}
    reply = api.http.post(f"/v1/fits/{geyser['id']}/predict", content=json.dumps(ONE_ROW), headers=headers)
    assert len(reply.json()["label"]) == 1


@pytest.mark.parametrize("number", ["NaN", "Infinity", "-1e999"])
def test_a_number_that_is_not_finite_is_422_by_column_and_row(api, number):
    reply = api.http.post("/v1/fits", content=f'{{"data": {{"rows": [[1, 2], [3, {number}]]}}}}')
    assert re.search("'x1' has .* in row 2", problem(reply, 422)["detail"])


def test_a_long_identifier_keeps_its_digits(api, geyser):
    row = {"eruptions": 3.1, "waiting": 70, "card": 89014103211118510720123}
    reply = api.http.post(f"/v1/fits/{geyser['id']}/predict?keep=card", json={"data": {"rows": [row]}})
    assert int(reply.json()["kept"]["card"][0]) == row["card"]


@pytest.mark.parametrize("body", [b'{"data": ', b"{'data': 1}", b"\xff", b'"\\ud800"'])
def test_broken_json_is_422_that_says_where(api, body):
    assert "line 1" in problem(api.http.post("/v1/fits", content=body), 422, "invalid_json")["detail"]


@pytest.mark.parametrize(
    ("path", "field"),
    [
        ("/v1/fits?staus=failed", "staus"),
        ("/v1/fits?status=done", "status"),
        ("/v1/fits?status=failed&status=queued", "status"),
        ("/v1/fits?limit=1001", "limit"),
        ("/v1/fits?cursor=nonsense", "cursor"),
        ("/v1/aliases?cursor=%C3%A9", "cursor"),
        ("/v1/fits/any?wait=61", "wait"),
        ("/v1/fits/any?wait=nan", "wait"),
        ("/v1/fits/any/predictions?format=xml", "format"),
    ],
)
def test_bad_query_is_422_that_names_the_parameter(api, path, field):
    body = problem(api.http.get(path), 422)
    assert body["field"] == field
    assert f"`{field}`" in body["detail"]


def test_unknown_paths_and_methods_are_problems(api):
    problem(api.http.get("/v1/nothing"), 404, "route_not_found")
    problem(api.http.patch("/v1/fits"), 405, "method_not_allowed")
    assert api.http.patch("/v1/fits").headers["allow"] == "POST, GET, HEAD"


def test_odd_ids_and_huge_numbers_find_nothing(service):
    problem(service.http.get("/v1/fits/%00"), 404)
    problem(service.http.get("/v1/datasets/%ff%00"), 404)
    problem(service.http.get(f"/v1/fits/none/iterations?run={10**30}"), 404)
    assert service.get("/v1/fits", name="\0")["items"] == []


def depth(value):
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else None
    return 0 if inner is None else 1 + max(map(depth, inner), default=0)


TRICKY_TEXT = st.text('[]{}"\\a')
DOCUMENTS = st.recursive(TRICKY_TEXT, lambda inner: st.lists(inner) | st.dictionaries(TRICKY_TEXT, inner))
SHALLOW = Limits(max_json_depth=2)


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(DOCUMENTS)
def test_depth_counts_nesting_and_not_brackets_in_text(document):
    body = json.dumps(document).encode()
    if depth(document) > SHALLOW.max_json_depth:
        with pytest.raises(TooLarge, match=f" is {depth(document)},"):
            parse(body, RootModel, SHALLOW)
    else:
        assert parse(body, RootModel, SHALLOW).root == document
