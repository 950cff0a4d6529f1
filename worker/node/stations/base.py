"""What stations share: a line of waiting jobs, and loading on demand."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any, TypeVar

import structlog

from bucketline.errors import ModelUnavailable
from config.names import DEFAULT, TOY
from config.settings import Settings
from worker.celery.events import Events
from worker.celery.revocation import reason_to_stop
from worker.node.job import HEAVY_BYTES, Job
from worker.node.outbox import Outbox
from worker.node.threads import Threads
from worker.node.trials import Trials

T = TypeVar("T")
_LOAD_PAUSES = (0, 0.5, 1)
_PRELOAD_PAUSE = 30
_MOST_HEAVY = 4  # large jobs being prepared; more wait in line, and hold up those behind them
# While a model loads, this many of its jobs are set aside, so that others can be reached.
_MOST_ASIDE, _MOST_ASIDE_BYTES = 256, 32 * 2**20
log = structlog.get_logger()


@dataclass(frozen=True)
class Context:
    """The parts of the node that a station works with."""

    settings: Settings
    outbox: Outbox
    events: Events
    trials: Trials
    heavy: Threads
    loaders: Threads
    spawn: Callable[[Coroutine[Any, Any, None]], object]
    on_room: Callable[[], None]  # a station's line has emptied


class Station(ABC):
    def __init__(self, context: Context, family: str, name: str, source: str) -> None:
        self.context, self.family, self.name, self.source = context, family, name, source
        self.waiting: deque[Job] = deque()
        self.ready = self.loading = self.preloaded = self.failed = False
        self._next_preload = 0.0
        self._heavy = 0

    @abstractmethod
    async def load(self) -> None:
        """Raise `ModelUnavailable` if another try would not help."""

    @abstractmethod
    def start(self, job: Job) -> None: ...

    @property
    def running(self) -> int:
        return self._heavy

    def has_room_for(self, job: Job) -> bool:
        return self._heavy < _MOST_HEAVY or job.size < HEAVY_BYTES

    def offer(self, job: Job) -> None:
        self.waiting.append(job)
        self.pump()

    def pump(self) -> None:
        """Start the waiting jobs that there is room for."""
        if not self.waiting:
            return
        if not self.ready:
            self._load_soon()
            return
        context, waiting = self.context, self.waiting
        while waiting and context.trials.allows(waiting[0]) and self.has_room_for(waiting[0]):
            job = waiting.popleft()
            if job.state == "done" or context.trials.detains(job, self.put_first):
                continue
            if reason := reason_to_stop(job):
                context.outbox.fail(job, reason)
                continue
            if not job.started:
                context.events.started(job)
            job.state, job.started = "running", time.monotonic()
            self.start(job)
        if not waiting:
            context.on_room()

    def backlog(self, queue: str) -> set[str]:
        """The tasks that this station wants no more of from a queue."""
        if not self.waiting:
            return set()
        if (
            not self.ready
            and len(self.waiting) < _MOST_ASIDE
            and sum(job.size for job in self.waiting) < _MOST_ASIDE_BYTES
        ):
            return set()
        return next(({job.message.task} for job in self.waiting if job.queue == queue), set())

    def give_up(self, waited_since: float) -> list[Job]:
        """Take out the jobs that have waited too long. Those under suspicion keep their record."""
        stale = [
            job
            for job in self.waiting
            if job.since < waited_since and not (job.alone or job.deaths)
        ]
        if stale:
            gone = set(stale)
            self.waiting = deque(job for job in self.waiting if job not in gone)
        return [job for job in stale if job.state != "done"]

    def tick(self) -> None:
        if self.preloaded and not self.ready and time.monotonic() > self._next_preload:
            self._load_soon()
        self.pump()

    def close(self) -> None:
        self.ready = self.preloaded = False

    def report(self) -> dict[str, Any]:
        state = (
            "ready"
            if self.ready
            else "loading"
            if self.loading
            else "failed"
            if self.failed
            else "idle"
        )
        return {"family": self.family, "name": self.name, "source": self.source, "state": state}

    def compute(self, job: Job, work: Callable[[], T], then: Callable[[T], None]) -> None:
        """Do a job's Python work, on a thread if it is large. An error fails that job alone."""

        def conclude(result: Callable[[], T]) -> None:
            try:
                then(result())
            except Exception as error:
                self.context.outbox.fail(job, error)

        def on_done(future: asyncio.Future[T]) -> None:
            self._heavy -= 1
            conclude(future.result)
            self.pump()

        if job.size < HEAVY_BYTES:
            conclude(work)
        else:
            self._heavy += 1
            self.context.heavy.run(work).add_done_callback(on_done)

    def put_first(self, job: Job) -> None:
        job.state = "waiting" if job.state == "running" else job.state
        self.waiting.appendleft(job)
        self.pump()

    def _load_soon(self) -> None:
        if not self.loading:
            self.loading = True
            self.context.spawn(self._load_with_retries())

    async def _load_with_retries(self) -> None:
        named, started = log.bind(family=self.family, model=self.name), time.monotonic()
        named.info("model.loading", source=self.source)
        for pause in _LOAD_PAUSES:
            await asyncio.sleep(pause)
            try:
                async with asyncio.timeout(self.context.settings.load_timeout_seconds):
                    await self.load()
            except Exception as error:
                reason = str(error) or "it took too long (BUCKETLINE_LOAD_TIMEOUT_SECONDS)"
                if isinstance(error, ModelUnavailable):
                    break
            else:
                self.ready, self.loading, self.failed = True, False, False
                log.info(
                    "model.ready", seconds=round(time.monotonic() - started, 2), **self.report()
                )
                self.pump()
                return
        self.loading, self.failed = False, True
        self._next_preload = time.monotonic() + _PRELOAD_PAUSE
        named.error("model.unavailable", reason=reason)
        while self.waiting:
            self.context.outbox.fail(self.waiting.popleft(), self.unavailable(reason))
        self.context.on_room()

    def unavailable(self, reason: object) -> ModelUnavailable:
        setting = (
            "built in" if self.name == self.source == TOY else _setting_of(self.family, self.name)
        )
        return ModelUnavailable(
            f"cannot load the {self.family} {self.source} ({setting}): {reason}"
        )


def _setting_of(family: str, name: str) -> str:
    """Where a model or bank is configured."""
    if name != DEFAULT:
        return f"{family}s.{name} in the settings file"
    return "BUCKETLINE_PROMPT_BANK" if family == "bank" else f"BUCKETLINE_{family.upper()}"
