"""The one place where jobs leave the node: settled, scheduled or handed back."""

import asyncio
import traceback
from collections.abc import Callable, Sequence
from functools import partial

import structlog
from celery.exceptions import TaskRevokedError, TimeLimitExceeded
from redis import ResponseError

from bucketline.errors import BucketlineError, InferenceFailed
from worker.celery.canvas import Canvas
from worker.celery.events import Events
from worker.celery.messages import Unreadable
from worker.node import metrics
from worker.node.context import Context, until_set
from worker.node.job import Job
from worker.node.outcomes import Outcome
from worker.node.threads import Threads
from worker.queue.keys import Line
from worker.queue.offers import Route
from worker.queue.outages import REFUSAL_PAUSE, cause_of
from worker.queue.store import FOR_CELERY, Settlement, Store

MOST_UNSETTLED = 2048  # past this, the node claims no more
_MOST_AT_ONCE = 512
# Results wait for this share of the time that jobs lately spent on the node, so callers that send
# a job for each result still keep it busy.
_LINGER_SHARE, _LONGEST_LINGER = 1 / 8, 0.05
_STORING = "storing results"
log = structlog.get_logger()


class Outbox:
    def __init__(
        self,
        context: Context,
        store: Store,
        canvas: Canvas,
        events: Events,
        is_busy: Callable[[], bool],
    ) -> None:
        self.held: dict[bytes, Job] = {}
        self.finished = self.unsettled = 0
        self._context, self._store, self._canvas = context, store, canvas
        self._events, self._is_busy = events, is_busy
        self._threads = Threads("canvas", 16)
        self._ready: list[tuple[Job, Settlement]] = []
        self._going_back: list[Job] = []
        self._parts: dict[Job, Outcome] = {}  # of chords, which Redis may leave to Celery
        self._wake = asyncio.Event()
        self._lingering_for: tuple[Line, Route] | None = None

    def hold(self, job: Job) -> None:
        self.held[job.tag] = job

    def note_scheduled(self, job: Job) -> None:
        job.schedule()
        del self.held[job.tag]

    async def hand_back(self, jobs: Sequence[Job]) -> None:
        for job in jobs:
            job.hand_back()
            del self.held[job.tag]
        await self._store.hand_back([(job.tag, job.message.id) for job in jobs])

    def hand_back_soon(self, job: Job) -> None:
        """Jobs that go back together keep their order."""
        self._going_back.append(job)
        self._wake.set()

    def fail(self, job: Job, error: BaseException) -> None:
        if not isinstance(error, BucketlineError | TaskRevokedError | TimeLimitExceeded):
            name = _log_bug(job, error)
            error = InferenceFailed(f"the worker met an unexpected {name}; its log says where")
        self.finish(job, Outcome.of(error))

    def finish(self, job: Job, outcome: Outcome) -> None:
        message = job.message
        if message.canvas and message.id and not outcome.followed:
            settlement = self._canvas.settlement(job, outcome)
        else:
            settlement = outcome.settlement(job)
        job.end()
        self.finished += 1
        self.unsettled += 1
        metrics.count_job(job, outcome, self._context.now())
        self._events.finished(job, outcome, self._context.now())
        if job.span and (tracer := self._context.tracer):
            tracer.end(job, outcome, self._context.now())
        if outcome.status == "FAILURE" and not outcome.stored:
            # The error's text may quote the job, so only its type is logged.
            log.warning("job.failed", id=message.id, error=outcome.error_type.__name__)
        if not settlement:
            self._follow(job, outcome)
            return
        if settlement.part:
            self._parts[job] = outcome
        self._queue(job, settlement)

    def progress(self) -> int | None:
        """A number that must keep changing while there are jobs to settle."""
        return self.finished - self.unsettled if self.unsettled else None

    async def run(self) -> None:
        while True:
            await self._wake.wait()
            self._wake.clear()
            while self._ready or self._going_back:
                going_back, self._going_back = self._going_back, []
                try:
                    await self.hand_back(going_back)
                except ResponseError as error:
                    log.warning("jobs.not_handed_back", cause=cause_of(error))
                batch, self._ready = self._ready[:_MOST_AT_ONCE], self._ready[_MOST_AT_ONCE:]
                if batch:
                    await self._settle(batch)
                    await self._linger(batch)

    async def _settle(self, batch: list[tuple[Job, Settlement]]) -> None:
        try:
            refused = await self._store.settle([settlement for _, settlement in batch])
        except ResponseError as error:
            refused = dict.fromkeys(range(len(batch)), cause_of(error))
        for position, (job, settlement) in enumerate(batch):
            if position not in refused:
                job.settle()
                del self.held[job.tag]
                self._parts.pop(job, None)
                self.unsettled -= 1
            elif refused[position] == FOR_CELERY:
                self._follow(job, self._parts.pop(job))
            else:
                self._store.outages.refused(_STORING, refused[position])
                asyncio.get_running_loop().call_later(REFUSAL_PAUSE, self._queue, job, settlement)
        if not self.unsettled:
            self._store.outages.allowed(_STORING)

    async def _linger(self, settled: list[tuple[Job, Settlement]]) -> None:
        """While a backlog's results are coming, let them share a trip. No other job's waits."""
        last, _ = settled[-1]
        is_backlog = len(settled) > 1 and self._is_busy() and len(self._ready) < _MOST_AT_ONCE
        backlog = last.line, last.route
        if is_backlog and all((job.line, job.route) == backlog for job, _ in self._ready):
            self._lingering_for = backlog
            self._wake.clear()
            seconds = (self._context.now() - last.claimed) * _LINGER_SHARE
            await until_set(self._wake, min(seconds, _LONGEST_LINGER))
            self._lingering_for = None

    def _follow(self, job: Job, outcome: Outcome) -> None:
        following = self._threads.run(self._canvas.follow, job, outcome)
        following.add_done_callback(partial(self._followed, job, outcome))

    def _followed(self, job: Job, outcome: Outcome, following: asyncio.Future[None]) -> None:
        if error := following.exception():
            name = _log_bug(job, error)
            cause = cause_of(error) if isinstance(error, ResponseError) else name
            outcome = Outcome.of(
                Unreadable(f"its callbacks, chain or chord cannot be run ({cause})")
            )
        else:
            outcome.stored = True
        self._queue(job, outcome.settlement(job))

    def _queue(self, job: Job, settlement: Settlement) -> None:
        self._ready.append((job, settlement))
        may_get_company = self.unsettled < len(self.held) and len(self._ready) < _MOST_AT_ONCE
        if (job.line, job.route) != self._lingering_for or not may_get_company:
            self._wake.set()


def _log_bug(job: Job, error: BaseException) -> str:
    name, where = type(error).__name__, "".join(traceback.format_tb(error.__traceback__))
    log.error("job.error", id=job.message.id, error=name, where=where)
    return name
