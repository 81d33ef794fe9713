"""`emserve up` and the checks at start-up."""

import os
import signal
import socket
import subprocess
import sys
import zipfile
from pathlib import Path

import psutil
import pytest

from emserve.cli.startup import check_exposure
from emserve.demo import demo_request
from emserve.errors import EmserveError
from emserve.settings import Settings
from tests.servers import wait_until

ROOT = Path(__file__).parents[2]


def start_up(stack, *flags, **settings):
    supervisor = stack.spawn("up", "--port", stack.port, "--workers", 1, *flags, **settings)
    stack.wait_for_api(supervisor)
    return supervisor, psutil.Process(supervisor.pid).children()


def have_ended(processes):
    def has_ended(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return all(map(has_ended, processes))


def test_the_demo_runs_once_and_no_process_outlives_the_supervisor(make_stack, tmp_path):
    stack, fresh = make_stack(), ["--demo", "--data-dir", tmp_path / "new folder? 100%25"]
    supervisor, children = start_up(stack, *fresh)
    wait_until(lambda: "See the fit" in stack.log())
    assert "log-likelihood -1130.26" in stack.log()
    os.killpg(supervisor.pid, signal.SIGINT)  # what Ctrl-C does
    assert supervisor.wait(20) == 0
    assert len(children) == 2 and have_ended(children)
    assert "Traceback" not in stack.log()

    supervisor, children = start_up(stack, *fresh)
    wait_until(lambda: stack.log().count("See the fit") == 2)
    [demo] = stack.items("/v1/fits")
    assert demo["result"]["n_iterations"] >= 10
    supervisor.kill()
    wait_until(lambda: have_ended(children), 20)


def test_dead_processes_are_replaced(make_stack):
    stack = make_stack()
    supervisor, children = start_up(stack)
    for child in children:
        child.kill()
    wait_until(lambda: have_ended(children))
    stack.wait_for_api(supervisor)
    stack.fit(demo_request())


def test_the_wheel_runs_outside_the_checkout(make_stack, tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert not any(name.startswith("alembic/") for name in wheel.namelist())
        wheel.extractall(tmp_path / "site")
    stack = make_stack()
    stack.env["PYTHONPATH"] = str(tmp_path / "site")  # ahead of the editable install
    start_up(stack, "--demo", "--data-dir", tmp_path / "data")
    wait_until(lambda: "See the fit" in stack.log())
    assert stack.http.get("/docs").is_success


def test_listening_beyond_loopback_needs_a_key(make_stack):
    stack = make_stack()
    for loopback in ("127.0.0.1", "::1"):
        check_exposure(loopback, stack.settings, stack.engine)
    check_exposure("0.0.0.0", Settings(open=True), stack.engine)
    for address in ("0.0.0.0", "::", "10.0.0.1"):
        with pytest.raises(EmserveError, match="emserve keys create default"):
            check_exposure(address, stack.settings, stack.engine)

    key = stack.run("keys", "create", "default").stdout.removesuffix("\n")
    assert stack.run("keys", "revoke", key).returncode == 0
    listing = stack.run("keys", "list").stdout
    assert "default" in listing and "revoked" in listing and key not in listing
    check_exposure("0.0.0.0", stack.settings, stack.engine)


def test_a_port_in_use_is_named(make_stack):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        refusal = make_stack().run("up", "--port", taken.getsockname()[1])
    assert refusal.returncode == 1
    assert "Choose another --host or --port" in refusal.stderr


@pytest.mark.parametrize(
    ("name", "value"),
    [("lease_seconds", "soon"), ("webhook_secret", "not-base64!"), ("database_url", "mysql://me:hidden@/db")],
)
def test_a_bad_setting_is_named_and_not_quoted(make_stack, name, value):
    refusal = make_stack().run("migrate", **{name: value})
    assert refusal.returncode == 1
    assert f"EMSERVE_{name.upper()}" in refusal.stderr
    assert value not in refusal.stderr


def test_help_loads_no_server_code():
    code = "import sys, emserve.cli; print({'celery', 'fastapi', 'numpy', 'sqlalchemy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
