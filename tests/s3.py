"""A real S3-compatible server on loopback: SeaweedFS if `weed` is on PATH, otherwise moto's.

Import both fixtures into a test module or a conftest: `from tests.s3 import s3_bucket, s3_server`.
"""

import json
import os
import shutil
import socket
import subprocess
import sys
import threading
import time
import uuid
from contextlib import ExitStack
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import boto3
import pytest
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

KEY, SECRET, REGION, BUCKET = "test-key", "test-secret", "us-east-1", "emserve-tests"


@dataclass
class Bucket:
    url: str  # for EMSERVE_STORAGE_URL
    env: dict  # for processes that a test starts


def free_ports(count):
    with ExitStack() as stack:
        listeners = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in listeners]


def aws_environment(endpoint):
    """With credentials always: a client that has none goes looking for a cloud's metadata service."""
    return {
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_REGION": REGION,
        "AWS_ENDPOINT_URL": endpoint,
    }


def _seaweed_command(folder, port, other_ports):
    credentials = [{"accessKey": KEY, "secretKey": SECRET}]
    identity = {"name": "tests", "credentials": credentials, "actions": ["Admin", "Read", "List", "Write"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    flags = [f"{part}.port{kind}" for part in ("master", "volume", "filer") for kind in ("", ".grpc")]
    return [
        *("weed", "server", "-s3", f"-dir={folder}", f"-s3.config={folder / 's3.json'}", f"-s3.port={port}"),
        *("-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.volumeSizeLimitMB=64", "-volume.max=100"),
        *(f"-{flag}={other}" for flag, other in zip([*flags, "s3.port.grpc"], other_ports, strict=True)),
        *("-s3.port.iceberg=0", "-master.telemetry=false"),
    ]


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    """The server's endpoint, once it has stored an object in BUCKET."""
    folder = tmp_path_factory.mktemp("s3")
    port, *other_ports = free_ports(8)
    if shutil.which("weed"):
        command = _seaweed_command(folder, port, other_ports)
    else:
        command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    endpoint = f"http://127.0.0.1:{port}"
    with (folder / "server.log").open("wb") as log:
        server = subprocess.Popen(command, stdout=log, stderr=log, cwd=folder)
    try:
        _wait_until_writable(endpoint, server, folder / "server.log")
        yield endpoint
    finally:
        server.kill()
        server.wait()


def _wait_until_writable(endpoint, server, log):
    client = boto3.client(
        "s3",
        endpoint_url=endpoint,
        aws_access_key_id=KEY,
        aws_secret_access_key=SECRET,
        region_name=REGION,
        config=Config(retries={"total_max_attempts": 1}, proxies={}),
    )
    deadline, has_bucket = time.monotonic() + 90, False
    while server.poll() is None and time.monotonic() < deadline:
        try:
            has_bucket = has_bucket or client.create_bucket(Bucket=BUCKET)
            # A new SeaweedFS takes one object at once, and holds the next for up to 20 seconds.
            for key in ("first", "second"):
                client.put_object(Bucket=BUCKET, Key=key, Body=bytes(2**20))
            return
        except (BotoCoreError, ClientError):
            time.sleep(0.1)
    pytest.fail(f"The S3 server did not start:\n{log.read_text()[-2000:]}")


def use_endpoint(monkeypatch, endpoint):
    """Replaces whatever AWS settings the developer has, so that no test reaches a real account."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in aws_environment(endpoint).items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def s3_bucket(s3_server, monkeypatch):
    """An empty prefix of its own, with this process's AWS_* variables pointing at the server."""
    use_endpoint(monkeypatch, s3_server)
    return Bucket(f"s3://{BUCKET}/{uuid.uuid4().hex}", aws_environment(s3_server))


class _Refusing(BaseHTTPRequestHandler):
    def answer(self):
        self.rfile.read(int(self.headers.get("content-length", 0)))
        status, code = self.server.answer()
        body = f"<?xml version='1.0'?>\n<Error>\n<Code>{code}</Code></Error>".encode()
        self.send_response(status)
        self.send_header("ETag", '"0"')
        self.send_header("Content-Length", len(body))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    do_GET = do_HEAD = do_PUT = do_POST = answer

    def log_message(self, *_):
        pass


@pytest.fixture
def faulty_s3(monkeypatch):
    """An endpoint that stores nothing. Set `answer` to a function that gives a status and S3's code."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Refusing) as server:
        use_endpoint(monkeypatch, f"http://127.0.0.1:{server.server_port}")
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()
