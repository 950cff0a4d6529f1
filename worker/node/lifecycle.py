"""A job's story, from its claim to the outbox."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial

from celery.exceptions import TaskRevokedError
from redis import ResponseError

from bucketline.errors import ModelUnavailable
from worker.celery.events import Events
from worker.celery.messages import Unreadable
from worker.celery.revocation import reason_to_stop
from worker.node import metrics
from worker.node.context import Context, in_slices
from worker.node.directory import Directory
from worker.node.job import Ending, Job, NotHere, State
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

    def begin(self, job: Job, verdict: str | None) -> bool:
        """A job has been read, has a place at its station, and has Redis's verdict on its id.

        Returns whether it is to start now.
        """
        self._events.received(job)
        if tracer := self._context.tracer:
            tracer.begin(job, self._context.now())
        if verdict == "SCHEDULED":  # it is not due, or a copy of it is running
            job.leave_station()
            self._outbox.note_scheduled(job)
            self._on_scheduled()
            return False
        job.on_ending = self._end
        if verdict:  # its id has succeeded or been revoked
            job.conclude(Outcome(verdict, stored=True))
        elif job.error:  # it is invalid, or no node can run it
            job.conclude(job.error)
        elif self._trials.suspects(job):
            self._context.spawn(self._trials.run_alone(job, partial(self._start, [job])))
        elif self._trials.in_session:
            job.conclude(NotHere())
        else:
            return True
        return False

    def _start(self, jobs: Sequence[Job]) -> None:
        now = self._context.now()
        by_station: dict[Station, list[Job]] = defaultdict(list)
        for job in jobs:
            if reason := NotHere() if self.is_closed else reason_to_stop(job, now):
                job.conclude(reason)
            else:
                assert job.station
                job.start(now)
                self._events.started(job)
                by_station[job.station].append(job)
        for station, own in by_station.items():
            station.start(own)

    def _end(self, job: Job, ending: Ending) -> None:
        job.leave_station()
        if isinstance(ending, Outcome):
            try:
                self._outbox.finish(job, ending)
            except Exception as error:
                self._outbox.fail(job, error)
        elif isinstance(ending, ModelUnavailable) and job.state is State.RUNNING:
            self._context.spawn(self._leave_to_fleet(job))
        else:
            self._give_up(job, ending)

    async def _leave_to_fleet(self, job: Job) -> None:
        """The model loaded, and then refused the job's bucket."""
        with suppress(ResponseError):
            await self._directory.ask_fleet([job.route])
        self._give_up(job, self._directory.refusal(job.route, job.line, job.claimed) or NotHere())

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
            usual = []
            for each in part:
                jobs.append(job := self._hold(line, each, now))
                if self._trials.suspects(job):
                    async with self._trials.watch(job):
                        self._read([(job, each.raw)], backlogs)
                else:
                    usual.append((job, each.raw))
            self._read(usual, backlogs)
        await self._directory.ask_fleet({job.route for job in jobs})
        staying, unwanted = self._place(line, jobs, backlogs)
        try:
            await self._outbox.hand_back(unwanted)
            verdicts = await self._admit(staying)
        except ResponseError:
            for job in staying:
                job.leave_station()
                self._outbox.hand_back_soon(job)
            raise
        async for admitted in in_slices(staying):
            self._start([job for job in admitted if self.begin(job, verdicts.get(job))])
        return {job.route for job in unwanted}

    def _hold(self, line: Line, taken: Taken, now: float) -> Job:
        job = Job(taken.tag, line, taken.size, now)
        self._outbox.hold(job)
        if taken.history:
            job.deaths, job.strikes, job.life = map(int, taken.history.split())
            metrics.REDELIVERIES.totals[()] += 1
        return job

    def _read(self, jobs: Sequence[tuple[Job, bytes]], backlogs: Mapping[Route, float]) -> None:
        settings = self._context.settings
        read(jobs, settings, self._directory, backlogs)
        if settings.result_extended:
            for job, _ in jobs:
                job.extended = extended(job, self._name)

    def _place(
        self, line: Line, jobs: list[Job], backlogs: Mapping[Route, float]
    ) -> tuple[list[Job], list[Job]]:
        """The jobs that stay, each at its station if it needs one, and those that go back."""
        staying, unwanted, routes = [], [], {job.route for job in jobs if job.route}
        by_route = {route: self._directory.station(route, line) for route in routes}
        for job in jobs:
            station = by_route.get(job.route)
            if job.route and station is None:
                since = backlogs.get(job.route, job.claimed)
                job.error = self._directory.refusal(job.route, job.line, since)
            if station.reserve(job) if station else job.error or job.due:
                job.station = station
                staying.append(job)
            else:
                unwanted.append(job)
        return staying, unwanted

    async def _admit(self, jobs: list[Job]) -> dict[Job, str]:
        asked = [job for job in jobs if job.message.id and not isinstance(job.error, Unreadable)]
        tracks = self._context.settings.track_started
        facts = [
            (job.tag, job.message.id, job.due, started(job, self._name) if tracks else b"")
            for job in asked
        ]
        verdicts = await self._store.admit(facts) if facts else {}
        return {asked[position]: verdict for position, verdict in verdicts.items()}
