"""Redis servers and worker processes on loopback, for the benchmarks and the tests."""

import json
import os
import signal
import subprocess
import sys
import time
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import psutil

from bucketline import wire
from bucketline.address import Address
from worker.cli.private import fakeredis_command, free_port, wait_for_redis

type Job = Mapping[str, Any]  # {"task": ..., "kwargs": ...}
WORKER = (sys.executable, "-m", "celery", "-A", "worker", "worker")
COMMAND = str(Path(sys.executable).with_name("bucketline"))


def until[T](condition: Callable[[], T], seconds: float = 90, pause: float = 0.02) -> T:
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"still false after {seconds} s: {condition}")
        time.sleep(pause)
    return value


def message(job: Job, job_id: str, queue: str = "celery") -> bytes:
    return wire.message(job["task"], job_id, json.dumps(job["kwargs"]).encode(), queue)


class Server:
    """A Redis. `program` is a server's name or path, or `fakeredis`. `{port}` is filled in."""

    def __init__(
        self,
        folder: Path,
        *options: str,
        program: str = "redis-server",
        url: str = "redis://127.0.0.1:{port}/0",
    ) -> None:
        self.port, self._folder = free_port(), folder
        self.url = url.format(port=self.port)
        self.client: Any = Address.parse(self.url).connect()
        self._command = (
            fakeredis_command(self.port)
            if program == "fakeredis"
            else [program, "--bind", "127.0.0.1", "--port", str(self.port), "--save", ""]
            + [option.format(port=self.port) for option in options]
        )

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()

    def start(self) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        quiet = subprocess.DEVNULL
        self.process = subprocess.Popen(self._command, cwd=self._folder, stdout=quiet, stderr=quiet)
        wait_for_redis(self.url, self.process)

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def push(self, jobs: Iterable[Job], queue: str = "celery") -> list[str]:
        sent = {str(uuid.uuid4()): job for job in jobs}
        self.client.lpush(queue, *(message(job, job_id, queue) for job_id, job in sent.items()))
        return list(sent)

    def state(self, job_id: str) -> dict[str, Any] | None:
        return wire.finished_state(self.client.get(wire.RESULT_PREFIX + job_id))

    def wait(self, ids: Sequence[str], seconds: float = 90, pause: float = 0.01) -> None:
        for start in range(0, len(ids), 100):
            keys = [wire.RESULT_PREFIX + job_id for job_id in ids[start : start + 100]]
            until(lambda keys=keys: self.client.exists(*keys) == len(keys), seconds, pause)

    def states(self, ids: Sequence[str], seconds: float = 90) -> list[dict[str, Any]]:
        """Waits until each id has one."""
        self.wait(ids, seconds)
        return list(map(json.loads, self.client.mget([wire.RESULT_PREFIX + each for each in ids])))

    def run(self, jobs: Iterable[Job], queue: str = "celery") -> list[dict[str, Any]]:
        return self.states(self.push(jobs, queue), 600)

    def leased(self) -> int:
        return sum(map(self.client.hlen, self.client.keys("bucketline:held:*")))


class Process:
    """A command of ours, with its log. `settings` are without their prefix."""

    def __init__(
        self,
        command: Sequence[str],
        url: str,
        log_path: Path,
        env: Mapping[str, str] | None,
        settings: Mapping[str, object],
    ) -> None:
        self.log = log_path
        named = {f"BUCKETLINE_{name.upper()}": str(value) for name, value in settings.items()}
        with self.log.open("wb") as log:
            self.process = subprocess.Popen(
                command,
                env={**os.environ, "BUCKETLINE_REDIS_URL": url, **named, **(env or {})},
                cwd=self.log.parent,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()

    def kill(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def children(self) -> list[psutil.Process]:
        return psutil.Process(self.process.pid).children(recursive=True)

    def megabytes(self) -> float:
        processes = [psutil.Process(self.process.pid), *self.children()]
        return sum(process.memory_info().rss for process in processes) / 2**20

    def events(self, name: str) -> list[dict[str, Any]]:
        lines = self.log.read_text().splitlines(keepends=True)
        logged = [json.loads(line) for line in lines if line[0] == "{" and line[-1] == "\n"]
        return [event for event in logged if event["event"] == name]


class Node(Process):
    """A worker. Keyword arguments are settings."""

    def __init__(
        self,
        url: str,
        folder: Path,
        *flags: str,
        command: Sequence[str] = WORKER,
        env: Mapping[str, str] | None = None,
        **settings: object,
    ) -> None:
        stem = f"node-{uuid.uuid4().hex[:8]}"
        self.name = f"{stem}@localhost"
        super().__init__(
            [*command, "-n", self.name, *flags], url, folder / f"{stem}.log", env, settings
        )


class Gateway(Process):
    """A gateway on a free port. Entering waits until it listens."""

    def __init__(
        self,
        url: str,
        folder: Path,
        *flags: str,
        program: str = COMMAND,
        env: Mapping[str, str] | None = None,
        **settings: object,
    ) -> None:
        log_path = folder / f"gateway-{uuid.uuid4().hex[:8]}.log"
        super().__init__([program, "gateway", "--port", "0", *flags], url, log_path, env, settings)

    def __enter__(self) -> Self:
        until(lambda: self.events("gateway.ready") or self.process.poll() is not None)
        if not (ready := self.events("gateway.ready")):
            raise RuntimeError(self.log.read_text())
        self.port = ready[0]["port"]
        self.url = f"http://127.0.0.1:{self.port}"
        return self
