"""The node: one event loop that ties the parts together, and ends if any of them does.

Redis -> intake -> lifecycle -> station -> model process -> outbox -> Redis
"""

import asyncio
import math
import time
from collections import deque
from collections.abc import Callable, Coroutine, Iterable
from contextlib import suppress
from functools import partial
from typing import Any

import structlog
from pydantic_core import to_json
from redis import ResponseError

from config.settings import Settings
from worker.celery.canvas import Canvas
from worker.celery.events import Events
from worker.celery.revocation import reason_to_stop
from worker.node.budget import Budget
from worker.node.context import Context, until_set
from worker.node.cores import Cores
from worker.node.directory import Directory
from worker.node.intake import Intake
from worker.node.job import Job, NotHere, State
from worker.node.lifecycle import Lifecycle
from worker.node.outbox import MOST_UNSETTLED, Outbox
from worker.node.process import ModelProcess, StartProcess
from worker.node.stations.base import Station
from worker.node.threads import Threads
from worker.node.tracing import Tracer
from worker.node.trials import Trials
from worker.node.watchdog import Watchdog
from worker.queue.checks import redis_risks, rehearse
from worker.queue.keys import Line
from worker.queue.offers import Offers
from worker.queue.store import Store

_TICK = 0.2
_LEAST_PATIENCE = 5
log = structlog.get_logger()


class Engine:
    """Made and run on one event loop. Other threads may call what only reads, such as `held`."""

    def __init__(
        self,
        name: str,
        settings: Settings,
        runtime: str,
        queues: Callable[[], Iterable[str]],
        store: Store,
        canvas: Canvas,
        events: Events,
        start_process: StartProcess = ModelProcess,
        threads: Callable[[str, int], Threads] = Threads,
        tracer: Tracer | None = None,
    ) -> None:
        self._name, self._settings, self._runtime, self._queues = name, settings, runtime, queues
        self._store, self._events = store, events
        self._loop, self._started = asyncio.get_running_loop(), time.time()
        self._news, self._scheduled, self._stopping = (asyncio.Event() for _ in range(3))
        self._context = context = Context(
            settings,
            self._loop.time,
            self._spawn,
            start_process,
            threads("encoders", 4),
            threads("loaders", 2),
            self._on_room,
            self._news.set,
            tracer,
            Budget(settings.coreml_memory_mb),
        )
        self._cores = Cores(runtime, settings.threads)
        self._offers = Offers(store, name, self._started, settings.model_wait_seconds)
        self._directory = Directory(context, canvas, self._cores, self._offers)
        self._outbox = Outbox(context, store, canvas, events, self._cores.is_busy)
        self._trials = Trials(context, self._renew, self._runs_jobs_of_ours)
        self._lifecycle = Lifecycle(
            name,
            context,
            store,
            self._directory,
            self._outbox,
            self._trials,
            events,
            self._scheduled.set,
        )
        self._watchdog = Watchdog(max(settings.lease_seconds, _LEAST_PATIENCE), context.now())
        self._intakes: list[Intake] = []
        self._tasks: set[asyncio.Task[None]] = set()
        self._end: asyncio.Future[None] = self._loop.create_future()
        self._renewing = asyncio.Lock()
        self._drain_ends = math.inf
        self._renewed = -math.inf
        self._lengths: dict[Line, int] = {}
        self._room_is_due = False
        self._finished: deque[tuple[float, int]] = deque(maxlen=10)

    async def run(self) -> None:
        """Work until `stop`. An error in any part ends the node, whose jobs then run elsewhere."""
        self._loop.set_exception_handler(self._on_callback_error)
        self._spawn(self._serve())
        try:
            await self._end
        finally:
            while self._tasks:
                for task in self._tasks:
                    task.cancel()
                await asyncio.wait(self._tasks, timeout=0.1)
            for station in self._directory.all:
                station.close()
            for job in self._outbox.held.values():
                job.on_ending = None  # it goes back, whatever a thread still finds
        with suppress(TimeoutError, ResponseError):
            async with asyncio.timeout(2):
                await self._store.leave()
                await self._events.flush()
        if self._context.tracer:
            self._context.tracer.close()
        log.info("node.stopped", handed_back=len(self._outbox.held))

    def stop(self, drain_seconds: float) -> None:
        self._drain_ends = min(self._drain_ends, self._loop.time() + drain_seconds)
        self._lifecycle.is_closed = True
        self._stopping.set()

    def held(self) -> list[Job]:
        return list(self._outbox.held.copy().values())

    def stations(self) -> list[Station]:
        return self._directory.all

    def unhealthy(self) -> str | None:
        return self._watchdog.fault(self._loop.time())

    def unready(self) -> str | None:
        if self._stopping.is_set():
            return "shutting down"
        for what, cause in self._store.outages.refusals.copy().items():
            if not what.startswith("the queue"):
                return f"Redis refuses {what}: {cause}"
        if not self._redis_answers():
            return "Redis does not answer"
        cold = [f"{each.family} {each.name}" for each in self._directory.awaited if not each.ready]
        return f"not loaded: {', '.join(cold)}" if cold else None

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = self._loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._on_task_done)
        return task

    def _on_task_done(self, task: asyncio.Task[None]) -> None:
        self._tasks.remove(task)
        if not task.cancelled() and (error := task.exception()):
            self._fail(error)

    def _on_callback_error(self, _: object, details: dict[str, Any]) -> None:
        """asyncio would only log it, and the jobs concerned would stay leased for ever."""
        if "handle" in details and "exception" in details:
            self._fail(details["exception"])

    def _fail(self, error: BaseException) -> None:
        if not self._end.done():
            self._end.set_exception(error)

    async def _serve(self) -> None:
        self._spawn(self._tick())
        self._spawn(self._start())
        await self._stopping.wait()
        await self._drain()
        if not self._end.done():
            self._end.set_result(None)

    async def _start(self) -> None:
        """A node claims nothing until it has seen that Redis would let it finish."""
        await self._store.outages.insist("this node's scripts", partial(rehearse, self._store))
        await self._renew()
        self._spawn(self._keep_lease())
        self._spawn(self._outbox.run())
        self._spawn(self._promote())
        self._spawn(self._lifecycle.follow_cancellations())
        self._spawn(self._events.run())
        self._spawn(self._follow_queues())
        address = str(self._settings.address)
        log.info("node.ready", node=self._name, redis=address, runtime=self._runtime)
        for risk in await redis_risks(self._store):
            log.warning("redis.risk", risk=risk)

    async def _tick(self) -> None:
        while True:
            now = self._loop.time()
            for job in self._outbox.held.values():
                if job.is_open and (reason := reason_to_stop(job, now)):
                    job.interrupt(reason)
            for station in self._directory.all:
                station.tick()
            self._watchdog.look(self._progress(), now)
            await asyncio.sleep(_TICK)

    def _progress(self) -> dict[str, int | None]:
        progress = {f"{each.family} {each.name}": each.progress() for each in self._directory.all}
        if self._store.outages.last < time.monotonic() - 10:  # a restart would not end an outage
            progress["the outbox"] = self._outbox.progress()
            if not self._trials.in_session:
                for intake in self._intakes:
                    length = self._lengths.get(intake.line, 0)
                    progress[f"the queue {intake.line}"] = intake.progress(length)
        return progress

    async def _follow_queues(self) -> None:
        while True:
            queues = set(self._queues())
            for intake in self._intakes:
                if intake.line.queue not in queues:
                    intake.stop()
            self._intakes = [each for each in self._intakes if each.line.queue in queues]
            for queue in sorted(queues - {each.line.queue for each in self._intakes}):
                self._listen(queue)
            await asyncio.sleep(_TICK)

    def _listen(self, queue: str) -> None:
        intakes: list[Intake] = []
        parts = self._context, self._store, self._directory, self._lifecycle
        for line in self._store.keys.lines(queue):
            intakes.append(Intake(line, intakes.copy(), *parts, self._is_paused))
            self._spawn(intakes[-1].run())
        self._intakes += intakes

    async def _promote(self) -> None:
        while True:
            due = await self._store.outages.insist("the schedule", self._store.promote)
            # At most a second at a time: other nodes schedule jobs too.
            await until_set(self._scheduled, 1 if due is None else min(due - time.time(), 1))

    async def _keep_lease(self) -> None:
        while True:
            await until_set(self._news, min(self._settings.lease_seconds / 6, 1))
            await self._renew()

    async def _renew(self) -> None:
        async with self._renewing:  # in order, so that an old trial note cannot land last
            watched = self._lines()
            outages = self._store.outages
            renewal = await outages.insist(
                "the lease", lambda: self._store.renew(watched, self._report(), self._trials.note())
            )
        if renewal.was_unknown or outages.last > self._renewed:
            self._offers.gather()
        self._renewed = time.monotonic()
        self._lengths = dict(zip(watched, renewal.lengths, strict=True))
        if renewal.recovered:
            log.warning("jobs.recovered", count=renewal.recovered)

    def _lines(self) -> list[Line]:
        return [line for queue in sorted(self._queues()) for line in self._store.keys.lines(queue)]

    def _redis_answers(self) -> bool:
        return self._store.outages.last < self._renewed > time.monotonic() - 3

    async def _drain(self) -> None:
        """Hand back at once what has not started, and give the rest a while to finish."""
        held = self._outbox.held.values()
        log.info("node.draining", held=len(held))
        while held and self._loop.time() < self._drain_ends:
            for job in held:
                if job.state is State.CLAIMED:
                    job.interrupt(NotHere())
            await asyncio.sleep(0.02)

    def _is_paused(self) -> bool:
        return (
            self._stopping.is_set()
            or self._trials.in_session
            or self._outbox.unsettled > MOST_UNSETTLED
        )

    def _runs_jobs_of_ours(self) -> bool:
        """Guests do not count: one may be waiting for a job of ours."""
        held = self._outbox.held.values()
        return any(job.state is State.RUNNING and job.arguments is not None for job in held)

    def _on_room(self) -> None:
        """After the jobs that ended together have all made room."""
        if not self._room_is_due:
            self._room_is_due = True
            self._loop.call_soon(self._offer_room)

    def _offer_room(self) -> None:
        self._room_is_due = False
        for intake in self._intakes:
            intake.on_room()

    def _report(self) -> bytes:
        now, finished = self._loop.time(), self._outbox.finished
        self._finished.append((now, finished))
        since, before = self._finished[0]
        return to_json(
            {
                "name": self._name,
                "started": self._started,
                "time": time.time(),
                "queues": sorted(self._queues()),
                "lists": [line.key for line in self._lines()],
                "results": self._store.keys.layout.results_place,
                "runtime": self._runtime,
                "seed": self._settings.seed,
                **self._directory.report(),
                "refusals": self._store.outages.refusals,
                "jobs_per_second": round((finished - before) / max(now - since, 1), 1),
                "finished": finished,
            }
        )
