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
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import redis

from bucketline.address import Address
from bucketline.errors import BucketlineError
from config.environment import CELERY_BACKEND, CELERY_BROKER
from config.settings import PREFIX

_FAKEREDIS = """
import sys, fakeredis
server = fakeredis.TcpFakeServer(("127.0.0.1", int(sys.argv[1])))
server.daemon_threads = True
server.serve_forever()
"""
# Its input closes when this process ends, even by SIGKILL. The others are in its process group.
_JANITOR = """
import os, shutil, signal, sys
sys.stdin.read()
shutil.rmtree(sys.argv[1], ignore_errors=True)
os.killpg(0, signal.SIGKILL)
"""
# Celery looks in the working folder first, where a service may have a `worker` of its own.
_WORKER = "from worker import app; app.worker_main(['worker'])"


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
def private_fleet() -> Iterator[tuple[str, subprocess.Popen[bytes]]]:
    """Yields Redis's URL, and the worker, whose log is its `stdout`."""
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        janitor = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _JANITOR, folder],
            stdin=subprocess.PIPE,
            process_group=0,
        )
        stack.enter_context(janitor)
        command, url = _redis_command(Path(folder))
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        server = stack.enter_context(child(command, cwd=folder, process_group=janitor.pid, **quiet))
        wait_for_redis(url, server)
        worker = child(
            [sys.executable, "-P", "-c", _WORKER],
            env=_worker_environment(url),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            process_group=janitor.pid,
        )
        yield url, stack.enter_context(worker)


def _redis_command(folder: Path) -> tuple[list[str], str]:
    """`redis-server` if it is installed, else fakeredis, with its URL."""
    port = free_port()
    if server := shutil.which("redis-server") or shutil.which("valkey-server"):
        password, settings = secrets.token_hex(16), folder / "redis.conf"
        settings.write_text(f'bind 127.0.0.1\nport {port}\nsave ""\nrequirepass {password}\n')
        return [server, str(settings)], f"redis://:{password}@127.0.0.1:{port}/0"
    return fakeredis_command(port), f"redis://127.0.0.1:{port}/0"


def private_settings(url: str) -> dict[str, Any]:
    """These replace the settings that say where a fleet's keys are."""
    options = dict.fromkeys(("transport_options", "result_transport_options"), "{}")
    return {"redis_url": url, "result_url": url, **options}


def _worker_environment(url: str) -> dict[str, str]:
    """This process's settings. Somebody is watching and no other node will come: no job waits."""
    dropped = CELERY_BROKER, CELERY_BACKEND
    return {
        "BUCKETLINE_MODEL_WAIT_SECONDS": "0",
        **{name: value for name, value in os.environ.items() if name not in dropped},
        **{PREFIX + name.upper(): value for name, value in private_settings(url).items()},
        "BUCKETLINE_METRICS_PORT": "0",
        "BUCKETLINE_LOG_LEVEL": "info",
    }
