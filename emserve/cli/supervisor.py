"""Keeping child processes alive until a signal says to stop."""

import logging
import signal
import socket
import subprocess
import sys
import time
from dataclasses import dataclass, field

from emserve.cli.child import STOP_SECONDS

logger = logging.getLogger(__name__)

POLL_SECONDS = 0.1
# A child that cannot start is not retried faster than this.
RESTART_SECONDS = 3


@dataclass
class Child:
    kind: str
    listener: socket.socket | None = None
    process: subprocess.Popen[bytes] = field(init=False)
    started_at: float = field(init=False)

    def start(self) -> None:
        descriptors = [self.listener.fileno()] if self.listener else []
        # -P: a folder named `service` or `worker` in the user's directory must not be imported.
        command = [sys.executable, "-P", "-m", "emserve.cli.child", self.kind, *map(str, descriptors)]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=descriptors)
        self.started_at = time.monotonic()

    def replace_if_dead(self) -> None:
        if self.process.poll() is not None and time.monotonic() - self.started_at > RESTART_SECONDS:
            facts = {"kind": self.kind, "child_pid": self.process.pid, "exit_code": self.process.returncode}
            logger.warning("Replacing a process that died", extra=facts)
            self.process.communicate()
            self.start()


def supervise(children: list[Child]) -> None:
    signals: list[int] = []
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, lambda received, _frame: signals.append(received))
    for child in children:
        child.start()
    while not signals:
        for child in children:
            child.replace_if_dead()
        time.sleep(POLL_SECONDS)

    for child in children:
        child.process.terminate()
    deadline = time.monotonic() + STOP_SECONDS
    for child in children:
        try:
            child.process.wait(max(deadline - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            child.process.kill()
            child.process.wait()
