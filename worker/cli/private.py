"""A Redis and a worker of one's own, for as long as a `with` block lasts."""

import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import redis

from bucketline.address import Address
from bucketline.errors import BucketlineError

_FAKEREDIS = """
import sys, fakeredis
server = fakeredis.TcpFakeServer(("127.0.0.1", int(sys.argv[1])))
server.daemon_threads = True
server.serve_forever()
"""


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def fakeredis_command(port: int) -> list[str]:
    return [sys.executable, "-c", _FAKEREDIS, str(port)]


def wait_for_redis(url: str, server: subprocess.Popen[bytes]) -> None:
    with Address.parse(url).connect() as client:
        deadline = time.monotonic() + 30
        while server.poll() is None and time.monotonic() < deadline:
            with suppress(redis.ConnectionError):
                client.ping()
                return
            time.sleep(0.02)
    raise BucketlineError("the private Redis did not start")


@contextmanager
def child(command: Sequence[str], **options: Any) -> Iterator[subprocess.Popen[bytes]]:
    process = subprocess.Popen(command, stdin=subprocess.DEVNULL, **options)
    try:
        yield process
    finally:
        process.kill()  # nothing it holds is wanted any more
        process.wait()


@contextmanager
def private_redis() -> Iterator[str]:
    """`redis-server` if it is installed, else fakeredis. Yields its URL."""
    port = free_port()
    with tempfile.TemporaryDirectory() as folder:
        if server := shutil.which("redis-server") or shutil.which("valkey-server"):
            password, settings = secrets.token_hex(16), Path(folder, "redis.conf")
            settings.write_text(f'bind 127.0.0.1\nport {port}\nsave ""\nrequirepass {password}\n')
            command, url = [server, str(settings)], f"redis://:{password}@127.0.0.1:{port}/0"
        else:
            command, url = fakeredis_command(port), f"redis://127.0.0.1:{port}/0"
        with child(
            command, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        ) as process:
            wait_for_redis(url, process)
            yield url


@contextmanager
def private_worker(url: str) -> Iterator[subprocess.Popen[bytes]]:
    """A worker with this process's settings, whose log is the process's `stdout`."""
    dropped = ("CELERY_BROKER_URL", "CELERY_RESULT_BACKEND")
    environment = {name: value for name, value in os.environ.items() if name not in dropped}
    # Celery looks in the working folder first, where a service may have a `worker` of its own.
    start = "import worker.celery.app as node; node.app.worker_main(['worker'])"
    with child(
        [sys.executable, "-P", "-c", start],
        env=environment
        | {
            "BUCKETLINE_REDIS_URL": url,
            "BUCKETLINE_METRICS_PORT": "0",
            "BUCKETLINE_LOG_LEVEL": "info",
        },
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    ) as process:
        yield process
