"""Celery's task events and counts, for Flower, `celery events` and `celery inspect stats`."""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from celery.worker import state

from tasks import KINDS
from worker.node.job import Job
from worker.node.outcomes import Outcome
from worker.node.threads import Threads
from worker.queue.outages import REDIS_TROUBLE

_MOST_WAITING = 100_000  # events are a courtesy: older ones are dropped


class Events:
    def __init__(self, app: Any, hostname: str, wanted: Callable[[], bool]) -> None:
        self._app, self._hostname, self._wanted = app, hostname, wanted
        self._on = wanted()
        self._waiting: deque[tuple[str, dict[str, Any]]] = deque(maxlen=_MOST_WAITING)
        self._thread = Threads("events", 1)

    def received(self, job: Job) -> None:
        if self._on:
            headers = job.message.headers
            copied = {key: headers.get(key) for key in ("root_id", "parent_id", "eta", "expires")}
            shown = {key: headers.get(f"{key}repr", "") for key in ("args", "kwargs")}
            retries = headers.get("retries", 0)
            self._add("received", job, name=job.message.task, retries=retries, **copied, **shown)

    def started(self, job: Job) -> None:
        if self._on:
            self._add("started", job)

    def finished(self, job: Job, outcome: Outcome, now: float) -> None:
        if job.message.task in KINDS:
            state.total_count[job.message.task] += 1
            state.all_total_count[0] += 1
        if not self._on or not job.message.id:
            return
        if outcome.status == "SUCCESS":
            self._add("succeeded", job, result="", runtime=now - (job.started or now))
        elif outcome.status == "REVOKED":
            expired = outcome.error_text == "expired"
            self._add("revoked", job, terminated=bool(job.started), signum=None, expired=expired)
        elif outcome.status == "FAILURE":
            error = f"{outcome.error_type.__name__}({outcome.error_text!r})"
            self._add("failed", job, exception=error, traceback=None)

    async def run(self) -> None:
        while True:
            await asyncio.sleep(0.1)
            self._on = self._wanted()
            await self.flush()

    async def flush(self) -> None:
        if self._waiting:
            with suppress(*REDIS_TROUBLE):
                await self._thread.run(self._send)

    def _add(self, what: str, job: Job, **fields: Any) -> None:
        self._waiting.append(
            (f"task-{what}", fields | {"uuid": job.message.id, "timestamp": time.time()})
        )

    def _send(self) -> None:
        with self._app.pool.acquire(block=True) as connection:
            dispatcher = self._app.events.Dispatcher(
                connection,
                self._hostname,
                buffer_while_offline=False,
                buffer_group=["task"],
                buffer_limit=500,
            )
            for _ in range(len(self._waiting)):
                kind, fields = self._waiting.popleft()
                dispatcher.send(kind, **fields)
            dispatcher.flush()
