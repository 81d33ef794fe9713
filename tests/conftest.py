"""Running services for the tests. Shared ones are never stopped, given keys, or left with a long fit."""

import gc
import os
from contextlib import ExitStack

import pytest
from threadpoolctl import threadpool_limits

from tests.forks import Forks
from tests.servers import MissingProgram, Postgres, Redis
from tests.stack import Stack

BACKENDS = ["embedded", "postgres"]


def pytest_collection_finish():
    """By now the libraries are loaded. Processes that the tests start keep their own defaults."""
    gc.freeze()
    threadpool_limits(1)  # on the tests' small arrays, further threads of BLAS only spin


def require(make):
    """The result of `make()`. Without its program the test is skipped, or fails under CI=true."""
    try:
        return make()
    except MissingProgram as missing:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(str(missing))


@pytest.fixture(scope="session")
def postgres():
    with require(lambda: Postgres(syncs=False)) as server:
        yield server


@pytest.fixture(scope="session", autouse=True)
def forks():
    """Made before any test has changed the environment."""
    with Forks() as templates:
        yield templates


def open_stack(request, resources, folder, backend, settings):
    """`stack.redis` is the stack's own broker, or None on the embedded defaults."""
    settings = {"log_level": "debug"} | settings
    broker = None
    if backend == "postgres":
        broker = resources.enter_context(require(Redis))
        settings["broker_url"] = broker.url
        if "database_url" not in settings:
            settings["database_url"] = request.getfixturevalue("postgres").new_database()
    stack = resources.enter_context(Stack(folder, request.getfixturevalue("forks"), **settings))
    stack.redis = broker
    return stack


@pytest.fixture(scope="session")
def embedded_service(request, tmp_path_factory):
    with ExitStack() as resources:
        yield open_stack(request, resources, tmp_path_factory.mktemp("embedded"), "embedded", {}).start()


@pytest.fixture(scope="session")
def postgres_service(request, tmp_path_factory, postgres):
    with ExitStack() as resources:
        yield open_stack(request, resources, tmp_path_factory.mktemp("postgres"), "postgres", {}).start()


@pytest.fixture(params=BACKENDS)
def backend(request):
    return request.param


@pytest.fixture
def service(request, backend):
    """Each of the two shared services in turn."""
    return request.getfixturevalue(f"{backend}_service")


def stack_factory(request, tmp_path_factory):
    with ExitStack() as resources:

        def make(backend="embedded", **settings):
            return open_stack(request, resources, tmp_path_factory.mktemp(backend), backend, settings)

        yield make


@pytest.fixture
def make_stack(request, tmp_path_factory):
    """`make_stack(backend, **settings)` is a private, migrated stack with no process yet: `.start()` it."""
    yield from stack_factory(request, tmp_path_factory)


@pytest.fixture(scope="module")
def make_module_stack(request, tmp_path_factory):
    """The same, for a stack that the tests of one file share."""
    yield from stack_factory(request, tmp_path_factory)
