"""Starts `emserve api` and `emserve worker` by forking a template: a process that has imported their code.

Importing takes nine tenths of a start, and the tests make over a hundred. A fork runs the whole command,
with its own environment, session, connections and signal handlers. As a program, this module is a template.
"""

import json
import os
import subprocess
import sys
import threading
from importlib import import_module
from itertools import cycle
from signal import SIGKILL, SIGTERM
from time import monotonic, sleep

# A template imports only what its command does, so that a missing import still fails.
MODULES = {"api": "emserve_service.app", "worker": "emserve_worker.app"}
# Forks inherit the seed of hash(). Workers alternate between two, so that a result which depends on
# the order of a set still differs between a worker and its successor.
N_TEMPLATES = {"api": 1, "worker": 2}


class Forks:
    """The templates of one test session. Each starts when it is first needed."""

    def __init__(self):
        self._environment = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith("EMSERVE_") and name != "PYTHONDONTWRITEBYTECODE"
        }
        self._turns = {command: cycle(range(count)) for command, count in N_TEMPLATES.items()}
        self._templates = {}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for template in self._templates.values():
            template.close()

    def can_start(self, command, env):
        """Another PYTHONPATH may mean other code."""
        has_same_code = env.get("PYTHONPATH") == self._environment.get("PYTHONPATH")
        return sys.platform == "linux" and command in MODULES and has_same_code

    def start(self, arguments, env, cwd, log):
        command = arguments[0]
        key = command, next(self._turns[command])
        if key not in self._templates:
            self._templates[key] = Template(MODULES[command], self._environment)
        template = self._templates[key]
        return Fork(template, template.ask(arguments=arguments, env=env, cwd=str(cwd), log=str(log)))


class Template:
    def __init__(self, module, env):
        self._lock = threading.Lock()
        command = [sys.executable, "-P", __file__, module]
        self._process = subprocess.Popen(
            command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )

    def ask(self, **request):
        with self._lock:
            print(json.dumps(request), file=self._process.stdin, flush=True)
            reply = self._process.stdout.readline()
        assert reply, "The template has ended. Its standard error says why."
        return json.loads(reply)

    def close(self):
        self._process.kill()
        self._process.communicate()


class Fork:
    """As much of `subprocess.Popen` as the tests use. Only the parent can learn an exit code."""

    def __init__(self, template, pid):
        self._template = template
        self.pid = pid
        self.returncode = None

    def poll(self):
        if self.returncode is None:
            self.returncode = self._template.ask(pid=self.pid)
        return self.returncode

    def wait(self, timeout=float("inf")):
        deadline = monotonic() + timeout
        while self.poll() is None:
            if monotonic() > deadline:
                raise subprocess.TimeoutExpired(f"process {self.pid}", timeout)
            sleep(0.01)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(SIGTERM)

    def kill(self):
        self.send_signal(SIGKILL)


def answer_until_forked():
    """Answer requests on standard input. This returns only in a fork, with the request that made it."""
    while line := sys.stdin.readline():
        request = json.loads(line)
        if "pid" in request:
            has_ended, status = os.waitpid(request["pid"], os.WNOHANG)
            print(json.dumps(os.waitstatus_to_exitcode(status) if has_ended else None), flush=True)
        elif os.fork() == 0:
            os.setsid()
            print(os.getpid(), flush=True)  # only now is there a process group to kill
            return request
    sys.exit()


def become(arguments, env, cwd, log):
    """Take on what `Stack.spawn` gives a new process."""
    os.dup2(os.open(os.devnull, os.O_RDONLY), sys.stdin.fileno())
    output = os.open(log, os.O_WRONLY | os.O_APPEND)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(output, stream.fileno())
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    sys.argv = ["emserve", *arguments]


if __name__ == "__main__":
    from emserve.cli import app
    from emserve.cli.imports import lasting_imports

    with lasting_imports():
        import_module("emserve.cli.launch")
        import_module(sys.argv[1])
    become(**answer_until_forked())
    app()
