"""The one place where jobs are settled."""

import asyncio
import time
import traceback
from collections.abc import Callable
from functools import partial
from typing import Any

import structlog
from celery.exceptions import TaskRevokedError, TimeLimitExceeded
from celery.worker import state

from bucketline.errors import BucketlineError, InferenceFailed
from tasks import KINDS
from worker.celery.canvas import Canvas
from worker.celery.events import Events
from worker.celery.messages import Unreadable
from worker.node import metrics
from worker.node.job import Job
from worker.node.outcomes import Outcome
from worker.node.threads import Threads
from worker.queue.store import Store

MOST_UNSETTLED = 2048  # past this, the node claims no more
_MOST_AT_ONCE = 512
_LINGER = 0.01
log = structlog.get_logger()


class Outbox:
    def __init__(
        self, store: Store, canvas: Canvas, events: Events, busy: Callable[[], bool]
    ) -> None:
        self.finished = 0
        self.unsettled = 0
        self._store, self._canvas, self._events, self._busy = store, canvas, events, busy
        self._threads = Threads("canvas", 4)
        self._ready: list[tuple[Job, bytes, bytes]] = []
        self._wake = asyncio.Event()

    def succeed(self, job: Job, result: Any) -> None:
        self.finish(job, Outcome("SUCCESS", result))

    def fail(self, job: Job, error: BaseException) -> None:
        if not isinstance(error, BucketlineError | TaskRevokedError | TimeLimitExceeded):
            name = _log_bug(job, error)
            error = InferenceFailed(f"the worker met an unexpected {name}; its log says where")
        self.finish(job, Outcome.of(error))

    def finish(self, job: Job, outcome: Outcome, follow: bool = True) -> None:
        """End a job, unless it has ended. `follow` is off if Celery has run its canvas itself."""
        if job.state == "done":
            return
        message = job.message
        follow = follow and bool(message.canvas and message.id)
        result = b"" if follow else outcome.result(message)
        job.state = "done"
        self.finished += 1
        self.unsettled += 1
        if message.task in KINDS:
            state.total_count[message.task] += 1  # for `celery inspect stats`
            state.all_total_count[0] += 1
        metrics.count_job(message.task, outcome)
        self._events.finished(job, outcome, time.monotonic())
        if outcome.status == "FAILURE" and not outcome.stored:
            # The error's text may quote the job, so only its type is logged.
            log.warning("job.failed", id=message.id, error=outcome.error_type.__name__)
        if follow:
            following = self._threads.run(self._canvas.follow, message, outcome)
            following.add_done_callback(partial(self._followed, job, outcome))
        else:
            self._queue(job, result, outcome.dead_letter(job))

    async def run(self) -> None:
        while True:
            await self._wake.wait()
            self._wake.clear()
            while self._ready:
                settled, self._ready = self._ready[:_MOST_AT_ONCE], self._ready[_MOST_AT_ONCE:]
                await self._store.settle(settled)
                self.unsettled -= len(settled)
                if len(settled) > 1 and self._busy() and len(self._ready) < _MOST_AT_ONCE:
                    await asyncio.sleep(_LINGER)  # more results are coming: share the trip

    def _followed(self, job: Job, outcome: Outcome, following: asyncio.Future[None]) -> None:
        if error := following.exception():
            name = _log_bug(job, error)
            broken = Outcome.of(Unreadable(f"its callbacks, chain or chord cannot be run ({name})"))
            self._queue(job, broken.result(job.message), broken.dead_letter(job))
        else:
            self._queue(job, b"", outcome.dead_letter(job))

    def _queue(self, job: Job, result: bytes, why: bytes) -> None:
        self._ready.append((job, result, why))
        self._wake.set()


def _log_bug(job: Job, error: BaseException) -> str:
    name, where = type(error).__name__, "".join(traceback.format_tb(error.__traceback__))
    log.error("job.error", id=job.message.id, error=name, where=where)
    return name
