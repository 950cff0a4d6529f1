"""From a claimed message to a station: read, validate, wait for its time, and skip duplicates."""

import asyncio
import heapq
import itertools
import time
from collections.abc import Awaitable, Callable, Container

from bucketline.errors import InferenceFailed, JobTooLarge, quoted
from tasks import KINDS
from worker.celery.messages import Unreadable
from worker.node import metrics
from worker.node.directory import Directory
from worker.node.job import Job
from worker.node.outcomes import Outcome
from worker.node.stations.base import Context
from worker.node.trials import MOST_STRIKES, SUSPECT_DEATHS
from worker.queue.store import Store

_SLICE = 0.001  # how long to work before the models' answers are looked at
_MOST_DUE = 256


class Admission:
    def __init__(
        self,
        context: Context,
        store: Store,
        directory: Directory,
        registered: Container[str],
        renew: Callable[[], Awaitable[None]],
    ) -> None:
        self._context, self._store, self._directory = context, store, directory
        self._registered, self._renew = registered, renew
        self._later: list[tuple[float, int, Job]] = []
        self._order = itertools.count()
        self._wake = asyncio.Event()
        self._slice_ends = 0.0

    async def receive(self, claimed: list[tuple[Job, bytes]]) -> None:
        due, self._slice_ends = [], time.monotonic() + _SLICE
        for job, raw in claimed:
            if job.deaths:
                metrics.REDELIVERIES.inc()
            if job.deaths < SUSPECT_DEATHS:
                self._read(job, raw)
            else:
                async with self._context.trials.watch(job, self._renew):
                    self._read(job, raw)
            if job.state == "done":
                continue
            self._context.events.received(job)
            if (eta := job.message.eta) and eta > time.time():
                self._put_off(job, eta)
            else:
                due.append(job)
            if time.monotonic() > self._slice_ends:
                await self._next_slice()
        await self._admit(due)

    async def run_scheduled(self) -> None:
        """Admit the jobs that were put off, as their time comes."""
        later = self._later
        while True:
            self._wake.clear()
            due: list[Job] = []
            while later and later[0][0] <= time.time() and len(due) < _MOST_DUE:
                due.append(heapq.heappop(later)[2])
            if due := [job for job in due if job.state != "done"]:
                for job in due:
                    job.state, job.since = "waiting", time.monotonic()
                await self._admit(due)
                continue
            # At most a second at a time: the wall clock may be set meanwhile.
            pause = min(later[0][0] - time.time(), 1) if later else 1
            timer = asyncio.get_running_loop().call_later(pause, self._wake.set)
            await self._wake.wait()
            timer.cancel()

    def _read(self, job: Job, raw: bytes) -> None:
        message, settings = job.message, self._context.settings
        try:
            if job.strikes >= MOST_STRIKES:
                message.read_ends(raw)
                raise InferenceFailed(f"run alone, the job killed its worker {job.strikes} times")
            if job.size > settings.max_message_bytes:
                message.read_ends(raw)
                settings.require("max_message_bytes", job.size, "bytes in the message")
            message.read(raw, settings)
            if message.task not in self._registered:
                raise Unreadable(f"task: {quoted(message.task)} is not one of {', '.join(KINDS)}")
        except JobTooLarge as error:
            # With no id there is nobody to tell, so the message is kept.
            self._context.outbox.fail(job, error if message.id else Unreadable(str(error)))
        except Exception as error:
            self._context.outbox.fail(job, error)

    async def _admit(self, jobs: list[Job]) -> None:
        refused = await self._store.admit(jobs) if jobs else {}
        self._slice_ends = time.monotonic() + _SLICE
        for position, job in enumerate(jobs):
            if job.state == "done":  # revoked or handed back meanwhile
                continue
            if (verdict := refused.get(position)) is None:
                self._route(job)
            elif verdict == b"BUSY":
                self._put_off(job, time.time() + 0.25)
            else:
                self._context.outbox.finish(job, Outcome(verdict.decode(), stored=True))
            if time.monotonic() > self._slice_ends:
                await self._next_slice()

    def _route(self, job: Job) -> None:
        message = job.message
        try:
            if kind := KINDS.get(message.task):
                job.arguments = kind.job.parse(message.args, message.kwargs)
                job.arguments.check(self._context.settings)
            station = self._directory.station_for(job)
        except Exception as error:
            self._context.outbox.fail(job, error)
        else:
            station.offer(job)

    def _put_off(self, job: Job, until: float) -> None:
        job.state = "scheduled"
        heapq.heappush(self._later, (until, next(self._order), job))
        if self._later[0][2] is job:
            self._wake.set()

    async def _next_slice(self) -> None:
        await asyncio.sleep(0)
        self._slice_ends = time.monotonic() + _SLICE
