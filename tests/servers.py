"""Real servers on loopback, for tests and benchmarks."""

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
    # Debian keeps servers off a user's PATH.
    debian = sorted(Path("/usr/lib/postgresql").glob(f"*/bin/{name}"), reverse=True)
    if path := shutil.which(name) or shutil.which(name, path="/usr/sbin") or next(iter(debian), None):
        return str(path)
    raise MissingProgram(f"{name} is not installed")


def connect_to(port):
    socket.create_connection(("127.0.0.1", port)).close()


def unprivileged(folder):
    """Options for a process that refuses to run as root, and works in this folder."""
    if os.geteuid() != 0:
        return {"cwd": folder}
    nobody = pwd.getpwnam("nobody")
    os.chown(folder, nobody.pw_uid, nobody.pw_gid)
    return {"cwd": folder, "user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}


def certificate(folder, name):
    """The files of a self-signed certificate for the subjectAltName `name`, and of its key."""
    files = Path(folder, f"{name[:2]}.crt"), Path(folder, f"{name[:2]}.key")
    command = [find_program("openssl"), "req", "-x509", "-nodes", "-subj", "/CN=tests", "-newkey", "ec"]
    command += ["-pkeyopt", "ec_paramgen_curve:P-256", "-addext", f"subjectAltName={name}"]
    subprocess.run([*command, "-out", files[0], "-keyout", files[1]], check=True, capture_output=True)
    return files


class Server:
    process = None

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()

    def stop(self):
        self.process.kill()
        self.process.wait()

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

    def __init__(self, *options, tls=None):
        """`tls` is what `certificate` gives."""
        self.program = find_program("redis-server")
        self.port = free_port()
        self.url = f"{'rediss' if tls else 'redis'}://127.0.0.1:{self.port}/0"
        self.options = ["--port", self.port, *options]
        if tls:
            self.options += ["--port", 0, "--tls-port", self.port, "--tls-auth-clients", "no"]
            self.options += ["--tls-cert-file", tls[0], "--tls-key-file", tls[1]]

    def start(self):
        command = [self.program, "--bind", "127.0.0.1", "--save", "", *map(str, self.options)]
        self._launch(command, lambda: connect_to(self.port), OSError)


class Postgres(Server):
    password = "hunter2-never-logged"

    def __init__(self, syncs=True):
        """Unless it `syncs`, it never waits for the disk. Only a crash of the machine could then lose data."""
        self.syncs = syncs
        initdb, self.program = find_program("initdb"), find_program("postgres")
        self.port = free_port()
        self.folder = tempfile.mkdtemp(prefix="emserve-postgres-")
        self.account = unprivileged(self.folder)
        options = ["--username=emserve", "--auth=trust", "--encoding=UTF8", "--no-locale", "--no-sync"]
        subprocess.run([initdb, self.folder, *options], check=True, capture_output=True, **self.account)

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.folder)

    def start(self):
        command = [self.program, "-D", self.folder, "-h", "127.0.0.1", "-p", str(self.port), "-k", ""]
        command += ["-c", "max_connections=200"]
        if not self.syncs:
            command += ["-c", "fsync=off"]
        self._launch(command, lambda: self.execute("SELECT 1"), psycopg.OperationalError, **self.account)

    def stop(self):
        """As in a crash: the next start recovers from the write-ahead log."""
        self.process.send_signal(signal.SIGQUIT)
        self.process.wait()

    def new_database(self, options=""):
        """The URL of an empty database."""
        name = f"test_{secrets.token_hex(6)}"
        self.execute(f"CREATE DATABASE {name} {options}")
        return self._url(name)

    def _url(self, database):
        return f"postgresql://emserve:{self.password}@127.0.0.1:{self.port}/{database}"

    def execute(self, statement):
        with psycopg.connect(self._url("postgres"), autocommit=True) as connection:
            connection.execute(statement)


class PgBouncer(Server):
    """In transaction mode, handing its sessions out in turn so that a client seldom gets the same one twice."""

    def __init__(self, postgres):
        self.program, self.postgres, self.port = find_program("pgbouncer"), postgres, free_port()

    def start(self):
        with tempfile.TemporaryDirectory(prefix="emserve-pgbouncer-") as folder:
            Path(folder, "pgbouncer.ini").write_text(
                f"[databases]\n* = host=127.0.0.1 port={self.postgres.port} user=emserve\n"
                f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {self.port}\nunix_socket_dir =\n"
                "auth_type = any\npool_mode = transaction\nserver_round_robin = 1\n"
            )
            command = [self.program, "pgbouncer.ini"]
            self._launch(command, lambda: connect_to(self.port), OSError, **unprivileged(folder))

    def in_front_of(self, url):
        return url.replace(f":{self.postgres.port}/", f":{self.port}/")


class Nginx(Server):
    """Ends TLS in front of a port. It calls from 127.0.0.2, which uvicorn takes for another machine."""

    def __init__(self, folder, upstream_port):
        self.program, self.folder, self.port = find_program("nginx"), folder, free_port()
        self.url = f"https://127.0.0.1:{self.port}"
        self.certificate, key = certificate(folder, "IP:127.0.0.1")
        kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        (folder / "nginx.conf").write_text(f"""
            daemon off; master_process off; pid nginx.pid; events {{}}
            http {{
                access_log off; {" ".join(f"{kind}_temp_path {kind};" for kind in kinds)}
                upstream api {{ server 127.0.0.1:{upstream_port}; keepalive 4; }}
                server {{
                    listen 127.0.0.1:{self.port} ssl;
                    ssl_certificate {self.certificate}; ssl_certificate_key {key};
                    location / {{
                        proxy_pass http://api; proxy_bind 127.0.0.2; proxy_http_version 1.1;
                        proxy_set_header Connection "";
                        proxy_set_header Host $http_host;
                        proxy_set_header X-Forwarded-Proto $scheme;
                    }}
                }}
            }}""")

    def start(self):
        command = [self.program, "-p", self.folder, "-c", "nginx.conf", "-e", "stderr"]
        self._launch(command, lambda: connect_to(self.port), OSError)
