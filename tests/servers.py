"""Real PostgreSQL and Redis servers on loopback, for tests and benchmarks."""

import os
import pwd
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import psycopg
import redis


class MissingProgram(Exception):
    pass


def wait_until(condition, seconds=60, interval=0.05):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s: {condition}"
        time.sleep(interval)
    return value


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def find_program(name):
    # Debian keeps PostgreSQL's server programs off the PATH.
    debian = sorted(Path("/usr/lib/postgresql").glob(f"*/bin/{name}"), reverse=True)
    if path := shutil.which(name) or next(iter(debian), None):
        return str(path)
    raise MissingProgram(f"{name} is not installed")


class Server:
    process = None

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()

    def _launch(self, command, probe, error, **options):
        def answers():
            assert self.process.poll() is None, f"{command[0]} ended with {self.process.returncode}"
            try:
                probe()
            except error:
                return False
            return True

        self.process = subprocess.Popen(
            command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, **options
        )
        wait_until(answers)


class Redis(Server):
    """Keeps nothing on disk, so it always starts empty."""

    def __init__(self):
        self.program = find_program("redis-server")
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}/0"

    def start(self):
        command = [self.program, "--bind", "127.0.0.1", "--port", str(self.port), "--save", ""]
        self._launch(command, redis.Redis.from_url(self.url).ping, redis.ConnectionError)

    def stop(self):
        self.process.kill()
        self.process.wait()


class Postgres(Server):
    password = "hunter2-never-logged"

    def __init__(self):
        initdb, self.program = find_program("initdb"), find_program("postgres")
        self.port = free_port()
        self.folder = tempfile.mkdtemp(prefix="emserve-postgres-")
        self.account = {"cwd": self.folder}
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root
            nobody = pwd.getpwnam("nobody")
            os.chown(self.folder, nobody.pw_uid, nobody.pw_gid)
            self.account |= {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
        options = ["--username=emserve", "--auth=trust", "--encoding=UTF8", "--no-locale", "--no-sync"]
        subprocess.run([initdb, self.folder, *options], check=True, capture_output=True, **self.account)

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.folder)

    def start(self):
        command = [self.program, "-D", self.folder, "-h", "127.0.0.1", "-p", str(self.port), "-k", ""]
        command += ["-c", "max_connections=200"]
        self._launch(command, lambda: self._execute("SELECT 1"), psycopg.OperationalError, **self.account)

    def stop(self):
        """As in a crash: the next start recovers from the write-ahead log."""
        self.process.send_signal(signal.SIGQUIT)
        self.process.wait()

    def new_database(self):
        """The URL of an empty database."""
        name = f"test_{secrets.token_hex(6)}"
        self._execute(f"CREATE DATABASE {name}")
        return self._url(name)

    def _url(self, database):
        return f"postgresql://emserve:{self.password}@127.0.0.1:{self.port}/{database}"

    def _execute(self, statement):
        with psycopg.connect(self._url("postgres"), autocommit=True) as connection:
            connection.execute(statement)
