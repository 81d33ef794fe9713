"""A deployment made of real `emserve` processes on loopback, for tests and benchmarks."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import httpx

from emserve.cli.startup import migrate_all
from emserve.settings import Settings
from emserve.store.database import reading
from emserve.store.scheduling import live_workers
from tests.servers import free_port, wait_until

EMSERVE = str(Path(sys.executable).with_name("emserve"))


class Stack:
    """Settings are keywords: `max_columns=3` sets EMSERVE_MAX_COLUMNS. Leaving `with` kills every process.

    With `forks`, the API and workers start without importing their code anew.
    """

    def __init__(self, folder, forks=None, **settings):
        self._forks = forks
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self._log_file = self.folder / "log"
        self._log_file.touch()
        chosen = {"data_dir": self.folder / "data"} | settings
        self.settings = Settings(
            **{name: chosen.get(name, field.default) for name, field in Settings.model_fields.items()}
        )
        self.env = {name: value for name, value in os.environ.items() if not name.startswith("EMSERVE_")}
        self.env |= environment(chosen)
        self.env.pop("PYTHONDONTWRITEBYTECODE", None)  # or every process compiles the source again
        self.engine = migrate_all(self.settings)
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.http = httpx.Client(base_url=self.url, timeout=90, trust_env=False)
        self.api = None
        self.workers = []
        self._processes = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill_all()
        self.http.close()
        self.engine.dispose()

    def start(self, workers=1):
        """Start the API and workers, and wait until all are ready."""
        started = [self.start_worker(wait=False) for _ in range(workers)]
        self.start_api()
        for worker in started:
            self.wait_for_worker(worker)
        return self

    def start_api(self, wait=True, **settings):
        self.api = self.spawn("api", "--port", self.port, **settings)
        if wait:
            self.wait_for_api(self.api)
        return self.api

    def start_worker(self, wait=True, **settings):
        self.workers.append(worker := self.spawn("worker", **settings))
        if wait:
            self.wait_for_worker(worker)
        return worker

    def spawn(self, *arguments, **settings):
        """Start `emserve ARGUMENTS` in a process group of its own, writing to the stack's log."""
        arguments = [str(argument) for argument in arguments]
        env = self.env | environment(settings)
        if self._forks and self._forks.can_start(arguments[0], env):
            process = self._forks.start(arguments, env, self.folder, self._log_file)
        else:
            with self._log_file.open("ab") as log:
                process = subprocess.Popen(
                    [EMSERVE, *arguments],
                    env=env,
                    cwd=self.folder,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
        self._processes.append(process)
        return process

    def run(self, *arguments, **settings):
        """Run `emserve ARGUMENTS` to its end, with EMSERVE_URL naming this stack."""
        env = self.env | environment({"url": self.url} | settings)
        command = [EMSERVE, *map(str, arguments)]
        return subprocess.run(command, env=env, cwd=self.folder, capture_output=True, text=True, timeout=120)

    def kill(self, process):
        """SIGKILL a process and its children."""
        if process in self._processes:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            self._processes.remove(process)
        if process in self.workers:
            self.workers.remove(process)

    def kill_all(self):
        for process in list(self._processes):
            self.kill(process)

    def wait_for_api(self, process):
        def answers():
            assert process.poll() is None, self.log()
            with suppress(httpx.TransportError):
                return self.http.get("/healthz").is_success

        wait_until(answers)

    def wait_for_worker(self, process):
        def is_listed():
            assert process.poll() is None, self.log()
            return any(worker.pid == process.pid for worker in self.live_workers())

        wait_until(is_listed)

    def live_workers(self):
        with reading(self.engine) as connection:
            return live_workers(connection)

    def log(self):
        """All that the processes have printed."""
        return self._log_file.read_text()

    def get(self, path, **params):
        reply = self.http.get(path, params=params)
        assert reply.status_code == 200, reply.text
        return reply.json()

    def upload(self, content, **params):
        """Upload bytes or a Path, and give the data set."""
        body = content.read_bytes() if isinstance(content, Path) else content
        reply = self.http.post("/v1/datasets", content=body, params=params)
        assert reply.status_code == 201, reply.text
        return reply.json()

    def submit(self, request):
        """Post a fit, and give its id."""
        reply = self.http.post("/v1/fits", json=request)
        assert reply.status_code == 202, reply.text
        return reply.json()["id"]

    def wait(self, fit_id, seconds=120):
        """The fit, once it has ended in any way."""

        def ended():
            fit = self.get(f"/v1/fits/{fit_id}", wait=min(seconds, 10))
            return fit["finished_at"] and fit

        return wait_until(ended, seconds)

    def fit(self, request):
        """Post a fit, and give it once it has succeeded."""
        fit = self.wait(self.submit(request))
        assert fit["status"] == "succeeded", f"{fit['error']}\n{self.log()[-4000:]}"
        return fit

    def items(self, path, **params):
        """Every item of a list, over all its pages."""
        page = self.get(path, limit=1000, **params)
        items = page["items"]
        while page["next_cursor"]:
            page = self.get(path, limit=1000, cursor=page["next_cursor"], **params)
            items += page["items"]
        return items


def environment(settings):
    def spelled(value):
        return ",".join(value) if isinstance(value, list) else str(value)

    return {f"EMSERVE_{name.upper()}": spelled(value) for name, value in settings.items()}
