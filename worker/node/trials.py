"""Finding the job that kills a whole worker, without blaming one that was merely there.

A job that was held by two nodes as they died is a suspect. It runs with the node to itself, and a
note in Redis says so. Only if the node dies then does the job get a strike.

A node that is being killed for other reasons could die during a trial too. So after a strike, the
next trial waits until a node has lived twice as long as the one that died, which such a node does
not.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

import structlog

from worker.node.job import Job

SUSPECT_DEATHS = 2
MOST_STRIKES = 3
_LONGEST_WAIT_LEASES = 20
_LONGEST_TRIAL = 120  # seconds; a suspect may be waiting for another job
log = structlog.get_logger()


class Trials:
    def __init__(self, lease_seconds: float) -> None:
        self.in_session = False  # nothing is claimed, and only the suspect starts
        self._longest_wait = _LONGEST_WAIT_LEASES * lease_seconds
        self._born = time.monotonic()
        self._suspects: dict[Job, Callable[[Job], None]] = {}
        self._watched: Job | None = None
        self._watching = asyncio.Lock()
        self._wake = asyncio.Event()

    def note(self) -> bytes:
        """What a renewal of the lease writes."""
        return b"%d %s" % (self._uptime() + 1, self._watched.tag) if self._watched else b""

    def allows(self, job: Job) -> bool:
        return not self.in_session or job is self._watched

    def detains(self, job: Job, resume: Callable[[Job], None]) -> bool:
        """Take a suspect that is about to start. `resume` gets it back for its trial."""
        if job.deaths < SUSPECT_DEATHS or job is self._watched:
            return False
        self._suspects[job] = resume
        self._wake.set()
        return True

    @asynccontextmanager
    async def watch(self, job: Job, renew: Callable[[], Awaitable[None]]) -> AsyncIterator[None]:
        async with self._watching:
            self._watched = job
            await renew()
            try:
                yield
            finally:
                self._watched = None
            await renew()

    async def run(
        self,
        renew: Callable[[], Awaitable[None]],
        busy: Callable[[], bool],
        resume_all: Callable[[], None],
    ) -> None:
        while True:
            await self._wake.wait()
            due = [job for job in self._suspects if self._uptime() >= self._wait(job)]
            if not due:
                await asyncio.sleep(0.1)
                continue
            self.in_session = True
            while busy():  # noqa: ASYNC110
                await asyncio.sleep(0.005)
            for job in due:
                log.info("job.on_trial", id=job.message.id, deaths=job.deaths, strikes=job.strikes)
                async with self.watch(job, renew):
                    self._suspects.pop(job)(job)
                    ends = time.monotonic() + _LONGEST_TRIAL
                    while job.state != "done" and time.monotonic() < ends:  # noqa: ASYNC110
                        await asyncio.sleep(0.001)
            self.in_session = False
            if not self._suspects:
                self._wake.clear()
            resume_all()

    def _uptime(self) -> float:
        return time.monotonic() - self._born

    def _wait(self, job: Job) -> float:
        return min(2 * job.life, self._longest_wait)
