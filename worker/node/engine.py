"""The node: one event loop that ties the parts together.

Redis -> intake -> admission -> station -> model process -> outbox -> Redis
"""

import asyncio
import itertools
import time
from collections import deque
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

import structlog
from pydantic_core import to_json

from config.settings import Settings
from worker.celery.canvas import Canvas
from worker.celery.events import Events
from worker.celery.revocation import reason_to_stop
from worker.node.cores import Cores
from worker.node.directory import Directory
from worker.node.intake import Intake
from worker.node.lifecycle import Admission
from worker.node.outbox import MOST_UNSETTLED, Outbox
from worker.node.stations.base import Context
from worker.node.stations.pace import HELD_SECONDS
from worker.node.threads import Threads
from worker.node.trials import Trials
from worker.queue.checks import redis_risks
from worker.queue.store import Store

_TICK = 0.2
log = structlog.get_logger()


class Engine:
    def __init__(
        self,
        app: Any,
        hostname: str,
        settings: Settings,
        runtime: str,
        wants_events: Callable[[], bool],
    ) -> None:
        self._app, self._hostname, self._settings, self._runtime = app, hostname, settings, runtime
        self.store = Store(settings)
        self._renew_every = min(settings.lease_seconds / 6, 1)
        self._events = Events(app, hostname, wants_events)
        canvas = Canvas(app, hostname, self.store.outages)
        self._outbox = Outbox(self.store, canvas, self._events, self._is_busy)
        self._trials = Trials(settings.lease_seconds)
        self._loaders = Threads("loaders", 2)
        context = Context(
            settings,
            self._outbox,
            self._events,
            self._trials,
            Threads("encoders", 2),
            self._loaders,
            self._spawn,
            self._on_room,
        )
        self._directory = Directory(context, canvas, Cores(runtime, settings.threads))
        self._stations = self._directory.all
        self._admission = Admission(context, self.store, self._directory, app.tasks, self._renew)
        self._intakes: dict[str, Intake] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._stopping = asyncio.Event()
        self._renewing = asyncio.Lock()
        self._drain_ends = self._no_claims_until = 0.0
        self._ticked, self._renewed = time.monotonic(), float("-inf")
        self._nodes = 1
        self._progress: deque[tuple[float, int]] = deque(maxlen=10)

    async def run(self) -> None:
        """Work until `stop`. An error in any part ends the node, whose jobs then run elsewhere."""
        try:
            async with asyncio.TaskGroup() as self._group:
                asyncio.get_running_loop().set_exception_handler(self._on_callback_error)
                self._spawn(self._start())
                await self._stopping.wait()
                await self._drain()
                for task in self._tasks:
                    task.cancel()
        finally:
            for station in self._stations:
                station.close()
            self._events.close()
        with suppress(TimeoutError):
            async with asyncio.timeout(2):
                await self.store.leave()
        await self.store.client.aclose()
        log.info("node.stopped", handed_back=len(self.store.held))

    def stop(self, drain_seconds: float) -> None:
        ends = time.monotonic() + drain_seconds
        self._drain_ends = min(self._drain_ends or ends, ends)
        self._stopping.set()

    def unhealthy(self) -> str | None:
        return "the event loop is stuck" if time.monotonic() - self._ticked > 30 else None

    def unready(self) -> str | None:
        if self._stopping.is_set():
            return "shutting down"
        if self.store.outages.last > self._renewed or time.monotonic() - self._renewed > 3:
            return "Redis does not answer"
        cold = [f"{each.family} {each.name}" for each in self._directory.awaited if not each.ready]
        return f"not loaded: {', '.join(cold)}" if cold else None

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        if self._drain_ends < 0:  # the node is past its drain
            work.close()
            return
        task = self._group.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def _on_callback_error(self, _: object, details: dict[str, Any]) -> None:
        """asyncio would only log it, and the jobs concerned would stay leased for ever."""

        async def fail(error: BaseException) -> None:
            raise error

        if "handle" in details and "exception" in details:
            self._spawn(fail(details["exception"]))

    async def _start(self) -> None:
        for station in self._stations:
            station.tick()
        await self.store.require_format()
        self._spawn(self._outbox.run())
        self._spawn(self._admission.run_scheduled())
        self._spawn(self._trials.run(self._renew, self._is_busy, self._pump))
        self._spawn(self._keep_lease())
        self._spawn(self._hand_back_surplus())
        self._spawn(self._tick())
        log.info(
            "node.ready",
            node=self._hostname,
            redis=str(self._settings.address),
            runtime=self._runtime,
        )
        with self._settings.address.connect() as client:
            check = self.store.outages.outlast_blocking
            for risk in await self._loaders.run(check, lambda: redis_risks(client)):
                log.warning("redis.risk", risk=risk)

    async def _tick(self) -> None:
        for tick in itertools.count():
            self._ticked = time.monotonic()
            self._follow_queues()
            # There may be very many scheduled jobs, so they are looked at less often.
            states = (
                ("waiting", "running", "scheduled") if tick % 10 == 0 else ("waiting", "running")
            )
            for job in [job for job in self.store.held.values() if job.state in states]:
                if reason := reason_to_stop(job):
                    self._outbox.fail(job, reason)
            for station in self._stations:
                station.tick()
            await asyncio.sleep(_TICK)

    def _queues(self) -> list[str]:
        """`-Q`, `add_consumer` and `cancel_consumer` all change Celery's list."""
        return sorted(self._app.amqp.queues.consume_from)

    def _follow_queues(self) -> None:
        queues = set(self._queues())
        for queue in self._intakes.keys() - queues:
            self._intakes.pop(queue).stop()
        for queue in queues - self._intakes.keys():
            intake = Intake(
                queue, self._settings.address, self.store, self._admission, self._unwanted
            )
            self._intakes[queue] = intake
            self._spawn(intake.run())

    async def _keep_lease(self) -> None:
        while True:
            await self._renew()
            await asyncio.sleep(self._renew_every)

    async def _renew(self) -> None:
        async with self._renewing:  # in order, so that an old trial note cannot land last
            self._nodes, returned = await self.store.renew(
                self._queues(), self._report(), self._trials.note()
            )
        self._renewed = time.monotonic()
        if returned:
            log.warning("jobs.recovered", count=returned)

    async def _hand_back_surplus(self) -> None:
        while True:
            await asyncio.sleep(min(self._settings.lease_seconds / 4, 2))
            long_ago = time.monotonic() - HELD_SECONDS
            surplus = [
                job
                for station in self._stations
                if (station.ready or self._nodes > 1) and not self._trials.in_session
                for job in station.give_up(long_ago)
            ]
            if surplus and self._nodes > 1:
                self._no_claims_until = time.monotonic() + 0.1  # let an idle node take them
            await self.store.release(surplus)

    async def _drain(self) -> None:
        """Hand back at once what has not started, and give the rest a while to finish."""
        log.info("node.draining", held=len(self.store.held))
        held = self.store.held.values()
        with suppress(TimeoutError):
            while held and (left := self._drain_ends - time.monotonic()) > 0:
                async with asyncio.timeout(left):
                    await self.store.release(
                        [job for job in held if job.state in ("waiting", "scheduled")]
                    )
                await asyncio.sleep(0.02)
        self._drain_ends = -1

    def _unwanted(self, queue: str) -> set[str] | None:
        if (
            self._stopping.is_set()
            or self._trials.in_session
            or self._outbox.unsettled > MOST_UNSETTLED
            or time.monotonic() < self._no_claims_until
        ):
            return None
        return {task for station in self._stations for task in station.backlog(queue)}

    def _is_busy(self) -> bool:
        return any(station.running for station in self._stations)

    def _on_room(self) -> None:
        for intake in self._intakes.values():
            intake.on_room()

    def _pump(self) -> None:
        for station in self._stations:
            station.pump()

    def _report(self) -> bytes:
        now, finished = time.monotonic(), self._outbox.finished
        self._progress.append((now, finished))
        since, before = self._progress[0]
        return to_json(
            {
                "name": self._hostname,
                "queues": self._queues(),
                "runtime": self._runtime,
                "seed": self._settings.seed,
                "models": list(self._directory.reports()),
                "jobs_per_second": round((finished - before) / max(now - since, 1), 1),
                "finished": finished,
            }
        )
