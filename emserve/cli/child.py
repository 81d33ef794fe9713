"""The two kinds of process, started by import string. As a program, this is one child of the supervisor."""

import os
import signal
import socket
import sys
import threading
import time
from pkgutil import resolve_name

from emserve.cli.failures import plain_errors
from emserve.cli.imports import lasting_imports

STOP_SECONDS = 10


def serve_api(listener: socket.socket) -> None:
    import uvicorn

    from emserve.settings import Settings

    with lasting_imports():
        app = resolve_name("emserve_service.app:create_app")()
        _warm_up()
    config = uvicorn.Config(
        app,
        log_config=None,
        access_log=False,  # the app logs requests itself
        timeout_graceful_shutdown=2,  # event streams do not end by themselves
        timeout_keep_alive=Settings().keep_alive_seconds,
        # A false X-Forwarded-Proto misleads only its sender, and nothing depends on a client's address.
        forwarded_allow_ips=os.environ.get("FORWARDED_ALLOW_IPS", "*"),
    )
    uvicorn.Server(config).run(sockets=[listener])


def serve_worker() -> None:
    with lasting_imports():
        main = resolve_name("emserve_worker.app:main")
        _warm_up()
    main()


def _warm_up() -> None:
    """Do now what libraries put off until first use, so that the first fit is as quick as the rest."""
    import pyarrow

    from emserve.broker import Broker
    from emserve.settings import Settings

    pyarrow.array([0])  # imports pandas, where that is installed
    Broker(Settings()).prepare()


def _end_with_supervisor() -> None:
    """The supervisor holds the other end of standard input, which closes however it dies."""
    os.read(sys.stdin.fileno(), 1)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(STOP_SECONDS)
    os._exit(1)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # no traceback from Ctrl-C
    threading.Thread(target=_end_with_supervisor, daemon=True).start()
    with plain_errors():
        if sys.argv[1] == "api":
            serve_api(socket.socket(fileno=int(sys.argv[2])))
        else:
            serve_worker()
