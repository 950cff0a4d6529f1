"""A job's story, from its claim to the outbox."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

from celery.exceptions import TaskRevokedError
from redis import ResponseError

from bucketline.errors import ModelUnavailable
from worker.celery.events import Events
from worker.celery.messages import Unreadable
from worker.celery.revocation import reason_to_stop
from worker.node import metrics
from worker.node.context import Context, in_slices
from worker.node.directory import Directory
from worker.node.job import Job, NotHere, State
from worker.node.outbox import Outbox
from worker.node.outcomes import Outcome, extended, started
from worker.node.reading import read
from worker.node.stations.base import Station
from worker.node.trials import Trials
from worker.queue.keys import Line
from worker.queue.offers import Route
from worker.queue.store import Store, Taken

_CANCEL_SECONDS = 0.5


class Lifecycle:
    def __init__(
        self,
        name: str,
        context: Context,
        store: Store,
        directory: Directory,
        outbox: Outbox,
        trials: Trials,
        events: Events,
        on_scheduled: Callable[[], None],
    ) -> None:
        self.is_closed = False  # nothing starts any more
        self._context, self._store, self._directory = context, store, directory
        self._outbox, self._trials, self._events = outbox, trials, events
        self._name, self._on_scheduled = name, on_scheduled

    async def live(self, job: Job, station: Station | None, verdict: str | None) -> None:
        """A job has been read, has a place at its station, and has Redis's verdict on its id."""
        self._events.received(job)
        if tracer := self._context.tracer:
            tracer.begin(job, self._context.now())
        try:
            if verdict == "SCHEDULED":  # it is not due, or a copy of it is running
                self._outbox.note_scheduled(job)
                self._on_scheduled()
            elif verdict:  # its id has succeeded or been revoked
                self._outbox.finish(job, Outcome(verdict, stored=True))
            elif station is None:  # it is invalid, or no node can run it
                assert job.error
                self._outbox.fail(job, job.error)
            elif self._trials.suspects(job):
                async with self._trials.alone(job):
                    self._outbox.finish(job, await self._answer(job, station))
            elif self._trials.in_session:
                raise NotHere
            else:
                self._outbox.finish(job, await self._answer(job, station))
        except asyncio.CancelledError:
            if job.interruption is None:  # the node is ending, and hands back all that it holds
                raise
            self._give_up(job, job.interruption)
        except Exception as error:
            self._give_up(job, error)
        finally:
            if station:
                station.release(job)

    async def _answer(self, job: Job, station: Station) -> Outcome:
        if self.is_closed:
            raise NotHere
        if reason := reason_to_stop(job, now := self._context.now()):
            raise reason
        job.start(now)
        self._events.started(job)
        try:
            return await station.answer(job)
        except ModelUnavailable:  # the model loaded, and then refused the job's bucket
            await self._directory.ask_fleet([job.route])
            raise self._directory.refusal(job.route, job.line, job.claimed) or NotHere from None

    def _give_up(self, job: Job, reason: Exception) -> None:
        if isinstance(reason, NotHere):
            self._outbox.hand_back_soon(job)
        else:
            self._outbox.fail(job, reason)

    async def follow_cancellations(self) -> None:
        """A client cancels by storing REVOKED, which `admit` has looked for only once."""
        while True:
            await asyncio.sleep(_CANCEL_SECONDS)
            long_ago = self._context.now() - _CANCEL_SECONDS
            jobs = [
                job
                for job in self._outbox.held.values()
                if job.state is State.RUNNING and job.started < long_ago
            ]
            with suppress(ResponseError):  # the rest of the node names what Redis refuses
                ids = await self._store.revoked([job.message.id for job in jobs]) if jobs else ()
                for job in jobs:
                    if job.message.id in ids:
                        job.interrupt(TaskRevokedError("revoked"))

    async def receive(
        self, line: Line, taken: Sequence[Taken], backlogs: Mapping[Route, float]
    ) -> set[Route]:
        """The steps that one claim's jobs take together. Returns the routes that it handed back."""
        jobs: list[Job] = []
        async for part in in_slices(taken):
            now = self._context.now()
            for each in part:
                jobs.append(job := self._hold(line, each, now))
                if self._trials.suspects(job):
                    async with self._trials.watch(job):
                        self._read(job, each.raw, backlogs)
                else:
                    self._read(job, each.raw, backlogs)
        await self._directory.ask_fleet({job.route for job in jobs})
        stations, unwanted = self._place(line, jobs, backlogs)
        try:
            await self._outbox.hand_back(unwanted)
            verdicts = await self._admit(list(stations))
        except ResponseError:
            for job, station in stations.items():
                self._outbox.hand_back_soon(job)
                if station:
                    station.release(job)
            raise
        async for admitted in in_slices(stations):
            for job in admitted:
                station = stations[job]
                if station and (self._trials.suspects(job) or not station.answers_at_once(job)):
                    self._context.spawn(self._live_apart(job, station, verdicts.get(job)))
                else:  # a task of its own would cost a fifth of a draw
                    await self.live(job, station, verdicts.get(job))
        return {job.route for job in unwanted}

    async def _live_apart(self, job: Job, station: Station, verdict: str | None) -> None:
        job.task = asyncio.current_task()
        await self.live(job, station, verdict)

    def _hold(self, line: Line, taken: Taken, now: float) -> Job:
        job = Job(taken.tag, line, taken.size, now)
        self._outbox.hold(job)
        if taken.history:
            job.deaths, job.strikes, job.life = map(int, taken.history.split())
            metrics.REDELIVERIES.inc()
        return job

    def _read(self, job: Job, raw: bytes, backlogs: Mapping[Route, float]) -> None:
        read(job, raw, self._context.settings, self._directory, backlogs)
        if self._context.settings.result_extended:
            job.extended = extended(job, self._name)

    def _place(
        self, line: Line, jobs: list[Job], backlogs: Mapping[Route, float]
    ) -> tuple[dict[Job, Station | None], list[Job]]:
        """The jobs that stay, each with its station if it needs one, and those that go back."""
        stations: dict[Job, Station | None] = {}
        unwanted, routes = [], {job.route for job in jobs if job.route}
        by_route = {route: self._directory.station(route, line) for route in routes}
        for job in jobs:
            station = by_route.get(job.route)
            if job.route and station is None:
                since = backlogs.get(job.route, job.claimed)
                job.error = self._directory.refusal(job.route, job.line, since)
            if station.reserve(job) if station else job.error or job.due:
                stations[job] = station
            else:
                unwanted.append(job)
        return stations, unwanted

    async def _admit(self, jobs: list[Job]) -> dict[Job, str]:
        asked = [job for job in jobs if job.message.id and not isinstance(job.error, Unreadable)]
        tracks = self._context.settings.track_started
        facts = [
            (job.tag, job.message.id, job.due, started(job, self._name) if tracks else b"")
            for job in asked
        ]
        verdicts = await self._store.admit(facts) if facts else {}
        return {asked[position]: verdict for position, verdict in verdicts.items()}
